//! Helpers for error messages. Errors end up in a status and may quote input of any size, so their length is bounded.

use crate::limits::MAX_BYTES;

pub const MAX_CAUSE_CHARS: usize = 300;

/// Cuts the text to `max_chars` characters, the last of which is then an ellipsis.
pub fn truncate(text: &str, max_chars: usize) -> String {
    if text.chars().nth(max_chars).is_none() {
        text.to_owned()
    } else {
        text.chars().take(max_chars - 1).chain(['…']).collect()
    }
}

pub fn truncate_cause(cause: &impl ToString) -> String {
    truncate(&cause.to_string(), MAX_CAUSE_CHARS)
}

/// Words one of gotmpl's errors for the author of a template.
pub fn describe_gotmpl_error(error: gotmpl::TemplateError) -> String {
    use gotmpl::TemplateError::{Exec, MissingKey, RecursionLimit, Write};
    match error {
        Exec(cause) => cause,
        MissingKey { key } => format!("{key} is not set; `index . \"{key}\"` reads a var that may be absent"),
        RecursionLimit => "blocks and calls of templates are nested more than 200 deep".to_owned(),
        Write => format!("the output is larger than {} MiB", MAX_BYTES >> 20),
        other => other.to_string(),
    }
}

/// Quotes a key for a message, and shortens it.
pub fn quote_key(key: &str) -> String {
    format!("{:?}", truncate(key, 64))
}

/// Quotes a value for a message, and shortens it.
pub fn quote_value(value: &str) -> String {
    format!("{:?}", truncate(value, 40))
}
