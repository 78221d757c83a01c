//! Choosing a primary. Every replica is detached first, so the positions that are compared no longer move, and the
//! last primary can have no commit acknowledged any more.

use ashlar_api::{Durability, FailoverRecord as Record, FailoverStage as Stage, ReplicaRecord};
use ashlar_protocol::failover::{Link, Position, State};

use super::{Contact, Decision, ReplicaView, Transition, View, link, primary_status, revised, term};

pub fn begin(record: &Record) -> Record {
    Record { epoch: record.epoch.saturating_add(1), stage: Stage::Electing, ..revised(record) }
}

fn force(record: &Record, replica: &ReplicaView) -> Record {
    Record { successor: replica.name.into(), forced: true, ..begin(record) }
}

/// An election with a given winner: one that the user demands, or a bootstrap where there is nothing to lose.
///
/// No empty replica wins while another has data.
pub fn forced_election(record: &Record, view: &View) -> Option<Record> {
    let is_all_empty = view.statuses().all(|status| !status.has_data);
    let may_win = |replica: &&ReplicaView| replica.status().is_some_and(|status| status.has_data || is_all_empty);
    let is_bootstrapping = record.forced && view.replica(&record.successor).is_some();
    let is_new = (record.primary.is_none() || !view.is_durable) && is_all_empty && silent(view).is_empty();
    let first = view.replicas.iter().find(|replica| is_new && !is_bootstrapping && replica.is_wanted);
    let demanded = view.replicas.iter().filter(may_win).find(|replica| replica.forced_in == Some(record.epoch));
    demanded.or(first).map(|replica| force(record, replica))
}

fn silent(view: &View) -> Vec<String> {
    view.replicas.iter().filter(|replica| replica.status().is_none()).map(|replica| replica.name.into()).collect()
}

/// Makes a record for a new set, or for one whose record is lost. Any replica may know more than the rest, so all must
/// report.
pub fn without_record(outdated: Option<&Record>, view: &View) -> Decision {
    let silent = silent(view);
    let Some(newest) =
        view.statuses().map(|status| status.term).chain(outdated.map(term)).max().filter(|_| silent.is_empty())
    else {
        return Decision::Await(silent);
    };
    let last = view.statuses().filter_map(|status| status.last_primary.as_ref()).max();
    let primary = last.map(|last_primary| match view.replica(&last_primary.primary) {
        Some(replica) => replica.entry(),
        None => ReplicaRecord { pod: last_primary.primary.clone(), ..Default::default() },
    });
    let mut record = begin(&Record { epoch: newest.epoch, revision: newest.revision, primary, ..Default::default() });
    let primary = view.status_of(record.primary.as_ref());
    if primary.is_some_and(|status| status.term.epoch == newest.epoch && primary_status(status).is_some()) {
        let is_in_sync = |replica: &&ReplicaView| {
            replica
                .status()
                .is_some_and(|status| status.term.epoch == newest.epoch && link(status) == Some(Link::InSync))
        };
        record.standbys = view.replicas.iter().filter(is_in_sync).map(ReplicaView::entry).collect();
        record.stage = Stage::Serving;
        record.synchronous = view.is_synchronous_with(!record.standbys.is_empty());
    }
    Decision::Store(forced_election(&record, view).filter(|_| record.primary.is_none()).unwrap_or(record), None)
}

/// Why an election without the primary could not end. None is begun then, so that the primary can simply come back.
pub fn obstacle(record: &Record, view: &View) -> Option<Decision> {
    let is_able = |entry: &&ReplicaRecord| view.status_of(Some(entry)).is_some_and(|status| link(status).is_some());
    let (able, unable): (Vec<&ReplicaRecord>, Vec<&ReplicaRecord>) = record.standbys.iter().partition(is_able);
    if (record.standbys_in_sync && unable.is_empty()) || (may_lose(record, view) && !able.is_empty()) {
        None
    } else {
        Some(blocked(record, unable))
    }
}

/// Whether the user has accepted that a failover may lose writes.
fn may_lose(record: &Record, view: &View) -> bool {
    view.durability == Durability::Asynchronous && !record.synchronous
}

fn blocked(record: &Record, lacking: Vec<&ReplicaRecord>) -> Decision {
    let needed = record.primary.iter().chain(lacking.into_iter().filter(|_| record.standbys_in_sync));
    Decision::Blocked(needed.map(|entry| entry.pod.clone()).collect())
}

fn position<'a>(record: &Record, view: &View<'a>, entry: &ReplicaRecord) -> Option<&'a Position> {
    match &view.status_of(Some(entry)).filter(|status| status.term.epoch == record.epoch)?.state {
        State::Detached(position) => position.as_ref(),
        _ => None,
    }
}

