//! Backups of a server's data file.

use ashlar_engine_kit::backup::{BackupMethods, Snapshots};

pub const REDIS: BackupMethods = data_file("redis", r"^redis-\d+-\d+\.\d+\.\d+$");
pub const REDIS_CLUSTER: BackupMethods = data_file("redis-cluster", r"^redis-cluster-\d+-\d+\.\d+\.\d+$");
pub const VALKEY: BackupMethods = data_file("valkey", r"^valkey-\d+(-\d+\.\d+\.\d+)?$");

const fn data_file(driver: &'static str, definitions: &'static str) -> BackupMethods {
    BackupMethods {
        has_primary: true,
        snapshots: Snapshots::AfterFlush,
        // Sentinels that remembered the last primary would have it overwrite the restored pod.
        in_place_with: Some(&["redis-sentinel-", "valkey-sentinel-"]),
        ..BackupMethods::new(driver, definitions, "datafile")
    }
}
