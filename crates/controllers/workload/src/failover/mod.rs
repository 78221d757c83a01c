//! Chooses the primary of an engine that has no consensus of its own. `docs/failover.md` has the rules and their
//! reasons.
//!
//! [`decide`] gives the next record, and [`desired_roles`] what a stored record means for each replica. Safety rests on
//! no clock. While there is a record it rests on no report being fresh either: a report counts only for the term and
//! the data ID that it names.

mod election;
mod serving;

use ashlar_api::{Durability, FailoverRecord as Record, FailoverStage as Stage, ReplicaRecord};
use ashlar_protocol::failover::{
    Commits, DesiredRole, LastPrimary, Link, PrimaryStatus, ReplicaStatus, Role, State, Term,
};
use ashlar_runtime::digest::digest;

/// What the operator knows of one set's pods.
pub struct View<'a> {
    pub replicas: Vec<ReplicaView<'a>>,
    pub durability: Durability,
    /// Whether data outlives a pod. If not, nobody expects it to.
    pub is_durable: bool,
    /// The connections are old enough for a challenge to have been answered.
    pub is_settled: bool,
}

/// What the operator knows of one replica. Its pod need not exist.
pub struct ReplicaView<'a> {
    pub name: &'a str,
    pub address: &'a str,
    pub contact: Contact<'a>,
    /// The spec asks for this replica.
    pub is_wanted: bool,
    /// The replica has been ready at some time.
    pub has_joined: bool,
    pub is_terminating: bool,
    /// The epoch in which the user wants the replica promoted at any cost.
    pub forced_in: Option<i64>,
}

/// The state of the connection to a replica's agent.
#[derive(Clone, Copy, PartialEq)]
pub enum Contact<'a> {
    Reported(&'a ReplicaStatus),
    /// No attempt to connect has failed yet, so it is too early to tell.
    Dialling,
    Lost,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// The record stays as it is.
    Keep,
    /// The record is replaced. The transition is what an Event should report.
    Store(Record, Option<Transition>),
    /// These replicas must report before an election can begin or end.
    Await(Vec<String>),
    /// Acknowledged writes may be only on these replicas, which are silent or have lost their data.
    Blocked(Vec<String>),
}

