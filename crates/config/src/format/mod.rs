//! Reading and editing the settings of a configuration file.

mod error;
mod lines;
mod redis;
mod toml;
mod tree;
mod xml;
mod yaml;

use std::collections::BTreeMap;

pub use error::FormatError;
pub use redis::redis_words;

use crate::limits::MAX_BYTES;
use error::{Cause, InvalidSetting};

type Result<T, E = Cause> = std::result::Result<T, E>;
type Settings = BTreeMap<String, String>;
type Edit = (String, Option<Setting>);

/// The longest key, including its parents' names. The limit keeps the flattened settings in proportion to the file.
pub const MAX_KEY_BYTES: usize = 512;
const MAX_DEPTH: usize = 32;
const BOM: char = '\u{feff}';

/// The syntax of a configuration file.
#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    Dotenv,
    /// An empty `section` means the lines before the first section.
    Ini {
        section: String,
    },
    Json,
    Properties,
    PropsPlus,
    PropsUltra,
    Redis,
    Toml,
    /// Keys start with the name of the root element.
    Xml,
    Yaml,
}

/// A value with the type that JSON, YAML and TOML write it as.
#[derive(Clone, Debug, PartialEq)]
pub enum Scalar {
    Text(String),
    Number(String),
    Bool(bool),
}

/// A value to set. Line formats and XML write `text`.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub text: String,
    pub typed: Scalar,
}

impl Setting {
    /// Infers the type of a value that has no schema. Numbers follow JSON's syntax, so `007` is text.
    pub fn guess(text: &str) -> Self {
        let typed = match text.parse() {
            Ok(flag) => Scalar::Bool(flag),
            Err(_) if is_number(text) => Scalar::Number(text.to_owned()),
            Err(_) => Scalar::Text(text.to_owned()),
        };
        Self { text: text.to_owned(), typed }
    }
}

pub fn is_number(text: &str) -> bool {
    text.trim() == text && serde_json::from_str::<serde_json::Number>(text).is_ok()
}

impl Format {
    /// Refuses a key or value that could add, swallow or change another line or setting.
    pub fn check(&self, key: &str, value: &str) -> Result<(), FormatError> {
        Ok(self.validate(key, value).map_err(|reason| reason.for_key(key))?)
    }

    /// Returns all scalar settings, with nested keys joined by dots. If a key is repeated, its last value wins.
    ///
    /// Line formats keep a value's quotes and drop a comment after it. Redis keys come in lower case.
    pub fn read(&self, file: &str) -> Result<BTreeMap<String, String>, FormatError> {
        let file = body(file)?;
        Ok(match self {
            Self::Json => tree::from_json(file)?.settings()?,
            Self::Yaml => yaml::parse(file)?.settings()?,
            Self::Toml => toml::read(file)?,
            Self::Xml => xml::read(file)?,
            _ => lines::read(self, file)?,
        })
    }

    /// Sets (`Some`) or removes (`None`) keys. JSON and YAML are reformatted; other formats keep all unedited text.
    pub fn edit(&self, file: &str, edits: &[(String, Option<Setting>)]) -> Result<String, FormatError> {
        if edits.is_empty() {
            return Ok(file.to_owned());
        }
        for (key, setting) in edits {
            self.check(key, setting.as_ref().map_or("", |setting| &setting.text))?;
            match setting.as_ref().map(|setting| &setting.typed) {
                Some(Scalar::Text(text)) if self.is_nested() => self.check(key, text)?,
                Some(Scalar::Number(number)) if self.is_nested() && !is_number(number) => {
                    return Err(InvalidSetting::NotDecimal.for_key(key).into());
                }
                _ => {}
            }
        }
        let text = body(file)?;
        let newline = if file.contains("\r\n") { "\r\n" } else { "\n" };
        let edited = match self {
            Self::Json => tree::from_json(text).and_then(|root| root.edit(edits)).map(|root| root.to_json(newline)),
            Self::Yaml => yaml::parse(text).and_then(|root| root.edit(edits)).map(|root| yaml::write(&root, newline)),
            Self::Toml => toml::edit(text, edits, newline),
            Self::Xml => xml::edit(text, edits, newline),
            _ => lines::edit(self, text, edits, newline),
        };
        let edited = [&file[..file.len() - text.len()], &edited?].concat();
        if edited.len() > MAX_BYTES {
            return Err(Cause::TooLargeAfterEdit.into());
        }
        if self.is_nested() {
            self.confirm(&edited, edits)?;
        }
        Ok(edited)
    }

