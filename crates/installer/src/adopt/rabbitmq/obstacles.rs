//! The states in which a broker must not change hands.
//!
//! Ashlar takes each pod that it finds as up to date, so a change that has not reached the pods would be lost. And it
//! takes the pods as the members, so their number must be the one that is asked for.

use ashlar_api::keys::{annotation, label};
use ashlar_api::topology::{RabbitmqClusterSpec, server};
use ashlar_api::{InstanceSet, Membership, Reason, Wait};
use ashlar_planner::{AnyObject, compare_versions, has_claims};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde::Deserialize;

use super::broker::{Broker, image_of};

const OLDEST_VERSION: &str = "3.12";
/// With another value for one of these, the pod that Ashlar makes would not find the node's data.
const IDENTITY_VARIABLES: [&str; 4] = ["NODENAME", "USE_LONGNAME", "MNESIA_BASE", "MNESIA_DIR"];

/// A condition as the cluster operator writes it, which may lack fields that Kubernetes' own type requires.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
}

/// What either direction needs: a spec that can be read, and that the other operator would act on.
fn settled_spec(broker: &Broker) -> Result<&RabbitmqClusterSpec, String> {
    let spec = broker.spec.as_ref().map_err(|error| format!("Ashlar cannot read it: {error}"))?;
    let metadata = &broker.object.metadata;
    let pause = metadata.labels.iter().find_map(|labels| labels.get(label::PAUSE_RECONCILIATION));
    if metadata.deletion_timestamp.is_some() {
        Err("it is being deleted. Let its operator finish that.".into())
    } else if pause.is_some_and(|value| value == "true") {
        Err(format!("it is paused. Remove the label {}.", label::PAUSE_RECONCILIATION))
    } else if spec.node_count() == 0 {
        Err("it is stopped, so nothing shows which nodes it has. Start it, or delete it.".into())
    } else {
        Ok(spec)
    }
}

pub fn is_ephemeral(spec: &RabbitmqClusterSpec) -> bool {
    !has_claims(spec)
}

/// The obstacles to taking over a broker that the cluster operator has made. `has_their_crd` says whether the status is
/// still that operator's.
pub fn to_takeover(broker: &Broker, has_their_crd: bool) -> Vec<String> {
    let spec = match settled_spec(broker) {
        Ok(spec) => spec,
        Err(obstacle) => return vec![obstacle],
    };
    let Some(set) = broker.stateful_set.as_ref().filter(|set| broker.owns(&set.metadata)) else {
        return vec![format!("it has no StatefulSet {}. Let the cluster operator make it.", broker.set_name())];
    };
    let mut found = unsupported(broker, spec, set);
    let running = set.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
    if running != spec.node_count() {
        found.push(format!(
            "it asks for {} replicas, and its StatefulSet has {running}. Set replicas to {running} until the takeover.",
            spec.node_count()
        ));
    } else if found.is_empty() {
        found.extend(unapplied_spec(broker, has_their_crd).or_else(|| unfinished_rollout(broker, set, running)));
    }
    if broker.cluster.is_some() && !broker.has_own_cluster() {
        found.push(format!("Ashlar would run it through a Cluster {}, and that name is taken.", broker.key.name));
    } else if broker.cluster.is_none() && broker.instance_set.is_some() {
        found
            .push(format!("Ashlar would run it through an InstanceSet {}, and that name is taken.", broker.set_name()));
    }
    found
}

fn unsupported(broker: &Broker, spec: &RabbitmqClusterSpec, set: &StatefulSet) -> Vec<String> {
    let mut found = Vec::new();
    if let Some(version) = version(broker, spec).filter(|version| compare_versions(version, OLDEST_VERSION).is_lt()) {
        found.push(format!("it runs RabbitMQ {version}. Upgrade it to {OLDEST_VERSION} or later."));
    }
    if is_ephemeral(spec) && spec.node_count() > 1 {
        found.push("it has several nodes and no volumes. A restarted node could not rejoin the others.".into());
    }
    let actual = set.spec.clone().unwrap_or_default();
    let [_, nodes] = broker.services();
    if actual.service_name.as_ref() != Some(&nodes.name) {
        found.push(format!("its StatefulSet's serviceName is not {}, so its nodes have other names.", nodes.name));
    }
    if actual.selector.match_labels != Some([(label::APP_NAME.into(), broker.key.name.clone())].into()) {
        found.push("its StatefulSet has a selector of its own, which Ashlar does not follow.".into());
    }
    for name in IDENTITY_VARIABLES.into_iter().filter(|name| sets_variable(spec, name)) {
        found.push(format!("it sets RABBITMQ_{name}, so a pod of Ashlar's would not find the node's data."));
    }
    found
}

/// The version that the cluster operator has read from the broker, or else the one in the image's tag.
fn version<'a>(broker: &'a Broker, spec: &'a RabbitmqClusterSpec) -> Option<&'a str> {
    let annotated = broker.object.metadata.annotations.iter().find_map(|all| all.get(annotation::RABBITMQ_VERSION));
    let image = spec.image.split('@').next().and_then(|name| name.rsplit('/').next());
    let tag = || image?.strip_prefix("rabbitmq:");
    let version = annotated.map(String::as_str).or_else(tag)?.split(['-', '+']).next()?;
    (version.contains('.') && version.split('.').all(|part| part.parse::<u32>().is_ok())).then_some(version)
}

