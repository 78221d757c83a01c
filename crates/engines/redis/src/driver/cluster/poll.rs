//! Which pods the cluster should have, and polling each for its `CLUSTER NODES` and `INFO`.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc, time::Duration};

use ashlar_agent::Context;

use super::view::{Node, View};
use crate::driver::{
    account::Account,
    address::component_of,
    connection::Connection,
    info::{self, Info},
    server::Server,
};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The FQDNs of this sharding's pods. This pod is among them even while it is being scaled in.
pub fn expected_pods(context: &Context) -> Vec<String> {
    let me = &context.pod().fqdn;
    let sharding = |host: &str| component_of(host).and_then(|shard| Some(shard.rsplit_once('-')?.0.to_owned()));
    let text = context.var("ALL_SHARDS_POD_FQDN_LIST").unwrap_or_default();
    let listed = text.split([';', ',']).filter_map(|entry| entry.rsplit('@').next());
    let mut hosts: Vec<_> = listed.filter(|host| sharding(host) == sharding(me)).map(str::to_owned).collect();
    if !hosts.contains(me) {
        hosts.push(me.clone());
    }
    hosts
}

/// The client port of a pod. On the host's network each shard has its own.
pub fn port_of(server: &Server, host: &str) -> u16 {
    let text = server.context.var("ALL_SHARDS_HOST_NETWORK_PORT").unwrap_or_default();
    let shard = component_of(host).unwrap_or_default();
    let own = text.split(';').filter_map(|entry| entry.split_once('@')).find(|(name, _)| shard.ends_with(name));
    own.and_then(|(_, port)| port.parse().ok()).unwrap_or(server.listening.client)
}

/// A pod that answered.
#[derive(Clone, Debug)]
pub struct Answer {
    /// The address that the server listens on, which may differ from the one it announces.
    pub direct: SocketAddr,
    pub view: View,
    pub info: Info,
}

impl Answer {
    pub fn node(&self) -> &Node {
        &self.view.myself
    }

    pub fn connection(&self, account: &Arc<Account>) -> Connection {
        Connection::new(&self.direct.ip().to_string(), self.direct.port(), account)
    }
}

/// The pods' answers. They are read at slightly different times, so they may contradict each other.
#[derive(Debug, Default)]
pub struct Poll {
    /// In the order in which the pods were listed.
    pub answers: Vec<Answer>,
    /// The FQDNs of the pods that did not answer.
    pub unresponsive: Vec<String>,
}

impl Poll {
    pub async fn take(server: &Server, hosts: Vec<String>) -> Self {
        let asked = hosts.iter().map(|host| tokio::time::timeout(RESPONSE_TIMEOUT, ask(server, host)));
        let answers = futures::future::join_all(asked).await;
        let mut poll = Self::default();
        for (host, answer) in hosts.into_iter().zip(answers) {
            match answer {
                Ok(Some(answer)) => poll.answers.push(answer),
                _ => poll.unresponsive.push(host),
            }
        }
        poll
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.answers.iter().map(Answer::node)
    }

    pub fn by_id(&self, id: &str) -> Option<&Answer> {
        self.answers.iter().find(|answer| answer.node().id == id)
    }

    pub fn by_host(&self, host: &str) -> Option<&Answer> {
        self.answers.iter().find(|answer| answer.node().host == host)
    }

    pub fn in_shard(&self, shard: &str) -> impl Iterator<Item = &Answer> {
        self.answers.iter().filter(move |answer| answer.node().shard() == shard)
    }

    pub fn shards(&self) -> BTreeSet<&str> {
        self.nodes().map(Node::shard).chain(self.unresponsive.iter().filter_map(|host| component_of(host))).collect()
    }

    pub fn all_pods_answered(&self, shard: &str) -> bool {
        self.unresponsive.iter().all(|host| component_of(host) != Some(shard))
    }

    /// Whether a node will never return: its pod now has another node ID, or is no longer expected.
    pub fn is_gone(&self, node: &Node) -> bool {
        if self.by_id(&node.id).is_some() {
            false
        } else if node.host.is_empty() {
            node.failing && self.unresponsive.is_empty()
        } else {
            self.by_host(&node.host).is_some() || (node.failing && !self.unresponsive.contains(&node.host))
        }
    }

    /// The node that is, or should become, a shard's primary. None while that depends on a failover or on a pod that
    /// does not answer.
    pub fn shard_primary(&self, shard: &str) -> Option<&Answer> {
        let primaries = || self.in_shard(shard).filter(|answer| answer.node().replica_of.is_none());
        let busy = primaries().filter(|answer| answer.node().serves_slots() || answer.node().has_open_slots());
        if let Some(serving) = busy.max_by_key(|answer| answer.node().epoch) {
            return Some(serving);
        }
        let orphaned = |answer: &Answer| answer.node().replica_of.as_ref().is_some_and(|id| self.by_id(id).is_none());
        let mut remembered = self.answers.iter().flat_map(|answer| &answer.view.others);
        let unlisted = |node: &Node| node.serves_slots() && self.by_id(&node.id).is_none() && !self.is_gone(node);
        if !self.all_pods_answered(shard)
            || self.in_shard(shard).any(orphaned)
            || remembered.any(|node| node.shard() == shard && unlisted(node))
        {
            return None;
        }
        let has_replicas = |answer: &&Answer| self.nodes().any(|node| node.is_replica_of(&answer.node().id));
        primaries().find(has_replicas).or_else(|| primaries().next())
    }

    /// The replica of node `id` that has the most of its data.
    pub fn best_replica(&self, id: &str) -> Option<&Answer> {
        let replicas = self.answers.iter().rev().filter(|answer| answer.node().is_replica_of(id));
        replicas.max_by_key(|answer| (answer.info.is_current(), answer.info.keys > 0, answer.info.offset))
    }
}

async fn ask(server: &Server, host: &str) -> Option<Answer> {
    let pod = server.context.pod();
    let name = if host == pod.fqdn { &pod.ip } else { host };
    let direct = tokio::net::lookup_host((name, port_of(server, host))).await.ok()?.next()?;
    let connection = Connection::new(&direct.ip().to_string(), direct.port(), &server.account);
    let mut questions = redis::pipe();
    questions.cmd("CLUSTER").arg("NODES").add_command(redis::Cmd::new()).arg(&info::COMMAND);
    let (nodes, info): (String, String) = connection.send(&questions, RESPONSE_TIMEOUT).await.ok()?;
    let answer = Answer { direct, view: View::parse(&nodes).ok()?, info: Info::parse(&info) };
    // A stale DNS entry may lead to another pod, which has the address now.
    (answer.node().host == host).then_some(answer)
}
