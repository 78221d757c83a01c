//! While there is a primary: whether it has failed or is to hand over, and who its standbys are.

use ashlar_api::{Durability, FailoverRecord as Record, FailoverStage as Stage, ReplicaRecord};
use ashlar_protocol::failover::{Link, PrimaryStatus, ReplicaStatus, State};

use super::{Contact, Decision, Member, News, View, challenge, election, leading, link, revised, staying, term};

pub fn decide(record: &Record, view: &View) -> Decision {
    let seat = record.primary.clone().unwrap_or_default();
    let standing = view.holder(Some(&seat));
    let challenge = challenge(record, view);
    let has_answered =
        challenge.is_empty() || standing.is_some_and(|standing| standing.answered_challenge == challenge);
    if let Some(cause) = failure(record, view, &seat) {
        return match election::obstacle(record, view) {
            None => Decision::Store(election::begin(record), Some(News::Failover(cause))),
            // One that is heard is being started again, and says so itself.
            Some(_) if standing.is_some() => Decision::Keep,
            Some(obstacle) => obstacle,
        };
    }
    let current = standing.filter(|standing| standing.term == term(record));
    let Some((primary, leading)) = view.member(&seat.pod).zip(current.and_then(leading)) else {
        return Decision::Keep;
    };
    if let Some(successor) = successor(record, view, primary, leading) {
        return Decision::Store(
            Record { stage: Stage::SwitchingOver, successor: successor.into(), ..revised(record) },
            None,
        );
    }
    let next = reseat(record, view, leading, has_answered && !primary.is_going());
    let news = match (record.synchronous && !next.synchronous, !record.standbys_in_sync && next.standbys_in_sync) {
        (true, _) if view.durability != Durability::Asynchronous => Some(News::Alone),
        (_, true) => Some(News::Covered),
        _ => None,
    };
    if next == *record { Decision::Keep } else { Decision::Store(next, news) }
}

/// Silence alone is none: the replicas must have lost the primary too.
fn failure(record: &Record, view: &View, seat: &ReplicaRecord) -> Option<&'static str> {
    // A report under earlier orders may be older than what another operator has seen, and made this record from.
    let is_current = |it: &ReplicaStatus| it.term == term(record);
    let own_link = |it: &ReplicaStatus| link(it).map(|link| if is_current(it) { link } else { Link::CatchingUp });
    let links = || record.standbys.iter().filter_map(|seat| view.holder(Some(seat)).and_then(own_link));
    let is_lost = links().next().is_some() && links().all(|link| link == Link::Lost);
    // Where a failover may lose writes, a quick restart is given its chance.
    let is_cut =
        if record.standbys_in_sync { links().all(|link| !link.is_up()) } else { links().all(|it| it == Link::Lost) };
    match view.member(&seat.pod).map_or(Contact::Lost, |member| member.contact) {
        // One whose volume cannot be written accepts no orders.
        Contact::Heard(it) if view.has_lost_data(seat) => {
            (is_current(it) || it.state == State::Down).then_some("it has lost its data")
        }
        Contact::Heard(ReplicaStatus { state: State::Down, .. }) => {
            (record.standbys_in_sync || is_cut).then_some("its engine is down")
        }
        Contact::Heard(ReplicaStatus { state: State::Starting, .. }) => {
            (record.standbys_in_sync && is_lost).then_some("it restarts")
        }
        // The challenge went out when the links broke. It may have changed since, so any echo will do.
        Contact::Heard(ReplicaStatus { state: State::Primary(_), answered_challenge: echo, .. }) => {
            (is_lost && echo.is_empty() && view.is_settled).then_some("it is silent")
        }
        // Only one that leads echoes, and one that was just elected may not have said yet that it is starting.
        Contact::Heard(_) | Contact::Dialling => None,
        Contact::Lost => is_cut.then_some("it cannot be reached"),
    }
}

