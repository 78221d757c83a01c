//! The errors of reading a schema, and of checking a parameter against it.

use super::{MAX_DEPTH, MAX_PATTERNS};
use crate::limits::MAX_BYTES;
use crate::message::{quote_key, quote_value, truncate_cause};

/// Why a schema cannot be used, or rejects a parameter. The message is short enough for a status.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", truncate_cause(.0))]
pub struct SchemaError(Cause);

impl From<Cause> for SchemaError {
    fn from(cause: Cause) -> Self {
        Self(cause)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    /// Another cause with its location in the schema, such as `line 3`.
    #[error("{location}: {cause}")]
    At { location: String, cause: Box<Cause> },

    #[error("the schema is larger than {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("the schema is nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("the schema has more than {MAX_PATTERNS} different regular expressions")]
    TooManyPatterns,
    #[error("references are cyclic or take too many steps; write the constraints out")]
    TooManySteps,
    #[error("{} is not a usable regular expression: {reason}", quote_value(.pattern))]
    InvalidPattern { pattern: String, reason: String },

    #[error("the schema is not an object with `properties`")]
    NotAnObject,
    #[error(
        "property {} has type {}; use string, integer, number, boolean, array or object",
        quote_key(.property),
        quote_key(.type_name)
    )]
    UnknownType { property: String, type_name: String },

    #[error("topLevelKey names {}, which the schema does not define", quote_key(.0))]
    UndefinedTopLevelKey(String),
    #[error("reference {} is not defined", quote_key(.0))]
    UndefinedReference(String),
    #[error("{0} is not supported; use types, literals, bounds, patterns, & and |")]
    UnsupportedConstruct(&'static str),
    #[error("{0} is expected here")]
    Expected(String),
    #[error("{0} takes a string")]
    NeedsString(&'static str),
    #[error("character {0:?} is not expected")]
    UnexpectedCharacter(char),
    #[error("number {} is not supported; use decimal digits", quote_value(.0))]
    UnsupportedNumber(String),
    #[error("an attribute must look like @name(…), on one line")]
    MalformedAttribute,
    #[error("@{0} has an unknown base unit; write one such as 8KB or 1s")]
    UnknownBaseUnit(String),
    #[error("a multi-line string, or one with more than 8 #, is not supported; use \"…\"")]
    UnsupportedString,
    #[error("a string is not closed on its line")]
    UnclosedString,
    #[error("interpolation is not supported; write the text out")]
    Interpolation,
    #[error("a string has an unknown escape; write a backslash twice")]
    UnknownEscape,

    #[error("parameter {} is not known{}", quote_key(.key), suggestion(.nearest.as_deref()))]
    UnknownParameter { key: String, nearest: Option<String> },
    #[error("parameter {} cannot be {}; it must be {allowed}", quote_key(.key), quote_value(.value))]
    InvalidValue { key: String, value: String, allowed: String },
    #[error("parameter {} cannot be checked: {cause}", quote_key(.key))]
    CannotCheck { key: String, cause: Box<Cause> },
}

impl Cause {
    pub fn at(self, location: String) -> Self {
        Self::At { location, cause: Box::new(self) }
    }

    pub fn at_line(self, line: usize) -> Self {
        self.at(format!("line {line}"))
    }
}

fn suggestion(nearest: Option<&str>) -> String {
    nearest.map(|name| format!("; did you mean {}?", quote_key(name))).unwrap_or_default()
}
