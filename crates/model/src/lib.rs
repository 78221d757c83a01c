//! A model of the API server, the kubelet, the agents, RabbitMQ brokers and Vault, in which the real controllers run.
//!
//! `ashlar check` and `ashlar plan` let it [settle](World::settle). The simulator takes its steps one by one, in any
//! order, with faults in between. Nothing here reads a clock or a random source, so every run can be replayed.

mod brokers;
mod cluster_queue;
mod engines;
mod kubelet;
mod objects;
mod operator;
mod permissions;
mod replicas;
mod server;
mod trace;
mod vault;
mod workers;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::bail;
use ashlar_api::topology::EntityId;
use ashlar_planner::{Authority, Family, Key, Kind, POLL_PERIOD, Registries, Settings, Verb, Write};
use ashlar_protocol::{Handler, Outcome, declaration::Declaration};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

pub use self::{
    brokers::{Broker, Brokers},
    engines::Engines,
    kubelet::assume_starting,
    objects::{is_ready, is_terminating},
    operator::Operator,
    server::{Change, Server},
    trace::{Accesses, Address, Trace},
    vault::Vault,
    workers::{Workers, task, variable},
};

use self::objects::{items, text};

/// The namespace of the model's operator.
pub const OPERATOR_NAMESPACE: &str = "ashlar-system";

/// A world has settled if no alarm is due so soon after its last change. Later alarms only mark waits as overdue, or
/// renew certificates.
const HORIZON: SignedDuration = SignedDuration::from_secs(150);

/// Something that the operator has done.
#[derive(Clone, Debug)]
pub enum JournalEntry {
    /// A write that has changed an object, other than its status. `remark` is the message of its first Event.
    Wrote { key: Key, verb: Verb, is_new: bool, remark: String },
    /// A lifecycle action that has succeeded in a pod.
    Called { action: String, pod: Key, parameters: BTreeMap<String, String> },
    /// A database or a login was declared to the engine in a pod.
    DeclaredLogin { pod: Key, declaration: Box<Declaration> },
    /// A queue, an exchange or the like was put into a broker.
    Declared { id: EntityId, is_new: bool },
    /// One was deleted from a broker.
    Deleted(EntityId),
}

/// An operator with all that it talks to.
pub struct World {
    pub server: Server,
    pub engines: Engines,
    pub brokers: Brokers,
    pub vault: Vault,
    pub workers: Workers,
    pub operator: Operator,
    pub journal: Vec<JournalEntry>,
    /// The writes that the operator's ClusterRole would not have allowed. The model makes them all the same.
    pub forbidden_writes: BTreeSet<String>,
    /// Takes effect when the operator is next restarted.
    pub agent_image: String,
    /// Takes effect when the operator is next restarted.
    pub registries: Registries,
    /// Decides whether a pod that is starting crashes.
    pub crashes: fn(&Server, &Value) -> bool,
    authority: Authority,
    cluster_domain: String,
}

impl World {
    /// An empty world, without any definitions.
    pub fn new(now: Timestamp, cluster_domain: &str) -> anyhow::Result<Self> {
        let authority = Authority::generate([0; 32], now)?;
        let server = Server::new(now);
        let operator = Operator::start(settings(&authority, "ashlar", cluster_domain), &server);
        Ok(Self {
            server,
            engines: Engines::default(),
            brokers: Brokers::default(),
            vault: Vault::default(),
            workers: Workers::default(),
            operator,
            journal: Vec::new(),
            forbidden_writes: BTreeSet::new(),
            agent_image: "ashlar".into(),
            registries: Registries::default(),
            crashes: |_, _| false,
            authority,
            cluster_domain: cluster_domain.into(),
        })
    }

    /// A world that settles with the least work, for a caller who wants only the outcome. Pods start and stop at once,
    /// all of an InstanceSet together, and the server keeps no history. It lasts until the operator is restarted.
    pub fn fast(now: Timestamp, cluster_domain: &str) -> anyhow::Result<Self> {
        let mut world = Self::new(now, cluster_domain)?;
        world.operator.cluster_queue = Some(Default::default());
        Ok(world)
    }

