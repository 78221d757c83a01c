//! Why a text cannot be read as manifests.

use std::fmt;

use crate::{MAX_BYTES, MAX_DEPTH, MAX_VALUES};

/// A text that is not valid YAML, or that has no JSON equivalent.
#[derive(Debug, thiserror::Error)]
pub enum YamlError {
    #[error("invalid YAML at column {column}: {problem}")]
    Syntax { column: usize, problem: String },
    #[error("the text ends too early")]
    EarlyEnd,
    #[error("expected a value")]
    ExpectedValue,
    #[error("an alias refers to a value that contains it")]
    RecursiveAlias,
    #[error("a key is empty or null; put it in quotes")]
    NullKey,
    #[error("a key must be text; is this a template that has not been rendered?")]
    KeyIsNotText,
    #[error("<< needs a mapping, or a list of mappings")]
    InvalidMerge,
    #[error("a !!binary value must be UTF-8 text in base64")]
    InvalidBinary,
    #[error("the value is tagged as {0}, but is not")]
    WrongTag(&'static str),
    #[error("Kubernetes has no number {0}; put it in quotes")]
    NotFinite(String),
    #[error("with aliases expanded, this passes the limit of {MAX_VALUES} values or {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("values are nested deeper than the limit of {MAX_DEPTH} levels")]
    TooDeep,
}

/// A document, or an item of a list, that is not a Kubernetes object.
pub struct InvalidObject {
    /// Its position in each list around it, from 1, the outermost list first.
    items: Vec<usize>,
    pub error: anyhow::Error,
}

impl InvalidObject {
    pub fn within_item(mut self, number: usize) -> Self {
        self.items.insert(0, number);
        self
    }
}

impl From<anyhow::Error> for InvalidObject {
    fn from(error: anyhow::Error) -> Self {
        Self { items: Vec::new(), error }
    }
}

/// An error at a known line of a file.
#[derive(Debug, thiserror::Error)]
pub struct InvalidText {
    file: String,
    pub line: usize,
    items: Vec<usize>,
    message: String,
}

impl InvalidText {
    pub fn new(file: &str, line: usize, message: String) -> Self {
        Self { file: file.into(), line, items: Vec::new(), message }
    }

    pub fn of_object(file: &str, line: usize, InvalidObject { items, error }: InvalidObject) -> Self {
        Self { items, ..Self::new(file, line, format!("{error:#}")) }
    }

    /// The message without the file and the line, such as `item 2: kind is missing`.
    pub fn detail(&self) -> String {
        if self.items.is_empty() {
            return self.message.clone();
        }
        let items = Vec::from_iter(self.items.iter().map(|number| format!("item {number}")));
        format!("{}: {}", items.join(", "), self.message)
    }
}

impl fmt::Display for InvalidText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.items.is_empty() { ':' } else { ',' };
        write!(f, "{}:{}{separator} {}", self.file, self.line, self.detail())
    }
}
