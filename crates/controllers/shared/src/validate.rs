//! Checks of a spec, and the status of a definition that has been checked.

use std::collections::BTreeSet;

use ashlar_api::{DefinitionPhase, DefinitionStatus, Reason, Wait};
use ashlar_kinds::AnyObject;

/// Why a spec is not valid, in words for its author.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

impl Invalid {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }
}

/// Lets the error be the message of a wait or a status.
impl From<Invalid> for String {
    fn from(invalid: Invalid) -> Self {
        invalid.0
    }
}

/// Succeeds if the definition's current generation has passed its checks.
pub fn usable(definition: &dyn AnyObject, status: Option<&DefinitionStatus>) -> Result<(), Wait> {
    match status.filter(|status| status.observed_generation == definition.metadata().generation) {
        None => Err(definition.key().wait(Reason::Reconciling, "it is being checked")),
        Some(status) if status.phase == Some(DefinitionPhase::Available) => Ok(()),
        Some(status) => {
            Err(definition.key().wait(Reason::DefinitionUnavailable, &status.message).with_remedy("Correct it."))
        }
    }
}

/// The status of a checked definition. `remark` is the message of one that is valid.
pub fn status(definition: &dyn AnyObject, verdict: Result<(), Invalid>, remark: String) -> DefinitionStatus {
    DefinitionStatus {
        phase: Some(if verdict.is_ok() { DefinitionPhase::Available } else { DefinitionPhase::Unavailable }),
        message: verdict.err().map_or(remark, String::from),
        observed_generation: definition.metadata().generation,
    }
}

/// Fails with `message` unless the condition holds.
pub fn require(holds: bool, message: impl FnOnce() -> String) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid::new(message())) }
}

/// Fails if a name occurs twice. `what` is a plural, such as "containers".
pub fn distinct<'a>(what: &str, names: impl IntoIterator<Item = &'a String>) -> Result<(), Invalid> {
    let mut seen = BTreeSet::new();
    names.into_iter().try_for_each(|name| require(seen.insert(name), || format!("two {what} are named {name:?}")))
}
