//! Parts of a node that do not run, and nodes that do not start. Each is made again if the other nodes have its data.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use ashlar_protocol::Waiting;

use super::{
    RETRY_INTERVAL, RabbitMq,
    bridge::{Change, Scarce, Status},
    peers::Question,
    quorum::{FAULT_TOLERANT_SIZE, NodeName, Queue, Subject},
    volume::Stage,
    waiting,
};

/// An inspection reads every queue's record.
const INTERVAL: Duration = Duration::from_secs(30);
const TROUBLED_INTERVAL: Duration = Duration::from_secs(5);
/// Longer than a queue or a virtual host takes to be declared or deleted.
const PATIENCE: Duration = Duration::from_secs(30);
const REMOVAL_LOOKS: usize = 20;
const GIVE_UP: &str = "To give that data up, delete the pod's volume claim and the pod.";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Vhost(String),
    Queue(Queue),
}

/// What the inspections of one run of the broker have found.
#[derive(Default)]
pub struct Inspections {
    /// When the last was, and how many queues and members there were.
    last: Option<(Instant, [usize; 2])>,
    stopped_since: BTreeMap<Part, Instant>,
    pub trouble: Option<Waiting>,
    /// A virtual host cannot start, and the other nodes have all of this node's data.
    pub needs_rebuild: bool,
}

/// Whether a node may lose its data.
pub enum Verdict {
    Dispensable,
    /// No member of its cluster can tell.
    Unknown,
    Needed(String),
}

pub fn damaged(what: &str, obstacle: &str) -> Waiting {
    let remedy = format!("See the pod's log, and restore its volume if the files are damaged. {GIVE_UP}");
    waiting(format!("{what}, and the node cannot be rebuilt: {obstacle}"), &remedy)
}

/// By pod, the first thing that would not outlast its volume.
fn sole_copies(members: &[NodeName], scarce: &[Scarce]) -> BTreeMap<String, String> {
    let few = members.iter().filter(|_| members.len() < FAULT_TOLERANT_SIZE);
    let few = few.map(|node| (node.pod().into(), "the cluster has no majority without it".into()));
    let queues = scarce.iter().map(|Scarce { node, copies, queue }| match copies {
        1 => (node.pod().into(), format!("{queue} is on no other pod")),
        _ => (node.pod().into(), format!("{queue} has no majority without it")),
    });
    few.chain(queues).collect()
}

impl RabbitMq {
    pub(super) async fn inspect(&self, found: &mut Inspections, status: &Status) -> anyhow::Result<()> {
        let counts = [status.queue_count, status.members.len()];
        let interval = if found.stopped_since.is_empty() { INTERVAL } else { TROUBLED_INTERVAL };
        if found.last.is_some_and(|(time, earlier)| earlier == counts && time.elapsed() < interval) {
            return Ok(());
        }
        let findings = self.bridge.inspect().await?;
        found.last = Some((Instant::now(), counts));
        self.context.set_unreplicated_data(sole_copies(&status.members, &findings.scarce));

        let vhosts = findings.stopped_vhosts.into_iter().map(Part::Vhost);
        let stopped = vhosts.chain(findings.stopped_queues.into_iter().map(Part::Queue));
        let since = |part| {
            let since = found.stopped_since.get(&part).copied().unwrap_or_else(Instant::now);
            (part, since)
        };
        found.stopped_since = stopped.map(since).collect();
        let lasting = found.stopped_since.iter().filter(|(_, since)| since.elapsed() > PATIENCE);
        let lasting = Vec::from_iter(lasting.map(|(part, _)| part.clone()));
        found.trouble = match lasting.first() {
            None => None,
            Some(Part::Vhost(vhost)) => Some(self.mend_vhost(vhost, &mut found.needs_rebuild).await),
            Some(Part::Queue(_)) => self.mend_queues(&lasting).await?,
        };
        Ok(())
    }

