//! Reads manifests from files, folders and standard input, with the result that kubectl would get.

mod error;
mod place;
mod rewrite;
mod scalar;
#[cfg(test)]
mod tests;
mod yaml;

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::core::{GroupVersion, GroupVersionKind};
use serde_json::{Map, Value};

use self::error::{InvalidObject, InvalidText};
pub use self::place::Place;
pub use self::rewrite::{Source, rewrite, sources};

/// The size limit of a file. It applies both to the text and to the values with their aliases expanded.
const MAX_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 100;
const MAX_VALUES: usize = 1_000_000;

const STANDARD_INPUT: &str = "standard input";
const KUBEBLOCKS_GROUP_SUFFIX: &str = ".kubeblocks.io";

/// Metadata that the server sets. An exported object carries it, and server-side apply would refuse it.
const SERVER_METADATA: [&str; 6] =
    ["creationTimestamp", "generation", "managedFields", "resourceVersion", "selfLink", "uid"];

/// One object to apply.
#[derive(Clone, Debug)]
pub struct Manifest {
    /// Where the object was written, as `FILE:LINE`.
    pub origin: String,
    /// The line of each of its fields.
    pub place: Place,
    pub kind: GroupVersionKind,
    pub name: String,
    pub namespace: Option<String>,
    pub body: Value,
}

impl Manifest {
    pub fn namespace_or_default(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} {}", self.origin, self.kind.kind, self.name)
    }
}

/// A top-level value and the line on which it starts.
struct Document {
    line: usize,
    lines: place::Lines,
    value: Value,
}

/// A file that cannot be read as manifests. The line is 0 if the error belongs to no line.
pub struct Unreadable {
    pub file: String,
    pub line: usize,
    pub message: String,
}

/// Reads each path: a file, a folder of `.yaml`, `.yml` and `.json` files, or `-` for standard input.
pub fn read(paths: &[PathBuf]) -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for (_, result) in read_each(paths) {
        manifests.extend(result?);
    }
    if manifests.is_empty() && !paths.is_empty() {
        let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        bail!("no objects to apply in {}", names.join(", "));
    }
    Ok(manifests)
}

/// Like [`read`], but one bad file does not hide the rest.
pub fn read_all(paths: &[PathBuf]) -> (Vec<Manifest>, Vec<Unreadable>) {
    let mut manifests = Vec::new();
    let mut unreadable = Vec::new();
    for (file, result) in read_each(paths) {
        match result.map_err(anyhow::Error::downcast::<InvalidText>) {
            Ok(read) => manifests.extend(read),
            Err(Ok(invalid)) => unreadable.push(Unreadable { file, line: invalid.line, message: invalid.detail() }),
            Err(Err(error)) => unreadable.push(Unreadable { file, line: 0, message: format!("{error:#}") }),
        }
    }
    (manifests, unreadable)
}

fn read_each(paths: &[PathBuf]) -> impl Iterator<Item = (String, Result<Vec<Manifest>>)> {
    let read_file = |file: PathBuf| {
        let name = file.display().to_string();
        let read = File::open(&file)
            .with_context(|| format!("cannot read {name}"))
            .and_then(|stream| read_stream(&name, stream));
        (name, read)
    };
    paths.iter().flat_map(move |path| {
        if path == Path::new("-") {
            return vec![(STANDARD_INPUT.into(), read_stream(STANDARD_INPUT, io::stdin()))];
        }
        match files_at(path) {
            Ok(files) => files.into_iter().map(read_file).collect(),
            Err(error) => vec![(path.display().to_string(), Err(error))],
        }
    })
}

fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = fs::read_dir(path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>())
        .with_context(|| format!("cannot read {}", path.display()))?;
    files.retain(|file| {
        !file.is_dir() && file.extension().is_some_and(|ending| ["yaml", "yml", "json"].iter().any(|e| ending == *e))
    });
    ensure!(!files.is_empty(), "the folder {} holds no .yaml, .yml or .json file", path.display());
    files.sort();
    Ok(files)
}

