//! A RabbitmqCluster's status: the conditions that its users' tools read, and the waits of its Cluster.

use ashlar_api::{
    ClusterStatus, Phase, Reason, Wait,
    topology::{
        LocalName, RabbitmqCluster, RabbitmqClusterStatus, RabbitmqDefaultUser, RabbitmqSecretReference,
        RabbitmqServiceReference, server,
    },
};
use ashlar_kinds::{AnyObject, labels};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{
    accounts::{PASSWORD, USERNAME},
    conditions::{self, Conditions, FIELDS_IGNORED, MISCONFIGURED, NOTICE},
    overdue, pods, quantity,
    restore_request::RESTORED,
};

use super::{Broker, Ignored, component, pod, secrets};

const RECONCILE_SUCCESS: &str = "ReconcileSuccess";

/// `applied` says whether the Cluster has the spec that the RabbitmqCluster asks for.
pub fn report(ctx: &mut Context, broker: &Broker, applied: Result<(), Wait>, mut ignored: Ignored) {
    let object = broker.object;
    let is_applied = ctx.attempt(applied).is_some();
    let stored = broker.cluster.and_then(|cluster| cluster.status.as_ref());
    let generation = broker.cluster.and_then(|cluster| cluster.metadata.generation);
    let current = stored.filter(|status| status.observed_generation == generation);
    match current {
        Some(status) => status.waits.iter().for_each(|wait| ctx.wait(in_own_terms(broker, wait))),
        None => ctx.wait(object.key().wait(Reason::Reconciling, "its spec is being applied")),
    }
    if let Some(pause) = ctx.pause.clone() {
        ctx.wait(pause);
    }
    let old = object.status.clone().unwrap_or_default();
    let waits = dated_waits(ctx, &old);
    let mut conditions = Conditions::new(ctx, object, &old.conditions);
    let phase = current.and_then(|status| status.phase).unwrap_or(Phase::Updating);
    match waits.first() {
        None if phase != Phase::Running => conditions.set("Ready", false, phase, ""),
        wait => conditions.unless("Ready", "ClusterReady", wait),
    }
    set_pod_conditions(ctx, broker, &mut conditions);
    set_warnings(broker, &mut conditions);
    set_success(&mut conditions, &waits, is_applied);

    let inherited = stored.map_or(&[][..], |status: &ClusterStatus| &status.conditions);
    let prefix = format!("{}: ", server::COMPONENT);
    let items = |name| {
        let items = conditions::listed(inherited, name).into_iter();
        Vec::from_iter(items.map(|item| item.strip_prefix(&prefix).unwrap_or(&item).to_owned()))
    };
    ignored.extend(items(FIELDS_IGNORED));
    conditions.set_list(FIELDS_IGNORED, ignored);
    conditions.set_list(MISCONFIGURED, items(MISCONFIGURED));
    conditions.set_list(NOTICE, items(NOTICE));
    for found in ["Backup", RESTORED].into_iter().filter_map(|name| conditions::find(inherited, name)) {
        conditions.set(&found.type_, found.status == "True", &found.reason, &found.message);
    }

    let secret = secrets::login_secret(broker);
    let new = RabbitmqClusterStatus {
        default_user: secret.as_deref().map(|secret| default_user(broker, secret)),
        binding: secret.map(|name| LocalName { name }),
        conditions: conditions.list,
        observed_generation: object.metadata.generation,
        operator: old.operator.clone(),
        waits,
    };
    publish(ctx, object, &new);
}

/// Reports only the waits. The rest of the status may be another operator's.
pub fn report_standstill(ctx: &mut Context, object: &RabbitmqCluster) {
    if let Some(old) = object.status.as_ref().filter(|_| object.has_own_crd()) {
        let new = RabbitmqClusterStatus { waits: dated_waits(ctx, old), ..old.clone() };
        publish(ctx, object, &new);
    }
}

fn dated_waits(ctx: &mut Context, old: &RabbitmqClusterStatus) -> Vec<Wait> {
    let mut waits = ctx.waits();
    for wait in waits.iter_mut().filter(|wait| wait.since.is_none()) {
        overdue::date(ctx, wait, &old.waits);
    }
    waits
}

fn publish(ctx: &mut Context, object: &RabbitmqCluster, new: &RabbitmqClusterStatus) {
    let old = object.status.as_ref();
    let events: Vec<Event> = overdue::warnings(old.map_or(&[], |old| &old.waits), &new.waits).collect();
    ctx.report(object, old, new, events);
}

