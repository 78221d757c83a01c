//! What the API server would refuse in one of our objects, by the schema of its CRD.

use std::sync::{LazyLock, OnceLock};

use ashlar_api::Served;
use ashlar_manifests::{Manifest, unusual_space};
use ashlar_planner::key_mistakes;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use serde_json::Value;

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
/// The domains of the operators that Ashlar replaces.
const REPLACED: [&str; 2] = ["kubeblocks.io", "rabbitmq.com"];
/// Comparing a word costs its length times the other's.
const LONGEST_TYPO: usize = 64;
const MAX_FAULTS: usize = 100;

pub struct Fault {
    /// Keys and indices, from the object's root.
    pub path: Vec<String>,
    pub message: String,
}

type Schemas = Vec<(Served, OnceLock<Option<JSONSchemaProps>>)>;

/// Other people's kinds have no faults here.
pub fn validate(Manifest { kind, body, .. }: &Manifest) -> Vec<Fault> {
    static SCHEMAS: LazyLock<Schemas> =
        LazyLock::new(|| ashlar_planner::served().into_iter().map(|it| (it, OnceLock::new())).collect());
    let own_group = SCHEMAS.iter().filter(|(served, _)| served.resource.group == kind.group);
    let refuse = |field: &str, message| vec![Fault { path: vec![field.into()], message }];
    let namesake =
        SCHEMAS.iter().map(|(served, _)| &served.resource).find(|it| it.kind == kind.kind && it.group != kind.group);
    if let Some(meant) = namesake.filter(|it| nearest(&kind.group, [it.group.as_str()]).is_some()) {
        return refuse("apiVersion", format!("unknown group; did you mean {}?", meant.api_version));
    }
    match own_group.clone().find(|(served, _)| served.resource.kind == kind.kind) {
        Some((served, _)) if served.resource.version != kind.version => {
            refuse("apiVersion", format!("only {} is served", served.resource.api_version))
        }
        Some((served, schema)) => {
            let schema = schema.get_or_init(|| served.crd().spec.versions.pop()?.schema?.open_api_v3_schema);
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
    REPLACED.iter().any(is_under)
}

/// Those in the labels and annotations of an object of any kind.
pub fn key_faults(manifest: &Manifest) -> Vec<Fault> {
    let list = |name: &str| serde_json::from_value(manifest.body["metadata"][name].clone()).ok();
    let found = key_mistakes(&manifest.kind.kind, list("labels").as_ref(), list("annotations").as_ref());
    found
        .into_iter()
        .map(|it| Fault { path: vec!["metadata".into(), it.list.into(), it.key], message: it.message })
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

/// The known word that `word` is most likely a slip for.
fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = Some(word).filter(|word| word.len() <= LONGEST_TYPO)?.to_lowercase();
    let distance = |other: &str| {
        let other = other.to_lowercase();
        let is_akin = word.len().min(other.len()) >= 5 && (other.contains(&word) || word.contains(&other));
        let edits = strsim::damerau_levenshtein(&word, &other);
        (is_akin || edits <= (word.len() / 3).max(1)).then_some(edits)
    };
    known.into_iter().filter_map(|other| Some((distance(other)?, other))).min().map(|(_, other)| other)
}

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

    fn unknown<'a>(&mut self, name: &str, known: impl IntoIterator<Item = &'a str>, home: Option<&str>) {
        let hint = unusual_space(name)
            .or(home.map(|home| format!("; it belongs under {home}")))
            .or(nearest(name, known).map(|it| format!("; did you mean {it}?")));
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
            _ if parent.x_kubernetes_preserve_unknown_fields == Some(true) => {}
            _ => {
                let has_it = |schema: &JSONSchemaProps| {
                    item_of(schema).unwrap_or(schema).properties.as_ref().is_some_and(|it| it.contains_key(name))
                };
                let homes: Vec<&String> =
                    known.clone().filter(|(_, schema)| has_it(schema)).map(|(home, _)| home).collect();
                self.unknown(
                    name,
                    known.map(|(name, _)| name.as_str()),
                    homes.first().filter(|_| homes.len() == 1).map(|home| home.as_str()),
                );
            }
        }
    }

    fn required(&mut self, object: &Value, schema: &JSONSchemaProps) {
        for name in schema.required.iter().flatten().filter(|name| object.get(name).is_none()) {
            self.fail(format!("the field {name} is missing"));
        }
    }

    fn value(&mut self, value: &Value, schema: &JSONSchemaProps) {
        let is_text_or_whole = value.is_string() || value.is_i64();
        let wanted = match schema.type_.as_deref() {
            _ if schema.x_kubernetes_int_or_string == Some(true) => {
                (!is_text_or_whole).then_some("a whole number, or text in quotes")
            }
            Some("string") => (!value.is_string()).then_some(if value.is_number() || value.is_boolean() {
                "text; put it in quotes"
            } else {
                "text"
            }),
            Some("integer") if value.is_u64() || value.is_i64() => {
                let fits = |number: i64| schema.format.as_deref() != Some("int32") || i32::try_from(number).is_ok();
                (!value.as_i64().is_some_and(fits)).then_some("a whole number below 2147483648")
            }
            Some("integer") => Some("a whole number, without quotes"),
            Some("number") => (!value.is_number()).then_some("a number"),
            Some("boolean") => (!value.is_boolean()).then_some("true or false, without quotes"),
            Some("array") => (!value.is_array()).then_some("a list, with a dash before each item"),
            Some("object") => (!value.is_object()).then_some("a mapping of keys to values"),
            _ => None,
        };
        let choices: Vec<&str> = schema.enum_.iter().flatten().filter_map(|choice| choice.0.as_str()).collect();
        match value {
            _ if wanted.is_some() => {
                let hint = value.as_str().and_then(unusual_space).unwrap_or_default();
                self.fail(format!("it must be {}{hint}", wanted.unwrap_or_default()))
            }
            Value::String(text) if !choices.is_empty() && !choices.contains(&text.as_str()) => {
                self.fail(format!("it must be one of {}", choices.join(", ")))
            }
            Value::Array(items) => {
                for ((index, item), schema) in items.iter().enumerate().zip(item_of(schema).into_iter().cycle()) {
                    self.enter(&index.to_string(), |walk| walk.value(item, schema));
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

fn item_of(schema: &JSONSchemaProps) -> Option<&JSONSchemaProps> {
    match schema.items.as_ref()? {
        JSONSchemaPropsOrArray::Schema(item) => Some(item),
        JSONSchemaPropsOrArray::Schemas(_) => None,
    }
}
