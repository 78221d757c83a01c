//! Puts a set's pods before the failover's state machine, stores what it decides, and says what it waits for.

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

use super::{Replica, Set, roles};
use crate::failover::{self, Contact, Decision, Member, News, View};

const ECHO_SECONDS: i64 = 3;
const HURRY_SECONDS: i64 = 3;
const START_SECONDS: i64 = 60;

fn record<'a>(set: &Set<'a>) -> Option<&'a FailoverRecord> {
    set.object.status.as_ref()?.failover.as_ref()
}

fn view<'s, 'a: 's>(ctx: &Context<'a>, set: &'s Set<'a>) -> Option<View<'s>> {
    let durability = set.object.spec.agent.as_ref()?.failover?;
    let member = |replica: &'s Replica<'a>| Member {
        name: replica.name(),
        address: replica.pod.and_then(|pod| pod.status.as_ref()?.pod_ip.as_deref()).unwrap_or_default(),
        contact: replica.pod.filter(|pod| pods::running_agent(pod).is_some()).map_or(Contact::Lost, |pod| {
            let agent = ctx.agent(pod.uid());
            match agent.and_then(|agent| agent.report.as_ref()?.replica_status.as_deref()) {
                Some(standing) => Contact::Heard(standing),
                None if agent.is_none_or(|agent| agent.error.is_empty()) => Contact::Dialling,
                None => Contact::Lost,
            }
        }),
        is_wanted: replica.wanted && replica.recorded() != Some(Membership::Left),
        has_joined: replica.recorded() == Some(Membership::Member),
        is_terminating: replica.pod.is_some_and(AnyObject::is_terminating),
        forced_in: replica.pod.and_then(|pod| pod.annotation(annotation::PROMOTE)?.trim().parse().ok()),
    };
    let members = set.replicas.iter().filter(|it| it.wanted || it.pod.is_some() || it.membership.is_some());
    Some(View { members: members.map(member).collect(), durability, is_durable: set.is_durable(), is_settled: false })
}

/// Comes before every other write of a pass, since clients are waiting. For their sake it goes on under the brake.
pub fn advance<'a>(ctx: &mut Context<'a>, set: &Set<'a>) {
    let Some(mut view) = view(ctx, set) else { return };
    let dialled = set.pods.iter().filter_map(|pod| ctx.agent(pod.uid())).filter(|agent| agent.report.is_some());
    view.is_settled =
        dialled.map(|agent| agent.silent_since).max().is_none_or(|time| ctx.has_elapsed(time, ECHO_SECONDS));
    let old = record(set);
    if let Some(record) = old {
        instruct(ctx, set, record, &view);
    }
    if set.is_stopped() || view.members.is_empty() {
        return;
    }
    let wait = |message: String| set.object.key().wait(Reason::Replication, message);
    let decision = failover::decide(old, &view);
    let gives_up_on_primary = match &decision {
        Decision::Store(new, Some(News::Failover(_))) => !new.forced,
        Decision::Blocked(_) => view.members.iter().any(|member| member.standing().is_some()),
        _ => false,
    };
    match decision {
        _ if gives_up_on_primary && is_starting_with_all(ctx, set, &view) => {
            ctx.wait(wait(format!("all pods are starting, and the primary has {START_SECONDS} s to do so")));
        }
        Decision::Store(mut new, news) => {
            if old.is_none_or(|old| old.stage != new.stage) {
                new.since = Timestamp::from_second(ctx.now().as_second()).ok().map(Time);
            }
            let is_empty = view.members.iter().filter_map(Member::standing).all(|standing| !standing.has_data);
            new.bootstrap_epoch = if new.forced && is_empty { new.epoch } else { new.bootstrap_epoch };
            let event = news.map(|news| event(news, &new));
            ctx.report_field(set.object, "failover", old, &new, event);
        }
        Decision::Await(pods) => ctx.wait(wait(format!("a primary is chosen once {} has reported", pods.join(", ")))),
        Decision::Blocked(pods) => ctx.wait(blocked(set, &view, &pods, old.map_or(0, |record| record.epoch))),
        Decision::Keep => old.and_then(|record| exposure(record, &view)).into_iter().for_each(|it| ctx.wait(wait(it))),
    }
}

