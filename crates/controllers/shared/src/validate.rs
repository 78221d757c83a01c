//! What the checks of all definitions share.

use std::collections::BTreeSet;

use ashlar_api::{DefinitionPhase, DefinitionStatus, Reason, Wait};
use ashlar_kinds::AnyObject;

/// Whether a definition may be used, given its status.
pub fn usable(definition: &dyn AnyObject, status: Option<&DefinitionStatus>) -> Result<(), Wait> {
    match status.filter(|status| status.observed_generation == definition.metadata().generation) {
        None => Err(definition.key().wait(Reason::Reconciling, "it is being checked")),
        Some(status) if status.phase == Some(DefinitionPhase::Available) => Ok(()),
        Some(status) => {
            Err(definition.key().wait(Reason::DefinitionUnavailable, &status.message).with_remedy("Correct it."))
        }
    }
}

pub fn status(definition: &dyn AnyObject, verdict: Result<(), String>, remark: String) -> DefinitionStatus {
    DefinitionStatus {
        phase: Some(if verdict.is_ok() { DefinitionPhase::Available } else { DefinitionPhase::Unavailable }),
        message: verdict.err().unwrap_or(remark),
        observed_generation: definition.metadata().generation,
    }
}

pub fn require(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

pub fn distinct<'a>(what: &str, names: impl IntoIterator<Item = &'a String>) -> Result<(), String> {
    let mut seen = BTreeSet::new();
    names.into_iter().try_for_each(|name| require(seen.insert(name), || format!("two {what} are named {name:?}")))
}
