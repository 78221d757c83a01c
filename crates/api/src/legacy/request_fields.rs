//! The OpsRequest of the group `apps.kubeblocks.io`.

use crate::{
    Required,
    operations::{
        BackupOps, ComponentName, ComponentUpgrade, CustomOps, Expose, HorizontalScaling, OpsStatus, OpsType, Rebuild,
        RestoreOps, VerticalScaling, VolumeExpansion,
    },
};

api_structs! {
    // kubectl takes the first group in the alphabet that has a resource's name. With KubeBlocks' plural,
    // `kubectl get opsrequests` would no longer show today's requests. Manifests are matched by their kind.
    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1alpha1", kind = "OpsRequest", root = "LegacyOpsRequest", namespaced)]
    #[kube(plural = "legacyopsrequests", singular = "legacyopsrequest", status = "LegacyOpsStatus")]
    #[kube(doc = "A request as KubeBlocks 0.8 and 0.9 wrote it. An OpsRequest of the same name in operations.kubeblocks.io carries it out.")]
    #[kube(printcolumn = r#"{"name": "TYPE", "type": "string", "jsonPath": ".spec.type"}"#)]
    #[kube(printcolumn = r#"{"name": "PROGRESS", "type": "string", "jsonPath": ".status.progress"}"#)]
    pub struct LegacyOpsSpec {
        /// As in today's OpsRequest.
        pub backup: Option<BackupOps>,
        /// The older name of `backup`.
        pub backup_spec: Option<BackupOps>,
        /// As in today's OpsRequest.
        pub cancel: bool,
        /// As in today's OpsRequest.
        pub cluster_name: String,
        /// The older name of `clusterName`.
        pub cluster_ref: Option<String>,
        /// As in today's OpsRequest. The OpsDefinition `switchover` of MySQL's old add-on becomes a Switchover.
        pub custom: Option<CustomOps>,
        /// As in today's OpsRequest.
        #[serde(default)]
        pub enqueue_on_force: Required<bool>,
        /// As in today's OpsRequest. A Service without a selector goes to the primary.
        pub expose: Vec<Expose>,
        /// As in today's OpsRequest.
        pub force: bool,
        /// As in today's OpsRequest.
        pub horizontal_scaling: Vec<HorizontalScaling>,
        /// As in today's OpsRequest.
        #[serde(default)]
        pub pre_condition_deadline_seconds: i32,
        /// As in today's OpsRequest.
        pub rebuild_from: Vec<Rebuild>,
        /// One more entry of `reconfigures`.
        pub reconfigure: Option<LegacyReconfigure>,
        /// For the type `Reconfiguring`: the parameters to change.
        pub reconfigures: Vec<LegacyReconfigure>,
        /// As in today's OpsRequest.
        pub restart: Vec<ComponentName>,
        /// As in today's OpsRequest.
        pub restore: Option<RestoreOps>,
        /// The older name of `restore`.
        pub restore_spec: Option<LegacyRestore>,
        /// As in today's OpsRequest.
        pub start: Vec<ComponentName>,
        /// As in today's OpsRequest.
        pub stop: Vec<ComponentName>,
        /// For the type `Switchover`: the new primaries.
        pub switchover: Vec<LegacySwitchover>,
        /// As in today's OpsRequest.
        pub timeout_seconds: Option<i32>,
        /// As in today's OpsRequest.
        pub ttl_seconds_after_succeed: Option<i32>,
        /// As in today's OpsRequest.
        pub ttl_seconds_after_unsuccessful_completion: Option<i32>,
        /// The older name of `preConditionDeadlineSeconds`.
        pub ttl_seconds_before_abort: Option<i32>,
        /// What to do. There is no `DataScript`.
        pub r#type: OpsType,
        /// For the type `Upgrade`: the new versions.
        pub upgrade: Option<LegacyUpgrade>,
        /// As in today's OpsRequest.
        pub vertical_scaling: Vec<VerticalScaling>,
        /// As in today's OpsRequest.
        pub volume_expansion: Vec<VolumeExpansion>,
    }

    pub struct LegacyReconfigure {
        /// The name of the component or sharding in the Cluster.
        pub component_name: Required<String>,
        /// The changes, by config.
        pub configurations: Vec<LegacyConfiguration>,
    }

    pub struct LegacyConfiguration {
        /// The changes, by file.
        pub keys: Vec<LegacyFile>,
        /// Not needed: a parameter goes to the config that has it.
        pub name: String,
        /// Not acted on. Pods restart only for a parameter that needs it.
        pub policy: String,
    }

    pub struct LegacyFile {
        /// A request with this field fails.
        pub file_content: String,
        /// Not needed: a parameter goes to the file that has it.
        pub key: String,
        /// The parameters to change.
        pub parameters: Vec<crate::operations::Assignment>,
    }

    pub struct LegacyRestore {
        #[serde(flatten)]
        pub common: RestoreOps,
        /// Not acted on. The `postReady` steps always wait until all components run.
        pub do_ready_restore_after_cluster_running: bool,
        /// Not acted on.
        pub effective_common_component_def: bool,
        /// The older name of `restorePointInTime`.
        pub restore_time_str: String,
    }

    pub struct LegacySwitchover {
        /// The name of the component in the Cluster.
        pub component_name: String,
        /// The full name of the Component, in place of `componentName`.
        pub component_object_name: String,
        /// The pod that is to become the primary, or `*` to let the engine choose.
        pub instance_name: Required<String>,
    }

    pub struct LegacyUpgrade {
        /// A name that ends in the engine's version, such as `mysql-8.0.33`. It is read if there are no `components`.
        pub cluster_version_ref: Option<String>,
        /// The components to upgrade.
        pub components: Vec<ComponentUpgrade>,
    }

    /// A copy of the status of the OpsRequest that carries the request out.
    pub struct LegacyOpsStatus {
        #[serde(flatten)]
        pub common: OpsStatus,
        /// The `metadata.generation` that has been passed on.
        pub observed_generation: Option<i64>,
        /// The UID of that OpsRequest. It starts only once this is recorded, and is never made again.
        pub request_uid: String,
    }
}
