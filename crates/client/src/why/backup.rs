//! Backups, Restores, BackupRepos, BackupSchedules and Rollouts. Their own status names the root cause.

use anyhow::Result;
use ashlar_api::{Reason, Wait};
use ashlar_planner::{Key, Kind};
use kube::Client;
use serde::Deserialize;

use crate::api_error::explain;
use crate::stored;

pub const KINDS: [Kind; 5] = [Kind::Backup, Kind::Restore, Kind::BackupRepo, Kind::BackupSchedule, Kind::Rollout];

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Status {
    #[serde(alias = "state")]
    phase: Option<String>,
    waits: Vec<Wait>,
    failure_reason: String,
}

/// The object's phase and waits. A failed Backup waits for nothing, so its failure is returned as a wait.
pub async fn get(client: &Client, key: &Key) -> Result<Option<(Option<String>, Vec<Wait>)>> {
    let api = stored::api(client, key.kind, &key.namespace);
    let Some(object) = api.get_opt(&key.name).await.map_err(explain)? else { return Ok(None) };
    let Status { phase, mut waits, failure_reason } = Status::deserialize(&object.data["status"]).unwrap_or_default();
    if key.kind == Kind::Backup && !failure_reason.is_empty() {
        let reason = Reason::BackupFailed;
        let object = key.object_name();
        waits.insert(0, Wait { reason, object, message: failure_reason, ..Default::default() });
    }
    if phase.is_none() {
        waits.push(super::unseen_change(key.object_name()));
    }
    Ok(Some((phase, waits)))
}
