//! A replica that takes its desired role as the real driver does, in steps between which anything can happen.

use std::mem::take;

use anyhow::Result;
use ashlar_protocol::failover::{
    Commits, DesiredRole, LastPrimary, Link, Position, PrimaryStatus, ReplicaStatus, Role, State, Term,
};

use super::Run;

/// These timeouts are in steps of the replica that counts them.
const LOST_AFTER: u32 = 12;
const OVERDUE_AFTER: u32 = 20;
const RESUME_AFTER: u32 = 8;

#[derive(Clone, Copy, PartialEq)]
pub struct Entry {
    pub id: u32,
    /// Stands for a server's ID: the first entry that the writer appended after its promotion.
    server: u32,
    branch: u32,
}

#[derive(Default)]
pub struct Volume {
    pub data_id: String,
    /// Empty while there is no whole copy.
    pub log: Vec<Entry>,
    term: Term,
    pub last_primary: Option<LastPrimary>,
    /// The role that the pod resumes after a restart.
    pub desired_role: Option<DesiredRole>,
    is_promoted: bool,
}

#[derive(Default)]
pub struct Pod {
    pub volume: Volume,
    pub agent: Option<Agent>,
    pub exists: bool,
    pub has_joined: bool,
    /// The pod is being scaled away, and perhaps its volume with it.
    pub has_left: bool,
    pub is_terminating: bool,
    /// The pod is gone, and only an operator that is not paused creates it again.
    pub is_deleted: bool,
    pub is_frozen: bool,
    pub forced_in: Option<i64>,
}

#[derive(Default)]
pub struct Agent {
    /// The desired role that came last, from either operator.
    pub offered: Option<DesiredRole>,
    pub switchover_to: Option<String>,
    pub is_stopping: bool,
    pub has_fault: bool,
    pub engine: Option<Engine>,
    desired_role: Option<DesiredRole>,
    state: State,
    answered_challenge: String,
    changes: u64,
    primary_in: Option<Term>,
    /// The primary's position when it was last asked.
    goal: Option<usize>,
    /// The primary's log when the clone began.
    cloning: Option<Vec<Entry>>,
    /// The position that a standby must reach for the desired role to be confirmed.
    mark: Option<usize>,
    waited: u32,
    grace: u32,
}

#[derive(Default)]
pub struct Engine {
    epoch: i64,
    /// The last rule is in force. So are the earlier ones, until a confirmation has disconnected their standbys.
    commits: Vec<Commits>,
    /// The commits that wait: the position of each in the log, and the newest epoch in which a primary had been promoted when it began.
    waiting: Vec<(usize, i64)>,
    senders: Vec<Sender>,
    /// The primary, and whether to acknowledge.
    upstream: Option<(usize, bool)>,
    is_linked: bool,
}

struct Sender {
    pod: usize,
    data_id: String,
    acknowledges: bool,
    flushed: usize,
}

impl Volume {
    pub fn new(name: u32) -> Self {
        Self { data_id: format!("c{name}"), ..Default::default() }
    }

    pub fn has(&self, (place, id): (usize, u32)) -> bool {
        self.log.get(place).is_some_and(|entry| entry.id == id)
    }
}

impl Pod {
    pub fn status(&self) -> Option<ReplicaStatus> {
        let agent = self.agent.as_ref()?;
        let Volume { data_id, log, term, last_primary, .. } = &self.volume;
        let state = match &agent.state {
            _ if agent.has_fault => State::Down,
            State::Primary(primary_status) => {
                State::Primary(PrimaryStatus { switchover_to: agent.switchover_to.clone(), ..primary_status.clone() })
            }
            state => state.clone(),
        };
        Some(ReplicaStatus {
            data_id: data_id.clone(),
            has_data: !log.is_empty(),
            term: *term,
            last_primary: last_primary.clone(),
            state,
            answered_challenge: agent.answered_challenge.clone(),
            changes: agent.changes,
            is_stopping: agent.is_stopping,
            is_cloning: agent.cloning.is_some(),
        })
    }

    pub fn keeps(&self, write: (usize, u32)) -> bool {
        self.exists && !self.has_left && self.volume.has(write)
    }

    pub fn is_primary(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| agent.primary_in.is_some())
    }

    pub fn is_ready(&self) -> bool {
        let is_in_sync =
            |it: &Agent| matches!(it.state, State::Replicating { link: Link::InSync, .. }) && !it.has_fault;
        self.is_primary() || self.agent.as_ref().is_some_and(is_in_sync)
    }

    /// Whether the replica, when it is told to stop, would wait a little longer.
    pub fn is_needed(&self) -> bool {
        let role = self.agent.as_ref().and_then(|agent| Some(&agent.desired_role.as_ref()?.role));
        !matches!(role, None | Some(Role::Replica { standby: None, .. } | Role::Replica { synchronous: false, .. }))
    }
}

