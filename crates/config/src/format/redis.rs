//! The lines of `redis.conf`.

use super::{InvalidSetting, Result};

pub const MAX_KEY_WORDS: usize = 4;

/// Splits a line into words as redis-server does. Returns `None` if a quote is unclosed or is followed by text.
pub fn redis_words(line: &str) -> Option<Vec<String>> {
    let mut rest = line.as_bytes().trim_ascii_start();
    let mut words = Vec::new();
    while !rest.is_empty() {
        let mut word = Vec::new();
        let mut quote = None;
        loop {
            let (byte, width) = match (quote, rest) {
                (None, [] | [b' ' | b'\t' | b'\r' | b'\n', ..]) => break,
                (Some(_), []) => return None,
                (None, [mark @ (b'"' | b'\''), tail @ ..]) => {
                    quote = Some(*mark);
                    rest = tail;
                    continue;
                }
                (Some(mark), [byte, tail @ ..]) if mark == *byte => {
                    if !tail.first().is_none_or(u8::is_ascii_whitespace) {
                        return None;
                    }
                    rest = tail;
                    break;
                }
                (Some(b'"'), [b'\\', b'x', high, low, ..]) if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => {
                    (*hex::decode([*high, *low]).ok()?.first()?, 4)
                }
                (Some(b'"'), [b'\\', byte, ..]) => {
                    (b"nrtba".iter().position(|known| known == byte).map_or(*byte, |at| b"\n\r\t\x08\x07"[at]), 2)
                }
                (Some(b'\''), [b'\\', b'\'', ..]) => (b'\'', 2),
                (_, [byte, ..]) => (*byte, 1),
            };
            word.push(byte);
            rest = &rest[width..];
        }
        words.push(String::from_utf8_lossy(&word).into_owned());
        rest = rest.trim_ascii_start();
    }
    Some(words)
}

pub fn check(key: &str, value: &str) -> Result<(), InvalidSetting> {
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if !key.split(' ').all(is_word) || key.split(' ').count() > MAX_KEY_WORDS {
        return Err(InvalidSetting::RedisName);
    }
    if key.split(' ').next().is_some_and(|word| word.eq_ignore_ascii_case("include")) {
        return Err(InvalidSetting::Include);
    }
    redis_words(value).map(drop).ok_or(InvalidSetting::UnbalancedRedisQuotes)
}

/// The key and the value of a line that is neither blank nor a comment.
pub fn split(line: &str) -> (String, &str) {
    fn word(text: &str) -> (String, &str) {
        let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
        (word.trim_matches(['"', '\'']).to_ascii_lowercase(), rest.trim_start())
    }
    let (key, value) = word(line);
    // Each class of client has its own line, so the class is part of the key.
    if key == "client-output-buffer-limit" && !value.is_empty() {
        let (class, value) = word(value);
        return (format!("{key} {class}"), value);
    }
    (key, value)
}

/// Returns the keys that select this line in an edit, longest first.
pub fn keys(line: &str) -> Vec<String> {
    let words: Vec<_> = line.split_whitespace().take(MAX_KEY_WORDS).map(|w| w.trim_matches(['"', '\''])).collect();
    (1..=words.len()).rev().map(|count| words[..count].join(" ").to_ascii_lowercase()).collect()
}
