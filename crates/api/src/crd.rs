//! The CustomResourceDefinitions, generated from the types.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
    JSONSchemaPropsOrBool, ValidationRule,
};
use kube::{CustomResourceExt, core::ApiResource};

use crate::{
    Cluster, ClusterDefinition, Component, ComponentDefinition, ComponentVersion, InstanceSet, Rollout,
    ServiceDescriptor, ShardingDefinition, SidecarDefinition, backup, operations, ops_definition, parameters, topology,
};

/// Kubernetes' own types come with pages of text, which would make each CRD too large for `kubectl apply`.
const LONGEST_DESCRIPTION: usize = 100;

/// A kind that Ashlar serves. Making its CRD takes a moment, so that is done on demand.
pub struct Served {
    pub resource: ApiResource,
    generate: fn() -> CustomResourceDefinition,
}

pub fn served() -> [Served; 37] {
    [
        Served::of::<backup::ActionSet>(),
        Served::of::<backup::Backup>(),
        Served::of::<backup::BackupPolicy>(),
        Served::of::<backup::BackupPolicyTemplate>(),
        Served::of::<backup::BackupRepo>(),
        Served::of::<backup::BackupSchedule>(),
        Served::of::<backup::Restore>(),
        Served::of::<backup::StorageProvider>(),
        Served::of::<Cluster>(),
        Served::of::<ClusterDefinition>(),
        Served::of::<Component>(),
        Served::of::<ComponentDefinition>(),
        Served::of::<ComponentVersion>(),
        Served::of::<InstanceSet>(),
        Served::of::<operations::OpsRequest>(),
        Served::of::<ops_definition::OpsDefinition>(),
        Served::of::<parameters::ComponentParameter>(),
        Served::of::<parameters::ParamConfigRenderer>(),
        Served::of::<parameters::Parameter>(),
        Served::of::<parameters::ParametersDefinition>(),
        Served::of::<Rollout>(),
        Served::of::<ServiceDescriptor>(),
        Served::of::<ShardingDefinition>(),
        Served::of::<SidecarDefinition>(),
        Served::of::<topology::Binding>(),
        Served::of::<topology::Exchange>(),
        Served::of::<topology::Federation>(),
        Served::of::<topology::OperatorPolicy>(),
        Served::of::<topology::Permission>(),
        Served::of::<topology::Policy>(),
        Served::of::<topology::Queue>(),
        Served::of::<topology::SchemaReplication>(),
        Served::of::<topology::Shovel>(),
        Served::of::<topology::SuperStream>(),
        Served::of::<topology::TopicPermission>(),
        Served::of::<topology::User>(),
        Served::of::<topology::Vhost>(),
    ]
}

pub fn crds() -> Vec<CustomResourceDefinition> {
    served().iter().map(Served::crd).collect()
}

impl Served {
    pub fn of<T: CustomResourceExt>() -> Self {
        Self { resource: T::api_resource(), generate: T::crd }
    }

    pub fn crd(&self) -> CustomResourceDefinition {
        let mut crd = (self.generate)();
        for version in &mut crd.spec.versions {
            let columns = version.additional_printer_columns.get_or_insert_default();
            let kind = &self.resource.kind;
            let is_topology = self.resource.group == topology::GROUP;
            if is_topology {
                columns.push(column("READY", "string", r#".status.conditions[?(@.type=="Ready")].status"#));
            } else if kind == "Rollout" {
                columns.push(column("STATE", "string", ".status.state"));
            } else if kind != "InstanceSet" {
                columns.push(column("STATUS", "string", ".status.phase"));
            }
            columns.push(column("AGE", "date", ".metadata.creationTimestamp"));
            let paths = match kind.as_str() {
                "Cluster" => Some((".status.waitingFor", ".status.message")),
                "OpsRequest" | "Rollout" | "Backup" | "BackupRepo" | "BackupSchedule" | "Restore" => {
                    Some((".status.waits[0].reason", ".status.message"))
                }
                _ => is_topology
                    .then_some((".status.waits[0].reason", r#".status.conditions[?(@.type=="Ready")].message"#)),
            };
            if let Some((reason, message)) = paths {
                columns.push(column("WAITING-FOR", "string", reason));
                let message = column("MESSAGE", "string", message);
                columns.push(CustomResourceColumnDefinition { priority: Some(1), ..message });
            }
            for schema in version.schema.iter_mut().flat_map(|schema| &mut schema.open_api_v3_schema) {
                tidy(schema);
                if kind == "OpsRequest" {
                    freeze_request(schema);
                }
                if is_topology {
                    topology::rules::complete(kind, schema);
                }
            }
        }
        crd
    }
}

/// A request is carried out from its spec, step by step, so what it asks for must not change on the way.
fn freeze_request(schema: &mut JSONSchemaProps) {
    let Some(spec) = schema.properties.as_mut().and_then(|parts| parts.get_mut("spec")) else { return };
    let is_frozen =
        |name: &&String| !matches!(name.as_str(), "cancel" | "force" | "enqueueOnForce") && !name.contains("Seconds");
    let rule = |name: &String| ValidationRule {
        rule: format!(
            "has(self.{name}) == has(oldSelf.{name}) && (!has(self.{name}) || self.{name} == oldSelf.{name})"
        ),
        message: Some(format!("{name} cannot be changed")),
        ..Default::default()
    };
    spec.x_kubernetes_validations =
        Some(spec.properties.iter().flat_map(|all| all.keys()).filter(is_frozen).map(rule).collect());
}

fn column(name: &str, kind: &str, path: &str) -> CustomResourceColumnDefinition {
    CustomResourceColumnDefinition {
        name: name.into(),
        type_: kind.into(),
        json_path: path.into(),
        ..Default::default()
    }
}

fn tidy(schema: &mut JSONSchemaProps) {
    schema.description.take_if(|text| text.len() > LONGEST_DESCRIPTION);
    // The API server drops a null where it is not allowed, which is what a key left empty in YAML means.
    schema.nullable = None;
    // A reference to a ConfigMap has an optional name in Kubernetes' own schemas.
    if schema
        .properties
        .as_ref()
        .is_some_and(|all| ["name", "items", "optional"].iter().all(|it| all.contains_key(*it)))
    {
        schema.required = None;
    }
    schema.enum_.iter_mut().for_each(|values| values.retain(|value| !value.0.is_null()));
    schema.properties.iter_mut().flat_map(|properties| properties.values_mut()).for_each(tidy);
    if let Some(JSONSchemaPropsOrArray::Schema(items)) = &mut schema.items {
        tidy(items);
    }
    if let Some(JSONSchemaPropsOrBool::Schema(values)) = &mut schema.additional_properties {
        tidy(values);
    }
}

pub(crate) fn any_value(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}

pub(crate) fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
