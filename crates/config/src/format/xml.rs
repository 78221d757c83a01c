//! XML, edited by splicing its text. A setting is an element without elements inside; attributes are left alone.

use std::collections::BTreeMap;
use std::ops::Range;

use roxmltree::{Document, Node};

use super::{Cause, Edit, InvalidSetting, MAX_DEPTH, Result, Settings, join};

/// Elements to add, by name.
#[derive(Default)]
struct Added<'a> {
    text: Option<&'a str>,
    children: BTreeMap<&'a str, Added<'a>>,
}

pub fn check(key: &str) -> Result<(), InvalidSetting> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    if key.split('.').all(is_name) { Ok(()) } else { Err(InvalidSetting::XmlName) }
}

/// The length of the tag that `text` starts with.
fn tag_length(text: &str) -> Option<usize> {
    let mut quote = None;
    let end = text.bytes().position(|byte| {
        match quote {
            None if b"\"'".contains(&byte) => quote = Some(byte),
            Some(mark) if mark == byte => quote = None,
            _ => {}
        }
        quote.is_none() && byte == b'>'
    });
    end.map(|at| at + 1)
}

/// Parses the file. The XML parser recurses, so the depth is checked before it runs.
fn parse(file: &str) -> Result<Document<'_>> {
    let mut rest = file;
    let mut depth = 0usize;
    while let Some(start) = rest.find('<') {
        rest = &rest[start..];
        let skipped = [("<!--", "-->"), ("<![CDATA[", "]]>"), ("<?", "?>")];
        if let Some((inside, end)) = skipped.iter().find_map(|(open, end)| Some((rest.strip_prefix(open)?, end))) {
            rest = inside.split_once(end).map_or("", |(_, after)| after);
            continue;
        }
        let (tag, after) = rest.split_at(tag_length(rest).unwrap_or(rest.len()));
        depth = if tag.starts_with("</") { depth.saturating_sub(1) } else { depth + usize::from(!tag.ends_with("/>")) };
        if depth > MAX_DEPTH {
            return Err(Cause::TooDeep);
        }
        rest = after;
    }
    Document::parse(file).map_err(|error| Cause::Syntax { format: "XML", message: error.to_string() })
}

fn index<'a>(parent: Node<'a, 'a>, path: &str, found: &mut BTreeMap<String, Vec<Node<'a, 'a>>>) -> Result<()> {
    for element in parent.children().filter(Node::is_element) {
        let key = join(path, element.tag_name().name())?;
        index(element, &key, found)?;
        found.entry(key).or_default().push(element);
    }
    Ok(())
}

/// Returns an element's text, or `None` if it has child elements.
fn value(element: Node) -> Option<String> {
    let text = || element.children().filter(Node::is_text).filter_map(|node| node.text()).collect::<String>();
    element.first_element_child().is_none().then(|| text().trim().to_owned())
}

pub fn read(file: &str) -> Result<Settings> {
    let document = parse(file)?;
    let mut found = BTreeMap::new();
    index(document.root(), "", &mut found)?;
    found.remove(document.root_element().tag_name().name());
    Ok(found.into_iter().filter_map(|(key, all)| Some((key, all.into_iter().rev().find_map(value)?))).collect())
}

pub fn edit(file: &str, edits: &[Edit], newline: &str) -> Result<String> {
    let document = parse(file)?;
    let mut found = BTreeMap::new();
    index(document.root(), "", &mut found)?;
    let root = document.root_element();
    let latest: BTreeMap<_, _> =
        edits.iter().map(|(key, new)| (key.as_str(), new.as_ref().map(|setting| &*setting.text))).collect();
    let mut splices = Vec::new();
    let mut added = BTreeMap::<&str, Added>::new();
    for (&key, &text) in &latest {
        let parents = || key.rmatch_indices('.').map(|(at, _)| &key[..at]);
        if text.is_some() && parents().any(|parent| latest.contains_key(parent)) {
            return Err(Cause::ParentAlsoEdited(key.to_owned()));
        }
        if let Some(all @ [.., last]) = found.get(key).map(Vec::as_slice) {
            // An element that occurs under several parents is a field of a list's items, and not a single setting.
            if all
                .iter()
                .any(|old| *old == root || old.first_element_child().is_some() || old.parent() != last.parent())
            {
                return Err(Cause::NotScalar(key.to_owned()));
            }
            splices.extend(all.iter().map(|old| match text {
                Some(text) if old == last => fill(file, *old, &escape(text), true),
                _ => (with_margin(file, old.range()), String::new()),
            }));
        } else if text.is_some() {
            let outside = || Cause::OutsideXmlRoot { key: key.to_owned(), root: root.tag_name().name().to_owned() };
            let parent = parents().find(|parent| found.contains_key(*parent)).ok_or_else(outside)?;
            let names = key[parent.len() + 1..].split('.');
            names.fold(added.entry(parent).or_default(), |at, name| at.children.entry(name).or_default()).text = text;
        }
    }
    for (parent, new) in added {
        let Some([element]) = found.get(parent).map(Vec::as_slice) else {
            return Err(Cause::NotScalar(parent.to_owned()));
        };
        if value(*element).is_some_and(|text| !text.is_empty()) {
            return Err(Cause::ParentNotGroup(join(parent, new.children.keys().next().unwrap_or(&""))?));
        }
        let before = &file[..element.range().start];
        let margin = [newline, &before[before.trim_end_matches([' ', '\t']).len()..]].concat();
        splices.push(fill(file, *element, &serialize(&new, &margin), false));
    }
    splices.sort_by_key(|(range, _)| (range.start, range.end));
    let mut edited = String::new();
    let mut done = 0;
    for (range, text) in splices {
        edited.extend([file.get(done..range.start).unwrap_or_default(), &text]);
        done = range.end;
    }
    Ok(edited + &file[done..])
}

/// Returns the splice that replaces an element's content with `content`, or appends to it if `replace` is false.
fn fill(file: &str, element: Node, content: &str, replace: bool) -> (Range<usize>, String) {
    let Range { start, end } = element.range();
    let text = &file[element.range()];
    if text.ends_with("/>") {
        let name = text[1..].split(|c: char| c.is_whitespace() || c == '/').next().unwrap_or_default();
        return (end - 2..end, format!(">{content}</{name}>"));
    }
    let close = text.rfind('<').unwrap_or(0);
    let from = if replace { tag_length(text).unwrap_or(close) } else { text[..close].trim_end().len() };
    (start + from..start + close, content.to_owned())
}

/// Extends an element's range over its indentation and the preceding line break, which are removed with it.
fn with_margin(file: &str, range: Range<usize>) -> Range<usize> {
    let before = file[..range.start].trim_end_matches([' ', '\t']);
    before.strip_suffix("\r\n").or(before.strip_suffix('\n')).unwrap_or(before).len()..range.end
}

fn serialize(added: &Added, margin: &str) -> String {
    let inner = format!("{margin}    ");
    let element = |(name, child)| format!("{inner}<{name}>{}</{name}>", serialize(child, &inner));
    added.text.map_or_else(|| added.children.iter().map(element).collect::<String>() + margin, escape)
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
