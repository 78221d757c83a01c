//! Feeds a set's pods to the failover state machine, stores what it decides, and reports what it waits for.

use std::{collections::BTreeMap, sync::Arc};

use ashlar_api::{
    Durability, FailoverRecord, FailoverStage, InstanceSet, Membership, Reason, ReplicationStatus, Wait,
    keys::annotation,
};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_protocol::{Configuration, failover::State};
use ashlar_runtime::{Context, Event};
use ashlar_shared::pods;
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};

use super::{Replica, Set, pooler, roles};
use crate::failover::{self, Contact, Decision, ReplicaView, Transition, View};

/// How long a primary gets to answer a challenge on a new connection.
const CHALLENGE_SECONDS: i64 = 3;
/// How long a change of primary may hold back the rest of the status.
const STATUS_DELAY_SECONDS: i64 = 3;
/// How long the primary gets to start when all pods start together.
const START_SECONDS: i64 = 60;

fn record<'a>(set: &Set<'a>) -> Option<&'a FailoverRecord> {
    set.object.status.as_ref()?.failover.as_ref()
}

fn view<'s, 'a: 's>(ctx: &Context<'a>, set: &'s Set<'a>) -> Option<View<'s>> {
    let durability = set.object.spec.agent.as_ref()?.failover?;
    let replica_view = |replica: &'s Replica<'a>| ReplicaView {
        name: replica.name(),
        address: replica.pod.and_then(|pod| pod.status.as_ref()?.pod_ip.as_deref()).unwrap_or_default(),
        contact: replica.pod.filter(|pod| pods::running_agent(pod).is_some()).map_or(Contact::Lost, |pod| {
            let agent = ctx.agent(pod.uid());
            match agent.and_then(|agent| agent.report.as_ref()?.replica_status.as_deref()) {
                Some(status) => Contact::Reported(status),
                None if agent.is_none_or(|agent| agent.error.is_empty()) => Contact::Dialling,
                None => Contact::Lost,
            }
        }),
        is_wanted: replica.wanted && replica.recorded() != Some(Membership::Left),
        has_joined: replica.recorded() == Some(Membership::Member),
        is_terminating: replica.pod.is_some_and(AnyObject::is_terminating),
        forced_in: replica.pod.and_then(|pod| pod.annotation(annotation::PROMOTE)?.trim().parse().ok()),
    };
    let replicas =
        set.replicas.iter().filter(|replica| replica.wanted || replica.pod.is_some() || replica.membership.is_some());
    Some(View {
        replicas: replicas.map(replica_view).collect(),
        durability,
        is_durable: set.is_durable(),
        is_settled: false,
    })
}

/// Takes the next step of a failover. Clients are waiting, so it comes before every other write and also runs during a
/// pause.
pub fn advance<'a>(ctx: &mut Context<'a>, set: &Set<'a>) {
    let Some(mut view) = view(ctx, set) else { return };
    let dialled = set.pods.iter().filter_map(|pod| ctx.agent(pod.uid())).filter(|agent| agent.report.is_some());
    view.is_settled =
        dialled.map(|agent| agent.silent_since).max().is_none_or(|time| ctx.has_elapsed(time, CHALLENGE_SECONDS));
    let old = record(set);
    if let Some(record) = old {
        send_desired_roles(ctx, set, record, &view);
    }
    if set.is_stopped() || view.replicas.is_empty() {
        return;
    }
    let wait = |message: String| set.object.key().wait(Reason::Replication, message);
    let decision = failover::decide(old, &view);
    let gives_up_on_primary = match &decision {
        Decision::Store(new, Some(Transition::Failover(_))) => !new.forced,
        Decision::Blocked(_) => view.replicas.iter().any(|replica| replica.status().is_some()),
        _ => false,
    };
    if gives_up_on_primary && is_starting_with_all(ctx, set, &view) {
        return ctx.wait(wait(format!("all pods are starting, and the primary has {START_SECONDS} s to do so")));
    }
    if let Decision::Store(new, _) = &decision
        && new.stage == FailoverStage::SwitchingOver
        && old.is_some_and(|old| old.stage == FailoverStage::Serving)
    {
        let primary =
            new.primary.as_ref().and_then(|entry| view.replicas.iter().find(|replica| replica.name == entry.pod));
        let is_hurried = primary.is_some_and(ReplicaView::is_shutting_down);
        let seconds = if is_hurried { pooler::SHUTDOWN_DRAIN_SECONDS } else { pooler::DRAIN_SECONDS };
        if let Err(wait) = pooler::drain(ctx, set, seconds) {
            return ctx.wait(wait);
        }
    }
    match decision {
        Decision::Store(mut new, transition) => {
            if old.is_none_or(|old| old.stage != new.stage) {
                new.since = Timestamp::from_second(ctx.now().as_second()).ok().map(Time);
            }
            let is_empty = view.replicas.iter().filter_map(ReplicaView::status).all(|status| !status.has_data);
            if new.forced && is_empty {
                new.bootstrap_epoch = new.epoch;
            }
            let event = transition.map(|transition| event(transition, &new));
            ctx.report_field(set.object, "failover", old, &new, event);
        }
        // The restore's own wait says more.
        Decision::Await(_) if set.pods.is_empty() && set.object.annotation(annotation::RESTORE_REQUEST).is_some() => {}
        Decision::Await(pods) => ctx.wait(wait(format!("a primary is chosen once {} has reported", pods.join(", ")))),
        Decision::Blocked(pods) => ctx.wait(blocked(set, &view, &pods, old.map_or(0, |record| record.epoch))),
        Decision::Keep => {
            if let Some(message) = old.and_then(|record| durability_warning(record, &view)) {
                ctx.wait(wait(message));
            }
        }
    }
}

