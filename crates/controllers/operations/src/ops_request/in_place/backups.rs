//! What a restore in place means for the Cluster's Backups: they are of data that the Cluster no longer has.

use ashlar_api::{
    Reason, Wait,
    backup::{Backup, BackupPhase, BackupSpec},
    keys::{annotation, label},
    operations::InPlaceStatus,
};
use ashlar_backup::{is_continuous, is_selective, is_snapshot};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_runtime::{Event, digest::digest};
use ashlar_shared::index;
use k8s_openapi::api::core::v1::Pod;

use crate::ops_request::Operation;

/// How long an archive may take to record its end once the pods are gone.
const ARCHIVE_SECONDS: i64 = 90;

impl<'a> Operation<'_, 'a> {
    fn started_backups(&self, record: &InPlaceStatus) -> Vec<&'a Backup> {
        let mut all = self.of_components::<Backup>(&record.components);
        all.retain(|backup| !matches!(backup.phase(), BackupPhase::New | BackupPhase::Failed));
        all
    }

    /// Gives the archives time for the last commits, so that the old data can be recovered to its very end.
    pub(super) fn await_archives(&mut self, record: &InPlaceStatus) -> Result<(), Wait> {
        let is_open =
            |log: &&Backup| is_continuous(log) && !self.ctx.list::<Pod>(&index::workers(log.uid())).is_empty();
        let Some(log) = self.started_backups(record).into_iter().find(is_open) else { return Ok(()) };
        let since = self.ctx.first_seen("an open archive".into());
        if self.ctx.has_elapsed(since, ARCHIVE_SECONDS) {
            return Ok(());
        }
        Err(log.key().wait(Reason::Predecessor, "the last commits are being archived"))
    }

    /// Ends the archives, and keeps every Backup from being taken for the Cluster's newest data.
    pub(super) fn supersede_backups(&mut self, record: &InPlaceStatus) {
        for backup in self.started_backups(record) {
            self.ctx.annotate(backup, annotation::SUPERSEDED, "true", None);
        }
    }

    /// Starts a backup like the latest one, since even the store must come to have the Cluster's data as its newest.
    /// Returns whether that is done. A schedule that archives the log takes such a backup by itself.
    pub(super) fn back_up_anew(&mut self, record: &InPlaceStatus) -> bool {
        let cluster = self.cluster;
        let name = format!("{}-restored-{:.8}", cluster.name(), digest(&self.request.uid()));
        let key = Key::new(Kind::Backup, cluster.namespace(), &name);
        let is_archived = cluster.spec.backup.as_ref().is_some_and(|backup| backup.pitr_enabled);
        let mut earlier = self.started_backups(record);
        earlier.retain(|backup| {
            let policy = Key::new(Kind::BackupPolicy, cluster.namespace(), &backup.spec.backup_policy_name);
            !is_continuous(backup) && self.ctx.exists(&policy)
        });
        let latest = earlier.into_iter().max_by_key(|backup| {
            let start = backup.status.as_ref().and_then(|status| status.start_timestamp.as_ref());
            (!is_selective(backup), !is_snapshot(backup), start)
        });
        let Some(latest) =
            latest.filter(|_| !is_archived && !record.replaced_sets.is_empty() && !self.ctx.exists(&key))
        else {
            return true;
        };
        let spec =
            BackupSpec { deletion_policy: "Delete".into(), parent_backup_name: String::new(), ..latest.spec.clone() };
        let mut backup = Backup::new(&name, spec);
        backup.metadata.namespace = Some(key.namespace.clone());
        backup.metadata.labels = Some(labels([(label::INSTANCE, cluster.name())]));
        self.ctx.create(&backup, Some(Event::normal("Created", format!("created {key}"))));
        false
    }
}
