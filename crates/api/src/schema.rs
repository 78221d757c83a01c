//! The API's types by name, with their fields and doc comments. The descriptions in the CRDs and the reference pages
//! both come from here.
//!
//! A CRD's own schema cannot serve: it has every type inlined, so nothing in it tells our types from Kubernetes'.

use schemars::{Schema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value};

/// Every type that some kinds consist of, including the kinds themselves.
pub struct Types(Map<String, Value>);

/// The type of a field.
#[derive(Debug)]
pub enum Type<'a> {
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
pub struct Definition<'a>(&'a Value);

pub struct Field<'a> {
    pub name: &'a str,
    pub r#type: Type<'a>,
    pub description: String,
    pub is_required: bool,
    pub default: Option<&'a Value>,
}

/// One value of an enum.
pub struct Variant<'a> {
    pub value: &'a str,
    pub description: String,
}

const KUBERNETES_PREFIX: &str = "io.k8s.";

impl Types {
    /// Each function adds one kind to a generator.
    pub(crate) fn of(kinds: impl IntoIterator<Item = fn(&mut SchemaGenerator) -> Schema>) -> Self {
        let mut generator = SchemaGenerator::new(SchemaSettings::draft2020_12());
        for add_types in kinds {
            add_types(&mut generator);
        }
        let mut definitions = generator.take_definitions(false);
        definitions.retain(|name, _| !name.starts_with(KUBERNETES_PREFIX));
        Self(definitions)
    }

    pub fn get(&self, name: &str) -> Option<Definition<'_>> {
        self.0.get(name).map(Definition)
    }

    /// All types, sorted by name.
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

/// The schema of a field that holds any JSON value.
pub(crate) fn any_value(_: &mut SchemaGenerator) -> Schema {
    schemars::json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}

/// The schema of a field that holds any JSON object.
pub(crate) fn any_object(_: &mut SchemaGenerator) -> Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
