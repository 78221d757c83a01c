//! Choosing a primary. Every member is detached first, so the positions that are compared no longer move, and the
//! last primary can have no commit acknowledged any more.

use ashlar_api::{Durability, FailoverRecord as Record, FailoverStage as Stage, ReplicaRecord};
use ashlar_protocol::failover::{Link, Position, State};

use super::{Contact, Decision, Member, News, View, leading, link, revised, term};

pub fn begin(record: &Record) -> Record {
    Record { epoch: record.epoch.saturating_add(1), stage: Stage::Electing, ..revised(record) }
}

fn force(record: &Record, member: &Member) -> Record {
    Record { successor: member.name.into(), forced: true, ..begin(record) }
}

/// The user's demand, or a new start where there is nothing to lose. No empty member wins while another has data.
pub fn by_force(record: &Record, view: &View) -> Option<Record> {
    let is_all_empty = view.standings().all(|standing| !standing.has_data);
    let may_win = |member: &&Member| member.standing().is_some_and(|standing| standing.has_data || is_all_empty);
    let has_founder = record.forced && view.member(&record.successor).is_some();
    let is_new = (record.primary.is_none() || !view.is_durable) && is_all_empty && silent(view).is_empty();
    let founder = view.members.iter().find(|member| is_new && !has_founder && member.is_wanted);
    let demanded = view.members.iter().filter(may_win).find(|member| member.forced_in == Some(record.epoch));
    demanded.or(founder).map(|member| force(record, member))
}

fn silent(view: &View) -> Vec<String> {
    view.members.iter().filter(|member| member.standing().is_none()).map(|member| member.name.into()).collect()
}

/// For a new set, and for one whose record is lost. Any member may know more than the rest, so all must speak.
pub fn from_nothing(outdated: Option<&Record>, view: &View) -> Decision {
    let silent = silent(view);
    let Some(newest) = view.standings().map(|it| it.term).chain(outdated.map(term)).max().filter(|_| silent.is_empty())
    else {
        return Decision::Await(silent);
    };
    let last = view.standings().filter_map(|standing| standing.last_primary.as_ref()).max();
    let primary = last.map(|reign| match view.member(&reign.primary) {
        Some(member) => member.seat(),
        None => ReplicaRecord { pod: reign.primary.clone(), ..Default::default() },
    });
    let mut record = begin(&Record { epoch: newest.epoch, revision: newest.revision, primary, ..Default::default() });
    let holder = view.holder(record.primary.as_ref());
    if holder.is_some_and(|standing| standing.term.epoch == newest.epoch && leading(standing).is_some()) {
        let is_in_step = |it: &&Member| {
            it.standing().is_some_and(|it| it.term.epoch == newest.epoch && link(it) == Some(Link::InSync))
        };
        record.standbys = view.members.iter().filter(is_in_step).map(Member::seat).collect();
        (record.stage, record.synchronous) = (Stage::Serving, view.is_synchronous_with(!record.standbys.is_empty()));
    }
    Decision::Store(by_force(&record, view).filter(|_| record.primary.is_none()).unwrap_or(record), None)
}

/// Why an election without the primary could not end. It is not begun then, so that the primary can just come back.
pub fn obstacle(record: &Record, view: &View) -> Option<Decision> {
    let is_able = |seat: &&ReplicaRecord| view.holder(Some(seat)).is_some_and(|standing| link(standing).is_some());
    let (able, unable): (Vec<&ReplicaRecord>, Vec<&ReplicaRecord>) = record.standbys.iter().partition(is_able);
    match (record.standbys_in_sync && unable.is_empty()) || (may_lose(record, view) && !able.is_empty()) {
        true => None,
        false => Some(blocked(record, unable)),
    }
}

fn may_lose(record: &Record, view: &View) -> bool {
    view.durability == Durability::Asynchronous && !record.synchronous
}

fn blocked(record: &Record, lacking: Vec<&ReplicaRecord>) -> Decision {
    let needed = record.primary.iter().chain(lacking.into_iter().filter(|_| record.standbys_in_sync));
    Decision::Blocked(needed.map(|seat| seat.pod.clone()).collect())
}

fn position<'a>(record: &Record, view: &View<'a>, seat: &ReplicaRecord) -> Option<&'a Position> {
    match &view.holder(Some(seat)).filter(|standing| standing.term.epoch == record.epoch)?.state {
        State::Detached(position) => position.as_ref(),
        _ => None,
    }
}