    fn is_nested(&self) -> bool {
        matches!(self, Self::Json | Self::Toml | Self::Xml | Self::Yaml)
    }

    fn validate(&self, key: &str, value: &str) -> Result<(), InvalidSetting> {
        if key.is_empty() || key.len() > MAX_KEY_BYTES {
            return Err(InvalidSetting::NameLength);
        }
        if let Some(c) = key.chars().chain(value.chars()).find(|c| is_unprintable(*c)) {
            return Err(InvalidSetting::Unprintable(c));
        }
        if self.is_nested() && (key.split('.').any(str::is_empty) || key.split('.').count() > MAX_DEPTH) {
            return Err(InvalidSetting::NestedName);
        }
        let is_typed = matches!(self, Self::Json | Self::Toml | Self::Yaml);
        if !is_typed && value.trim() != value {
            return Err(InvalidSetting::SurroundingSpace);
        }
        match self {
            Self::Json | Self::Toml | Self::Yaml => Ok(()),
            Self::Xml => xml::check(key),
            Self::Redis => redis::check(key, value),
            _ => lines::check(self, key, value),
        }
    }

    /// Reads the edits back. A file with dots in its own keys can spell one name in two ways, and an edit changes
    /// only one of them.
    fn confirm(&self, edited: &str, edits: &[Edit]) -> Result<(), FormatError> {
        let found = self.read(edited)?;
        let last: BTreeMap<_, _> = edits.iter().map(|(key, setting)| (key, setting)).collect();
        for (key, setting) in last {
            let is_applied = match (setting, found.get(key)) {
                (Some(setting), Some(value)) if *self == Self::Xml => setting.text == *value,
                (Some(setting), Some(value)) => match &setting.typed {
                    Scalar::Text(text) => text == value,
                    Scalar::Number(number) => number.parse::<f64>() == value.parse(),
                    Scalar::Bool(flag) => value.parse() == Ok(*flag),
                },
                (setting, value) => setting.is_none() && value.is_none(),
            };
            if !is_applied {
                return Err(Cause::TwoSpellings(key.clone()).into());
            }
        }
        Ok(())
    }
}

fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | BOM | '\u{fffe}' | '\u{ffff}')
}

/// Checks the file's size, and returns its text without the byte order mark.
fn body(file: &str) -> Result<&str> {
    if file.len() > MAX_BYTES {
        return Err(Cause::TooLarge);
    }
    Ok(file.strip_prefix(BOM).unwrap_or(file))
}

fn join(parent: &str, name: &str) -> Result<String> {
    let key = if parent.is_empty() { name.to_owned() } else { format!("{parent}.{name}") };
    if key.len() > MAX_KEY_BYTES {
        return Err(Cause::KeyTooLong(key));
    }
    Ok(key)
}

/// Splits a dotted key into the name to look up in a map, and the rest. The name is the longest prefix that the map
/// has, or else the key's first part.
fn descend(key: &str, has: impl Fn(&str) -> bool) -> (&str, Option<&str>) {
    let mut cuts = key.rmatch_indices('.').map(|(at, _)| (&key[..at], Some(&key[at + 1..])));
    let first = key.split_once('.').map_or((key, None), |(name, rest)| (name, Some(rest)));
    if has(key) { (key, None) } else { cuts.find(|(name, _)| has(name)).unwrap_or(first) }
}