/// Whether the primary's pod is new and on its way, and no other serves, as after a stop. A standby that is merely quicker
/// is not to replace it, since a failover loses what no log carries, such as unlogged tables.
fn is_starting_with_all(ctx: &mut Context, set: &Set, view: &View) -> bool {
    let Some(seat) = record(set).and_then(|record| record.primary.as_ref()) else { return false };
    let standing = view.members.iter().find(|member| member.name == seat.pod).and_then(Member::standing);
    let pod = set.pods.iter().find(|pod| pod.name() == seat.pod && !pod.is_terminating());
    let created = pod.and_then(|pod| pod.metadata.creation_timestamp.as_ref());
    standing.is_none_or(|it| it.has_data && it.data_id == seat.data_id && it.state == State::Starting)
        && !set.pods.iter().any(|pod| pods::is_ready(pod))
        && created.is_some_and(|time| !ctx.has_elapsed(time.0, START_SECONDS))
}

/// Whether the next step of a change of primary is about to be due. It would have to wait for a report that is under way.
pub fn is_in_a_hurry(ctx: &mut Context, set: &Set) -> bool {
    let Some(record) = record(set).filter(|record| record.primary.is_some()) else { return false };
    let leads = |it: &Replica| {
        record.primary.as_ref().is_some_and(|seat| seat.pod == it.name()) && roles::is_leading(set.object, &it.role)
    };
    let is_over = record.stage == FailoverStage::Serving && set.replicas.iter().any(leads);
    !is_over && record.since.as_ref().is_some_and(|since| !ctx.has_elapsed(since.0, HURRY_SECONDS))
}

/// Whether the pod is copying the primary's data, which may take hours and would begin again in a new pod.
pub fn is_copying(ctx: &Context, pod: &Pod) -> bool {
    let standing = ctx.agent(pod.uid()).and_then(|agent| agent.report.as_ref()?.replica_status.as_deref());
    standing.is_some_and(|standing| standing.is_cloning)
}

/// Succeeds once no acknowledged write can be on this pod alone.
pub fn release(ctx: &Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    let Some(record) = record(set).filter(|record| record.primary.is_some() && set.wanted().next().is_some()) else {
        return Ok(());
    };
    let primary = set.pods.iter().find(|pod| record.primary.as_ref().is_some_and(|seat| seat.pod == pod.name()));
    let standing = primary.and_then(|pod| ctx.agent(pod.uid())?.report.as_ref()?.replica_status.as_deref());
    let is_led = standing.is_some_and(|it| it.term.epoch == record.epoch && matches!(it.state, State::Primary(_)));
    if is_led && record.primary.iter().chain(&record.standbys).all(|seat| seat.pod != replica.name()) {
        return Ok(());
    }
    let message = "it is to be removed, once a primary serves that does not rely on it";
    Err(set.key(Kind::Pod, replica.name()).wait(Reason::Replication, message))
}

/// Whether the record has a seat for the pod, and no primary has shown that it serves without it.
pub fn is_relied_on(ctx: &Context, set: &InstanceSet, pod: &str) -> bool {
    let Some(record) = set.status.as_ref().and_then(|status| status.failover.as_ref()) else { return false };
    let pods = pods::of_set(ctx, set.namespace(), set.name());
    let standing = |name: &str| {
        let pod = pods.iter().find(|pod| pod.name() == name)?;
        ctx.agent(pod.uid())?.report.as_ref()?.replica_status.as_deref().filter(|it| it.term.epoch == record.epoch)
    };
    let primary = record.primary.as_ref().filter(|seat| seat.pod != pod).and_then(|seat| standing(&seat.pod));
    let is_linked = standing(pod).is_some_and(|it| matches!(it.state, State::Replicating { link, .. } if link.is_up()));
    let is_seated = record.standbys.iter().any(|seat| seat.pod == pod);
    // The last report of a primary that is lost still says that it leads, but echoes no challenge.
    !primary.is_some_and(|it| {
        matches!(it.state, State::Primary(_)) && (!is_seated || is_linked || !it.answered_challenge.is_empty())
    })
}

fn instruct(ctx: &mut Context, set: &Set, record: &FailoverRecord, view: &View) {
    for (member, orders) in view.members.iter().zip(failover::orders(record, view)) {
        let uid = set.pods.iter().find(|pod| pod.name() == member.name).map(|pod| pod.uid());
        let link = ctx.plan.links.iter_mut().find(|link| Some(link.pod_uid.as_str()) == uid);
        if let Some(configuration) = link.and_then(|link| link.configuration.as_mut()) {
            *configuration =
                Arc::new(Configuration { desired_role: Some(orders), ..Configuration::clone(configuration) });
        }
    }
}

