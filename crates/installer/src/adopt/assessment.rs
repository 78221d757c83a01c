//! What an adoption would carry over, and what prevents it. A dry run of the adoption in the model finds that out.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ashlar_api::{ObjectName, Wait, keys::label, operations::OpsPhase};
use ashlar_client::text::count;
use ashlar_model::World;
use ashlar_planner::{Key, Kind};
use jiff::Timestamp;
use kube::{Client, api::DynamicObject};
use serde::{Deserialize, Serialize};

use super::effects::{self, Effect};
use super::inventory::{Inventory, MANAGER, label, status_writers};
use super::{accounts, crds, handover, kubeblocks::KubeBlocks};
use crate::installation::Installation;

#[derive(Default, Serialize)]
pub struct Assessment {
    /// Whether the adoption has been carried out.
    pub adopted: bool,
    clusters: Vec<AdoptedCluster>,
    /// How many objects of each kind.
    objects: BTreeMap<String, usize>,
    /// What changes, or does not carry over.
    pub notes: Vec<String>,
    /// What prevents the adoption.
    pub obstacles: Vec<String>,
}

#[derive(Serialize)]
struct AdoptedCluster {
    object: ObjectName,
    definitions: BTreeSet<String>,
    pods: usize,
    volumes: usize,
}

impl Assessment {
    pub(super) async fn of(
        client: &Client,
        inventory: &Inventory,
        kubeblocks: &KubeBlocks,
        installation: &Installation<'_>,
    ) -> Result<Self> {
        let mut assessment =
            Self { obstacles: kubeblocks.conflicts(client, &inventory.only).await?, ..Self::default() };
        crds::examine(client, &installation.crds, &mut assessment).await?;
        assessment.list(inventory, &installation.values.watch_namespaces);
        for (backup, _) in accounts::secrets(inventory, kubeblocks).iter().filter(|(_, secret)| secret.is_none()) {
            assessment.notes.push(format!(
                "{backup}: KubeBlocks' key does not decrypt its passwords, so a restore needs each as a secretRef"
            ));
        }
        assessment.dry_run(inventory, &installation.values.cluster_domain)?;
        Ok(assessment)
    }

    /// Counts the objects, and notes those that KubeBlocks is still working on or that Ashlar cannot use.
    fn list(&mut self, inventory: &Inventory, watched: &[String]) {
        let empty =
            |key: &Key| AdoptedCluster { object: key.object_name(), definitions: BTreeSet::new(), pods: 0, volumes: 0 };
        let mut clusters = BTreeMap::from_iter(inventory.clusters().map(|(key, _)| (key.clone(), empty(key))));
        for (key, object) in inventory.objects.iter().filter(|(key, _)| inventory.includes(key)) {
            if ashlar_planner::is_served(key.kind) && label(object, label::PART).is_empty() {
                *self.objects.entry(key.kind.to_string()).or_default() += 1;
            }
            if !status_writers(object).any(|writer| writer == MANAGER) || clusters.contains_key(key) {
                self.obstacles.extend(unfinished_work(key.kind, object).map(|cause| format!("{key}: {cause}")));
                self.notes.extend(loss(key.kind, object).map(|loss| format!("{key}: {loss}")));
            }
            let Some(cluster) = clusters.get_mut(&Inventory::cluster_of(key, object)) else { continue };
            match key.kind {
                Kind::Cluster if !watched.is_empty() && !watched.contains(&key.namespace) => {
                    self.obstacles.push(format!("{key}: watchNamespaces leaves it out, so no operator would run it"));
                }
                Kind::Component => {
                    cluster.definitions.extend(object.data["spec"]["compDef"].as_str().map(String::from))
                }
                Kind::Pod if !label(object, label::SET).is_empty() => cluster.pods += 1,
                Kind::PersistentVolumeClaim => cluster.volumes += 1,
                _ => {}
            }
        }
        self.clusters = clusters.into_values().collect();
    }

