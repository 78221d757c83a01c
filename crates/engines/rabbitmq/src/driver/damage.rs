//! Repair of virtual hosts, queue replicas and nodes that do not start. Each is rebuilt only if the other nodes have
//! its data.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use ashlar_protocol::Waiting;

use super::{
    RETRY_INTERVAL, RabbitMq,
    bridge::{Change, CriticalQueue, Status},
    peers::Question,
    quorum::{FAULT_TOLERANT_SIZE, NodeName, Queue, Subject},
    volume::Stage,
    waiting,
};

/// The time between inspections, each of which reads every queue's record.
const INTERVAL: Duration = Duration::from_secs(30);
const REPAIR_INTERVAL: Duration = Duration::from_secs(5);
/// How long something must be stopped before it is repaired. Longer than declaring or deleting it takes.
const STOPPED_TIMEOUT: Duration = Duration::from_secs(30);
const REMOVAL_CHECKS: usize = 20;
const GIVE_UP: &str = "To give that data up, delete the pod's volume claim and the pod.";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Resource {
    Vhost(String),
    Queue(Queue),
}

/// What the inspections of one run of the broker have found.
#[derive(Default)]
pub struct Inspections {
    /// The time of the last inspection, with the number of queues and of members then.
    last: Option<(Instant, [usize; 2])>,
    stopped_since: BTreeMap<Resource, Instant>,
    pub problem: Option<Waiting>,
    /// A virtual host cannot start, and the other nodes have all of this node's data.
    pub needs_rebuild: bool,
}

/// Whether a node's data can be discarded without losing anything.
pub enum Verdict {
    /// The other nodes have all of the data.
    Dispensable,
    /// No running member of the node's cluster could be asked.
    Unknown,
    /// The data must stay, for this reason.
    Needed(String),
}

pub fn damaged(what: &str, blocker: &str) -> Waiting {
    let remedy = format!("See the pod's log, and restore its volume if the files are damaged. {GIVE_UP}");
    waiting(format!("{what}, and the node cannot be rebuilt: {blocker}"), &remedy)
}

/// For each pod whose volume the cluster cannot lose, the reason.
fn sole_copies(members: &[NodeName], critical_queues: &[CriticalQueue]) -> BTreeMap<String, String> {
    let few = members.iter().filter(|_| members.len() < FAULT_TOLERANT_SIZE);
    let few = few.map(|node| (node.pod().into(), "the cluster has no majority without it".into()));
    let queues = critical_queues.iter().map(|CriticalQueue { node, copies, queue }| match copies {
        1 => (node.pod().into(), format!("{queue} is on no other pod")),
        _ => (node.pod().into(), format!("{queue} has no majority without it")),
    });
    few.chain(queues).collect()
}

impl RabbitMq {
    pub(super) async fn inspect(&self, inspections: &mut Inspections, status: &Status) -> anyhow::Result<()> {
        let counts = [status.queue_count, status.members.len()];
        let interval = if inspections.stopped_since.is_empty() { INTERVAL } else { REPAIR_INTERVAL };
        if inspections.last.is_some_and(|(time, earlier)| earlier == counts && time.elapsed() < interval) {
            return Ok(());
        }
        let findings = self.bridge.inspect().await?;
        inspections.last = Some((Instant::now(), counts));
        self.context.set_unreplicated_data(sole_copies(&status.members, &findings.critical_queues));

        let vhosts = findings.stopped_vhosts.into_iter().map(Resource::Vhost);
        let stopped = vhosts.chain(findings.stopped_queues.into_iter().map(Resource::Queue));
        let since = |resource| {
            let since = inspections.stopped_since.get(&resource).copied().unwrap_or_else(Instant::now);
            (resource, since)
        };
        inspections.stopped_since = stopped.map(since).collect();
        let lasting = inspections.stopped_since.iter().filter(|(_, since)| since.elapsed() > STOPPED_TIMEOUT);
        let lasting = Vec::from_iter(lasting.map(|(resource, _)| resource.clone()));
        inspections.problem = match lasting.first() {
            None => None,
            Some(Resource::Vhost(vhost)) => Some(self.repair_vhost(vhost, &mut inspections.needs_rebuild).await),
            Some(Resource::Queue(_)) => self.repair_queues(&lasting).await?,
        };
        Ok(())
    }

