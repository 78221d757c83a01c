//! Nodes that stop, join and leave, and moving queue replicas accordingly.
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

/// How long one listing of the queues is acted on before it is read again.
const BATCH_TIME: Duration = Duration::from_secs(5);

/// Why the work is not finished, or None if it is.
type Unfinished = Option<String>;

/// The removal of a member whose volume is lost. It runs in the background, since a peer's question would time out.
#[derive(Default)]
pub struct Eviction {
    task: Option<JoinHandle<anyhow::Result<Unfinished>>>,
    last_blocker: Unfinished,
}

#[derive(Clone, Copy, PartialEq)]
enum Departure {
    ScaledIn,
    DataLost,
}

impl RabbitMq {
    /// The `switchover` action. No role moves: it succeeds once the pod can stop without costing a queue its majority.
    pub(super) async fn permit_stop(&self) -> anyhow::Result<Outcome> {
        let groups = self.bridge.groups_of(&self.node).await?;
        if let Some(group) = groups.iter().rev().find(|group| group.must_wait_to_stop(&self.node)) {
            return Ok(Outcome::NotYet(majority_at_risk(group, &self.node)));
        }
        let outage = groups.iter().find(|group| group.members.len() < FAULT_TOLERANT_SIZE).map(|group| {
            format!("{} has fewer than three members, and has no majority while this node is away", group.subject)
        });
        if let Some(outage) = &outage {
            tracing::warn!("{outage}");
        }
        Ok(Outcome::Succeeded(outage.unwrap_or_default()))
    }

    /// The `memberJoin` action. A node joins and adds its replicas by itself, so the action only waits for that.
    pub(super) fn await_join(&self) -> Outcome {
        match self.volume.stage() {
            Stage::Member => Outcome::Succeeded(String::new()),
            _ => Outcome::NotYet("the node is taking its replicas of the queues".into()),
        }
    }

    /// Adds a replica on this node to each queue that should have one. True once none is left to add.
    pub(super) async fn grow(&self) -> anyhow::Result<bool> {
        let groups = self.bridge.queues().await?;
        let start = Instant::now();
        let missing = groups.iter().filter(|group| group.wants_replica_on(&self.node));
        let mut result = self.bridge.join_coordinator().await.context("cannot join the stream coordinator");
        for group in missing {
            let Subject::Queue(queue) = &group.subject else { continue };
            let added = self.bridge.change(Change::AddReplica { queue, node: &self.node }).await;
            result = result.and(added.map(|()| false).with_context(|| format!("cannot take a replica of {queue}")));
            if start.elapsed() > BATCH_TIME {
                break;
            }
        }
        result
    }

    /// The first group with which this node has not caught up. Under load a replica lags at times, so a group that was
    /// once seen caught up is recorded in `current` and not reported again.
    pub(super) async fn first_behind(&self, current: &mut BTreeSet<String>) -> anyhow::Result<Option<String>> {
        let groups = self.bridge.groups_of(&self.node).await?;
        let (behind, caught_up): (Vec<_>, Vec<_>) = groups.iter().partition(|group| group.is_ahead_of(&self.node));
        current.extend(caught_up.iter().map(|group| group.subject.to_string()));
        Ok(behind.iter().map(|group| group.subject.to_string()).filter(|subject| !current.contains(subject)).min())
    }

    /// What the cluster would lose with the node's data, or None if nothing.
    pub(super) async fn why_needed(&self, node: &NodeName) -> anyhow::Result<Option<String>> {
        self.membership().await?;
        let only_there = |subject: String| format!("{subject} is on {} alone", node.pod());
        if let Some(queue) = self.bridge.classic_queues_of(node).await?.first() {
            return Ok(Some(only_there(format!("classic {queue}"))));
        }
        let groups = self.bridge.groups_of(node).await?;
        Ok(groups.iter().find(|group| !group.has_majority_without(node)).map(|group| match group.members.len() {
            1 => only_there(group.subject.to_string()),
            _ => majority_at_risk(group, node),
        }))
    }

    /// The `memberLeave` action, which runs on a pod that stays.
    pub(super) async fn leave(&self, pod: &str) -> anyhow::Result<Outcome> {
        let node = self.node.in_pod(pod);
        if node == self.node || self.desired_nodes().is_none_or(|desired_nodes| desired_nodes.contains(&node)) {
            return Ok(Outcome::NotYet(format!("no member that stays is ready to take over from {pod}")));
        }
        let has_no_data = self.poll(std::slice::from_ref(&node)).await.all_empty();
        let departure = if has_no_data { Departure::DataLost } else { Departure::ScaledIn };
        Ok(self.remove(&node, departure).await?.map_or(Outcome::Succeeded(String::new()), Outcome::NotYet))
    }

