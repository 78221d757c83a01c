//! What the API server would refuse in an object of Ashlar's kinds, by the schema of its CRD.

use std::sync::{LazyLock, OnceLock};

use ashlar_api::{Served, legacy};
use ashlar_manifests::{Manifest, unusual_space};
use ashlar_planner::{Kind, key_mistakes};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use serde_json::Value;

/// The fields of `metadata` that a manifest may have.
const METADATA: [&str; 9] = [
    "annotations",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "labels",
    "name",
    "namespace",
    "ownerReferences",
];
/// Ashlar's own domain, and those of the operators that it replaces.
const SERVED_DOMAINS: [&str; 3] = ["ashlar.dev", "kubeblocks.io", "rabbitmq.com"];
/// A longer word gets no suggestion, since comparing two words takes the product of their lengths.
const MAX_TYPO_BYTES: usize = 64;
/// For one object.
const MAX_FAULTS: usize = 100;

pub struct Fault {
    /// Keys and indices, from the object's root.
    pub path: Vec<String>,
    pub message: String,
}

type Schemas = Vec<(Served, OnceLock<Option<JSONSchemaProps>>)>;

/// Passes other projects' kinds, but refuses those of the replaced operators that Ashlar does not serve.
pub fn validate(Manifest { kind, body, .. }: &Manifest) -> Vec<Fault> {
    static SCHEMAS: LazyLock<Schemas> =
        LazyLock::new(|| ashlar_planner::served().into_iter().map(|served| (served, OnceLock::new())).collect());
    let own_group = SCHEMAS.iter().filter(|(served, _)| served.resource.group == kind.group);
    let refuse = |field: &str, message| vec![Fault { path: vec![field.into()], message }];
    let namesake = SCHEMAS
        .iter()
        .map(|(served, _)| &served.resource)
        .filter(|resource| resource.kind == kind.kind)
        .max_by_key(|resource| (resource.group == kind.group, resource.api_version != legacy::API_VERSION))
        .filter(|resource| resource.group != kind.group);
    if let Some(meant) = namesake.filter(|resource| nearest(&kind.group, [resource.group.as_str()]).is_some()) {
        return refuse("apiVersion", format!("unknown group; did you mean {}?", meant.api_version));
    }
    match own_group.clone().find(|(served, _)| served.resource.kind == kind.kind) {
        Some((served, _))
            if served.resource.version != kind.version
                && !(served.has_legacy_version() && kind.version == legacy::VERSION) =>
        {
            let today = Kind::OpsRequest.resource();
            let meant = if kind.kind == today.kind { &today.api_version } else { &served.resource.api_version };
            refuse("apiVersion", format!("only {meant} is served"))
        }
        Some((served, schema)) => {
            let schema = schema.get_or_init(|| served.stored_crd().spec.versions.pop()?.schema?.open_api_v3_schema);
            schema.iter().flat_map(|schema| validate_body(body, schema)).collect()
        }
        None if !is_replaced(&kind.group) => Vec::new(),
        None if ashlar_model::key_of(body).is_some() => Vec::new(),
        None => {
            let meant = nearest(&kind.kind, own_group.map(|(served, _)| served.resource.kind.as_str()));
            let meant = meant.filter(|meant| meant.len().abs_diff(kind.kind.len()) <= 2);
            match (namesake, meant) {
                (Some(served), _) => refuse("apiVersion", format!("only {} is served", served.api_version)),
                (None, Some(meant)) => refuse("kind", format!("unknown kind; did you mean {meant}?")),
                (None, None) => {
                    refuse("kind", format!("Ashlar does not serve the kind {} of {}", kind.kind, kind.api_version()))
                }
            }
        }
    }
}

fn is_replaced(group: &str) -> bool {
    let is_under =
        |domain: &&str| group.strip_suffix(*domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    SERVED_DOMAINS.iter().any(is_under)
}

/// The faults in Ashlar's labels and annotations, on an object of any kind.
pub fn key_faults(manifest: &Manifest) -> Vec<Fault> {
    let list = |name: &str| serde_json::from_value(manifest.body["metadata"][name].clone()).ok();
    let found = key_mistakes(&manifest.kind.kind, list("labels").as_ref(), list("annotations").as_ref());
    found
        .into_iter()
        .map(|mistake| Fault {
            path: vec!["metadata".into(), mistake.list.into(), mistake.key],
            message: mistake.message,
        })
        .collect()
}

fn validate_body(object: &Value, schema: &JSONSchemaProps) -> Vec<Fault> {
    let mut walk = Walk { path: Vec::new(), faults: Vec::new() };
    for (name, value) in object.as_object().into_iter().flatten() {
        match name.as_str() {
            "apiVersion" | "kind" => {}
            "metadata" => walk.enter(name, |walk| walk.metadata(value)),
            _ => walk.field(name, value, schema),
        }
    }
    walk.required(object, schema);
    walk.faults
}

/// The known word that `word` is most likely a typo for.
fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if word.len() > MAX_TYPO_BYTES {
        return None;
    }
    let word = word.to_lowercase();
    let distance = |other: &str| {
        let other = other.to_lowercase();
        let is_contained = word.len().min(other.len()) >= 5 && (other.contains(&word) || word.contains(&other));
        let edits = strsim::damerau_levenshtein(&word, &other);
        (is_contained || edits <= (word.len() / 3).max(1)).then_some(edits)
    };
    known.into_iter().filter_map(|other| Some((distance(other)?, other))).min().map(|(_, other)| other)
}

