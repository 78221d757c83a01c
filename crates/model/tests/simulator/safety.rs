//! What must hold at every moment, whatever the faults.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use ashlar_api::keys::{annotation, label};
use ashlar_model::{Change, JournalEntry, World, is_ready, is_terminating};
use ashlar_planner::{Key, Kind, Verb, Write};
use serde_json::Value;

use crate::desired::Desired;

#[derive(Default)]
pub struct SafetyChecker {
    log_read: usize,
    journal_read: usize,
    /// For each PVC, the fewest replicas and shards in any spec that the operator may have seen while the PVC existed.
    claims: BTreeMap<String, (usize, usize)>,
    /// The same for a claim that appears now: the operator may still be acting on an earlier spec.
    least: Option<(usize, usize)>,
    most_shards: usize,
    /// The pods and the shards that the engine counts on, as its actions have told it.
    members: BTreeSet<String>,
    /// The pods and shards that have been seen before. The first pods and shards are members without any action.
    seen: BTreeSet<String>,
    /// The pods that the operator has taken down, and that have not been ready since.
    taken_down: BTreeSet<String>,
    has_been_stopped: bool,
    passwords: BTreeMap<String, Value>,
    /// The user has deleted the Cluster, so anything goes.
    pub is_deleted: bool,
}

fn label_of<'a>(object: &'a Value, name: &str) -> &'a str {
    object["metadata"]["labels"][name].as_str().unwrap_or_default()
}

/// The operator's ClusterRole allows every write that it has made.
pub fn check_permissions(world: &World) -> Result<()> {
    ensure!(world.forbidden_writes.is_empty(), "{:?}", world.forbidden_writes);
    Ok(())
}

impl SafetyChecker {
    pub fn note(&mut self, desired: Desired) {
        let lower = |least: &mut (usize, usize)| *least = (least.0.min(desired.replicas), least.1.min(desired.shards));
        self.claims.values_mut().for_each(lower);
        lower(self.least.get_or_insert((usize::MAX, usize::MAX)));
        self.most_shards = self.most_shards.max(desired.shards);
        self.has_been_stopped |= desired.is_stopped;
    }

    /// Called once the world has settled. From then on, earlier specs excuse no deletion.
    pub fn forget_earlier_specs(&mut self, desired: Desired) {
        self.claims.values_mut().for_each(|least| *least = (usize::MAX, usize::MAX));
        self.least = None;
        self.most_shards = 0;
        self.has_been_stopped = false;
        self.note(desired);
    }

    /// The operator may take a member down only while no other that it took down still is.
    pub fn before(&mut self, world: &World, write: &Write) -> Result<()> {
        let is_disruption = write.key.kind == Kind::Pod && matches!(write.verb, Verb::Delete | Verb::Update);
        let is_update = write.events.iter().any(|event| event.reason == "Updated");
        let expected = write.body.get("preconditions").unwrap_or(&write.body["metadata"]);
        let is_meant = |pod: &Value| {
            ["uid", "resourceVersion"]
                .iter()
                .all(|it| expected.get(it).is_none_or(|value| *value == pod["metadata"][it]))
        };
        let pod = world.server.get(&write.key).filter(|pod| is_disruption && is_ready(pod) && is_meant(pod));
        let Some(pod) = pod.filter(|_| !self.is_deleted && !self.has_been_stopped) else { return Ok(()) };
        let name = &write.key.name;
        let set = label_of(pod, label::SET);
        if !is_update {
            let is_shard_gone = !label_of(pod, label::SHARDING).is_empty() && !self.members.contains(set);
            ensure!(is_shard_gone || !self.members.contains(name), "{name} is deleted, and has not left");
            return Ok(());
        }
        let down =
            self.taken_down.iter().filter(|other| *other != name).find(|other| {
                other.rsplit_once('-').is_some_and(|(own, _)| own == set) && self.members.contains(*other)
            });
        ensure!(down.is_none(), "{name} is taken down while {down:?} still is");
        self.taken_down.insert(name.clone());
        Ok(())
    }

    pub fn after(&mut self, world: &World) -> Result<()> {
        check_permissions(world)?;
        for entry in &world.journal[std::mem::replace(&mut self.journal_read, world.journal.len())..] {
            let JournalEntry::Called { parameters, .. } = entry else { continue };
            for (name, value) in parameters {
                match name.as_str() {
                    "KB_JOIN_MEMBER_POD_NAME" | "KB_ADD_SHARD_NAME" => self.members.insert(value.clone()),
                    "KB_LEAVE_MEMBER_POD_NAME" | "KB_REMOVE_SHARD_NAME" => self.members.remove(value),
                    _ => continue,
                };
            }
        }
        let read = std::mem::replace(&mut self.log_read, world.server.log.len());
        world.server.log[read..].iter().try_for_each(|change| self.check_change(world, change))
    }

    fn check_change(&mut self, world: &World, Change { key, object, .. }: &Change) -> Result<()> {
        let name = &key.name;
        let status = &object["status"];
        match key.kind {
            Kind::Pod if is_ready(object) && status["resize"].is_null() => _ = self.taken_down.remove(name),
            Kind::InstanceSet if label_of(object, label::COMPONENT) != "proxy" => {
                let records = status["instanceStatus"].as_array().into_iter().flatten();
                let members =
                    records.filter(|record| record["membership"] == "Member").filter_map(|it| it["podName"].as_str());
                self.members.extend(members.map(String::from).filter(|pod| self.seen.insert(pod.clone())));
            }
            Kind::Component if !label_of(object, label::SHARDING).is_empty() => {
                let is_initial = object["metadata"]["annotations"][annotation::SHARD_STATE].is_null();
                if self.seen.insert(name.clone()) && is_initial {
                    self.members.insert(name.clone());
                }
            }
            Kind::PersistentVolumeClaim if is_terminating(object) => return self.check_deleted_claim(name, object),
            Kind::PersistentVolumeClaim => {
                _ = self.claims.entry(name.clone()).or_insert(self.least.unwrap_or_default())
            }
            Kind::Secret
                if name.ends_with("admin")
                    && world.server.get(&Key::new(Kind::Secret, "default", "mine")).is_none() =>
            {
                let first = self.passwords.entry(name.clone()).or_insert_with(|| object["data"].clone());
                ensure!(*first == object["data"] || self.is_deleted, "the generated password in {name} has changed");
            }
            Kind::Cluster | Kind::Component if !status["phase"].is_null() => {
                let has_reason = status["waits"][0]["message"].as_str().is_some_and(|message| !message.is_empty());
                ensure!(
                    has_reason || status["phase"] == "Running" || status["phase"] == "Stopped",
                    "{key} is {} for no reason",
                    status["phase"]
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn check_deleted_claim(&mut self, name: &str, claim: &Value) -> Result<()> {
        let Some((replicas, shards)) = self.claims.remove(name).filter(|_| !self.is_deleted) else { return Ok(()) };
        let pod = label_of(claim, label::POD);
        let set = label_of(claim, label::SET);
        let ordinal: usize = pod.rsplit('-').next().unwrap_or_default().parse()?;
        let is_scaled_in = ordinal >= replicas && !self.members.contains(pod);
        let is_shard_gone = shards < self.most_shards && !self.members.contains(set);
        ensure!(is_scaled_in || is_shard_gone, "claim {name} is deleted, and the spec or the engine still needs it");
        self.members.remove(pod);
        Ok(())
    }
}
