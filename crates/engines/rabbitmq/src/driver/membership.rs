//! Members that stop, come and go, and the replicas that follow them.
//!
//! Each function does a bounded share of the work and says what is left, so it is called until nothing is.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use ashlar_protocol::Outcome;
use serde::de::IgnoredAny;
use tokio::task::JoinHandle;

use super::{
    RabbitMq,
    bridge::Change,
    peers::Question,
    quorum::{FAULT_TOLERANT_SIZE, Group, NodeName, Step, Subject},
    volume::Stage,
};

/// How long one look at the queues is acted on.
const PASS_TIME: Duration = Duration::from_secs(5);

/// Why the work is not finished.
type Unfinished = Option<String>;

/// The removal of a member whose volume is lost. It takes longer than a peer waits for an answer.
#[derive(Default)]
pub struct Eviction {
    task: Option<JoinHandle<anyhow::Result<Unfinished>>>,
    last_obstacle: Unfinished,
}

#[derive(Clone, Copy, PartialEq)]
enum Departure {
    ScaledIn,
    DataLost,
}

impl RabbitMq {
    /// The `switchover` action: no role moves, but the pod is not taken down before this succeeds.
    pub(super) async fn permit_stop(&self) -> anyhow::Result<Outcome> {
        let groups = self.bridge.groups_of(&self.node).await?;
        if let Some(group) = groups.iter().rev().find(|group| group.must_wait_to_stop(&self.node)) {
            return Ok(Outcome::NotYet(endangered(group, &self.node)));
        }
        let outage = groups.iter().find(|group| group.members.len() < FAULT_TOLERANT_SIZE).map(|group| {
            format!("{} has fewer than three members, and has no majority while this node is away", group.subject)
        });
        outage.iter().for_each(|outage| tracing::warn!("{outage}"));
        Ok(Outcome::Succeeded(outage.unwrap_or_default()))
    }

    /// The `memberJoin` action. A node joins and takes its replicas by itself, so this only waits for it.
    pub(super) fn await_join(&self) -> Outcome {
        match self.volume.stage() {
            Stage::Member => Outcome::Succeeded(String::new()),
            _ => Outcome::NotYet("the node is taking its replicas of the queues".into()),
        }
    }

    /// Gives this node its replicas. True once there are none left to take.
    pub(super) async fn grow(&self) -> anyhow::Result<bool> {
        let groups = self.bridge.queues().await?;
        let start = Instant::now();
        let wanting = groups.iter().filter(|group| group.wants_replica_on(&self.node));
        let mut result = self.bridge.join_coordinator().await.context("cannot join the stream coordinator");
        for group in wanting {
            let Subject::Queue(queue) = &group.subject else { continue };
            let added = self.bridge.change(Change::AddReplica { queue, node: &self.node }).await;
            result = result.and(added.map(|()| false).with_context(|| format!("cannot take a replica of {queue}")));
            if start.elapsed() > PASS_TIME {
                break;
            }
        }
        result
    }

    /// The first thing of which this node still lacks a part. Under load a replica is behind at times, so one that
    /// has been seen current, as `current` records, is not looked at again.
    pub(super) async fn first_behind(&self, current: &mut BTreeSet<String>) -> anyhow::Result<Option<String>> {
        let groups = self.bridge.groups_of(&self.node).await?;
        let (behind, level): (Vec<_>, Vec<_>) = groups.iter().partition(|group| group.is_ahead_of(&self.node));
        current.extend(level.iter().map(|group| group.subject.to_string()));
        Ok(behind.iter().map(|group| group.subject.to_string()).filter(|subject| !current.contains(subject)).min())
    }

