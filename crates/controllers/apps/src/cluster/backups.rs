//! Each component's BackupPolicy, made from its engine's template, and the deletion of Backups with their Cluster.

use ashlar_api::{
    Cluster, Component,
    backup::{
        Backup, BackupMethod, BackupPolicy, BackupPolicySpec, BackupPolicyTemplate, BackupTarget, ConnectionCredential,
        Encryption, MappedVar, TargetSelector, TargetTemplate,
    },
    keys::{annotation, label},
    names,
    operations::KeySelector,
};
use ashlar_backup as backup;
use ashlar_kinds::{AnyObject, Kind, labels};
use ashlar_runtime::Context;
use ashlar_shared::{index, lookup, pods::literal, truncate::truncate, versions::Pattern};
use k8s_openapi::{
    api::core::v1::EnvVar,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};

use super::{ComponentGroup, ComponentGroups, full_name, is_retired, schedules::ensure_schedule, scope};

const MAX_NAME: usize = 63;

/// The name that KubeBlocks gives the object. A name that is too long is truncated, and ends in its FNV-1a hash.
fn name(cluster: &Cluster, component: &str, suffix: &str) -> String {
    let whole = format!("{}-backup-{suffix}", full_name(cluster, component));
    let hash = whole.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    if whole.len() <= MAX_NAME { whole } else { format!("{}-{hash:08x}", truncate(&whole, MAX_NAME - 9)) }
}

pub fn template_of<'a>(ctx: &Context<'a>, group: &ComponentGroup) -> Option<&'a BackupPolicyTemplate> {
    let definition = &group.live.first()?.spec.comp_def;
    let matches = |template: &&BackupPolicyTemplate| {
        template.status.as_ref().is_some_and(|status| status.matched_comp_defs.contains(definition))
    };
    ctx.list::<BackupPolicyTemplate>(&index::cluster_wide()).into_iter().find(matches)
}

pub fn ensure(ctx: &mut Context, cluster: &Cluster, groups: &ComponentGroups) {
    let mut wanted = Vec::new();
    for (group_name, group) in groups.iter().filter(|(_, group)| group.is_wanted) {
        let [policy, schedule] = ["policy", "schedule"].map(|suffix| name(cluster, group_name, suffix));
        if let Some(template) = template_of(ctx, group) {
            let name_label = if group.is_sharding { label::SHARDING } else { label::COMPONENT };
            let own = labels([
                (label::MANAGED_BY, label::MANAGER),
                (label::INSTANCE, cluster.name()),
                (name_label, group_name),
            ]);
            ensure_policy(ctx, cluster, group, template, cluster.child(&policy, own.clone()));
            ensure_schedule(ctx, cluster, template, &policy, cluster.child(&schedule, own));
        }
        wanted.extend([policy, schedule]);
    }
    for kind in [Kind::BackupPolicy, Kind::BackupSchedule] {
        for stale in ashlar_shared::deletion::owned(ctx, cluster, &scope(cluster), &[kind]) {
            if !wanted.iter().any(|name| name == stale.name()) {
                ctx.delete(stale, None);
            }
        }
    }
}

/// Whether the user has opted the object out of updates from its template.
pub fn is_unsynced(object: &dyn AnyObject) -> bool {
    object.flag(annotation::UNSYNCED)
}

