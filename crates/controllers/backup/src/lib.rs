//! The controllers of Backups, Restores, their schedules and their repositories.
//!
//! | Module | Purpose |
//! |---|---|
//! | `backup`, `restore`, `repository`, `schedule` | One controller each |
//! | `definitions` | Validates ActionSets, BackupPolicies and their templates |
//! | `worker` | The pods that move the data |
//! | `storage` | How a worker reaches a BackupRepo's store |
//! | `catalog` | Queries about existing Backups: health, paths, recovery windows and the newest data |
//! | `cluster_spec` | The copy of a Cluster's settings that a Backup stores |
//!
//! Besides the controllers, the crate exports only queries, such as which Backups a restore reads ([`Source`]). Other
//! crates change backups only through API objects.

mod backup;
mod catalog;
mod cluster_spec;
mod controllers;
mod definitions;
mod repository;
mod restore;
mod schedule;
mod scopes;
mod step;
mod storage;
mod time;
mod worker;

pub use self::{
    backup::{is_file_deletion_undecided, is_wiped_with, unfinished_archive},
    catalog::{
        choice::{Choice, NoChoice},
        is_archived, is_continuous, is_selective, is_snapshot,
    },
    cluster_spec::{recorded::RecordedCluster, restored_cluster},
    controllers::*,
    definitions::{find_method, is_method_supported, method_action_set},
    restore::{
        Source,
        replica::{check_replica_restores, replica_restore_request},
    },
    step::Stop,
};
