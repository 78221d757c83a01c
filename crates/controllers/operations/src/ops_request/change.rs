//! Writes a request's change into the Cluster, and detects when another edit has overridden it.

use ashlar_api::{Reason, operations::OpsPhase};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Event;

use super::{FAILURE_TIMEOUT_SECONDS, Halt, Operation, Step, edits, time};
use crate::gitops;

impl Operation<'_, '_> {
    /// Succeeds once the Cluster's spec has the change, or with `undoes` no longer has it. The edit is computed from the
    /// request's status alone, so repeating it changes nothing.
    pub fn apply(&mut self, undoes: bool) -> Step {
        let edited = if undoes {
            edits::undo(self.request, self.cluster, self.status)?
        } else {
            edits::apply(self.ctx, self.request, self.cluster, self.status)?
        };
        if edited.spec != self.cluster.spec {
            self.check_base(undoes)?;
        }
        let event = match gitops::tool(self.cluster) {
            Some(tool) => Event::warning("Overwritten", gitops::notice(tool)),
            None => Event::normal("Applied", format!("changed the spec of {}", self.cluster.key())),
        };
        let [stored, changed] = self.cluster.with_edit_as_stored(&edited);
        if edited.spec == self.cluster.spec || !self.ctx.edit(&stored, &changed, event) {
            self.status.cluster_generation = self.cluster.metadata.generation;
            return Ok(());
        }
        match self.ctx.waits().into_iter().find(|wait| wait.reason == Reason::WriteRefused) {
            Some(refusal) if self.has_lasted(Reason::WriteRefused, FAILURE_TIMEOUT_SECONDS) => Err(refusal.into()),
            _ => Err(Halt::Acting),
        }
    }

    /// Scaling writes absolute values, so the Cluster must still have the values that they were computed from.
    fn check_base(&self, undoes: bool) -> Step {
        if !self.can_be_undone() {
            return Ok(());
        }
        let base = if undoes {
            edits::apply(self.ctx, self.request, self.cluster, self.status)?
        } else {
            edits::undo(self.request, self.cluster, self.status)?
        };
        if base.spec == self.cluster.spec { Ok(()) } else { Err(self.overridden()) }
    }

    pub fn overridden(&self) -> Halt {
        Halt::End(
            OpsPhase::Aborted,
            self.cluster.key().wait(Reason::Overtaken, "a later request or edit has overridden the change"),
        )
    }

    /// Whether the status has had a wait with this reason for `seconds`, not counting the time before the request started.
    pub fn has_lasted(&mut self, reason: Reason, seconds: i64) -> bool {
        let since = self.status.waits.iter().find(|wait| wait.reason == reason).map(|wait| time(&wait.since));
        since.is_some_and(|since| self.ctx.has_elapsed(since.max(time(&self.status.start_timestamp)), seconds))
    }

    pub fn check_not_overridden(&mut self) -> Step {
        let is_unchanged = self.status.cluster_generation == self.cluster.metadata.generation;
        let has_change = || {
            edits::apply(self.ctx, self.request, self.cluster, self.status)
                .is_ok_and(|edited| edited.spec == self.cluster.spec)
        };
        if is_unchanged || has_change() {
            return Ok(());
        }
        Err(self.overridden())
    }
}
