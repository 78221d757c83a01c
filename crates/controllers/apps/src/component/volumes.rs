//! Rejects changes that would separate pods from the PVCs that hold their data.

use std::collections::BTreeSet;

use ashlar_api::{DesiredState, Membership, Reason, Wait, keys::annotation};
use ashlar_kinds::AnyObject;
use ashlar_shared::pods;
use ashlar_workload::instance_set::is_leading;

use super::ResolvedComponent;

/// Once a pod has served, a mounted volume claim template must keep its name and its prefix.
pub fn check(resolved: &ResolvedComponent) -> Result<(), Wait> {
    let Some(set) = resolved.set.filter(|_| resolved.has_served()) else { return Ok(()) };
    let containers = set.spec.template.spec.iter().flat_map(pods::containers);
    let mounted: BTreeSet<&str> = containers.flat_map(pods::used_volumes).collect();
    let groups: BTreeSet<&str> = resolved.instances.iter().map(|instance| instance.template.as_str()).collect();
    for group in groups {
        // An instance template's volume claim template replaces the component's of the same name.
        let own = set.spec.instances.iter().filter(|template| template.variation.name == group);
        let current = own.flat_map(|template| &template.volume_claim_templates).chain(&set.spec.volume_claim_templates);
        let own = resolved.settings.instances.iter().filter(|template| template.variation.name == group);
        let wanted =
            own.flat_map(|template| &template.volume_claim_templates).chain(&resolved.settings.volume_claim_templates);
        let mut unchecked = mounted.clone();
        for current in
            current.filter_map(|claim| claim.metadata.as_ref()).filter(|claim| unchecked.remove(claim.name.as_str()))
        {
            let prefix = current.annotations.get(annotation::CLAIM_PREFIX).map_or("", String::as_str);
            let given = wanted.clone().find(|claim| claim.name == current.name);
            let is_new_group =
                !group.is_empty() && set.spec.instances.iter().all(|template| template.variation.name != group);
            let change = match given {
                None => "removed or renamed",
                Some(given) if !is_new_group && prefix_of(given) != prefix => "given another persistentVolumeClaimName",
                Some(_) => continue,
            };
            let message = format!("the volume claim template {} holds data, so it cannot be {change}", current.name);
            let remedy = "Put it back. To move the data to other volumes, restore a backup into a new Cluster.";
            return Err(resolved.invalid(message).with_remedy(remedy).at("volumeClaimTemplates"));
        }
    }
    Ok(())
}

/// Rejects a scale-in that may drop the only copy of the data.
///
/// An engine that elects its own leader stops waiting for a pod that is no longer listed, even if the others are empty.
/// So while there is no leader, as after a stop, a pod that is down is removed only through `offlineInstances`.
pub fn check_scale_in(resolved: &ResolvedComponent) -> Result<(), Wait> {
    let elects = pods::has_driver(&resolved.defined.runtime) && !resolved.definition.flag(annotation::FAILOVER);
    let Some(set) = resolved.set.filter(|set| elects && set.spec.roles.iter().any(|role| is_leading(set, &role.name)))
    else {
        return Ok(());
    };
    let records = || set.status.iter().flat_map(|status| &status.instance_status);
    if records().any(|pod| pod.ready && is_leading(set, &pod.role)) {
        return Ok(());
    }
    let is_dropped = |name: &String| {
        resolved.instances.iter().all(|instance| instance.name != *name)
            && !resolved.settings.offline_instances.contains(name)
    };
    let joined = records()
        .filter(|pod| pod.membership == Some(Membership::Member) && pod.desired_state == Some(DesiredState::Active));
    let mut down = joined.filter(|pod| !pod.ready);
    down.find(|pod| is_dropped(&pod.pod_name)).map_or(Ok(()), |pod| {
        let message = format!(
            "{} is not removed while it is down and no pod leads, since it may hold the only copy",
            pod.pod_name
        );
        let remedy =
            "Get the pod running first, or start the Cluster. To give its data up, list it in offlineInstances.";
        Err(resolved.object.key().wait(Reason::LastCopy, message).with_remedy(remedy))
    })
}

fn prefix_of(claim: &ashlar_api::ClaimTemplate) -> &str {
    let annotated = claim.annotations.get(annotation::CLAIM_PREFIX).map_or("", String::as_str);
    if claim.persistent_volume_claim_name.is_empty() { annotated } else { &claim.persistent_volume_claim_name }
}
