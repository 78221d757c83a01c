//! The record of who leads, for engines without a consensus of their own.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::Required;

api_enums! {
    /// What a commit waits for while there are two or more replicas.
    #[derive(Default, strum::EnumString)]
    #[strum(ascii_case_insensitive)]
    pub enum Durability {
        /// A standby, as long as there is one.
        #[default]
        Preferred,
        /// A standby, even if there is none.
        Required,
        Asynchronous,
    }

    #[derive(Default)]
    pub enum FailoverStage {
        Serving,
        /// The primary is letting its replicas catch up, to hand over.
        #[serde(rename = "Yielding")]
        #[strum(serialize = "Yielding")]
        SwitchingOver,
        #[default]
        Electing,
    }
}

api_structs! {
    /// It changes only by compare-and-swap, and members learn of a change only once it is stored.
    pub struct FailoverRecord {
        pub epoch: i64,
        pub revision: i64,
        /// The epoch in which the database was last created empty, if that is known.
        #[serde(default)]
        #[serde(rename = "foundedIn")]
        pub bootstrap_epoch: i64,
        pub stage: FailoverStage,
        /// When the stage began. No decision depends on it.
        pub since: Option<Time>,
        /// During an election, the last one.
        pub primary: Option<ReplicaRecord>,
        /// The replicas that can succeed it. No other can acknowledge a commit.
        pub standbys: Vec<ReplicaRecord>,
        pub synchronous: bool,
        /// Every acknowledged write is on one of the standbys.
        #[serde(rename = "covered")]
        pub standbys_in_sync: bool,
        /// The pod that is to win, if it has all that is needed.
        pub successor: String,
        /// The successor wins whatever it has.
        pub forced: bool,
    }

    pub struct ReplicaRecord {
        pub pod: Required<String>,
        /// Names the pod's data. With any other, it does not hold the seat.
        #[serde(rename = "copy")]
        pub data_id: String,
        /// The primary has been told to shut it out.
        pub leaving: bool,
    }

    pub struct ReplicationStatus {
        /// Empty during an election.
        pub primary: String,
        /// The replicas of which each commit waits for one. Empty while commits wait for none.
        pub synchronous: Vec<String>,
        /// How old each attached replica's data is, rounded down to 0, 5, 15, 60, 300, 900 or 3600.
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
