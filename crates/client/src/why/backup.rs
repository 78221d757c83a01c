//! Backups, Restores, BackupRepos, BackupSchedules and Rollouts, whose status has the cause itself.

use anyhow::Result;
use ashlar_api::{Reason, Wait};
use ashlar_planner::{Key, Kind};
use kube::{Api, Client, api::DynamicObject};
use serde::Deserialize;

use crate::api_error::explain;

pub const KINDS: [Kind; 5] = [Kind::Backup, Kind::Restore, Kind::BackupRepo, Kind::BackupSchedule, Kind::Rollout];

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Status {
    #[serde(alias = "state")]
    phase: Option<String>,
    waits: Vec<Wait>,
    failure_reason: String,
}

/// The phase and the waits. A Backup that has failed waits for nothing, but its cause is what the user asks about.
pub async fn get(client: &Client, key: &Key) -> Result<Option<(Option<String>, Vec<Wait>)>> {
    let api = match key.kind.is_namespaced() {
        true => Api::<DynamicObject>::namespaced_with(client.clone(), &key.namespace, &key.kind.resource()),
        false => Api::all_with(client.clone(), &key.kind.resource()),
    };
    let Some(object) = api.get_opt(&key.name).await.map_err(explain)? else { return Ok(None) };
    let Status { phase, mut waits, failure_reason } = Status::deserialize(&object.data["status"]).unwrap_or_default();
    if key.kind == Kind::Backup && !failure_reason.is_empty() {
        let reason = Reason::BackupFailed;
        let object = key.object_name();
        waits.insert(0, Wait { reason, object, message: failure_reason, ..Default::default() });
    }
    waits.extend(phase.is_none().then(|| super::unseen_change(key.object_name())));
    Ok(Some((phase, waits)))
}