/// Writes the BackupPolicy. Fields that are left out here, such as `encryptionConfig`, are the user's to set.
fn ensure_policy(
    ctx: &mut Context,
    cluster: &Cluster,
    group: &ComponentGroup,
    template: &BackupPolicyTemplate,
    mut metadata: ObjectMeta,
) {
    let live = ctx.get::<BackupPolicy>(cluster.namespace(), metadata.name.as_deref().unwrap_or_default());
    let components = Vec::from_iter(group.live.iter().copied().filter(|component| !is_retired(component)));
    let Some(first) = components.first().filter(|_| !live.is_some_and(|live| is_unsynced(live))) else { return };
    let targets = |target_template: &TargetTemplate| {
        let all =
            Vec::from_iter(components.iter().map(|component| target(component, target_template, group.is_sharding)));
        if group.is_sharding { (None, all) } else { (all.into_iter().next(), Vec::new()) }
    };
    let common = template.spec.target.clone().unwrap_or_default();
    let backup_methods = template.spec.backup_methods.iter().map(|method| {
        let own = method.target.clone().map(|own| TargetTemplate {
            account: if own.account.is_empty() { common.account.clone() } else { own.account },
            container_port: own.container_port.or(common.container_port.clone()),
            ..own
        });
        let (target, targets) = own.as_ref().map(targets).unwrap_or_default();
        let env = method.env.iter().map(|variable| mapped(variable, &first.spec.settings.service_version)).collect();
        BackupMethod { basics: method.basics.clone(), env, target, targets }
    });
    let encrypt = |name: &str| Encryption {
        algorithm: Default::default(),
        pass_phrase_secret_key_ref: KeySelector { name: name.trim().into(), key: "passphrase".into(), optional: false },
    };
    let (target, shards) = targets(&common);
    let spec = BackupPolicySpec {
        backoff_limit: live.map_or(template.spec.backoff_limit, |live| live.spec.backoff_limit),
        backup_methods: backup_methods.collect(),
        backup_repo_name: cluster.spec.backup.as_ref().map(|backup| backup.repo_name.clone()).unwrap_or_default(),
        encryption_config: cluster.annotation(annotation::BACKUP_PASSPHRASE).map(encrypt),
        path_prefix: live.map_or_else(
            || format!("/{}-{}/{}", cluster.name(), cluster.uid(), lookup::name_of(*first)),
            |live| live.spec.path_prefix.clone(),
        ),
        retention_policy: live.map_or(template.spec.retention_policy, |live| live.spec.retention_policy),
        target,
        targets: shards,
        use_kopia: live.is_some_and(|live| live.spec.use_kopia),
    };
    metadata.annotations = Some(labels([(annotation::DEFAULT_POLICY, "true")]));
    ctx.apply(BackupPolicy { metadata, spec, status: None });
}

fn target(component: &Component, target_template: &TargetTemplate, is_shard: bool) -> BackupTarget {
    let selector = |role: &str| {
        let own = |name| (name, component.label(name));
        let mut all = labels([(label::MANAGED_BY, label::MANAGER), own(label::INSTANCE), own(label::COMPONENT)]);
        if component.spec.settings.replicas > 1 && !role.is_empty() {
            all.insert(label::ROLE.into(), role.into());
        }
        all
    };
    let fallback =
        LabelSelector { match_labels: Some(selector(&target_template.fallback_role)), match_expressions: None };
    let login = ConnectionCredential {
        secret_name: names::account_secret(component.name(), &target_template.account),
        username_key: "username".into(),
        password_key: "password".into(),
        ..Default::default()
    };
    BackupTarget {
        name: if is_shard { component.label(label::COMPONENT).into() } else { String::new() },
        connection_credential: (!target_template.account.is_empty()).then_some(login),
        container_port: target_template.container_port.clone(),
        pod_selector: Some(TargetSelector {
            match_labels: selector(&target_template.role),
            fallback_label_selector: (!target_template.fallback_role.is_empty()).then_some(fallback),
            strategy: target_template.strategy,
            use_parent_selected_pods: target_template.use_parent_selected_pods,
            ..Default::default()
        }),
        ..Default::default()
    }
}

/// The variable's value for a service version. An exact match wins over a prefix or a regular expression.
fn mapped(variable: &MappedVar, version: &str) -> EnvVar {
    let find = |fits: &dyn Fn(&str) -> bool| {
        let mut mappings = variable.value_from.iter().flat_map(|source| &source.version_mapping);
        mappings
            .find(|mapping| mapping.service_versions.iter().any(|known| fits(known)))
            .map(|mapping| &mapping.mapped_value)
    };
    let value = find(&|known| known == version).or_else(|| find(&|known| Pattern::new(known).matches(version)));
    literal(&variable.name, value.unwrap_or(&variable.value))
}

/// Deletes the Backups that go with the Cluster. Returns whether the Cluster may go; their files are removed
/// afterwards.
pub fn wipe(ctx: &mut Context, cluster: &Cluster) -> bool {
    let mut backups = ctx.list::<Backup>(&scope(cluster));
    // In a namespace that is being deleted, a Backup learns only from its Cluster that its files are to go.
    backups.retain(|candidate| {
        backup::is_wiped_with(candidate, cluster)
            && (!candidate.is_terminating() || backup::is_file_deletion_undecided(candidate))
    });
    for backup in &backups {
        ctx.delete(*backup, None);
        ctx.wait(ashlar_shared::deletion::terminating(*backup));
    }
    let open_log = backup::unfinished_archive(ctx, cluster);
    ctx.attempt(open_log.map_or(Ok(()), Err)).is_some() && backups.is_empty()
}
