//! Shortens names that become part of longer ones.

/// At most `length` characters of a name, so that more can follow.
pub fn truncate(name: &str, length: usize) -> &str {
    name.get(..length).unwrap_or(name).trim_end_matches(['-', '.'])
}
