//! Edits that would take a component out of a Cluster, and its volumes with it, where that is unlikely to be meant.

use ashlar_api::{Cluster, Component, Reason, TerminationPolicy, Wait};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;

use super::{Members, is_retired, layout::Layout};

/// A component is known by its name alone. So a new name, or another topology, would delete it and start an empty one.
pub fn check(ctx: &Context, cluster: &Cluster, layout: &Layout, members: &Members) -> Result<(), Wait> {
    let loses_volumes = |component: &&Component| {
        let settings = &component.spec.settings;
        component.is_owned_by(cluster) && !is_retired(component) && settings.has_volumes() && !settings.leaves_volumes()
    };
    let mut unwanted = members.iter().filter(|(name, _)| layout.wishes.iter().all(|wish| wish.name != **name));
    let Some((removed, _)) = unwanted.find(|(_, member)| member.live.iter().any(loses_volumes)) else { return Ok(()) };
    if cluster.spec.termination_policy == TerminationPolicy::DoNotTerminate {
        let message = format!("its spec no longer has {removed}, whose volumes DoNotTerminate protects");
        let remedy = format!("Put {removed} back. To delete it with its volumes, set terminationPolicy to Delete.");
        return Err(cluster.key().wait(Reason::DeletionBlocked, message).with_remedy(remedy));
    }
    let is_new = |name: &str| members.get(name).is_none_or(|it| it.live.is_empty() && it.record().phase.is_none());
    let Some(added) = layout.wishes.iter().map(|wish| &wish.name).find(|name| is_new(name)) else {
        // A merge patch that names one component drops the others, and that one's own fields too.
        let rest = Vec::from_iter(layout.wishes.iter().map(|wish| wish.name.as_str()));
        return super::rehearse(ctx, cluster, &rest).map_err(|fault| Wait {
            message: format!("{}; the spec also lacks {removed}, which keeps its volumes for now", fault.message),
            remedy: format!("Put {removed} back first, unless it is to be deleted. {}", fault.remedy).trim().into(),
            ..fault
        });
    };
    let message = format!("{added} would start empty in place of {removed}, whose volumes would be deleted");
    let remedy = format!(
        "A component cannot be renamed: put {removed} back. To give its data up, add {added} in one edit and remove \
         {removed} in the next, or create another Cluster."
    );
    Err(cluster.key().invalid(message).with_remedy(remedy).at("spec"))
}
