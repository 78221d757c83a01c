//! The CustomResourceDefinitions, generated from the types.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
    JSONSchemaPropsOrBool,
};
use kube::{CustomResourceExt, core::ApiResource};

use crate::{
    Cluster, ClusterDefinition, Component, ComponentDefinition, ComponentVersion, InstanceSet, ServiceDescriptor,
    ShardingDefinition,
};

/// Kubernetes' own types come with pages of text, which would make each CRD too large for `kubectl apply`.
const LONGEST_DESCRIPTION: usize = 100;

/// A kind that Ashlar serves. Making its CRD takes a moment, so that is done on demand.
pub struct Served {
    pub resource: ApiResource,
    generate: fn() -> CustomResourceDefinition,
}

pub fn served() -> [Served; 8] {
    fn of<T: CustomResourceExt>() -> Served {
        Served { resource: T::api_resource(), generate: T::crd }
    }
    [
        of::<Cluster>(),
        of::<ClusterDefinition>(),
        of::<Component>(),
        of::<ComponentDefinition>(),
        of::<ComponentVersion>(),
        of::<InstanceSet>(),
        of::<ServiceDescriptor>(),
        of::<ShardingDefinition>(),
    ]
}

pub fn crds() -> Vec<CustomResourceDefinition> {
    served().iter().map(Served::crd).collect()
}

impl Served {
    pub fn crd(&self) -> CustomResourceDefinition {
        let mut crd = (self.generate)();
        for version in &mut crd.spec.versions {
            let columns = version.additional_printer_columns.get_or_insert_default();
            if self.resource.kind != "InstanceSet" {
                columns.push(column("STATUS", "string", ".status.phase"));
            }
            columns.push(column("AGE", "date", ".metadata.creationTimestamp"));
            if self.resource.kind == "Cluster" {
                columns.push(column("WAITING-FOR", "string", ".status.waitingFor"));
                let message = column("MESSAGE", "string", ".status.message");
                columns.push(CustomResourceColumnDefinition { priority: Some(1), ..message });
            }
            version.schema.iter_mut().flat_map(|schema| &mut schema.open_api_v3_schema).for_each(tidy);
        }
        crd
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
