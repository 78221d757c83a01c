//! The deletion of a RabbitmqCluster, which lifts its Cluster's protection and waits until that is gone.

use ashlar_api::{TerminationPolicy, keys::finalizer};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event};
use ashlar_shared::deletion;

use super::{Broker, adopted, component};

pub fn reconcile(ctx: &mut Context, broker: &Broker) {
    let object = broker.object;
    let Some(cluster) = broker.cluster.filter(|cluster| cluster.is_owned_by(object) && !object.has_finalizer("orphan"))
    else {
        return ctx.remove_finalizers(object, &[finalizer::RABBITMQ_CLUSTER]);
    };
    let stopped = adopted::allow_stop(ctx, broker);
    if ctx.attempt(stopped).is_none() {
        return;
    }
    // The retention may have changed together with the deletion, or while the spec was refused.
    let mut released = cluster.clone();
    released.spec.termination_policy = TerminationPolicy::Delete;
    for component in &mut released.spec.component_specs {
        component.settings.persistent_volume_claim_retention_policy = Some(component::retention(broker.spec));
    }
    if released.spec == cluster.spec {
        ctx.delete(cluster, None);
    } else {
        ctx.edit(cluster, &released, Event::normal("Deleting", format!("deleting {}", cluster.key())));
    }
    cluster.status.iter().flat_map(|status| &status.waits).for_each(|wait| ctx.wait(wait.clone()));
    ctx.wait(deletion::terminating(cluster));
}
