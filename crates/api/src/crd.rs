//! The CustomResourceDefinitions, generated from the types.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceDefinition, CustomResourceDefinitionVersion, JSON, JSONSchemaProps,
    JSONSchemaPropsOrArray, JSONSchemaPropsOrBool, ValidationRule,
};
use kube::{CustomResourceExt, core::ApiResource};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::json;

use crate::{
    database, legacy,
    schema::{Definition, Type, Types, Variant},
    topology,
};

/// A kind that Ashlar serves. Generating a CRD is slow, so it is done on demand.
pub struct Served {
    pub resource: ApiResource,
    /// The name of the kind's type among [`Self::types`]. Two groups have a kind named OpsRequest.
    pub type_name: String,
    generate: fn() -> CustomResourceDefinition,
    /// Adds the kind, and every type that it consists of, to a generator's definitions.
    add_types: fn(&mut SchemaGenerator) -> Schema,
}

impl Served {
    pub fn of<T: CustomResourceExt + JsonSchema>() -> Self {
        Self {
            resource: T::api_resource(),
            type_name: T::schema_name().into(),
            generate: T::crd,
            add_types: SchemaGenerator::subschema_for::<T>,
        }
    }

    /// Every type that these kinds consist of.
    pub fn types<'a>(kinds: impl IntoIterator<Item = &'a Self>) -> Types {
        Types::of(kinds.into_iter().map(|kind| kind.add_types))
    }

    pub fn crd(&self) -> CustomResourceDefinition {
        let mut crd = self.stored_crd();
        if self.has_legacy_version() {
            add_legacy_version(&mut crd.spec.versions);
        }
        crd
    }

    /// The CRD with only the version that is stored, and with the whole schema of every field.
    pub fn stored_crd(&self) -> CustomResourceDefinition {
        let kind = self.resource.kind.as_str();
        let types = Self::types([self]);
        let mut crd = (self.generate)();
        for version in &mut crd.spec.versions {
            version.additional_printer_columns.get_or_insert_default().extend(self.common_columns());
            let Some(schema) = version.schema.as_mut().and_then(|schema| schema.open_api_v3_schema.as_mut()) else {
                continue;
            };
            normalize(schema);
            describe_kind(schema, &types, &self.type_name);
            if kind == "OpsRequest" {
                make_immutable(schema, is_immutable_in_request);
            } else if self.resource.group == database::GROUP {
                make_immutable(schema, |name| database::immutable_fields(kind).contains(&name));
            }
            if kind == "RabbitmqCluster" {
                complete_rabbitmq_cluster(schema);
            } else if self.resource.group == topology::GROUP {
                topology::rules::complete(kind, schema);
            }
        }
        crd
    }

    /// Whether the kind is also served as `v1alpha1`. Both versions have the same fields, so no webhook is needed.
    pub fn has_legacy_version(&self) -> bool {
        self.resource.kind == "Cluster"
    }

    /// The columns of `kubectl get` that follow the kind's own.
    fn common_columns(&self) -> Vec<CustomResourceColumnDefinition> {
        let kind = self.resource.kind.as_str();
        let has_no_phase = [topology::GROUP, database::GROUP].contains(&self.resource.group.as_str());
        let mut columns = Vec::new();
        if has_no_phase {
            columns.push(column("READY", "string", r#".status.conditions[?(@.type=="Ready")].status"#));
        } else if kind == "Rollout" {
            columns.push(column("STATE", "string", ".status.state"));
        } else if kind != "InstanceSet" {
            columns.push(column("STATUS", "string", ".status.phase"));
        }
        columns.push(column("AGE", "date", ".metadata.creationTimestamp"));

        let (reason, message) = if has_no_phase {
            (".status.waits[0].reason", r#".status.conditions[?(@.type=="Ready")].message"#)
        } else {
            match kind {
                "Cluster" => (".status.waitingFor", ".status.message"),
                "OpsRequest" | "Rollout" | "Backup" | "BackupRepo" | "BackupSchedule" | "Restore" => {
                    (".status.waits[0].reason", ".status.message")
                }
                _ => return columns,
            }
        };
        columns.push(column("WAITING-FOR", "string", reason));
        // A column with a priority appears only with `-o wide`.
        columns.push(CustomResourceColumnDefinition { priority: Some(1), ..column("MESSAGE", "string", message) });
        columns
    }
}

/// Only the fields that cancel an OpsRequest, force it or set its time limits may change. The operator reads the spec
/// again at each step, so another change could leave a request half carried out.
fn is_immutable_in_request(name: &str) -> bool {
    !matches!(name, "cancel" | "force" | "enqueueOnForce") && !name.contains("Seconds")
}

/// Forbids changes to some fields of the spec.
fn make_immutable(schema: &mut JSONSchemaProps, is_immutable: impl Fn(&str) -> bool) {
    let Some(spec) = schema.properties.as_mut().and_then(|parts| parts.get_mut("spec")) else { return };
    let rule = |name: &String| ValidationRule {
        rule: format!(
            "has(self.{name}) == has(oldSelf.{name}) && (!has(self.{name}) || self.{name} == oldSelf.{name})"
        ),
        message: Some(format!("{name} cannot be changed")),
        ..Default::default()
    };
    spec.x_kubernetes_validations = Some(
        spec.properties.iter().flat_map(|fields| fields.keys()).filter(|name| is_immutable(name)).map(rule).collect(),
    );
}

/// Adds a RabbitmqCluster's defaults, and drops the requirements that its manifests and stored objects do not meet.
fn complete_rabbitmq_cluster(schema: &mut JSONSchemaProps) {
    fn at<'a>(schema: &'a mut JSONSchemaProps, path: &str) -> Option<&'a mut JSONSchemaProps> {
        path.split_terminator('.').try_fold(schema, |part, step| match step {
            "*" => element(part),
            name => part.properties.as_mut()?.get_mut(name),
        })
    }
    for path in ["", "spec.override.statefulSet.spec.template.spec", "status.conditions.*"] {
        if let Some(part) = at(schema, path) {
            part.required = None;
        }
    }
    // The API server applies defaults whenever it reads an object, so these hold for as long as the CRD is Ashlar's.
    for (path, value) in [("spec", json!({})), ("status", json!({})), ("status.operator", json!(topology::OPERATOR))] {
        if let Some(part) = at(schema, path) {
            part.default = Some(JSON(value));
        }
    }
}

