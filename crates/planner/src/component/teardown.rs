//! Deleting a Component: preTerminate, then the workload, then the rest.

use ashlar_api::{Component, ComponentDefinition, InstanceSet, Membership, Wait, keys::annotation};

use super::{actions, host_ports, scope, workload};
use crate::{
    AnyObject, Event, Kind, accounts,
    deletion::{self, ACCESSORIES},
    instance_set,
    kind::Labels,
    pass::Pass,
    pods,
};

pub fn plan<'a>(pass: &mut Pass<'a>, component: &'a Component) {
    if deletion::leaves_orphans(pass, component) {
        return deletion::orphan(
            pass,
            component,
            &scope(component),
            &[&[Kind::InstanceSet], &ACCESSORIES[..]].concat(),
        );
    }
    let set = pass.get::<InstanceSet>(component.namespace(), component.name());
    if let Some(set) = set.filter(|set| set.controller().is_none() || set.is_owned_by(component)) {
        let prepared = pre_terminate(pass, component, set);
        // The action needs its pods' inputs. The garbage collector of a deletion in the foreground would fight this.
        if prepared.is_err() && !component.has_finalizer("foregroundDeletion") {
            super::repair(pass, component);
        }
        if pass.attempt(prepared) == Some(true) && workload::pass_on_essentials(pass, component, set) {
            deletion::retire(pass, set);
        }
        return;
    }
    let cluster = component.annotation(annotation::CLUSTER_UID);
    let volumes_stay = component.spec.settings.leaves_volumes();
    if !instance_set::sweep(pass, component.namespace(), component.name(), cluster.unwrap_or_default(), volumes_stay) {
        return;
    }
    let owned = deletion::owned(pass, component, &scope(component), &ACCESSORIES);
    for object in &owned {
        accounts::dispose(pass, *object, volumes_stay);
        pass.wait(deletion::terminating(*object));
    }
    host_ports::release(pass, component);
    if owned.is_empty() && pass.is_settled() {
        pass.release(component);
    }
}

/// Returns whether the action is behind us.
fn pre_terminate(pass: &mut Pass, component: &Component, set: &InstanceSet) -> Result<bool, Wait> {
    let definition = pass.get::<ComponentDefinition>("", &component.spec.comp_def);
    let action = definition.and_then(|it| it.spec.lifecycle_actions.as_ref()?.pre_terminate.as_ref());
    let is_skipped = |object: &dyn AnyObject| object.flag(annotation::SKIP_PRE_TERMINATE);
    let is_skipped = is_skipped(component) || super::cluster_of(pass, component).is_some_and(|it| is_skipped(it));
    let Some(action) = action.filter(|_| !is_skipped && component.annotation(annotation::PRE_TERMINATE_DONE).is_none())
    else {
        return Ok(true);
    };
    let has_served =
        set.status.iter().flat_map(|it| &it.instance_status).any(|it| it.membership == Some(Membership::Member));
    let pods = pods::of_set(pass, component.namespace(), component.name());
    let event = if has_served && pods.iter().any(|pod| !pod.is_terminating() && pods::running_agent(pod).is_some()) {
        actions::run(pass, component, "preTerminate", action, Labels::new()).map_err(|wait| {
            let escape = format!(
                "To delete regardless, annotate {} with {}=true.",
                component.key(),
                annotation::SKIP_PRE_TERMINATE
            );
            Wait { remedy: format!("{} {escape}", wait.remedy).trim().into(), ..wait }
        })?;
        Event::normal("PreTerminated", "preTerminate succeeded")
    } else {
        Event::warning("ActionSkipped", "preTerminate was skipped, because it had no pod to run in")
    };
    Ok(pass.annotate(component, annotation::PRE_TERMINATE_DONE, &format!("{:.0}", pass.now()), Some(event)))
}