fn read_bytes(source: &str, stream: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {source}"))?;
    ensure!(bytes.len() <= MAX_BYTES, "{source} is larger than the limit of {} MiB", MAX_BYTES >> 20);
    Ok(bytes)
}

/// Reads a file of settings, or standard input for `-`.
pub fn read_mapping(path: &Path) -> Result<Map<String, Value>> {
    if path == "-" {
        return parse_mapping(STANDARD_INPUT, &encoding_rs::UTF_8.decode(&read_bytes(STANDARD_INPUT, io::stdin())?).0);
    }
    let name = path.display().to_string();
    let bytes = read_bytes(&name, File::open(path).with_context(|| format!("cannot read {name}"))?)?;
    parse_mapping(&name, &encoding_rs::UTF_8.decode(&bytes).0)
}

/// Parses a text that holds one mapping. A text with nothing but comments is an empty mapping.
pub fn parse_mapping(source: &str, text: &str) -> Result<Map<String, Value>> {
    let mut mapping = None;
    for Document { line, value, .. } in documents(source, text)? {
        match value {
            Value::Null => {}
            Value::Object(fields) if mapping.is_none() => mapping = Some(fields),
            _ => bail!("{source}:{line}: expected one mapping of names to values"),
        }
    }
    Ok(mapping.unwrap_or_default())
}

fn documents(source: &str, text: &str) -> Result<Vec<Document>, InvalidText> {
    yaml::documents(text).map_err(|(line, error)| {
        // The parser notices a key without its space only on the next line, so the line before is searched too.
        let mut near = text.lines().enumerate().take(line).skip(line.saturating_sub(2));
        match near.find_map(|(index, line)| Some((index + 1, unusual_space(line.split('#').next()?)?))) {
            Some((line, hint)) => InvalidText::new(source, line, format!("{error}{hint}")),
            None => InvalidText::new(source, line, error.to_string()),
        }
    })
}

/// A hint to append to a message, if the text has a space that YAML takes for a letter. Text that was copied from a
/// web page often has one.
pub fn unusual_space(text: &str) -> Option<String> {
    let found = text.chars().find(|c| !c.is_ascii() && (c.is_whitespace() || *c == '\u{200b}'))?;
    Some(format!("; there is a non-breaking or other unusual space (U+{:04X}), so type it again", u32::from(found)))
}

fn read_stream(source: &str, stream: impl Read) -> Result<Vec<Manifest>> {
    let bytes = read_bytes(source, stream)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let manifests = parse(source, &text)?;
    // Invalid bytes in a comment do no harm. In a value, kubectl would silently store the replacement character.
    if malformed && manifests.iter().any(|manifest| manifest.body.to_string().contains(char::REPLACEMENT_CHARACTER)) {
        let is_damaged = |line: &str| line.split(" #").next().is_some_and(|l| l.contains(char::REPLACEMENT_CHARACTER));
        let line = text.lines().position(|line| !line.starts_with('#') && is_damaged(line)).unwrap_or(0) + 1;
        bail!(InvalidText::new(source, line, "this is not UTF-8 text; save the file as UTF-8".into()));
    }
    Ok(manifests)
}

/// Parses YAML or JSON. `source` names the text in messages.
pub fn parse(source: &str, text: &str) -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for Document { line, lines, value } in documents(source, text)? {
        if !value.is_null() {
            let place = Place { file: source.into(), line, lines: lines.into(), ..Default::default() };
            collect(&format!("{source}:{line}"), &place, value, &mut manifests)
                .map_err(|invalid| InvalidText::of_object(source, line, invalid))?;
        }
    }
    Ok(manifests)
}

/// Checks and cleans an object that a program has made, as [`parse`] does for one that was written.
pub fn from_value(origin: &str, value: Value) -> Result<Manifest> {
    let mut manifests = Vec::new();
    collect(origin, &Place::default(), value, &mut manifests)
        .map_err(|invalid| invalid.error.context(origin.to_owned()))?;
    manifests.pop().with_context(|| format!("{origin}: the list is empty"))
}

