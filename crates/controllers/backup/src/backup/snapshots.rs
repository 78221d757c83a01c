//! Backups whose data is in VolumeSnapshots. They use no BackupRepo, and have no description.

use ashlar_api::{
    InstanceSet, Reason, Wait,
    backup::{
        Backup, BackupAction, BackupPhase, SnapshotStatus, VolumeSnapshot, VolumeSnapshotClass, VolumeSnapshotSource,
        VolumeSnapshotSpec,
    },
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_protocol::backup::Span;
use ashlar_runtime::{Context, Event, digest::digest};
use ashlar_shared::{conditions::Conditions, deletion, index, quantity, truncate::truncate};
use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};

use super::{BackupContext, pod_backup::PodBackup, steps::COMPLETED};
use crate::{
    catalog::{health::INTACT, window},
    step::{Step, Stop},
    time::{ceil_to_second, floor_to_second},
};

const DEFAULT_CLASS: &str = "snapshot.storage.kubernetes.io/is-default-class";
/// How long the cut may take. An ActionSet's hooks may have locked the database meanwhile.
const CUT_SECONDS: i64 = 600;
/// How long an error may last. The snapshot controller also reports errors that it then gets over.
const ERROR_SECONDS: i64 = 120;
const MISSING: &str = "SnapshotMissing";

/// What must not change until the cut. A primary that was replaced may have commits that its successor lacks.
fn standing(ctx: &Context, pod: &Pod) -> String {
    let set = ctx.get::<InstanceSet>(pod.namespace(), pod.label(label::SET));
    let epoch = set.and_then(|set| set.status.as_ref()?.failover.as_ref()).map_or(0, |record| record.epoch);
    format!("{} {} {epoch}", pod.uid(), pod.label(label::ROLE))
}

/// The class of the claim's driver, which is the default one if there are several.
fn class_for<'a>(ctx: &Context<'a>, claim: &PersistentVolumeClaim) -> Step<&'a VolumeSnapshotClass> {
    let name = claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref()).unwrap_or_default();
    let driver = ctx.get::<StorageClass>("", name).map_or("", |class| &class.provisioner);
    let classes = ctx.list::<VolumeSnapshotClass>(&index::cluster_wide());
    let fitting = classes.into_iter().rev().filter(|class| class.driver == driver);
    fitting.max_by_key(|class| class.annotation(DEFAULT_CLASS) == Some("true")).ok_or_else(|| {
        let wait = claim.key().wait(
            Reason::Unsupported,
            format!("no VolumeSnapshotClass has the driver of its StorageClass, {driver:?}"),
        );
        Stop::Fail(wait.with_remedy("Install the snapshot controller and create a class, or use another method."))
    })
}

/// Waits for a snapshot to reach a state, and fails if its error lasts.
fn pending(ctx: &mut Context, snapshot: &VolumeSnapshot, state: &str) -> Stop {
    let Some(status) = &snapshot.status else {
        let wait = snapshot.key().wait(Reason::VolumePending, "no snapshot controller has taken it up");
        return wait.with_remedy("If this lasts, check that the snapshot controller runs.").into();
    };
    let Some(error) = &status.error else { return snapshot.key().wait(Reason::Transferring, state).into() };
    let wait = snapshot.key().wait(Reason::ActionFailed, &error.message);
    let since = ctx.first_seen(format!("error of {}", snapshot.uid()));
    if ctx.has_elapsed(since, ERROR_SECONDS) { Stop::Fail(wait) } else { wait.into() }
}

/// Succeeds once the volume has a snapshot that is cut.
fn take<'a>(ctx: &mut Context<'a>, backup: &Backup, pod: &Pod, volume: &str, name: &str) -> Step<&'a VolumeSnapshot> {
    let key = Key::new(Kind::VolumeSnapshot, backup.namespace(), name);
    let Some(snapshot) = ctx.get::<VolumeSnapshot>(&key.namespace, name) else {
        let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        let source = volumes.filter(|own| own.name == volume).find_map(|own| own.persistent_volume_claim.as_ref());
        let source = source.ok_or_else(|| Stop::Fail(pod.key().invalid(format!("its volume {volume} is no PVC"))))?;
        let claim = ctx.require::<PersistentVolumeClaim>(&key.namespace, &source.claim_name)?;
        let spec = VolumeSnapshotSpec {
            source: VolumeSnapshotSource { persistent_volume_claim_name: claim.name().into() },
            volume_snapshot_class_name: class_for(ctx, claim)?.name().into(),
        };
        // It has no owner, because it must outlive a Backup whose deletionPolicy is Retain.
        let mut snapshot = VolumeSnapshot::new(name, spec);
        snapshot.metadata.namespace = Some(key.namespace.clone());
        snapshot.metadata.labels =
            Some(labels([(label::MANAGED_BY, label::MANAGER), (label::WORKER_OF, backup.uid())]));
        snapshot.metadata.annotations = Some(labels([(annotation::TAKEN_FROM, &*standing(ctx, pod))]));
        ctx.create(&snapshot, Some(Event::normal("Created", format!("created {key}"))));
        return Err(key.wait(Reason::Reconciling, "it is being created").into());
    };
    if snapshot.label(label::WORKER_OF) != backup.uid() {
        return Err(Stop::Fail(
            key.wait(Reason::NameTaken, "it is of an earlier Backup of this name; choose another name"),
        ));
    }
    if snapshot.annotation(annotation::TAKEN_FROM) != Some(&standing(ctx, pod)) {
        return Err(Stop::Fail(
            pod.key().wait(Reason::Overtaken, "it was replaced or lost its role while the snapshot was taken"),
        ));
    }
    if snapshot.status.as_ref().is_some_and(|status| status.creation_time.is_some()) {
        return Ok(snapshot);
    }
    let stop = pending(ctx, snapshot, "it is being cut");
    let is_late =
        snapshot.metadata.creation_timestamp.as_ref().is_some_and(|time| ctx.has_elapsed(time.0, CUT_SECONDS));
    Err(if is_late { Stop::Fail(stop.into_wait()) } else { stop })
}