fn overridden_pod(spec: &RabbitmqClusterSpec) -> Option<&PodSpec> {
    spec.stateful_set()?.template.as_ref()?.spec.as_ref()
}

/// In `rabbitmq-env.conf` the prefix is optional.
fn sets_variable(spec: &RabbitmqClusterSpec, name: &str) -> bool {
    let lines = spec.rabbitmq.iter().flat_map(|config| config.env_config.lines());
    let assigned = lines.filter_map(|line| Some(line.split_once('=')?.0.trim().trim_start_matches("export ")));
    let containers =
        overridden_pod(spec).into_iter().flat_map(|pod| &pod.containers).filter(|own| own.name == server::CONTAINER);
    let variables = containers.flat_map(|container| container.env.iter().flatten()).map(|variable| &*variable.name);
    assigned.chain(variables).any(|given| given.trim_start_matches("RABBITMQ_") == name)
}

fn unapplied_spec(broker: &Broker, has_their_crd: bool) -> Option<String> {
    if !has_their_crd {
        let change =
            "its spec has changed since the cluster operator was stopped. Take the change back, or use --undo.";
        return (broker.before.is_some() && broker.unchanged_before().is_none()).then(|| change.into());
    }
    let status = &broker.object.data["status"];
    let conditions = Vec::<Condition>::deserialize(&status["conditions"]).unwrap_or_default();
    let failure =
        conditions.iter().find(|condition| condition.r#type == "ReconcileSuccess" && condition.status != "True");
    let is_observed = status["observedGeneration"].as_i64() == broker.object.metadata.generation;
    let cause = failure.map(|failure| format!(" ({})", format!("{} {}", failure.reason, failure.message).trim()));
    (failure.is_some() || !is_observed).then(|| {
        let cause = cause.unwrap_or_default();
        format!("the cluster operator has not applied its spec{cause}. Let it finish, or take the change back.")
    })
}

fn unfinished_rollout(broker: &Broker, set: &StatefulSet, replicas: i32) -> Option<String> {
    let status = set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation);
    let revision = status.and_then(|status| status.update_revision.as_deref());
    if let Some(pod) = broker.pods.iter().find(|pod| Some(pod.label(label::REVISION)) != revision) {
        return Some(format!("a change has not reached the pod {} yet. Let the update finish.", pod.name()));
    }
    if let Some(pod) = broker.pods.iter().find(|pod| !is_ready(pod)) {
        return Some(format!("the pod {} is not ready.", pod.name()));
    }
    (usize::try_from(replicas) != Ok(broker.pods.len()))
        .then(|| format!("{} of its {replicas} pods exist.", broker.pods.len()))
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    !pod.is_terminating() && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// The obstacles to giving back a broker that Ashlar runs. Its pods need not be ready, since that may be the very reason.
///
/// The cluster operator applies a spec without the checks by which Ashlar has refused or delayed it.
pub fn to_handback(broker: &Broker) -> Vec<String> {
    let spec = match settled_spec(broker) {
        Ok(spec) => spec,
        Err(obstacle) => return vec![obstacle],
    };
    let mut found = Vec::new();
    if is_ephemeral(spec) && !broker.claims.is_empty() {
        found.push("it has volumes, and its spec asks for none. Take that change back.".into());
    } else if is_ephemeral(spec) && restarts_on_handback(broker) {
        found.push("it has no volumes, and the cluster operator would restart its pods. Delete it first.".into());
    }
    let wanted = usize::try_from(spec.node_count()).unwrap_or_default();
    if broker.pods.len() > wanted || broker.instance_set.as_ref().is_some_and(|set| settled_nodes(set) != Some(wanted))
    {
        found.push("its number of nodes is changing. Let Ashlar finish that, or take the change back.".into());
    }
    found.extend(other_image(broker));
    // The cluster operator would carry out what Ashlar has refused, such as a new folder for the data.
    let waits = Vec::<Wait>::deserialize(&broker.object.data["status"]["waits"]).unwrap_or_default();
    if let Some(wait) = waits.iter().find(|wait| found.is_empty() && wait.reason == Reason::InvalidSpec) {
        found.push(format!("Ashlar has refused its spec: {}. Take that change back.", wait.message));
    }
    found
}

/// The obstacle in a spec that names another image than Ashlar runs. An upgrade cannot be undone, and nobody may have
/// asked for it: the cluster operator's webhook fills in an image that is missing.
pub fn other_image(broker: &Broker) -> Option<String> {
    let spec = broker.spec.as_ref().ok()?;
    let wanted = overridden_pod(spec).and_then(image_of).unwrap_or(&spec.image);
    let running = broker.own_image().filter(|image| !wanted.is_empty() && *image != wanted)?;
    Some(format!("it runs {running}, and its spec names {wanted}. Set the image to the one that runs, for now."))
}

/// The number of nodes, unless one is joining or leaving.
fn settled_nodes(set: &InstanceSet) -> Option<usize> {
    let mut records = set.status.iter().flat_map(|status| &status.instance_status);
    let wanted = usize::try_from(set.spec.replicas).ok()?;
    let is_settled = |membership| matches!(membership, Some(Membership::Member | Membership::Bootstrapping));
    (records.clone().count() <= wanted && records.all(|record| is_settled(record.membership))).then_some(wanted)
}

/// Whether the cluster operator would find a pod that it has not made, or a spec that it has not seen.
pub fn restarts_on_handback(broker: &Broker) -> bool {
    broker.unchanged_before().is_none() || broker.pods_with_agent().next().is_some()
}
