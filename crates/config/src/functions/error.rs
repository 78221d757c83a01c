//! The errors of template functions.

use crate::limits::LimitError;

/// Why a template may not call a function, or why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum FunctionError {
    #[error("function {0} is not supported")]
    Unsupported(String),
    #[error("function {name} is refused, because its result depends on {input}")]
    Impure { name: String, input: &'static str },
    #[error(
        "function {0} is refused, because it runs a template from another ConfigMap; \
         use `define` and `template` in this file"
    )]
    RunsOtherTemplate(String),

    #[error("takes {expected} arguments, not {given}")]
    ArgumentCount { expected: usize, given: usize },
    #[error("takes at least {0} arguments")]
    TooFewArguments(usize),
    #[error("argument {position} must be {expected}, not {given}")]
    ArgumentType { position: usize, expected: &'static str, given: &'static str },
    #[error("argument {0} is negative")]
    NegativeArgument(usize),
    #[error(transparent)]
    Limit(#[from] LimitError),
    #[error("{what} is longer than {} KiB", .max_bytes >> 10)]
    TooLong { what: &'static str, max_bytes: usize },

    #[error("division by zero")]
    DivisionByZero,
    #[error("an operand is not finite")]
    NotFinite,
    #[error("the range is outside a list of {0} items")]
    RangeOutsideList(usize),
    #[error("bytes {start} to {end} are not whole characters of a text of {length} bytes")]
    RangeOutsideText { start: usize, end: usize, length: usize },
    #[error("this is not Base64")]
    NotBase64,
    #[error("the result is not UTF-8")]
    NotUtf8,
    #[error("this is not YAML: {0}")]
    NotYaml(String),
    #[error("the text is not a YAML {0}")]
    WrongYamlType(&'static str),
    #[error("{0:?} is not a quantity")]
    NotQuantity(String),
    #[error("{0:?} is not a version")]
    NotVersion(String),
    #[error("{0:?} is not a version constraint")]
    NotVersionConstraint(String),
    #[error("{0} has a valueFrom, and only a literal value can be read; use a var")]
    EnvNotLiteral(String),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Regex(#[from] regex::Error),
    /// gotmpl's formatter failed with this message.
    #[error("{0}")]
    Printf(String),
    /// The template called `fail` or `failed` with this message.
    #[error("{0}")]
    Raised(String),
}
