//! An InstanceSet's status, which is also its record of memberships and ordinals.

use std::collections::BTreeMap;

use ashlar_api::{
    DesiredState, InstanceSet, InstanceSetStatus, InstanceStatus, Membership, Ordinals, Presence, Reason, RoleStatus,
    TemplateStatus, Wait,
};
use ashlar_kinds::{AnyObject, Kind, json_of};
use ashlar_runtime::Context;
use ashlar_shared::{
    conditions::{self, Conditions, NOTICE},
    kbagent, pods,
};

use super::{Replica, Set, agents, eviction, failover, inputs::Inputs, reload::Need, update};

/// Reports only the waits, for a reconcile that did not look at the pods.
pub fn report_waits(ctx: &mut Context, set: &InstanceSet) {
    let old = set.status.clone().unwrap_or_default();
    let new = InstanceSetStatus { waits: ctx.waits(), observed_generation: set.metadata.generation, ..old };
    ctx.report(set, set.status.as_ref(), &new, Vec::new());
}

pub fn report(ctx: &mut Context, set: &Set) {
    if !set.is_stopped() {
        for replica in set.wanted().filter(|replica| replica.pod.is_none()) {
            ctx.wait(set.key(Kind::Pod, replica.name()).wait(Reason::Reconciling, "it is being created"));
        }
    }
    if !ctx.is_settled() || failover::is_changing_primary(ctx, set) {
        return;
    }
    let object = set.object;
    let waits = ctx.waits();
    let old = object.status.as_ref();
    let known =
        set.replicas.iter().filter(|replica| replica.wanted || replica.pod.is_some() || replica.membership.is_some());
    let instances: Vec<InstanceStatus> = known.map(|replica| instance(set, replica)).collect();
    let totals = tally("", instances.iter());

    let mut conditions = Conditions::new(ctx, object, old.map_or(&[], |old| &old.conditions));
    let active = || instances.iter().filter(|instance| instance.desired_state == Some(DesiredState::Active));
    let names = |test: fn(&InstanceStatus) -> bool| -> Vec<&str> {
        active().filter(|instance| test(instance)).map(|instance| instance.pod_name.as_str()).take(64).collect()
    };
    for (name, lacking, reasons) in [
        ("InstanceReady", names(|instance| !instance.ready), ["Ready", "NotReady"]),
        ("InstanceAvailable", names(|instance| !instance.available), ["Available", "NotAvailable"]),
    ] {
        let message = if lacking.is_empty() { String::new() } else { json_of(&lacking).to_string() };
        conditions.set(name, lacking.is_empty(), reasons[usize::from(!lacking.is_empty())], message);
    }
    let failed = names(|instance| instance.failed);
    if !failed.is_empty() {
        conditions.set("InstanceFailure", true, "InstanceFailure", json_of(&failed).to_string());
    }
    if let Some(held) = waits.iter().find(|wait| wait.reason == Reason::UpdateHeld) {
        conditions.set("InstanceUpdateRestricted", true, held.reason, held.to_string());
    }
    conditions.set_list(NOTICE, notices(ctx, set));

    let role = |name: &str| object.spec.roles.iter().find(|role| role.name == name).cloned();
    let with_role = instances.iter().filter(|instance| instance.ready && !instance.role.is_empty());
    let templates = object.spec.instances.iter().map(|template| &template.variation.name);
    let update_revision = set.wanted().next().map(|replica| replica.inputs.revision()).unwrap_or_default();
    let is_updated = active().all(|instance| instance.up_to_date);
    let new = InstanceSetStatus {
        assigned_ordinals: assigned_ordinals(set),
        available_replicas: totals.available_replicas,
        conditions: conditions.list,
        current_replicas: totals.current_replicas,
        current_revision: old.filter(|_| !is_updated).map_or(&update_revision, |old| &old.current_revision).clone(),
        failover: old.and_then(|old| old.failover.clone()),
        replication: failover::status(ctx, set),
        members_status: with_role
            .map(|instance| RoleStatus { pod_name: instance.pod_name.clone(), role: role(&instance.role) })
            .collect(),
        observed_generation: object.metadata.generation,
        ready_replicas: totals.ready_replicas,
        replicas: totals.replicas.unwrap_or_default(),
        templates_status: templates
            .map(|name| tally(name, instances.iter().filter(|instance| instance.template_name == *name)))
            .collect(),
        update_revision,
        updated_replicas: totals.updated_replicas,
        waits,
        instance_status: instances,
        ..Default::default()
    };
    if old.is_some_and(|old| old.observed_generation == new.observed_generation) && is_starting_up(set, &new.waits) {
        ctx.report_in_time(object, old, &new);
    } else {
        ctx.report(object, old, &new, Vec::new());
    }
}

