//! The errors of reading and editing a configuration file.

use super::redis::MAX_KEY_WORDS;
use super::{MAX_DEPTH, MAX_KEY_BYTES};
use crate::limits::MAX_BYTES;
use crate::message::{quote_key, truncate_cause};

/// Why a file could not be read or edited. The message is short enough for a status.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", truncate_cause(.0))]
pub struct FormatError(Cause);

impl From<Cause> for FormatError {
    fn from(cause: Cause) -> Self {
        Self(cause)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("the file is larger than {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("the file would be larger than {} MiB", MAX_BYTES >> 20)]
    TooLargeAfterEdit,
    #[error("the file is nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("the file's key {} is longer than {MAX_KEY_BYTES} bytes", quote_key(.0))]
    KeyTooLong(String),
    #[error("the file is not {format}: {message}")]
    Syntax { format: &'static str, message: String },
    #[error("the file is not a JSON object")]
    NotJsonObject,
    #[error("the file is not one YAML document with a mapping")]
    NotYamlMapping,
    #[error("the file has a YAML alias or tag; write the value out in the template")]
    YamlAliasOrTag,
    #[error("the file has a list or a mapping as a key; use text")]
    YamlComplexKey,
    #[error("the value of {} lacks its last quote", quote_key(.0))]
    UnclosedQuote(String),
    #[error("section {} cannot be written; use a name without brackets", quote_key(.0))]
    InvalidSection(String),
    #[error("parameter {}: {reason}", quote_key(.key))]
    InvalidSetting { key: String, reason: InvalidSetting },
    #[error("parameter {} is in the file in two spellings; keep one in the template", quote_key(.0))]
    TwoSpellings(String),
    #[error("parameter {} is a group or a list in the file; only single values can be changed", quote_key(.0))]
    NotScalar(String),
    #[error("parameter {} lies inside a value that is no group; remove that value first", quote_key(.0))]
    ParentNotGroup(String),
    #[error("parameter {} lies inside another that is edited; keep one", quote_key(.0))]
    ParentAlsoEdited(String),
    #[error("parameter {} must start with `{root}.`", quote_key(.key))]
    OutsideXmlRoot { key: String, root: String },
}

/// Why a key or a value cannot be written safely in a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidSetting {
    #[error("a name must have 1 to {MAX_KEY_BYTES} bytes")]
    NameLength,
    #[error("character U+{:04X} is not allowed; use printable text on one line", u32::from(*.0))]
    Unprintable(char),
    #[error("a name must be at most {MAX_DEPTH} parts with one dot between them")]
    NestedName,
    #[error("a name cannot hold spaces, quotes, backslashes or any of = : # ; ! [ ]")]
    LineName,
    #[error("a name must be letters, digits and `_`")]
    DotenvName,
    #[error("a name must be at most {MAX_KEY_WORDS} words of letters, digits, `-`, `_` and `.`")]
    RedisName,
    #[error("each part of a name must start with a letter or `_`, and go on with those, digits or `-`")]
    XmlName,
    #[error("it would read settings from another file; set them one by one")]
    Include,
    #[error("the value starts or ends with a space, which would be lost")]
    SurroundingSpace,
    #[error("the value ends with a backslash, which would join the next line to it")]
    TrailingBackslash,
    #[error("the value opens a quote that could swallow the next lines; use a pair of ' or \"")]
    UnclosedQuote,
    #[error("the value's quotes are unbalanced; close each at a word's end")]
    UnbalancedRedisQuotes,
    #[error("a part of the value would be a comment; put the value in quotes")]
    Comment,
    #[error("a shell would interpret the value; put it in single quotes")]
    ShellSyntax,
    #[error("the value is not a decimal number")]
    NotDecimal,
    #[error("TOML's integers end at {}", i64::MAX)]
    TomlIntegerOverflow,
}

impl InvalidSetting {
    /// Adds the key that the reason is about.
    pub fn for_key(self, key: &str) -> Cause {
        Cause::InvalidSetting { key: key.to_owned(), reason: self }
    }
}
