//! What one rendering may cost. Templates run inside the operator, so one of them must not starve the rest.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gotmpl::Value;

/// The most bytes in a template, in a value and in the output: what a ConfigMap can hold.
pub const MAX_BYTES: usize = 1 << 20;
/// Each operand that is evaluated and each turn of a loop is a step.
const MAX_STEPS: usize = 200_000;
/// The bytes that all functions together may read and return.
const MAX_TRAFFIC: usize = 64 << 20;
const MAX_VALUE_DEPTH: usize = 32;
/// What a value weighs besides its text.
pub const VALUE_OVERHEAD: usize = 16;

/// The spending of one rendering, and how far it has come. Atomic only because gotmpl wants `Sync` functions.
#[derive(Default)]
pub struct Budget {
    steps: AtomicUsize,
    traffic: AtomicUsize,
    line: AtomicUsize,
}

impl Budget {
    pub fn line(&self) -> usize {
        self.line.load(Relaxed)
    }

    pub fn step(&self, line: usize, steps: usize) -> Result<(), String> {
        self.line.store(line, Relaxed);
        if self.steps.fetch_add(steps, Relaxed) + steps > MAX_STEPS {
            return Err(format!("rendering takes more than {MAX_STEPS} steps"));
        }
        Ok(())
    }

    /// Pays for a value that a function reads or returns, and gives its weight.
    pub fn charge(&self, value: &Value) -> Result<usize, String> {
        let weight = weigh(value, 0)?;
        if self.traffic.fetch_add(weight, Relaxed) + weight > MAX_TRAFFIC {
            return Err(format!("functions handle more than {} MiB in all", MAX_TRAFFIC >> 20));
        }
        Ok(weight)
    }
}

/// Refuses a size, before the memory is taken wherever it can be foreseen.
pub fn fit(bytes: usize) -> Result<(), String> {
    if bytes > MAX_BYTES { Err(format!("the result would exceed {} MiB", MAX_BYTES >> 20)) } else { Ok(()) }
}

/// Shared parts count each time they appear, as they would when printed.
pub fn weigh(value: &Value, depth: usize) -> Result<usize, String> {
    if depth > MAX_VALUE_DEPTH {
        return Err(format!("a value is nested more than {MAX_VALUE_DEPTH} deep"));
    }
    let content = match value {
        Value::String(text) => text.len(),
        Value::List(items) => items.iter().map(|item| weigh(item, depth + 1)).sum::<Result<_, _>>()?,
        Value::Map(entries) => {
            entries.iter().map(|(key, item)| Ok(key.len() + weigh(item, depth + 1)?)).sum::<Result<_, String>>()?
        }
        _ => 0,
    };
    Ok(VALUE_OVERHEAD + content)
}

/// A writer that fails at [`MAX_BYTES`].
#[derive(Default)]
pub struct Output(pub String);

impl std::fmt::Write for Output {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        fit(self.0.len() + text.len()).map_err(|_| std::fmt::Error)?;
        self.0.push_str(text);
        Ok(())
    }
}
