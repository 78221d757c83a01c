//! Completes the waits that a Cluster reports, with the field of its spec that each concerns and the time it began.

use ashlar_api::{Cluster, Wait};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::overdue::date;

use super::{ComponentGroups, cycles, full_name};

/// The fields of a sharding that are not its template's.
const SHARDING_FIELDS: [&str; 4] = ["name", "shardTemplates", "shardingDef", "shards"];

pub fn gather<'a>(ctx: &mut Context<'a>, cluster: &'a Cluster, groups: &ComponentGroups) -> Vec<Wait> {
    let old = cluster.status.as_ref().map_or(&[][..], |status| &status.waits);
    let mut waits = ctx.waits();
    for wait in &mut waits {
        wait.field = field_path(cluster, groups, wait);
        date(ctx, wait, old);
    }
    if let Some(mut cycle) = cycles::find(ctx, cluster, &waits) {
        date(ctx, &mut cycle, old);
        waits.push(cycle);
        waits.sort_by_key(|wait| wait.reason.info().depth);
    }
    waits
}

/// The path of a wait's field within the Cluster.
fn field_path(cluster: &Cluster, groups: &ComponentGroups, wait: &Wait) -> String {
    let is_concerned = |name: &str| {
        full_name(cluster, name) == wait.component
            || groups.get(name).is_some_and(|group| group.live.iter().any(|live| live.name() == wait.component))
    };
    let component = cluster.spec.component_specs.iter().position(|component| is_concerned(&component.name));
    let sharding = cluster.spec.shardings.iter().position(|sharding| is_concerned(&sharding.name));
    let field = wait.field.as_str();
    if wait.component.is_empty() || field.starts_with("metadata.") {
        return field.into();
    }
    let parent = match (component, sharding) {
        (Some(index), _) => format!("spec.componentSpecs[{index}]"),
        (_, Some(index)) if field.is_empty() || SHARDING_FIELDS.contains(&field) => format!("spec.shardings[{index}]"),
        (_, Some(index)) => format!("spec.shardings[{index}].template"),
        (None, None) => return String::new(),
    };
    if field.is_empty() { parent } else { format!("{parent}.{field}") }
}
