//! Rollout: a new version for a Cluster's components, in steps that the user paces.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::{
    apis::meta::v1::{Condition, Time},
    util::intstr::IntOrString,
};

use crate::{Action, Required, SchedulingPolicy, Wait};

api_enums! {
    #[derive(Default)]
    pub enum RolloutState {
        /// The spec cannot be carried out. The Rollout continues once the cause is removed.
        Error,
        /// The Rollout has not started.
        #[default]
        Pending,
        /// The Rollout is under way, or waits for promotion.
        Rolling,
        /// The Rollout has finished.
        Succeed,
    }
}

fn half_minute() -> i32 {
    30
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1alpha1", kind = "Rollout", namespaced, status = "RolloutStatus")]
    #[kube(category = "kubeblocks", doc = "Takes components of a Cluster to another version, step by step.")]
    #[kube(printcolumn = r#"{"name": "CLUSTER", "type": "string", "jsonPath": ".spec.clusterName"}"#)]
    #[kube(printcolumn = r#"{"name": "REPLICAS", "type": "string", "jsonPath": ".status.components[0].replicas"}"#)]
    #[kube(printcolumn = r#"{"name": "ROLLED-OUT", "type": "string", "jsonPath": ".status.components[0].rolledOutReplicas"}"#)]
    #[kube(printcolumn = r#"{"name": "CANARY", "type": "string", "jsonPath": ".status.components[0].canaryReplicas"}"#)]
    pub struct RolloutSpec {
        /// The Cluster to change, in the same namespace. Only one Rollout changes a Cluster at a time.
        pub cluster_name: Required<String>,
        /// The components to change.
        pub components: Vec<RolloutComponent>,
        /// The shardings to change. Each step applies to all shards.
        pub shardings: Vec<RolloutComponent>,
    }

    pub struct RolloutComponent {
        /// The name of the component or sharding in the Cluster.
        pub name: Required<String>,
        /// The new ComponentDefinition. By default it stays.
        pub comp_def: String,
        /// Metadata for the pods that `create` or `replace` adds.
        pub instance_meta: Option<RolloutMeta>,
        /// For `create`, how many new pods to add, as a number or a percentage. Defaults to 1. The other strategies
        /// take all pods.
        pub replicas: Option<IntOrString>,
        /// The new engine version. By default it stays.
        pub service_version: String,
        /// For a sharding, the new ShardingDefinition. By default it stays.
        pub sharding_def: String,
        /// How the pods get the new version.
        pub strategy: RolloutStrategy,
    }

    pub struct RolloutMeta {
        /// Labels and annotations for the new pods.
        pub canary: Option<CanaryMetadata>,
    }

    pub struct CanaryMetadata {
        /// Annotations to add to the new pods.
        pub annotations: BTreeMap<String, String>,
        /// Labels to add to the new pods.
        pub labels: BTreeMap<String, String>,
    }

    /// Set exactly one of the fields.
    pub struct RolloutStrategy {
        /// Add some new pods beside the old ones, and remove as many old ones after promotion.
        pub create: Option<CreateStrategy>,
        /// Update the existing pods, which keep their names and volumes.
        pub inplace: Option<InPlaceStrategy>,
        /// Add a new pod and then remove an old one, until no old pod is left.
        pub replace: Option<ReplaceStrategy>,
    }

    /// This strategy has no settings.
    pub struct InPlaceStrategy {}

    /// Adds a new pod and then removes an old one, until no old pod is left.
    pub struct ReplaceStrategy {
        /// The delay between removing an old pod and adding the next new one. A negative number pauses the Rollout.
        pub per_instance_interval_seconds: Option<i32>,
        /// The delay between a new pod being available and removing an old one. A negative number pauses the Rollout.
        pub scale_down_delay_seconds: Option<i32>,
        /// Where the new pods may run. Defaults to the old pods' policy.
        pub scheduling_policy: Option<SchedulingPolicy>,
    }

    /// Adds new pods beside the old ones.
    pub struct CreateStrategy {
        /// Keep the new pods out of all Services until they are promoted.
        pub canary: bool,
        /// When the new pods replace old ones. Without it the Rollout waits.
        pub promotion: Option<Promotion>,
        /// Where the new pods may run. Defaults to the old pods' policy.
        pub scheduling_policy: Option<SchedulingPolicy>,
    }

    pub struct Promotion {
        /// Let the new pods serve, and then remove as many old ones. The Rollout waits until this is true.
        pub auto: bool,
        /// Not supported. A Rollout that sets it is refused.
        pub condition: Option<PromotionCondition>,
        /// The delay between the new pods being available and their promotion. A negative number pauses the Rollout.
        #[serde(default = "half_minute")]
        pub delay_seconds: i32,
        /// The delay between the promotion and removing old pods. A negative number pauses the Rollout.
        #[serde(default = "half_minute")]
        pub scale_down_delay_seconds: i32,
    }

    pub struct PromotionCondition {
        /// Not supported.
        pub post: Option<Action>,
        /// Not supported.
        pub prev: Option<Action>,
    }

    pub struct RolloutStatus {
        /// The progress of each component.
        pub components: Vec<RolloutProgress>,
        /// `Ready`, which is true once the Rollout has finished, and `Notice` where it applies.
        pub conditions: Vec<Condition>,
        /// The first entry of `waits`, as a sentence.
        pub message: String,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// The progress of each sharding.
        pub shardings: Vec<RolloutProgress>,
        /// How far the Rollout has come.
        pub state: Option<RolloutState>,
        /// What the operator is waiting for, with the root cause first.
        pub waits: Vec<Wait>,
    }

    /// The progress of one component or sharding. A sharding's numbers are totals over all shards.
    pub struct RolloutProgress {
        /// The name of the component or sharding in the Cluster.
        pub name: Required<String>,
        /// The number of new pods that are kept out of Services.
        #[serde(default)]
        pub canary_replicas: i32,
        /// The ComponentDefinition before the Rollout.
        pub comp_def: String,
        /// When an old pod was last removed.
        pub last_scale_down_timestamp: Option<Time>,
        /// When a new pod last became available.
        pub last_scale_up_timestamp: Option<Time>,
        /// The number of new pods.
        #[serde(default)]
        pub new_replicas: i32,
        /// When the new pods were promoted.
        pub promotion_timestamp: Option<Time>,
        /// The number of pods before the Rollout.
        pub replicas: i32,
        /// The number of old pods that have been replaced.
        #[serde(default)]
        pub rolled_out_replicas: i32,
        /// The names of the old pods that were removed.
        pub scale_down_instances: Vec<String>,
        /// The engine version before the Rollout.
        pub service_version: String,
        /// The ShardingDefinition before the Rollout.
        pub sharding_def: String,
    }
}

impl Rollout {
    pub fn state(&self) -> RolloutState {
        self.status.as_ref().and_then(|status| status.state).unwrap_or_default()
    }
}
