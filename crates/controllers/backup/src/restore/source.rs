//! Finds what a restore reads: a Backup and, for an archive or an incremental backup, the backups that it builds on.

use ashlar_api::{
    Reason,
    backup::{ActionSet, Backup, BackupAction, BackupPhase, BackupStatus, SelectedTarget},
    keys::annotation,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{
    accounts,
    restore_request::{LATEST, RestoreRequest, Snapshot, is_latest, parse_time},
};
use jiff::Timestamp;

use crate::{
    catalog::{action_set, health::damage_wait, is_continuous, is_snapshot, paths, running_restore, window},
    cluster_spec::recorded::RecordedCluster,
    definitions,
    step::{Step, Stop},
};

const MAX_ANCESTORS: usize = 1000;

/// One of the Backups that a restore applies.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub backup: &'a Backup,
    pub status: &'a BackupStatus,
    pub set: &'a ActionSet,
    /// The full backup of an incremental one, or the base backup of an archive.
    pub base: Option<&'a Backup>,
}

/// The Backups and the point in time that a restore request resolves to.
pub struct Source<'a> {
    /// The Backup that was requested.
    pub top: Layer<'a>,
    /// The Backups whose steps run, base first.
    pub layers: Vec<Layer<'a>>,
    /// The recovery target, for a point-in-time recovery.
    pub time: Option<Timestamp>,
    /// Whether the whole archive was requested. `time` is then its end as its status shows it.
    pub is_latest: bool,
}

impl<'a> Layer<'a> {
    fn of(ctx: &Context<'a>, backup: &'a Backup) -> Step<Self> {
        let key = backup.key();
        let phase = backup.phase();
        match backup.status.as_ref() {
            Some(status) if phase == BackupPhase::Failed => {
                Err(Stop::Fail(key.wait(Reason::BackupFailed, format!("it has failed: {}", status.failure_reason))))
            }
            // A terminating Backup is kept for restores that have started, and is refused to new ones.
            Some(status)
                if backup.is_terminating()
                    && (status.completion_timestamp.is_none() && !is_continuous(backup)
                        || running_restore(ctx, backup).is_none()) =>
            {
                Err(Stop::Fail(ashlar_shared::deletion::terminating(backup)))
            }
            Some(status)
                if matches!(phase, BackupPhase::Completed | BackupPhase::Deleting)
                    || is_continuous(backup) && phase != BackupPhase::New =>
            {
                Ok(Self { backup, status, set: action_set(ctx, backup)?, base: None })
            }
            _ => Err(key.wait(Reason::Predecessor, "it is not complete yet").into()),
        }
    }

    fn needs_base(&self) -> bool {
        self.set.spec.restore.as_ref().is_none_or(|steps| steps.base_backup_required)
    }

    /// This layer, preceded by its full backup if it is incremental and that must be restored first.
    fn with_base(self, ctx: &Context<'a>) -> Step<Vec<Self>> {
        if self.status.base_backup_name.is_empty() {
            return Ok(vec![self]);
        }
        // A built-in engine's worker follows the chain in the repository, so it needs no other Backup object.
        if definitions::is_built_in(self.set) {
            return Ok(vec![self]);
        }
        self.ancestors(ctx)?;
        let base = ctx.require(self.backup.namespace(), &self.status.base_backup_name)?;
        let under = self.needs_base().then(|| Self::of(ctx, base)).transpose()?;
        Ok(under.into_iter().chain([Self { base: Some(base), ..self }]).collect())
    }

