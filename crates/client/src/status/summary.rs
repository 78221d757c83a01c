//! A Cluster's status in one row, for lists.

use ashlar_api::{Cluster, Phase, Wait};
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

/// Sorts by urgency, the most urgent first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Health {
    /// It will not recover by itself, or has taken too long.
    Attention,
    Busy,
    #[serde(rename = "well")]
    #[strum(serialize = "well")]
    Healthy,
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
    /// The wait that is closest to the root cause.
    pub cause: Option<Wait>,
    /// Why scheduled backups do not work, if they do not.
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
        let backups = status
            .iter()
            .flat_map(|status| &status.conditions)
            .find(|condition| condition.type_ == "Backup" && condition.status != "True");
        let health = if backups.is_some() || matches!(phase, Some(Phase::Failed | Phase::Abnormal)) {
            Health::Attention
        } else if let Some(health) = waits.iter().map(Health::of_wait).min() {
            health
        } else if phase == Some(Phase::Stopped) {
            Health::Stopped
        } else {
            Health::Healthy
        };
        let first = super::component_names(cluster).first().and_then(|name| super::component_status(cluster, name));
        let engine =
            Some(&cluster.spec.cluster_def).filter(|name| !name.is_empty()).or(first.map(|status| &status.comp_def));
        Self {
            namespace: cluster.namespace().unwrap_or_default(),
            name: cluster.name_any(),
            engine: engine.cloned().unwrap_or_default(),
            version: first.map(|status| status.service_version.clone()).unwrap_or_default(),
            phase: phase.map_or("New".into(), |phase| phase.to_string()),
            health,
            cause: waits.into_iter().next(),
            backup_trouble: backups.map(|condition| condition.message.clone()),
            created: cluster.creation_timestamp().map(|time| time.0),
        }
    }

    /// One line on what the Cluster waits for, or else on its backups. It is empty if nothing is wrong.
    pub fn trouble(&self) -> String {
        let backups =
            || self.backup_trouble.as_ref().map(|text| format!("Backups: {}", text.lines().next().unwrap_or_default()));
        self.cause.as_ref().map(crate::why::text::one_line).or_else(backups).unwrap_or_default()
    }
}
