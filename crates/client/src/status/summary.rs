//! One line of the fleet.

use ashlar_api::{Cluster, Phase, Wait};
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

/// In the order in which a person should look.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Health {
    /// It will not get well by itself, or has taken too long.
    Attention,
    Busy,
    Well,
    Stopped,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub namespace: String,
    pub name: String,
    pub engine: String,
    pub version: String,
    pub phase: String,
    pub health: Health,
    /// Its deepest wait.
    pub cause: Option<Wait>,
    /// Why its scheduled backups are in trouble.
    pub backup_trouble: Option<String>,
    pub created: Option<Timestamp>,
}

impl Health {
    pub fn of_wait(wait: &Wait) -> Self {
        if wait.overdue || wait.reason.is_failure() || wait.reason.is_refusal() { Self::Attention } else { Self::Busy }
    }
}

impl Summary {
    pub fn of(cluster: &Cluster) -> Self {
        let waits = crate::why::waits_of(cluster);
        let status = cluster.status.as_ref();
        let phase = status.and_then(|status| status.phase);
        let backups =
            status.iter().flat_map(|it| &it.conditions).find(|it| it.type_ == "Backup" && it.status != "True");
        let health = match waits.iter().map(Health::of_wait).min() {
            _ if backups.is_some() || matches!(phase, Some(Phase::Failed | Phase::Abnormal)) => Health::Attention,
            Some(health) => health,
            None if phase == Some(Phase::Stopped) => Health::Stopped,
            None => Health::Well,
        };
        let first = super::member_names(cluster).first().and_then(|name| super::member_status(cluster, name));
        let engine = Some(&cluster.spec.cluster_def).filter(|it| !it.is_empty()).or(first.map(|it| &it.comp_def));
        Self {
            namespace: cluster.namespace().unwrap_or_default(),
            name: cluster.name_any(),
            engine: engine.cloned().unwrap_or_default(),
            version: first.map(|it| it.service_version.clone()).unwrap_or_default(),
            phase: phase.map_or("New".into(), |phase| phase.to_string()),
            health,
            cause: waits.into_iter().next(),
            backup_trouble: backups.map(|condition| condition.message.clone()),
            created: cluster.creation_timestamp().map(|time| time.0),
        }
    }

    pub fn trouble(&self) -> String {
        let backups =
            || self.backup_trouble.as_ref().map(|text| format!("Backups: {}", text.lines().next().unwrap_or_default()));
        self.cause.as_ref().map(crate::why::text::gist).or_else(backups).unwrap_or_default()
    }
}
