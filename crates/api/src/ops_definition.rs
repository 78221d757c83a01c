//! OpsDefinition: the steps of a request of the type Custom.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ObjectFieldSelector, PodSpec, VolumeMount};

use crate::{DefinitionStatus, Required};

api_enums! {
    #[derive(Default)]
    pub enum WorkloadType { Job, #[default] Pod }

    pub enum FailurePolicy { Fail, Ignore }

    pub enum PodChoice { All, Any }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "operations.kubeblocks.io", version = "v1alpha1", kind = "OpsDefinition")]
    #[kube(status = "DefinitionStatus", shortname = "od", category = "kubeblocks")]
    #[kube(doc = "The steps of a request of the type Custom.")]
    pub struct OpsDefinitionSpec {
        pub actions: Required<Vec<OpsAction>>,
        /// If any are given, only these engines are served.
        pub component_infos: Vec<ComponentInfo>,
        pub parameters_schema: Option<OpsSchema>,
        pub pod_info_extractors: Vec<PodInfoExtractor>,
        pub pre_conditions: Vec<OpsPrecondition>,
    }

    pub struct OpsAction {
        pub name: Required<String>,
        pub exec: Option<OpsExec>,
        pub failure_policy: Option<FailurePolicy>,
        /// The parameters that it gets. If empty, all.
        pub parameters: Vec<String>,
        pub resource_modifier: Option<ResourceModifier>,
        pub workload: Option<OpsWorkload>,
    }

    pub struct OpsExec {
        pub backoff_limit: Option<i32>,
        pub command: Required<Vec<String>>,
        pub container_name: String,
        pub pod_info_extractor_name: Required<String>,
    }

    pub struct OpsWorkload {
        /// Further attempts after the first has failed.
        pub backoff_limit: Option<i32>,
        pub pod_info_extractor_name: String,
        pub pod_spec: PodSpec,
        pub r#type: WorkloadType,
    }

    pub struct ResourceModifier {
        pub completion_probe: CompletionProbe,
        pub json_patches: Required<Vec<PatchStep>>,
        pub resource: ModifiedResource,
    }

    pub struct CompletionProbe {
        pub initial_delay_seconds: Option<i32>,
        pub match_expressions: CompletionTests,
        pub period_seconds: Option<i32>,
        pub timeout_seconds: Option<i32>,
    }

    pub struct CompletionTests {
        pub failure: String,
        pub success: Required<String>,
    }

    pub struct PatchStep {
        pub op: Required<String>,
        pub path: Required<String>,
        pub value: Required<String>,
    }

    pub struct ModifiedResource {
        pub api_group: Required<String>,
        pub kind: Required<String>,
        pub name: Required<String>,
    }

    pub struct ComponentInfo {
        pub account_name: String,
        /// A name, a prefix of it, or a regular expression.
        pub component_definition_name: Required<String>,
        pub image_mappings: Vec<VersionImages>,
        pub service_name: String,
    }

    pub struct VersionImages {
        /// By container name.
        pub images: Required<BTreeMap<String, String>>,
        pub service_versions: Required<Vec<String>>,
    }

    pub struct OpsSchema {
        #[serde(rename = "openAPIV3Schema")]
        #[schemars(schema_with = "crate::crd::any_object")]
        pub open_api: Option<serde_json::Value>,
    }

    /// Chooses pods, and says what an action gets from them.
    pub struct PodInfoExtractor {
        pub name: Required<String>,
        pub env: Vec<ExtractedVar>,
        pub pod_selector: ExtractorSelector,
        pub volume_mounts: Vec<VolumeMount>,
    }

    pub struct ExtractorSelector {
        pub multi_pod_selection_policy: Option<PodChoice>,
        pub role: String,
    }

    pub struct ExtractedVar {
        pub name: Required<String>,
        pub optional: bool,
        pub value_from: ExtractedSource,
    }

    pub struct ExtractedSource {
        pub env_ref: Option<EnvRef>,
        pub field_path: Option<ObjectFieldSelector>,
    }

    pub struct EnvRef {
        pub env_name: Required<String>,
        pub target_container_name: String,
    }

    pub struct OpsPrecondition {
        pub rule: Option<OpsRule>,
    }

    pub struct OpsRule {
        /// A Go template over cluster, component and parameters. It must give true.
        pub expression: Required<String>,
        pub message: Required<String>,
    }
}