/// The wait with the RabbitmqCluster's field in place of the Cluster's.
fn in_own_terms(broker: &Broker, wait: &Wait) -> Wait {
    let is_about = |name: &str| wait.field.split(['.', '[']).any(|part| part == name);
    let fields = [
        ("podSpec", pod::FIELD),
        ("plugins", "rabbitmq.additionalPlugins"),
        ("serviceVersion", "image"),
        ("image", "image"),
        ("volumeClaimTemplates", "persistence"),
        ("resources", "resources"),
        ("replicas", "replicas"),
        ("services", "service"),
        ("backup", "backup"),
        ("restore", "restore"),
    ];
    let field = fields.into_iter().find(|(theirs, _)| is_about(theirs)).map(|(_, own)| format!("spec.{own}"));
    let is_refused_spec =
        wait.reason == Reason::InvalidSpec && ["Cluster", "Component"].contains(&wait.object.kind.as_str());
    let object = if is_refused_spec { broker.object.key().object_name() } else { wait.object.clone() };
    Wait { field: field.unwrap_or_default(), object, ..wait.clone() }
}

fn set_pod_conditions(ctx: &Context, broker: &Broker, conditions: &mut Conditions) {
    let all = pods::of_set(ctx, broker.namespace(), &broker.name_of(server::COMPONENT));
    let ready =
        all.iter().filter(|pod| broker.cluster.is_some() && pods::is_ready(pod) && !pod.is_terminating()).count();
    let wanted = usize::try_from(broker.spec.node_count()).unwrap_or_default();
    let (reason, message) = match wanted {
        0 => ("ScaledToZero", String::new()),
        _ if ready == wanted && all.len() == wanted => ("AllPodsAreReady", String::new()),
        _ => ("NotAllPodsReady", format!("{ready} pods are ready, and the spec asks for {wanted}")),
    };
    conditions.set("AllReplicasReady", reason == "AllPodsAreReady", reason, message);
    let reason = if ready > 0 { "AtLeastOneEndpointAvailable" } else { "NoEndpointsAvailable" };
    conditions.set("ClusterAvailable", ready > 0, reason, "");
}

fn set_warnings(broker: &Broker, conditions: &mut Conditions) {
    let resources = component::resources(broker.spec);
    let [request, limit] =
        [resources.requests, resources.limits].map(|amounts| quantity::whole(amounts?.get("memory")?));
    // Kubernetes takes the limit for a missing request.
    if request.or(limit) == limit {
        conditions.set("NoWarnings", true, "NoWarnings", "");
    } else {
        let message = "RabbitMQ uses its memory limit, so a smaller request risks an eviction. Make them equal.";
        conditions.set("NoWarnings", false, "MemoryRequestAndLimitDifferent", message);
    }
}

fn set_success(conditions: &mut Conditions, waits: &[Wait], is_applied: bool) {
    let is_failure = |wait: &&Wait| {
        let is_own_obstacle = !is_applied && wait.component.is_empty() && wait.reason != Reason::Reconciling;
        is_own_obstacle || wait.reason.info().depth <= Reason::WriteRefused.info().depth
    };
    let Some(wait) = waits.iter().find(is_failure) else {
        return if is_applied {
            conditions.set(RECONCILE_SUCCESS, true, "Success", "");
        } else {
            conditions.set_unknown(RECONCILE_SUCCESS, "Initialising");
        };
    };
    let reason = match wait.reason {
        _ if wait.field == secrets::TLS_FIELD => "TLSError",
        Reason::InvalidSpec => "InvalidConfiguration",
        Reason::Unsupported => "UnsupportedOperation",
        _ => "Error",
    };
    conditions.set(RECONCILE_SUCCESS, false, reason, wait.to_string());
}

fn default_user(broker: &Broker, secret: &str) -> RabbitmqDefaultUser {
    let namespace = broker.namespace();
    let keys = labels([(USERNAME, USERNAME), (PASSWORD, PASSWORD)]);
    RabbitmqDefaultUser {
        secret_reference: Some(RabbitmqSecretReference { keys, name: secret.into(), namespace: namespace.into() }),
        service_reference: Some(RabbitmqServiceReference { name: broker.name().into(), namespace: namespace.into() }),
    }
}