/// Adds the object to `manifests`, or each of its items if it is a list.
fn collect(origin: &str, place: &Place, value: Value, manifests: &mut Vec<Manifest>) -> Result<(), InvalidObject> {
    let Value::Object(mut object) = value else {
        return Err(anyhow!("expected a Kubernetes object, with apiVersion, kind and metadata").into());
    };
    let kind = required_text(&object, "kind")?;
    let api_version = required_text(&object, "apiVersion")?;
    if let Some(item_kind) = kind.strip_suffix("List")
        && let Some(items) = object.remove("items")
    {
        let items: Option<Vec<Value>> = serde_json::from_value(items).map_err(|_| anyhow!("items must be a list"))?;
        for (index, mut item) in items.into_iter().flatten().enumerate() {
            // The API server leaves the type out of the items of a typed list.
            if let Some(item) = item.as_object_mut().filter(|item| !item_kind.is_empty() && !item.contains_key("kind"))
            {
                item.insert("kind".into(), item_kind.into());
                item.entry("apiVersion").or_insert(api_version.as_str().into());
            }
            collect(
                &format!("{origin}, item {}", index + 1),
                &place.then("items").then(&index.to_string()),
                item,
                manifests,
            )
            .map_err(|invalid| invalid.within_item(index + 1))?;
        }
        return Ok(());
    }
    let manifest = identify(origin, &api_version, &kind, object).context(kind)?;
    manifests.push(Manifest { place: place.clone(), ..manifest });
    Ok(())
}

/// Validates the object's type and name, and removes what the API server would refuse in a server-side apply.
fn identify(origin: &str, api_version: &str, kind: &str, mut object: Map<String, Value>) -> Result<Manifest> {
    let group_version: GroupVersion = api_version.parse()?;
    let is_valid_type = is_path_segment(&group_version.version)
        && (group_version.group.is_empty() || is_path_segment(&group_version.group));
    ensure!(is_valid_type, "{api_version:?} is not a valid apiVersion");
    ensure!(kind.is_ascii(), "a kind is written in plain Latin letters");
    // An exported object has a status. Only the server writes that, and it may hold another operator's fields.
    object.remove("status");
    if group_version.group.ends_with(KUBEBLOCKS_GROUP_SUFFIX) {
        object.values_mut().for_each(drop_nulls);
    }
    let Some(Value::Object(metadata)) = object.get_mut("metadata") else {
        bail!("metadata with a name is missing");
    };
    metadata.retain(|key, _| !SERVER_METADATA.contains(&key.as_str()));
    let name = required_text(metadata, "name").context("metadata")?;
    let namespace = text(metadata, "namespace").context("metadata")?;
    for value in std::iter::once(&name).chain(&namespace) {
        ensure!(is_path_segment(value), "{value:?} is not a valid name");
    }
    Ok(Manifest {
        origin: origin.to_owned(),
        place: Place::default(),
        kind: group_version.with_kind(kind),
        name,
        namespace,
        body: Value::Object(object),
    })
}

/// A key left empty means "not set". The server drops it from what kubectl sends, but refuses it in a server-side
/// apply.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(entries) => {
            entries.retain(|_, value| !value.is_null());
            entries.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Names become part of a URL, so they must stay one segment of its path. The server checks the finer rules.
fn is_path_segment(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._:@+=,~".contains(c))
}

fn text(object: &Map<String, Value>, key: &str) -> Result<Option<String>> {
    match object.get(key) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) => Ok(Some(text.clone()).filter(|text| !text.is_empty())),
        Some(Value::Array(_) | Value::Object(_)) => bail!("{key} must be text"),
        Some(other) => bail!("{key} must be text, but reads as {other}; put it in quotes"),
    }
}

fn required_text(object: &Map<String, Value>, key: &str) -> Result<String> {
    text(object, key)?.with_context(|| format!("{key} is missing"))
}
