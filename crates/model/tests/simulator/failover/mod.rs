//! The failover's state machine, with two operators and up to four replicas, under faults.

mod cases;
mod checks;
mod on_model;
mod replica;

use std::fmt::Arguments;

use anyhow::Result;
use ashlar_api::{Durability, FailoverRecord as Record};
use ashlar_planner::failover::{self, Contact, Decision, ReplicaView, Transition, View};
use ashlar_protocol::failover::{DesiredRole, ReplicaStatus};
use fastrand::Rng;

use self::replica::{Pod, Volume};
use crate::seeds;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];
/// In reconciles of an operator.
const SETTLED_AFTER: u32 = 30;
const DURABILITIES: [Durability; 3] = [Durability::Preferred, Durability::Required, Durability::Asynchronous];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum FaultMix {
    /// Any fault, but the user never agrees to lose a write.
    #[default]
    All,
    /// With Asynchronous and forced promotions too, so only the end is checked.
    Lossy,
    /// Asynchronous, with switchovers and slow operators.
    Switchovers,
    /// Only the paths between operators and replicas fail.
    OperatorsCutOff,
    /// From the very start, reports reach an operator late.
    Lagging,
    /// Containers restart and the set is scaled, while it is paused or the operators are away.
    Unattended,
    /// Asynchronous, with partitions, and checked as if that were safe.
    UnsafeAsynchronous,
}

#[derive(Default)]
struct Operator {
    version: u32,
    record: Option<Record>,
    /// A record that is on its way to the API server, with the version that it is to replace.
    write: Option<(u32, Record, Option<Transition>)>,
    /// The replicas of the set when that write was planned.
    replica_names: Vec<String>,
    statuses: [Option<ReplicaStatus>; 4],
    is_dialling: [bool; 4],
    reports: [Option<ReplicaStatus>; 4],
    is_lagging: [bool; 4],
    desired_roles: [Option<DesiredRole>; 4],
    reconciles: u32,
    is_frozen: bool,
    has_stale_cache: bool,
}

#[derive(Default)]
struct Run {
    rng: Rng,
    fault_mix: FaultMix,
    prints: bool,
    /// Whether the engine behaves like PostgreSQL. Otherwise it behaves like MySQL.
    rewinds: bool,
    replicas: usize,
    durability: Durability,
    is_paused: bool,
    record: Option<Record>,
    version: u32,
    operators: [Operator; 2],
    pods: [Pod; 4],
    /// Whether nothing gets from the first to the second. The operators come after the pods.
    cuts: [[bool; 6]; 6],
    last_name: u32,
    is_strict: bool,
    promoted_in: i64,
    /// The position in the log and the ID of each acknowledged write.
    acknowledged: Vec<(usize, u32)>,
    /// The acknowledged writes whose last copy a fault has destroyed.
    destroyed: Vec<(usize, u32)>,
    has_lost_volume: bool,
    was_forced: bool,
    was_bootstrapped_again: bool,
}

impl Run {
    fn new(seed: u64, fault_mix: FaultMix, prints: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let durability = match fault_mix {
            FaultMix::All | FaultMix::Unattended => DURABILITIES[rng.usize(..2)],
            FaultMix::Lossy | FaultMix::OperatorsCutOff | FaultMix::Lagging => DURABILITIES[rng.usize(..3)],
            FaultMix::Switchovers | FaultMix::UnsafeAsynchronous => Durability::Asynchronous,
        };
        let replicas = rng.usize(1..=4);
        let rewinds = seed.is_multiple_of(2);
        let is_strict = fault_mix != FaultMix::Lossy;
        let mut run = Self { rng, fault_mix, prints, rewinds, replicas, durability, is_strict, ..Default::default() };
        run.narrate(format_args!("{fault_mix:?}, {durability:?}, {replicas} replicas"));
        (0..NAMES.len()).for_each(|pod| run.pods[pod].volume = Volume::new(run.next_name()));
        (0..run.operators.len()).for_each(|operator| run.restart_operator(operator));
        run
    }

    fn play(seed: u64, fault_mix: FaultMix, prints: bool) -> Result<()> {
        let mut run = Self::new(seed, fault_mix, prints);
        if fault_mix != FaultMix::Lagging && (fault_mix != FaultMix::All || run.rng.u8(..4) > 0) {
            run.settle()?;
        }
        for _ in 0..run.rng.u32(1..=16) {
            run.inject_fault();
            (0..[1, 15, 60, 200, 600][run.rng.usize(..5)]).try_for_each(|_| run.step())?;
        }
        run.settle()
    }