    /// Admits an empty node once its former membership is removed. It must not rejoin as the same member, because Raft
    /// relies on each member to remember its votes and its log.
    pub(super) async fn admit(&self, node: NodeName) -> anyhow::Result<Unfinished> {
        let mut evictions = self.evictions.lock().await;
        let eviction = evictions.entry(node.clone()).or_default();
        if let Some(task) = eviction.task.take_if(|task| task.is_finished()) {
            eviction.last_blocker = task.await?.unwrap_or_else(|error| Some(format!("{error:#}")));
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
        Ok(Some(eviction.last_blocker.clone().unwrap_or_else(|| "a lost member is being removed first".into())))
    }

    async fn remove(&self, node: &NodeName, departure: Departure) -> anyhow::Result<Unfinished> {
        // A node that was reset or forgotten by hand is not a member, but queues may still list it.
        let departure = if self.membership().await?.members.contains(node) { departure } else { Departure::DataLost };
        if !self.bridge.remembers(node).await? {
            return Ok(None);
        }
        if departure == Departure::ScaledIn
            && let Some(blocker) = self.blocking_classic_queue(node).await?
        {
            return Ok(Some(blocker));
        }
        if let Some(unfinished) = self.move_replicas(node, departure).await? {
            return Ok(Some(unfinished));
        }
        match departure {
            Departure::ScaledIn => {
                if let Some(blocker) = self.retire(node).await? {
                    return Ok(Some(blocker));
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

    /// Drains the node before the last check of its queues, so that no client declares a queue on it afterwards.
    async fn retire(&self, node: &NodeName) -> anyhow::Result<Unfinished> {
        self.bridge.change(Change::Drain { node }).await.with_context(|| format!("cannot drain {}", node.pod()))?;
        let has_replica = self.bridge.queues().await?.iter().any(|group| group.members.contains(node));
        let blocker = self.blocking_classic_queue(node).await?.or_else(|| has_replica.then(|| moving_off(node)));
        if blocker.is_some() {
            return self.bridge.change(Change::Revive { node }).await.map(|()| blocker);
        }
        let retired = self.context.ask_peer::<IgnoredAny>(node.host(), &Question::Retire { node: node.clone() }).await;
        // A node that is down learns from its peers, when it returns, that it was removed.
        if self.bridge.status().await?.connected.contains(node) {
            retired?;
        }
        Ok(None)
    }

    /// Saves the declarations of the queues that were lost with the node, and records the loss. Without their bindings,
    /// later messages would be confirmed and dropped too.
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

    /// A classic queue lives on one node, and blocks its removal. Even an empty one would take its bindings with it, so
    /// that later messages would be dropped.
    async fn blocking_classic_queue(&self, node: &NodeName) -> anyhow::Result<Unfinished> {
        let queues = self.bridge.classic_queues_of(node).await?;
        let Some(queue) = queues.first() else { return Ok(None) };
        let pod = node.pod();
        Ok(Some(if self.bridge.status().await?.connected.contains(node) {
            format!(
                "classic {queue} is on {pod} alone, and cannot move; empty it, delete it, and declare it again on \
                 another pod or as a quorum queue"
            )
        } else {
            format!(
                "classic {queue} is on {pod} alone, which is down; bring it back, or give the queue up with \
                 `rabbitmqctl forget_cluster_node {}`",
                node.0
            )
        }))
    }

    async fn move_replicas(&self, node: &NodeName, departure: Departure) -> anyhow::Result<Unfinished> {
        let groups = self.bridge.groups_of(node).await?;
        let start = Instant::now();
        let cluster = groups.iter().find(|group| matches!(group.subject, Subject::Cluster));
        let mut successors = self.desired_nodes().unwrap_or_default();
        // A node that has lost its data rejoins and gets its replicas back, so no other node replaces it.
        let is_returning = successors.contains(node);
        successors.retain(|other| !is_returning && cluster.is_some_and(|cluster| cluster.healthy.contains(other)));

        let mut blocker = None;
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
                    blocker = Some(majority_at_risk(group, node));
                    continue;
                }
            };
            moving = true;
            if start.elapsed() < BATCH_TIME
                && let Err(error) = self.bridge.change(change).await
            {
                blocker = Some(format!("cannot move {queue} off {}: {error:#}", node.pod()));
            }
        }
        Ok(blocker.or_else(|| moving.then(|| moving_off(node))))
    }
}

fn moving_off(node: &NodeName) -> String {
    format!("replicas are moving off {}", node.pod())
}

fn majority_at_risk(group: &Group, node: &NodeName) -> String {
    let awaited = group.awaited(node);
    let subject = &group.subject;
    let pod = node.pod();
    if awaited.is_empty() {
        format!("{subject} has no majority without {pod}")
    } else {
        format!("{subject} has no majority without {pod} while {awaited} is down or behind")
    }
}
