//! The request to fill a component's volumes from a Backup.

use std::collections::BTreeMap;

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
/// The reason of that condition in a Cluster that has started empty, because its BackupRepo had no backup of it.
pub const NO_BACKUP: &str = "NoBackup";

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
    /// The VolumeSnapshots that the PVCs start from. The digest of a request names its Restore, so an empty list is
    /// left out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub snapshots: Vec<Snapshot>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub name: String,
    pub pod: String,
    pub volume: String,
}

/// What a restore in place needs of a Cluster. It is an annotation, so it holds even if the OpsRequest is lost.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct InPlaceRestore {
    pub ops_request: String,
    /// The components and shardings that must not run.
    pub stopped: Vec<String>,
    /// The requests for each target of the backup, by the name of the component or sharding.
    pub requests: BTreeMap<String, Vec<RestoreRequest>>,
}

impl InPlaceRestore {
    pub fn on(cluster: &dyn AnyObject) -> Option<Self> {
        cluster.annotation(annotation::IN_PLACE_RESTORE).map(|text| serde_json::from_str(text).unwrap_or_default())
    }
}

impl RestoreRequest {
    /// The request in an object's annotation, if there is one.
    pub fn on(object: &dyn AnyObject) -> Option<Self> {
        // A request that cannot be parsed still blocks its PVC, and its Restore says that the Backup is missing.
        object.annotation(annotation::RESTORE_REQUEST).map(|text| serde_json::from_str(text).unwrap_or_default())
    }

    /// The VolumeSnapshot that the PVC of this volume claim template starts from, once the request is for one pod.
    pub fn snapshot_of(&self, volume: &str) -> Option<&str> {
        let fits = |snapshot: &&Snapshot| {
            snapshot.volume == volume && self.pods.first().is_none_or(|pod| *pod == snapshot.pod)
        };
        self.snapshots.iter().find(fits).map(|snapshot| snapshot.name.as_str())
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