    fn narrate(&self, what: Arguments) {
        if self.prints {
            println!("{what}");
        }
    }

    fn next_name(&mut self) -> u32 {
        self.last_name += 1;
        self.last_name
    }

    fn inject_fault(&mut self) {
        // Faults of the primary are the ones that matter most.
        let primary = self.pods.iter().position(Pod::is_primary).filter(|_| self.rng.u8(..3) == 0);
        let pod = primary.unwrap_or(self.rng.usize(..4));
        let other = self.rng.usize(..4);
        let operator = self.rng.usize(..2);
        let faults: &[&str] = match self.fault_mix {
            FaultMix::Switchovers => {
                &["switchover", "switchover", "switchover", "stale", "freeze operator", "restart", "heal"]
            }
            FaultMix::OperatorsCutOff => {
                &["cut both operators", "cut both operators", "cut one operator", "restart", "heal"]
            }
            FaultMix::Lagging => &["lag", "lag", "heal"],
            FaultMix::Unattended => &[
                "pause",
                "freeze both operators",
                "freeze both operators",
                "crash",
                "crash",
                "crash",
                "scale",
                "scale",
                "heal",
                "cut both operators",
                "isolate",
                "delete",
                "switchover",
                "restart",
                "durability",
            ],
            FaultMix::UnsafeAsynchronous => &["isolate", "cut", "heal"],
            FaultMix::All | FaultMix::Lossy => &[
                "switchover",
                "stale",
                "freeze operator",
                "restart",
                "heal",
                "heal",
                "heal",
                "cut both operators",
                "cut one operator",
                "isolate",
                "cut",
                "kill",
                "crash",
                "freeze",
                "delete",
                "wipe",
                "scale",
                "durability",
                "lose record",
                "force",
            ],
        };
        let fault = faults[self.rng.usize(..faults.len())];
        self.narrate(format_args!("-- {fault}: pod {}, other {}, operator {operator}", NAMES[pod], NAMES[other]));
        match fault {
            "switchover" => {
                let candidate = if self.rng.bool() { NAMES[other] } else { "" };
                let primaries = self.pods.iter_mut().filter(|pod| pod.is_primary());
                primaries.flat_map(|pod| &mut pod.agent).for_each(|agent| agent.switchover_to = Some(candidate.into()));
            }
            "stale" => self.operators[operator].has_stale_cache = true,
            "freeze operator" => self.operators[operator].is_frozen = true,
            "restart" => self.restart_operator(operator),
            "freeze both operators" => self.operators.iter_mut().for_each(|operator| operator.is_frozen = true),
            "pause" => self.is_paused = true,
            "lag" => self.operators[operator].is_lagging[pod] ^= true,
            "heal" => self.heal(),
            "cut both operators" => (4..6).for_each(|operator| self.cuts[pod][operator] = true),
            "cut one operator" if self.rng.bool() => self.cuts[pod][4 + operator] = true,
            "cut one operator" => self.cuts[4 + operator][pod] = true,
            "isolate" => {
                for peer in 0..self.rng.usize(4..=6) {
                    self.cuts[pod][peer] = true;
                    self.cuts[peer][pod] = true;
                }
            }
            "cut" => self.cuts[pod][other] = true,
            "kill" => self.pods[pod].agent.iter_mut().for_each(|agent| agent.engine = None),
            "crash" => self.pods[pod].agent = None,
            "freeze" => self.pods[pod].is_frozen = true,
            "delete" => self.pods[pod].is_terminating = self.pods[pod].exists,
            "wipe" => self.lose_volume(pod),
            "scale" => self.replicas = other + 1,
            "durability" => self.durability = DURABILITIES[self.rng.usize(..if self.is_strict { 2 } else { 3 })],
            "lose record" => {
                self.record = None;
                self.version += 1;
                self.forget_lost_writes();
                // The record is lost only with its InstanceSet, which also closes the connections to the pods.
                for operator in &mut self.operators {
                    operator.statuses = Default::default();
                    operator.reports = Default::default();
                    operator.is_dialling = [true; 4];
                    operator.reconciles = 0;
                }
            }
            "force" if !self.is_strict => self.force(pod),
            _ => {}
        }
    }

    fn heal(&mut self) {
        self.cuts = Default::default();
        self.is_paused = false;
        self.pods.iter_mut().for_each(|pod| pod.is_frozen = false);
        for operator in &mut self.operators {
            operator.is_frozen = false;
            operator.has_stale_cache = false;
            operator.is_lagging = [false; 4];
        }
    }

