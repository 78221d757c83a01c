//! What a built-in engine is made with.

pub mod backup;
pub mod driver;
pub mod parameters;

/// Puts values in the `${name}` blanks of a manifest.
pub fn fill(text: &str, blanks: &[(&str, &str)]) -> String {
    blanks.iter().fold(text.to_owned(), |text, (name, value)| text.replace(&format!("${{{name}}}"), value))
}
