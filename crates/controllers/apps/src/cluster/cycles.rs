//! Finds components that wait for each other, within one Cluster or across several.

use std::collections::BTreeSet;

use ashlar_api::{Cluster, Reason, Wait, names};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;

/// How long a cycle must last to be reported. Two components that start together briefly wait for each other.
const SETTLING_SECONDS: i64 = 2;

/// A Cluster, and one of its waits.
type Link<'a> = (&'a Cluster, &'a Wait);

/// A wait that describes a cycle, if there is one. `waits` are the Cluster's own, as they are about to be reported.
pub fn find<'a>(ctx: &mut Context<'a>, cluster: &'a Cluster, waits: &[Wait]) -> Option<Wait> {
    waits.iter().filter(|wait| is_link(wait)).find_map(|first| {
        let mut path = vec![(cluster, first)];
        let is_closed = close(ctx, &mut path, waits, &mut BTreeSet::new());
        let newest = path.iter().filter_map(|(_, wait)| Some(wait.since.as_ref()?.0)).max()?;
        if !is_closed || !ctx.has_elapsed(newest, SETTLING_SECONDS) {
            return None;
        }
        let links: Vec<String> =
            path.iter().map(|(_, wait)| format!("{} waits for {}", wait.component, wait.object)).collect();
        let message = format!("it is part of a cycle: {}", links.join("; "));
        Some(
            Wait { reason: Reason::ReferenceCycle, message, ..first.clone() }.with_remedy("Remove one of these links."),
        )
    })
}

/// Whether the wait can end only when another component makes progress.
fn is_link(wait: &Wait) -> bool {
    match (wait.reason, wait.object.kind.as_str()) {
        (Reason::MissingObject, "Secret") | (Reason::RoleUnknown, "Component") => true,
        (Reason::Predecessor | Reason::MissingObject, "Component") => wait.object.name != wait.component,
        _ => false,
    }
}

/// Whether `wait` is for an object of the component that `other` blocks.
fn leads_to(wait: &Wait, (cluster, other): Link) -> bool {
    let rest = wait.object.name.strip_prefix(&other.component).filter(|_| !other.component.is_empty());
    cluster.namespace() == wait.object.namespace
        && match wait.object.kind.as_str() {
            // Users name their own Secrets after the component that reads them, so only account Secrets count here.
            "Secret" if wait.component == other.component => rest.is_some_and(|rest| rest.starts_with("-account-")),
            "Secret" => rest.is_some_and(|rest| rest.starts_with('-')),
            _ => rest == Some(""),
        }
}

/// Extends the path until it leads back to its start. Returns whether it does.
fn close<'p: 'w, 'w>(
    ctx: &Context<'p>,
    path: &mut Vec<Link<'w>>,
    own: &'w [Wait],
    seen: &mut BTreeSet<(&'w str, &'w str)>,
) -> bool {
    let (Some(&start), Some(&(_, last))) = (path.first(), path.last()) else { return false };
    if leads_to(last, start) {
        return true;
    }
    if !seen.insert((&last.object.namespace, &last.object.name)) {
        return false;
    }
    for cluster in
        names::prefixes(&last.object.name).filter_map(|name| ctx.get::<Cluster>(&last.object.namespace, name))
    {
        let reported = cluster.status.as_ref().map_or(&[][..], |status| &status.waits);
        let waits = if cluster.uid() == start.0.uid() { own } else { reported };
        for next in waits.iter().filter(|next| is_link(next) && leads_to(last, (cluster, next))) {
            path.push((cluster, next));
            if close(ctx, path, own, seen) {
                return true;
            }
            path.pop();
        }
    }
    false
}
