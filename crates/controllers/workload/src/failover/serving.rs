//! Decisions while there is a primary: whether it has failed or is to switch over, and which replicas are its standbys.

use ashlar_api::{Durability, FailoverRecord as Record, FailoverStage as Stage, ReplicaRecord};
use ashlar_protocol::failover::{Link, PrimaryStatus, ReplicaStatus, State};

use super::{
    Contact, Decision, ReplicaView, Transition, View, challenge, election, link, primary_status, revised, staying, term,
};

pub fn decide(record: &Record, view: &View) -> Decision {
    let entry = record.primary.clone().unwrap_or_default();
    let status = view.status_of(Some(&entry));
    let challenge = challenge(record, view);
    let has_answered = challenge.is_empty() || status.is_some_and(|status| status.answered_challenge == challenge);
    if let Some(cause) = failure(record, view, &entry) {
        return match election::obstacle(record, view) {
            None => Decision::Store(election::begin(record), Some(Transition::Failover(cause))),
            // A primary whose agent reports is being restarted, and has a wait of its own.
            Some(_) if status.is_some() => Decision::Keep,
            Some(obstacle) => obstacle,
        };
    }
    let current = status.filter(|status| status.term == term(record));
    let Some((primary, primary_status)) = view.replica(&entry.pod).zip(current.and_then(primary_status)) else {
        return Decision::Keep;
    };
    if let Some(successor) = successor(record, view, primary, primary_status) {
        return Decision::Store(
            Record { stage: Stage::SwitchingOver, successor: successor.into(), ..revised(record) },
            None,
        );
    }
    let next = update_standbys(record, view, primary_status, has_answered && !primary.is_shutting_down());
    let was_last_standby_lost = record.synchronous && !next.synchronous && view.durability != Durability::Asynchronous;
    let transition = if was_last_standby_lost {
        Some(Transition::CommitsAlone)
    } else if !record.standbys_in_sync && next.standbys_in_sync {
        Some(Transition::StandbysInSync)
    } else {
        None
    };
    if next == *record { Decision::Keep } else { Decision::Store(next, transition) }
}

/// Why the primary counts as failed. Its silence alone is no failure: the standbys must have lost it too.
fn failure(record: &Record, view: &View, entry: &ReplicaRecord) -> Option<&'static str> {
    // A report from an earlier term may be older than what another operator saw when it wrote this record.
    let is_current = |status: &ReplicaStatus| status.term == term(record);
    let own_link =
        |status: &ReplicaStatus| link(status).map(|link| if is_current(status) { link } else { Link::CatchingUp });
    let links = || record.standbys.iter().filter_map(|entry| view.status_of(Some(entry)).and_then(own_link));
    let is_lost = links().next().is_some() && links().all(|link| link == Link::Lost);
    // Where a failover may lose writes, a quick restart is given its chance.
    let is_cut = if record.standbys_in_sync {
        links().all(|link| !link.is_up())
    } else {
        links().all(|link| link == Link::Lost)
    };
    match view.replica(&entry.pod).map_or(Contact::Lost, |replica| replica.contact) {
        // A replica whose volume cannot be written accepts no new term.
        Contact::Reported(status) if view.has_lost_data(entry) => {
            (is_current(status) || status.state == State::Down).then_some("it has lost its data")
        }
        Contact::Reported(ReplicaStatus { state: State::Down, .. }) => {
            (record.standbys_in_sync || is_cut).then_some("its engine is down")
        }
        Contact::Reported(ReplicaStatus { state: State::Starting, .. }) => {
            (record.standbys_in_sync && is_lost).then_some("it restarts")
        }
        // The challenge went out when the links broke. It may have changed since, so any answer will do.
        Contact::Reported(ReplicaStatus { state: State::Primary(_), answered_challenge: answer, .. }) => {
            (is_lost && answer.is_empty() && view.is_settled).then_some("it is silent")
        }
        // Only a primary answers a challenge, and a replica that was just elected may not have reported yet that it is
        // starting.
        Contact::Reported(_) | Contact::Dialling => None,
        Contact::Lost => is_cut.then_some("it cannot be reached"),
    }
}

