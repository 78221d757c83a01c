//! The checks and waits that come before a request changes anything.

use ashlar_api::{
    Phase, Reason,
    operations::{OpsPhase, OpsStatus, OpsType},
};
use ashlar_backup::check_replica_restores;
use ashlar_kinds::AnyObject;
use ashlar_shared::lookup;

use super::{Halt, Operation, Step, edits, now, targets, time};

const SETTLING_SECONDS: i64 = 15;

impl Operation<'_, '_> {
    /// Succeeds once the request is first in its queue and has passed every check.
    pub fn start(&mut self) -> Step {
        if self.request.spec.cancel {
            let wait = self.request.key().wait(Reason::Overtaken, "it was cancelled before it began");
            return Err(Halt::End(OpsPhase::Cancelled, wait));
        }
        self.await_queue()?;
        self.await_phase()?;
        check_replica_restores(self.ctx, self.request, self.cluster)?;
        let mut started = OpsStatus {
            start_timestamp: now(self.ctx),
            last_configuration: Some(self.last_configuration()?),
            ..self.status.clone()
        };
        let edited = edits::apply(self.ctx, self.request, self.cluster, &started)?;
        if let Some(owner) = lookup::rabbitmq_cluster_of(self.cluster)
            && edited.spec != self.cluster.spec
            && self.request.spec.r#type != OpsType::Restart
        {
            let remedy =
                format!("Edit it instead: `kubectl edit rabbitmqcluster -n {} {}`.", owner.namespace, owner.name);
            let wait = owner.wait(Reason::Unsupported, "it writes the Cluster's spec, and would undo the change");
            return Err(wait.with_remedy(remedy).into());
        }
        if edited.spec != self.cluster.spec && self.request.spec.r#type != OpsType::Stop {
            ashlar_apps::dry_run(self.ctx, &edited, &targets::named(self.request, self.cluster))?;
        }
        started.components = self.initial_progress(&edited)?;
        started.components.extend(self.initial_custom_progress()?);
        self.enter_queue()?;
        *self.status = started;
        Ok(())
    }

    fn await_phase(&mut self) -> Step {
        use {OpsType::*, Phase::*};
        let spec = &self.request.spec;
        let cluster = self.cluster;
        let Some(status) =
            cluster.status.as_ref().filter(|status| status.observed_generation == cluster.metadata.generation)
        else {
            return Err(Halt::Wait(cluster.key().wait(Reason::Reconciling, "its new spec is being applied")));
        };
        let phase = status.phase.unwrap_or(Creating);
        let is_allowed = match (spec.r#type, phase) {
            (VolumeExpansion | Expose | Custom, _) | (_, Running | Abnormal | Failed) => true,
            (Start, _) => matches!(phase, Updating | Stopping | Stopped),
            (Stop | Reconfiguring | RebuildInstance, Updating) => true,
            (HorizontalScaling, Updating) if lookup::keeps_last_copy(cluster) => true,
            _ => spec.force,
        };
        let wait =
            cluster.key().wait(Reason::WrongPhase, format!("it is {phase}, which does not allow {}", spec.r#type));
        let earlier = self.status.waits.iter().find(|wait| wait.reason == Reason::WrongPhase);
        let since = earlier.map_or(self.ctx.now(), |wait| time(&wait.since));
        // A Cluster is briefly Updating whenever a role moves.
        let timeout =
            i64::from(spec.pre_condition_deadline_seconds).max(if phase == Updating { SETTLING_SECONDS } else { 0 });
        if is_allowed {
            Ok(())
        } else if self.ctx.has_elapsed(since, timeout) {
            Err(wait.with_remedy("Ask again later, or set preConditionDeadlineSeconds or force.").into())
        } else {
            Err(Halt::Wait(wait))
        }
    }
}