pub fn decide(record: &Record, view: &View) -> Decision {
    let position = |entry: &ReplicaRecord| position(record, view, entry);
    let is_coming = |entry: &&ReplicaRecord| {
        let is_dialled = view.replica(&entry.pod).is_some_and(|replica| replica.contact == Contact::Dialling);
        position(entry).is_none()
            && (is_dialled || view.status_of(Some(entry)).is_some_and(|status| status.state != State::Down))
    };
    let awaiting =
        |entries: Vec<&ReplicaRecord>| Decision::Await(entries.into_iter().map(|entry| entry.pod.clone()).collect());
    if let Some(replica) = view.replica(&record.successor).filter(|_| record.forced) {
        let entry = replica.entry();
        return position(&entry).map_or_else(|| awaiting(vec![&entry]), |_| elect(record, view, &entry));
    }
    // A record without standbys replaces a lost one, whose roles may still make any replica the primary.
    let is_fenced = |replica: &&ReplicaView| replica.status().is_some_and(|status| status.term.epoch == record.epoch);
    let unfenced: Vec<String> =
        view.replicas.iter().filter(|replica| !is_fenced(replica)).map(|replica| replica.name.into()).collect();
    if record.standbys.is_empty() && !unfenced.is_empty() {
        return Decision::Await(unfenced);
    }
    let everyone: Vec<ReplicaRecord> = view.replicas.iter().map(ReplicaView::entry).collect();
    let Some(primary) = &record.primary else {
        // Data that no agent has seen in service, as from another operator.
        let holders: Vec<&ReplicaRecord> = everyone.iter().filter(|entry| !entry.data_id.is_empty()).collect();
        let lacking: Vec<&ReplicaRecord> = holders.iter().copied().filter(|entry| position(entry).is_none()).collect();
        return if lacking.is_empty() { choose(record, view, &holders, &holders) } else { awaiting(lacking) };
    };
    let standbys: Vec<&ReplicaRecord> = record.standbys.iter().collect();
    let (present, lacking): (Vec<&ReplicaRecord>, Vec<&ReplicaRecord>) =
        standbys.iter().partition(|entry| position(entry).is_some());
    let candidates = [&present[..], &[primary]].concat();
    let coming: Vec<&ReplicaRecord> = standbys.iter().copied().chain([primary]).filter(is_coming).collect();
    // A primary that fell silent may look alive for a while yet. One that switched over, or has the new epoch, is
    // alive.
    let is_alive = !record.successor.is_empty()
        || view.status_of(Some(primary)).is_some_and(|status| status.term.epoch == record.epoch);
    let is_worth_waiting = |entry: &&ReplicaRecord| *entry != primary || is_alive;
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

/// Elects a candidate that has all that the witnesses have.
fn choose(record: &Record, view: &View, candidates: &[&ReplicaRecord], witnesses: &[&ReplicaRecord]) -> Decision {
    let position = |entry: &ReplicaRecord| position(record, view, entry);
    let has_all = |entry: &&&ReplicaRecord| {
        position(entry).is_some_and(|own| {
            witnesses.iter().all(|witness| position(witness).is_some_and(|other| own.contains(other)))
        })
    };
    let rank = |entry: &&&ReplicaRecord| {
        let is_staying =
            view.replica(&entry.pod).is_some_and(|replica| replica.is_wanted && !replica.is_shutting_down());
        (!is_staying, entry.pod != record.successor, Some(**entry) == record.primary.as_ref())
    };
    match candidates.iter().filter(has_all).min_by_key(rank) {
        Some(winner) => elect(record, view, winner),
        None => Decision::Blocked(witnesses.iter().map(|entry| entry.pod.clone()).collect()),
    }
}

fn elect(record: &Record, view: &View, winner: &ReplicaRecord) -> Decision {
    let position = |entry: &ReplicaRecord| position(record, view, entry);
    let is_behind =
        |entry: &&ReplicaRecord| position(winner).zip(position(entry)).is_some_and(|(own, other)| own.contains(other));
    // A primary that has switched over has nothing that the winner lacks, and need not be waited for.
    let has_switched_over = |entry: &&ReplicaRecord| {
        !record.forced && !record.successor.is_empty() && view.status_of(Some(entry)).is_some()
    };
    let former = record.primary.iter().filter(|entry| is_behind(entry) || has_switched_over(entry));
    let is_staying = |entry: &&ReplicaRecord| {
        view.replica(&entry.pod).is_some_and(|replica| replica.is_wanted && !replica.is_shutting_down())
    };
    let others = record.standbys.iter().filter(is_behind).chain(former).filter(is_staying);
    let as_staying = |entry: &ReplicaRecord| ReplicaRecord { leaving: false, ..entry.clone() };
    let standbys: Vec<ReplicaRecord> = others.filter(|entry| entry.pod != winner.pod).map(as_staying).collect();
    let next = Record {
        stage: Stage::Serving,
        primary: Some(as_staying(winner)),
        synchronous: view.is_synchronous_with(!standbys.is_empty()),
        standbys,
        standbys_in_sync: false,
        successor: String::new(),
        forced: false,
        ..revised(record)
    };
    Decision::Store(next, Some(Transition::Elected))
}
