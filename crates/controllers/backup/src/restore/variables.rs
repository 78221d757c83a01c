//! The environment variables of a restore's workers.

use ashlar_api::backup::{BackupPhase, Restore};
use ashlar_kinds::AnyObject;
use ashlar_protocol::backup::env;
use ashlar_runtime::Context;
use ashlar_shared::pods::literal;
use jiff::{Timestamp, fmt::strtime, tz::TimeZone};
use k8s_openapi::api::core::v1::EnvVar;

use super::{Source, SourcePod, source::Layer};
use crate::{
    catalog::{is_snapshot, paths, window},
    step::Step,
    worker::escaped,
};

const RFC_3339: &str = "2006-01-02T15:04:05Z07:00";
/// The parts of Go's reference time, the longer first.
const LAYOUT: [(&str, &str); 15] = [
    ("Z07:00", "%:z"),
    ("-07:00", "%:z"),
    ("-0700", "%z"),
    (".000000", "%.6f"),
    (".000", "%.3f"),
    ("2006", "%Y"),
    ("Jan", "%b"),
    ("Mon", "%a"),
    ("MST", "%Z"),
    ("-07", "%:::z"),
    ("01", "%m"),
    ("02", "%d"),
    ("15", "%H"),
    ("04", "%M"),
    ("05", "%S"),
];

/// `zone` is an offset such as `+08:00`, or empty.
fn format_time(time: Timestamp, mut layout: &str, zone: &str) -> String {
    let offset = strtime::parse("%:z", zone).ok().and_then(|parsed| parsed.offset());
    let time = time.to_zoned(offset.map_or(TimeZone::UTC, TimeZone::fixed));
    let mut text = String::new();
    while let Some(first) = layout.chars().next() {
        let part = LAYOUT.iter().find(|(part, _)| layout.starts_with(part));
        match part {
            Some(("Z07:00", _)) if time.offset().is_zero() => text.push('Z'),
            Some((_, directive)) => text += &strtime::format(directive, &time).unwrap_or_default(),
            None => text.push(first),
        }
        layout = &layout[part.map_or(first.len_utf8(), |(part, _)| part.len())..];
    }
    text
}

/// The time that a restore to the latest point waits for. A running archive will soon have all earlier commits.
fn latest_time(restore: &Restore, source: &Source) -> Option<Timestamp> {
    let start = restore.status.as_ref()?.start_timestamp.as_ref()?.0;
    Timestamp::from_second(start.as_second() + 1).ok().filter(|_| source.top.backup.phase() == BackupPhase::Running)
}

/// `pod` matters only for a backup in which each pod has its own files.
pub fn all(ctx: &Context, restore: &Restore, source: &Source, layer: &Layer, pod: SourcePod) -> Step<Vec<EnvVar>> {
    let folder = |layer: &Layer| {
        let target = layer.target(&restore.spec.backup.source_target_name)?;
        let pods = &target.selected_target_pods;
        let pod = match pod {
            SourcePod::Named(name) => name,
            SourcePod::Index(index) => pods.get(index).or(pods.first()).map_or("", String::as_str),
        };
        Step::Ok(paths::relative_path(layer.status, target, pod))
    };
    let mut all = paths::env(layer.backup, layer.status, &folder(layer)?);
    // Always set, so that no envFrom can supply it.
    all.push(literal(env::FULL_PATH, format!("{}/{}", layer.status.path, folder(layer)?)));
    let layout = layer
        .set
        .spec
        .env
        .iter()
        .find(|variable| variable.name == "DP_TIME_FORMAT")
        .and_then(|variable| variable.value.as_deref());
    let zone = layer.status.time_range.as_ref().map_or("", |range| &range.time_zone);
    let mut set_time = |name: &str, time: Timestamp| {
        all.push(literal(&format!("DP_{name}_TIME"), format_time(time, layout.unwrap_or(RFC_3339), zone)));
        all.push(literal(&format!("DP_{name}_TIMESTAMP"), time.as_second().to_string()));
    };
    if let Some(span) = window::span_of(layer.backup) {
        set_time("BACKUP_STOP", span.end);
    }
    if let Some(span) = layer.base.and_then(window::span_of) {
        set_time("BASE_BACKUP_START", span.start);
        set_time("BASE_BACKUP_STOP", span.end);
    }
    if let Some(time) = source.time {
        set_time("RESTORE", time);
        all.push(literal(env::RESTORE_TIME, time.to_string()));
        if source.is_latest {
            all.push(literal(env::RESTORE_LATEST, latest_time(restore, source).unwrap_or(time).to_string()));
        }
    }
    if let Some((base, status)) =
        layer.base.filter(|base| !is_snapshot(base)).and_then(|base| Some((base, base.status.as_ref()?)))
    {
        all.push(literal("DP_BASE_BACKUP_NAME", base.name()));
        all.push(literal(
            env::FULL_PATH,
            format!("{}/{}", status.path, folder(&Layer { backup: base, status, ..*layer })?),
        ));
        all.push(literal("DP_ANCESTOR_INCREMENTAL_BACKUP_NAMES", layer.ancestors(ctx)?.join(",")));
    }
    if let Some(span) = source.snapshot().and_then(window::span_of) {
        all.push(literal(env::SNAPSHOT_TIME, span.start.to_string()));
    }
    all.extend(restore.spec.parameters.iter().map(|parameter| escaped(&parameter.name, &parameter.value)));
    all.extend(
        layer.set.spec.env.iter().chain(layer.status.backup_method.iter().flat_map(|method| &method.env)).cloned(),
    );
    all.extend(restore.spec.env.iter().cloned());
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_written_in_gos_layouts() {
        let format = |layout, zone| format_time("2026-03-04T22:06:07.5Z".parse().unwrap(), layout, zone);
        assert_eq!(format(RFC_3339, ""), "2026-03-04T22:06:07Z");
        assert_eq!(format(RFC_3339, "+08:00"), "2026-03-05T06:06:07+08:00");
        assert_eq!(format("2006-01-02 15:04:05 MST", ""), "2026-03-04 22:06:07 UTC");
        assert_eq!(format("20060102150405.000 -0700 %ü", "-01:30"), "20260304203607.500 -0130 %ü");
    }
}
