//! How long a wait has lasted, and when that is worth a warning.

use ashlar_api::Wait;
use ashlar_runtime::{Context, Event};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

const MAX_EVENTS: usize = 3;

/// Sets when the wait began and whether it is overdue, given the waits of the last status.
///
/// The start carries over from any earlier wait for the same object, so a pod that goes from one problem to the next
/// does not restart the clock.
pub fn date(ctx: &mut Context, wait: &mut Wait, old: &[Wait]) {
    let earlier = old.iter().filter(|old| old.object == wait.object).max_by_key(|old| old.reason == wait.reason);
    let now = Timestamp::from_second(ctx.now().as_second()).unwrap_or_default();
    let since = earlier.and_then(|old| old.since.as_ref()).map_or(now, |since| since.0);
    wait.since = Some(Time(since));
    wait.overdue = ctx.has_elapsed(since, wait.reason.info().normal_seconds.into());
}

/// A warning for each wait that has just become overdue.
pub fn warnings<'a>(old: &'a [Wait], new: &'a [Wait]) -> impl Iterator<Item = Event> + 'a {
    let was_overdue =
        |wait: &Wait| old.iter().any(|old| old.overdue && (old.reason, &old.object) == (wait.reason, &wait.object));
    new.iter()
        .filter(move |wait| wait.overdue && !was_overdue(wait))
        .take(MAX_EVENTS)
        .map(|wait| Event::warning(wait.reason, wait.to_string()))
}
