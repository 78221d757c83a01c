//! YAML, read as events so that each scalar keeps its spelling.

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use super::tree::{Map, Node, quote};
use super::{Cause, MAX_DEPTH, Result};

pub fn parse(file: &str) -> Result<Map> {
    // A stack: first the documents, then the children of each open list or mapping.
    let mut open: Vec<Vec<Node>> = vec![Vec::new()];
    for event in Parser::new_from_str(file) {
        let node = match event.map_err(|error| Cause::Syntax { format: "YAML", message: error.to_string() })?.0 {
            Event::Alias { .. }
            | Event::Scalar { tag: Some(_), .. }
            | Event::SequenceStart { tag: Some(_), .. }
            | Event::MappingStart { tag: Some(_), .. } => {
                return Err(Cause::YamlAliasOrTag);
            }
            Event::Scalar { value: text, style: ScalarStyle::Plain { .. }, .. } if !text.contains('\n') => {
                Node::Bare(text.into())
            }
            Event::Scalar { value: text, .. } => Node::Text(text.into()),
            Event::SequenceStart { .. } | Event::MappingStart { .. } if open.len() > MAX_DEPTH => {
                return Err(Cause::TooDeep);
            }
            Event::SequenceStart { .. } | Event::MappingStart { .. } => {
                open.push(Vec::new());
                continue;
            }
            Event::SequenceEnd { .. } => Node::List(open.pop().unwrap_or_default()),
            Event::MappingEnd { .. } => Node::Map(into_map(open.pop().unwrap_or_default())?),
            _ => continue,
        };
        if let Some(children) = open.last_mut() {
            children.push(node);
        }
    }
    let mut documents = open.into_iter().flatten().filter(|node| !node.is_null());
    match (documents.next(), documents.next()) {
        (None, _) => Ok(Map::default()),
        (Some(Node::Map(map)), None) => Ok(map),
        _ => Err(Cause::NotYamlMapping),
    }
}

fn into_map(children: Vec<Node>) -> Result<Map> {
    let mut map = Map::default();
    let mut children = children.into_iter();
    while let (Some(key), Some(node)) = (children.next(), children.next()) {
        match key {
            Node::Bare(key) => map.insert(key, true, node),
            Node::Text(key) => map.insert(key, false, node),
            _ => return Err(Cause::YamlComplexKey),
        }
    }
    Ok(map)
}

pub fn write(root: &Map, newline: &str) -> String {
    let mut out = String::new();
    write_map(root, newline, &mut out);
    [out.trim_start_matches([' ', '\r', '\n']), newline].concat()
}

/// Writes a block mapping. `margin` is a line break followed by the indentation.
fn write_map(map: &Map, margin: &str, out: &mut String) {
    let entries = map.in_order();
    if entries.is_empty() {
        *out += " {}";
    }
    for (key, entry) in entries {
        out.extend([margin, &if entry.bare { key.to_owned() } else { quote(key) }, ":"]);
        write_node(&entry.node, &format!("{margin}  "), out);
    }
}

fn write_node(node: &Node, margin: &str, out: &mut String) {
    match node {
        Node::Bare(text) => out.extend([" ", text]),
        Node::Text(text) => out.extend([" ", &quote(text)]),
        Node::Map(map) => write_map(map, margin, out),
        Node::List(items) if items.is_empty() => *out += " []",
        Node::List(items) => {
            for item in items {
                out.extend([margin, "-"]);
                write_node(item, &format!("{margin}  "), out);
            }
        }
    }
}
