//! Lifecycle actions that run for a whole Component, such as postProvision.

use ashlar_api::{Action, Component, InstanceSet, Wait, keys::annotation::POST_PROVISION_DONE};
use ashlar_kinds::{AnyObject, Key, Kind, Labels};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{action::Request, pods, precondition::Precondition};

use super::ResolvedComponent;

/// Runs an action in the Component's pods. Succeeds once the action has.
pub fn run(
    ctx: &mut Context,
    component: &Component,
    name: &str,
    action: &Action,
    parameters: Labels,
) -> Result<(), Wait> {
    let pods = pods::of_set(ctx, component.namespace(), component.name());
    let set = Key::new(Kind::InstanceSet, component.namespace(), component.name());
    Request { name, action, parameters, set, pods: &pods, subject: None }.run(ctx).map(drop)
}

/// When postProvision succeeded. The InstanceSet has a copy, in case the Component is deleted by accident.
pub fn provisioned<'a>(component: &'a Component, set: Option<&'a InstanceSet>) -> Option<&'a str> {
    component.annotation(POST_PROVISION_DONE).or(set.and_then(|set| set.annotation(POST_PROVISION_DONE)))
}

pub fn post_provision(ctx: &mut Context, resolved: &ResolvedComponent) {
    let Some(action) = resolved.defined.lifecycle_actions.as_ref().and_then(|actions| actions.post_provision.as_ref())
    else {
        return;
    };
    if let Some(time) = provisioned(resolved.object, resolved.set) {
        ctx.annotate(resolved.object, POST_PROVISION_DONE, time, None);
    } else if pods::of_set(ctx, resolved.namespace(), resolved.name())
        .iter()
        .any(|pod| pods::lacks_driver(pod, &resolved.defined.runtime))
    {
        // Another operator has provisioned the engine.
        ctx.annotate(resolved.object, POST_PROVISION_DONE, &format!("{:.0}", ctx.now()), None);
    } else if resolved.set.is_some() && !resolved.settings.is_stopped() {
        let result = Precondition::check(ctx, resolved.object, "postProvision", action)
            .and_then(|()| run(ctx, resolved.object, "postProvision", action, Labels::new()));
        if ctx.attempt(result).is_some() {
            let event = Event::normal("Provisioned", "postProvision succeeded");
            ctx.annotate(resolved.object, POST_PROVISION_DONE, &format!("{:.0}", ctx.now()), Some(event));
        }
    }
}
