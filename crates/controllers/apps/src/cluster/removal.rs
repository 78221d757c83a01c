//! Rejects edits that would remove a component and its volumes, where that is unlikely to be intended.

use ashlar_api::{Cluster, Component, Reason, TerminationPolicy, Wait};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;

use super::{ComponentGroups, is_retired, layout::Layout};

/// A component is identified by its name alone, so a new name or another topology would replace it with an empty one.
pub fn check(ctx: &Context, cluster: &Cluster, layout: &Layout, groups: &ComponentGroups) -> Result<(), Wait> {
    let loses_volumes = |component: &&Component| {
        let settings = &component.spec.settings;
        component.is_owned_by(cluster) && !is_retired(component) && settings.has_volumes() && !settings.leaves_volumes()
    };
    let mut unwanted = groups.iter().filter(|(name, _)| layout.components.iter().all(|desired| desired.name != **name));
    let Some((removed, _)) = unwanted.find(|(_, group)| group.live.iter().any(loses_volumes)) else { return Ok(()) };
    if cluster.spec.termination_policy == TerminationPolicy::DoNotTerminate {
        let message = format!("its spec no longer has {removed}, whose volumes DoNotTerminate protects");
        let remedy = format!("Put {removed} back. To delete it with its volumes, set terminationPolicy to Delete.");
        return Err(cluster.key().wait(Reason::DeletionBlocked, message).with_remedy(remedy));
    }
    let is_new =
        |name: &str| groups.get(name).is_none_or(|group| group.live.is_empty() && group.record().phase.is_none());
    let Some(added) = layout.components.iter().map(|desired| &desired.name).find(|name| is_new(name)) else {
        // A merge patch that names one component drops the others, and also the fields that it omits from the named
        // one.
        let rest = Vec::from_iter(layout.components.iter().map(|desired| desired.name.as_str()));
        return super::dry_run(ctx, cluster, &rest).map_err(|fault| Wait {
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
