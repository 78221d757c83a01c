//! Why a request to the API server failed.

/// How the API server words [`RefusalCause::Escalation`]. Its answer has no code or detail of its own.
pub const ESCALATION_REFUSED: &str = "is attempting to grant RBAC permissions not currently held";
/// The remedy for [`RefusalCause::Escalation`].
pub const ALLOW_ESCALATION: &str = "Set the installation's value addOnRoles to true. In the sandbox, run `ashlar up`.";

/// A request that the API server did not carry out, or did not answer.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub cause: RefusalCause,
    /// The API server's words, for people to read.
    pub message: String,
}

/// The causes that the runtime and the controllers tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalCause {
    /// The object has been created, changed or deleted since it was read.
    Stale,
    /// The object's namespace does not exist.
    NamespaceMissing,
    /// The object's namespace is being deleted, and takes no new objects.
    NamespaceTerminating,
    /// The operator lacks the right to make the request.
    NotAuthorized,
    /// The role or binding would grant rights that the operator does not have.
    Escalation,
    /// Any other refusal, or no answer. A request without an answer may have been carried out.
    Other,
}

impl Refusal {
    pub fn new(cause: RefusalCause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into() }
    }

    /// A refusal with the cause [`RefusalCause::Other`].
    pub fn other(message: impl Into<String>) -> Self {
        Self::new(RefusalCause::Other, message)
    }

    /// Whether the cache may only have been behind. Such a write is retried soon, and reported only if it keeps
    /// failing.
    pub fn is_stale(&self) -> bool {
        matches!(self.cause, RefusalCause::Stale | RefusalCause::NamespaceMissing)
    }
}
