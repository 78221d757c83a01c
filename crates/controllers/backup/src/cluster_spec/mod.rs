//! The copy of a Cluster's spec that a Backup stores, and the new Cluster that a restore makes from it.

pub mod recorded;

use ashlar_api::{
    Cluster, ClusterComponent, ClusterRestore, RestoreSource, ServiceType, Wait,
    backup::GROUP,
    keys::{annotation, label},
    operations::RestoreOps,
};
use ashlar_kinds::{AnyObject, json_of};
use ashlar_shared::lookup;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use self::recorded::RecordedCluster;

/// The annotations that are copied: those that say how a Cluster runs and who may use it.
const KEPT: &[&str] = &[
    annotation::BACKUP_PASSPHRASE,
    annotation::CERTIFICATE_LIFETIME,
    annotation::DURABILITY,
    annotation::HOST_NETWORK,
    annotation::INIT_PARAMETERS,
    annotation::SHARD_ANTI_AFFINITY,
    annotation::TOPOLOGY_NAMESPACES,
    annotation::VERIFY,
];

/// The Cluster as JSON, with its resolved definitions and versions, because the defaults may differ at restore time.
pub fn serialize(cluster: &Cluster) -> String {
    let mut copy = Cluster::new(cluster.name(), cluster.spec.clone());
    let kept = KEPT.iter().filter_map(|&name| Some((name.to_owned(), cluster.annotation(name)?.to_owned())));
    copy.metadata.annotations = Some(kept.collect());
    copy.spec.restore = None;
    if lookup::rabbitmq_cluster_of(cluster).is_some() {
        detach(&mut copy);
    }
    for (name, component) in components_mut(&mut copy) {
        if let Some(chosen) = lookup::status(cluster, &name) {
            component.component_def = chosen.comp_def.clone();
            component.settings.service_version = chosen.service_version.clone();
            component.settings.extensions = chosen.extensions.clone();
        }
    }
    copy.to_json().to_string()
}

/// Removes what ties a Cluster to its RabbitmqCluster: the objects that go with that, and the labels by which
/// applications select its pods.
fn detach(cluster: &mut Cluster) {
    cluster.spec.termination_policy = Default::default();
    cluster.spec.services.iter_mut().for_each(|service| service.labels.clear());
    for (_, component) in components_mut(cluster) {
        component.settings.labels.clear();
        component.settings.service_account_name.clear();
        component.settings.system_accounts.clear();
    }
}

/// The Cluster's components and the templates of its shardings, by name.
pub fn components_mut(cluster: &mut Cluster) -> impl Iterator<Item = (String, &mut ClusterComponent)> {
    let shardings = cluster
        .spec
        .shardings
        .iter_mut()
        .filter_map(|sharding| Some((sharding.name.clone(), sharding.template.as_mut()?)));
    cluster.spec.component_specs.iter_mut().map(|component| (component.name.clone(), component)).chain(shardings)
}