    /// Hands the objects over in the model, and records what the operator then does to each Cluster.
    fn dry_run(&mut self, inventory: &Inventory, cluster_domain: &str) -> Result<()> {
        let mut world = World::new(Timestamp::now(), cluster_domain)?;
        for (key, object) in &inventory.objects {
            let mut object =
                if inventory.includes(key) { handover::edited(inventory, key, object) } else { object.clone() };
            object.metadata.managed_fields = None;
            world.server.put(key, serde_json::to_value(object)?);
        }
        world.settle()?;
        let clusters = BTreeSet::from_iter(inventory.clusters().map(|(key, _)| key));
        let is_adopted = |key: &Key, object: &DynamicObject| clusters.contains(&Inventory::cluster_of(key, object));
        for effect in effects::of(&world, &inventory.objects, is_adopted) {
            match effect {
                Effect::Harm(line) => self.obstacles.push(line),
                Effect::Change(line) => self.notes.push(line),
            }
        }
        for key in clusters {
            let waits =
                world.server.get(key).and_then(|cluster| Vec::<Wait>::deserialize(&cluster["status"]["waits"]).ok());
            if let Some(wait) = waits.iter().flatten().next() {
                self.obstacles.push(format!("{key}: it would wait for {wait}"));
            }
        }
        Ok(())
    }

    pub fn describe(&self) -> String {
        let cluster = |AdoptedCluster { object, definitions, pods, volumes }: &AdoptedCluster| {
            let definitions = Vec::from_iter(definitions.iter().cloned()).join(", ");
            format!("{object} on {definitions}, with {} and {}", count(*pods, "pod"), count(*volumes, "volume"))
        };
        let kinds = Vec::from_iter(self.objects.iter().map(|(kind, number)| format!("{number} {kind}"))).join(", ");
        let mut carried = Vec::from_iter(self.clusters.iter().map(cluster));
        if !kinds.is_empty() {
            carried.push(kinds);
        }
        let mut text = sections([
            ("Carries over", &carried),
            ("Changes, or does not carry over", &self.notes),
            ("In the way", &self.obstacles),
        ]);
        text += &match (self.adopted, self.obstacles.is_empty()) {
            (true, _) => format!("Ashlar has taken over {}.\n", count(self.clusters.len(), "Cluster")),
            (false, true) => "Nothing is in the way, and no pod would restart. Nothing was changed.\n".into(),
            (false, false) => "Nothing was taken over.\n".into(),
        };
        ashlar_client::screen::printable(&text)
    }
}

/// Each list that is not empty, under its heading.
pub(super) fn sections(lists: [(&str, &[String]); 3]) -> String {
    let mut text = String::new();
    for (heading, lines) in lists.into_iter().filter(|(_, lines)| !lines.is_empty()) {
        text += &format!("{heading}:\n");
        text.extend(lines.iter().map(|line| format!("  {line}\n")));
    }
    text
}

/// Describes the work that KubeBlocks has not finished on the object, if there is any.
fn unfinished_work(kind: Kind, object: &DynamicObject) -> Option<String> {
    let status = &object.data["status"];
    let phase = status["phase"].as_str().or(status["state"].as_str()).unwrap_or("new");
    if ashlar_planner::is_served(kind) && object.metadata.deletion_timestamp.is_some() {
        return Some("it is being deleted. Let KubeBlocks finish that.".into());
    }
    let is_settled = match kind {
        Kind::Cluster => matches!(phase, "Running" | "Stopped"),
        Kind::OpsRequest => OpsPhase::deserialize(&status["phase"]).is_ok_and(OpsPhase::is_final),
        Kind::Rollout => phase == "Succeed",
        Kind::Backup => matches!(phase, "Completed" | "Failed") || label(object, label::BACKUP_TYPE) == "Continuous",
        Kind::Restore => matches!(phase, "Completed" | "Failed" | "AsDataSource"),
        _ => true,
    };
    (!is_settled).then(|| format!("it is {phase}. Let KubeBlocks finish, or undo the change."))
}

/// Why Ashlar cannot restore from a Backup, if it cannot.
fn loss(kind: Kind, object: &DynamicObject) -> Option<&'static str> {
    let has = |field| object.data["status"].get(field).is_some_and(|value| value != "");
    match kind {
        Kind::Backup if has("kopiaRepoPath") => Some("it is in a Kopia repository, which Ashlar cannot restore from"),
        Kind::Backup if has("encryptionConfig") => Some("KubeBlocks has encrypted it, and Ashlar cannot restore it"),
        Kind::Backup if has("volumeSnapshots") => Some("it is a volume snapshot, which Ashlar cannot restore"),
        _ => None,
    }
}
