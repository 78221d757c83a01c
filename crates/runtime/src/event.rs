//! Kubernetes Events.

/// An Event on the reconciled object. It is recorded only if the write or mutation that carries it succeeds.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub warning: bool,
    pub reason: String,
    pub message: String,
}

impl Event {
    pub fn normal(reason: impl ToString, message: impl Into<String>) -> Self {
        Self { warning: false, reason: reason.to_string(), message: message.into() }
    }

    pub fn warning(reason: impl ToString, message: impl Into<String>) -> Self {
        Self { warning: true, ..Self::normal(reason, message) }
    }
}