/// The standby to switch over to, if the primary has asked for that or is shutting down.
fn successor<'a>(
    record: &Record,
    view: &View<'a>,
    primary: &ReplicaView,
    primary_status: &PrimaryStatus,
) -> Option<&'a str> {
    let requested = if primary.is_shutting_down() { "" } else { primary_status.switchover_to.as_deref()? };
    if record.synchronous && !record.standbys_in_sync {
        return None;
    }
    let lag = |entry: &ReplicaRecord| match view.status_of(Some(entry))?.state {
        State::Replicating { link, lag_seconds } if link.is_up() => Some(lag_seconds),
        _ => None,
    };
    let able = staying(record).filter_map(|entry| Some((view.replica(&entry.pod)?, lag(entry)?)));
    // Writes pause until the successor has applied everything, so a standby that lags will do only if there is no
    // choice.
    let fit = able.filter(|(standby, lag)| {
        !standby.is_shutting_down()
            && [standby.name, ""].contains(&requested)
            && (*lag == 0 || primary.is_shutting_down())
    });
    fit.min_by_key(|(replica, lag)| (!replica.is_wanted, *lag)).map(|(replica, _)| replica.name)
}

/// The record with its standbys brought up to date.
///
/// Standbys are removed only if `may_shrink`, so that a failing primary is not left as the only one that can be
/// elected.
fn update_standbys(record: &Record, view: &View, primary_status: &PrimaryStatus, may_shrink: bool) -> Record {
    let mut next = record.clone();
    if primary_status.is_confirmed && record.synchronous && staying(record).next().is_some() {
        next.standbys.retain(|entry| !entry.leaving);
        // A former primary became a standby unchecked. If it has writes of its own, no winner could have all that it
        // has.
        let fits = |status: &ReplicaStatus| status.term.epoch == record.epoch && link(status).is_some_and(Link::is_up);
        next.standbys_in_sync |= staying(record).all(|entry| view.status_of(Some(entry)).is_some_and(fits));
    }
    for replica in &view.replicas {
        let is_in_sync =
            |status: &ReplicaStatus| status.term.epoch == record.epoch && link(status) == Some(Link::InSync);
        let is_fit = replica.status().is_some_and(is_in_sync) && replica.is_wanted && !replica.is_shutting_down();
        if is_fit && next.standbys.iter().chain(&next.primary).all(|entry| entry.pod != replica.name) {
            next.standbys.push(replica.entry());
        }
    }
    if may_shrink {
        let is_failing = |entry: &ReplicaRecord| is_failing(record, view, primary_status, entry);
        let is_reachable =
            |entry: &ReplicaRecord| view.replica(&entry.pod).is_some_and(|replica| replica.contact != Contact::Lost);
        let has_other = staying(&next).any(|entry| !is_failing(entry) && is_reachable(entry));
        let is_required = |entry: &ReplicaRecord| {
            view.demands_standby()
                && !view.has_lost_data(entry)
                && view.replica(&entry.pod).is_some_and(|replica| replica.is_wanted)
        };
        let is_surplus = |entry: &ReplicaRecord| view.replica(&entry.pod).is_some_and(|replica| !replica.is_wanted);
        let has_replacement = staying(&next)
            .any(|entry| !is_failing(entry) && is_reachable(entry) && !is_surplus(entry))
            || view
                .replicas
                .iter()
                .all(|replica| !replica.is_wanted || next.primary.iter().any(|entry| entry.pod == replica.name));
        for entry in &mut next.standbys {
            // A surplus standby's volume is about to be deleted, which must wait until it cannot have the only copy of
            // a write.
            entry.leaving |= has_replacement && is_surplus(entry);
            // A standby that only the operator has lost would block an election, but is better than none.
            entry.leaving |= if has_other {
                is_failing(entry) || !is_reachable(entry)
            } else {
                is_failing(entry) && !is_required(entry)
            };
        }
    }
    let has_standby = staying(&next).next().is_some();
    next.synchronous = view.is_synchronous_with(has_standby);
    next.standbys_in_sync &= next.synchronous && has_standby;
    // What a leaving standby has acknowledged matters only while the standbys are relied on.
    let are_in_sync = next.standbys_in_sync;
    next.standbys.retain(|entry| are_in_sync || !entry.leaving);
    let has_new_roles = next.synchronous != record.synchronous || !staying(&next).eq(staying(record));
    // A standby may connect anew to acknowledge. What it reported meanwhile must not count once it can take over.
    if has_new_roles || (next.standbys_in_sync && !record.standbys_in_sync) { revised(&next) } else { next }
}

fn is_failing(record: &Record, view: &View, primary_status: &PrimaryStatus, entry: &ReplicaRecord) -> bool {
    let Some(replica) = view.replica(&entry.pod) else { return true };
    let is_missing = primary_status.missing.contains(&entry.data_id);
    replica.is_shutting_down()
        || view.has_lost_data(entry)
        || primary_status.overdue.contains(&entry.data_id)
        || match replica.contact {
            Contact::Reported(status) if !record.synchronous => {
                link(status) == Some(Link::Lost) || status.state == State::Down
            }
            Contact::Reported(status) => status.state == State::Down,
            Contact::Dialling => false,
            Contact::Lost => is_missing,
        }
}
