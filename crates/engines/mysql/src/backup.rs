//! Dumps and the binlog archive.

use ashlar_engine_kit::{
    backup::BackupMethods,
    definitions::{PRIMARY, SECONDARY},
};

pub const METHODS: BackupMethods = BackupMethods {
    driver: crate::NAME,
    definitions: r"^mysql-\d\.\d-\d+\.\d+\.\d+$",
    // A dump blocks changes of the schema, so a replica is preferred.
    role: SECONDARY,
    fallback_role: PRIMARY,
    full: "xtrabackup",
    continuous: Some("archive-binlog"),
    verify: &[],
};
