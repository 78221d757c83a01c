//! Reconfiguring requests, which edit ComponentParameters instead of the Cluster.

use ashlar_api::{Reason, Wait, operations::Reconfigure};
use ashlar_apps::{Assignment, AssignmentStatus};
use ashlar_kinds::AnyObject;
use ashlar_shared::{lookup, validate::distinct};

use super::{Halt, Operation, Step, targets};

impl<'a> Operation<'_, 'a> {
    fn assignments(&self) -> Vec<Assignment<'a>> {
        let assignment = |own: &Reconfigure| Assignment {
            components: lookup::components(self.ctx, self.cluster, &own.component_name),
            values: own.parameters.iter().map(|parameter| (parameter.key.clone(), parameter.value.clone())).collect(),
            templates: Default::default(),
        };
        self.request.spec.reconfigures.iter().map(assignment).collect()
    }

    pub fn check_parameters(&self) -> Result<(), Wait> {
        let invalid = |fault: String| self.request.key().invalid(fault);
        for own in &self.request.spec.reconfigures {
            distinct("parameters", own.parameters.iter().map(|parameter| &parameter.key))
                .map_err(|error| invalid(error.into()))?;
            if own.parameters.is_empty() {
                return Err(invalid(format!("it gives {} no parameters", own.component_name)));
            }
        }
        self.assignments()
            .iter()
            .try_for_each(|assignment| assignment.check(self.ctx))
            .map_err(|error| invalid(error.to_string()))
    }

    pub fn write_parameters(&mut self) -> Step {
        self.assignments().iter().try_for_each(|assignment| assignment.write(self.ctx)).or_else(|wait| {
            let refusal = self.ctx.waits().into_iter().next();
            self.wait_or_fail(refusal.unwrap_or(wait))
        })
    }

    /// Succeeds once the pods have applied the change, or with a wait while they are applying it.
    ///
    /// A refusal is recorded in status before the change is reverted, because reverting removes every other trace of it.
    pub fn await_parameters(&mut self) -> Step<Option<Wait>> {
        let assignments = self.assignments();
        let refused = |cause: &str| self.request.key().wait(Reason::ParameterRejected, cause);
        if let Some(progress) = self.status.components.values().find(|progress| !progress.message.is_empty()) {
            let fault = refused(&progress.message).with_remedy(match assignments.len() {
                1 => "The last good settings are back.",
                _ => "The last good settings are back in that component. The others keep the change.",
            });
            return Err(if assignments.iter().all(|assignment| assignment.revert(self.ctx)) {
                fault.into()
            } else {
                Halt::Acting
            });
        }
        match Assignment::combined_status(self.ctx, &assignments) {
            AssignmentStatus::Finished => Ok(None),
            AssignmentStatus::InProgress(wait) if wait.reason == Reason::Updating => Ok(Some(wait)),
            AssignmentStatus::InProgress(own) => {
                let cause = self.cluster.status.as_ref().and_then(|status| status.waits.first().cloned());
                self.wait_or_fail(cause.unwrap_or(own)).map(|()| None)
            }
            AssignmentStatus::Overridden => Err(self.overridden()),
            AssignmentStatus::Rejected(cause) => {
                let wait = refused(&cause);
                let first = targets::named(self.request, self.cluster).into_iter().next();
                self.status.components.entry(first.unwrap_or_default().into()).or_default().message = cause;
                Err(Halt::Wait(wait))
            }
        }
    }
}
