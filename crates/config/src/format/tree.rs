//! The tree that JSON and YAML files are edited in.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::{Edit, MAX_DEPTH, Result, Scalar, Setting, Settings};
use super::{descend, is_unprintable, join, not_group, not_single, too_deep};

pub enum Node {
    /// Written without quotes, as it was read: `off` and `0644` must mean to the engine what they meant before.
    Bare(String),
    Text(String),
    List(Vec<Node>),
    Map(Map),
}

#[derive(Default)]
pub struct Map {
    entries: BTreeMap<String, Entry>,
    added: usize,
}

pub struct Entry {
    rank: usize,
    /// Whether YAML writes the key without quotes.
    pub bare: bool,
    pub node: Node,
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Bare(text) if ["", "~", "null", "Null", "NULL"].contains(&text.as_str()))
    }

    fn write_json(&self, margin: &str, out: &mut String) {
        match self {
            Self::Bare(text) => *out += text,
            Self::Text(text) => *out += &quote(text),
            Self::List(items) => write_group(['[', ']'], items.iter().map(|item| (None, item)), margin, out),
            Self::Map(map) => map.write_json(margin, out),
        }
    }
}

/// `margin` starts with the line break.
fn write_group<'a>(
    [open, close]: [char; 2],
    members: impl Iterator<Item = (Option<&'a str>, &'a Node)>,
    margin: &str,
    out: &mut String,
) {
    let inner = format!("{margin}  ");
    let mut separator = "";
    out.push(open);
    for (key, node) in members {
        out.extend([separator, &inner]);
        out.extend(key.map(|key| quote(key) + ": "));
        node.write_json(&inner, out);
        separator = ",";
    }
    *out += if separator.is_empty() { "" } else { margin };
    out.push(close);
}

impl Map {
    pub fn insert(&mut self, key: String, bare: bool, node: Node) {
        self.added += 1;
        self.entries.insert(key, Entry { rank: self.added, bare, node });
    }

    pub fn in_order(&self) -> Vec<(&str, &Entry)> {
        let mut entries: Vec<_> = self.entries.iter().map(|(key, entry)| (key.as_str(), entry)).collect();
        entries.sort_by_key(|(_, entry)| entry.rank);
        entries
    }

    pub fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::new();
        self.flatten("", &mut settings).map(|()| settings)
    }

    fn flatten(&self, parent: &str, settings: &mut Settings) -> Result<()> {
        for (name, Entry { node, .. }) in self.in_order() {
            match node {
                Node::Map(map) => map.flatten(&join(parent, name)?, settings)?,
                Node::Bare(text) | Node::Text(text) if !node.is_null() => {
                    settings.insert(join(parent, name)?, text.clone());
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn edit(mut self, edits: &[Edit]) -> Result<Self> {
        edits.iter().try_for_each(|(key, setting)| self.apply(key, key, setting.as_ref())).map(|()| self)
    }

    fn apply(&mut self, key: &str, path: &str, setting: Option<&Setting>) -> Result<()> {
        let (name, rest) = descend(path, |name| self.entries.contains_key(name));
        if setting.is_some() && !self.entries.contains_key(name) {
            self.insert(name.to_owned(), is_plain_word(name), Node::Bare(String::new()));
        }
        let Some(Entry { node, .. }) = self.entries.get_mut(name) else { return Ok(()) };
        if node.is_null() && rest.is_some() && setting.is_some() {
            *node = Node::Map(Self::default());
        }
        match (node, rest, setting) {
            (Node::Map(map), Some(rest), _) => map.apply(key, rest, setting)?,
            (_, Some(_), None) => {}
            (_, Some(_), Some(_)) => return Err(not_group(key)),
            (Node::Map(_), None, _) | (Node::List(_), None, Some(_)) => return Err(not_single(key)),
            (_, None, None) => _ = self.entries.remove(name),
            (node, None, Some(setting)) => {
                *node = match &setting.typed {
                    Scalar::Text(text) => Node::Text(text.clone()),
                    Scalar::Number(number) => Node::Bare(number.clone()),
                    Scalar::Truth(truth) => Node::Bare(truth.to_string()),
                }
            }
        }
        Ok(())
    }

    pub fn to_json(&self, newline: &str) -> String {
        let mut out = String::new();
        self.write_json(newline, &mut out);
        out + newline
    }

    fn write_json(&self, margin: &str, out: &mut String) {
        write_group(['{', '}'], self.in_order().into_iter().map(|(key, entry)| (Some(key), &entry.node)), margin, out);
    }
}

/// Whether every version of YAML reads it as a string.
fn is_plain_word(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        && !"y n yes no on off true false null".split(' ').any(|word| word.eq_ignore_ascii_case(name))
}

/// A string that JSON and YAML read alike.
pub fn quote(text: &str) -> String {
    let mut quoted = String::new();
    for c in Json::from(text).to_string().chars() {
        if is_unprintable(c) { quoted += &format!("\\u{:04x}", u32::from(c)) } else { quoted.push(c) }
    }
    quoted
}

pub fn from_json(file: &str) -> Result<Map> {
    if file.trim().is_empty() {
        return Ok(Map::default());
    }
    match convert(serde_json::from_str(file).map_err(|error| format!("the file is not JSON: {error}"))?, 0)? {
        Node::Map(map) => Ok(map),
        _ => Err("the file is not a JSON object".to_owned()),
    }
}

fn convert(json: Json, depth: usize) -> Result<Node> {
    Ok(match json {
        _ if depth > MAX_DEPTH => return Err(too_deep()),
        Json::String(text) => Node::Text(text),
        Json::Array(items) => {
            Node::List(items.into_iter().map(|item| convert(item, depth + 1)).collect::<Result<_>>()?)
        }
        Json::Object(entries) => {
            let mut map = Map::default();
            for (key, item) in entries {
                map.insert(key, false, convert(item, depth + 1)?);
            }
            Node::Map(map)
        }
        other => Node::Bare(other.to_string()),
    })
}
