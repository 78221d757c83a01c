//! Small pieces of text for people: counts, ages and indented JSON.

use anyhow::Result;
use jiff::Timestamp;

/// Such as `1 pod` or `3 pods`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The time since `since` in its largest unit, as kubectl prints ages.
pub fn age(since: Option<Timestamp>) -> String {
    let Some(since) = since else { return String::new() };
    match Timestamp::now().duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Indented JSON that ends with a newline.
pub fn json_text(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}
