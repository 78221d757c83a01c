//! Records in the BackupRepo that a deleted Backup has left its files there.

use ashlar_api::{
    Reason,
    backup::{BackupRepo, LeftBehind},
};
use ashlar_kinds::AnyObject;

use super::BackupContext;
use crate::{step::Step, time::floor_to_second};

const MAX_NAMESPACES: usize = 200;
/// How long to try. The BackupRepo may be terminating too, and the deletion of a namespace must not wait for it.
const RECORD_TIMEOUT_SECONDS: i64 = 60;

impl BackupContext<'_, '_> {
    /// Succeeds once the BackupRepo's status lists the Backup's namespace as having files left behind.
    pub(super) fn record_left_files(&mut self) -> Step {
        let backup = self.backup;
        let namespace = self.backup.namespace();
        let Some(repo) = self.ctx.get::<BackupRepo>("", &self.status.backup_repo_name) else { return Ok(()) };
        let old = repo.status.as_ref().map(|status| &status.left_behind);
        let deleted = &backup.metadata.deletion_timestamp;
        let mut new = old.cloned().unwrap_or_default();
        if new.iter().any(|entry| entry.namespace == namespace && entry.time >= *deleted) {
            return Ok(());
        }
        let since = self.ctx.first_seen("unrecorded files".into());
        if self.ctx.has_elapsed(since, RECORD_TIMEOUT_SECONDS) {
            return Ok(());
        }
        new.retain(|entry| entry.namespace != namespace);
        new.push(LeftBehind {
            namespace: namespace.into(),
            time: floor_to_second(self.ctx.now()).max(deleted.clone()),
        });
        new.drain(..new.len().saturating_sub(MAX_NAMESPACES));
        self.ctx.report_field(repo, "leftBehind", old, &new, None);
        Err(repo.key().wait(Reason::Reconciling, "the files that stay in it are being recorded").into())
    }
}
