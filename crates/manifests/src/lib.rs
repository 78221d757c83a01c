//! Reads manifests from files, folders and standard input, with the result that kubectl would get.

mod place;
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

pub use self::place::Place;

/// The most that one file may hold, as written and with its aliases expanded.
const MAX_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 100;
const MAX_VALUES: usize = 1_000_000;

const STANDARD_INPUT: &str = "standard input";
const OWN_GROUPS: &str = ".kubeblocks.io";

/// Metadata that the server sets. An exported object carries it, and server-side apply would refuse it.
const SERVER_METADATA: [&str; 6] =
    ["creationTimestamp", "generation", "managedFields", "resourceVersion", "selfLink", "uid"];

/// One object to apply.
#[derive(Clone, Debug)]
pub struct Manifest {
    /// Where it was written, as `FILE:LINE`.
    pub origin: String,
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

/// What is wrong with a text, and where.
struct Fault {
    line: usize,
    message: String,
}

/// A file that gives no manifests. The line is 0 if the fault has none.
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
        let Err(text) = result.map(|read| manifests.extend(read)).map_err(|error| format!("{error:#}")) else {
            continue;
        };
        let placed = text.strip_prefix(&format!("{file}:")).and_then(|rest| rest.split_once([':', ',']));
        let (line, message) =
            placed.and_then(|(line, rest)| Some((line.parse().ok()?, rest.trim_start()))).unwrap_or((0, &text));
        unreadable.push(Unreadable { file, line, message: message.into() });
    }
    (manifests, unreadable)
}

fn read_each(paths: &[PathBuf]) -> impl Iterator<Item = (String, Result<Vec<Manifest>>)> {
    let read_file = |file: PathBuf| {
        let name = file.display().to_string();
        let read =
            File::open(&file).with_context(|| format!("cannot read {name}")).and_then(|it| read_stream(&name, it));
        (name, read)
    };
    paths.iter().flat_map(move |path| match files_at(path) {
        _ if path == Path::new("-") => vec![(STANDARD_INPUT.into(), read_stream(STANDARD_INPUT, io::stdin()))],
        Ok(files) => files.into_iter().map(read_file).collect(),
        Err(error) => vec![(path.display().to_string(), Err(error))],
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
    let name = if path == "-" { STANDARD_INPUT.into() } else { path.display().to_string() };
    let bytes = match path == "-" {
        true => read_bytes(&name, io::stdin())?,
        false => read_bytes(&name, File::open(path).with_context(|| format!("cannot read {name}"))?)?,
    };
    parse_mapping(&name, &encoding_rs::UTF_8.decode(&bytes).0)
}

/// A text with nothing but comments is an empty mapping.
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

fn documents(source: &str, text: &str) -> Result<Vec<Document>> {
    yaml::documents(text).map_err(|fault| {
        // A key that lacks its space is noticed only when the next line has been read.
        let mut near = text.lines().enumerate().take(fault.line).skip(fault.line.saturating_sub(2));
        match near.find_map(|(index, line)| Some((index + 1, unusual_space(line.split('#').next()?)?))) {
            Some((line, hint)) => anyhow!("{source}:{line}: {}{hint}", fault.message),
            None => anyhow!("{source}:{}: {}", fault.line, fault.message),
        }
    })
}

/// The end of a message, for a text with a space that YAML takes for a letter. Web pages are full of them.
pub fn unusual_space(text: &str) -> Option<String> {
    let found = text.chars().find(|c| !c.is_ascii() && (c.is_whitespace() || *c == '\u{200b}'))?;
    Some(format!("; there is a non-breaking or other unusual space (U+{:04X}), so type it again", u32::from(found)))
}

fn read_stream(source: &str, stream: impl Read) -> Result<Vec<Manifest>> {
    let bytes = read_bytes(source, stream)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let manifests = parse(source, &text)?;
    // Stray bytes in a comment do no harm. In a value, kubectl would store the replacement character unannounced.
    if malformed && manifests.iter().any(|manifest| manifest.body.to_string().contains(char::REPLACEMENT_CHARACTER)) {
        let is_damaged = |line: &str| line.split(" #").next().is_some_and(|l| l.contains(char::REPLACEMENT_CHARACTER));
        let line = text.lines().position(|line| !line.starts_with('#') && is_damaged(line)).unwrap_or(0) + 1;
        bail!("{source}:{line}: this is not UTF-8 text; save the file as UTF-8");
    }
    Ok(manifests)
}

/// Parses YAML or JSON. `source` names the text in messages.
pub fn parse(source: &str, text: &str) -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for Document { line, lines, value } in documents(source, text)? {
        if !value.is_null() {
            let place = Place { file: source.into(), line, lines: lines.into(), ..Default::default() };
            collect(&format!("{source}:{line}"), &place, value, &mut manifests)?;
        }
    }
    Ok(manifests)
}

/// Adds the object, or the items of a list.
pub fn collect(origin: &str, place: &Place, value: Value, manifests: &mut Vec<Manifest>) -> Result<()> {
    let Value::Object(mut object) = value else {
        bail!("{origin}: expected a Kubernetes object, with apiVersion, kind and metadata");
    };
    let kind = required_text(&object, "kind").context(origin.to_owned())?;
    let api_version = required_text(&object, "apiVersion").context(origin.to_owned())?;
    if let Some(item_kind) = kind.strip_suffix("List")
        && let Some(items) = object.remove("items")
    {
        let items: Option<Vec<Value>> =
            serde_json::from_value(items).map_err(|_| anyhow!("{origin}: items must be a list"))?;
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
            )?;
        }
        return Ok(());
    }
    let manifest = identify(origin, &api_version, &kind, object).with_context(|| format!("{origin}: {kind}"))?;
    manifests.push(Manifest { place: place.clone(), ..manifest });
    Ok(())
}

fn identify(origin: &str, api_version: &str, kind: &str, mut object: Map<String, Value>) -> Result<Manifest> {
    let group_version: GroupVersion = api_version.parse()?;
    let is_valid_type = is_path_segment(&group_version.version)
        && (group_version.group.is_empty() || is_path_segment(&group_version.group));
    ensure!(is_valid_type, "{api_version:?} is not a valid apiVersion");
    ensure!(kind.is_ascii(), "a kind is written in plain Latin letters");
    // An exported object has one. It is the server's to write, and may hold another operator's fields.
    object.remove("status");
    if group_version.group.ends_with(OWN_GROUPS) {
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

/// A key left empty means "not set". The server drops it from what kubectl sends, but refuses it in a server-side apply.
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
