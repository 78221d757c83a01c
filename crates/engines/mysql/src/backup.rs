//! Copies of the files, dumps, and the binlog archive.

use ashlar_engine_kit::backup::{BackupMethods, Snapshots};

pub const METHODS: BackupMethods = BackupMethods {
    has_primary: true,
    incremental: Some("xtrabackup-inc"),
    dump: Some("mysqldump"),
    continuous: Some("archive-binlog"),
    snapshots: Snapshots::AtAnyTime,
    in_place_with: Some(&[]),
    copies_databases: true,
    ..BackupMethods::new(crate::NAME, r"^mysql-\d\.\d-\d+\.\d+\.\d+$", "xtrabackup")
};