/// Whether the primary's pod is new and on its way, and no other serves, as after a stop. A standby that is merely
/// quicker is not to replace it, since a failover loses what no log carries, such as unlogged tables.
fn is_starting_with_all(ctx: &mut Context, set: &Set, view: &View) -> bool {
    let Some(entry) = record(set).and_then(|record| record.primary.as_ref()) else { return false };
    let status = view.replicas.iter().find(|replica| replica.name == entry.pod).and_then(ReplicaView::status);
    let pod = set.pods.iter().find(|pod| pod.name() == entry.pod && !pod.is_terminating());
    let created = pod.and_then(|pod| pod.metadata.creation_timestamp.as_ref());
    status.is_none_or(|status| status.has_data && status.data_id == entry.data_id && status.state == State::Starting)
        && !set.pods.iter().any(|pod| pods::is_ready(pod))
        && created.is_some_and(|time| !ctx.has_elapsed(time.0, START_SECONDS))
}

/// Whether a change of primary has just begun or advanced. Its next step would have to wait for a status write under
/// way.
pub fn is_changing_primary(ctx: &mut Context, set: &Set) -> bool {
    let Some(record) = record(set).filter(|record| record.primary.is_some()) else { return false };
    let leads = |replica: &Replica| {
        record.primary.as_ref().is_some_and(|entry| entry.pod == replica.name())
            && roles::is_leading(set.object, &replica.role)
    };
    let is_over = record.stage == FailoverStage::Serving && set.replicas.iter().any(leads);
    !is_over && record.since.as_ref().is_some_and(|since| !ctx.has_elapsed(since.0, STATUS_DELAY_SECONDS))
}

/// Whether the pod is copying the primary's data, which may take hours and would begin again in a new pod.
pub fn is_copying(ctx: &Context, pod: &Pod) -> bool {
    let status = ctx.agent(pod.uid()).and_then(|agent| agent.report.as_ref()?.replica_status.as_deref());
    status.is_some_and(|status| status.is_cloning)
}

/// Succeeds once no acknowledged write can be on this pod alone.
pub fn allow_removal(ctx: &Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    let Some(record) = record(set).filter(|record| record.primary.is_some() && set.wanted().next().is_some()) else {
        return Ok(());
    };
    let primary = set.pods.iter().find(|pod| record.primary.as_ref().is_some_and(|entry| entry.pod == pod.name()));
    let status = primary.and_then(|pod| ctx.agent(pod.uid())?.report.as_ref()?.replica_status.as_deref());
    let has_primary =
        status.is_some_and(|status| status.term.epoch == record.epoch && matches!(status.state, State::Primary(_)));
    if has_primary && record.primary.iter().chain(&record.standbys).all(|entry| entry.pod != replica.name()) {
        return Ok(());
    }
    let message = "it is to be removed, once a primary serves that does not rely on it";
    Err(set.key(Kind::Pod, replica.name()).wait(Reason::Replication, message))
}

/// Whether a failover may still depend on the pod: no other primary has shown that it serves without it.
pub fn is_relied_on(ctx: &Context, set: &InstanceSet, pod: &str) -> bool {
    let Some(record) = set.status.as_ref().and_then(|status| status.failover.as_ref()) else { return false };
    let pods = pods::of_set(ctx, set.namespace(), set.name());
    let status = |name: &str| {
        let pod = pods.iter().find(|pod| pod.name() == name)?;
        ctx.agent(pod.uid())?
            .report
            .as_ref()?
            .replica_status
            .as_deref()
            .filter(|status| status.term.epoch == record.epoch)
    };
    let primary = record.primary.as_ref().filter(|entry| entry.pod != pod).and_then(|entry| status(&entry.pod));
    let is_linked =
        status(pod).is_some_and(|status| matches!(status.state, State::Replicating { link, .. } if link.is_up()));
    let is_standby = record.standbys.iter().any(|entry| entry.pod == pod);
    // The last report of a lost primary still says that it is the primary, but answers no challenge.
    !primary.is_some_and(|status| {
        matches!(status.state, State::Primary(_)) && (!is_standby || is_linked || !status.answered_challenge.is_empty())
    })
}

