//! Each member's BackupSchedule, from its engine's template and the Cluster's `spec.backup`.

use ashlar_api::{
    Cluster, ClusterBackup, Reason, Wait,
    backup::{
        ActionSet, BackupPolicyTemplate, BackupSchedule, BackupScheduleSpec, BackupType, MergedBackup, ScheduleEntry,
    },
    keys::annotation,
};
use ashlar_backup::backup::definitions::is_supported;
use ashlar_kinds::{AnyObject, json_of};
use ashlar_runtime::{Context, mark_removals};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;

use super::{
    Members,
    backups::{is_unsynced, template_of},
    scope,
};

const DEFAULT_CRON: &str = "0 18 * * *";
const DEFAULT_RETENTION: &str = "7d";
/// Users edit it, so `spec.backup` is merged into it only when that has changed.
pub fn keep_schedule(
    ctx: &mut Context,
    cluster: &Cluster,
    template: &BackupPolicyTemplate,
    policy: &str,
    metadata: ObjectMeta,
) {
    let live = ctx.get::<BackupSchedule>(cluster.namespace(), metadata.name.as_deref().unwrap_or_default());
    let mut spec = live
        .map_or(BackupScheduleSpec { backup_policy_name: policy.into(), ..Default::default() }, |it| it.spec.clone());
    for entry in &template.spec.schedules {
        spec.schedules.extend(spec.schedules.iter().all(|held| held.title() != entry.title()).then(|| entry.clone()));
    }
    let verifies = cluster.flag(annotation::VERIFY);
    // A log restores nothing without a full backup under it.
    let backup = cluster.spec.backup.clone().map(|it| ClusterBackup { enabled: it.enabled || it.pitr_enabled, ..it });
    let desired = Some(MergedBackup { backup: backup.clone(), verify: verifies });
    if spec.merged != desired {
        if let Some(MergedBackup { backup: Some(earlier), verify: verified }) =
            std::mem::replace(&mut spec.merged, desired)
        {
            let off =
                ClusterBackup { enabled: false, pitr_enabled: false, incremental_backup_enabled: false, ..earlier };
            merge(ctx, &mut spec, template, &off, verified.then_some(false));
            spec.starting_deadline_minutes.take_if(|_| off.starting_deadline_minutes.is_some());
        }
        backup.iter().for_each(|backup| merge(ctx, &mut spec, template, backup, verifies.then_some(true)));
    }
    match live {
        Some(live) if is_unsynced(live) || live.spec == spec => {}
        Some(live) => {
            let mut merged = json_of(&spec.merged);
            mark_removals(&json_of(&live.spec.merged), &mut merged);
            let deadline = spec.starting_deadline_minutes;
            let spec = json!({"schedules": spec.schedules, "startingDeadlineMinutes": deadline, "merged": merged});
            ctx.patch_if_unchanged(live, json!({"spec": spec}));
        }
        None if spec.schedules.is_empty() => {}
        None => {
            ctx.create(&BackupSchedule { metadata, spec, status: None }, None);
        }
    }
}

/// The methods that `spec.backup` means in this template: the full one, its increments and its log.
fn methods<'t>(ctx: &Context, template: &'t BackupPolicyTemplate, backup: &ClusterBackup) -> [Option<&'t str>; 3] {
    let all = || template.spec.backup_methods.iter().map(|it| &it.basics).filter(|it| is_supported(it));
    let is_log =
        |set: &str| ctx.get::<ActionSet>("", set).is_some_and(|set| set.spec.backup_type == BackupType::Continuous);
    let full = all().find(|it| it.name == backup.method);
    let increment = all().find(|it| it.compatible_method == backup.method);
    let log =
        all().find(|it| is_log(&it.action_set_name) && [&it.name, ""].contains(&backup.continuous_method.as_str()));
    [full, increment, log].map(|method| full.and(method).map(|it| it.name.as_str()))
}

/// What the Cluster does not say stays as the schedule has it.
fn merge(
    ctx: &Context,
    spec: &mut BackupScheduleSpec,
    template: &BackupPolicyTemplate,
    backup: &ClusterBackup,
    verifies: Option<bool>,
) {
    let wishes = [
        (backup.enabled, backup.cron_expression.as_str(), verifies),
        (backup.incremental_backup_enabled, &backup.incremental_cron_expression, None),
        (backup.pitr_enabled, "", None),
    ];
    for (method, (is_on, cron, verify)) in methods(ctx, template, backup).into_iter().zip(wishes) {
        let Some(method) = method else { continue };
        if is_on && spec.schedules.iter().all(|entry| entry.backup_method != method) {
            let cron_expression = DEFAULT_CRON.into();
            let retention_period = DEFAULT_RETENTION.into();
            spec.schedules.push(ScheduleEntry {
                backup_method: method.into(),
                cron_expression,
                retention_period,
                ..Default::default()
            });
        }
        if let Some(entry) = spec.schedules.iter_mut().find(|entry| entry.backup_method == method) {
            (entry.enabled, entry.verify) = (Some(is_on), verify.unwrap_or(entry.verify));
            for (field, given) in
                [(&mut entry.cron_expression, cron), (&mut entry.retention_period, &backup.retention_period)]
            {
                *field = if given.is_empty() { std::mem::take(field) } else { given.into() };
            }
        }
        spec.starting_deadline_minutes = backup.starting_deadline_minutes.or(spec.starting_deadline_minutes);
    }
}

/// What keeps the backups that are asked for from being made. None if none are asked for.
pub fn obstacle(ctx: &Context, cluster: &Cluster, members: &Members) -> Option<Result<(), Wait>> {
    let backup =
        cluster.spec.backup.as_ref().filter(|it| it.enabled || it.pitr_enabled || it.incremental_backup_enabled);
    let mut schedules = ctx.list::<BackupSchedule>(&scope(cluster));
    schedules.retain(|it| it.spec.schedules.iter().any(|entry| entry.enabled == Some(true)));
    if let Some(backup) = backup.filter(|_| members.values().all(|member| !member.live.is_empty())) {
        let templates = Vec::from_iter(members.values().filter_map(|member| template_of(ctx, member)));
        let wishes = [
            ("method", true),
            ("incremental method", backup.incremental_backup_enabled),
            ("continuous method", backup.pitr_enabled),
        ];
        let is_met = |place: usize| templates.iter().any(|template| methods(ctx, template, backup)[place].is_some());
        if let Some((_, (what, _))) =
            wishes.into_iter().enumerate().find(|(place, (_, is_on))| *is_on && !is_met(*place))
        {
            let known = templates.iter().flat_map(|it| &it.spec.backup_methods).filter(|it| is_supported(&it.basics));
            let known = Vec::from_iter(known.map(|it| it.basics.name.as_str()));
            let message = format!("no member has the {what} that spec.backup asks for; the methods are {known:?}");
            return Some(Err(cluster.key().wait(Reason::Unsupported, message)));
        }
    }
    let wait = schedules.iter().flat_map(|it| &it.status).flat_map(|it| &it.waits).next();
    (!schedules.is_empty()).then(|| wait.cloned().map_or(Ok(()), Err))
}
