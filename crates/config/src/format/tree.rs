//! The tree that JSON and YAML files are edited in.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::{Cause, Edit, MAX_DEPTH, Result, Scalar, Setting, Settings, descend, is_unprintable, join};

pub enum Node {
    /// An unquoted scalar, written back as it was read, so that `off` and `0644` keep their meaning for the engine.
    Bare(String),
    Text(String),
    List(Vec<Node>),
    Map(Map),
}

/// A mapping that remembers the order of its keys.
#[derive(Default)]
pub struct Map {
    entries: BTreeMap<String, Entry>,
    added: usize,
}

pub struct Entry {
    position: usize,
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

/// Writes a JSON array or object. `margin` is a line break followed by the indentation.
fn write_group<'a>(
    [open, close]: [char; 2],
    children: impl Iterator<Item = (Option<&'a str>, &'a Node)>,
    margin: &str,
    out: &mut String,
) {
    let inner = format!("{margin}  ");
    let mut separator = "";
    out.push(open);
    for (key, node) in children {
        out.extend([separator, &inner]);
        if let Some(key) = key {
            *out += &quote(key);
            *out += ": ";
        }
        node.write_json(&inner, out);
        separator = ",";
    }
    *out += if separator.is_empty() { "" } else { margin };
    out.push(close);
}

impl Map {
    pub fn insert(&mut self, key: String, bare: bool, node: Node) {
        self.added += 1;
        self.entries.insert(key, Entry { position: self.added, bare, node });
    }

    pub fn in_order(&self) -> Vec<(&str, &Entry)> {
        let mut entries: Vec<_> = self.entries.iter().map(|(key, entry)| (key.as_str(), entry)).collect();
        entries.sort_by_key(|(_, entry)| entry.position);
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
            (_, Some(_), Some(_)) => return Err(Cause::ParentNotGroup(key.to_owned())),
            (Node::Map(_), None, _) | (Node::List(_), None, Some(_)) => return Err(Cause::NotScalar(key.to_owned())),
            (_, None, None) => _ = self.entries.remove(name),
            (node, None, Some(setting)) => {
                *node = match &setting.typed {
                    Scalar::Text(text) => Node::Text(text.clone()),
                    Scalar::Number(number) => Node::Bare(number.clone()),
                    Scalar::Bool(flag) => Node::Bare(flag.to_string()),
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

/// Whether every version of YAML reads `name` as a string when it has no quotes.
fn is_plain_word(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        && !"y n yes no on off true false null".split(' ').any(|word| word.eq_ignore_ascii_case(name))
}

/// Quotes a string so that JSON and YAML read it alike.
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
    let json = serde_json::from_str(file);
    let json = json.map_err(|error| Cause::Syntax { format: "JSON", message: error.to_string() })?;
    match convert(json, 0)? {
        Node::Map(map) => Ok(map),
        _ => Err(Cause::NotJsonObject),
    }
}

fn convert(json: Json, depth: usize) -> Result<Node> {
    if depth > MAX_DEPTH {
        return Err(Cause::TooDeep);
    }
    Ok(match json {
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
