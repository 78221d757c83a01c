//! What has been done to a Cluster: its operations and its backups, newest first.

use std::cmp::Reverse;

use ashlar_api::Wait;
use ashlar_api::backup::{Backup, BackupPhase};
use ashlar_api::keys::label;
use ashlar_api::operations::{OpsPhase, OpsRequest, OpsType};
use ashlar_planner::AnyObject;
use jiff::Timestamp;
use serde::Serialize;

use super::Health;

#[derive(Serialize)]
pub struct Operation {
    pub name: String,
    pub r#type: OpsType,
    pub phase: OpsPhase,
    /// Such as `1/3`.
    pub progress: String,
    /// What it waits for, or why it has ended without success.
    pub cause: Option<Wait>,
    pub created: Option<Timestamp>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Copy {
    pub name: String,
    pub method: String,
    pub phase: BackupPhase,
    /// It archives the log.
    pub is_continuous: bool,
    pub size: String,
    pub message: String,
    pub created: Option<Timestamp>,
    pub recovery_windows: Vec<Window>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Window {
    pub start: Timestamp,
    pub end: Timestamp,
}

fn created(object: &dyn AnyObject) -> Option<Timestamp> {
    object.metadata().creation_timestamp.as_ref().map(|time| time.0)
}

pub fn operations(requests: &[OpsRequest], cluster: &str) -> Vec<Operation> {
    let operation = |request: &OpsRequest| Operation {
        name: request.name().into(),
        r#type: request.spec.r#type,
        phase: request.phase(),
        progress: request.status.as_ref().map(|status| status.progress.replace("-/-", "")).unwrap_or_default(),
        cause: crate::why::waits_of_request(request).into_iter().next(),
        created: created(request),
    };
    let mut all = Vec::from_iter(requests.iter().filter(|it| it.spec.cluster_name == cluster).map(operation));
    all.sort_by_key(|operation| (operation.phase.is_final(), Reverse(operation.created)));
    all
}

pub fn is_continuous(backup: &Backup) -> bool {
    backup.label(label::BACKUP_TYPE) == "Continuous"
}

pub fn windows(backup: &Backup) -> Vec<Window> {
    let ranges = backup.status.iter().flat_map(|status| &status.recovery_windows);
    ranges.filter_map(|it| Some(Window { start: it.start.as_ref()?.0, end: it.end.as_ref()?.0 })).collect()
}

pub fn backups(backups: &[Backup]) -> Vec<Copy> {
    let copy = |backup: &Backup| {
        let status = backup.status.clone().unwrap_or_default();
        Copy {
            name: backup.name().into(),
            method: backup.spec.backup_method.clone(),
            phase: backup.phase(),
            is_continuous: is_continuous(backup),
            size: status.total_size,
            message: status.waits.first().map_or(status.failure_reason, crate::why::text::gist),
            // An import makes the object anew.
            created: status.start_timestamp.map(|time| time.0).or(created(backup)),
            recovery_windows: windows(backup),
        }
    };
    let mut all = Vec::from_iter(backups.iter().map(copy));
    all.sort_by_key(|copy| Reverse(copy.created));
    all
}

impl Operation {
    pub fn remark(&self) -> Option<String> {
        let cause = self.cause.as_ref()?;
        Some(if cause.object.name == self.name { cause.message.clone() } else { crate::why::text::gist(cause) })
    }

    pub fn health(&self) -> Health {
        match self.phase {
            OpsPhase::Succeed => Health::Well,
            OpsPhase::Failed => Health::Attention,
            OpsPhase::Aborted | OpsPhase::Cancelled => Health::Stopped,
            _ => Health::Busy,
        }
    }
}

impl Copy {
    pub fn rounded_size(&self) -> String {
        self.size.parse().map_or(self.size.clone(), |bytes| indicatif::HumanBytes(bytes).to_string())
    }

    pub fn health(&self) -> Health {
        match self.phase {
            BackupPhase::Failed => Health::Attention,
            BackupPhase::Completed => Health::Well,
            BackupPhase::Running if self.is_continuous && self.message.is_empty() => Health::Well,
            _ => Health::Busy,
        }
    }
}