fn send_desired_roles(ctx: &mut Context, set: &Set, record: &FailoverRecord, view: &View) {
    for (replica, role) in view.replicas.iter().zip(failover::desired_roles(record, view)) {
        let uid = set.pods.iter().find(|pod| pod.name() == replica.name).map(|pod| pod.uid());
        let link = ctx.plan.links.iter_mut().find(|link| Some(link.pod_uid.as_str()) == uid);
        if let Some(configuration) = link.and_then(|link| link.configuration.as_mut()) {
            *configuration =
                Arc::new(Configuration { desired_role: Some(role), ..Configuration::clone(configuration) });
        }
    }
}

fn standbys(record: &FailoverRecord) -> Vec<String> {
    failover::staying(record).filter(|_| record.synchronous).map(|entry| entry.pod.clone()).collect()
}

fn event(transition: Transition, record: &FailoverRecord) -> Event {
    let primary = record.primary.as_ref().map_or("", |entry| &entry.pod);
    match transition {
        Transition::Failover(cause) => {
            Event::warning("Failover", format!("the primary {primary} is replaced: {cause}"))
        }
        Transition::Elected => Event::normal("Elected", format!("{primary} is the primary of epoch {}", record.epoch)),
        Transition::CommitsAlone => {
            Event::warning("Alone", format!("{primary} has no standby left, and commits alone"))
        }
        Transition::StandbysInSync => {
            Event::normal("Synchronous", format!("{} can take over", standbys(record).join(" or ")))
        }
    }
}

/// What keeps a primary's writes from being as safe as the user has asked.
fn durability_warning(record: &FailoverRecord, view: &View) -> Option<String> {
    let primary = record.primary.as_ref().map_or("", |entry| &entry.pod);
    let has_replicas = view.replicas.iter().filter(|replica| replica.is_wanted).count() > 1;
    Some(match (record.stage, record.synchronous) {
        (FailoverStage::SwitchingOver, _) => format!("{primary} is handing over to {}", record.successor),
        _ if record.standbys_in_sync || !has_replicas || view.durability == Durability::Asynchronous => return None,
        (_, false) => format!("{primary} commits alone, and cannot be replaced until a standby has caught up"),
        _ if record.standbys.is_empty() => format!("{primary} commits nothing until it has a standby"),
        _ => format!("{primary} cannot be replaced until a standby has caught up"),
    })
}

fn blocked(set: &Set, view: &View, pods: &[String], epoch: i64) -> Wait {
    let status = |name: &str| view.replicas.iter().find(|replica| replica.name == name)?.status();
    let entries = record(set).into_iter().flat_map(|record| record.primary.iter().chain(&record.standbys));
    let is_same =
        |name: &str, data_id: &str| entries.clone().any(|entry| entry.pod == name && entry.data_id == data_id);
    let problem = |name: &String| match status(name) {
        None => format!("{name} does not answer"),
        Some(status) if !status.has_data => format!("{name} has lost its data"),
        Some(status) if !is_same(name, &status.data_id) => format!("{name} has other data than is on record"),
        Some(_) => format!("{name} is not able to take over"),
    };
    let problems: Vec<String> = pods.iter().map(problem).collect();
    let best = view.replicas.iter().filter_map(|replica| Some((replica.status()?, replica.name)));
    let best = best.min_by_key(|(status, _)| (!status.has_data, std::cmp::Reverse(status.last_primary.clone())));
    let namespace = set.object.namespace();
    let key = annotation::PROMOTE;
    let escape = best.map(|(status, pod)| {
        let consequence = if status.has_data { "give those writes up" } else { "start empty" };
        format!(" To {consequence}: `kubectl annotate --overwrite -n {namespace} pod {pod} {key}={epoch}`.")
    });
    let message = format!("no other pod is known to have every acknowledged write, and {}", problems.join(", and "));
    // A pod that is on its way back has a wait of its own, which says more.
    let reason = if best.is_none() { Reason::Replication } else { Reason::FailoverBlocked };
    let wait = set.key(Kind::Pod, pods.first().map_or("", String::as_str)).wait(reason, message);
    wait.with_remedy(format!("Bring it back with its volume.{}", escape.unwrap_or_default()))
}

pub fn status<'a>(ctx: &Context<'a>, set: &Set<'a>) -> Option<ReplicationStatus> {
    let view = view(ctx, set)?;
    let record = record(set)?;
    let old = set.object.status.as_ref().and_then(|status| status.replication.as_ref());
    let lag = |replica: &ReplicaView| match replica.contact {
        Contact::Reported(status) => match status.state {
            State::Replicating { link, lag_seconds } if link.is_up() => Some(lag_seconds.into()),
            _ => None,
        },
        // So that an operator that starts has nothing to write.
        Contact::Dialling => old?.lag_seconds.get(replica.name).copied(),
        Contact::Lost => None,
    };
    let lag_seconds: BTreeMap<_, _> =
        view.replicas.iter().filter_map(|replica| Some((replica.name.into(), lag(replica)?))).collect();
    let primary = record.primary.as_ref().filter(|_| record.stage != FailoverStage::Electing);
    Some(ReplicationStatus {
        primary: primary.map(|entry| entry.pod.clone()).unwrap_or_default(),
        synchronous: standbys(record),
        lag_seconds,
    })
}
