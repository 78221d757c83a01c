//! The one component of a RabbitmqCluster's Cluster.

use ashlar_api::{
    AccountOverride, ClaimTemplate, ClusterComponent, ComponentSettings, ConfigOverride, InstanceUpdateStrategy,
    PasswordSecret, PodManagementPolicy, Retention, RetentionPolicy, RollingUpdate, SetClaimTemplate, Wait,
    keys::{annotation, label},
    topology::{RabbitmqClusterSpec, StatefulSetSpecPatch, server},
};
use ashlar_kinds::Labels;
use ashlar_runtime::Context;
use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaimSpec, ResourceRequirements, VolumeResourceRequirements},
    apimachinery::pkg::{api::resource::Quantity, util::intstr::IntOrString},
};

use super::{Broker, Ignored, config, pod, secrets, vault_injector, version};
use crate::spec::has_claims;

const STATEFUL_SET: &str = "override.statefulSet";
/// RabbitMQ's cluster operator writes this default into every spec.
const DEFAULT_DELAY_SECONDS: i32 = 30;

pub fn build(ctx: &Context, broker: &Broker, ignored: &mut Ignored) -> Result<ClusterComponent, Wait> {
    let set = broker.spec.stateful_set().cloned().unwrap_or_default();
    let metadata = set.template.as_ref().and_then(|template| template.metadata.clone()).unwrap_or_default();
    let pod = pod::build(broker, ignored)?;
    let live = broker.live;
    let count = broker.spec.node_count();

    let mut annotations = vault_injector::annotations(broker)?;
    // A Restart request has put it there, and the pods would restart again without it.
    annotations.extend(live.and_then(|live| live.annotations.get_key_value(annotation::RESTART)).map(owned));
    annotations.extend(metadata.annotations);
    let cookie = PasswordSecret {
        name: broker.name_of(server::COOKIE_ACCOUNT),
        password: secrets::COOKIE_KEY.into(),
        ..Default::default()
    };
    let files = ConfigOverride {
        name: server::CONFIG.into(),
        variables: config::variables(broker, &resources(broker.spec), ignored)?,
        ..Default::default()
    };
    note_ignored(broker, &set, ignored);
    let settings = ComponentSettings {
        annotations,
        configs: vec![files],
        instance_update_strategy: update_strategy(&set, count),
        labels: pod_labels(broker, metadata.labels, ignored),
        persistent_volume_claim_retention_policy: Some(retention(broker.spec)),
        plugins: broker.config.additional_plugins.clone(),
        replicas: if count == 0 { live.map_or(1, |live| live.replicas) } else { count },
        resources: Some(resources(broker.spec)),
        service_account_name: broker.name_of(server::COMPONENT),
        service_version: version::of_image(ctx, broker, &pod.image)?,
        stop: Some(count == 0),
        system_accounts: vec![AccountOverride {
            name: server::COOKIE_ACCOUNT.into(),
            secret_ref: Some(cookie),
            ..Default::default()
        }],
        volume_claim_templates: claims(broker, &set, ignored)?,
        image: pod.image,
        pod_spec: Some(pod.spec),
        scheduling_policy: Some(pod.scheduling),
        ..Default::default()
    };
    let component_def = format!("{}-", server::DEFINITION);
    Ok(ClusterComponent { name: server::COMPONENT.into(), component_def, settings, ..Default::default() })
}

fn owned((key, value): (&String, &String)) -> (String, String) {
    (key.clone(), value.clone())
}

pub fn resources(spec: &RabbitmqClusterSpec) -> ResourceRequirements {
    let amounts =
        |cpu: &str| Some([("cpu".into(), Quantity(cpu.into())), ("memory".into(), Quantity("2Gi".into()))].into());
    spec.resources.clone().unwrap_or(ResourceRequirements {
        requests: amounts("1"),
        limits: amounts("2"),
        claims: None,
    })
}

/// A StatefulSet keeps its PVCs unless its policy says otherwise, so a policy that is given does too.
pub fn retention(spec: &RabbitmqClusterSpec) -> RetentionPolicy {
    let given = spec.stateful_set().and_then(|set| set.persistent_volume_claim_retention_policy.as_ref());
    let choose = |field: fn(&RetentionPolicy) -> Option<Retention>| {
        Some(given.map_or(Retention::Delete, |given| field(given).unwrap_or(Retention::Retain)))
    };
    RetentionPolicy { when_deleted: choose(|given| given.when_deleted), when_scaled: choose(|given| given.when_scaled) }
}

