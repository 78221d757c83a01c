//! The result of a step of a backup or restore: success, a wait, or a failure.

use ashlar_api::Wait;
use ashlar_runtime::Context;
use ashlar_shared::overdue;

/// Why a step has not succeeded.
#[derive(Clone)]
pub enum Stop {
    /// The step may succeed in a later reconcile.
    Wait(Wait),
    /// Waiting would not help.
    Fail(Wait),
}

impl From<Wait> for Stop {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

impl Stop {
    /// The cause, for callers that treat a failure like a wait.
    pub fn into_wait(self) -> Wait {
        let (Self::Wait(wait) | Self::Fail(wait)) = self;
        wait
    }
}

pub type Step<T = ()> = Result<T, Stop>;

/// The waits of this reconcile, each with the time since which it has lasted.
pub fn dated_waits(ctx: &mut Context, old: &[Wait]) -> Vec<Wait> {
    let mut waits = ctx.waits();
    for wait in &mut waits {
        overdue::date(ctx, wait, old);
    }
    waits
}