/// Walks an object beside its schema.
struct Walk {
    path: Vec<String>,
    faults: Vec<Fault>,
}

impl Walk {
    fn fail(&mut self, message: String) {
        self.faults.push(Fault { path: self.path.clone(), message });
    }

    fn enter(&mut self, step: &str, visit: impl FnOnce(&mut Self)) {
        if self.faults.len() < MAX_FAULTS {
            self.path.push(step.into());
            visit(self);
            self.path.pop();
        }
    }

    /// `owner` is the one known field beside it that has a field of this name.
    fn unknown<'a>(&mut self, name: &str, known: impl IntoIterator<Item = &'a str>, owner: Option<&str>) {
        let hint = unusual_space(name)
            .or(owner.map(|owner| format!("; it belongs under {owner}")))
            .or(nearest(name, known).map(|meant| format!("; did you mean {meant}?")));
        self.enter(name, |walk| walk.fail(format!("unknown field{}", hint.unwrap_or_default())));
    }

    fn metadata(&mut self, metadata: &Value) {
        let of_type = |name: &str| JSONSchemaProps { type_: Some(name.into()), ..Default::default() };
        let texts = JSONSchemaProps {
            additional_properties: Some(JSONSchemaPropsOrBool::Schema(of_type("string").into())),
            ..of_type("object")
        };
        for (name, value) in metadata.as_object().into_iter().flatten() {
            match name.as_str() {
                "labels" | "annotations" => self.enter(name, |walk| walk.value(value, &texts)),
                "finalizers" | "ownerReferences" => self.enter(name, |walk| walk.value(value, &of_type("array"))),
                _ if METADATA.contains(&name.as_str()) => {}
                _ => self.unknown(name, METADATA, None),
            }
        }
    }

    fn field(&mut self, name: &str, value: &Value, parent: &JSONSchemaProps) {
        let known = parent.properties.iter().flatten();
        match (parent.properties.as_ref().and_then(|known| known.get(name)), &parent.additional_properties) {
            (Some(schema), _) => self.enter(name, |walk| walk.value(value, schema)),
            (None, Some(JSONSchemaPropsOrBool::Schema(schema))) => self.enter(name, |walk| walk.value(value, schema)),
            (None, Some(JSONSchemaPropsOrBool::Bool(true))) => {}
            (None, _) if parent.x_kubernetes_preserve_unknown_fields == Some(true) => {}
            _ => {
                let has_field = |schema: &JSONSchemaProps| {
                    item_of(schema)
                        .unwrap_or(schema)
                        .properties
                        .as_ref()
                        .is_some_and(|fields| fields.contains_key(name))
                };
                let owners = Vec::from_iter(known.clone().filter(|(_, schema)| has_field(schema)));
                let owner = if let [(owner, _)] = owners[..] { Some(owner.as_str()) } else { None };
                self.unknown(name, known.map(|(name, _)| name.as_str()), owner);
            }
        }
    }

    fn required(&mut self, object: &Value, schema: &JSONSchemaProps) {
        for name in schema.required.iter().flatten().filter(|name| object.get(name).is_none()) {
            self.fail(format!("the field {name} is missing"));
        }
    }

    fn value(&mut self, value: &Value, schema: &JSONSchemaProps) {
        if let Some(expected) = type_mismatch(value, schema) {
            let hint = value.as_str().and_then(unusual_space).unwrap_or_default();
            return self.fail(format!("it must be {expected}{hint}"));
        }
        match value {
            Value::String(text) => {
                let choices: Vec<&str> = schema.enum_.iter().flatten().filter_map(|choice| choice.0.as_str()).collect();
                if !choices.is_empty() && !choices.contains(&text.as_str()) {
                    self.fail(format!("it must be one of {}", choices.join(", ")));
                }
            }
            Value::Array(items) => {
                let Some(item_schema) = item_of(schema) else { return };
                for (index, item) in items.iter().enumerate() {
                    self.enter(&index.to_string(), |walk| walk.value(item, item_schema));
                }
            }
            Value::Object(fields) => {
                fields.iter().for_each(|(name, value)| self.field(name, value, schema));
                self.required(value, schema);
            }
            _ => {}
        }
    }
}

/// What the value must be instead, if it has the wrong type.
fn type_mismatch(value: &Value, schema: &JSONSchemaProps) -> Option<&'static str> {
    if schema.x_kubernetes_int_or_string == Some(true) {
        return if value.is_string() || value.is_i64() { None } else { Some("a whole number, or text in quotes") };
    }
    let fits = |number: i64| schema.format.as_deref() != Some("int32") || i32::try_from(number).is_ok();
    match schema.type_.as_deref()? {
        "string" if value.is_number() || value.is_boolean() => Some("text; put it in quotes"),
        "string" if !value.is_string() => Some("text"),
        "integer" if !value.is_u64() && !value.is_i64() => Some("a whole number, without quotes"),
        "integer" if !value.as_i64().is_some_and(fits) => Some("a whole number below 2147483648"),
        "number" if !value.is_number() => Some("a number"),
        "boolean" if !value.is_boolean() => Some("true or false, without quotes"),
        "array" if !value.is_array() => Some("a list, with a dash before each item"),
        "object" if !value.is_object() => Some("a mapping of keys to values"),
        _ => None,
    }
}

fn item_of(schema: &JSONSchemaProps) -> Option<&JSONSchemaProps> {
    match schema.items.as_ref()? {
        JSONSchemaPropsOrArray::Schema(item) => Some(item),
        JSONSchemaPropsOrArray::Schemas(_) => None,
    }
}
