//! Deleting a Component: preTerminate, then the workload, then the rest.

use ashlar_api::{Component, ComponentDefinition, InstanceSet, Membership, Wait, keys::annotation};
use ashlar_kinds::{AnyObject, Kind, Labels};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{
    accounts,
    deletion::{self, ACCESSORIES},
    pods,
};
use ashlar_workload::instance_set;

use super::{actions, host_ports, scope, workload};

pub fn reconcile<'a>(ctx: &mut Context<'a>, component: &'a Component) {
    if deletion::leaves_orphans(ctx, component) {
        return deletion::orphan(ctx, component, &scope(component), &[&[Kind::InstanceSet], &ACCESSORIES[..]].concat());
    }
    let set = ctx.get::<InstanceSet>(component.namespace(), component.name());
    if let Some(set) = set.filter(|set| set.controller().is_none() || set.is_owned_by(component)) {
        let prepared = pre_terminate(ctx, component, set);
        // The action needs the pods' ConfigMaps and Secrets. In a foreground deletion, the garbage collector would
        // delete them again as fast as they are repaired.
        if prepared.is_err() && !component.has_finalizer("foregroundDeletion") {
            super::repair(ctx, component);
        }
        if ctx.attempt(prepared) == Some(true) && workload::sync_stop_and_retention(ctx, component, set) {
            deletion::retire(ctx, set);
        }
        return;
    }
    let cluster = component.annotation(annotation::CLUSTER_UID);
    let volumes_stay = component.spec.settings.leaves_volumes();
    if !instance_set::sweep(ctx, component.namespace(), component.name(), cluster.unwrap_or_default(), volumes_stay) {
        return;
    }
    let owned = deletion::owned(ctx, component, &scope(component), &ACCESSORIES);
    for object in &owned {
        accounts::dispose(ctx, *object, volumes_stay);
        ctx.wait(deletion::terminating(*object));
    }
    host_ports::release(ctx, component);
    if owned.is_empty() && ctx.is_settled() {
        ctx.remove_our_finalizers(component);
    }
}

/// Runs preTerminate. Returns whether it is recorded as done or skipped.
fn pre_terminate(ctx: &mut Context, component: &Component, set: &InstanceSet) -> Result<bool, Wait> {
    let definition = ctx.get::<ComponentDefinition>("", &component.spec.comp_def);
    let action = definition.and_then(|definition| definition.spec.lifecycle_actions.as_ref()?.pre_terminate.as_ref());
    let is_skipped = |object: &dyn AnyObject| object.flag(annotation::SKIP_PRE_TERMINATE);
    let is_skipped =
        is_skipped(component) || super::cluster_of(ctx, component).is_some_and(|cluster| is_skipped(cluster));
    let Some(action) = action.filter(|_| !is_skipped && component.annotation(annotation::PRE_TERMINATE_DONE).is_none())
    else {
        return Ok(true);
    };
    let has_served = set
        .status
        .iter()
        .flat_map(|status| &status.instance_status)
        .any(|instance| instance.membership == Some(Membership::Member));
    let pods = pods::of_set(ctx, component.namespace(), component.name());
    let event = if has_served && pods.iter().any(|pod| !pod.is_terminating() && pods::running_agent(pod).is_some()) {
        actions::run(ctx, component, "preTerminate", action, Labels::new()).map_err(|wait| {
            let hint = format!(
                "To delete regardless, annotate {} with {}=true.",
                component.key(),
                annotation::SKIP_PRE_TERMINATE
            );
            Wait { remedy: format!("{} {hint}", wait.remedy).trim().into(), ..wait }
        })?;
        Event::normal("PreTerminated", "preTerminate succeeded")
    } else {
        Event::warning("ActionSkipped", "preTerminate was skipped, because it had no pod to run in")
    };
    Ok(ctx.annotate(component, annotation::PRE_TERMINATE_DONE, &format!("{:.0}", ctx.now()), Some(event)))
}
