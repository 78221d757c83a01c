//! The status of a topology object. Conditions and events have the names that RabbitMQ's own operator gives them.

use ashlar_api::{
    Reason, Wait,
    topology::{TopologyCondition, TopologyStatus},
};
use ashlar_runtime::{Context, Event};
use ashlar_shared::overdue;

use super::{Halt, Resource, Spec, Step};

pub const READY: &str = "Ready";
pub const FINISHED: &str = "Finished";

pub fn report(ctx: &mut Context, resource: Resource, mut status: TopologyStatus, outcome: Step) {
    let is_done = outcome.is_ok();
    match outcome {
        Err(Halt::Wait(wait)) => ctx.wait(wait),
        // A pause is reported only when it holds back a change.
        Err(Halt::Acting) => {
            if let Some(wait) = ctx.pause.clone() {
                ctx.wait(wait);
            }
        }
        Err(Halt::Reading) | Ok(()) => {}
    }
    let old = std::mem::take(&mut status.waits);
    let mut waits = ctx.waits();
    for wait in &mut waits {
        overdue::date(ctx, wait, &old);
    }
    match waits.first() {
        Some(wait) => set(ctx, &mut status, READY, false, "FailedCreateOrUpdate", wait.to_string()),
        None if !is_done => return,
        None => {
            status.observed_generation = resource.object.metadata().generation;
            set(ctx, &mut status, READY, true, "SuccessfulCreateOrUpdate", String::new());
            if matches!(resource.spec, Spec::User(_)) && !status.holds("PasswordSynced") {
                set(ctx, &mut status, "PasswordSynced", true, "SuccessfulPasswordSync", String::new());
            }
        }
    }
    let reason = event_reason(resource, waits.first());
    let events =
        overdue::warnings(&old, &waits).take(1).map(|event| Event { reason: reason.into(), ..event }).collect();
    ctx.report(resource.object, resource.status, &TopologyStatus { waits, ..status }, events);
}

fn event_reason(resource: Resource, wait: Option<&Wait>) -> &'static str {
    if resource.object.is_terminating() {
        return "FailedDelete";
    }
    match wait {
        Some(Wait { reason: Reason::BrokerStopped, .. }) => "ClusterScaledToZero",
        Some(wait) if wait.field == "spec.rabbitmqClusterReference" => "FailedCreateOrUpdate",
        _ => "FailedDeclare",
    }
}

pub fn set_finished(ctx: &Context, status: &mut TopologyStatus, has_finished: bool) {
    if has_finished {
        set(ctx, status, FINISHED, true, "DeleteAfter", "it has removed itself; an edit runs it again".into());
    } else {
        status.conditions.retain(|condition| condition.r#type != FINISHED);
    }
}

fn set(ctx: &Context, status: &mut TopologyStatus, name: &str, holds: bool, reason: &str, message: String) {
    let mut new = TopologyCondition {
        r#type: name.into(),
        status: if holds { "True" } else { "False" }.into(),
        reason: reason.into(),
        message,
        last_transition_time: format!("{:.0}", ctx.now()),
    };
    match status.conditions.iter_mut().find(|old| old.r#type == name) {
        Some(old) => {
            if old.status == new.status {
                new.last_transition_time = std::mem::take(&mut old.last_transition_time);
            }
            *old = new;
        }
        None => status.conditions.push(new),
    }
}