    /// The operator forgets all that it knew, and whatever it was about to write.
    pub fn restart_operator(&mut self) {
        let settings = settings(&self.authority, &self.agent_image, &self.cluster_domain);
        self.operator = Operator::start(Settings { registries: self.registries.clone(), ..settings }, &self.server);
    }

    /// Applies a manifest as a user would. Kinds that no controller reads are ignored.
    pub fn apply(&mut self, manifest: &Value) -> anyhow::Result<Option<Key>> {
        let Some(key) = key_of(manifest) else { return Ok(None) };
        // The API server stores one version of each kind, and drops the namespace of a cluster-wide object.
        let mut manifest = manifest.clone();
        manifest["apiVersion"] = key.kind.resource().api_version.into();
        if let Some(metadata) = manifest["metadata"].as_object_mut().filter(|_| !key.kind.is_namespaced()) {
            metadata.remove("namespace");
        }
        let result = self.server.execute(&key, Verb::Apply, &manifest);
        result.map(|_| Some(key)).map_err(|refusal| anyhow::anyhow!(refusal.message))
    }

    /// Takes the next write of the `index`th object that has some. Returns whether there was one.
    pub fn write(&mut self, index: usize, is_answer_lost: bool) -> bool {
        if let Some((writer, write)) = self.operator.next_write_with_writer(index) {
            let is_new = self.server.get(&write.key).is_none();
            self.forbidden_writes.extend(permissions::violation(writer.kind, write, is_new));
        }
        self.operator.write(index, is_answer_lost, &mut self.server, &mut self.journal)
    }

    /// Runs the `index`th call that is due, or lets it end with `failure`. Returns whether there was one.
    pub fn call(&mut self, index: usize, failure: Option<Outcome>) -> bool {
        let Some((pod, call)) = self.operator.due_call(index, &self.server) else { return false };
        let outcome = failure.or_else(|| self.engines.refusal(&call)).unwrap_or_else(|| {
            self.engines.run(&self.server, &pod, &call);
            let pod = pod.clone();
            self.journal.push(match call.action.handler.clone() {
                Handler::Declare(declaration) => JournalEntry::DeclaredLogin { pod, declaration },
                _ => JournalEntry::Called { action: call.name.clone(), pod, parameters: call.parameters.clone() },
            });
            Outcome::Succeeded(String::new())
        });
        self.operator.answer(&pod, &call, outcome, &self.server);
        true
    }

    /// Lets the `index`th request to a broker arrive there, or its answer come back. Returns whether there was one.
    pub fn step_broker_request(&mut self, index: usize, is_answer_lost: bool) -> bool {
        let Operator { core, broker_requests, .. } = &mut self.operator;
        self.brokers.step_request(index, is_answer_lost, broker_requests, core, self.server.now, &mut self.journal)
    }

    /// Lets Vault answer the oldest poll. Returns whether there was one.
    fn step_vault_poll(&mut self) -> bool {
        let Some(poll) = self.operator.vault_polls.pop_front() else { return false };
        self.vault.answer(poll, &mut self.operator.core, self.server.now);
        true
    }

    /// Moves every pod and PVC one step on, and collects garbage.
    pub fn step_pods(&mut self) {
        for key in self.server.keys(Kind::Pod) {
            self.step_pod(&key);
        }
        self.server.collect_garbage();
    }

    /// Moves one pod one step on, towards being ready, finished or gone.
    pub fn step_pod(&mut self, key: &Key) {
        if self.workers.finish(&mut self.server, key) {
            return;
        }
        let is_starting = |pod: &Value| pod["status"]["podIP"].is_string() && !is_ready(pod) && !is_terminating(pod);
        if self.server.get(key).is_some_and(|pod| is_starting(pod) && (self.crashes)(&self.server, pod)) {
            kubelet::crash(&mut self.server, key);
        } else {
            kubelet::step(&mut self.server, key);
        }
    }