fn column(name: &str, kind: &str, path: &str) -> CustomResourceColumnDefinition {
    CustomResourceColumnDefinition {
        name: name.into(),
        type_: kind.into(),
        json_path: path.into(),
        ..Default::default()
    }
}

/// A second whole schema would make the CRD too large for a client-side apply. So the old version and the old list of
/// shardings have no descriptions, and the API server does not look into their largest fields.
fn add_legacy_version(versions: &mut Vec<CustomResourceDefinitionVersion>) {
    let Some(current) = versions.first_mut() else { return };
    let mut old = CustomResourceDefinitionVersion { name: legacy::VERSION.into(), storage: false, ..current.clone() };
    old.schema.iter_mut().flat_map(|schema| &mut schema.open_api_v3_schema).for_each(abridge);
    let root = current.schema.as_mut().and_then(|schema| schema.open_api_v3_schema.as_mut());
    let spec = root.and_then(|root| root.properties.as_mut()?.get_mut("spec"));
    if let Some(sharding) = spec.and_then(|spec| element(spec.properties.as_mut()?.get_mut("shardingSpecs")?)) {
        abridge(sharding);
    }
    versions.push(old);
}

fn abridge(schema: &mut JSONSchemaProps) {
    const LARGE: [&str; 5] = ["reconfigure", "reconfigureAction", "schedulingPolicy", "shardTemplates", "volumes"];
    schema.description = None;
    for (name, field) in schema.properties.iter_mut().flatten() {
        let object = match &mut field.items {
            Some(JSONSchemaPropsOrArray::Schema(item)) => &mut **item,
            _ => &mut *field,
        };
        if LARGE.contains(&name.as_str()) && object.properties.is_some() {
            let (type_, x_kubernetes_preserve_unknown_fields) = (Some("object".into()), Some(true));
            *object = JSONSchemaProps { type_, x_kubernetes_preserve_unknown_fields, ..Default::default() };
        }
        abridge(field);
    }
    if let Some(element) = element(schema) {
        abridge(element);
    }
}

