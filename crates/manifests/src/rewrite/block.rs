//! Edits the lines of YAML's block style, in which each key and each item begins a line.
//!
//! Each function returns None for a layout that it does not know. Its caller then writes that value anew.

use std::ops::Range;

use serde_json::{Map, Value, json};

use crate::Place;

pub struct Editor<'a> {
    pub lines: &'a [&'a str],
    pub renamed: &'a [(&'a str, &'a str)],
}

pub fn is_content(line: &str) -> bool {
    !line.trim().is_empty() && !line.trim_start().starts_with('#')
}

/// Where a line's key or value begins, after the indentation and the dashes of lists.
fn column(line: &str) -> usize {
    let mut rest = line.trim_start_matches(' ');
    while let Some(item) = rest.strip_prefix("- ") {
        rest = item.trim_start_matches(' ');
    }
    line.len() - rest.len()
}

/// Where the line's comment begins, with the space before it.
fn comment_start(line: &str) -> Option<usize> {
    let (mut quote, mut previous) = (None, ' ');
    for (at, character) in line.char_indices() {
        match (quote, character) {
            (None, '#') if previous.is_whitespace() => return Some(line[..at].trim_end().len()),
            (None, '"' | '\'') if " [{,:".contains(previous) => quote = Some(character),
            (Some(open), _) if open == character && (open == '\'' || previous != '\\') => quote = None,
            _ => {}
        }
        previous = character;
    }
    None
}

/// The comments of lines that go, each on a line of its own.
pub fn comments(lines: &[&str], column: usize) -> Vec<String> {
    let comment = |line: &&str| Some(format!("{:column$}{}", "", line[comment_start(line)?..].trim_start()));
    lines.iter().filter_map(comment).collect()
}

fn entry(key: &str, value: &Value, column: usize) -> Option<Vec<String>> {
    let text = serde_saphyr::to_string(&json!({key: value})).ok()?;
    Some(text.lines().map(|line| format!("{:column$}{line}", "")).collect())
}

impl Editor<'_> {
    /// The lines that replace `range`, which holds the value at `place` and nothing else but comments.
    pub fn value(&self, place: &Place, range: Range<usize>, old: &Value, new: &Value) -> Option<Vec<String>> {
        match (old, new) {
            _ if old == new => self.copy(range),
            (Value::Object(old), Value::Object(new)) if !new.is_empty() => self.mapping(place, range, old, new),
            (Value::Array(old), Value::Array(new)) if old.len() == new.len() => self.list(place, range, old, new),
            _ => None,
        }
    }

    fn copy(&self, range: Range<usize>) -> Option<Vec<String>> {
        Some(self.lines.get(range)?.iter().map(ToString::to_string).collect())
    }

    /// The lines of each part, from its first up to its last with content. The comments between them belong to none.
    fn split(&self, starts: &[usize], range: &Range<usize>) -> Option<Vec<Range<usize>>> {
        let ends = starts.iter().skip(1).chain([&range.end]);
        let part = |(&start, &next): (&usize, &usize)| {
            let last = self.lines.get(start..next)?.iter().rposition(|line| is_content(line))?;
            range.contains(&start).then_some(start..start + last + 1)
        };
        starts.iter().zip(ends).map(part).collect()
    }

    fn list(&self, place: &Place, range: Range<usize>, old: &[Value], new: &[Value]) -> Option<Vec<String>> {
        let places = Vec::from_iter((0..old.len()).map(|index| place.then(&index.to_string())));
        let start = |place: &Place| {
            // A dash may stand alone, above its item.
            let above = self.lines.get(..place.line)?.iter().enumerate().rev().filter(|(_, line)| is_content(line));
            above.take(2).find(|(_, line)| line.trim_start().starts_with('-')).map(|(index, _)| index)
        };
        let parts = self.split(&places.iter().map(start).collect::<Option<Vec<_>>>()?, &range)?;
        let (mut written, mut done) = (Vec::new(), range.start);
        for (((place, part), old), new) in places.iter().zip(parts).zip(old).zip(new) {
            written.extend(self.copy(done..part.start)?);
            done = part.end;
            written.extend(self.value(place, part, old, new)?);
        }
        written.extend(self.copy(done..range.end)?);
        Some(written)
    }

    fn mapping(
        &self,
        place: &Place,
        range: Range<usize>,
        old: &Map<String, Value>,
        new: &Map<String, Value>,
    ) -> Option<Vec<String>> {
        let mut keys = Vec::from_iter(old.iter().map(|(key, value)| (place.then(key), key, value)));
        keys.sort_by_key(|(place, ..)| place.line);
        let starts = Vec::from_iter(keys.iter().map(|(place, ..)| place.line.saturating_sub(1)));
        let parts = self.split(&starts, &range)?;
        let first = parts.first()?.start;
        let column = column(self.lines[first]);
        let is_new = |key: &str| new.contains_key(key) && !old.contains_key(key);
        let new_name = |key: &str| {
            let renamed = self.renamed.iter().find(|(from, to)| *from == key && !new.contains_key(key) && is_new(to));
            renamed.map(|(_, to)| *to)
        };
        let is_added = |key: &&String| is_new(key) && old.keys().all(|old| new_name(old) != Some(key));
        let added = new.keys().filter(is_added).map(|key| entry(key, &new[key], column));
        let mut added = added.collect::<Option<Vec<_>>>()?.concat();

        let (mut written, mut done) = (Vec::new(), first);
        for ((place, key, value), part) in keys.into_iter().zip(parts) {
            written.extend(self.copy(done..part.start)?);
            done = part.end;
            let text = self.lines[part.start].get(column..)?;
            let after_key = text.trim_start_matches(['"', '\'']).strip_prefix(key.as_str())?;
            let rest = after_key.trim_start_matches(['"', '\'', ' ']).strip_prefix(':')?;
            let name = new_name(key).unwrap_or(key);
            let Some(new) = new.get(name) else {
                written.extend(comments(&self.lines[part], column));
                // What is new takes the place of the first field that goes.
                written.append(&mut added);
                continue;
            };
            let head = format!("{:column$}{}", "", if name == key { text.into() } else { format!("{name}:{rest}") });
            let below = part.start + 1..part.end;
            let is_below = !is_content(rest) || value == new;
            match is_below.then(|| self.value(&place, below, value, new)).flatten() {
                Some(lines) => written.extend([head].into_iter().chain(lines)),
                None => written.extend(self.replace(part, name, new, column)?),
            }
        }
        written.append(&mut added);
        // The first line has the dash of the list that the mapping is an item of.
        let leading = written.iter_mut().find(|line| is_content(line))?;
        *leading = format!("{}{}", self.lines[first].get(..column)?, leading.get(column..)?);
        Some([self.copy(range.start..first)?, written, self.copy(done..range.end)?].concat())
    }

    /// An entry with a new value. A comment at the end of its one line stays there.
    fn replace(&self, part: Range<usize>, key: &str, value: &Value, column: usize) -> Option<Vec<String>> {
        let (old, mut new) = (&self.lines[part], entry(key, value, column)?);
        if let ([old], [new]) = (old, &mut new[..]) {
            new.push_str(comment_start(old).map_or("", |at| &old[at..]));
        } else {
            new.splice(..0, comments(old, column));
        }
        Some(new)
    }
}
