//! Writing a request's change into the Cluster, and noticing when another has come between.

use ashlar_api::{Reason, operations::OpsPhase};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Event;

use super::{Halt, Operation, Step, TROUBLE_SECONDS, edits, status, time};

impl Operation<'_, '_> {
    /// Succeeds once the Cluster's spec has the change. That follows from the record alone, so it is made only once.
    pub fn apply(&mut self, undoes: bool) -> Step {
        let edited = match undoes {
            true => edits::undo(self.request, self.cluster, self.status)?,
            false => edits::apply(self.ctx, self.request, self.cluster, self.status)?,
        };
        if edited.spec != self.cluster.spec {
            self.check_base(undoes)?;
        }
        let event = match status::keeper(self.cluster) {
            Some(tool) => Event::warning("Overwritten", status::keeper_notice(tool)),
            None => Event::normal("Applied", format!("changed the spec of {}", self.cluster.key())),
        };
        if edited.spec == self.cluster.spec || !self.ctx.edit(self.cluster, &edited, event) {
            self.status.cluster_generation = self.cluster.metadata.generation;
            return Ok(());
        }
        match self.ctx.waits().into_iter().find(|wait| wait.reason == Reason::WriteRefused) {
            Some(refusal) if self.has_lasted(Reason::WriteRefused, TROUBLE_SECONDS) => Err(refusal.into()),
            _ => Err(Halt::Acting),
        }
    }

    /// Scaling writes whole values, so it must find the ones that it counted from.
    fn check_base(&self, undoes: bool) -> Step {
        let base = match undoes {
            _ if !self.can_be_undone() => return Ok(()),
            true => edits::apply(self.ctx, self.request, self.cluster, self.status)?,
            false => edits::undo(self.request, self.cluster, self.status)?,
        };
        if base.spec == self.cluster.spec { Ok(()) } else { Err(self.overtaken()) }
    }

    pub fn overtaken(&self) -> Halt {
        Halt::End(
            OpsPhase::Aborted,
            self.cluster.key().wait(Reason::Overtaken, "a later request or edit has overridden the change"),
        )
    }

    /// Whether the status has had a wait of this reason for so long, not counting the time before the start.
    pub fn has_lasted(&mut self, reason: Reason, seconds: i64) -> bool {
        let since = self.status.waits.iter().find(|wait| wait.reason == reason).map(|wait| time(&wait.since));
        since.is_some_and(|since| self.ctx.has_elapsed(since.max(time(&self.status.start_timestamp)), seconds))
    }

    pub fn check_not_overtaken(&mut self) -> Step {
        let is_unchanged = self.status.cluster_generation == self.cluster.metadata.generation;
        let holds = || {
            edits::apply(self.ctx, self.request, self.cluster, self.status).is_ok_and(|it| it.spec == self.cluster.spec)
        };
        if is_unchanged || holds() {
            return Ok(());
        }
        Err(self.overtaken())
    }
}