fn successor<'a>(record: &Record, view: &View<'a>, primary: &Member, leading: &PrimaryStatus) -> Option<&'a str> {
    let wish = if primary.is_going() { "" } else { leading.switchover_to.as_deref()? };
    if record.synchronous && !record.standbys_in_sync {
        return None;
    }
    let lag = |seat: &ReplicaRecord| match view.holder(Some(seat))?.state {
        State::Replicating { link, lag_seconds } if link.is_up() => Some(lag_seconds),
        _ => None,
    };
    let able = staying(record).filter_map(|seat| Some((view.member(&seat.pod)?, lag(seat)?)));
    // Writes pause until the successor has applied everything, so one that lags will do only if there is no choice.
    let fit =
        able.filter(|(it, lag)| !it.is_going() && [it.name, ""].contains(&wish) && (*lag == 0 || primary.is_going()));
    fit.min_by_key(|(member, lag)| (!member.is_wanted, *lag)).map(|(member, _)| member.name)
}

/// `may_shrink` keeps a primary that is itself failing from being left as the only one that can be elected.
fn reseat(record: &Record, view: &View, leading: &PrimaryStatus, may_shrink: bool) -> Record {
    let mut next = record.clone();
    if leading.is_confirmed && record.synchronous && staying(record).next().is_some() {
        next.standbys.retain(|seat| !seat.leaving);
        // One that handed over was seated unseen. If it has writes of its own, no winner could have all that it has.
        let fits = |it: &ReplicaStatus| it.term.epoch == record.epoch && link(it).is_some_and(Link::is_up);
        next.standbys_in_sync |= staying(record).all(|seat| view.holder(Some(seat)).is_some_and(fits));
    }
    for member in &view.members {
        let is_in_step = |it: &ReplicaStatus| it.term.epoch == record.epoch && link(it) == Some(Link::InSync);
        let is_fit = member.standing().is_some_and(is_in_step) && member.is_wanted && !member.is_going();
        if is_fit && next.standbys.iter().chain(&next.primary).all(|seat| seat.pod != member.name) {
            next.standbys.push(member.seat());
        }
    }
    if may_shrink {
        let is_failing = |seat: &ReplicaRecord| is_failing(record, view, leading, seat);
        let is_heard =
            |seat: &ReplicaRecord| view.member(&seat.pod).is_some_and(|member| member.contact != Contact::Lost);
        let has_other = staying(&next).any(|seat| !is_failing(seat) && is_heard(seat));
        let is_missed = |seat: &ReplicaRecord| {
            view.demands_standby() && !view.has_lost_data(seat) && view.member(&seat.pod).is_some_and(|it| it.is_wanted)
        };
        let is_surplus = |seat: &ReplicaRecord| view.member(&seat.pod).is_some_and(|member| !member.is_wanted);
        let is_relieved = staying(&next).any(|seat| !is_failing(seat) && is_heard(seat) && !is_surplus(seat))
            || view.members.iter().all(|it| !it.is_wanted || next.primary.iter().any(|seat| seat.pod == it.name));
        for seat in &mut next.standbys {
            // Its volume is about to be deleted, which must wait until it cannot have the only copy of a write.
            seat.leaving |= is_relieved && is_surplus(seat);
            // One that only the operator has lost would block an election, but is better than none.
            seat.leaving |=
                if has_other { is_failing(seat) || !is_heard(seat) } else { is_failing(seat) && !is_missed(seat) };
        }
    }
    let has_standby = staying(&next).next().is_some();
    next.synchronous = view.is_synchronous_with(has_standby);
    next.standbys_in_sync &= next.synchronous && has_standby;
    // What it has acknowledged matters only while the standbys are relied on.
    let covered = next.standbys_in_sync;
    next.standbys.retain(|seat| covered || !seat.leaving);
    let has_new_orders = next.synchronous != record.synchronous || !staying(&next).eq(staying(record));
    // A standby may connect anew to acknowledge. What it reported meanwhile must not count once it can take over.
    if has_new_orders || (next.standbys_in_sync && !record.standbys_in_sync) { revised(&next) } else { next }
}

fn is_failing(record: &Record, view: &View, leading: &PrimaryStatus, seat: &ReplicaRecord) -> bool {
    let Some(member) = view.member(&seat.pod) else { return true };
    let is_missing = leading.missing.contains(&seat.data_id);
    member.is_going()
        || view.has_lost_data(seat)
        || leading.overdue.contains(&seat.data_id)
        || match member.contact {
            Contact::Heard(standing) if !record.synchronous => {
                link(standing) == Some(Link::Lost) || standing.state == State::Down
            }
            Contact::Heard(standing) => standing.state == State::Down,
            Contact::Dialling => false,
            Contact::Lost => is_missing,
        }
}
