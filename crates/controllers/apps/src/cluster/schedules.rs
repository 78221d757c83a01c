//! Each component's BackupSchedule, made from its engine's template and the Cluster's `spec.backup`.

use ashlar_api::{
    Cluster, ClusterBackup, Reason, Wait,
    backup::{
        ActionSet, BackupPolicyTemplate, BackupSchedule, BackupScheduleSpec, BackupType, MergedBackup, ScheduleEntry,
    },
    keys::annotation,
    legacy::successors,
};
use ashlar_backup::is_method_supported;
use ashlar_kinds::{AnyObject, json_of};
use ashlar_runtime::{Context, mark_removals};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;

use super::{
    ComponentGroups,
    backups::{is_unsynced, template_of},
    scope,
};

const DEFAULT_CRON: &str = "0 18 * * *";
const DEFAULT_RETENTION: &str = "7d";

/// Writes the BackupSchedule. Users edit it too, so `spec.backup` is merged into it only when `spec.backup` has
/// changed.
pub fn ensure_schedule(
    ctx: &mut Context,
    cluster: &Cluster,
    template: &BackupPolicyTemplate,
    policy: &str,
    metadata: ObjectMeta,
) {
    let live = ctx.get::<BackupSchedule>(cluster.namespace(), metadata.name.as_deref().unwrap_or_default());
    let mut spec = live
        .map_or(BackupScheduleSpec { backup_policy_name: policy.into(), ..Default::default() }, |live| {
            live.spec.clone()
        });
    for entry in &template.spec.schedules {
        if spec.schedules.iter().all(|existing| existing.title() != entry.title()) {
            spec.schedules.push(entry.clone());
        }
    }
    let verifies = cluster.flag(annotation::VERIFY);
    // Point-in-time recovery and increments need a full backup to start from.
    let backup = cluster.spec.backup.clone().map(|backup| ClusterBackup {
        enabled: backup.enabled || backup.pitr_enabled || backup.incremental_backup_enabled,
        ..backup
    });
    let desired = Some(MergedBackup { backup: backup.clone(), verify: verifies });
    if spec.merged != desired {
        if let Some(MergedBackup { backup: Some(earlier), verify: verified }) =
            std::mem::replace(&mut spec.merged, desired)
        {
            let off =
                ClusterBackup { enabled: false, pitr_enabled: false, incremental_backup_enabled: false, ..earlier };
            merge(ctx, &mut spec, template, &off, verified.then_some(false));
            if off.starting_deadline_minutes.is_some() {
                spec.starting_deadline_minutes = None;
            }
        }
        if let Some(backup) = &backup {
            merge(ctx, &mut spec, template, backup, verifies.then_some(true));
        }
    }
    match live {
        Some(live) if is_unsynced(live) || live.spec == spec => {}
        Some(live) => {
            let mut merged = json_of(&spec.merged);
            mark_removals(&json_of(&live.spec.merged), &mut merged);
            let deadline = spec.starting_deadline_minutes;
            let spec = json!({"schedules": spec.schedules, "startingDeadlineMinutes": deadline, "merged": merged});
            // The annotation of release 0.1.0 is outdated from now on, and would count if an old CRD dropped the field.
            let annotations = json!({annotation::MERGED_BACKUP: null});
            ctx.patch_if_unchanged(live, json!({"metadata": {"annotations": annotations}, "spec": spec}));
        }
        None if spec.schedules.is_empty() => {}
        None => {
            ctx.create(&BackupSchedule { metadata, spec, status: None }, None);
        }
    }
}

/// The method that runs under this name: the template's own, or else the one that stands in for it.
pub fn method_for<'n>(template: &BackupPolicyTemplate, name: &'n str) -> &'n str {
    let has = |name: &str| template.spec.backup_methods.iter().any(|method| method.basics.name == name);
    successors::backup_method(name).filter(|successor| !has(name) && has(successor)).unwrap_or(name)
}