pub fn decide(record: &Record, view: &View) -> Decision {
    let position = |seat: &ReplicaRecord| position(record, view, seat);
    let is_coming = |seat: &&ReplicaRecord| {
        let is_dialled = view.member(&seat.pod).is_some_and(|member| member.contact == Contact::Dialling);
        position(seat).is_none() && (is_dialled || view.holder(Some(seat)).is_some_and(|it| it.state != State::Down))
    };
    let awaiting =
        |seats: Vec<&ReplicaRecord>| Decision::Await(seats.into_iter().map(|seat| seat.pod.clone()).collect());
    if let Some(member) = view.member(&record.successor).filter(|_| record.forced) {
        let seat = member.seat();
        return position(&seat).map_or_else(|| awaiting(vec![&seat]), |_| elect(record, view, &seat));
    }
    // Without standbys the record was made from nothing, and an order of the lost one may still let any member lead.
    let is_fenced = |member: &&Member| member.standing().is_some_and(|standing| standing.term.epoch == record.epoch);
    let unfenced: Vec<String> = view.members.iter().filter(|it| !is_fenced(it)).map(|it| it.name.into()).collect();
    if record.standbys.is_empty() && !unfenced.is_empty() {
        return Decision::Await(unfenced);
    }
    let everyone: Vec<ReplicaRecord> = view.members.iter().map(Member::seat).collect();
    let Some(primary) = &record.primary else {
        // Data that no agent has seen in service, as from another operator.
        let holders: Vec<&ReplicaRecord> = everyone.iter().filter(|seat| !seat.data_id.is_empty()).collect();
        let lacking: Vec<&ReplicaRecord> = holders.iter().copied().filter(|seat| position(seat).is_none()).collect();
        return if lacking.is_empty() { choose(record, view, &holders, &holders) } else { awaiting(lacking) };
    };
    let standbys: Vec<&ReplicaRecord> = record.standbys.iter().collect();
    let (present, lacking): (Vec<&ReplicaRecord>, Vec<&ReplicaRecord>) =
        standbys.iter().partition(|seat| position(seat).is_some());
    let candidates = [&present[..], &[primary]].concat();
    let coming: Vec<&ReplicaRecord> = standbys.iter().copied().chain([primary]).filter(is_coming).collect();
    // A primary that fell silent may look alive for a while yet. One that handed over, or has its new orders, is.
    let is_alive =
        !record.successor.is_empty() || view.holder(Some(primary)).is_some_and(|it| it.term.epoch == record.epoch);
    let is_worth_waiting = |seat: &&ReplicaRecord| *seat != primary || is_alive;
    if record.standbys_in_sync && lacking.is_empty() {
        choose(record, view, &candidates, &standbys)
    } else if coming.iter().any(is_worth_waiting) {
        awaiting(coming)
    } else if position(primary).is_some() {
        choose(record, view, &candidates, &[primary])
    } else if may_lose(record, view) && !present.is_empty() {
        choose(record, view, &present, &present)
    } else if coming.is_empty() {
        blocked(record, lacking)
    } else {
        awaiting(coming)
    }
}

/// The winner has all that the witnesses have.
fn choose(record: &Record, view: &View, candidates: &[&ReplicaRecord], witnesses: &[&ReplicaRecord]) -> Decision {
    let position = |seat: &ReplicaRecord| position(record, view, seat);
    let has_all = |seat: &&&ReplicaRecord| {
        position(seat).is_some_and(|own| witnesses.iter().all(|it| position(it).is_some_and(|it| own.contains(it))))
    };
    let rank = |seat: &&&ReplicaRecord| {
        let is_staying = view.member(&seat.pod).is_some_and(|member| member.is_wanted && !member.is_going());
        (!is_staying, seat.pod != record.successor, Some(**seat) == record.primary.as_ref())
    };
    match candidates.iter().filter(has_all).min_by_key(rank) {
        Some(winner) => elect(record, view, winner),
        None => Decision::Blocked(witnesses.iter().map(|seat| seat.pod.clone()).collect()),
    }
}

fn elect(record: &Record, view: &View, winner: &ReplicaRecord) -> Decision {
    let position = |seat: &ReplicaRecord| position(record, view, seat);
    let is_behind =
        |seat: &&ReplicaRecord| position(winner).zip(position(seat)).is_some_and(|(own, other)| own.contains(other));
    // A primary that has handed over has nothing that the winner lacks, and need not be waited for.
    let has_yielded =
        |seat: &&ReplicaRecord| !record.forced && !record.successor.is_empty() && view.holder(Some(seat)).is_some();
    let former = record.primary.iter().filter(|seat| is_behind(seat) || has_yielded(seat));
    let is_staying =
        |seat: &&ReplicaRecord| view.member(&seat.pod).is_some_and(|member| member.is_wanted && !member.is_going());
    let others = record.standbys.iter().filter(is_behind).chain(former).filter(is_staying);
    let seated = |seat: &ReplicaRecord| ReplicaRecord { leaving: false, ..seat.clone() };
    let standbys: Vec<ReplicaRecord> = others.filter(|seat| seat.pod != winner.pod).map(seated).collect();
    let next = Record {
        stage: Stage::Serving,
        primary: Some(seated(winner)),
        synchronous: view.is_synchronous_with(!standbys.is_empty()),
        standbys,
        standbys_in_sync: false,
        successor: String::new(),
        forced: false,
        ..revised(record)
    };
    Decision::Store(next, Some(News::Elected))
}
