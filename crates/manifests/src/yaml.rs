//! Builds JSON values from a YAML parser's events.
//!
//! Serde's YAML readers type scalars and order merges differently from kubectl, so only their parser is used.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, StrInput, Tag};

use crate::error::YamlError;
use crate::place::{Lines, PathDigest};
use crate::{Document, MAX_BYTES, MAX_DEPTH, MAX_VALUES, scalar};

/// Reads each document of the text. An error comes with its line.
pub(super) fn documents(text: &str) -> Result<Vec<Document>, (usize, YamlError)> {
    let mut documents = Vec::new();
    let mut spent = Size::default();
    let mut lines_before = 0;
    for part in parts(text) {
        // kubectl reads line by line, and adds a newline to the last line too.
        let terminated = format!("{}\n", part.strip_suffix('\n').unwrap_or(part));
        let mut builder = Builder::new(&terminated, lines_before, spent);
        builder.read_into(&mut documents).map_err(|error| (builder.line, error))?;
        spent = builder.spent;
        lines_before += part.matches('\n').count();
    }
    Ok(documents)
}

/// Splits a stream of JSON objects. Each object is valid YAML, but the stream as a whole is not.
fn parts(text: &str) -> Vec<&str> {
    let mut parts = Vec::new();
    let mut rest = text;
    while rest.trim_start().starts_with('{') {
        let mut stream = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        let Some(Ok(_)) = stream.next() else { break };
        let Some((object, after)) = rest.split_at_checked(stream.byte_offset()) else { break };
        parts.push(object);
        rest = after;
    }
    parts.push(rest);
    parts
}

#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    bytes: usize,
}

struct Anchored {
    value: Value,
    size: Size,
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Anchored>,
    /// The size of the values built so far, including the copies for anchors and aliases.
    spent: Size,
    lines_before: usize,
    /// The line of the latest event or error.
    line: usize,
    lines: Lines,
}

impl<'a> Builder<'a> {
    fn new(text: &'a str, lines_before: usize, spent: Size) -> Self {
        let mut options = Options::default();
        options.set_emit_comments(false);
        let parser = Parser::new_from_str_with_options(text, options);
        Self { parser, anchors: HashMap::new(), spent, lines_before, line: lines_before + 1, lines: Lines::new() }
    }

    fn read_into(&mut self, documents: &mut Vec<Document>) -> Result<(), YamlError> {
        loop {
            match self.next()? {
                Event::StreamEnd { .. } => return Ok(()),
                event if event.is_node() => {
                    let line = self.line;
                    let value = self.value(event, 0, PathDigest::default())?;
                    documents.push(Document { line, value, lines: std::mem::take(&mut self.lines) });
                }
                _ => {}
            }
        }
    }

