//! Masking secrets in text, and shortening text, before it is reported.

use std::{
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
};

const MASK: &str = "***";
const MAX_MESSAGE_BYTES: usize = 1024;

/// Every secret that this agent has seen. A replaced password stays, because the engine may still print it.
#[derive(Default)]
pub struct Secrets(Mutex<Vec<String>>);

impl Secrets {
    pub fn add(&self, value: &str) {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Errors often quote a value, which escapes it.
        let quoted = format!("{value:?}");
        let escaped = quoted.get(1..quoted.len() - 1).unwrap_or_default();
        for form in [value, escaped] {
            if !form.is_empty() && !known.iter().any(|secret| secret == form) {
                known.push(form.to_owned());
            }
        }
        // Longest first, or a secret that holds another would be masked only in part.
        known.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    }

    /// Adds each variable whose name ends in `PASSWORD`. This is for variables that are not marked as credentials.
    pub fn add_passwords(&self, variables: &BTreeMap<String, String>) {
        for (_, value) in variables.iter().filter(|(name, _)| name.ends_with("PASSWORD")) {
            self.add(value);
        }
    }

    /// Adds all credentials except user names: masking `default` or `root` would garble host names and paths.
    pub fn add_credentials(&self, credentials: &BTreeMap<String, String>) {
        let is_user_name = |name: &str| name.ends_with("USER") || name.ends_with("USERNAME");
        for (_, value) in credentials.iter().filter(|(name, _)| !is_user_name(name)) {
            self.add(value);
        }
    }

    pub fn has(&self, value: &str) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().any(|secret| secret == value)
    }

    pub fn mask(&self, text: &str) -> String {
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.iter().fold(text.to_owned(), |text, secret| text.replace(secret, MASK))
    }
}

/// Keeps both ends of a long text: the start says what failed, and programs print the cause last.
pub fn shorten(text: &str) -> String {
    let text = text.trim();
    if text.len() <= MAX_MESSAGE_BYTES {
        return text.to_owned();
    }
    let head = text.floor_char_boundary(MAX_MESSAGE_BYTES / 8);
    let tail = text.ceil_char_boundary(text.len() - MAX_MESSAGE_BYTES * 3 / 4);
    format!("{} [...] {}", &text[..head], &text[tail..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_that_holds_another_is_masked_whole() {
        let secrets = Secrets::default();
        for value in ["", "root", "root-\"x\" 1"] {
            secrets.add(value);
        }
        assert_eq!(secrets.mask("as root with root-\"x\" 1"), "as *** with ***");
        assert_eq!(secrets.mask(&format!("{:?}", "root-\"x\" 1")), "\"***\"");
    }

    #[test]
    fn long_text_keeps_both_ends_and_whole_characters() {
        let short = shorten(&format!("start{}end", "語".repeat(20_000)));
        assert!(short.starts_with("start語") && short.ends_with("語end") && short.len() <= MAX_MESSAGE_BYTES);
    }
}