fn claims(broker: &Broker, set: &StatefulSetSpecPatch, ignored: &mut Ignored) -> Result<Vec<ClaimTemplate>, Wait> {
    let field = format!("{STATEFUL_SET}.spec.volumeClaimTemplates");
    let given = &set.volume_claim_templates;
    if broker.has_run && broker.live.is_some_and(|live| live.has_volumes() != has_claims(broker.spec)) {
        let message = "its storage cannot change from 0 or to 0, because the data would be lost";
        return Err(broker.invalid("persistence", message, "Take that change back, or move to a new RabbitmqCluster."));
    }
    if !has_claims(broker.spec) {
        ignored.extend((!given.is_empty()).then(|| format!("{field}: persistence.storage is 0")));
        return Ok(Vec::new());
    }
    if given.is_empty() {
        let persistence = broker.spec.persistence.clone().unwrap_or_default();
        let requests = Some([("storage".into(), persistence.storage.unwrap_or(Quantity("10Gi".into())))].into());
        let spec = PersistentVolumeClaimSpec {
            access_modes: Some(vec!["ReadWriteOnce".into()]),
            resources: Some(VolumeResourceRequirements { requests, limits: None }),
            storage_class_name: persistence.storage_class_name,
            ..Default::default()
        };
        return Ok(vec![ClaimTemplate {
            name: server::DATA_VOLUME.into(),
            annotations: broker.annotations(),
            labels: broker.own_labels(),
            spec: Some(spec),
            ..Default::default()
        }]);
    }
    let claim = |given: &SetClaimTemplate| {
        let metadata = given.metadata.clone().unwrap_or_default();
        ClaimTemplate {
            name: metadata.name,
            annotations: metadata.annotations,
            labels: metadata.labels.into_iter().chain(broker.own_labels()).collect(),
            spec: given.spec.clone(),
            ..Default::default()
        }
    };
    let claims = Vec::from_iter(given.iter().map(claim));
    if claims.iter().all(|claim| claim.name != server::DATA_VOLUME) {
        let message = format!("none of its volume claim templates is named {}", server::DATA_VOLUME);
        return Err(broker.invalid(&field, message, "Add that one: these templates replace the default."));
    }
    Ok(claims)
}

fn pod_labels(broker: &Broker, mut given: Labels, ignored: &mut Ignored) -> Labels {
    let mut fixed = broker.own_labels();
    fixed.extend([(label::INSTANCE.into(), broker.name().into()), (label::MANAGED_BY.into(), label::MANAGER.into())]);
    for (key, value) in fixed {
        if given.remove(&key).is_some_and(|given| given != value) {
            ignored.push(format!("{STATEFUL_SET}.spec.template.metadata.labels: {key} is always {value}"));
        }
    }
    given.insert(label::APP_NAME.into(), broker.name().into());
    given
}

fn update_strategy(set: &StatefulSetSpecPatch, count: i32) -> Option<InstanceUpdateStrategy> {
    let given = set.update_strategy.as_ref()?;
    let partition = given.rolling_update.as_ref().and_then(|rolling| rolling.partition).filter(|first| *first > 0);
    let updated = partition.map(|first| IntOrString::Int(count.saturating_sub(first).max(0)));
    let rolling_update = updated.map(|replicas| RollingUpdate { replicas: Some(replicas), max_unavailable: None });
    Some(InstanceUpdateStrategy { rolling_update, r#type: given.r#type })
}

fn note_ignored(broker: &Broker, set: &StatefulSetSpecPatch, ignored: &mut Ignored) {
    let patch = broker.spec.r#override.as_ref().and_then(|all| all.stateful_set.as_ref());
    let metadata = patch.and_then(|patch| patch.metadata.as_ref());
    let rolling = set.update_strategy.as_ref().and_then(|strategy| strategy.rolling_update.as_ref());
    let has_other_service = !["", &broker.name_of(server::NODES_SERVICE)].contains(&set.service_name.as_str());
    let of_set = [
        (metadata.is_some_and(|given| *given != Default::default()), "metadata: there is no StatefulSet"),
        (set.selector.is_some(), "spec.selector: the operator selects the pods"),
        (has_other_service, "spec.serviceName: the nodes' names follow from the RabbitmqCluster's"),
        (
            set.min_ready_seconds.is_some_and(|seconds| seconds > 0),
            "spec.minReadySeconds: an update waits until a node's queues have caught up",
        ),
        (
            set.pod_management_policy == Some(PodManagementPolicy::OrderedReady),
            "spec.podManagementPolicy: nodes wait for each other, so they start together",
        ),
        (
            rolling.is_some_and(|rolling| rolling.max_unavailable.is_some()),
            "spec.updateStrategy.rollingUpdate.maxUnavailable: one pod is updated at a time",
        ),
    ];
    ignored.extend(of_set.iter().filter(|(is_set, _)| *is_set).map(|(_, text)| format!("{STATEFUL_SET}.{text}")));
    if broker.spec.delay_start_seconds.is_some_and(|seconds| ![0, DEFAULT_DELAY_SECONDS].contains(&seconds)) {
        ignored.push("delayStartSeconds: a node starts as soon as its name resolves".into());
    }
    if broker
        .spec
        .vault()
        .and_then(|vault| vault.default_user_updater_image.as_ref())
        .is_some_and(|image| !image.is_empty())
    {
        ignored.push("secretBackend.vault.defaultUserUpdaterImage: the agent applies a new password itself".into());
    }
}
