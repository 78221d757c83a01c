//! Reconfiguring: it edits ComponentParameters, and not the Cluster.

use ashlar_api::{Reason, Wait, operations::Reconfigure};
use ashlar_apps::parameters::{Assignment, Verdict};
use ashlar_kinds::AnyObject;
use ashlar_shared::{lookup, validate::distinct};

use super::{Halt, Operation, Step, targets};

impl<'a> Operation<'_, 'a> {
    fn assignments(&self) -> Vec<Assignment<'a>> {
        let assignment = |own: &Reconfigure| Assignment {
            components: lookup::components(self.ctx, self.cluster, &own.component_name),
            values: own.parameters.iter().map(|it| (it.key.clone(), it.value.clone())).collect(),
            templates: Default::default(),
        };
        self.request.spec.reconfigures.iter().map(assignment).collect()
    }

    pub fn check_parameters(&self) -> Result<(), Wait> {
        let invalid = |fault: String| self.request.key().invalid(fault);
        for own in &self.request.spec.reconfigures {
            distinct("parameters", own.parameters.iter().map(|it| &it.key)).map_err(|fault| invalid(fault.into()))?;
            if own.parameters.is_empty() {
                return Err(invalid(format!("it gives {} no parameters", own.component_name)));
            }
        }
        self.assignments().iter().try_for_each(|it| it.check(self.ctx)).map_err(invalid)
    }

    pub fn write_parameters(&mut self) -> Step {
        self.assignments().iter().try_for_each(|it| it.write(self.ctx)).or_else(|wait| {
            let refusal = self.ctx.waits().into_iter().next();
            self.stall(refusal.unwrap_or(wait))
        })
    }

    /// Succeeds once the pods are taking the change, or have. A refusal is on record before the change is taken back,
    /// because that removes every other trace of it.
    pub fn await_parameters(&mut self) -> Step<Option<Wait>> {
        let assignments = self.assignments();
        let refused = |cause: &str| self.request.key().wait(Reason::ParameterRejected, cause);
        if let Some(member) = self.status.components.values().find(|member| !member.message.is_empty()) {
            let fault = refused(&member.message).with_remedy(match assignments.len() {
                1 => "The last good settings are back.",
                _ => "The last good settings are back in that member. The others keep the change.",
            });
            return Err(if assignments.iter().all(|it| it.take_back(self.ctx)) { fault.into() } else { Halt::Acting });
        }
        match Assignment::verdict_of(self.ctx, &assignments) {
            Verdict::Finished => Ok(None),
            Verdict::Underway(wait) if wait.reason == Reason::Updating => Ok(Some(wait)),
            Verdict::Underway(own) => {
                let cause = self.cluster.status.as_ref().and_then(|status| status.waits.first().cloned());
                self.stall(cause.unwrap_or(own)).map(|()| None)
            }
            Verdict::Overridden => Err(self.overtaken()),
            Verdict::Refused(cause) => {
                let wait = refused(&cause);
                let first = targets::named(self.request, self.cluster).into_iter().next();
                self.status.components.entry(first.unwrap_or_default().into()).or_default().message = cause;
                Err(Halt::Wait(wait))
            }
        }
    }
}