/// Whether the set's first pods are on their way, with nothing unusual about them.
fn is_starting_up(set: &Set, waits: &[Wait]) -> bool {
    use Reason::*;
    set.replicas.iter().all(|replica| {
        replica.wanted && matches!(replica.recorded(), Some(Membership::Bootstrapping | Membership::Member))
    }) && set.replicas.iter().any(|replica| replica.membership == Some(Membership::Bootstrapping))
        && waits
            .iter()
            .all(|wait| matches!(wait.reason, Reconciling | Predecessor | VolumePending | PodStarting | PodNotReady))
}

fn instance(set: &Set, replica: &Replica) -> InstanceStatus {
    let is_offline = set.object.spec.offline_instances.iter().any(|name| name == replica.name());
    InstanceStatus {
        pod_name: replica.name().into(),
        available: replica.health.is_available,
        current_revision: replica.pod.map(|pod| Inputs::of(pod).revision()).unwrap_or_default(),
        current_state: Some(match replica.pod {
            None => Presence::Absent,
            Some(pod) if pod.is_terminating() => Presence::Terminating,
            Some(_) => Presence::Present,
        }),
        desired_state: Some(match (replica.wanted, is_offline) {
            (true, _) => DesiredState::Active,
            (false, true) => DesiredState::Offline,
            (false, false) => DesiredState::Released,
        }),
        failed: replica.health.has_failed,
        membership: replica.membership,
        ready: replica.pod.is_some_and(pods::is_ready),
        role: replica.role.clone(),
        template_name: replica.instance.template.clone(),
        up_to_date: replica.wanted
            && replica.pod.is_some()
            && update::change(replica).is_none()
            && replica.reload == Need::Nothing,
        update_revision: replica.inputs.revision(),
        ..Default::default()
    }
}

fn tally<'a>(name: &str, instances: impl Iterator<Item = &'a InstanceStatus> + Clone) -> TemplateStatus {
    let present = instances.filter(|instance| instance.current_state != Some(Presence::Absent));
    let count =
        |test: fn(&InstanceStatus) -> bool| present.clone().filter(|instance| test(instance)).count().try_into().ok();
    TemplateStatus {
        name: name.into(),
        available_replicas: count(|instance| instance.available),
        current_replicas: count(|_| true),
        ready_replicas: count(|instance| instance.ready),
        replicas: count(|_| true),
        updated_replicas: count(|instance| instance.up_to_date),
    }
}

fn assigned_ordinals(set: &Set) -> BTreeMap<String, Ordinals> {
    let mut assigned: BTreeMap<String, Ordinals> = BTreeMap::new();
    for replica in set.wanted().filter(|_| set.object.spec.flat_instance_ordinal) {
        assigned.entry(replica.instance.template.clone()).or_default().discrete.push(replica.instance.ordinal);
    }
    assigned
}

fn notices(ctx: &Context, set: &Set) -> Vec<String> {
    let reports = set.pods.iter().filter_map(|pod| ctx.agent(pod.uid())?.report.as_ref());
    let mut notices: Vec<String> = reports.flat_map(|report| report.notices.clone()).collect();
    notices.extend(eviction::notice(ctx, set));
    notices.extend(agents::lacking_protections(ctx, set));
    notices.extend(kbagent::notice(&set.pods));
    notices.extend(agents::absence_notice(set));
    // What comes from a template is the Component's to report.
    let is_copy = |key: &str| {
        set.templates
            .values()
            .any(|template| template.annotations.contains_key(key) || template.labels.contains_key(key))
    };
    for pod in &set.pods {
        let own = ashlar_shared::annotations::mistakes(*pod).into_iter().filter(|mistake| !is_copy(&mistake.key));
        notices.extend(own.map(|mistake| format!("On pod {}, {}", pod.name(), mistake.message)));
    }
    if set.replicas.iter().any(|replica| replica.health.is_assumed) {
        notices.extend(set.object.status.iter().flat_map(|old| conditions::listed(&old.conditions, NOTICE)));
    }
    notices
}
