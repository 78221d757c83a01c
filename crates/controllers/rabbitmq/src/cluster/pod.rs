//! What a RabbitmqCluster adds to the definition's pod: its Secrets and files, and the user's override.

use ashlar_api::{
    SchedulingPolicy, Wait,
    keys::{annotation, label},
    topology::server,
};
use ashlar_kinds::{AnyObject, labels};
use ashlar_shared::pods;
use k8s_openapi::{
    DeepMerge,
    api::core::v1::{
        Container, ContainerPort, EmptyDirVolumeSource, KeyToPath, PodSpec, ProjectedVolumeSource, SecretProjection,
        TopologySpreadConstraint, Volume, VolumeMount, VolumeProjection,
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};

use super::{Broker, Ignored, config, secrets};
use crate::spec::has_claims;

pub const FIELD: &str = "override.statefulSet.spec.template.spec";
/// The containers of RabbitMQ's cluster operator whose work the agent does.
const ABSENT_CONTAINERS: [&str; 2] = ["setup-container", "default-user-credential-updater"];
const ZONE: &str = "topology.kubernetes.io/zone";

/// The parts of a component that shape its pods.
pub struct PodSettings {
    pub image: String,
    pub scheduling: SchedulingPolicy,
    pub spec: PodSpec,
}

pub fn build(broker: &Broker, ignored: &mut Ignored) -> Result<PodSettings, Wait> {
    let template = broker.spec.stateful_set().and_then(|set| set.template.as_ref());
    let mut spec = template.and_then(|template| template.spec.clone()).unwrap_or_default();
    remove_unsupported(&mut spec, ignored);
    let scheduling = take_scheduling(broker, &mut spec);

    let position = spec.containers.iter().position(|container| container.name == server::CONTAINER);
    let given = position.map(|position| spec.containers.remove(position));
    let mut container = given.unwrap_or(Container { name: server::CONTAINER.into(), ..Default::default() });
    for name in container.env.iter().flatten().filter_map(|variable| variable.name.strip_prefix("RABBITMQ_")) {
        config::check_variable(broker, FIELD, name)?;
    }
    let image = container.image.take().unwrap_or_else(|| broker.spec.image.clone()).trim().to_owned();
    complete(broker, &mut container);
    spec.containers.insert(0, container);
    add_missing(&mut spec.volumes, volumes(broker), |volume| volume.name.clone());
    add_missing(&mut spec.image_pull_secrets, broker.spec.image_pull_secrets.clone(), |secret| secret.name.clone());
    spec.termination_grace_period_seconds =
        spec.termination_grace_period_seconds.or(broker.spec.termination_grace_period_seconds);
    // Vault's agent and the user's own containers may log in with the token.
    if broker.spec.vault().is_some() || template.is_some() {
        spec.automount_service_account_token.get_or_insert(true);
    }
    Ok(PodSettings { image, scheduling, spec })
}

fn remove_unsupported(spec: &mut PodSpec, ignored: &mut Ignored) {
    for containers in spec.init_containers.iter_mut().chain([&mut spec.containers]) {
        for removed in containers.extract_if(.., |container| ABSENT_CONTAINERS.contains(&container.name.as_str())) {
            ignored.push(format!("{FIELD}: the pods have no {}, since the agent does its work", removed.name));
        }
    }
    if spec.service_account_name.take().or(spec.service_account.take()).is_some() {
        ignored.push(format!("{FIELD}.serviceAccountName: the pods run as the RabbitmqCluster's own account"));
    }
}

/// Workers and image checks follow the component's scheduling policy, so all that decides on a node goes there.
fn take_scheduling(broker: &Broker, spec: &mut PodSpec) -> SchedulingPolicy {
    let mut affinity = broker.spec.affinity.clone();
    affinity.merge_from(spec.affinity.take());
    let spread = TopologySpreadConstraint {
        max_skew: 1,
        topology_key: ZONE.into(),
        when_unsatisfiable: "ScheduleAnyway".into(),
        label_selector: Some(LabelSelector {
            match_labels: Some(labels([(label::APP_NAME, broker.name())])),
            match_expressions: None,
        }),
        ..Default::default()
    };
    let mut constraints = spec.topology_spread_constraints.take();
    let default = (!broker.object.flag(annotation::NO_DEFAULT_SPREAD)).then_some(spread);
    add_missing(&mut constraints, default, |constraint| constraint.topology_key.clone());
    SchedulingPolicy {
        affinity,
        node_name: spec.node_name.take().unwrap_or_default(),
        node_selector: spec.node_selector.take().unwrap_or_default(),
        scheduler_name: spec.scheduler_name.take().unwrap_or_default(),
        tolerations: spec.tolerations.take().unwrap_or_else(|| broker.spec.tolerations.clone()),
        topology_spread_constraints: constraints.unwrap_or_default(),
    }
}

/// Adds the mounts, ports and variables that follow from the spec.
fn complete(broker: &Broker, container: &mut Container) {
    let config = &broker.config;
    let files = [
        (server::ADVANCED_FILE, &config.advanced_config),
        (server::ENV_FILE, &config.env_config),
        (server::INET_FILE, &config.erlang_inet_config),
    ];
    let files = files.into_iter().filter(|(_, text)| !text.trim().is_empty()).map(|((file, _), _)| VolumeMount {
        name: server::CONFIG_VOLUME.into(),
        mount_path: format!("/etc/rabbitmq/{file}"),
        sub_path: Some(file.into()),
        ..Default::default()
    });
    let certificate = (!broker.tls.secret_name.is_empty()).then(|| VolumeMount {
        name: server::TLS_VOLUME.into(),
        mount_path: server::TLS_FOLDER.into(),
        read_only: Some(true),
        ..Default::default()
    });
    let path = |mount: &VolumeMount| mount.mount_path.trim_end_matches('/').to_owned();
    add_missing(&mut container.volume_mounts, files.chain(certificate), path);

    let ports = broker.listeners().filter(|_| broker.has_tls()).map(|listener| ContainerPort {
        name: Some(listener.tls.name.into()),
        container_port: listener.tls.number,
        ..Default::default()
    });
    add_missing(&mut container.ports, ports, |port| port.container_port);

    let switches = [
        (server::ENABLES_FLAGS, broker.spec.auto_enable_all_feature_flags),
        (server::SKIPS_REBALANCE, broker.spec.skip_post_deploy_steps),
    ];
    let switches = switches.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| pods::literal(name, "true"));
    add_missing(&mut container.env, switches, |variable| variable.name.clone());
}

