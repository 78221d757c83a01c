//! The limits on rendering a template. Templates run inside the operator, so none may starve its other work.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gotmpl::Value;

/// The most bytes in a template, in a value and in the output: what a ConfigMap can hold.
pub const MAX_BYTES: usize = 1 << 20;
/// Each operand that is evaluated and each iteration of a loop is a step.
const MAX_STEPS: usize = 200_000;
/// The bytes that all functions together may read and return.
const MAX_FUNCTION_BYTES: usize = 64 << 20;
const MAX_VALUE_DEPTH: usize = 32;
/// The bytes that a value counts for, besides its text.
pub const VALUE_OVERHEAD: usize = 16;

/// The limit that a rendering has exceeded.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum LimitError {
    #[error("rendering takes more than {MAX_STEPS} steps")]
    Steps,
    #[error("functions handle more than {} MiB in all", MAX_FUNCTION_BYTES >> 20)]
    FunctionBytes,
    #[error("the result would exceed {} MiB", MAX_BYTES >> 20)]
    ResultSize,
    #[error("a value is nested more than {MAX_VALUE_DEPTH} deep")]
    ValueDepth,
}

/// What one rendering has used, and its current line. The fields are atomic because gotmpl needs `Sync` functions.
#[derive(Default)]
pub struct Budget {
    steps: AtomicUsize,
    function_bytes: AtomicUsize,
    line: AtomicUsize,
}

impl Budget {
    pub fn line(&self) -> usize {
        self.line.load(Relaxed)
    }

    /// Records the current line, and charges `steps`.
    pub fn step(&self, line: usize, steps: usize) -> Result<(), LimitError> {
        self.line.store(line, Relaxed);
        if self.steps.fetch_add(steps, Relaxed) + steps > MAX_STEPS {
            return Err(LimitError::Steps);
        }
        Ok(())
    }

    /// Charges for a value that a function reads or returns, and returns the value's size.
    pub fn charge(&self, value: &Value) -> Result<usize, LimitError> {
        let size = size_of_value(value, 0)?;
        if self.function_bytes.fetch_add(size, Relaxed) + size > MAX_FUNCTION_BYTES {
            return Err(LimitError::FunctionBytes);
        }
        Ok(size)
    }
}

/// Refuses a result that is too large. Where a function can predict its size, it calls this before it allocates.
pub fn check_size(bytes: usize) -> Result<(), LimitError> {
    if bytes > MAX_BYTES { Err(LimitError::ResultSize) } else { Ok(()) }
}

/// Returns a value's size in bytes. Shared parts count each time they appear, as they would when printed.
pub fn size_of_value(value: &Value, depth: usize) -> Result<usize, LimitError> {
    if depth > MAX_VALUE_DEPTH {
        return Err(LimitError::ValueDepth);
    }
    let content = match value {
        Value::String(text) => text.len(),
        Value::List(items) => items.iter().map(|item| size_of_value(item, depth + 1)).sum::<Result<_, _>>()?,
        Value::Map(entries) => entries
            .iter()
            .map(|(key, item)| Ok(key.len() + size_of_value(item, depth + 1)?))
            .sum::<Result<_, LimitError>>()?,
        _ => 0,
    };
    Ok(VALUE_OVERHEAD + content)
}

/// A writer that fails at [`MAX_BYTES`].
#[derive(Default)]
pub struct Output(pub String);

impl std::fmt::Write for Output {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        check_size(self.0.len() + text.len()).map_err(|_| std::fmt::Error)?;
        self.0.push_str(text);
        Ok(())
    }
}