    /// For an add-on's scripts: the increments between this one and its full backup, oldest first.
    pub fn ancestors(&self, ctx: &Context<'a>) -> Step<Vec<&'a str>> {
        let mut names = Vec::new();
        let mut parent = &self.status.parent_backup_name;
        while !definitions::is_built_in(self.set)
            && !parent.is_empty()
            && *parent != self.status.base_backup_name
            && names.len() < MAX_ANCESTORS
        {
            names.insert(0, parent.as_str());
            parent = &Self::of(ctx, ctx.require(self.backup.namespace(), parent)?)?.status.parent_backup_name;
        }
        Ok(names)
    }

    /// The VolumeSnapshots of a target.
    pub fn snapshots(status: &BackupStatus, target: &str) -> Vec<Snapshot> {
        let of_step = |action: &BackupAction| {
            let own = action.volume_snapshots.iter().filter(|snapshot| snapshot.target_name == target);
            Vec::from_iter(own.map(|snapshot| Snapshot {
                name: snapshot.name.clone(),
                pod: action.target_pod_name.clone(),
                volume: snapshot.volume_name.clone(),
            }))
        };
        status.actions.iter().flat_map(of_step).collect()
    }

    /// The target of this name. If the backup has only one target, any name matches.
    pub fn target(&self, name: &str) -> Step<&'a SelectedTarget> {
        let all = Vec::from_iter(self.status.all_targets());
        all.iter().copied().find(|selected| all.len() == 1 || selected.target.name == name).ok_or_else(|| {
            let known = Vec::from_iter(all.iter().map(|selected| selected.target.name.as_str())).join(", ");
            Stop::Fail(self.backup.key().invalid(format!("it has no target {name:?}; it has {known}")))
        })
    }
}

impl<'a> Source<'a> {
    /// Resolves the Backup `namespace`/`name` and the recovery target `time` for a restore in the namespace `reader`.
    pub fn find(ctx: &Context<'a>, reader: &str, namespace: &str, name: &str, time: &str) -> Step<Self> {
        Self::find_on(ctx, reader, (namespace, name), time, |_| true)
    }

    /// Like [`Self::find`]. An archive is replayed only on a base that `fits`.
    pub(super) fn find_on(
        ctx: &Context<'a>,
        reader: &str,
        (namespace, name): (&str, &str),
        time: &str,
        fits: impl Fn(&Backup) -> bool,
    ) -> Step<Self> {
        let backup = if namespace.is_empty() || namespace == reader {
            ctx.require::<Backup>(reader, name)?
        } else {
            ctx.get::<Backup>(namespace, name)
                .filter(|backup| accounts::allows(*backup, reader))
                .ok_or_else(|| accounts::not_allowed(&Key::new(Kind::Backup, namespace, name), reader))?
        };
        let top = Layer::of(ctx, backup)?;
        let invalid = |fault: String| Stop::Fail(backup.key().invalid(fault));
        let is_local = backup.namespace() == reader;
        if is_snapshot(backup) {
            if !is_local {
                return Err(invalid("it is a volume snapshot, which only its own namespace can restore".into()));
            }
            if let Some(damage) = damage_wait(backup, top.status) {
                return Err(Stop::Fail(damage));
            }
        } else if top
            .set
            .spec
            .restore
            .as_ref()
            .is_none_or(|steps| steps.prepare_data.is_none() && steps.post_ready.is_empty())
        {
            return Err(invalid(format!("{} has no step to restore it with", top.set.key())));
        }
        if !is_continuous(backup) {
            if !time.trim().is_empty() {
                return Err(invalid("it is not the archive of a log, so it takes no time to restore to".into()));
            }
            return Ok(Self { top, layers: top.with_base(ctx)?, time: None, is_latest: false });
        }
        let mut log_ranges = window::LogRange::all(ctx, backup, top.status, top.set);
        for range in &mut log_ranges {
            range.bases.retain(|(_, base)| fits(base) && (is_local || !is_snapshot(base)));
        }
        let windows = window::describe(&log_ranges);
        let invalid_time = || {
            invalid(format!(
                "it needs a time with a zone, such as 2026-01-31T09:30:00Z, or {LATEST}, and has {time:?}; {windows}"
            ))
        };
        let is_latest = is_latest(time);
        let time = if !is_latest {
            parse_time(time).ok_or_else(invalid_time)?
        } else if let Some(last) = log_ranges.iter().rev().find_map(window::LogRange::window) {
            last.end
        } else {
            return Err(Stop::Fail(backup.key().wait(Reason::OutsideWindow, windows)));
        };
        let Some(log_range) =
            log_ranges.iter().find(|range| range.window().is_some_and(|span| (span.start..=span.end).contains(&time)))
        else {
            let wait = backup.key().wait(Reason::OutsideWindow, format!("it cannot restore to {time}: {windows}"));
            let is_ahead = log_ranges.last().is_some_and(|last| last.span.end < time && last.base_for(time).is_some());
            let is_coming = backup.phase() == BackupPhase::Running && time <= ctx.now() && is_ahead;
            return Err(if is_coming { wait.into() } else { Stop::Fail(wait.with_remedy("Choose a time within it.")) });
        };
        let top = Layer { base: log_range.base_for(time).map(|(_, base)| base).filter(|_| top.needs_base()), ..top };
        let mut layers = match top.base.filter(|_| !top.set.flag(annotation::SKIPS_BASE)) {
            Some(base) => Layer::of(ctx, base)?.with_base(ctx)?,
            None => Vec::new(),
        };
        layers.push(top);
        Ok(Self { top, layers, time: Some(time), is_latest })
    }

