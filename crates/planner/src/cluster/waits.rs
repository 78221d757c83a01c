//! What a Cluster adds to the waits that it reports: where in its spec each comes from, and how long it has lasted.

use ashlar_api::{Cluster, Wait};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Members, cycles, full_name};
use crate::{AnyObject, Event, pass::Pass};

/// The fields of a sharding that are not its template's.
const SHARDING_FIELDS: [&str; 4] = ["name", "shardTemplates", "shardingDef", "shards"];
const MAX_EVENTS: usize = 3;

pub fn gather<'a>(pass: &mut Pass<'a>, cluster: &'a Cluster, members: &Members) -> Vec<Wait> {
    let old = cluster.status.as_ref().map_or(&[][..], |status| &status.waits);
    let mut waits = pass.waits();
    for wait in &mut waits {
        wait.field = place(cluster, members, wait);
        date(pass, wait, old);
    }
    if let Some(mut cycle) = cycles::find(pass, cluster, &waits) {
        date(pass, &mut cycle, old);
        waits.push(cycle);
        waits.sort_by_key(|wait| wait.reason.nature().depth);
    }
    waits
}

/// A pod that goes from one trouble to the next has been in trouble all along.
fn date(pass: &mut Pass, wait: &mut Wait, old: &[Wait]) {
    let earlier = old.iter().filter(|old| old.object == wait.object).max_by_key(|old| old.reason == wait.reason);
    let now = Timestamp::from_second(pass.now().as_second()).unwrap_or_default();
    let since = earlier.and_then(|old| old.since.as_ref()).map_or(now, |since| since.0);
    wait.since = Some(Time(since));
    wait.overdue = pass.has_elapsed(since, wait.reason.nature().normal_seconds.into());
}

fn place(cluster: &Cluster, members: &Members, wait: &Wait) -> String {
    let is_its = |name: &str| {
        full_name(cluster, name) == wait.component
            || members.get(name).is_some_and(|member| member.live.iter().any(|live| live.name() == wait.component))
    };
    let component = cluster.spec.component_specs.iter().position(|member| is_its(&member.name));
    let sharding = cluster.spec.shardings.iter().position(|member| is_its(&member.name));
    let field = wait.field.as_str();
    let member = match (component, sharding) {
        _ if wait.component.is_empty() || field.starts_with("metadata.") => return field.into(),
        (Some(index), _) => format!("spec.componentSpecs[{index}]"),
        (_, Some(index)) if field.is_empty() || SHARDING_FIELDS.contains(&field) => format!("spec.shardings[{index}]"),
        (_, Some(index)) => format!("spec.shardings[{index}].template"),
        (None, None) => return String::new(),
    };
    if field.is_empty() { member } else { format!("{member}.{field}") }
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
