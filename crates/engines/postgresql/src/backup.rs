//! Base backups and the WAL archive.

use ashlar_engine_kit::{backup::BackupMethods, definitions::PRIMARY};

pub const METHODS: BackupMethods = BackupMethods {
    driver: crate::NAME,
    definitions: r"^postgresql-\d+-\d+\.\d+\.\d+$",
    // A standby's backup may lack commits that were acknowledged before the backup was requested.
    role: PRIMARY,
    fallback_role: "",
    full: "pg-basebackup",
    continuous: Some("archive-wal"),
    verify: &["pg_dumpall", "--username=ashlar_agent", "--no-sync", "--file=/dev/null"],
};