    /// What the other nodes would lack without the node's data.
    pub(super) async fn need_for(&self, node: &NodeName) -> anyhow::Result<Option<String>> {
        self.membership().await?;
        let only_there = |subject: String| format!("{subject} is on {} alone", node.pod());
        if let Some(queue) = self.bridge.classic_queues_of(node).await?.first() {
            return Ok(Some(only_there(format!("classic {queue}"))));
        }
        let groups = self.bridge.groups_of(node).await?;
        Ok(groups.iter().find(|group| !group.has_majority_without(node)).map(|group| match group.members.len() {
            1 => only_there(group.subject.to_string()),
            _ => endangered(group, node),
        }))
    }

    /// The `memberLeave` action, on a pod that stays.
    pub(super) async fn leave(&self, pod: &str) -> anyhow::Result<Outcome> {
        let node = self.node.in_pod(pod);
        if node == self.node || self.wanted().is_none_or(|wanted| wanted.contains(&node)) {
            return Ok(Outcome::NotYet(format!("no member that stays is ready to take over from {pod}")));
        }
        let has_no_data = self.survey(std::slice::from_ref(&node)).await.all_empty();
        let departure = if has_no_data { Departure::DataLost } else { Departure::ScaledIn };
        Ok(self.remove(&node, departure).await?.map_or(Outcome::Succeeded(String::new()), Outcome::NotYet))
    }

    /// An empty node must not take the place of its former self: Raft counts on each member to remember its votes.
    pub(super) async fn admit(&self, node: NodeName) -> anyhow::Result<Unfinished> {
        let mut evictions = self.evictions.lock().await;
        let eviction = evictions.entry(node.clone()).or_default();
        if let Some(task) = eviction.task.take_if(|task| task.is_finished()) {
            eviction.last_obstacle = task.await?.unwrap_or_else(|error| Some(format!("{error:#}")));
        }
        if eviction.task.is_none() {
            self.membership().await?;
            if !self.bridge.remembers(&node).await? {
                evictions.remove(&node);
                return Ok(None);
            }
            let driver = self.this.upgrade().context("this node is stopping")?;
            eviction.task = Some(tokio::spawn(async move { driver.remove(&node, Departure::DataLost).await }));
        }
        Ok(Some(eviction.last_obstacle.clone().unwrap_or_else(|| "a lost member is being removed first".into())))
    }

    async fn remove(&self, node: &NodeName, departure: Departure) -> anyhow::Result<Unfinished> {
        // A node that was reset or forgotten by hand is no member, but queues may still count on it.
        let departure = if self.membership().await?.members.contains(node) { departure } else { Departure::DataLost };
        if !self.bridge.remembers(node).await? {
            return Ok(None);
        }
        if departure == Departure::ScaledIn
            && let Some(obstacle) = self.stranded_queue(node).await?
        {
            return Ok(Some(obstacle));
        }
        if let Some(unfinished) = self.move_replicas(node, departure).await? {
            return Ok(Some(unfinished));
        }
        match departure {
            Departure::ScaledIn => {
                if let Some(obstacle) = self.retire(node).await? {
                    return Ok(Some(obstacle));
                }
            }
            Departure::DataLost => self.give_up_queues(node).await?,
        }
        let forget = Change::Forget { node, stop: departure == Departure::ScaledIn };
        self.bridge.change(forget).await.with_context(|| format!("cannot forget {}", node.pod()))?;
        tracing::info!("{} is no longer a member", node.pod());
        let taken = self.bridge.change(Change::TakeSavedQueues { node }).await;
        taken.map(|()| None).with_context(|| format!("cannot declare the queues of {} again", node.pod()))
    }

    /// The node's clients are sent away before the last look, so that none declares a queue on it afterwards.
    async fn retire(&self, node: &NodeName) -> anyhow::Result<Unfinished> {
        self.bridge.change(Change::Drain { node }).await.with_context(|| format!("cannot drain {}", node.pod()))?;
        let has_replica = self.bridge.queues().await?.iter().any(|group| group.members.contains(node));
        let obstacle = self.stranded_queue(node).await?.or_else(|| has_replica.then(|| moving_off(node)));
        if obstacle.is_some() {
            return self.bridge.change(Change::Revive { node }).await.map(|()| obstacle);
        }
        let retired = self.context.ask_peer::<IgnoredAny>(node.host(), &Question::Retire { node: node.clone() }).await;
        // A node that is down learns it from its peers when it returns.
        if self.bridge.status().await?.connected.contains(node) {
            retired?;
        }
        Ok(None)
    }

