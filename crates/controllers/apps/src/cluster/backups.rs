//! Each member's BackupPolicy, from its engine's template, and what becomes of Backups when their Cluster goes.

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
use ashlar_backup::backup;
use ashlar_kinds::{AnyObject, Kind, labels};
use ashlar_runtime::Context;
use ashlar_shared::{index, lookup, pods::literal, truncate::truncate, versions::Pattern};
use k8s_openapi::{
    api::core::v1::EnvVar,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};

use super::{Member, Members, full_name, is_retired, schedules::keep_schedule, scope};

const MAX_NAME: usize = 63;

/// As upstream has it: one that is too long ends in its FNV-1a hash.
fn name(cluster: &Cluster, member: &str, suffix: &str) -> String {
    let whole = format!("{}-backup-{suffix}", full_name(cluster, member));
    let hash = whole.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    if whole.len() <= MAX_NAME { whole } else { format!("{}-{hash:08x}", truncate(&whole, MAX_NAME - 9)) }
}

pub fn template_of<'a>(ctx: &Context<'a>, member: &Member) -> Option<&'a BackupPolicyTemplate> {
    let definition = &member.live.first()?.spec.comp_def;
    let matches =
        |it: &&BackupPolicyTemplate| it.status.as_ref().is_some_and(|it| it.matched_comp_defs.contains(definition));
    ctx.list::<BackupPolicyTemplate>(&index::cluster_wide()).into_iter().find(matches)
}

pub fn provide(ctx: &mut Context, cluster: &Cluster, members: &Members) {
    let mut wanted = Vec::new();
    for (member_name, member) in members.iter().filter(|(_, member)| member.is_wanted) {
        let [policy, schedule] = ["policy", "schedule"].map(|suffix| name(cluster, member_name, suffix));
        if let Some(template) = template_of(ctx, member) {
            let subject = if member.is_sharding { label::SHARDING } else { label::COMPONENT };
            let own = labels([
                (label::MANAGED_BY, label::MANAGER),
                (label::INSTANCE, cluster.name()),
                (subject, member_name),
            ]);
            keep_policy(ctx, cluster, member, template, cluster.child(&policy, own.clone()));
            keep_schedule(ctx, cluster, template, &policy, cluster.child(&schedule, own));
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

pub fn is_unsynced(object: &dyn AnyObject) -> bool {
    object.flag(annotation::UNSYNCED)
}

/// What is left out here, such as `encryptionConfig`, is the user's to set.
fn keep_policy(
    ctx: &mut Context,
    cluster: &Cluster,
    member: &Member,
    template: &BackupPolicyTemplate,
    mut metadata: ObjectMeta,
) {
    let live = ctx.get::<BackupPolicy>(cluster.namespace(), metadata.name.as_deref().unwrap_or_default());
    let components = Vec::from_iter(member.live.iter().copied().filter(|it| !is_retired(it)));
    let Some(first) = components.first().filter(|_| !live.is_some_and(|live| is_unsynced(live))) else { return };
    let targets = |wish: &TargetTemplate| {
        let all = Vec::from_iter(components.iter().map(|component| target(component, wish, member.is_sharding)));
        if member.is_sharding { (None, all) } else { (all.into_iter().next(), Vec::new()) }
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

fn target(component: &Component, wish: &TargetTemplate, is_shard: bool) -> BackupTarget {
    let selector = |role: &str| {
        let own = |name| (name, component.label(name));
        let mut all = labels([(label::MANAGED_BY, label::MANAGER), own(label::INSTANCE), own(label::COMPONENT)]);
        all.extend(
            (component.spec.settings.replicas > 1 && !role.is_empty()).then(|| (label::ROLE.into(), role.into())),
        );
        all
    };
    let fallback = LabelSelector { match_labels: Some(selector(&wish.fallback_role)), match_expressions: None };
    let login = ConnectionCredential {
        secret_name: names::account_secret(component.name(), &wish.account),
        username_key: "username".into(),
        password_key: "password".into(),
        ..Default::default()
    };
    BackupTarget {
        name: if is_shard { component.label(label::COMPONENT).into() } else { String::new() },
        connection_credential: (!wish.account.is_empty()).then_some(login),
        container_port: wish.container_port.clone(),
        pod_selector: Some(TargetSelector {
            match_labels: selector(&wish.role),
            fallback_label_selector: (!wish.fallback_role.is_empty()).then_some(fallback),
            strategy: wish.strategy,
            use_parent_selected_pods: wish.use_parent_selected_pods,
            ..Default::default()
        }),
        ..Default::default()
    }
}

/// The very version wins over a prefix or a regular expression.
fn mapped(variable: &MappedVar, version: &str) -> EnvVar {
    let find = |fits: &dyn Fn(&str) -> bool| {
        let mut mappings = variable.value_from.iter().flat_map(|source| &source.version_mapping);
        mappings.find(|it| it.service_versions.iter().any(|it| fits(it))).map(|it| &it.mapped_value)
    };
    let value = find(&|known| known == version).or_else(|| find(&|known| Pattern::new(known).matches(version)));
    literal(&variable.name, value.unwrap_or(&variable.value))
}

/// Returns whether the Cluster may go. Its Backups' files are removed afterwards, without it.
pub fn wipe(ctx: &mut Context, cluster: &Cluster) -> bool {
    let mut backups = ctx.list::<Backup>(&scope(cluster));
    // In a namespace that is being deleted, a Backup learns only from its Cluster that its files are to go.
    backups.retain(|it| backup::is_wiped_with(it, cluster) && (!it.is_terminating() || backup::is_undecided(it)));
    for backup in &backups {
        ctx.delete(*backup, None);
        ctx.wait(ashlar_shared::deletion::terminating(*backup));
    }
    let open_log = backup::open_log(ctx, cluster);
    ctx.attempt(open_log.map_or(Ok(()), Err)).is_some() && backups.is_empty()
}