    fn next(&mut self) -> Result<Event<'a>, YamlError> {
        match self.parser.next_event().ok_or(YamlError::EarlyEnd)? {
            Ok((event, span)) => {
                self.line = self.lines_before + span.start.line();
                Ok(event)
            }
            Err(error) => {
                self.line = self.lines_before + error.marker().line();
                Err(YamlError::Syntax { column: error.marker().col() + 1, problem: error.info().to_string() })
            }
        }
    }

    fn value(&mut self, event: Event<'a>, depth: usize, digest: PathDigest) -> Result<Value, YamlError> {
        check_depth(depth)?;
        let before = self.spent;
        let anchor = event.anchor_id();
        self.spend(Size { values: 1, bytes: event.scalar().map_or(0, |(text, _)| text.len()) })?;
        let value = match event {
            Event::Scalar { value, style, tag, .. } => typed(&value, style, tag.as_deref())?,
            Event::SequenceStart { .. } => self.sequence(depth, digest)?,
            Event::MappingStart { .. } => self.mapping(depth, digest)?,
            Event::Alias { anchor_id, .. } => self.alias(anchor_id, depth)?,
            _ => return Err(YamlError::ExpectedValue),
        };
        if let Some(anchor) = anchor {
            let size = Size { values: self.spent.values - before.values, bytes: self.spent.bytes - before.bytes };
            self.spend(size)?;
            self.anchors.insert(anchor, Anchored { value: value.clone(), size });
        }
        Ok(value)
    }

    fn alias(&mut self, anchor: usize, depth: usize) -> Result<Value, YamlError> {
        let anchored = self.anchors.get(&anchor).ok_or(YamlError::RecursiveAlias)?;
        let value = anchored.value.clone();
        let size = anchored.size;
        check_depth(depth + height(&value))?;
        self.spend(size)?;
        Ok(value)
    }

    fn sequence(&mut self, depth: usize, digest: PathDigest) -> Result<Value, YamlError> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd { .. } => return Ok(items.into()),
                event => {
                    let digest = digest.then(&items.len().to_string());
                    self.lines.insert(digest, self.line);
                    items.push(self.value(event, depth + 1, digest)?);
                }
            }
        }
    }

    /// Entries take effect in order, so the last of a repeated key wins, and a merge replaces what precedes it.
    fn mapping(&mut self, depth: usize, digest: PathDigest) -> Result<Value, YamlError> {
        let mut entries = Map::new();
        loop {
            let event = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                return Ok(entries.into());
            }
            let is_merge = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let key = match self.value(event, depth + 1, digest)? {
                Value::String(key) => key,
                key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
                Value::Null => return Err(YamlError::NullKey),
                _ => return Err(YamlError::KeyIsNotText),
            };
            let digest = digest.then(&key);
            self.lines.insert(digest, self.line);
            let event = self.next()?;
            let value = self.value(event, depth + 1, digest)?;
            if is_merge {
                merge(&mut entries, value)?;
            } else {
                entries.insert(key, value);
            }
        }
    }

    fn spend(&mut self, size: Size) -> Result<(), YamlError> {
        self.spent.values += size.values;
        self.spent.bytes += size.bytes;
        if self.spent.values > MAX_VALUES || self.spent.bytes > MAX_BYTES {
            return Err(YamlError::TooLarge);
        }
        Ok(())
    }
}

fn merge(entries: &mut Map<String, Value>, source: Value) -> Result<(), YamlError> {
    let sources = if let Value::Array(sources) = source { sources } else { vec![source] };
    for source in sources.into_iter().rev() {
        let Value::Object(source) = source else { return Err(YamlError::InvalidMerge) };
        entries.extend(source);
    }
    Ok(())
}

/// Gives a scalar its type, from its tag or else from how it is written.
fn typed(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, YamlError> {
    let Some(tag) = tag else {
        return if matches!(style, ScalarStyle::Plain { .. }) { scalar::resolve(text) } else { Ok(text.into()) };
    };
    let (has_type, name): (fn(&Value) -> bool, _) = match tag.suffix_in_namespace("tag:yaml.org,2002:").as_deref() {
        Some("null") => (Value::is_null, "null"),
        Some("bool") => (Value::is_boolean, "a boolean"),
        Some("int") => (|value| value.is_i64() || value.is_u64(), "an integer"),
        Some("float") => (Value::is_number, "a number"),
        Some("binary") => {
            let bytes = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>()).ok();
            let decoded = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
            return decoded.map(Value::from).ok_or(YamlError::InvalidBinary);
        }
        _ => return Ok(text.into()),
    };
    Some(scalar::resolve(text)?).filter(has_type).ok_or(YamlError::WrongTag(name))
}

fn check_depth(depth: usize) -> Result<(), YamlError> {
    if depth > MAX_DEPTH { Err(YamlError::TooDeep) } else { Ok(()) }
}

fn height(value: &Value) -> usize {
    let below = match value {
        Value::Array(items) => items.iter().map(height).max(),
        Value::Object(entries) => entries.values().map(height).max(),
        _ => None,
    };
    below.map_or(0, |below| below + 1)
}