/// The template's methods that `spec.backup` selects: the full, the incremental and the continuous one.
fn methods<'t>(ctx: &Context, template: &'t BackupPolicyTemplate, backup: &ClusterBackup) -> [Option<&'t str>; 3] {
    let all = || {
        template.spec.backup_methods.iter().map(|method| &method.basics).filter(|method| is_method_supported(method))
    };
    let is_continuous =
        |set: &str| ctx.get::<ActionSet>("", set).is_some_and(|set| set.spec.backup_type == BackupType::Continuous);
    let [full_name, continuous_name] =
        [&backup.method, &backup.continuous_method].map(|name| method_for(template, name));
    let full = all().find(|method| method.name == full_name);
    let increment = all().find(|method| method.compatible_method == full_name);
    // A log is never replayed on a selective backup.
    let is_base =
        |set: &str| ctx.get::<ActionSet>("", set).is_none_or(|set| set.spec.backup_type != BackupType::Selective);
    let continuous = all()
        .filter(|_| full.is_some_and(|full| is_base(&full.action_set_name)))
        .find(|method| is_continuous(&method.action_set_name) && [&method.name, ""].contains(&continuous_name));
    [full, increment, continuous].map(|method| full.and(method).map(|method| method.name.as_str()))
}

/// Merges `spec.backup` into the schedule. Fields that the Cluster leaves empty keep their values.
fn merge(
    ctx: &Context,
    spec: &mut BackupScheduleSpec,
    template: &BackupPolicyTemplate,
    backup: &ClusterBackup,
    verifies: Option<bool>,
) {
    let requested = [
        (backup.enabled, backup.cron_expression.as_str(), verifies),
        (backup.incremental_backup_enabled, &backup.incremental_cron_expression, None),
        (backup.pitr_enabled, "", None),
    ];
    for (method, (is_on, cron, verify)) in methods(ctx, template, backup).into_iter().zip(requested) {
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
            entry.enabled = Some(is_on);
            entry.verify = verify.unwrap_or(entry.verify);
            if !cron.is_empty() {
                entry.cron_expression = cron.into();
            }
            if !backup.retention_period.is_empty() {
                entry.retention_period.clone_from(&backup.retention_period);
            }
        }
        spec.starting_deadline_minutes = backup.starting_deadline_minutes.or(spec.starting_deadline_minutes);
    }
}

/// Whether the requested backups can be made. None if no backups are requested.
pub fn check(ctx: &Context, cluster: &Cluster, groups: &ComponentGroups) -> Option<Result<(), Wait>> {
    let backup = cluster
        .spec
        .backup
        .as_ref()
        .filter(|backup| backup.enabled || backup.pitr_enabled || backup.incremental_backup_enabled);
    let mut schedules = ctx.list::<BackupSchedule>(&scope(cluster));
    schedules.retain(|schedule| schedule.spec.schedules.iter().any(|entry| entry.enabled == Some(true)));
    if let Some(backup) = backup.filter(|_| groups.values().all(|group| !group.live.is_empty())) {
        let templates = Vec::from_iter(groups.values().filter_map(|group| template_of(ctx, group)));
        let requested = [
            ("method", true),
            ("incremental method", backup.incremental_backup_enabled),
            ("continuous method", backup.pitr_enabled),
        ];
        let is_met = |index: usize| templates.iter().any(|template| methods(ctx, template, backup)[index].is_some());
        if let Some((_, (what, _))) =
            requested.into_iter().enumerate().find(|(index, (_, is_on))| *is_on && !is_met(*index))
        {
            let known = templates
                .iter()
                .flat_map(|template| &template.spec.backup_methods)
                .filter(|method| is_method_supported(&method.basics));
            let known = Vec::from_iter(known.map(|method| method.basics.name.as_str()));
            let message = format!("no component has the {what} that spec.backup asks for; the methods are {known:?}");
            return Some(Err(cluster.key().wait(Reason::Unsupported, message)));
        }
    }
    let wait = schedules.iter().flat_map(|schedule| &schedule.status).flat_map(|status| &status.waits).next();
    (!schedules.is_empty()).then(|| wait.cloned().map_or(Ok(()), Err))
}
