//! The status of a Database or DatabaseUser.

use ashlar_api::{Phase, database::DatabaseStatus};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{conditions::Conditions, overdue};

use crate::Resource;

/// Writes `status`, with the reconcile's waits and the conditions that follow from them.
pub fn report(ctx: &mut Context, resource: Resource, status: DatabaseStatus) {
    let old = resource.status.cloned().unwrap_or_default();
    let mut waits = ctx.waits();
    for wait in &mut waits {
        overdue::date(ctx, wait, &old.waits);
    }
    let mut conditions = Conditions::new(ctx, resource.object, &old.conditions);
    conditions.set_readiness(Phase::Running, &waits, "Applied");
    conditions.list.retain(|condition| condition.type_ != "ProvisioningStarted");

    let mut events = Vec::from_iter(overdue::warnings(&old.waits, &waits).take(1));
    if status.last_repair != old.last_repair {
        events.push(Event::warning("Repaired", status.last_repair.clone()));
    }
    let changes = |status: &DatabaseStatus| status.password.as_ref().map_or(0, |password| password.changes);
    if changes(&status) != changes(&old) {
        events.push(Event::normal("PasswordChanged", format!("{} has a new password", resource.secret_key())));
    }
    let observed_generation = resource.object.metadata().generation;
    let new = DatabaseStatus { conditions: conditions.list, observed_generation, waits, ..status };
    ctx.report(resource.object, resource.status, &new, events);
}
