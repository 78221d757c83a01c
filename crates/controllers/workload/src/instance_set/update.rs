//! Bringing pods up to date: broken ones at once, the others in role order and only while the rest are well.

use std::cmp::Reverse;

use ashlar_api::{
    Action, InstanceSet, InstanceUpdateType, Membership, PodUpdatePolicy, Reason, UpdateStrategy, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, labels};
use ashlar_runtime::{Context, Event, Verb};
use ashlar_shared::{pods, registries};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::{
    Replica, Set, concurrent_updates, creation, failover,
    inputs::{Change, Inputs},
    last_copy, membership, pooler,
    reload::{self, Need},
    resize, roles,
};

/// How long the role may take to move after a switchover has succeeded.
const SWITCHOVER_TIMEOUT_SECONDS: i64 = 30;

/// Why the replica's pod is out of date, if it is.
pub fn change(replica: &Replica) -> Option<Change> {
    let change = replica.inputs.change_since(&Inputs::of(replica.pod?));
    if replica.reload == Need::Restart {
        change.filter(|change| *change != Change::Images).or(Some(Change::Parameters))
    } else {
        change
    }
}

/// Makes the changes that disturb no serving pod: owners, labels and annotations, and the replacement of broken pods.
pub fn repair(ctx: &mut Context, set: &Set) {
    let is_automatic = !is_manual(set);
    for replica in &set.replicas {
        let Some(pod) = replica.pod.filter(|pod| !pod.is_terminating()) else { continue };
        let has_ended =
            pod.status.as_ref().is_some_and(|status| matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")));
        // An agent that has not reported yet, as after a restart of the operator, may be in the middle of a copy.
        let is_silent = set.object.spec.agent.as_ref().is_some_and(|agent| agent.failover.is_some())
            && replica.health.is_assumed
            && pods::running_agent(pod).is_some();
        let is_lost =
            (replica.health.is_broken || !has_been_ready(pod)) && !is_silent && !failover::is_copying(ctx, pod);
        if !ctx.set_owner(pod, Some(set.object)) {
            continue;
        } else if has_ended {
            // The delay keeps a node that rejects the pod from causing a loop, and lets the status show why it did.
            let created = pod.metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
            if let Err(wait) = last_copy::allow_replacement(ctx, set, replica, pod) {
                ctx.wait(wait);
            } else if ctx.has_elapsed(created, 30) {
                ctx.delete(
                    pod,
                    Some(Event::warning("Replaced", format!("deleted pod {}, which had ended", pod.name()))),
                );
            }
        } else if let Some(change) = change(replica).filter(|_| is_automatic && replica.wanted && is_lost) {
            // If the pod has become ready meanwhile it may be the leader, and must be updated in role order.
            match last_copy::allow_restart(ctx, set, replica) {
                Ok(()) => ctx.delete_unchanged(pod, recreation(pod, change)),
                Err(wait) => ctx.wait(wait),
            }
        } else if is_automatic && is_lost && pods::lacks_image(pod) && registries::have_changed_for(ctx.settings(), pod)
        {
            let message = format!("deleted pod {}, to pull its images with the new mirrors and secrets", pod.name());
            ctx.delete_unchanged(pod, Event::normal("Updated", message));
        } else {
            relabel(ctx, set, replica, pod);
        }
    }
}

/// A pod's Ready condition first appears when the pod starts, so one that has not changed since was never true.
fn has_been_ready(pod: &Pod) -> bool {
    let started = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
    pods::is_ready(pod) || started.is_some_and(|start| pods::readiness_since(pod).as_second() > start.0.as_second() + 1)
}

fn relabel(ctx: &mut Context, set: &Set, replica: &Replica, pod: &Pod) {
    let Some(template) = set.template(replica) else { return };
    let mut labels = creation::pod_labels(replica, template);
    let mut annotations = template.annotations.clone();
    // These describe what runs, so they change with it.
    if change(replica).is_some() {
        labels.retain(|name, _| name != label::SERVICE_VERSION && name != label::APP_COMPONENT);
        annotations.remove(annotation::RESTART);
    }
    annotations.insert(annotation::INPUTS.into(), replica.inputs.complete(&Inputs::of(pod)).text());
    let record = reload::is_newly_adopted(pod).then(|| reload::first_record(set.object)).flatten();
    annotations.extend(record.map(|record| (annotation::RELOADS.into(), record)));
    let held = |name: &String| pod.metadata.labels.as_ref().and_then(|labels| labels.get(name));
    labels.retain(|name, value| held(name) != Some(value));
    annotations.retain(|name, value| pod.annotation(name) != Some(value));
    if !labels.is_empty() || !annotations.is_empty() {
        ctx.patch(pod, json!({"metadata": {"labels": labels, "annotations": annotations}}), None);
    }
}

fn is_manual(set: &Set) -> bool {
    let strategy = set.object.spec.instance_update_strategy.as_ref();
    set.object.spec.paused || strategy.is_some_and(|strategy| strategy.r#type == Some(InstanceUpdateType::OnDelete))
}

/// Updates as many outdated pods as the strategy allows, with the leader last.
pub fn roll(ctx: &mut Context, set: &Set) {
    let spec = &set.object.spec;
    let mut outdated: Vec<(&Replica, &Pod, Change)> = set
        .wanted()
        .filter_map(|replica| Some((replica, replica.pod.filter(|pod| !pod.is_terminating())?, change(replica)?)))
        .collect();
    outdated.sort_by_key(|(replica, ..)| {
        (replica.health.is_available, roles::priority(set.object, &replica.role), Reverse(replica.instance.ordinal))
    });
    let Some(&(first, first_pod, first_change)) = outdated.first() else { return };
    let pending = |reason, why: &str| first_pod.key().wait(reason, format!("{first_change}, and {why}"));

    let rolling =
        spec.instance_update_strategy.as_ref().and_then(|strategy| strategy.rolling_update.clone()).unwrap_or_default();
    let updated = set.wanted().count() - outdated.len();
    let allowed = set.scaled(rolling.replicas.as_ref()).map_or(usize::MAX, |limit| limit.saturating_sub(updated));
    if is_manual(set) || allowed == 0 {
        let remedy = "Delete the pod when it suits you, or change instanceUpdateStrategy.";
        return ctx.wait(pending(Reason::UpdateHeld, "the update strategy holds it back").with_remedy(remedy));
    }

    let is_serial = !spec.roles.is_empty() && spec.member_update_strategy != Some(UpdateStrategy::Parallel);
    let width = if is_serial { 1 } else { set.scaled(rolling.max_unavailable.as_ref()).unwrap_or(1).max(1) };
    // A pod that is ready but not available may be waiting for this very update, so an outdated one holds nothing up.
    let is_down = |replica: &&Replica| {
        let awaits_update =
            !first.health.is_available && replica.pod.is_some_and(pods::is_ready) && change(replica).is_some();
        let is_joining = replica.recorded() != Some(Membership::Member) && replica.name() != first.name();
        replica.health.is_assumed || is_joining || !(replica.health.is_available || awaits_update)
    };
    let down: Vec<&Replica> = set.wanted().filter(is_down).collect();
    let room = width.saturating_sub(down.len()).min(allowed);
    if let Some(other) = down.iter().min_by_key(|replica| replica.name() == first.name()).filter(|_| room == 0) {
        let other = if other.name() == first.name() { "it" } else { other.name() };
        return ctx.wait(pending(Reason::Updating, &format!("it is updated once {other} is available")));
    }

    let priority = roles::priority(set.object, &first.role);
    let peers = outdated.iter().take_while(|(replica, ..)| roles::priority(set.object, &replica.role) == priority);
    for &(replica, pod, change) in peers.take(room) {
        let result = update(ctx, set, replica, pod, change);
        ctx.attempt(result);
    }
    ctx.wait(pending(Reason::Updating, "it is being updated"));
}

fn policy(set: &Set, replica: &Replica, pod: &Pod) -> Option<PodUpdatePolicy> {
    let are_images_new = replica.inputs.images != Inputs::of(pod).images;
    set.object.spec.pod_upgrade_policy.filter(|_| are_images_new).or(set.object.spec.pod_update_policy)
}

fn update(ctx: &mut Context, set: &Set, replica: &Replica, pod: &Pod, change: Change) -> Result<(), Wait> {
    if change == Change::Spec && resize::is_possible(set, replica, pod) {
        concurrent_updates::admit(ctx, set)?;
        return resize::advance(ctx, set, replica, pod);
    }
    let policy = policy(set, replica, pod);
    if policy == Some(PodUpdatePolicy::StrictInPlace) && change != Change::Images {
        let wait = pod.key().wait(Reason::UpdateHeld, format!("{change}, but StrictInPlace forbids recreating it"));
        return Err(wait.with_remedy("Delete the pod when it suits you, or change the policy."));
    }
    let is_in_place = change == Change::Images && policy != Some(PodUpdatePolicy::ReCreate);
    if !is_in_place {
        last_copy::allow_restart(ctx, set, replica)?;
    }
    concurrent_updates::admit(ctx, set)?;
    hand_over(ctx, set, replica)?;
    if set.replicas.len() == 1 {
        pooler::drain(ctx, set, pooler::DRAIN_SECONDS)?;
    }
    if is_in_place {
        replace_images(ctx, set, replica, pod);
    } else {
        ctx.delete(pod, Some(recreation(pod, change)));
    }
    Ok(())
}

fn recreation(pod: &Pod, change: Change) -> Event {
    Event::normal("Updated", format!("deleted pod {}, because {change}", pod.name()))
}

fn replace_images(ctx: &mut Context, set: &Set, replica: &Replica, pod: &Pod) {
    let live = |name: &str| pod.spec.iter().flat_map(|spec| &spec.containers).find(|container| container.name == name);
    let wanted = set.template(replica).into_iter().flat_map(|template| &template.spec.containers);
    let wanted = wanted.map(|container| {
        (&container.name, container.image.as_ref().map(|image| registries::locate(ctx.settings(), image)))
    });
    let changed: Vec<_> = wanted.filter(|(name, image)| live(name).is_some_and(|live| live.image != *image)).collect();
    let replaced = pods::statuses(pod).filter(|status| changed.iter().any(|(name, _)| **name == status.name));
    let replacing = replaced.filter_map(|status| status.container_id.clone()).collect();
    let inputs = Inputs { replacing, ..replica.inputs.clone() };
    let images: Vec<_> = changed.iter().map(|(name, image)| json!({"name": name, "image": image})).collect();
    // A second change that overtook the first could undo it unseen, and then no container would be replaced.
    let metadata =
        json!({"annotations": {annotation::INPUTS: inputs.text()}, "resourceVersion": pod.metadata.resource_version});
    let patch = json!({"metadata": metadata, "spec": {"containers": images}});
    ctx.modify(pod, Verb::Update, patch, Some(Event::normal("Updated", format!("gave pod {} new images", pod.name()))));
}

pub fn switchover_action(set: &InstanceSet) -> Option<&Action> {
    let spec = &set.spec;
    let older = spec.membership_reconfiguration.as_ref().and_then(|actions| actions.switchover.as_ref());
    spec.lifecycle_actions.as_ref().and_then(|actions| actions.switchover.as_ref()).or(older)
}

/// Runs the switchover action. Once it has succeeded, returns when it did.
pub fn switch(ctx: &mut Context, set: &Set, replica: &Replica, successor: Option<&Replica>) -> Result<Timestamp, Wait> {
    let Some(action) = switchover_action(set.object) else { return Ok(Timestamp::MIN) };
    let mut parameters = labels([("KB_SWITCHOVER_ROLE", &replica.role)]);
    for (part, pod) in [("CURRENT", replica)].into_iter().chain(successor.map(|successor| ("CANDIDATE", successor))) {
        parameters.insert(format!("KB_SWITCHOVER_{part}_NAME"), pod.name().into());
        parameters.insert(format!("KB_SWITCHOVER_{part}_FQDN"), set.fqdn(ctx, pod.name()));
    }
    set.request("switchover", action, replica, parameters).run(ctx)
}

/// Succeeds once the engine has agreed to lose the pod, and its role has moved.
pub fn hand_over(ctx: &mut Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    if switchover_action(set.object).is_none() || set.replicas.len() == 1 || membership::skips_actions(replica) {
        return Ok(());
    }
    // The other operator's stop hook holds such a pod back for as long as its peers need it.
    if replica.pod.is_some_and(|pod| set.lacks_driver(pod)) {
        return Ok(());
    }
    let succeeded = switch(ctx, set, replica, None).map_err(|wait| {
        let escape =
            format!("To go ahead regardless, annotate {} with {}=true.", replica.name(), annotation::SKIP_ACTIONS);
        if wait.reason == Reason::ActionFailed {
            Wait { remedy: format!("{} {escape}", wait.remedy), ..wait }
        } else {
            wait
        }
    })?;
    let has_leading_role = set.object.spec.roles.iter().any(|role| roles::is_leading(set.object, &role.name));
    let has_successor =
        set.replicas.iter().any(|other| other.name() != replica.name() && roles::is_leading(set.object, &other.role));
    if has_leading_role && !has_successor && !ctx.has_elapsed(succeeded, SWITCHOVER_TIMEOUT_SECONDS) {
        let message = "switchover has run, and no other pod has taken the leading role yet";
        return Err(set.key(ashlar_kinds::Kind::Pod, replica.name()).wait(Reason::ActionRunning, message));
    }
    Ok(())
}
