//! A restore in place: the Cluster keeps its name, spec, Services and Secrets, and gets new volumes.
//!
//! ```text
//! Stopping ─▶ MovingVolumes ─▶ ReplacingSets ─▶ Starting ─▶ Succeed
//! ```
//!
//! After a failure or a cancellation the same steps run again, and put the old volumes back. No volume that a pod has
//! used is ever deleted.

mod volumes;

use ashlar_api::{
    Cluster, Component, InstanceSet, Phase, Reason, Wait,
    backup::{Backup, BackupPhase, BackupType, Restore, RestorePhase},
    keys::{annotation, finalizer, label},
    operations::{InPlaceStatus, InPlaceStep, KeptVolume, OpsPhase, OpsRequest, RestoreOps},
};
use ashlar_backup::Source;
use ashlar_kinds::{AnyObject, Object, json_of};
use ashlar_runtime::{Context, Event, digest::digest};
use ashlar_shared::{
    conditions, deletion, index, lookup,
    restore_request::{InPlaceRestore, RESTORED, RestoreRequest},
};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim as Claim, Pod, Secret};
use serde_json::json;

use self::volumes::volume_name;
use super::{Halt, Operation, Step, now, time};

/// How long an archive may take to record its end once the pods are gone.
const ARCHIVE_SECONDS: i64 = 90;

/// Removes an ended request's annotation from its Cluster. Returns whether that is gone.
pub fn release(ctx: &mut Context, request: &OpsRequest, cluster: Option<&Cluster>) -> bool {
    let is_held =
        |cluster: &&Cluster| InPlaceRestore::on(*cluster).is_some_and(|own| own.ops_request == request.name());
    let Some(cluster) = cluster.filter(is_held) else { return true };
    ctx.patch(cluster, json!({"metadata": {"annotations": {annotation::IN_PLACE_RESTORE: null}}}), None);
    false
}

/// Tells the user of the volumes that an ended request has left.
pub fn notice(request: &OpsRequest, record: &InPlaceStatus) -> Option<String> {
    let (kept, what) = match record.failure {
        None => (&record.old_volumes, "the old data"),
        Some(_) => (&record.new_volumes, "the restored data"),
    };
    let names = Vec::from_iter(kept.iter().map(|volume| volume.kept_claim_name.as_str())).join(" ");
    let namespace = request.namespace();
    (!kept.is_empty()).then(|| format!("{what} is kept until you run `kubectl -n {namespace} delete pvc {names}`"))
}

