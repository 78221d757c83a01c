//! Who leads an engine that has no consensus of its own. `docs/failover.md` has the rules and their reasons.
//!
//! [`decide`] gives the next record, and [`orders`] what a stored record means for each member. Safety rests on no
//! clock. While there is a record it rests on no report being fresh: one counts only for the term and copy that it names.

mod election;
mod serving;

use ashlar_api::{Durability, FailoverRecord as Record, FailoverStage as Stage, ReplicaRecord};
use ashlar_protocol::failover::{
    Commits, DesiredRole, LastPrimary, Link, PrimaryStatus, ReplicaStatus, Role, State, Term,
};
use ashlar_runtime::digest::digest;

/// What the operator knows of one set's pods.
pub struct View<'a> {
    pub members: Vec<Member<'a>>,
    pub durability: Durability,
    /// Whether data outlives a pod. If not, nobody expects it to.
    pub is_durable: bool,
    /// The connections are old enough for a challenge to have been answered.
    pub is_settled: bool,
}

pub struct Member<'a> {
    pub name: &'a str,
    pub address: &'a str,
    pub contact: Contact<'a>,
    pub is_wanted: bool,
    /// It has been ready at some time.
    pub has_joined: bool,
    pub is_terminating: bool,
    /// The epoch in which the user wants it promoted at any cost.
    pub forced_in: Option<i64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Contact<'a> {
    Heard(&'a ReplicaStatus),
    /// Too early to tell.
    Dialling,
    Lost,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Keep,
    /// With what people should be told of it.
    Store(Record, Option<News>),
    /// The members that must speak before an election can begin or end.
    Await(Vec<String>),
    /// Acknowledged writes may be on no member but these, which are silent or have lost their data.
    Blocked(Vec<String>),
}

