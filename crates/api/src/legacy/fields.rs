//! The fields of a `v1alpha1` Cluster that `v1` no longer has.
//!
//! Both versions share one schema, so the API server converts between them without a webhook. Each field is an
//! `Option`, so that one which is present but empty is still seen, and `ashlar convert` removes it.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::Toleration,
    apimachinery::pkg::{api::resource::Quantity, util::intstr::IntOrString},
};
use serde_json::Value;

use crate::{ClusterSharding, UpdateStrategy};

api_enums! {
    pub enum AntiAffinity {
        /// Pods are kept apart where possible.
        Preferred,
        /// A pod that cannot be kept apart is not scheduled.
        Required,
    }

    pub enum Tenancy {
        /// Not acted on. Use node labels and taints.
        DedicatedNode,
        /// Pods share nodes with other pods.
        SharedNode,
    }

    #[serde(rename_all = "lowercase")]
    pub enum AvailabilityPolicy {
        /// Prefer different nodes.
        Node,
        /// No preference beyond the default.
        None,
        /// Prefer different zones.
        Zone,
    }
}

api_structs! {
    pub struct LegacyClusterFields {
        /// From `v1alpha1`. Placement for components without their own. Use `schedulingPolicy`.
        pub affinity: Option<LegacyAffinity>,
        /// From `v1alpha1`. Pods prefer different nodes and zones whatever it says.
        pub availability_policy: Option<AvailabilityPolicy>,
        /// From `v1alpha1`. The engine. It also turns `connectionCredential` on. Use `clusterDef`.
        pub cluster_definition_ref: Option<String>,
        /// From `v1alpha1`. A name that ends in the engine's version, such as `mysql-8.0.33`. Use `serviceVersion`.
        pub cluster_version_ref: Option<String>,
        /// From `v1alpha1`. Stored, but Ashlar does not act on it.
        pub monitor: Option<LegacyMonitor>,
        /// From `v1alpha1`. Stored, but Ashlar does not act on it. Use `services`.
        pub network: Option<LegacyNetwork>,
        /// From `v1alpha1`. The replicas of a Cluster that lists no components.
        pub replicas: Option<i32>,
        /// From `v1alpha1`. The limits of a Cluster that lists no components.
        pub resources: Option<LegacyResources>,
        /// From `v1alpha1`. Use `shardings`.
        pub sharding_specs: Option<Vec<ClusterSharding>>,
        /// From `v1alpha1`. The data volume of a Cluster that lists no components.
        pub storage: Option<LegacyStorage>,
        /// From `v1alpha1`. Whether pods share their nodes.
        pub tenancy: Option<Tenancy>,
        /// From `v1alpha1`. Tolerations for components without their own. Use `schedulingPolicy`.
        pub tolerations: Option<Vec<Toleration>>,
    }

    pub struct LegacyComponentFields {
        /// From `v1alpha1`. Use `schedulingPolicy`.
        pub affinity: Option<LegacyAffinity>,
        /// From `v1alpha1`. Stored, but Ashlar does not act on it. Use `resources`.
        pub class_def_ref: Option<BTreeMap<String, String>>,
        /// From `v1alpha1`. A part of the engine in `clusterDefinitionRef`. Use `componentDef`.
        pub component_def_ref: Option<String>,
        /// From `v1alpha1`. Stored, but Ashlar does not act on it.
        pub enabled_logs: Option<Vec<String>>,
        /// From `v1alpha1`. The opposite of `disableExporter`.
        pub monitor: Option<bool>,
        /// From `v1alpha1`. Stored, but Ashlar does not act on it.
        #[serde(rename = "noCreatePDB")]
        pub no_create_pdb: Option<bool>,
        /// From `v1alpha1`. Stored, but Ashlar does not act on it.
        pub nodes: Option<Vec<String>>,
        /// From `v1alpha1`. Stored, but Ashlar does not act on it.
        pub rsm_transform_policy: Option<String>,
        /// From `v1alpha1`. Stored, but Ashlar does not act on it.
        pub switch_policy: Option<BTreeMap<String, String>>,
        /// From `v1alpha1`. Use `schedulingPolicy`.
        pub tolerations: Option<Vec<Toleration>>,
        /// From `v1alpha1`. Stored, but Ashlar does not act on it. Use `instanceUpdateStrategy`.
        pub update_strategy: Option<UpdateStrategy>,
        /// From `v1alpha1`. Stored, but Ashlar does not act on it.
        #[schemars(schema_with = "crate::schema::any_object")]
        pub user_resource_refs: Option<Value>,
    }

    pub struct LegacyAffinity {
        /// The labels that a node must have. A value may list alternatives, separated by commas.
        pub node_labels: BTreeMap<String, String>,
        /// How strictly a component's pods are kept apart. Defaults to `Preferred`.
        pub pod_anti_affinity: Option<AntiAffinity>,
        /// Whether pods share their nodes.
        pub tenancy: Option<Tenancy>,
        /// The node labels in which a component's pods are to differ.
        pub topology_keys: Vec<String>,
    }

    pub struct LegacyMonitor {
        /// Not acted on.
        pub monitoring_interval: Option<IntOrString>,
    }

    pub struct LegacyNetwork {
        /// Not acted on.
        pub host_network_accessible: bool,
        /// Not acted on.
        pub publicly_accessible: bool,
    }

    pub struct LegacyResources {
        /// The CPU limit.
        pub cpu: Option<Quantity>,
        /// The memory limit.
        pub memory: Option<Quantity>,
    }

    pub struct LegacyStorage {
        /// The volume's size.
        pub size: Option<Quantity>,
    }
}