/// A change that users should hear of.
#[derive(Debug, PartialEq)]
pub enum Transition {
    /// An election begins, for this reason.
    Failover(&'static str),
    Elected,
    /// The primary has lost its last standby, and commits without one.
    CommitsAlone,
    /// A standby can take over without losing a write.
    StandbysInSync,
}

/// The next step, given the stored record and the replicas' reports.
pub fn decide(record: Option<&Record>, view: &View) -> Decision {
    let Some(record) = record.filter(|record| is_current(record, view)) else {
        return election::without_record(record, view);
    };
    if let Some(forced) = election::forced_election(record, view) {
        return Decision::Store(forced, Some(Transition::Failover("a pod is annotated to be promoted")));
    }
    match record.stage {
        Stage::Serving => serving::decide(record, view),
        Stage::SwitchingOver => match view.status_of(record.primary.as_ref()) {
            Some(primary) if primary.term != term(record) => Decision::Keep,
            Some(primary) if !matches!(primary.state, State::Demoted | State::Down) => Decision::Keep,
            _ => Decision::Store(election::begin(record), None),
        },
        Stage::Electing => election::decide(record, view),
    }
}

/// A record that is behind its replicas was restored from somewhere. If only the cache is behind, the write will fail.
fn is_current(record: &Record, view: &View) -> bool {
    // The last roles of a lost record may arrive after a new record was made from what the replicas knew.
    let is_unheard_of = |last_primary: &LastPrimary| {
        record.stage == Stage::Electing
            && last_primary.epoch.saturating_add(1) == record.epoch
            && record.primary.as_ref().is_none_or(|entry| entry.pod != last_primary.primary)
    };
    view.statuses()
        .all(|status| status.term <= term(record) && !status.last_primary.as_ref().is_some_and(is_unheard_of))
}

/// The role that the record gives to each replica, in the order of [`View::replicas`].
pub fn desired_roles(record: &Record, view: &View) -> Vec<DesiredRole> {
    let primary = record.primary.clone().unwrap_or_default();
    let challenge = challenge(record, view);
    let address = |pod: &str| view.replica(pod).map_or("", |replica| replica.address).to_owned();
    // A new volume remembers no term, so it would obey an outdated role and bootstrap a second database.
    let may_bootstrap = record.forced && is_current(record, view);
    let role_of = |replica: &ReplicaView| match (record.stage, replica.name == primary.pod) {
        (Stage::Electing, _) => Role::Detached { bootstrap: may_bootstrap && record.successor == replica.name },
        (Stage::SwitchingOver, true) => Role::SwitchOver { address: address(&record.successor) },
        (Stage::Serving, true) => Role::Primary {
            data_id: primary.data_id.clone(),
            commits: if record.synchronous {
                Commits::Synchronous(staying(record).map(|entry| entry.data_id.clone()).collect())
            } else {
                Commits::Local
            },
        },
        (_, false) => Role::Replica {
            primary: primary.pod.clone(),
            address: address(&primary.pod),
            standby: staying(record).find(|entry| entry.pod == replica.name).map(|entry| entry.data_id.clone()),
            synchronous: record.synchronous,
        },
    };
    let term = term(record);
    let is_only_replica = view.replicas.len() == 1;
    view.replicas
        .iter()
        .map(|replica| DesiredRole { term, role: role_of(replica), challenge: challenge.clone(), is_only_replica })
        .collect()
}

/// Empty while all is well. An answer to it shows that the primary has been responsive since the trouble began.
fn challenge(record: &Record, view: &View) -> String {
    let entries = || record.primary.iter().chain(&record.standbys);
    let is_well = |entry: &ReplicaRecord| {
        view.replica(&entry.pod).is_some_and(|replica| !replica.is_shutting_down())
            && view.status_of(Some(entry)).is_some_and(|status| match &status.state {
                State::Primary(primary_status) => primary_status.missing.is_empty(),
                _ => link(status).is_some_and(Link::is_up),
            })
    };
    if record.stage != Stage::Serving || entries().all(is_well) {
        return String::new();
    }
    let changes = entries().map(|entry| view.status_of(Some(entry)).map(|status| status.changes));
    digest(&(record.revision, changes.collect::<Vec<_>>()))
}

fn term(record: &Record) -> Term {
    Term { epoch: record.epoch, revision: record.revision }
}

fn revised(record: &Record) -> Record {
    Record { revision: record.revision.saturating_add(1), ..record.clone() }
}

/// The standbys that are not being removed.
pub fn staying(record: &Record) -> impl Iterator<Item = &ReplicaRecord> {
    record.standbys.iter().filter(|entry| !entry.leaving)
}

fn link(status: &ReplicaStatus) -> Option<Link> {
    if let State::Replicating { link, .. } = status.state { Some(link) } else { None }
}

fn primary_status(status: &ReplicaStatus) -> Option<&PrimaryStatus> {
    if let State::Primary(primary_status) = &status.state { Some(primary_status) } else { None }
}

impl<'a> View<'a> {
    fn replica(&self, name: &str) -> Option<&ReplicaView<'a>> {
        self.replicas.iter().find(|replica| replica.name == name)
    }

    fn statuses(&self) -> impl Iterator<Item = &'a ReplicaStatus> {
        self.replicas.iter().filter_map(ReplicaView::status)
    }

    /// The status of the entry's pod, if that still has the entry's data.
    fn status_of(&self, entry: Option<&ReplicaRecord>) -> Option<&'a ReplicaStatus> {
        let entry = entry?;
        self.replica(&entry.pod)?.status().filter(|status| status.data_id == entry.data_id && status.has_data)
    }

    fn has_lost_data(&self, entry: &ReplicaRecord) -> bool {
        self.replica(&entry.pod).is_some_and(|replica| replica.status().is_some())
            && self.status_of(Some(entry)).is_none()
    }

    /// Whether commits must wait for a standby. A replica that is still cloning does not count, or scaling out would
    /// stop writes.
    fn demands_standby(&self) -> bool {
        let joined = self.replicas.iter().filter(|replica| replica.is_wanted && replica.has_joined);
        self.durability == Durability::Required && joined.count() > 1
    }

    fn is_synchronous_with(&self, has_standby: bool) -> bool {
        self.durability != Durability::Asynchronous && (has_standby || self.demands_standby())
    }
}

impl<'a> ReplicaView<'a> {
    pub fn status(&self) -> Option<&'a ReplicaStatus> {
        if let Contact::Reported(status) = self.contact { Some(status) } else { None }
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.is_terminating || self.status().is_some_and(|status| status.is_stopping)
    }

    fn entry(&self) -> ReplicaRecord {
        let data_id =
            self.status().filter(|status| status.has_data).map(|status| status.data_id.clone()).unwrap_or_default();
        ReplicaRecord { pod: self.name.into(), data_id, leaving: false }
    }
}