    fn restart_operator(&mut self, index: usize) {
        let version = self.version;
        let record = self.record.clone();
        self.operators[index] = Operator { version, record, is_dialling: [true; 4], ..Default::default() };
    }

    fn force(&mut self, pod: usize) {
        self.narrate(format_args!("-- the user promotes {}", NAMES[pod]));
        self.is_strict = false;
        self.was_forced = true;
        self.pods[pod].forced_in = self.record.as_ref().map(|record| record.epoch);
    }

    fn lose_volume(&mut self, pod: usize) {
        self.pods[pod].volume = Volume::new(self.next_name());
        self.pods[pod].agent = None;
        self.has_lost_volume = true;
        // A new volume comes with a new pod, to which no pending desired role was addressed.
        self.operators.iter_mut().for_each(|operator| operator.desired_roles[pod] = None);
        let is_gone = |write: &&(usize, u32)| !self.pods.iter().any(|pod| pod.keeps(**write));
        self.destroyed = self.acknowledged.iter().filter(is_gone).copied().collect();
        if self.record.is_none() {
            self.forget_lost_writes();
        }
    }

    fn step(&mut self) -> Result<()> {
        let pod = self.rng.usize(..4);
        let operator = self.rng.usize(..2);
        match self.rng.u8(..20) {
            0..9 => self.step_replica(pod)?,
            9 => self.step_pod(pod),
            _ if self.operators[operator].is_frozen => {}
            10..12 => self.plan(operator),
            12 => self.store(operator)?,
            _ => self.exchange(operator, pod),
        }
        self.check_volumes()
    }

    /// What the kubelet and the rest of the operator do for a pod.
    fn step_pod(&mut self, index: usize) {
        // Scaling in waits until the record no longer lists the pod, and has a working primary.
        let may_leave = self.record.as_ref().is_some_and(|record| {
            record.primary.iter().chain(&record.standbys).all(|recorded| recorded.pod != NAMES[index])
                && record
                    .primary
                    .iter()
                    .filter_map(|recorded| self.holder(recorded))
                    .any(|it| self.pods[it].is_primary())
        });
        let is_wanted = index < self.replicas;
        let pod = &mut self.pods[index];
        let is_ready = pod.is_ready();
        let is_primary = pod.is_primary();
        let is_needed = pod.is_needed();
        match &mut pod.agent {
            _ if pod.is_frozen => {}
            Some(agent) if pod.is_terminating && (!agent.is_stopping || is_needed && self.rng.u8(..8) > 0) => {
                agent.is_stopping = true;
            }
            _ if pod.is_terminating => {
                pod.agent = None;
                pod.is_terminating = false;
                pod.forced_in = None;
                pod.is_deleted = true;
                pod.volume.desired_role = None;
                if pod.has_left {
                    pod.exists = false;
                    pod.has_joined = false;
                    pod.has_left = false;
                    self.narrate(format_args!("{} is scaled away", NAMES[index]));
                    if self.rng.bool() {
                        self.pods[index].volume = Volume::new(self.next_name());
                    }
                }
            }
            None if pod.exists && !pod.is_deleted => pod.agent = Some(Default::default()),
            _ if self.is_paused => {}
            None if pod.exists || is_wanted => {
                pod.exists = true;
                pod.is_deleted = false;
                pod.agent = Some(Default::default());
            }
            Some(agent) if !is_wanted && is_primary => agent.switchover_to = Some(String::new()),
            Some(_) if !is_wanted && may_leave && (is_ready || !pod.has_joined) => {
                pod.has_left = true;
                pod.is_terminating = true;
            }
            Some(agent) if self.rng.u8(..4) == 0 => agent.switchover_to = None,
            _ => {}
        }
    }