impl Agent {
    fn show(&mut self, state: State) {
        self.changes += u64::from(take(&mut self.has_fault) || self.state != state);
        self.state = state;
    }

    pub fn fail(&mut self) {
        self.changes += u64::from(!self.has_fault);
        self.has_fault = true;
        self.primary_in = None;
        self.cloning = None;
    }

    /// Kills a primary, and with it the commits that wait.
    fn detach(&mut self) {
        self.engine = Some(Engine::default());
    }

    fn accept(&mut self, name: &str, volume: &mut Volume) -> bool {
        if self.desired_role.is_none() {
            self.waited += 1;
            self.offered = self.offered.take().or(volume.desired_role.clone().filter(|_| self.waited > RESUME_AFTER));
        }
        let Some(new) = self.offered.take().filter(|desired_role| desired_role.term >= volume.term) else {
            return false;
        };
        let primary = match &new.role {
            Role::Primary { .. } => Some(name),
            Role::Replica { primary, .. } => Some(primary.as_str()),
            Role::Detached { .. } | Role::SwitchOver { .. } => None,
        };
        let last_primary = primary.map(|primary| LastPrimary { epoch: new.term.epoch, primary: primary.into() });
        volume.term = new.term;
        volume.last_primary = last_primary.or(volume.last_primary.take());
        volume.desired_role =
            Some(DesiredRole { challenge: String::new(), ..new.clone() }).filter(DesiredRole::survives_restart);
        let carries_on = self.desired_role.as_ref().is_some_and(|old| match (&old.role, &new.role) {
            (Role::Replica { address, .. }, Role::Replica { address: new_address, .. }) => {
                old.term.epoch == new.term.epoch && address == new_address
            }
            (role, new_role) => old.term == new.term && role == new_role,
        });
        if !carries_on {
            match (&new.role, &mut self.state) {
                (Role::Primary { .. }, State::Primary(primary_status)) => primary_status.is_confirmed = false,
                _ => {
                    self.state = State::Starting;
                    self.primary_in = None;
                }
            }
            self.goal = None;
            self.cloning = None;
            self.mark = None;
            self.waited = 0;
            self.changes += 1;
        }
        self.desired_role = Some(new);
        !carries_on
    }
}

impl Run {
    /// The engine goes on with what it was last told, however far the agent has come with a newer desired role.
    pub fn step_replica(&mut self, own: usize) -> Result<()> {
        if self.pods[own].is_frozen {
            return Ok(());
        }
        let Some(mut agent) = self.pods[own].agent.take() else { return Ok(()) };
        let mut result = Ok(());
        if let Some(engine) = agent.engine.as_mut().filter(|_| self.rng.bool()) {
            self.replicate(own, engine);
            result = self.commit(own, engine);
        } else if !agent.accept(super::NAMES[own], &mut self.pods[own].volume)
            && let Some(desired_role) = agent.desired_role.take()
        {
            result = self.take_role(own, &mut agent, &desired_role);
            agent.desired_role = Some(desired_role);
        }
        self.pods[own].agent = Some(agent);
        self.pods[own].has_joined |= self.pods[own].is_ready();
        result
    }

    fn append(&mut self, own: usize, begins_branch: bool) {
        let id = self.next_name();
        let log = &mut self.pods[own].volume.log;
        let last = log.last().copied().unwrap_or(Entry { id, server: id, branch: 0 });
        log.push(if begins_branch { Entry { id, server: id, branch: last.branch + 1 } } else { Entry { id, ..last } });
    }

    fn position(&self, own: usize) -> Option<Position> {
        let log = &self.pods[own].volume.log;
        let branch = log.last()?.branch;
        let runs = log.chunk_by(|one, other| one.server == other.server);
        Some(match self.rewinds {
            true => Position::Log { timeline: branch, offset: log.len() as u64 },
            false => Position::from_ranges(runs.map(|run| (run[0].server.to_string(), 1, run.len() as u64))),
        })
    }

    fn can_talk(&self, own: usize, other: usize) -> bool {
        !self.cuts[own][other] && !self.cuts[other][own] && !self.pods[other].is_frozen
    }

