//! Changes that would take pods off the claims that hold their data.

use std::collections::BTreeSet;

use ashlar_api::{DesiredState, Membership, Reason, Wait, keys::annotation};
use ashlar_kinds::AnyObject;
use ashlar_shared::pods;
use ashlar_workload::instance_set::is_leading;

use super::Subject;

/// A claim template that pods mount keeps its name and its prefix, once a pod has served.
pub fn check(subject: &Subject) -> Result<(), Wait> {
    let Some(set) = subject.set.filter(|_| subject.has_members()) else { return Ok(()) };
    let containers = set.spec.template.spec.iter().flat_map(pods::containers);
    let mounted: BTreeSet<&str> = containers.flat_map(pods::used_volumes).collect();
    let groups: BTreeSet<&str> = subject.instances.iter().map(|instance| instance.template.as_str()).collect();
    for group in groups {
        // An instance template's claim takes the place of the component's of the same name.
        let own = set.spec.instances.iter().filter(|it| it.variation.name == group);
        let held = own.flat_map(|it| &it.volume_claim_templates).chain(&set.spec.volume_claim_templates);
        let own = subject.settings.instances.iter().filter(|it| it.variation.name == group);
        let wanted = own.flat_map(|it| &it.volume_claim_templates).chain(&subject.settings.volume_claim_templates);
        let mut open = mounted.clone();
        for held in held.filter_map(|it| it.metadata.as_ref()).filter(|it| open.remove(it.name.as_str())) {
            let prefix = held.annotations.get(annotation::CLAIM_PREFIX).map_or("", String::as_str);
            let given = wanted.clone().find(|it| it.name == held.name);
            let is_new_group = !group.is_empty() && set.spec.instances.iter().all(|it| it.variation.name != group);
            let change = match given {
                None => "removed or renamed",
                Some(given) if !is_new_group && prefix_of(given) != prefix => "given another persistentVolumeClaimName",
                Some(_) => continue,
            };
            let message = format!("the volume claim template {} holds data, so it cannot be {change}", held.name);
            let remedy = "Put it back. To move the data to other volumes, restore a backup into a new Cluster.";
            return Err(subject.invalid(message).with_remedy(remedy).at("volumeClaimTemplates"));
        }
    }
    Ok(())
}

/// An engine that elects its own leader stops waiting for a pod that is no longer listed, even if the others are empty.
/// So while none leads, as after a stop, a pod that is down is given up only by name.
pub fn check_scale_in(subject: &Subject) -> Result<(), Wait> {
    let elects = pods::has_driver(&subject.defined.runtime) && !subject.definition.flag(annotation::FAILOVER);
    let Some(set) = subject.set.filter(|set| elects && set.spec.roles.iter().any(|it| is_leading(set, &it.name)))
    else {
        return Ok(());
    };
    let records = || set.status.iter().flat_map(|status| &status.instance_status);
    if records().any(|pod| pod.ready && is_leading(set, &pod.role)) {
        return Ok(());
    }
    let is_dropped = |name: &String| {
        subject.instances.iter().all(|it| it.name != *name) && !subject.settings.offline_instances.contains(name)
    };
    let members = records()
        .filter(|it| it.membership == Some(Membership::Member) && it.desired_state == Some(DesiredState::Active));
    let mut down = members.filter(|it| !it.ready);
    down.find(|it| is_dropped(&it.pod_name)).map_or(Ok(()), |pod| {
        let message = format!(
            "{} is not removed while it is down and no pod leads, since it may hold the only copy",
            pod.pod_name
        );
        let remedy =
            "Get the pod running first, or start the Cluster. To give its data up, list it in offlineInstances.";
        Err(subject.object.key().wait(Reason::LastCopy, message).with_remedy(remedy))
    })
}

fn prefix_of(claim: &ashlar_api::ClaimTemplate) -> &str {
    let annotated = claim.annotations.get(annotation::CLAIM_PREFIX).map_or("", String::as_str);
    if claim.persistent_volume_claim_name.is_empty() { annotated } else { &claim.persistent_volume_claim_name }
}
