//! The record of which replica is the primary, for engines that have no consensus of their own.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::Required;

api_enums! {
    /// What a commit waits for while there are two or more replicas.
    #[derive(Default, strum::EnumString)]
    #[strum(ascii_case_insensitive)]
    pub enum Durability {
        /// A commit waits for a standby as long as there is one.
        #[default]
        Preferred,
        /// A commit waits for a standby, even while there is none.
        Required,
        /// A commit waits for no standby, so a failover can lose it.
        Asynchronous,
    }

    #[derive(Default)]
    pub enum FailoverStage {
        /// A primary has been chosen, and takes writes.
        Serving,
        /// A switchover is under way: the primary lets its replicas catch up.
        #[serde(rename = "Yielding")]
        #[strum(serialize = "Yielding")]
        SwitchingOver,
        /// The operator is choosing a primary.
        #[default]
        Electing,
    }
}

api_structs! {
    /// The operator changes this record only by compare-and-swap, and tells replicas of a change only once it is
    /// stored.
    pub struct FailoverRecord {
        /// A number that grows with each election. Replicas refuse instructions from an earlier epoch.
        pub epoch: i64,
        /// A number that grows with each change to the record.
        pub revision: i64,
        /// The epoch in which the database was last bootstrapped empty, or 0 if that is not known.
        #[serde(default)]
        #[serde(rename = "foundedIn")]
        pub bootstrap_epoch: i64,
        /// Whether a primary is serving or being chosen.
        pub stage: FailoverStage,
        /// When the stage began.
        pub since: Option<Time>,
        /// The primary. During an election, the last primary.
        pub primary: Option<ReplicaRecord>,
        /// The replicas that can replace the primary. No other replica can acknowledge a commit.
        pub standbys: Vec<ReplicaRecord>,
        /// Whether commits wait for a standby.
        pub synchronous: bool,
        /// Whether every acknowledged write is on one of the standbys, so that a failover loses none.
        #[serde(rename = "covered")]
        pub standbys_in_sync: bool,
        /// The pod that is to become the primary, provided that it has every acknowledged write.
        pub successor: String,
        /// Whether `successor` is promoted whatever data it has.
        pub forced: bool,
    }

    /// A replica, with the identity of its data.
    pub struct ReplicaRecord {
        /// The pod's name.
        pub pod: Required<String>,
        /// The ID of the pod's data directory. A pod whose data has another ID does not count as this replica.
        #[serde(rename = "copy")]
        pub data_id: String,
        /// The primary has been told to disconnect this standby.
        pub leaving: bool,
    }

    pub struct ReplicationStatus {
        /// The name of the primary's pod. Empty during an election.
        pub primary: String,
        /// The standbys, one of which must acknowledge each commit. Empty while commits wait for none.
        pub synchronous: Vec<String>,
        /// How far each connected replica is behind the primary, rounded down to 0, 5, 15, 60, 300, 900 or 3600
        /// seconds.
        pub lag_seconds: BTreeMap<String, i64>,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_record_keeps_its_format() {
        for stage in ["Serving", "Yielding", "Electing"] {
            let stored = concat!(
                r#"{"epoch":3,"revision":7,"foundedIn":1,"stage":"STAGE","since":"2026-01-01T00:00:00Z","#,
                r#""primary":{"pod":"db-0","copy":"a"},"standbys":[{"pod":"db-1","copy":"b","leaving":true}],"#,
                r#""synchronous":true,"covered":true,"successor":"db-1","forced":true}"#,
            )
            .replace("STAGE", stage);
            let record: FailoverRecord = serde_json::from_str(&stored).unwrap();
            assert_eq!(serde_json::to_string(&record).unwrap(), stored);
            assert_eq!(record.stage.to_string(), stage);
        }
    }
}