    fn commit(&mut self, own: usize, engine: &mut Engine) -> Result<()> {
        let notices = self.rng.u8(..3) == 0;
        let is_alive = |sender: &Sender| {
            let theirs = self.pods[sender.pod].agent.as_ref().and_then(|agent| agent.engine.as_ref());
            self.can_talk(own, sender.pod)
                && theirs.is_some_and(|it| it.is_linked && it.upstream.unzip().0 == Some(own))
        };
        engine.senders.retain(|sender| !notices || is_alive(sender));
        let reach = |commits: &Commits| match commits {
            Commits::Local => Some(usize::MAX),
            Commits::Synchronous(data_ids) => {
                let counted = engine.senders.iter().filter(|it| it.acknowledges && data_ids.contains(&it.data_id));
                counted.map(|sender| sender.flushed).max()
            }
        };
        let reach = engine.commits.iter().filter_map(reach).max().unwrap_or(0);
        for (place, begun_in) in engine.waiting.extract_if(.., |(place, _)| *place < reach) {
            self.acknowledge(own, engine.epoch, place, begun_in)?;
        }
        if !engine.commits.is_empty() && self.rng.u8(..4) == 0 {
            engine.waiting.push((self.pods[own].volume.log.len(), self.promoted_in));
            self.append(own, false);
        }
        Ok(())
    }

    fn replicate(&mut self, own: usize, engine: &mut Engine) {
        let Some((primary, acknowledges)) = engine.upstream else { return };
        let can_talk = self.can_talk(own, primary);
        let is_heard = !self.cuts[own][primary];
        let is_silent = self.cuts[primary][own] || self.pods[primary].is_frozen;
        let [Pod { volume, .. }, source] = self.pods.get_disjoint_mut([own, primary]).expect("it follows another");
        let theirs = source.agent.as_mut().and_then(|agent| agent.engine.as_mut());
        let Some(theirs) = theirs.filter(|it| !it.commits.is_empty() && !is_silent) else {
            return engine.is_linked &= self.rng.bool();
        };
        let log = &source.volume.log;
        let had = volume.log.len();
        if !engine.is_linked && can_talk && log.get(had - 1) == volume.log.last() {
            theirs.senders.retain(|sender| sender.pod != own);
            theirs.senders.push(Sender { pod: own, data_id: volume.data_id.clone(), acknowledges, flushed: 0 });
            engine.is_linked = true;
        } else if let Some(sender) = theirs.senders.iter_mut().find(|it| it.pod == own && engine.is_linked) {
            volume.log.extend(log.iter().skip(had).take(self.rng.usize(..4)));
            sender.flushed = if is_heard && self.rng.bool() { volume.log.len() } else { sender.flushed };
        } else {
            engine.is_linked = false;
        }
    }

    fn take_role(&mut self, own: usize, agent: &mut Agent, desired_role: &DesiredRole) -> Result<()> {
        let has_data = !self.pods[own].volume.log.is_empty();
        let is_at_work = has_data && !agent.has_fault && !matches!(agent.state, State::Starting | State::Demoted);
        match &desired_role.role {
            _ if is_at_work && agent.engine.is_none() => agent.fail(),
            Role::Detached { bootstrap: true } if !has_data => {
                // This may happen on an outdated desired role, from an operator whose record and reports are all stale.
                self.was_bootstrapped_again |= self.pods.iter().any(|pod| !pod.volume.log.is_empty());
                self.pods[own].volume.data_id = Volume::new(self.next_name()).data_id;
                self.append(own, true);
            }
            Role::Detached { .. } => {
                agent.detach();
                self.pods[own].volume.is_promoted = false;
                agent.show(State::Detached(self.position(own)));
            }
            Role::Primary { data_id, .. } if !has_data || *data_id != self.pods[own].volume.data_id => agent.fail(),
            Role::Primary { commits, .. } => return self.act_as_primary(own, agent, desired_role, commits),
            // The switchover may time out before the successor has everything.
            Role::SwitchOver { .. } => {
                if self.rng.u8(..4) == 0 {
                    agent.engine = None;
                    agent.show(State::Demoted);
                }
            }
            Role::Replica { address, standby, synchronous, .. } => {
                let is_listed = standby.as_ref() == Some(&self.pods[own].volume.data_id);
                // PostgreSQL leaves it to the primary alone who acknowledges.
                self.act_as_replica(own, agent, desired_role.term, address, self.rewinds || (*synchronous && is_listed))
            }
        }
        Ok(())
    }

