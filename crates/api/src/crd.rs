//! The CustomResourceDefinitions, generated from the types.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
    JSONSchemaPropsOrBool,
};
use kube::CustomResourceExt;

use crate::{
    Cluster, ClusterDefinition, Component, ComponentDefinition, ComponentVersion, InstanceSet, ServiceDescriptor,
    ShardingDefinition,
};

/// Kubernetes' own types come with pages of text, which would make each CRD too large for `kubectl apply`.
const LONGEST_DESCRIPTION: usize = 100;

pub fn crds() -> Vec<CustomResourceDefinition> {
    let mut crds = vec![
        Cluster::crd(),
        ClusterDefinition::crd(),
        Component::crd(),
        ComponentDefinition::crd(),
        ComponentVersion::crd(),
        InstanceSet::crd(),
        ServiceDescriptor::crd(),
        ShardingDefinition::crd(),
    ];
    for crd in &mut crds {
        for version in &mut crd.spec.versions {
            let columns = version.additional_printer_columns.get_or_insert_default();
            if crd.spec.names.kind != "InstanceSet" {
                columns.push(column("STATUS", "string", ".status.phase"));
            }
            columns.push(column("AGE", "date", ".metadata.creationTimestamp"));
            if crd.spec.names.kind == "Cluster" {
                columns.push(column("WAITING-FOR", "string", ".status.waitingFor"));
                columns.push(CustomResourceColumnDefinition {
                    priority: Some(1),
                    ..column("MESSAGE", "string", ".status.message")
                });
            }
            version.schema.iter_mut().flat_map(|schema| &mut schema.open_api_v3_schema).for_each(tidy);
        }
    }
    crds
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