impl<'a> BackupContext<'_, 'a> {
    /// Takes the snapshots of one pod, and records them as the step `name` once all are cut.
    pub(super) fn take_snapshots(&mut self, pod_backup: &PodBackup<'a>, name: &str) -> Step {
        let backup = self.backup;
        let method = pod_backup.status.backup_method.iter().flat_map(|method| &method.basics.target_volumes);
        let volumes = Vec::from_iter(method.flat_map(|volumes| &volumes.volumes));
        if volumes.is_empty() {
            return Err(Stop::Fail(backup.key().invalid("its method names no targetVolumes.volumes")));
        }
        let pod = pod_backup.find_pod(self.ctx)?;
        let mut taken = Vec::new();
        for volume in &volumes {
            let name = format!("{}-{volume}-{:.6}", truncate(backup.name(), 180), digest(&pod_backup.folder()));
            taken.push(take(self.ctx, backup, pod, volume, &name));
        }
        let taken = taken.into_iter().collect::<Step<Vec<_>>>()?;
        let start =
            taken.iter().filter_map(|snapshot| snapshot.metadata.creation_timestamp.as_ref()).map(|time| time.0).min();
        let end = ceil_to_second(self.ctx.now()).map_or(self.ctx.now(), |time| time.0);
        let record = |(snapshot, volume): (&&VolumeSnapshot, &String)| SnapshotStatus {
            name: snapshot.name().into(),
            target_name: pod_backup.target.target.name.clone(),
            volume_name: volume.clone(),
            ..Default::default()
        };
        self.status.actions.push(BackupAction {
            name: name.into(),
            phase: COMPLETED.into(),
            target_pod_name: pod.name().into(),
            start_timestamp: start.and_then(floor_to_second),
            completion_timestamp: floor_to_second(self.ctx.now()),
            time_range: start.map(|start| window::range(Span { start, end })),
            volume_snapshots: taken.iter().zip(volumes).map(record).collect(),
            ..Default::default()
        });
        Ok(())
    }

    /// Succeeds once every snapshot can be restored from, and records their sizes.
    pub(super) fn await_snapshots(&mut self) -> Step {
        let namespace = self.backup.namespace();
        for action in self.status.actions.iter_mut().filter(|action| !action.volume_snapshots.is_empty()) {
            let mut bytes = 0_u64;
            for record in &mut action.volume_snapshots {
                let snapshot = self.ctx.require::<VolumeSnapshot>(namespace, &record.name).map_err(Stop::Fail)?;
                let status = snapshot.status.as_ref().filter(|status| status.ready_to_use);
                let status = status.ok_or_else(|| pending(self.ctx, snapshot, "it is cut, and is being stored"))?;
                record.content_name.clone_from(&status.bound_volume_snapshot_content_name);
                record.size = status.restore_size.clone().unwrap_or_default().0;
                bytes = bytes.saturating_add(status.restore_size.as_ref().and_then(quantity::whole).unwrap_or(0));
            }
            action.total_size = bytes.to_string();
        }
        self.status.volume_snapshots =
            self.status.actions.iter().flat_map(|action| action.volume_snapshots.clone()).collect();
        Ok(())
    }

    /// Marks the backup as damaged while one of its snapshots is gone, so that retention does not count on it.
    pub(super) fn check_snapshots_exist(&mut self) {
        if !self.status.is_snapshot() || self.backup.phase() != BackupPhase::Completed {
            return;
        }
        let namespace = self.backup.namespace();
        let is_gone =
            |name: &str| self.ctx.get::<VolumeSnapshot>(namespace, name).is_none_or(AnyObject::is_terminating);
        let mut conditions = Conditions::new(self.ctx, self.backup, &self.status.conditions);
        if let Some(gone) = self.status.volume_snapshots.iter().find(|snapshot| is_gone(&snapshot.name)) {
            conditions.set(INTACT, false, MISSING, format!("its VolumeSnapshot {} has been deleted", gone.name));
        }
        let missing = conditions.list;
        self.status.conditions.retain(|condition| condition.type_ != INTACT);
        self.status.conditions.extend(missing);
    }

    /// Succeeds once the snapshots that this Backup took are gone.
    pub(super) fn delete_snapshots(&mut self) -> Result<(), Wait> {
        let all = self.ctx.list::<VolumeSnapshot>(&index::workers(self.backup.uid()));
        for snapshot in &all {
            self.ctx.delete(*snapshot, None);
        }
        all.first().map_or(Ok(()), |snapshot| Err(deletion::terminating(*snapshot)))
    }
}