    async fn mend_vhost(&self, vhost: &str, needs_rebuild: &mut bool) -> Waiting {
        let what = format!("virtual host {vhost:?} does not run on this node");
        if self.bridge.change(Change::StartVhost { vhost }).await.is_ok() {
            return waiting(what, "It is being started.");
        }
        match self.judge_own_data().await {
            Verdict::Needed(obstacle) => damaged(&what, &obstacle),
            Verdict::Unknown => damaged(&what, "no other node runs that has its data"),
            Verdict::Dispensable => {
                *needs_rebuild = true;
                waiting(what, "See the pod's log.")
            }
        }
    }

    /// A replica that will not start is dropped, and taken again as by a new node.
    async fn mend_queues(&self, parts: &[Part]) -> anyhow::Result<Option<Waiting>> {
        let node = &self.node;
        let groups = self.bridge.groups_of(&self.node).await?;
        let mut trouble = None;
        let start = Instant::now();
        for part in parts.iter().take_while(|_| start.elapsed() < TROUBLED_INTERVAL) {
            let Part::Queue(queue) = part else { continue };
            if self.bridge.change(Change::StartReplica { queue }).await.is_ok() {
                continue;
            }
            let group = groups.iter().find(|group| matches!(&group.subject, Subject::Queue(it) if it == queue));
            if group.is_some_and(|group| group.has_majority_without(node)) {
                self.drop_replica(queue).await.with_context(|| format!("cannot make the replica of {queue} again"))?;
            } else {
                let message =
                    format!("{queue} does not run on this node, and no majority of other nodes has its messages");
                let remedy =
                    "See the pod's log. Deleting the pod starts it again; deleting the queue gives its messages up.";
                trouble = trouble.or(Some(waiting(message, remedy)));
            }
        }
        Ok(trouble.or_else(|| Some(waiting("replicas that had stopped on this node are being made again", ""))))
    }

    async fn drop_replica(&self, queue: &Queue) -> anyhow::Result<()> {
        tracing::warn!("the replica of {queue} does not start, and is copied again from the other nodes");
        self.volume.update(|record| {
            if record.stage == Stage::Member {
                record.stage = Stage::Growing;
            }
        })?;
        self.bridge.change(Change::RemoveReplica { queue, node: &self.node }).await?;
        // A stream's record follows later, and until then the node would not see that it lacks a replica.
        for _ in 0..REMOVAL_LOOKS {
            let groups = self.bridge.queues().await?;
            let mut own = groups.iter().filter(|group| group.members.contains(&self.node));
            if !own.any(|group| matches!(&group.subject, Subject::Queue(it) if it == queue)) {
                return Ok(());
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        anyhow::bail!("the queue still lists this node")
    }

    /// Final only while this node's broker is stopped: two nodes that run could each count on the other.
    pub(super) async fn judge_own_data(&self) -> Verdict {
        let record = self.volume.record();
        let survey = self.survey(&record.mates).await;
        let Some((mate, _)) = survey.running().find(|(_, cluster)| cluster.id == record.cluster_id) else {
            return Verdict::Unknown;
        };
        let question = Question::Dispensable { node: self.node.clone() };
        match self.context.ask_peer::<Option<String>>(mate.host(), &question).await {
            Ok(None) if self.volume.has_room_for_a_copy() => Verdict::Dispensable,
            Ok(None) => {
                Verdict::Needed("the others have its data, but its volume has no room for a second copy".into())
            }
            Ok(Some(obstacle)) => Verdict::Needed(obstacle),
            Err(error) => Verdict::Needed(format!("{error:#}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_named_for_a_queue_that_needs_it_and_in_a_cluster_of_two() {
        let nodes = ["a", "b", "c"].map(|pod| NodeName(format!("rabbit@{pod}.service.namespace")));
        assert!(sole_copies(&nodes, &[]).is_empty());
        let scarce =
            [Scarce { node: nodes[1].clone(), copies: 1, queue: Queue { vhost: "/".into(), name: "q".into() } }];
        let only_there = r#"queue "q" in virtual host "/" is on no other pod"#;
        assert_eq!(sole_copies(&nodes, &scarce), [("b".into(), only_there.into())].into());
        let two = sole_copies(&nodes[..2], &scarce);
        assert_eq!([two["a"].as_str(), &two["b"]], ["the cluster has no majority without it", only_there]);
    }
}
