//! A Cluster's operations and backups, newest first.

use std::cmp::Reverse;

use ashlar_api::Wait;
use ashlar_api::backup::{Backup, BackupPhase};
use ashlar_api::keys::label;
use ashlar_api::operations::{OpsPhase, OpsRequest, OpsType};
use ashlar_planner::AnyObject;
use jiff::Timestamp;
use serde::Serialize;

use super::Health;

/// An OpsRequest, as users see it.
#[derive(Serialize)]
pub struct Operation {
    pub name: String,
    pub r#type: OpsType,
    pub phase: OpsPhase,
    /// Such as `1/3`.
    pub progress: String,
    /// What the request waits for, or why it ended without success.
    pub cause: Option<Wait>,
    pub created: Option<Timestamp>,
}

/// A Backup, as users see it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupSummary {
    pub name: String,
    pub method: String,
    pub phase: BackupPhase,
    /// Whether it is a WAL or binlog archive.
    pub is_continuous: bool,
    pub size: String,
    pub message: String,
    pub created: Option<Timestamp>,
    pub recovery_windows: Vec<Window>,
}

/// A span of time in which point-in-time recovery is possible.
#[derive(Clone, Copy, Serialize)]
pub struct Window {
    pub start: Timestamp,
    pub end: Timestamp,
}

fn created(object: &dyn AnyObject) -> Option<Timestamp> {
    object.metadata().creation_timestamp.as_ref().map(|time| time.0)
}

/// The Cluster's requests, with the unfinished ones first.
pub fn operations(requests: &[OpsRequest], cluster: &str) -> Vec<Operation> {
    let operation = |request: &OpsRequest| Operation {
        name: request.name().into(),
        r#type: request.spec.r#type,
        phase: request.phase(),
        progress: request.status.as_ref().map(|status| status.progress.replace("-/-", "")).unwrap_or_default(),
        cause: crate::why::waits_of_request(request).into_iter().next(),
        created: created(request),
    };
    let mut all = Vec::from_iter(requests.iter().filter(|request| request.spec.cluster_name == cluster).map(operation));
    all.sort_by_key(|operation| (operation.phase.is_final(), Reverse(operation.created)));
    all
}

pub fn is_continuous(backup: &Backup) -> bool {
    backup.label(label::BACKUP_TYPE) == "Continuous"
}

pub fn windows(backup: &Backup) -> Vec<Window> {
    let ranges = backup.status.iter().flat_map(|status| &status.recovery_windows);
    ranges.filter_map(|range| Some(Window { start: range.start.as_ref()?.0, end: range.end.as_ref()?.0 })).collect()
}

pub fn backups(backups: &[Backup]) -> Vec<BackupSummary> {
    let summary = |backup: &Backup| {
        let status = backup.status.clone().unwrap_or_default();
        BackupSummary {
            name: backup.name().into(),
            method: backup.spec.backup_method.clone(),
            phase: backup.phase(),
            is_continuous: is_continuous(backup),
            size: status.total_size,
            message: status.waits.first().map_or(status.failure_reason, crate::why::text::one_line),
            // An imported Backup is a new object, so its creation time says nothing about its data.
            created: status.start_timestamp.map(|time| time.0).or(created(backup)),
            recovery_windows: windows(backup),
        }
    };
    let mut all = Vec::from_iter(backups.iter().map(summary));
    all.sort_by_key(|summary| Reverse(summary.created));
    all
}

impl Operation {
    /// The cause in one line. It names the awaited object, unless that is the request itself.
    pub fn remark(&self) -> Option<String> {
        let cause = self.cause.as_ref()?;
        Some(if cause.object.name == self.name { cause.message.clone() } else { crate::why::text::one_line(cause) })
    }

    pub fn health(&self) -> Health {
        match self.phase {
            OpsPhase::Succeed => Health::Healthy,
            OpsPhase::Failed => Health::Attention,
            OpsPhase::Aborted | OpsPhase::Cancelled => Health::Stopped,
            _ => Health::Busy,
        }
    }
}

impl BackupSummary {
    pub fn rounded_size(&self) -> String {
        self.size.parse().map_or(self.size.clone(), |bytes| indicatif::HumanBytes(bytes).to_string())
    }

    pub fn health(&self) -> Health {
        match self.phase {
            BackupPhase::Failed => Health::Attention,
            BackupPhase::Completed => Health::Healthy,
            BackupPhase::Running if self.is_continuous && self.message.is_empty() => Health::Healthy,
            _ => Health::Busy,
        }
    }
}