    /// Tells the operator what its agents say now.
    pub fn poll_agents(&mut self) {
        self.operator.poll_agents(&mut self.engines, &mut self.workers, &self.server);
    }

    /// Runs without faults or delays until nothing happens any more.
    pub fn settle(&mut self) -> anyhow::Result<()> {
        self.settle_with(|_, _| Ok(()))
    }

    /// Like [`Self::settle`]. `watch` is shown each write before it is made, and the world after each step.
    pub fn settle_with(
        &mut self,
        mut watch: impl FnMut(&Self, Option<&Write>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut last_change = self.server.now;
        let mut rounds = 0;
        loop {
            let version = self.server.version();
            let mut is_busy = false;
            self.operator.deliver_all(&mut self.server);
            self.poll_agents();
            loop {
                if let Some(write) = self.operator.next_write(0) {
                    watch(self, Some(write))?;
                }
                let has_stepped = if self.operator.is_fast() { self.step_fast() } else { self.step() };
                if !has_stepped {
                    break;
                }
                watch(self, None)?;
                is_busy = true;
            }
            self.step_pods();
            watch(self, None)?;
            rounds += 1;
            if rounds > 1_000 + 100 * self.server.len() {
                bail!(
                    "the operator never comes to rest; its last steps were {:?}",
                    &self.journal[self.journal.len().saturating_sub(6)..]
                );
            }
            if self.server.version() != version {
                last_change = self.server.now;
            } else if !is_busy {
                match self.operator.next_alarm().filter(|alarm| *alarm < last_change + HORIZON) {
                    Some(alarm) => self.server.now = alarm.max(self.server.now),
                    None => return Ok(()),
                }
            }
        }
    }

    /// Lets the operator take its next step. Returns whether it had one.
    fn step(&mut self) -> bool {
        self.write(0, false)
            || self.operator.plan(&self.server)
            || self.call(0, None)
            || self.step_broker_request(0, false)
            || self.step_vault_poll()
    }

    /// Like [`Self::step`], but the kubelet, the watches and the agents answer before the next reconcile.
    fn step_fast(&mut self) -> bool {
        if let Some(key) = self.operator.next_write(0).map(|write| write.key.clone()) {
            self.write(0, false);
            let mut version = None;
            while key.kind == Kind::Pod && version != Some(self.server.version()) {
                version = Some(self.server.version());
                self.step_pod(&key);
            }
            self.operator.deliver_all(&mut self.server);
            return true;
        }
        if self.call(0, None) {
            return true;
        }
        self.operator.poll_latest_agents(&mut self.engines, &mut self.workers, &self.server);
        self.operator.plan(&self.server) || self.step_broker_request(0, false) || self.step_vault_poll()
    }
}

fn settings(authority: &Authority, agent_image: &str, cluster_domain: &str) -> Settings {
    Settings {
        namespace: OPERATOR_NAMESPACE.into(),
        agent_image: agent_image.into(),
        cluster_domain: cluster_domain.into(),
        authority: authority.clone(),
        controllers: Family::ALL.into(),
        poll_period: POLL_PERIOD,
        prefers_plain_http: false,
        registries: Registries::default(),
        watched_namespaces: Default::default(),
        adopted_namespaces: Default::default(),
    }
}

/// None for a kind that no controller reads. An object that names no namespace is in `default`.
pub fn key_of(object: &Value) -> Option<Key> {
    let kind = Kind::of_manifest(object["apiVersion"].as_str()?, object["kind"].as_str()?)?;
    let namespace =
        if kind.is_namespaced() { object["metadata"]["namespace"].as_str().unwrap_or("default") } else { "" };
    Some(Key::new(kind, namespace, object["metadata"]["name"].as_str()?))
}
