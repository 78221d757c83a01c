//! A restore in place: the Cluster keeps its name, spec, Services and Secrets, and gets new volumes.
//!
//! ```text
//! Stopping ─▶ MovingVolumes ─▶ ReplacingSets ─▶ Starting ─▶ Succeed
//! ```
//!
//! After a failure or a cancellation the same steps run again, and put the old volumes back. No volume that a pod has
//! used is ever deleted.

mod backups;
mod start;
mod volumes;

use ashlar_api::{
    Cluster, Component, ComponentStatus, InstanceSet, Phase, Reason, Wait,
    backup::{Restore, RestorePhase},
    keys::{annotation, label},
    operations::{InPlaceStatus, InPlaceStep, OpsPhase, OpsRequest, RestoreOps},
};
use ashlar_kinds::{AnyObject, Object, json_of};
use ashlar_runtime::Context;
use ashlar_shared::{
    index, lookup,
    restore_request::{InPlaceRestore, RestoreRequest},
};
use k8s_openapi::api::core::v1::{Pod, Secret};
use serde_json::json;

use super::{Halt, Operation, Step, exceeded_timeout, now};

/// Removes an ended request's annotation from its Cluster. Returns whether the request is done with it. A request that
/// could not put the old volumes back leaves the Cluster stopped.
pub fn release(ctx: &mut Context, request: &OpsRequest, cluster: Option<&Cluster>) -> bool {
    let record = request.status.as_ref().and_then(|status| status.in_place.as_ref());
    let is_held =
        |cluster: &&Cluster| InPlaceRestore::on(*cluster).is_some_and(|own| own.ops_request == request.name());
    let has_started = record.is_some_and(|record| record.step == InPlaceStep::Starting);
    let Some(cluster) = cluster.filter(|cluster| has_started && is_held(cluster)) else { return true };
    let mut annotations = json!({annotation::IN_PLACE_RESTORE: null});
    if request.phase() == OpsPhase::Succeed {
        annotations[annotation::RESTORED_IN_PLACE] = request.name().into();
    }
    // Another request may be taking the annotation over.
    ctx.patch_if_unchanged(cluster, json!({"metadata": {"annotations": annotations}}));
    false
}

/// Tells the user of the volumes that an ended request has left.
pub fn notice(request: &OpsRequest, record: &InPlaceStatus) -> Option<String> {
    let (kept, what) = match record.failure {
        None => (&record.old_volumes, "the old data"),
        Some(_) if record.step != InPlaceStep::Starting => return None,
        Some(_) => (&record.new_volumes, "the restored data"),
    };
    let names = Vec::from_iter(kept.iter().map(|volume| volume.kept_claim_name.as_str())).join(" ");
    let namespace = request.namespace();
    (!kept.is_empty()).then(|| format!("{what} is kept until you run `kubectl -n {namespace} delete pvc {names}`"))
}

impl<'a> Operation<'_, 'a> {
    pub(super) fn restore_in_place(&mut self, restore: &RestoreOps) -> Step<OpsPhase> {
        let Some(mut record) = self.status.in_place.clone() else { return self.start_in_place(restore) };
        let outcome = match self.interruption(&record.components).filter(|_| record.failure.is_none()) {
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

    /// Why the user no longer wants the restore, if so.
    fn interruption(&mut self, components: &[String]) -> Option<Wait> {
        let request = self.request;
        let late = exceeded_timeout(self.ctx, request, self.status);
        let cancelled = (request.spec.cancel || request.is_terminating()).then(|| "it was cancelled".to_owned());
        let stopped = self.stopped_by_user(components).map(|name| format!("{name} was stopped"));
        let cause = cancelled.or(stopped).or(late.map(|seconds| format!("it took more than {seconds} s")))?;
        Some(request.key().wait(Reason::Overtaken, cause))
    }

    fn stopped_by_user<'n>(&self, components: &'n [String]) -> Option<&'n String> {
        components.iter().find(|name| lookup::spec(self.cluster, name).is_ok_and(|spec| spec.settings.is_stopped()))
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
                if let Some(lost) = self.lost_volume(record).filter(|_| record.failure.is_some()) {
                    return Err(lost.with_remedy("The Cluster stays stopped. Restore it in place again.").into());
                }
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
            InPlaceStep::Starting => {
                self.await_running(record)?;
                let is_stopped = self.stopped_by_user(&record.components).is_some();
                return if is_stopped || self.back_up_anew(record) { Ok(()) } else { Err(Halt::Acting) };
            }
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

    fn restores(&self, record: &InPlaceStatus) -> Vec<&'a Restore> {
        let sets = self.of_components::<InstanceSet>(&record.components);
        sets.iter().flat_map(|set| self.ctx.list(&index::instance_set(set.namespace(), set.name()))).collect()
    }

    /// Removes all that is on record of the data that has gone. Each Component then creates a new InstanceSet.
    fn replace_sets(&mut self, record: &InPlaceStatus) -> Result<(), Wait> {
        self.supersede_backups(record);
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
            let has_failed = |status: &&_| {
                record.failure.is_some() && (is_broken(status) || self.stopped_by_user(&record.components).is_some())
            };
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

fn is_broken(status: &ComponentStatus) -> bool {
    status.waits.iter().any(|wait| wait.overdue) || matches!(status.phase, Some(Phase::Failed | Phase::Abnormal))
}
