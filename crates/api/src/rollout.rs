//! Rollout: a new version for a Cluster's members, in steps that the user paces.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::{
    apis::meta::v1::{Condition, Time},
    util::intstr::IntOrString,
};

use crate::{Action, Required, SchedulingPolicy, Wait};

api_enums! {
    #[derive(Default)]
    pub enum RolloutState { Error, #[default] Pending, Rolling, Succeed }
}

fn half_minute() -> i32 {
    30
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1alpha1", kind = "Rollout", namespaced, status = "RolloutStatus")]
    #[kube(category = "kubeblocks", doc = "Takes members of a Cluster to another version, step by step.")]
    #[kube(printcolumn = r#"{"name": "CLUSTER", "type": "string", "jsonPath": ".spec.clusterName"}"#)]
    #[kube(printcolumn = r#"{"name": "REPLICAS", "type": "string", "jsonPath": ".status.components[0].replicas"}"#)]
    #[kube(printcolumn = r#"{"name": "ROLLED-OUT", "type": "string", "jsonPath": ".status.components[0].rolledOutReplicas"}"#)]
    #[kube(printcolumn = r#"{"name": "CANARY", "type": "string", "jsonPath": ".status.components[0].canaryReplicas"}"#)]
    pub struct RolloutSpec {
        pub cluster_name: Required<String>,
        pub components: Vec<RolloutComponent>,
        pub shardings: Vec<RolloutComponent>,
    }

    pub struct RolloutComponent {
        pub name: Required<String>,
        pub comp_def: String,
        pub instance_meta: Option<RolloutMeta>,
        /// For create: how many pods, or what percentage. One unless given.
        pub replicas: Option<IntOrString>,
        pub service_version: String,
        pub sharding_def: String,
        pub strategy: RolloutStrategy,
    }

    pub struct RolloutMeta {
        /// For the new pods.
        pub canary: Option<CanaryMetadata>,
    }

    pub struct CanaryMetadata {
        pub annotations: BTreeMap<String, String>,
        pub labels: BTreeMap<String, String>,
    }

    /// Exactly one of the three.
    pub struct RolloutStrategy {
        pub create: Option<CreateStrategy>,
        pub inplace: Option<InPlaceStrategy>,
        pub replace: Option<ReplaceStrategy>,
    }

    /// The pods keep their names and volumes.
    pub struct InPlaceStrategy {}

    /// Adds a new pod and removes an old one, until none is left. A negative time pauses.
    pub struct ReplaceStrategy {
        pub per_instance_interval_seconds: Option<i32>,
        pub scale_down_delay_seconds: Option<i32>,
        pub scheduling_policy: Option<SchedulingPolicy>,
    }

    /// Adds new pods beside the old ones.
    pub struct CreateStrategy {
        /// Keep them out of all Services until they are promoted.
        pub canary: bool,
        pub promotion: Option<Promotion>,
        pub scheduling_policy: Option<SchedulingPolicy>,
    }

    pub struct Promotion {
        /// Let the new pods serve, and then remove as many old ones.
        pub auto: bool,
        /// Refused.
        pub condition: Option<PromotionCondition>,
        #[serde(default = "half_minute")]
        pub delay_seconds: i32,
        #[serde(default = "half_minute")]
        pub scale_down_delay_seconds: i32,
    }

    pub struct PromotionCondition {
        pub post: Option<Action>,
        pub prev: Option<Action>,
    }

    pub struct RolloutStatus {
        pub components: Vec<RolloutProgress>,
        pub conditions: Vec<Condition>,
        pub message: String,
        pub observed_generation: Option<i64>,
        pub shardings: Vec<RolloutProgress>,
        pub state: Option<RolloutState>,
        pub waits: Vec<Wait>,
    }

    /// A sharding's numbers are those of all its shards together.
    pub struct RolloutProgress {
        pub name: Required<String>,
        #[serde(default)]
        pub canary_replicas: i32,
        /// Before the rollout, as are replicas, serviceVersion and shardingDef.
        pub comp_def: String,
        pub last_scale_down_timestamp: Option<Time>,
        pub last_scale_up_timestamp: Option<Time>,
        #[serde(default)]
        pub new_replicas: i32,
        pub promotion_timestamp: Option<Time>,
        pub replicas: i32,
        /// The new pods for which an old one has gone.
        #[serde(default)]
        pub rolled_out_replicas: i32,
        pub scale_down_instances: Vec<String>,
        pub service_version: String,
        pub sharding_def: String,
    }
}

impl Rollout {
    pub fn state(&self) -> RolloutState {
        self.status.as_ref().and_then(|status| status.state).unwrap_or_default()
    }
}