    async fn repair_vhost(&self, vhost: &str, needs_rebuild: &mut bool) -> Waiting {
        let what = format!("virtual host {vhost:?} does not run on this node");
        if self.bridge.change(Change::StartVhost { vhost }).await.is_ok() {
            return waiting(what, "It is being started.");
        }
        match self.check_data_redundancy().await {
            Verdict::Needed(blocker) => damaged(&what, &blocker),
            Verdict::Unknown => damaged(&what, "no other node runs that has its data"),
            Verdict::Dispensable => {
                *needs_rebuild = true;
                waiting(what, "See the pod's log.")
            }
        }
    }

    /// Restarts stopped queue replicas. One that does not start is removed, if a majority remains, and then added
    /// again.
    async fn repair_queues(&self, resources: &[Resource]) -> anyhow::Result<Option<Waiting>> {
        let node = &self.node;
        let groups = self.bridge.groups_of(&self.node).await?;
        let mut problem = None;
        let start = Instant::now();
        for resource in resources.iter().take_while(|_| start.elapsed() < REPAIR_INTERVAL) {
            let Resource::Queue(queue) = resource else { continue };
            if self.bridge.change(Change::StartReplica { queue }).await.is_ok() {
                continue;
            }
            let group = groups.iter().find(|group| matches!(&group.subject, Subject::Queue(other) if other == queue));
            if group.is_some_and(|group| group.has_majority_without(node)) {
                self.drop_replica(queue).await.with_context(|| format!("cannot make the replica of {queue} again"))?;
            } else {
                let message =
                    format!("{queue} does not run on this node, and no majority of other nodes has its messages");
                let remedy =
                    "See the pod's log. Deleting the pod starts it again; deleting the queue gives its messages up.";
                problem = problem.or(Some(waiting(message, remedy)));
            }
        }
        Ok(problem.or_else(|| Some(waiting("replicas that had stopped on this node are being made again", ""))))
    }

    async fn drop_replica(&self, queue: &Queue) -> anyhow::Result<()> {
        tracing::warn!("the replica of {queue} does not start, and is copied again from the other nodes");
        self.volume.update(|record| {
            if record.stage == Stage::Member {
                record.stage = Stage::Growing;
            }
        })?;
        self.bridge.change(Change::RemoveReplica { queue, node: &self.node }).await?;
        // A stream's record is updated later, and until then the node would not see that it lacks a replica.
        for _ in 0..REMOVAL_CHECKS {
            let groups = self.bridge.queues().await?;
            let mut own = groups.iter().filter(|group| group.members.contains(&self.node));
            if !own.any(|group| matches!(&group.subject, Subject::Queue(other) if other == queue)) {
                return Ok(());
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        anyhow::bail!("the queue still lists this node")
    }

    /// Asks a peer whether the cluster can do without this node's data. The answer is final only while this broker is
    /// stopped: two running nodes could each count on the other.
    pub(super) async fn check_data_redundancy(&self) -> Verdict {
        let record = self.volume.record();
        let poll = self.poll(&record.peers).await;
        let Some((peer, _)) = poll.running().find(|(_, cluster)| cluster.id == record.cluster_id) else {
            return Verdict::Unknown;
        };
        let question = Question::Dispensable { node: self.node.clone() };
        match self.context.ask_peer::<Option<String>>(peer.host(), &question).await {
            Ok(None) if self.volume.has_space_for_a_copy() => Verdict::Dispensable,
            Ok(None) => {
                Verdict::Needed("the others have its data, but its volume has no room for a second copy".into())
            }
            Ok(Some(blocker)) => Verdict::Needed(blocker),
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
        let critical_queues =
            [CriticalQueue { node: nodes[1].clone(), copies: 1, queue: Queue { vhost: "/".into(), name: "q".into() } }];
        let only_there = r#"queue "q" in virtual host "/" is on no other pod"#;
        assert_eq!(sole_copies(&nodes, &critical_queues), [("b".into(), only_there.into())].into());
        let two = sole_copies(&nodes[..2], &critical_queues);
        assert_eq!([two["a"].as_str(), &two["b"]], ["the cluster has no majority without it", only_there]);
    }
}
