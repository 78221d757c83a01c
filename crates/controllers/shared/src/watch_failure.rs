//! What controllers say while the operator cannot watch a kind that they read.

use ashlar_api::{Reason, Wait};
use ashlar_kinds::{Key, Kind};
use ashlar_runtime::{Context, Family, WatchFailure};

/// The wait for any failed watch, also one that leaves the cache merely stale.
pub fn any(ctx: &Context, family: Family) -> Option<Wait> {
    ctx.watch_failure(family).map(wait)
}

/// The wait for a kind that was never listed. What is not in the cache may well exist, so nothing may be written.
pub fn total(ctx: &Context, family: Family) -> Option<Wait> {
    ctx.watch_failure(family).filter(|failure| failure.is_total).map(wait)
}

fn wait(failure: &WatchFailure) -> Wait {
    let message = format!("the operator cannot watch {}: {}", failure.kind.resource().plural, failure.message);
    Key::new(Kind::ClusterRole, "", "ashlar-operator")
        .wait(Reason::Forbidden, message)
        .with_remedy("Restore it, and the CRDs.")
}