fn standbys(record: &FailoverRecord) -> Vec<String> {
    failover::staying(record).filter(|_| record.synchronous).map(|seat| seat.pod.clone()).collect()
}

fn event(news: News, record: &FailoverRecord) -> Event {
    let primary = record.primary.as_ref().map_or("", |seat| &seat.pod);
    match news {
        News::Failover(cause) => Event::warning("Failover", format!("the primary {primary} is replaced: {cause}")),
        News::Elected => Event::normal("Elected", format!("{primary} is the primary of epoch {}", record.epoch)),
        News::Alone => Event::warning("Alone", format!("{primary} has no standby left, and commits alone")),
        News::Covered => Event::normal("Synchronous", format!("{} can take over", standbys(record).join(" or "))),
    }
}

/// What keeps a primary's writes from being as safe as the user has asked.
fn exposure(record: &FailoverRecord, view: &View) -> Option<String> {
    let primary = record.primary.as_ref().map_or("", |seat| &seat.pod);
    let has_replicas = view.members.iter().filter(|member| member.is_wanted).count() > 1;
    Some(match (record.stage, record.synchronous) {
        (FailoverStage::SwitchingOver, _) => format!("{primary} is handing over to {}", record.successor),
        _ if record.standbys_in_sync || !has_replicas || view.durability == Durability::Asynchronous => return None,
        (_, false) => format!("{primary} commits alone, and cannot be replaced until a standby has caught up"),
        _ if record.standbys.is_empty() => format!("{primary} commits nothing until it has a standby"),
        _ => format!("{primary} cannot be replaced until a standby has caught up"),
    })
}

fn blocked(set: &Set, view: &View, pods: &[String], epoch: i64) -> Wait {
    let standing = |name: &str| view.members.iter().find(|member| member.name == name)?.standing();
    let seats = record(set).into_iter().flat_map(|record| record.primary.iter().chain(&record.standbys));
    let is_same = |name: &str, copy: &str| seats.clone().any(|seat| seat.pod == name && seat.data_id == copy);
    let fate = |name: &String| match standing(name) {
        None => format!("{name} does not answer"),
        Some(standing) if !standing.has_data => format!("{name} has lost its data"),
        Some(standing) if !is_same(name, &standing.data_id) => format!("{name} has other data than is on record"),
        Some(_) => format!("{name} is not able to take over"),
    };
    let fates: Vec<String> = pods.iter().map(fate).collect();
    let best = view.members.iter().filter_map(|member| Some((member.standing()?, member.name)));
    let best = best.min_by_key(|(standing, _)| (!standing.has_data, std::cmp::Reverse(standing.last_primary.clone())));
    let namespace = set.object.namespace();
    let key = annotation::PROMOTE;
    let escape = best.map(|(standing, pod)| {
        let price = if standing.has_data { "give those writes up" } else { "start empty" };
        format!(" To {price}: `kubectl annotate --overwrite -n {namespace} pod {pod} {key}={epoch}`.")
    });
    let message = format!("no other pod is known to have every acknowledged write, and {}", fates.join(", and "));
    // A pod that is on its way back has a wait of its own, which says more.
    let reason = if best.is_none() { Reason::Replication } else { Reason::FailoverBlocked };
    let wait = set.key(Kind::Pod, pods.first().map_or("", String::as_str)).wait(reason, message);
    wait.with_remedy(format!("Bring it back with its volume.{}", escape.unwrap_or_default()))
}

pub fn status<'a>(ctx: &Context<'a>, set: &Set<'a>) -> Option<ReplicationStatus> {
    let view = view(ctx, set)?;
    let record = record(set)?;
    let old = set.object.status.as_ref().and_then(|status| status.replication.as_ref());
    let lag = |member: &Member| match member.contact {
        Contact::Heard(standing) => match standing.state {
            State::Replicating { link, lag_seconds } if link.is_up() => Some(lag_seconds.into()),
            _ => None,
        },
        // So that an operator that starts has nothing to write.
        Contact::Dialling => old?.lag_seconds.get(member.name).copied(),
        Contact::Lost => None,
    };
    let lag_seconds: BTreeMap<_, _> = view.members.iter().filter_map(|it| Some((it.name.into(), lag(it)?))).collect();
    let primary = record.primary.as_ref().filter(|_| record.stage != FailoverStage::Electing);
    Some(ReplicationStatus {
        primary: primary.map(|seat| seat.pod.clone()).unwrap_or_default(),
        synchronous: standbys(record),
        lag_seconds,
    })
}
