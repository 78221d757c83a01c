//! Converts an OpenAPI v3 schema to rules.

use std::cmp::Ordering::{Greater, Less};

use serde_json::Value as Json;

use super::rule::{Atom, Field, Group, Kind, Rule};
use super::{Cause, MAX_DEPTH, Result, Schema};
use crate::message::quote_key;

pub fn convert(json: &Json) -> Result<Schema> {
    if !json.is_object() {
        return Err(Cause::NotAnObject);
    }
    let spec = &json["properties"]["spec"];
    let is_wrapped = json["properties"].as_object().is_some_and(|all| all.len() == 1) && is_group(spec);
    let mut schema = Schema { groups: Vec::new(), root: Rule::Any, patterns: Default::default() };
    schema.root = rule(&mut schema, if is_wrapped { spec } else { json }, "", 0)?;
    Ok(schema)
}

fn is_group(json: &Json) -> bool {
    json["type"] == "object" || json.get("properties").or(json.get("additionalProperties")).is_some()
}

fn atom(json: &Json) -> Option<Atom> {
    match json {
        Json::Bool(flag) => Some(Atom::Bool(*flag)),
        Json::Number(number) => Atom::number(&number.to_string()),
        Json::String(text) => Some(Atom::Text(text.clone())),
        _ => None,
    }
}

fn rule(schema: &mut Schema, json: &Json, name: &str, depth: usize) -> Result<Rule> {
    if depth > MAX_DEPTH {
        return Err(Cause::TooDeep);
    }
    let mut inner = |json, name| rule(schema, json, name, depth + 1).map(|rule| Field { rule, unit: None });
    if is_group(json) {
        let mut group = Group::default();
        for (name, property) in json["properties"].as_object().into_iter().flatten() {
            group.fields.insert(name.clone(), vec![inner(property, name)?]);
        }
        let others = &json["additionalProperties"];
        if others.is_object() || *others == true {
            // Unlike a pattern label, `additionalProperties` does not apply to the declared names.
            let label = Rule::All(group.fields.keys().map(|name| Rule::IsNot(Atom::Text(name.clone()))).collect());
            group.patterns.push((label, inner(others, name)?));
        }
        schema.groups.push(group);
        return Ok(Rule::Group(schema.groups.len() - 1));
    }
    let mut rules = vec![match json["type"].as_str() {
        None => Rule::Any,
        Some("integer") => Rule::Kind(Kind::Integer),
        Some("number") => Rule::Kind(Kind::Number),
        Some("boolean") => Rule::Kind(Kind::Bool),
        Some("string") => Rule::Kind(Kind::Text),
        Some("array") => Rule::List(Vec::new(), Some(Box::new(inner(&json["items"], name)?.rule))),
        Some(other) => return Err(Cause::UnknownType { property: name.to_owned(), type_name: other.to_owned() }),
    }];
    if let Some(choices) = json["enum"].as_array() {
        rules.push(Rule::Either(choices.iter().filter_map(atom).map(Rule::Is).collect()));
    }
    for (side, bound, exclusive) in [(Greater, "minimum", "exclusiveMinimum"), (Less, "maximum", "exclusiveMaximum")] {
        // `exclusive…` is a flag in OpenAPI 3.0 and a number in 3.1.
        for (limit, inclusive) in [(&json[bound], json[exclusive] != true), (&json[exclusive], false)] {
            if limit.is_number()
                && let Some(limit) = atom(limit)
            {
                rules.push(Rule::Bound { side, inclusive, limit });
            }
        }
    }
    if let Some(pattern) = json["pattern"].as_str() {
        schema.patterns.insert(pattern.to_owned(), format!("property {}", quote_key(name)));
        rules.push(Rule::Matches { pattern: pattern.to_owned(), wanted: true });
    }
    let [least, most] = ["minLength", "maxLength"].map(|bound| json[bound].as_u64());
    if least.or(most).is_some() {
        rules.push(Rule::Length { least: least.unwrap_or(0), most: most.unwrap_or(u64::MAX) });
    }
    Ok(Rule::All(rules))
}