/// The schema of a list's items, or of a map's values.
fn element(schema: &mut JSONSchemaProps) -> Option<&mut JSONSchemaProps> {
    match (&mut schema.items, &mut schema.additional_properties) {
        (Some(JSONSchemaPropsOrArray::Schema(element)), _) | (_, Some(JSONSchemaPropsOrBool::Schema(element))) => {
            Some(element)
        }
        _ => None,
    }
}

/// Makes a generated schema accept what Kubernetes' own schemas do, and removes all descriptions.
///
/// Kubernetes' types come with pages of text, which would make the CRDs too large. [`describe_kind`] puts ours back.
fn normalize(schema: &mut JSONSchemaProps) {
    schema.description = None;
    // A key left empty in YAML is a null that means "not set". The API server drops it if the field is not nullable.
    schema.nullable = None;
    if let Some(values) = &mut schema.enum_ {
        values.retain(|value| !value.0.is_null());
    }
    if let Some(fields) = &mut schema.properties {
        // A reference to a ConfigMap has an optional name in Kubernetes' own schemas.
        if ["name", "items", "optional"].iter().all(|name| fields.contains_key(*name)) {
            schema.required = None;
        }
        fields.values_mut().for_each(normalize);
    }
    if let Some(element) = element(schema) {
        normalize(element);
    }
}

/// Adds the descriptions that `kubectl explain` shows.
fn describe_kind(schema: &mut JSONSchemaProps, types: &Types, kind: &str) {
    schema.description = types.get(kind).map(Definition::description);
    describe_fields(schema, types, &Type::Own(kind));
    for (part, description) in [("spec", "The desired state."), ("status", "The state that the operator observed.")] {
        if let Some(part) = schema.properties.as_mut().and_then(|parts| parts.get_mut(part)) {
            part.description = Some(description.into());
        }
    }
}

/// Describes every field of our own types in a schema. The fields inside Kubernetes' types stay undescribed.
fn describe_fields(schema: &mut JSONSchemaProps, types: &Types, r#type: &Type) {
    match r#type {
        Type::List(inner) | Type::Map(inner) => {
            if let Some(element) = element(schema) {
                describe_fields(element, types, inner);
            }
        }
        Type::Own(name) => {
            for field in types.get(name).into_iter().flat_map(Definition::fields) {
                if let Some(property) = schema.properties.as_mut().and_then(|fields| fields.get_mut(field.name)) {
                    property.description = Some(field.description + &type_details(types, &field.r#type));
                    describe_fields(property, types, &field.r#type);
                }
            }
        }
        Type::Kubernetes(_) | Type::Plain(_) => {}
    }
}

/// What follows a field's own description: the meaning of each value of an enum, or the description of a struct.
fn type_details(types: &Types, r#type: &Type) -> String {
    let definition = match r#type {
        Type::List(inner) | Type::Map(inner) => return type_details(types, inner),
        Type::Own(name) => types.get(name),
        Type::Kubernetes(_) | Type::Plain(_) => None,
    };
    let Some(definition) = definition else { return String::new() };
    let line = |variant: Variant| format!("- `{}`: {}", variant.value, variant.description);
    let values: Vec<_> = definition.variants().into_iter().map(line).collect();
    let details = if values.is_empty() { definition.description() } else { values.join("\n") };
    if details.is_empty() { details } else { format!("\n\n{details}") }
}
