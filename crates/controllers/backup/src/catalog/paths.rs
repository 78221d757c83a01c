//! Where a backup's files are in its repository.

use ashlar_api::{
    backup::{Backup, BackupStatus, SelectedTarget},
    ops_definition::PodChoice,
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::backup::env;
use ashlar_shared::pods::literal;
use k8s_openapi::api::core::v1::EnvVar;

use super::original_uid;

/// The path of one pod's files within the backup's folder.
pub fn relative_path(status: &BackupStatus, target: &SelectedTarget, pod: &str) -> String {
    let has_all = target.target.pod_selector.as_ref().is_some_and(|selector| selector.strategy == Some(PodChoice::All));
    let parts = [(!status.targets.is_empty()).then_some(target.target.name.as_str()), has_all.then_some(pod)];
    Vec::from_iter(parts.into_iter().flatten().filter(|part| !part.is_empty())).join("/")
}

/// The folder that holds the backup's folder.
pub fn root(status: &BackupStatus) -> &str {
    status.path.rsplit_once('/').map_or("", |(root, _)| root)
}

/// The environment variables that tell a worker where the backup's files are.
pub fn env(backup: &Backup, status: &BackupStatus, relative: &str) -> Vec<EnvVar> {
    vec![
        literal("DP_BACKUP_NAME", backup.name()),
        literal(env::BASE_PATH, format!("{}/{relative}", status.path).trim_end_matches('/')),
        literal("DP_BACKUP_ROOT_PATH", root(status)),
        literal("DP_TARGET_RELATIVE_PATH", relative),
        literal(env::FOLDER, &status.path),
        literal(env::UID, original_uid(backup)),
    ]
}
