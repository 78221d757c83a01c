//! What a Cluster adds to the waits that it reports: where in its spec each comes from, and how long it has lasted.

use ashlar_api::{Cluster, Wait};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::overdue::date;

use super::{Members, cycles, full_name};

/// The fields of a sharding that are not its template's.
const SHARDING_FIELDS: [&str; 4] = ["name", "shardTemplates", "shardingDef", "shards"];

pub fn gather<'a>(ctx: &mut Context<'a>, cluster: &'a Cluster, members: &Members) -> Vec<Wait> {
    let old = cluster.status.as_ref().map_or(&[][..], |status| &status.waits);
    let mut waits = ctx.waits();
    for wait in &mut waits {
        wait.field = place(cluster, members, wait);
        date(ctx, wait, old);
    }
    if let Some(mut cycle) = cycles::find(ctx, cluster, &waits) {
        date(ctx, &mut cycle, old);
        waits.push(cycle);
        waits.sort_by_key(|wait| wait.reason.info().depth);
    }
    waits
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