impl<'a> Operation<'_, 'a> {
    pub(super) fn restore_in_place(&mut self, restore: &RestoreOps) -> Step<OpsPhase> {
        let Some(mut record) = self.status.in_place.clone() else { return self.start_in_place(restore) };
        let outcome = match self.interruption().filter(|_| record.failure.is_none()) {
            Some(cause) => Err(cause.into()),
            None => self.run_step(restore, &mut record),
        };
        let outcome = match outcome {
            Err(Halt::End(_, fault)) if record.failure.is_none() => {
                record.failure = Some(fault);
                record.step = InPlaceStep::Stopping;
                self.status.cancel_timestamp = now(self.ctx);
                Ok(())
            }
            outcome => outcome,
        };
        let phase = if record.failure.is_some() { OpsPhase::Cancelling } else { OpsPhase::Running };
        let has_ended = outcome.is_ok() && self.status.in_place.as_ref() == Some(&record);
        let failure = record.failure.clone();
        self.status.in_place = Some(record);
        outcome?;
        match failure {
            _ if !has_ended => Ok(phase),
            None => Ok(OpsPhase::Succeed),
            Some(fault) => {
                let phase = if fault.reason == Reason::Overtaken { OpsPhase::Cancelled } else { OpsPhase::Failed };
                Err(Halt::End(phase, fault.with_remedy("The Cluster has its old data again.")))
            }
        }
    }

    /// Checks everything that can be checked while the Cluster still runs.
    fn start_in_place(&mut self, restore: &RestoreOps) -> Step<OpsPhase> {
        let cluster = self.cluster;
        if let Some(cause) = self.interruption() {
            return Err(Halt::End(OpsPhase::Cancelled, cause));
        }
        self.await_queue()?;
        let source = self.source(restore)?;
        let components = self.replaced_components(&source)?;
        let conditions = cluster.status.as_ref().map_or(&[][..], |status| &status.conditions);
        if conditions::find(conditions, RESTORED).is_some_and(|condition| condition.status == "Unknown") {
            let wait = cluster.key().wait(Reason::WrongPhase, "it is being restored as a new Cluster");
            return Err(wait.with_remedy("Change its spec.restore instead.").into());
        }
        if InPlaceRestore::on(cluster).is_some() {
            return Err(Halt::Wait(
                cluster.key().wait(Reason::Predecessor, "another restore in place has not let go of it"),
            ));
        }
        for name in &components {
            if lookup::spec(cluster, name)?.settings.is_stopped() {
                return Err(cluster
                    .key()
                    .wait(Reason::WrongPhase, format!("{name} is stopped"))
                    .with_remedy("Start it first.")
                    .into());
            }
        }
        let requests = self.restore_requests(restore, &source, &components[0])?;
        let claims = self.of_components::<Claim>(&components);
        let is_restored = |claim: &&Claim| {
            requests.iter().any(|request| request.volumes.iter().any(|name| name == claim.label(label::CLAIM_TEMPLATE)))
        };
        if !claims.iter().any(is_restored) {
            return Err(cluster.key().invalid("it has no volume to restore onto").into());
        }
        for name in claims.into_iter().filter_map(volume_name) {
            self.ctx.require::<PersistentVolume>("", name)?;
        }
        if !self.ctx.add_finalizer(self.request, finalizer::OPS_REQUEST) {
            return Err(Halt::Acting);
        }
        self.enter_queue()?;
        self.status.start_timestamp = now(self.ctx);
        self.status.in_place = Some(InPlaceStatus { components, ..Default::default() });
        Ok(OpsPhase::Running)
    }

    /// The component that is restored, and then those that hold only what they know of it.
    fn replaced_components(&self, source: &Source) -> Step<Vec<String>> {
        let backup = source.top.backup;
        let prefixes = source.top.set.annotation(annotation::RESTORES_IN_PLACE);
        let prefixes: Vec<String> = prefixes.and_then(|text| serde_json::from_str(text).ok()).ok_or_else(|| {
            let wait = backup.key().wait(Reason::Unsupported, "its method cannot replace all of a Cluster's data");
            wait.with_remedy("Restore it into a new Cluster.")
        })?;
        let mut names = vec![self.receiving_component(source)?.to_owned()];
        for component in self.ctx.list::<Component>(&lookup::scope(self.cluster)) {
            let name = lookup::name_of(component).to_owned();
            if prefixes.iter().any(|prefix| component.spec.comp_def.starts_with(prefix)) && !names.contains(&name) {
                names.push(name);
            }
        }
        Ok(names)
    }

    fn restore_requests(&self, restore: &RestoreOps, source: &Source, component: &str) -> Step<Vec<RestoreRequest>> {
        let requested =
            RestoreRequest { env: restore.env.clone(), parameters: restore.parameters.clone(), ..Default::default() };
        let requests =
            Vec::from_iter(source.top.status.all_targets().map(|target| source.request_for(target, &requested)));
        let count = lookup::components(self.ctx, self.cluster, component).len();
        let is_sharded = self.cluster.spec.shardings.iter().any(|sharding| sharding.name == component);
        if count != requests.len() || is_sharded == source.top.backup.label(label::SHARDING).is_empty() {
            let message =
                format!("the backup has {} shards or components, and {component} has {count}", requests.len());
            return Err(self.cluster.key().invalid(message).with_remedy("Restore it into a new Cluster.").into());
        }
        Ok(requests)
    }

    /// Why the user no longer wants the restore, if so.
    fn interruption(&mut self) -> Option<Wait> {
        let request = self.request;
        let limit =
            request.spec.timeout_seconds.filter(|seconds| *seconds > 0 && self.status.start_timestamp.is_some());
        let late = limit.filter(|seconds| self.ctx.has_elapsed(time(&self.status.start_timestamp), (*seconds).into()));
        let cancelled = (request.spec.cancel || request.is_terminating()).then(|| "it was cancelled".to_owned());
        let cause = cancelled.or(late.map(|seconds| format!("it took more than {seconds} s")))?;
        Some(request.key().wait(Reason::Overtaken, cause))
    }

    fn of_components<T: Object>(&self, names: &[String]) -> Vec<&'a T> {
        let mut all = self.ctx.list::<T>(&lookup::scope(self.cluster));
        all.retain(|object| names.iter().any(|name| name == lookup::name_of(*object)));
        all
    }

    /// Succeeds once the step is done, and moves the record on. The record of the last step stays as it is.
    fn run_step(&mut self, restore: &RestoreOps, record: &mut InPlaceStatus) -> Step {
        let current = InPlaceRestore::on(self.cluster).unwrap_or_default();
        let is_restoring =
            record.failure.is_none() && matches!(record.step, InPlaceStep::ReplacingSets | InPlaceStep::Starting);
        let requests = match current.requests {
            // Until the pods have stopped, those that are not restored yet must go on waiting for the data.
            requests if record.step == InPlaceStep::Stopping => requests,
            _ if !is_restoring => Default::default(),
            requests if !requests.is_empty() => requests,
            _ => {
                let source = self.source(restore)?;
                let name = record.components.first().cloned().unwrap_or_default();
                [(name.clone(), self.restore_requests(restore, &source, &name)?)].into()
            }
        };
        let stopped = if record.step == InPlaceStep::Starting { Vec::new() } else { record.components.clone() };
        let desired = InPlaceRestore { ops_request: self.request.name().into(), stopped, requests };
        if !self.ctx.annotate(self.cluster, annotation::IN_PLACE_RESTORE, &json_of(&desired).to_string(), None) {
            return Err(Halt::Acting);
        }
        if record.step != InPlaceStep::Starting {
            self.await_stop(record).map_err(Halt::Wait)?;
        }
        record.step = match record.step {
            InPlaceStep::Stopping => {
                self.await_archives(record).map_err(Halt::Wait)?;
                self.record_volumes(record);
                InPlaceStep::MovingVolumes
            }
            InPlaceStep::MovingVolumes => {
                self.move_volumes(record).map_err(Halt::Wait)?;
                // The first InstanceSets fit the old volumes, and stay if the restore never got to replace them.
                if record.failure.is_some() && record.replaced_sets.is_empty() {
                    InPlaceStep::Starting
                } else {
                    let sets = self.of_components::<InstanceSet>(&record.components);
                    record.replaced_sets = sets.iter().map(|set| set.uid().into()).collect();
                    InPlaceStep::ReplacingSets
                }
            }
            InPlaceStep::ReplacingSets => {
                self.replace_sets(record).map_err(Halt::Wait)?;
                InPlaceStep::Starting
            }
            InPlaceStep::Starting => return self.await_running(record),
        };
        Ok(())
    }

    fn await_stop(&mut self, record: &InPlaceStatus) -> Result<(), Wait> {
        let mut pods = self.of_components::<Pod>(&record.components);
        pods.retain(|pod| !pod.label(label::SET).is_empty());
        let sets = self.of_components::<InstanceSet>(&record.components);
        let running = sets.into_iter().find(|set| set.spec.stop != Some(true)).map(|set| set.key());
        match pods.first().map(|pod| pod.key()).or(running) {
            Some(key) => Err(self.obstacle(record).unwrap_or(key.wait(Reason::Terminating, "it is being stopped"))),
            None => Ok(()),
        }
    }

    /// What the replaced components wait for.
    fn obstacle(&self, record: &InPlaceStatus) -> Option<Wait> {
        let components = self.of_components::<Component>(&record.components);
        let waits = components.into_iter().flat_map(|component| &component.status).flat_map(|status| &status.waits);
        waits.min_by_key(|wait| wait.reason.info().depth).cloned()
    }

    fn archives(&self, record: &InPlaceStatus) -> Vec<&'a Backup> {
        let mut all = self.of_components::<Backup>(&record.components);
        all.retain(|backup| {
            backup.label(label::BACKUP_TYPE) == BackupType::Continuous.to_string()
                && backup.label(label::BACKUP_CLUSTER_UID) == self.cluster.uid()
                && backup.phase() != BackupPhase::New
        });
        all
    }

    /// Gives the archives time for the last commits, so that the old data can be recovered to its very end.
    fn await_archives(&mut self, record: &InPlaceStatus) -> Result<(), Wait> {
        let has_worker = |log: &&Backup| !self.ctx.list::<Pod>(&index::workers(log.uid())).is_empty();
        let Some(log) = self.archives(record).into_iter().find(has_worker) else { return Ok(()) };
        let since = self.ctx.first_seen("an open archive".into());
        if self.ctx.has_elapsed(since, ARCHIVE_SECONDS) {
            return Ok(());
        }
        Err(log.key().wait(Reason::Predecessor, "the last commits are being archived"))
    }

    fn record_volumes(&self, record: &mut InPlaceStatus) {
        let word = if record.failure.is_none() { "old" } else { "undone" };
        let is_old = |volume: &str| record.old_volumes.iter().any(|old| old.volume_name == volume);
        let describe = |claim: &Claim| {
            let volume = volume_name(claim).filter(|volume| !is_old(volume) && RestoreRequest::on(claim).is_none())?;
            Some(KeptVolume {
                claim_name: claim.name().into(),
                kept_claim_name: format!("{}-{word}-{:.5}", claim.name(), digest(&self.request.uid())),
                labels: claim.metadata.labels.clone().unwrap_or_default(),
                volume_name: volume.into(),
            })
        };
        let all = Vec::from_iter(self.of_components::<Claim>(&record.components).into_iter().filter_map(describe));
        match record.failure {
            None => record.old_volumes = all,
            // No pod has started on a new volume before the InstanceSets were replaced.
            Some(_) if record.replaced_sets.is_empty() => {}
            Some(_) => record.new_volumes = all,
        }
    }

    fn move_volumes(&mut self, record: &InPlaceStatus) -> Result<(), Wait> {
        let cluster = self.cluster;
        let aside = if record.failure.is_none() { &record.old_volumes } else { &record.new_volumes };
        let mut results = Vec::from_iter(aside.iter().map(|kept| volumes::set_aside(self.ctx, cluster, kept)));
        // What is left has no data: a PVC that never got a volume, or one that was not filled.
        for claim in self.of_components::<Claim>(&record.components) {
            let is_empty = volume_name(claim).is_none() || RestoreRequest::on(claim).is_some();
            if is_empty {
                self.ctx.delete_unchanged(
                    claim,
                    Event::normal("Deleted", format!("deleted the unused claim {}", claim.name())),
                );
                results.push(Err(deletion::terminating(claim)));
            }
        }
        for restore in self.restores(record) {
            self.ctx.delete(restore, None);
            results.push(Err(deletion::terminating(restore)));
        }
        results.into_iter().collect::<Result<(), Wait>>()?;
        let back = record.old_volumes.iter().filter(|_| record.failure.is_some());
        Vec::from_iter(back.map(|kept| volumes::put_back(self.ctx, cluster, kept))).into_iter().collect()
    }

    fn restores(&self, record: &InPlaceStatus) -> Vec<&'a Restore> {
        let sets = self.of_components::<InstanceSet>(&record.components);
        sets.iter().flat_map(|set| self.ctx.list(&index::instance_set(set.namespace(), set.name()))).collect()
    }

    /// Removes all that is on record of the data that has gone. Each Component then creates a new InstanceSet.
    fn replace_sets(&mut self, record: &InPlaceStatus) -> Result<(), Wait> {
        for log in self.archives(record) {
            self.ctx.annotate(log, annotation::SUPERSEDED, self.request.name(), None);
        }
        for secret in self.of_components::<Secret>(&record.components) {
            self.forget(secret, annotation::ACCOUNT_PROVISIONED);
        }
        for component in self.of_components::<Component>(&record.components) {
            let set = self.ctx.get::<InstanceSet>(component.namespace(), component.name());
            let wait = component.key().wait(Reason::Reconciling, "its InstanceSet is being replaced");
            let Some(set) = set.filter(|set| !set.is_terminating()) else { return Err(wait) };
            if record.replaced_sets.iter().any(|uid| uid == set.uid()) {
                self.ctx.delete(set, None);
                return Err(wait);
            }
            // A new set must have its request before it starts, or it would create an empty database.
            let is_restored =
                record.failure.is_none() && record.components.first().is_some_and(|name| name == lookup::name_of(set));
            if RestoreRequest::on(set).is_some() != is_restored {
                return Err(self.obstacle(record).unwrap_or(wait));
            }
            // Each copies the annotation from the other, so both lose it at once. If one gets it back, this runs again.
            self.forget(component, annotation::POST_PROVISION_DONE);
            self.forget(set, annotation::POST_PROVISION_DONE);
        }
        if self.ctx.is_settled() {
            Ok(())
        } else {
            Err(self.cluster.key().wait(Reason::Reconciling, "its records are being reset"))
        }
    }

    fn forget(&mut self, object: &dyn AnyObject, key: &str) {
        if object.annotation(key).is_some() {
            self.ctx.patch(object, json!({"metadata": {"annotations": {key: null}}}), None);
        }
    }

    /// The restored data is proved once every replica runs on it. A Cluster may have been broken before, so after a
    /// failure it only has to start.
    fn await_running(&mut self, record: &InPlaceStatus) -> Step {
        let failed = self.restores(record).into_iter().find(|restore| restore.phase() == RestorePhase::Failed);
        if let Some(fault) =
            failed.and_then(|restore| restore.status.as_ref()?.waits.first()).filter(|_| record.failure.is_none())
        {
            return Err(fault.clone().into());
        }
        let is_up = |component: &&Component| {
            let status =
                component.status.as_ref().filter(|status| status.observed_generation == component.metadata.generation);
            let has_failed = |status: &&_| record.failure.is_some() && is_broken(status);
            status.is_some_and(|status| status.phase == Some(Phase::Running)) || status.filter(has_failed).is_some()
        };
        let Some(component) =
            self.of_components::<Component>(&record.components).into_iter().find(|component| !is_up(component))
        else {
            return Ok(());
        };
        Err(Halt::Wait(self.obstacle(record).unwrap_or(component.key().wait(Reason::PodStarting, "it is starting"))))
    }
}

fn is_broken(status: &ashlar_api::ComponentStatus) -> bool {
    status.waits.iter().any(|wait| wait.overdue) || matches!(status.phase, Some(Phase::Failed | Phase::Abnormal))
}