    /// The Backup whose VolumeSnapshots the PVCs start from, if there is one.
    pub fn snapshot(&self) -> Option<&'a Backup> {
        [self.top.backup].into_iter().chain(self.top.base).find(|backup| is_snapshot(backup))
    }

    /// Whether the worker finds the end of the archive itself. An add-on's steps need a fixed time instead.
    pub fn is_open_ended(&self) -> bool {
        self.is_latest && definitions::is_built_in(self.top.set)
    }

    /// The recovery target, in a form that means the same data in every later reconcile.
    pub fn time_text(&self) -> String {
        if self.is_open_ended() { LATEST.into() } else { self.time.map(|time| time.to_string()).unwrap_or_default() }
    }

    /// The settings that the Cluster had at the recovery target.
    pub fn recorded_cluster(&self) -> RecordedCluster<'a> {
        match self.time {
            Some(time) => RecordedCluster::at_time(self.top.backup, self.top.base, time, self.is_latest),
            None => RecordedCluster::of(self.top.backup),
        }
    }

    /// The restore request for one target. `requested` supplies the user's variables and parameters.
    pub fn request_for(&self, target: &SelectedTarget, requested: &RestoreRequest) -> RestoreRequest {
        let top = self.top;
        let steps = || self.layers.iter().filter_map(|layer| Some((layer, layer.set.spec.restore.as_ref()?)));
        let preparing = steps().filter(|(_, steps)| steps.prepare_data.is_some()).map(|(layer, _)| layer.status);
        let snapshot = self.snapshot().and_then(|backup| backup.status.as_ref());
        let volumes = preparing
            .chain(snapshot)
            .flat_map(|status| &status.backup_method)
            .flat_map(|method| &method.basics.target_volumes);
        let volumes = volumes
            .flat_map(|volumes| volumes.volumes.iter().chain(volumes.volume_mounts.iter().map(|mount| &mount.name)));
        let has_own_files = |pod: &&String| paths::relative_path(top.status, target, pod).ends_with(pod.as_str());
        RestoreRequest {
            namespace: top.backup.namespace().into(),
            name: top.backup.name().into(),
            time: self.time_text(),
            target: target.target.name.clone(),
            volumes: volumes.cloned().collect::<std::collections::BTreeSet<_>>().into_iter().collect(),
            pods: target.selected_target_pods.iter().filter(has_own_files).cloned().collect(),
            is_for_first_pod: top.set.flag(annotation::RESTORES_ONE),
            inherits_passwords: !definitions::is_built_in(top.set),
            has_later_steps: steps().any(|(_, steps)| !steps.post_ready.is_empty()),
            snapshots: snapshot.map(|status| Layer::snapshots(status, &target.target.name)).unwrap_or_default(),
            ..requested.clone()
        }
    }
}