/// A Cluster that restores the Backup. It omits what would clash with the original: external addresses, and the names
/// of pods and PVCs.
pub fn new_cluster(recorded: &RecordedCluster, namespace: &str, name: &str) -> Result<Cluster, Wait> {
    let backup = recorded.backup;
    let missing = || recorded.missing_spec();
    let mut json: Value = serde_json::from_str(recorded.cluster_text()).map_err(|_| missing())?;
    retarget(&mut json, backup.label(label::INSTANCE), name);
    let mut cluster: Cluster = serde_json::from_value(json).map_err(|_| missing())?;
    let mut annotations = cluster.metadata.annotations.take().unwrap_or_default();
    // The record has the initial parameters, with later changes.
    annotations.retain(|key, _| key != annotation::INIT_PARAMETERS || recorded.record.is_none());
    // The original's policy may have named the passphrase, and the copy's backups must not be stored in the clear.
    let encryption = backup.status.as_ref().and_then(|status| status.encryption_config.as_ref());
    if let Some(secret) =
        encryption.map(|encryption| &encryption.pass_phrase_secret_key_ref).filter(|secret| secret.key == "passphrase")
    {
        annotations.entry(annotation::BACKUP_PASSPHRASE.into()).or_insert(secret.name.clone());
    }
    cluster.metadata = ObjectMeta {
        name: Some(name.into()),
        namespace: Some(namespace.into()),
        annotations: Some(annotations).filter(|all| !all.is_empty()),
        ..Default::default()
    };
    cluster.status = None;
    cluster
        .spec
        .services
        .retain(|service| service.spec.as_ref().is_none_or(|spec| spec.type_.as_deref() != Some("LoadBalancer")));
    for spec in cluster.spec.services.iter_mut().filter_map(|service| service.spec.as_mut()) {
        spec.cluster_ip = spec.cluster_ip.take().filter(|address| address == "None");
        spec.cluster_ips = None;
        for port in spec.ports.iter_mut().flatten() {
            port.node_port = None;
        }
    }
    for sharding in &mut cluster.spec.shardings {
        sharding.offline.clear();
    }
    for (_, component) in components_mut(&mut cluster) {
        component.services.retain(|service| service.service_type != Some(ServiceType::LoadBalancer));
        component.settings.offline_instances = Vec::new();
        component.settings.stop = None;
        for template in component.settings.configs.iter_mut().flat_map(|config| &mut config.config_map) {
            template.name = recorded.template_copy_name(name, "", &template.name).unwrap_or(template.name.clone());
        }
        let overrides =
            component.settings.instances.iter_mut().flat_map(|instance| &mut instance.volume_claim_templates);
        for claim in component.settings.volume_claim_templates.iter_mut().chain(overrides) {
            claim.persistent_volume_claim_name.clear();
        }
    }
    let api_group = GROUP.into();
    let kind = backup.kind().to_string();
    let source = RestoreSource { api_group, kind, name: backup.name().into(), namespace: backup.namespace().into() };
    cluster.spec.restore = Some(ClusterRestore { source, ..Default::default() });
    Ok(cluster)
}

/// The Cluster that an OpsRequest of the type Restore makes.
pub fn restored_cluster(
    recorded: &RecordedCluster,
    request: &RestoreOps,
    namespace: &str,
    name: &str,
) -> Result<Cluster, Wait> {
    let mut cluster = new_cluster(recorded, namespace, name)?;
    if let Some(replicas) = request.replicas {
        lookup::spec_mut(&mut cluster, lookup::name_of(recorded.backup))?.settings.replicas = replicas;
    }
    // Only the schedule is turned off. A manual backup still goes to the original's BackupRepo.
    if let Some(backup) = cluster.spec.backup.as_mut().filter(|_| request.without_schedule) {
        backup.enabled = false;
        backup.pitr_enabled = false;
        backup.incremental_backup_enabled = false;
    }
    if let Some(restore) = &mut cluster.spec.restore {
        restore.pitr.clone_from(&request.restore_point_in_time);
        restore.parameters =
            request.parameters.iter().map(|parameter| (parameter.name.clone(), parameter.value.clone())).collect();
        if !request.env.is_empty() {
            restore
                .parameters
                .insert("dataprotection.kubeblocks.io/restore-env".into(), json_of(&request.env).to_string());
        }
    }
    Ok(cluster)
}

/// Rewrites the label selectors that name the old Cluster to name the new one.
fn retarget(json: &mut Value, old: &str, new: &str) {
    if json.get(label::INSTANCE).is_some_and(|name| name == old) {
        json[label::INSTANCE] = new.into();
    } else if json.get("key").is_some_and(|key| key == label::INSTANCE) && json["values"] == json_of(&[old]) {
        json["values"] = json_of(&[new]);
    }
    match json {
        Value::Object(fields) => fields.values_mut().for_each(|value| retarget(value, old, new)),
        Value::Array(items) => items.iter_mut().for_each(|value| retarget(value, old, new)),
        _ => {}
    }
}