fn volumes(broker: &Broker) -> Vec<Volume> {
    // The operator has checked these Secrets. A restored copy of the broker must start without the first.
    let source = |secret: &str, keys: &[&str], optional| {
        let item = |key: &&str| KeyToPath { key: key.to_string(), path: key.to_string(), mode: None };
        let items = Some(keys.iter().map(item).collect());
        VolumeProjection {
            secret: Some(SecretProjection { name: secret.into(), items, optional }),
            ..Default::default()
        }
    };
    let projected = |name: &str, sources| Volume {
        name: name.into(),
        projected: Some(ProjectedVolumeSource { sources: Some(sources), default_mode: None }),
        ..Default::default()
    };
    let mut volumes = Vec::new();
    if let Some(secret) = secrets::login_secret(broker) {
        volumes.push(projected(server::LOGIN_VOLUME, vec![source(&secret, &[server::LOGIN_FILE], Some(true))]));
    }
    let certificates = Vec::from_iter(secrets::of_tls(broker).map(|(secret, keys)| source(secret, keys, None)));
    if !certificates.is_empty() {
        volumes.push(projected(server::TLS_VOLUME, certificates));
    }
    if !has_claims(broker.spec) {
        let given = broker.spec.persistence.as_ref().and_then(|persistence| persistence.empty_dir.clone());
        let given = given.unwrap_or_default();
        let medium = Some(given.medium).filter(|medium| !medium.is_empty());
        let empty_dir = Some(EmptyDirVolumeSource { medium, size_limit: given.size_limit });
        volumes.push(Volume { name: server::DATA_VOLUME.into(), empty_dir, ..Default::default() });
    }
    volumes
}

/// Adds the items that the user has not given.
fn add_missing<T, K: PartialEq>(given: &mut Option<Vec<T>>, own: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) {
    for item in own {
        if given.iter().flatten().all(|other| key(other) != key(&item)) {
            given.get_or_insert_default().push(item);
        }
    }
}
