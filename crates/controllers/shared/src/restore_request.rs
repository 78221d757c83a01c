//! The request to fill a component's volumes from a Backup.

use ashlar_api::{
    backup::{BackupRef, RestoreSpec},
    keys::annotation,
    operations::NamedValue,
};
use ashlar_kinds::AnyObject;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::EnvVar;
use serde::{Deserialize, Serialize};

/// In place of a time: the latest point that the WAL or binlog archive reaches.
pub const LATEST: &str = "latest";

/// The condition of a Cluster that records the end of its restore.
pub const RESTORED: &str = "Restore";

/// A restore, as a Cluster or an OpsRequest hands it down to a component's pods and PVCs. A PVC keeps it as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RestoreRequest {
    pub namespace: String,
    pub name: String,
    pub time: String,
    pub target: String,
    /// The volume claim templates that are filled. Empty for a shard that the backup has nothing for.
    pub volumes: Vec<String>,
    /// The pods that were backed up, if each has its own files.
    pub pods: Vec<String>,
    pub is_for_first_pod: bool,
    pub inherits_passwords: bool,
    pub has_later_steps: bool,
    pub env: Vec<EnvVar>,
    pub parameters: Vec<NamedValue>,
}

impl RestoreRequest {
    /// The request in an object's annotation, if there is one.
    pub fn on(object: &dyn AnyObject) -> Option<Self> {
        // A request that cannot be parsed still blocks its PVC, and its Restore says that the Backup is missing.
        object.annotation(annotation::RESTORE_REQUEST).map(|text| serde_json::from_str(text).unwrap_or_default())
    }

    pub fn restore_spec(&self) -> RestoreSpec {
        RestoreSpec {
            backup: BackupRef {
                name: self.name.clone(),
                namespace: self.namespace.clone(),
                source_target_name: self.target.clone(),
            },
            restore_time: self.time.clone(),
            env: self.env.clone(),
            parameters: self.parameters.clone(),
            ..Default::default()
        }
    }

    /// The annotation's value on a PVC that this request has filled.
    pub fn receipt(&self, cluster_uid: &str) -> String {
        format!("{cluster_uid} {}/{} {}", self.namespace, self.name, self.time).trim_end().into()
    }

    /// Whether this request is for the Backup and the point in time that `desired` names.
    pub fn answers(&self, desired: &Self) -> bool {
        self.name == desired.name
            && (desired.namespace.is_empty() || self.namespace == desired.namespace)
            && parse_time(&self.time) == parse_time(&desired.time)
            && is_latest(&self.time) == is_latest(&desired.time)
    }

    pub fn text(&self) -> String {
        ashlar_kinds::json_of(self).to_string()
    }
}

pub fn is_latest(time: &str) -> bool {
    time.trim().eq_ignore_ascii_case(LATEST)
}

/// Parses RFC 3339, or the form that KubeBlocks' command line writes.
pub fn parse_time(text: &str) -> Option<Timestamp> {
    text.trim().parse().ok().or_else(|| Timestamp::strptime("%b %d,%Y %H:%M:%S UTC%z", text.trim()).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_zone() {
        let noon = "2026-03-01T12:00:00Z".parse().ok();
        for text in ["2026-03-01T12:00:00Z", " 2026-03-01 20:00:00+08\n", "Mar 01,2026 20:00:00 UTC+0800"] {
            assert_eq!(parse_time(text), noon, "{text}");
        }
        assert_eq!(["2026-03-01T12:00:00", "2026-03-01", "yesterday"].map(parse_time), [None; 3]);
    }
}
