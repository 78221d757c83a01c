//! Reading and editing the settings of a configuration file.

mod lines;
mod redis;
mod toml;
mod tree;
mod xml;
mod yaml;

use std::collections::BTreeMap;

pub use redis::redis_words;

use crate::limits::MAX_BYTES;
use crate::message::{brief, quote_key};

type Result<T> = std::result::Result<T, String>;
type Settings = BTreeMap<String, String>;
type Edit = (String, Option<Setting>);

/// Of a key with those of its parents. It keeps the flat list of a file's settings in proportion to the file.
pub const MAX_KEY_BYTES: usize = 512;
const MAX_DEPTH: usize = 32;
const BOM: char = '\u{feff}';

#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    Dotenv,
    /// An empty name stands for the lines before the first section.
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

/// How JSON, YAML and TOML are to write a value.
#[derive(Clone, Debug, PartialEq)]
pub enum Scalar {
    Text(String),
    Number(String),
    Truth(bool),
}

/// A value to set. Line formats and XML write `text`.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub text: String,
    pub typed: Scalar,
}

impl Setting {
    /// Types a value for which there is no schema. A number is one as JSON spells it, so `007` is text.
    pub fn guess(text: &str) -> Self {
        let typed = match text.parse() {
            Ok(truth) => Scalar::Truth(truth),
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
    pub fn check(&self, key: &str, value: &str) -> Result<()> {
        self.refuse(key, value).map_err(|cause| brief(format!("parameter {}: {cause}", quote_key(key))))
    }

    /// All scalar settings, with nested keys joined by dots. The last of a repeated key wins.
    ///
    /// Line formats keep a value's quotes and drop a comment after it. Redis keys come in lower case.
    pub fn read(&self, file: &str) -> Result<BTreeMap<String, String>> {
        let file = body(file)?;
        match self {
            Self::Json => tree::from_json(file).and_then(|root| root.settings()),
            Self::Yaml => yaml::parse(file).and_then(|root| root.settings()),
            Self::Toml => toml::read(file),
            Self::Xml => xml::read(file),
            _ => lines::read(self, file),
        }
        .map_err(brief)
    }

    /// Sets (`Some`) or removes (`None`) keys. JSON and YAML are written anew; the others keep all that is not edited.
    pub fn edit(&self, file: &str, edits: &[(String, Option<Setting>)]) -> Result<String> {
        if edits.is_empty() {
            return Ok(file.to_owned());
        }
        for (key, setting) in edits {
            self.check(key, setting.as_ref().map_or("", |setting| &setting.text))?;
            match setting.as_ref().map(|setting| &setting.typed) {
                Some(Scalar::Text(text)) if self.is_nested() => self.check(key, text)?,
                Some(Scalar::Number(number)) if self.is_nested() && !is_number(number) => {
                    return Err(brief(format!("parameter {}: the value is not a decimal number", quote_key(key))));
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
        let edited = [&file[..file.len() - text.len()], &edited.map_err(brief)?].concat();
        if edited.len() > MAX_BYTES {
            return Err(format!("the file would be larger than {} MiB", MAX_BYTES >> 20));
        }
        if self.is_nested() {
            self.confirm(&edited, edits)?;
        }
        Ok(edited)
    }

    fn is_nested(&self) -> bool {
        matches!(self, Self::Json | Self::Toml | Self::Xml | Self::Yaml)
    }

    fn refuse(&self, key: &str, value: &str) -> Result<()> {
        if key.is_empty() || key.len() > MAX_KEY_BYTES {
            return Err(format!("a name must have 1 to {MAX_KEY_BYTES} bytes"));
        }
        if let Some(c) = key.chars().chain(value.chars()).find(|c| is_unprintable(*c)) {
            return Err(format!("character U+{:04X} is not allowed; use printable text on one line", u32::from(c)));
        }
        if self.is_nested() && (key.split('.').any(str::is_empty) || key.split('.').count() > MAX_DEPTH) {
            return Err(format!("a name must be at most {MAX_DEPTH} parts with one dot between them"));
        }
        match self {
            Self::Json | Self::Toml | Self::Yaml => Ok(()),
            _ if value.trim() != value => Err("the value starts or ends with a space, which would be lost".into()),
            Self::Xml => xml::check(key),
            Self::Redis => redis::check(key, value),
            _ => lines::check(self, key, value),
        }
    }

    /// With dots in its own keys, a file can spell one name in two ways, and an edit reaches only one of them.
    fn confirm(&self, edited: &str, edits: &[Edit]) -> Result<()> {
        let found = self.read(edited)?;
        let last: BTreeMap<_, _> = edits.iter().map(|(key, setting)| (key, setting)).collect();
        for (key, setting) in last {
            let holds = match (setting, found.get(key)) {
                (Some(setting), Some(value)) if *self == Self::Xml => setting.text == *value,
                (Some(setting), Some(value)) => match &setting.typed {
                    Scalar::Text(text) => text == value,
                    Scalar::Number(number) => number.parse::<f64>() == value.parse(),
                    Scalar::Truth(truth) => value.parse() == Ok(*truth),
                },
                (setting, value) => setting.is_none() && value.is_none(),
            };
            if !holds {
                let key = quote_key(key);
                return Err(brief(format!(
                    "parameter {key} is in the file in two spellings; keep one in the template"
                )));
            }
        }
        Ok(())
    }
}

fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | BOM | '\u{fffe}' | '\u{ffff}')
}

fn body(file: &str) -> Result<&str> {
    if file.len() > MAX_BYTES {
        return Err(format!("the file is larger than {} MiB", MAX_BYTES >> 20));
    }
    Ok(file.strip_prefix(BOM).unwrap_or(file))
}

fn join(parent: &str, name: &str) -> Result<String> {
    let key = if parent.is_empty() { name.to_owned() } else { format!("{parent}.{name}") };
    if key.len() > MAX_KEY_BYTES {
        return Err(format!("the file's key {} is longer than {MAX_KEY_BYTES} bytes", quote_key(&key)));
    }
    Ok(key)
}

/// The name to take in a map, and what is left of the key: the longest name that the map has, else the first part.
fn descend(key: &str, has: impl Fn(&str) -> bool) -> (&str, Option<&str>) {
    let mut cuts = key.rmatch_indices('.').map(|(at, _)| (&key[..at], Some(&key[at + 1..])));
    let first = key.split_once('.').map_or((key, None), |(name, rest)| (name, Some(rest)));
    if has(key) { (key, None) } else { cuts.find(|(name, _)| has(name)).unwrap_or(first) }
}

fn not_single(key: &str) -> String {
    format!("parameter {} is a group or a list in the file; only single values can be changed", quote_key(key))
}

fn not_group(key: &str) -> String {
    format!("parameter {} lies inside a value that is no group; remove that value first", quote_key(key))
}

fn too_deep() -> String {
    format!("the file is nested more than {MAX_DEPTH} deep")
}
