//! All that comes before a request changes anything.

use ashlar_api::{
    Phase, Reason,
    operations::{OpsPhase, OpsStatus, OpsType},
};
use ashlar_apps::cluster;
use ashlar_backup::backup::restore::replica::check_seeds;
use ashlar_kinds::AnyObject;
use ashlar_shared::lookup;

use super::{Halt, Operation, Step, edits, now, targets, time};

const SETTLING_SECONDS: i64 = 15;

impl Operation<'_, '_> {
    /// Succeeds once it is the request's turn, and nothing speaks against it.
    pub fn begin(&mut self) -> Step {
        if self.request.spec.cancel {
            let wait = self.request.key().wait(Reason::Overtaken, "it was cancelled before it began");
            return Err(Halt::End(OpsPhase::Cancelled, wait));
        }
        self.await_turn()?;
        self.await_phase()?;
        check_seeds(self.ctx, self.request, self.cluster)?;
        let mut begun = OpsStatus {
            start_timestamp: now(self.ctx),
            last_configuration: Some(self.snapshot()?),
            ..self.status.clone()
        };
        let edited = edits::apply(self.ctx, self.request, self.cluster, &begun)?;
        if edited.spec != self.cluster.spec && self.request.spec.r#type != OpsType::Stop {
            cluster::rehearse(self.ctx, &edited, &targets::named(self.request, self.cluster))?;
        }
        begun.components = self.foresee(&edited)?;
        begun.components.extend(self.foresee_custom()?);
        self.take_turn()?;
        *self.status = begun;
        Ok(())
    }

    fn await_phase(&mut self) -> Step {
        use {OpsType::*, Phase::*};
        let spec = &self.request.spec;
        let cluster = self.cluster;
        let Some(status) = cluster.status.as_ref().filter(|it| it.observed_generation == cluster.metadata.generation)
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
        let earlier = self.status.waits.iter().find(|it| it.reason == Reason::WrongPhase);
        let since = earlier.map_or(self.ctx.now(), |it| time(&it.since));
        // A Cluster is Updating for a moment whenever a role moves.
        let patience =
            i64::from(spec.pre_condition_deadline_seconds).max(if phase == Updating { SETTLING_SECONDS } else { 0 });
        match is_allowed {
            true => Ok(()),
            false if self.ctx.has_elapsed(since, patience) => {
                Err(wait.with_remedy("Ask again later, or set preConditionDeadlineSeconds or force.").into())
            }
            false => Err(Halt::Wait(wait)),
        }
    }
}
