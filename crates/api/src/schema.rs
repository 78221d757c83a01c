//! The API's types by name, with their fields and doc comments. The descriptions in the CRDs and the reference pages
//! both come from here.
//!
//! A CRD's own schema cannot serve: it has every type inlined, so nothing in it tells our types from Kubernetes'.

use schemars::{SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value};

use crate::Served;

/// Every type that some kinds consist of, including the kinds themselves.
pub(crate) struct Types(Map<String, Value>);

/// The type of a field.
#[derive(Debug)]
#[cfg_attr(not(test), expect(dead_code, reason = "only the reference pages show the names of other types"))]
pub(crate) enum Type<'a> {
    /// A struct or an enum of this crate, which [`Types::get`] describes.
    Own(&'a str),
    /// A type of Kubernetes, by its full name, such as `io.k8s.api.core.v1.PodSpec`.
    Kubernetes(&'a str),
    List(Box<Self>),
    Map(Box<Self>),
    /// A type of JSON Schema, such as `string`. `any` stands for any JSON value.
    Plain(&'a str),
}

/// A struct or an enum of this crate.
#[derive(Clone, Copy)]
pub(crate) struct Definition<'a>(&'a Value);

#[cfg_attr(not(test), expect(dead_code, reason = "a CRD has its own record of defaults and required fields"))]
pub(crate) struct Field<'a> {
    pub name: &'a str,
    pub r#type: Type<'a>,
    pub description: String,
    pub is_required: bool,
    pub default: Option<&'a Value>,
}

/// One value of an enum.
pub(crate) struct Variant<'a> {
    pub value: &'a str,
    pub description: String,
}

const KUBERNETES_PREFIX: &str = "io.k8s.";

impl Types {
    pub fn of<'a>(kinds: impl IntoIterator<Item = &'a Served>) -> Self {
        let mut generator = SchemaGenerator::new(SchemaSettings::draft2020_12());
        for kind in kinds {
            (kind.add_types)(&mut generator);
        }
        let mut definitions = generator.take_definitions(false);
        definitions.retain(|name, _| !name.starts_with(KUBERNETES_PREFIX));
        Self(definitions)
    }

    pub fn get(&self, name: &str) -> Option<Definition<'_>> {
        self.0.get(name).map(Definition)
    }

    /// All types, sorted by name.
    #[cfg(test)]
    pub fn all(&self) -> Vec<(&str, Definition<'_>)> {
        let mut all: Vec<_> = self.0.iter().map(|(name, schema)| (name.as_str(), Definition(schema))).collect();
        all.sort_by_key(|(name, _)| *name);
        all
    }
}

impl<'a> Type<'a> {
    fn of(schema: &'a Value) -> Self {
        // An `Option` is either `anyOf: [T, null]` or `type: [T, "null"]`.
        let schema = schema["anyOf"].get(0).unwrap_or(schema);
        if let Some(name) = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next()) {
            return if name.starts_with(KUBERNETES_PREFIX) { Self::Kubernetes(name) } else { Self::Own(name) };
        }
        match schema["type"].get(0).unwrap_or(&schema["type"]).as_str() {
            Some("array") => Self::List(Box::new(Self::of(&schema["items"]))),
            Some("object") if schema["additionalProperties"].is_object() => {
                Self::Map(Box::new(Self::of(&schema["additionalProperties"])))
            }
            plain => Self::Plain(plain.unwrap_or("any")),
        }
    }
}

impl<'a> Definition<'a> {
    pub fn description(self) -> String {
        description(self.0)
    }

    /// A struct's fields, sorted by name. Those of a flattened struct are among them.
    pub fn fields(self) -> Vec<Field<'a>> {
        let required = self.0["required"].as_array();
        let field = |(name, schema): (&'a String, &'a Value)| Field {
            name,
            r#type: Type::of(schema),
            description: description(schema),
            is_required: required.is_some_and(|names| names.iter().any(|required| required == name)),
            default: schema.get("default"),
        };
        let mut fields: Vec<_> = self.0["properties"].as_object().into_iter().flatten().map(field).collect();
        fields.sort_by_key(|field| field.name);
        fields
    }

    /// An enum's values. schemars lists those without a doc comment together, and each of the others by itself.
    pub fn variants(self) -> Vec<Variant<'a>> {
        let groups = self.0["oneOf"].as_array().map_or(std::slice::from_ref(self.0), Vec::as_slice);
        let variants_of = |group: &'a Value| {
            let values = group["enum"].as_array().into_iter().flatten().chain(group.get("const"));
            values.filter_map(Value::as_str).map(|value| Variant {
                value,
                description: if group.get("const").is_some() { description(group) } else { String::new() },
            })
        };
        groups.iter().flat_map(variants_of).collect()
    }
}

/// The doc comment of a type, a field or a variant, on one line.
fn description(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::served;

    #[test]
    fn every_field_and_every_enum_value_has_a_description() {
        let kinds = served();
        let types = Types::of(&kinds);
        let is_kind = |name: &str| kinds.iter().any(|kind| kind.resource.kind == name);
        let mut lacking = Vec::new();
        for (name, definition) in types.all().into_iter().filter(|(name, _)| !is_kind(name)) {
            let fields = definition.fields().into_iter().map(|field| (field.name, field.description));
            let variants = definition.variants().into_iter().map(|variant| (variant.value, variant.description));
            let undescribed = fields.chain(variants).filter(|(_, description)| description.is_empty());
            lacking.extend(undescribed.map(|(part, _)| format!("{name}.{part}")));
        }
        assert!(types.get("ClusterSpec").is_some_and(|spec| spec.fields().len() > 5));
        assert!(lacking.is_empty(), "these need a doc comment: {lacking:#?}");
    }
}
