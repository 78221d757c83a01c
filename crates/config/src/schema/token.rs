//! The tokenizer for CUE.

use super::rule::Atom;
use super::{Cause, Result};

#[derive(Clone, Debug, PartialEq)]
pub enum Token<'a> {
    Name(&'a str),
    Literal(Atom),
    Punct(&'static str),
    /// An attribute's name, and the text in its parentheses.
    Attribute(&'a str, &'a str),
    End,
}

const PUNCTUATION: &[&str] = &[
    ":", "?", "&", "|", "*", ">=", "<=", "!=", "!~", "=~", "...", ",", "{", "}", "[", "]", "(", ")", "<", ">", "=",
    "!", "+", "-", "/", ".",
];

/// Returns each token with its line. As in CUE, a line break after a value counts as a comma.
pub fn split(source: &str) -> Result<Vec<(Token<'_>, usize)>> {
    let mut tokens = Vec::new();
    let mut rest = source.trim_start_matches('\u{feff}');
    let mut line = 1;
    loop {
        rest = rest.trim_start_matches([' ', '\t', '\r']);
        if rest.is_empty() {
            tokens.push((Token::End, line));
            return Ok(tokens);
        } else if rest.starts_with("//") {
            rest = &rest[rest.find('\n').unwrap_or(rest.len())..];
        } else if let Some(after) = rest.strip_prefix('\n') {
            let ends_value = |token: &Token| !matches!(token, Token::Punct(m) if !["}", "]", ")", "..."].contains(m));
            if tokens.last().is_some_and(|(token, _)| ends_value(token)) {
                tokens.push((Token::Punct(","), line));
            }
            rest = after;
            line += 1;
        } else {
            let (token, after) = next(rest).map_err(|cause| cause.at_line(line))?;
            tokens.push((token, line));
            rest = after;
        }
    }
}

fn next(text: &str) -> Result<(Token<'_>, &str)> {
    let is_word = |c: char| c.is_alphanumeric() || "_#$".contains(c);
    if text.trim_start_matches('#').starts_with(['"', '\'']) {
        string(text).map(|(text, rest)| (Token::Literal(Atom::Text(text)), rest))
    } else if text.strip_prefix('.').unwrap_or(text).starts_with(|c: char| c.is_ascii_digit()) {
        let ends = |(at, c): &(usize, char)| {
            !(is_word(*c) || *c == '.' || "+-".contains(*c) && text[..*at].ends_with(['e', 'E']))
        };
        let (word, rest) = text.split_at(text.char_indices().find(ends).map_or(text.len(), |(at, _)| at));
        let number = Atom::number(&word.replace('_', ""));
        let number = number.ok_or_else(|| Cause::UnsupportedNumber(word.to_owned()))?;
        Ok((Token::Literal(number), rest))
    } else if text.starts_with(is_word) {
        let (name, rest) = text.split_at(text.find(|c| !is_word(c)).unwrap_or(text.len()));
        Ok((Token::Name(name), rest))
    } else if let Some(text) = text.strip_prefix('@') {
        let (name, rest) = text.split_at(text.find(|c| !is_word(c)).unwrap_or(text.len()));
        let mut depth = 0;
        let mut quoted = false;
        let end = rest.bytes().take_while(|byte| *byte != b'\n').position(|byte| {
            quoted ^= byte == b'"';
            depth += i32::from(!quoted && byte == b'(') - i32::from(!quoted && byte == b')');
            depth <= 0
        });
        let end = end.filter(|_| rest.starts_with('(')).ok_or(Cause::MalformedAttribute)?;
        Ok((Token::Attribute(name, &rest[1..end]), &rest[end + 1..]))
    } else {
        let mark = PUNCTUATION.iter().find_map(|mark| Some((Token::Punct(mark), text.strip_prefix(mark)?)));
        mark.ok_or_else(|| Cause::UnexpectedCharacter(text.chars().next().unwrap_or_default()))
    }
}

fn string(text: &str) -> Result<(String, &str)> {
    let (hashes, text) = text.split_at(text.len() - text.trim_start_matches('#').len());
    let (quote, mut rest) = text.split_at(1);
    if hashes.len() > 8 || hashes.is_empty() && text.starts_with(&quote.repeat(3)) {
        return Err(Cause::UnsupportedString);
    }
    let mut content = String::new();
    loop {
        let mut chars = rest.chars();
        let c = chars.next().filter(|c| *c != '\n').ok_or(Cause::UnclosedString)?;
        rest = chars.as_str();
        match rest.strip_prefix(hashes) {
            Some(after) if quote.starts_with(c) => return Ok((content, after)),
            Some(after) if c == '\\' => {
                let (c, width) = escape(after)?;
                content.push(c);
                rest = &after[width..];
            }
            _ => content.push(c),
        }
    }
}

/// Decodes the text after a backslash. Returns the character, and the number of bytes consumed.
fn escape(text: &str) -> Result<(char, usize)> {
    let coded =
        |digits: usize| Some((char::from_u32(u32::from_str_radix(text.get(1..=digits)?, 16).ok()?)?, digits + 1));
    let found = match text.chars().next().unwrap_or_default() {
        '(' => return Err(Cause::Interpolation),
        c @ ('\\' | '/' | '"' | '\'') => Some((c, 1)),
        'x' => coded(2),
        'u' => coded(4),
        'U' => coded(8),
        c => "abfnrtv".find(c).map(|at| (char::from(b"\x07\x08\x0c\n\r\t\x0b"[at]), 1)),
    };
    found.ok_or(Cause::UnknownEscape)
}