#[derive(Debug, PartialEq)]
pub enum News {
    Failover(&'static str),
    Elected,
    Alone,
    Covered,
}

pub fn decide(record: Option<&Record>, view: &View) -> Decision {
    let Some(record) = record.filter(|record| is_current(record, view)) else {
        return election::from_nothing(record, view);
    };
    if let Some(forced) = election::by_force(record, view) {
        return Decision::Store(forced, Some(News::Failover("a pod is annotated to be promoted")));
    }
    match record.stage {
        Stage::Serving => serving::decide(record, view),
        Stage::SwitchingOver => match view.holder(record.primary.as_ref()) {
            Some(primary) if primary.term != term(record) => Decision::Keep,
            Some(primary) if !matches!(primary.state, State::Demoted | State::Down) => Decision::Keep,
            _ => Decision::Store(election::begin(record), None),
        },
        Stage::Electing => election::decide(record, view),
    }
}

/// A record that is behind its members was restored from somewhere. If only the cache is, the write will fail.
fn is_current(record: &Record, view: &View) -> bool {
    // The last orders of a record that was lost may arrive after a new one was made from what the members knew.
    let is_unheard_of = |reign: &LastPrimary| {
        record.stage == Stage::Electing
            && reign.epoch.saturating_add(1) == record.epoch
            && record.primary.as_ref().is_none_or(|seat| seat.pod != reign.primary)
    };
    view.standings().all(|it| it.term <= term(record) && !it.last_primary.as_ref().is_some_and(is_unheard_of))
}

/// In the order of the members.
pub fn orders(record: &Record, view: &View) -> Vec<DesiredRole> {
    let primary = record.primary.clone().unwrap_or_default();
    let challenge = challenge(record, view);
    let address = |pod: &str| view.member(pod).map_or("", |member| member.address).to_owned();
    // A new volume remembers no term, and would take an outdated order to found a second database.
    let may_found = record.forced && is_current(record, view);
    let part = |member: &Member| match (record.stage, member.name == primary.pod) {
        (Stage::Electing, _) => Role::Detached { bootstrap: may_found && record.successor == member.name },
        (Stage::SwitchingOver, true) => Role::SwitchOver { address: address(&record.successor) },
        (Stage::Serving, true) => Role::Primary {
            data_id: primary.data_id.clone(),
            commits: match record.synchronous {
                true => Commits::Synchronous(staying(record).map(|seat| seat.data_id.clone()).collect()),
                false => Commits::Local,
            },
        },
        (_, false) => Role::Replica {
            primary: primary.pod.clone(),
            address: address(&primary.pod),
            standby: staying(record).find(|seat| seat.pod == member.name).map(|seat| seat.data_id.clone()),
            synchronous: record.synchronous,
        },
    };
    let term = term(record);
    let is_sole = view.members.len() == 1;
    view.members
        .iter()
        .map(|it| DesiredRole { term, role: part(it), challenge: challenge.clone(), is_only_replica: is_sole })
        .collect()
}

/// Empty while all is well. Its echo proves that the primary has heard and answered since the trouble began.
fn challenge(record: &Record, view: &View) -> String {
    let seats = || record.primary.iter().chain(&record.standbys);
    let is_well = |seat: &ReplicaRecord| {
        view.member(&seat.pod).is_some_and(|member| !member.is_going())
            && view.holder(Some(seat)).is_some_and(|standing| match &standing.state {
                State::Primary(leading) => leading.missing.is_empty(),
                _ => link(standing).is_some_and(Link::is_up),
            })
    };
    if record.stage != Stage::Serving || seats().all(is_well) {
        return String::new();
    }
    let changes = seats().map(|seat| view.holder(Some(seat)).map(|standing| standing.changes));
    digest(&(record.revision, changes.collect::<Vec<_>>()))
}

fn term(record: &Record) -> Term {
    Term { epoch: record.epoch, revision: record.revision }
}

fn revised(record: &Record) -> Record {
    Record { revision: record.revision.saturating_add(1), ..record.clone() }
}

pub fn staying(record: &Record) -> impl Iterator<Item = &ReplicaRecord> {
    record.standbys.iter().filter(|seat| !seat.leaving)
}

fn link(standing: &ReplicaStatus) -> Option<Link> {
    if let State::Replicating { link, .. } = standing.state { Some(link) } else { None }
}

fn leading(standing: &ReplicaStatus) -> Option<&PrimaryStatus> {
    if let State::Primary(leading) = &standing.state { Some(leading) } else { None }
}

impl<'a> View<'a> {
    fn member(&self, name: &str) -> Option<&Member<'a>> {
        self.members.iter().find(|member| member.name == name)
    }

    fn standings(&self) -> impl Iterator<Item = &'a ReplicaStatus> {
        self.members.iter().filter_map(Member::standing)
    }

    /// What the seat's pod says, if it still has the seat's copy.
    fn holder(&self, seat: Option<&ReplicaRecord>) -> Option<&'a ReplicaStatus> {
        let seat = seat?;
        self.member(&seat.pod)?.standing().filter(|standing| standing.data_id == seat.data_id && standing.has_data)
    }

    fn has_lost_data(&self, seat: &ReplicaRecord) -> bool {
        self.member(&seat.pod).is_some_and(|member| member.standing().is_some()) && self.holder(Some(seat)).is_none()
    }

    /// A replica that is still making its first copy is not missed yet, or scaling out would stop writes.
    fn demands_standby(&self) -> bool {
        let joined = self.members.iter().filter(|member| member.is_wanted && member.has_joined);
        self.durability == Durability::Required && joined.count() > 1
    }

    fn is_synchronous_with(&self, has_standby: bool) -> bool {
        self.durability != Durability::Asynchronous && (has_standby || self.demands_standby())
    }
}

impl<'a> Member<'a> {
    pub fn standing(&self) -> Option<&'a ReplicaStatus> {
        if let Contact::Heard(standing) = self.contact { Some(standing) } else { None }
    }

    fn is_going(&self) -> bool {
        self.is_terminating || self.standing().is_some_and(|standing| standing.is_stopping)
    }

    fn seat(&self) -> ReplicaRecord {
        let copy = self.standing().filter(|it| it.has_data).map(|it| it.data_id.clone()).unwrap_or_default();
        ReplicaRecord { pod: self.name.into(), data_id: copy, leaving: false }
    }
}
