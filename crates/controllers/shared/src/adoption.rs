//! Objects that KubeBlocks or RabbitMQ's cluster operator has made. They are left alone until `ashlar adopt` hands them
//! over, and again if that operator returns.
//!
//! After that each object waits until its owner has rewritten it. A pod's inputs are recorded when it is first seen,
//! and those of KubeBlocks' template would make ours look like a change.

use ashlar_api::{
    Cluster, Reason, Wait,
    keys::{annotation, finalizer, label},
    topology::server,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::{Context, Settings};

use crate::lookup;

/// Whether the object is outside the adopted namespaces, while there are any.
pub fn is_left_to_kubeblocks(settings: &Settings, key: &Key) -> bool {
    let adopted = &settings.adopted_namespaces;
    !adopted.is_empty() && !adopted.contains(&key.namespace) && key.namespace != settings.namespace
}

/// Why a Cluster, Component or InstanceSet may not be reconciled yet.
pub fn obstacle(ctx: &Context, key: &Key) -> Option<Wait> {
    if !matches!(key.kind, Kind::Cluster | Kind::Component | Kind::InstanceSet) {
        return None;
    }
    let object = ctx.get_any(key)?;
    if let Some(wait) = cluster_operators_claim(ctx, object) {
        return Some(wait);
    }
    let parts = match key.kind {
        Kind::Cluster => ctx.list_any(Kind::Component, &lookup::scope(ctx.get(&key.namespace, &key.name)?)),
        _ => ctx.get_any(&Key { kind: Kind::InstanceSet, ..key.clone() }).into_iter().chain([object]).collect(),
    };
    let is_theirs = |part: &&dyn AnyObject| {
        part.controller().is_some() && part.annotation(annotation::KUBEBLOCKS_GENERATION).is_some()
    };
    if let Some(part) = parts.into_iter().find(is_theirs) {
        let wait = part.key().wait(Reason::NotAdopted, "KubeBlocks has written it, so Ashlar leaves the Cluster alone");
        return Some(wait.with_remedy("Run `ashlar adopt`."));
    }
    let is_untouched =
        object.annotation(annotation::ADOPTED).is_some() && object.annotation(annotation::APPLIED).is_none();
    (is_untouched && object.controller().is_some() && !object.is_terminating())
        .then(|| key.wait(Reason::Reconciling, "it is being taken over"))
}

/// The wait of a RabbitmqCluster's Cluster, Component or InstanceSet while RabbitMQ's cluster operator has the broker.
///
/// Its CRD alone does not count. That operator adds its finalizer before it acts, and until then pods need repairing.
fn cluster_operators_claim(ctx: &Context, object: &dyn AnyObject) -> Option<Wait> {
    let cluster = match object.kind() {
        Kind::Cluster => object.name(),
        _ if object.label(label::COMPONENT) == server::COMPONENT => object.label(label::INSTANCE),
        _ => return None,
    };
    let broker = lookup::rabbitmq_cluster_of(ctx.get_spec::<Cluster>(object.namespace(), cluster)?)?;
    ctx.get_any(&broker)?.has_finalizer(finalizer::CLUSTER_OPERATOR).then(|| {
        let message = "RabbitMQ's cluster operator has claimed it, so Ashlar leaves the Cluster alone";
        let remedy =
            "Run `ashlar adopt --from rabbitmq` to keep the broker, or add `--undo` to give it to that operator.";
        broker.wait(Reason::NotAdopted, message).with_remedy(remedy)
    })
}
