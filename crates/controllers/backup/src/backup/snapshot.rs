//! The Cluster as a Backup remembers it, and a new one made from that.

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

use super::moment::Moment;

/// The annotations that say how a Cluster runs, and who may use it.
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

/// With the definitions and versions that were chosen, since the defaults may be others by the time of a restore.
pub fn of(cluster: &Cluster) -> String {
    let mut copy = Cluster::new(cluster.name(), cluster.spec.clone());
    let kept = KEPT.iter().filter_map(|&name| Some((name.to_owned(), cluster.annotation(name)?.to_owned())));
    copy.metadata.annotations = Some(kept.collect());
    copy.spec.restore = None;
    for (name, member) in all_members(&mut copy) {
        if let Some(chosen) = lookup::status(cluster, &name) {
            member.component_def = chosen.comp_def.clone();
            member.settings.service_version = chosen.service_version.clone();
        }
    }
    copy.to_json().to_string()
}

pub fn all_members(cluster: &mut Cluster) -> impl Iterator<Item = (String, &mut ClusterComponent)> {
    let shardings = cluster.spec.shardings.iter_mut().filter_map(|it| Some((it.name.clone(), it.template.as_mut()?)));
    cluster.spec.component_specs.iter_mut().map(|it| (it.name.clone(), it)).chain(shardings)
}

/// It leaves out what would compete with the original: its addresses outside Kubernetes, and its pods' names.
pub fn revive(moment: &Moment, namespace: &str, name: &str) -> Result<Cluster, Wait> {
    let backup = moment.backup;
    let lack = || moment.lack();
    let mut json: Value = serde_json::from_str(moment.cluster_text()).map_err(|_| lack())?;
    retarget(&mut json, backup.label(label::INSTANCE), name);
    let mut cluster: Cluster = serde_json::from_value(json).map_err(|_| lack())?;
    let mut annotations = cluster.metadata.annotations.take().unwrap_or_default();
    // The record has them, with what was changed later.
    annotations.retain(|key, _| key != annotation::INIT_PARAMETERS || moment.record.is_none());
    // The original's policy may have named the passphrase, and the copy's backups must not be stored in the clear.
    let encryption = backup.status.as_ref().and_then(|status| status.encryption_config.as_ref());
    if let Some(secret) = encryption.map(|it| &it.pass_phrase_secret_key_ref).filter(|it| it.key == "passphrase") {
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
        .retain(|it| it.spec.as_ref().is_none_or(|spec| spec.type_.as_deref() != Some("LoadBalancer")));
    for spec in cluster.spec.services.iter_mut().filter_map(|service| service.spec.as_mut()) {
        spec.cluster_ip = spec.cluster_ip.take().filter(|address| address == "None");
        spec.cluster_ips = None;
        spec.ports.iter_mut().flatten().for_each(|port| port.node_port = None);
    }
    cluster.spec.shardings.iter_mut().for_each(|sharding| sharding.offline.clear());
    for (_, member) in all_members(&mut cluster) {
        member.services.retain(|service| service.service_type != Some(ServiceType::LoadBalancer));
        member.settings.offline_instances = Vec::new();
        member.settings.stop = None;
        for template in member.settings.configs.iter_mut().flat_map(|config| &mut config.config_map) {
            template.name = moment.copy_of(name, "", &template.name).unwrap_or(template.name.clone());
        }
        let varied = member.settings.instances.iter_mut().flat_map(|it| &mut it.volume_claim_templates);
        let claims = member.settings.volume_claim_templates.iter_mut().chain(varied);
        claims.for_each(|claim| claim.persistent_volume_claim_name.clear());
    }
    let api_group = GROUP.into();
    let kind = backup.kind().to_string();
    let source = RestoreSource { api_group, kind, name: backup.name().into(), namespace: backup.namespace().into() };
    cluster.spec.restore = Some(ClusterRestore { source, ..Default::default() });
    Ok(cluster)
}

/// The Cluster that an OpsRequest of the type Restore makes.
pub fn restored_cluster(moment: &Moment, request: &RestoreOps, namespace: &str, name: &str) -> Result<Cluster, Wait> {
    let mut cluster = revive(moment, namespace, name)?;
    if let Some(replicas) = request.replicas {
        lookup::spec_mut(&mut cluster, lookup::name_of(moment.backup))?.settings.replicas = replicas;
    }
    // A backup that is asked for by hand still goes to the original's BackupRepo.
    if let Some(backup) = cluster.spec.backup.as_mut().filter(|_| request.without_schedule) {
        backup.enabled = false;
        backup.pitr_enabled = false;
        backup.incremental_backup_enabled = false;
    }
    if let Some(restore) = &mut cluster.spec.restore {
        restore.pitr.clone_from(&request.restore_point_in_time);
        restore.parameters = request.parameters.iter().map(|it| (it.name.clone(), it.value.clone())).collect();
        let env = ("dataprotection.kubeblocks.io/restore-env".into(), json_of(&request.env).to_string());
        restore.parameters.extend((!request.env.is_empty()).then_some(env));
    }
    Ok(cluster)
}

/// Selectors that name the old Cluster come to name the new one.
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
