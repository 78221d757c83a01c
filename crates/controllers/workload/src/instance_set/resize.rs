//! More CPU or memory for a pod that keeps running.
//!
//! Only growth is done in place: a finished init container keeps its amounts, and the node would go on reserving them.

use std::collections::BTreeMap;

use ashlar_api::{
    Reason, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event, Verb, Written};
use ashlar_shared::{pods, quantity};
use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};
use serde_json::json;

use super::{Replica, Set, inputs::Inputs, reload::Need};

/// Stands for a digest, and equals none.
const NO_DIGEST: &str = "-";

/// CPU and memory under names such as `limits.cpu`. A limit stands in for a request that is not given.
fn amounts(resources: Option<&ResourceRequirements>) -> BTreeMap<String, Option<u128>> {
    let ResourceRequirements { limits, requests, .. } = resources.cloned().unwrap_or_default();
    let sides = [("limits", &limits), ("requests", &limits), ("requests", &requests)];
    let all = sides.into_iter().flat_map(|(side, given)| given.iter().flatten().map(move |amount| (side, amount)));
    let resizable = all.filter(|(_, (name, _))| ["cpu", "memory"].contains(&name.as_str()));
    resizable.map(|(side, (name, amount))| (format!("{side}.{name}"), quantity::thousandths(amount))).collect()
}

/// Each container as it is wanted, and as it is.
fn pairs<'s>(set: &'s Set, replica: &Replica, pod: &'s Pod) -> impl Iterator<Item = (&'s Container, &'s Container)> {
    let wanted = set.template(replica).into_iter().flat_map(|template| &template.spec.containers);
    wanted.filter_map(|wanted| {
        Some((wanted, pod.spec.as_ref()?.containers.iter().find(|container| container.name == wanted.name)?))
    })
}

/// Whether the pod's only change is more CPU or memory, of the kinds that the engine can take while it runs.
pub fn is_possible(set: &Set, replica: &Replica, pod: &Pod) -> bool {
    let old = Inputs::of(pod);
    let allowed = &set.object.spec.resizable;
    let is_all = !old.shape.is_empty()
        && old.shape == replica.inputs.shape
        && Inputs { spec: String::new(), ..replica.inputs.clone() }.change_since(&old).is_none()
        && replica.reload != Need::Restart;
    let fits = |(wanted, live): (&Container, &Container)| {
        let new = amounts(wanted.resources.as_ref());
        let old = amounts(live.resources.as_ref());
        // A pod's QoS class cannot change.
        let is_guaranteed = |amounts: &BTreeMap<String, _>| {
            ["cpu", "memory"]
                .iter()
                .all(|name| amounts.get(&format!("limits.{name}")) == amounts.get(&format!("requests.{name}")))
        };
        new.keys().eq(old.keys())
            && is_guaranteed(&new) == is_guaranteed(&old)
            && new
                .iter()
                .zip(old.values())
                .all(|((name, new), old)| new == old || (new > old && allowed.contains(name)))
    };
    is_all && !allowed.is_empty() && pairs(set, replica, pod).all(fits)
}

/// Takes the next step of a resize. If the API server or the node cannot do it, the pod is marked to be recreated.
pub fn advance(ctx: &mut Context, set: &Set, replica: &Replica, pod: &Pod) -> Result<(), Wait> {
    let old = Inputs::of(pod);
    let differs =
        |wanted: &Container, held: Option<&ResourceRequirements>| amounts(wanted.resources.as_ref()) != amounts(held);
    let changed = pairs(set, replica, pod).filter(|(wanted, live)| differs(wanted, live.resources.as_ref()));
    let changed: Vec<_> = changed.map(|(wanted, _)| {
        let ResourceRequirements { limits, requests, .. } = wanted.resources.clone().unwrap_or_default();
        let requests: BTreeMap<_, _> = limits.iter().chain(&requests).flatten().collect();
        json!({"name": wanted.name, "resources": {"limits": limits.clone().unwrap_or_default(), "requests": requests}})
    }).collect();
    let lags = pairs(set, replica, pod).any(|(wanted, _)| {
        let held =
            pods::statuses(pod).find(|status| status.name == wanted.name).and_then(|status| status.resources.as_ref());
        held.is_some_and(|held| differs(wanted, Some(held)))
    });
    let holds = |name| pods::condition(pod, name).filter(|condition| condition.status == "True");
    let is_refused = match ctx.input.history.writes.get(&(pod.key(), Verb::Resize)) {
        Some(Written::Refused { attempts, .. }) => *attempts >= 3,
        Some(Written::Accepted { .. }) => !changed.is_empty(),
        None => false,
    };
    let has_failed = holds("PodResizeInProgress").is_some_and(|condition| condition.reason.as_deref() == Some("Error"));
    let (inputs, event) = if is_refused || has_failed || holds("PodResizePending").is_some() {
        (Inputs { shape: NO_DIGEST.into(), spec: NO_DIGEST.into(), ..old }, None)
    } else if changed.is_empty() && !lags {
        (replica.inputs.clone(), Some(Event::normal("Resized", format!("resized pod {} in place", pod.name()))))
    } else if old.spec != NO_DIGEST {
        // From here on the pod is no longer what it was made from, even if the spec returns to that.
        (Inputs { spec: NO_DIGEST.into(), ..old }, None)
    } else {
        if !changed.is_empty() {
            ctx.modify(pod, Verb::Resize, json!({"spec": {"containers": changed}}), None);
        }
        return Err(pod.key().wait(Reason::Updating, "it is being resized in place"));
    };
    let metadata =
        json!({"annotations": {annotation::INPUTS: inputs.text()}, "labels": {label::REVISION: inputs.revision()}});
    ctx.patch(pod, json!({"metadata": metadata}), event);
    Ok(())
}