    fn act_as_primary(
        &mut self,
        own: usize,
        agent: &mut Agent,
        desired_role: &DesiredRole,
        commits: &Commits,
    ) -> Result<()> {
        let engine = agent.engine.get_or_insert_default();
        if agent.primary_in != Some(desired_role.term) {
            if !std::mem::replace(&mut self.pods[own].volume.is_promoted, true) {
                self.append(own, true);
            }
            engine.epoch = desired_role.term.epoch;
            engine.upstream = None;
            engine.is_linked = false;
            engine.commits.push(commits.clone());
            agent.primary_in = Some(desired_role.term);
            agent.mark = None;
            agent.waited = 0;
            agent.show(State::Primary(PrimaryStatus::default()));
            agent.answered_challenge.clone_from(&desired_role.challenge);
            return self.promote(own, desired_role.term.epoch);
        }
        let data_ids = if let Commits::Synchronous(data_ids) = commits { &data_ids[..] } else { &[] };
        let flushed = |data_id: &String| engine.senders.iter().find(|it| it.data_id == *data_id).map(|it| it.flushed);
        let missing: Vec<String> = data_ids.iter().filter(|data_id| flushed(data_id).is_none()).cloned().collect();
        let is_confirmed = matches!(&agent.state, State::Primary(primary_status) if primary_status.is_confirmed)
            || agent.mark.is_some_and(|mark| data_ids.iter().any(|data_id| flushed(data_id) >= Some(mark)));
        if agent.mark.is_none() && !data_ids.is_empty() && self.rng.bool() {
            engine.commits = vec![commits.clone()];
            agent.mark = Some(self.pods[own].volume.log.len());
        }
        agent.waited = if missing.is_empty() { 0 } else { agent.waited + 1 };
        let overdue = if agent.waited > OVERDUE_AFTER { missing.clone() } else { Vec::new() };
        agent.show(State::Primary(PrimaryStatus { is_confirmed, missing, overdue, switchover_to: None }));
        agent.answered_challenge.clone_from(&desired_role.challenge);
        Ok(())
    }

    fn act_as_replica(&mut self, own: usize, agent: &mut Agent, term: Term, address: &str, acknowledges: bool) {
        let has_data = !self.pods[own].volume.log.is_empty();
        if let Some(log) = agent.cloning.take_if(|_| self.rng.u8(..3) == 0) {
            self.pods[own].volume.log = log;
            return agent.detach();
        } else if agent.cloning.is_some() {
            return;
        } else if has_data && (agent.state == State::Starting || agent.has_fault) {
            agent.detach();
            self.pods[own].volume.is_promoted = false;
            agent.goal = None;
            agent.waited = 0;
            return agent.show(State::Replicating { link: Link::Broken, lag_seconds: 0 });
        }
        let is_source = |it: &usize| {
            let primary_in =
                self.pods[*it].agent.as_ref().and_then(|agent| agent.engine.as_ref().and(agent.primary_in));
            let is_sole =
                self.pods[*it].volume.desired_role.as_ref().is_some_and(|desired_role| desired_role.is_only_replica);
            self.can_talk(own, *it)
                && !is_sole
                && primary_in.is_some_and(|primary_in| primary_in.epoch == term.epoch && primary_in >= term)
        };
        if let Some(primary) = super::NAMES.iter().position(|name| *name == address).filter(is_source) {
            let log = &self.pods[own].volume.log;
            let theirs = &self.pods[primary].volume.log;
            if has_data && log[0] != theirs[0] {
                return agent.fail();
            } else if !has_data || theirs.get(log.len() - 1) != log.last() {
                // A rewind is modelled as a clone, since both give the data a new ID.
                agent.cloning = Some(theirs.clone());
                agent.engine = None;
                agent.goal = None;
                let data_id = Volume::new(self.next_name()).data_id;
                let volume = &mut self.pods[own].volume;
                *volume = Volume { data_id, log: Vec::new(), is_promoted: false, ..take(volume) };
                return agent.show(State::Starting);
            }
            agent.goal = Some(theirs.len());
            if let Some(engine) = agent.engine.as_mut().filter(|it| it.upstream != Some((primary, acknowledges))) {
                let is_same_primary = engine.upstream.is_some_and(|(old, _)| old == primary);
                agent.grace = if is_same_primary && engine.is_linked { LOST_AFTER / 2 } else { 0 };
                engine.upstream = Some((primary, acknowledges));
                engine.is_linked = false;
            }
        }
        let Some(engine) = agent.engine.as_ref().filter(|_| has_data) else { return };
        let has_all = agent.goal.is_some_and(|goal| self.pods[own].volume.log.len() >= goal);
        agent.waited = if engine.is_linked { 0 } else { agent.waited + 1 };
        // A change of login is no loss of the primary.
        if !engine.is_linked && agent.waited < agent.grace {
            return;
        }
        agent.grace = 0;
        let link = match engine.is_linked {
            true if has_all || matches!(agent.state, State::Replicating { link: Link::InSync, .. }) => Link::InSync,
            true => Link::CatchingUp,
            false if agent.waited < LOST_AFTER => Link::Broken,
            false => Link::Lost,
        };
        agent.show(State::Replicating { link, lag_seconds: 0 });
    }
}
