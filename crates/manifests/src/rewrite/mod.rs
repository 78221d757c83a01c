//! Changes objects in the text that they were written in, and keeps the rest of that text as it is.
//!
//! The result is parsed again, and is returned only if it has exactly the intended values.

mod block;
#[cfg(test)]
mod tests;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use self::block::{Editor, comments, is_content};
use crate::error::InvalidText;
use crate::{Document, Manifest, Place, STANDARD_INPUT, collect, documents, files_at, read_bytes};

const BYTE_ORDER_MARK: char = '\u{feff}';

/// The text of one file.
pub struct Source {
    /// None for standard input.
    pub path: Option<PathBuf>,
    pub name: String,
    pub text: String,
}

/// Reads the same files as [`crate::read`]. Text that cannot be decoded is refused, since it could not be written back.
pub fn sources(paths: &[PathBuf]) -> Result<Vec<Source>> {
    let mut sources = Vec::new();
    for path in paths {
        if path == Path::new("-") {
            sources.push(decode(None, STANDARD_INPUT.into(), io::stdin())?);
            continue;
        }
        for file in files_at(path)? {
            let name = file.display().to_string();
            let stream = std::fs::File::open(&file).with_context(|| format!("cannot read {name}"))?;
            sources.push(decode(Some(file), name, stream)?);
        }
    }
    Ok(sources)
}

fn decode(path: Option<PathBuf>, name: String, stream: impl Read) -> Result<Source> {
    let bytes = read_bytes(&name, stream)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "{name} is not UTF-8 text; save the file as UTF-8");
    Ok(Source { path, name, text: text.trim_start_matches(BYTE_ORDER_MARK).into() })
}

/// Calls `change` with each object and its value as written, and returns the text with the changed values.
///
/// Comments are kept. `renamed` lists the keys that `change` may give another name, whose values then keep their layout.
pub fn rewrite(
    source: &Source,
    renamed: &[(&str, &str)],
    mut change: impl FnMut(&Manifest, &mut Value),
) -> Result<String> {
    let Source { name, text, .. } = source;
    let mut all = Vec::new();
    for Document { line, lines, value } in documents(name, text)?.into_iter().filter(|all| !all.value.is_null()) {
        let place = Place { file: name.as_str().into(), line, lines: lines.into(), ..Default::default() };
        let mut manifests = Vec::new();
        collect(&format!("{name}:{line}"), &place, value.clone(), &mut manifests)
            .map_err(|invalid| InvalidText::of_object(name, line, invalid))?;
        let mut changed = value.clone();
        let mut objects = Vec::new();
        objects_in(&mut changed, &mut objects);
        manifests.iter().zip(objects).for_each(|(manifest, object)| change(manifest, object));
        all.push(Change { place, old: value, new: changed });
    }
    if all.iter().all(|change| change.old == change.new) {
        return Ok(text.clone());
    }
    for keeps_layout in [true, false] {
        let written = write(text, &all, renamed, keeps_layout);
        let read = written.as_ref().and_then(|written| documents(name, written).ok()).unwrap_or_default();
        let values = read.iter().map(|document| &document.value).filter(|value| !value.is_null());
        if let Some(written) = written.filter(|_| values.eq(all.iter().map(|change| &change.new))) {
            return Ok(written);
        }
    }
    bail!("{name} cannot be rewritten safely; put each object on lines of its own, after a line with ---")
}

/// One document, before and after.
struct Change {
    place: Place,
    old: Value,
    new: Value,
}

/// The objects of a document, in the order in which [`collect`] finds them.
fn objects_in<'a>(value: &'a mut Value, objects: &mut Vec<&'a mut Value>) {
    let is_list = value["kind"].as_str().is_some_and(|kind| kind.ends_with("List")) && value.get("items").is_some();
    if is_list {
        value["items"].as_array_mut().into_iter().flatten().for_each(|item| objects_in(item, objects));
    } else {
        objects.push(value);
    }
}

/// Without `keeps_layout`, each changed document is written anew. That also expands its aliases.
fn write(text: &str, all: &[Change], renamed: &[(&str, &str)], keeps_layout: bool) -> Option<String> {
    let lines = Vec::from_iter(text.lines());
    let mut written: Vec<String> = Vec::new();
    let mut done = 0;
    for (index, change) in all.iter().enumerate().filter(|(_, change)| change.old != change.new) {
        let start = change.place.line.checked_sub(1)?;
        let next = all.get(index + 1).map_or(lines.len(), |next| next.place.line.saturating_sub(1));
        let is_marker = |line: &&str| line.starts_with("---") || line.starts_with("...");
        let own = lines.get(start..next)?;
        let own = own.get(..1 + own.iter().skip(1).take_while(|line| !is_marker(line)).count())?;
        let end = start + own.iter().rposition(|line| is_content(line))? + 1;
        written.extend(lines.get(done..start)?.iter().map(ToString::to_string));
        let editor = Editor { lines: &lines, renamed };
        let edited = editor.value(&change.place, start..end, &change.old, &change.new).filter(|_| keeps_layout);
        written.extend(edited.or_else(|| anew(&lines[start..end], &change.new))?);
        done = end;
    }
    written.extend(lines.get(done..)?.iter().map(ToString::to_string));
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    Some(written.join(newline) + newline)
}

/// A document in the same language as `old`, below the comments of `old`.
fn anew(old: &[&str], value: &Value) -> Option<Vec<String>> {
    let is_json = serde_json::from_str::<Value>(&old.join("\n")).is_ok();
    let text = if is_json { serde_json::to_string_pretty(value).ok()? } else { serde_saphyr::to_string(value).ok()? };
    let marker = old.first().filter(|line| line.starts_with("---")).map(|_| "---".to_owned());
    Some(marker.into_iter().chain(comments(old, 0)).chain(text.lines().map(Into::into)).collect())
}