    /// Their messages are gone. Without their bindings, later messages would be confirmed and dropped too.
    async fn give_up_queues(&self, node: &NodeName) -> anyhow::Result<()> {
        let lost = self.bridge.give_up_queues(node).await.context("cannot save the lost queues' declarations")?;
        let Some((first, others)) = lost.split_first() else { return Ok(()) };
        let others = if others.is_empty() { String::new() } else { format!(" and of {} more", others.len()) };
        let text = format!(
            "The messages of {first}{others} were lost with the data of {}. Each queue was declared again, empty.",
            node.pod()
        );
        tracing::warn!("{text}");
        self.bridge.change(Change::NoteLoss { text: &text }).await
    }

    /// A classic queue lives on one node. Even an empty one would take its bindings along, and what is published to it.
    async fn stranded_queue(&self, node: &NodeName) -> anyhow::Result<Unfinished> {
        let queues = self.bridge.classic_queues_of(node).await?;
        let Some(queue) = queues.first() else { return Ok(None) };
        let pod = node.pod();
        Ok(Some(match self.bridge.status().await?.connected.contains(node) {
            true => format!(
                "classic {queue} is on {pod} alone, and cannot move; empty it, delete it, and declare it again on \
                 another pod or as a quorum queue"
            ),
            false => format!(
                "classic {queue} is on {pod} alone, which is down; bring it back, or give the queue up with \
                 `rabbitmqctl forget_cluster_node {}`",
                node.0
            ),
        }))
    }

    async fn move_replicas(&self, node: &NodeName, departure: Departure) -> anyhow::Result<Unfinished> {
        let groups = self.bridge.groups_of(node).await?;
        let start = Instant::now();
        let cluster = groups.iter().find(|group| matches!(group.subject, Subject::Cluster));
        let mut successors = self.wanted().unwrap_or_default();
        // A node that has lost its data comes back, and is its own successor.
        let is_returning = successors.contains(node);
        successors.retain(|other| !is_returning && cluster.is_some_and(|cluster| cluster.healthy.contains(other)));

        let mut obstacle = None;
        let mut moving = false;
        for group in &groups {
            if departure == Departure::DataLost && group.members.len() == 1 {
                continue;
            }
            let (queue, change) = match (&group.subject, group.step_to_remove(node, &successors)) {
                (Subject::Queue(queue), Step::Add(node)) => (queue, Change::AddReplica { queue, node }),
                (Subject::Queue(queue), Step::Remove) => (queue, Change::RemoveReplica { queue, node }),
                (_, Step::Add(_) | Step::Remove) => continue,
                (_, Step::Wait) => {
                    obstacle = Some(endangered(group, node));
                    continue;
                }
            };
            moving = true;
            if start.elapsed() < PASS_TIME
                && let Err(error) = self.bridge.change(change).await
            {
                obstacle = Some(format!("cannot move {queue} off {}: {error:#}", node.pod()));
            }
        }
        Ok(obstacle.or_else(|| moving.then(|| moving_off(node))))
    }
}

fn moving_off(node: &NodeName) -> String {
    format!("replicas are moving off {}", node.pod())
}

fn endangered(group: &Group, node: &NodeName) -> String {
    match (group.awaited(node), &group.subject, node.pod()) {
        (awaited, subject, pod) if awaited.is_empty() => format!("{subject} has no majority without {pod}"),
        (awaited, subject, pod) => format!("{subject} has no majority without {pod} while {awaited} is down or behind"),
    }
}
