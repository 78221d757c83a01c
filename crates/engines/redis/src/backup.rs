//! Backups of a primary's data file.

use ashlar_engine_kit::{backup::BackupMethods, definitions::PRIMARY};

pub const REDIS: BackupMethods = data_file("redis", r"^redis-\d+-\d+\.\d+\.\d+$");
pub const REDIS_CLUSTER: BackupMethods = data_file("redis-cluster", r"^redis-cluster-\d+-\d+\.\d+\.\d+$");
pub const VALKEY: BackupMethods = data_file("valkey", r"^valkey-\d+(-\d+\.\d+\.\d+)?$");

const fn data_file(driver: &'static str, definitions: &'static str) -> BackupMethods {
    BackupMethods {
        driver,
        definitions,
        role: PRIMARY,
        fallback_role: "",
        full: "datafile",
        continuous: None,
        verify: &[],
    }
}