    fn view<'a>(&self, statuses: &'a [Option<ReplicaStatus>; 4], is_dialling: [bool; 4], is_settled: bool) -> View<'a> {
        let member = |(index, pod): (usize, &Pod)| ReplicaView {
            name: NAMES[index],
            address: NAMES[index],
            contact: match &statuses[index] {
                Some(status) => Contact::Reported(status),
                None if is_dialling[index] => Contact::Dialling,
                None => Contact::Lost,
            },
            is_wanted: index < self.replicas && !pod.has_left,
            has_joined: pod.has_joined,
            is_terminating: pod.is_terminating,
            forced_in: pod.forced_in,
        };
        let members = self.pods.iter().enumerate().filter(|(index, pod)| pod.exists || *index < self.replicas);
        View { replicas: members.map(member).collect(), durability: self.durability, is_durable: true, is_settled }
    }

    fn plan(&mut self, index: usize) {
        let mut operator = std::mem::take(&mut self.operators[index]);
        if operator.version != self.version && !operator.has_stale_cache && self.rng.bool() {
            operator.version = self.version;
            operator.record = self.record.clone();
        }
        operator.reconciles += 1;
        let view = self.view(&operator.statuses, operator.is_dialling, operator.reconciles > SETTLED_AFTER);
        for (member, desired_role) in
            view.replicas.iter().zip(operator.record.iter().flat_map(|it| failover::desired_roles(it, &view)))
        {
            let pod = NAMES.iter().position(|name| *name == member.name).expect("it is one of ours");
            operator.desired_roles[pod].get_or_insert(desired_role);
        }
        if let Decision::Store(new, transition) = failover::decide(operator.record.as_ref(), &view)
            && operator.write.is_none()
        {
            operator.replica_names = view.replicas.iter().map(|member| member.name.into()).collect();
            operator.write = Some((operator.version, new, transition));
        }
        self.operators[index] = operator;
    }

    fn store(&mut self, index: usize) -> Result<()> {
        let write = self.operators[index].write.take();
        let Some((_, new, transition)) = write.filter(|(version, ..)| *version == self.version) else { return Ok(()) };
        self.narrate(format_args!("operator {index} stores {new:?} {transition:?}"));
        self.check_store(&new, transition.as_ref(), &self.operators[index].replica_names)?;
        self.record = Some(new);
        self.version += 1;
        Ok(())
    }

    /// A message is under way from one step to the next, and for as long as its path is cut.
    fn exchange(&mut self, index: usize, own: usize) {
        let operator = &mut self.operators[index];
        let pod = &mut self.pods[own];
        let is_there = pod.agent.is_some() && !pod.is_frozen;
        let is_heard = is_there && !self.cuts[own][4 + index];
        let hears = is_there && !self.cuts[4 + index][own];
        if !(is_heard && hears) && self.rng.u8(..6) == 0 {
            operator.statuses[own] = None;
            operator.reports[own] = None;
            operator.desired_roles[own] = None;
            operator.is_dialling[own] = false;
        }
        if let Some(agent) = pod.agent.as_mut().filter(|_| hears) {
            agent.offered =
                operator.desired_roles[own].take().filter(|_| self.rng.u8(..8) > 0).or(agent.offered.take());
        }
        if is_heard
            && !operator.is_lagging[own]
            && (hears || operator.statuses[own].is_some())
            && let Some(report) = std::mem::replace(&mut operator.reports[own], pod.status())
        {
            if self.prints && operator.statuses[own].as_ref() != Some(&report) {
                println!("   operator {index} hears {}: {report:?}", NAMES[own]);
            }
            if operator.statuses[own].replace(report).is_none() {
                operator.reconciles = 0;
            }
        }
    }
}

#[test]
fn whatever_fails_no_acknowledged_write_is_lost_and_a_primary_emerges() {
    seeds::play_all(|seed, prints| Run::play(seed, FaultMix::All, prints));
}

#[test]
fn seeds_that_once_found_a_rare_fault_pass() {
    [29_637, 59_191, 68_200, 74_765, 92_079]
        .into_iter()
        .for_each(|seed| Run::play(seed, FaultMix::All, false).unwrap());
}

#[test]
fn a_primary_emerges_for_a_user_who_gives_writes_up_too() {
    seeds::play_some(300, |seed, prints| Run::play(seed, FaultMix::Lossy, prints));
}

#[test]
fn a_planned_switchover_loses_nothing_even_when_asynchronous() {
    seeds::play_some(200, |seed, prints| Run::play(seed, FaultMix::Switchovers, prints));
}

#[test]
fn losing_only_the_operators_path_causes_no_failover() {
    seeds::play_some(200, |seed, prints| Run::play(seed, FaultMix::OperatorsCutOff, prints));
}

#[test]
fn late_reports_cause_no_failover() {
    seeds::play_some(300, |seed, prints| Run::play(seed, FaultMix::Lagging, prints));
}

#[test]
fn no_write_is_lost_to_replicas_that_restart_by_themselves_or_to_a_pause() {
    seeds::play_some(500, |seed, prints| Run::play(seed, FaultMix::Unattended, prints));
}

#[test]
fn the_checks_notice_that_a_partition_loses_asynchronous_writes() {
    let mut failures = (0..200).filter_map(|seed| Run::play(seed, FaultMix::UnsafeAsynchronous, false).err());
    assert!(failures.any(|error| error.to_string().contains("is elected without write")));
}
