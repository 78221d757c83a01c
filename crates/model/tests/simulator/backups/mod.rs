//! Backups, their retention and every kind of deletion.

mod cases;
mod faults;
mod restoring;
mod tenants;

use std::collections::BTreeMap;

use anyhow::Result;
use ashlar_api::keys::label;
use ashlar_model::World;
use ashlar_planner::{Key, Kind};
use ashlar_protocol::pod::IMAGE_AGENT_PATH;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

const API: &str = "dataprotection.kubeblocks.io/v1alpha1";
pub const POLICY: &str = "db-main-backup-policy";
pub const SCHEDULE: &str = "db-main-backup-schedule";

/// A world with the definitions and a BackupRepo, in which nothing has been reconciled yet.
pub fn new_world() -> Result<World> {
    let mut world = World::new(Timestamp::from_second(1_800_000_000)?, "cluster.local")?;
    world.workers.archives = true;
    let text = include_str!("definitions.yaml").replace("IMAGE_AGENT_PATH", IMAGE_AGENT_PATH);
    serde_saphyr::from_multiple::<Value>(&text)?.iter().try_for_each(|manifest| world.apply(manifest).map(drop))?;
    Ok(world)
}

/// The Cluster `db`, with `backup` as its `spec.backup`.
pub fn cluster(backup: Value) -> Value {
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let templates = json!([{"name": "data", "spec": claim}]);
    let main = json!({"name": "main", "componentDef": "ledger-1", "replicas": 1, "volumeClaimTemplates": templates});
    let mut spec = json!({"terminationPolicy": "Delete", "componentSpecs": [main]});
    json_patch::merge(&mut spec, &json!({"backup": backup}));
    json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "Cluster", "metadata": {"name": "db"}, "spec": spec})
}

pub fn with_log() -> Value {
    json!({"enabled": true, "method": "full", "pitrEnabled": true})
}

/// A Backup that expires after an hour.
pub fn backup(name: &str) -> Value {
    let spec = json!({"backupPolicyName": POLICY, "backupMethod": "full", "retentionPeriod": "1h"});
    json!({"apiVersion": API, "kind": "Backup", "metadata": {"name": name}, "spec": spec})
}

pub fn is_log(backup: &Value) -> bool {
    backup["metadata"]["labels"][label::BACKUP_TYPE] == "Continuous"
}

pub fn condition<'a>(object: &'a Value, name: &str) -> &'a Value {
    let mut all = object["status"]["conditions"].as_array().into_iter().flatten();
    all.find(|it| it["type"] == name).unwrap_or(&Value::Null)
}

pub fn repo() -> Key {
    Key::new(Kind::BackupRepo, "", "main")
}

pub fn pass_hours(world: &mut World, hours: i64) -> Result<()> {
    world.server.now += SignedDuration::from_hours(hours);
    world.settle()
}

pub fn files(secret: &Value) -> BTreeMap<String, String> {
    let text = |value: &Value| String::from_utf8(BASE64_STANDARD.decode(value.as_str()?).ok()?).ok();
    let all = secret["data"].as_object().into_iter().flatten();
    all.filter_map(|(name, value)| Some((name.clone(), text(value)?))).collect()
}

/// Settles, and returns the namespace and the files of each Secret that is written meanwhile.
pub fn secrets_made(world: &mut World) -> Result<Vec<(String, BTreeMap<String, String>)>> {
    let mut all = Vec::new();
    world.settle_with(|_, write| {
        let secret = write.filter(|write| write.key.kind == Kind::Secret);
        all.extend(secret.map(|write| (write.key.namespace.clone(), files(&write.body))));
        Ok(())
    })?;
    Ok(all)
}
