//! Base backups and the WAL archive.

use ashlar_engine_kit::backup::{BackupMethods, Snapshots};

pub const METHODS: BackupMethods = BackupMethods {
    has_primary: true,
    incremental: Some("pg-basebackup-inc"),
    continuous: Some("archive-wal"),
    snapshots: Snapshots::AtAnyTime,
    in_place_with: Some(&[]),
    copies_databases: true,
    verify: &["pg_dumpall", "--username=ashlar_agent", "--no-sync", "--file=/dev/null"],
    ..BackupMethods::new(crate::NAME, r"^postgresql-\d+-\d+\.\d+\.\d+$", "pg-basebackup")
};
