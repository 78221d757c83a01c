//! OpsDefinition: the actions that an OpsRequest of the type Custom runs.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ObjectFieldSelector, PodSpec, VolumeMount};

use crate::{DefinitionStatus, Required};

api_enums! {
    #[derive(Default)]
    pub enum WorkloadType {
        /// Treated like `Pod`.
        Job,
        /// Each attempt runs in a pod of its own.
        #[default]
        Pod,
    }

    pub enum FailurePolicy {
        /// Fail the request.
        Fail,
        /// Go on with the next action.
        Ignore,
    }

    pub enum PodChoice {
        /// Every matching pod.
        All,
        /// One matching pod, preferably a ready one.
        Any,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "operations.kubeblocks.io", version = "v1alpha1", kind = "OpsDefinition")]
    #[kube(status = "DefinitionStatus", shortname = "od", category = "kubeblocks")]
    #[kube(doc = "The actions that an OpsRequest of the type Custom runs.")]
    pub struct OpsDefinitionSpec {
        /// The actions, which run in order for each component.
        pub actions: Required<Vec<OpsAction>>,
        /// The engines that the operation supports, and what its actions get from each. By default it supports all.
        pub component_infos: Vec<ComponentInfo>,
        /// The parameters that a request may give. Without a schema, only those that an action lists are accepted.
        pub parameters_schema: Option<OpsSchema>,
        /// Named ways to select database pods and to read values from them.
        pub pod_info_extractors: Vec<PodInfoExtractor>,
        /// Conditions that must hold before the actions start.
        pub pre_conditions: Vec<OpsPrecondition>,
    }

    /// One step of a custom operation. It needs `workload` or `exec`.
    pub struct OpsAction {
        /// The action's name.
        pub name: Required<String>,
        /// Runs a command in database pods, through their agents.
        pub exec: Option<OpsExec>,
        /// What a failure of this action does. Defaults to `Fail`.
        pub failure_policy: Option<FailurePolicy>,
        /// The request's parameters that this action gets. Defaults to all.
        pub parameters: Vec<String>,
        /// Not supported. An action that has only this makes the definition unavailable.
        pub resource_modifier: Option<ResourceModifier>,
        /// Runs a pod of its own. Takes precedence over `exec`.
        pub workload: Option<OpsWorkload>,
    }

    pub struct OpsExec {
        /// How many more attempts follow a failed one. Defaults to 0.
        pub backoff_limit: Option<i32>,
        /// The program and its arguments. `$(NAME)` stands for a parameter that is given by value.
        pub command: Required<Vec<String>>,
        /// The container whose image the command needs. Defaults to the first. The agent must run in the same image.
        pub container_name: String,
        /// The entry of `podInfoExtractors` that selects the pods.
        pub pod_info_extractor_name: Required<String>,
    }

    pub struct OpsWorkload {
        /// How many more attempts follow a failed one. Defaults to 0.
        pub backoff_limit: Option<i32>,
        /// The entry of `podInfoExtractors` that selects database pods. The action runs once for each, or just once if
        /// this is unset.
        pub pod_info_extractor_name: String,
        /// The spec of the action's pod.
        pub pod_spec: PodSpec,
        /// Has no effect, since both values run a pod.
        pub r#type: WorkloadType,
    }

    pub struct ResourceModifier {
        /// Not supported.
        pub completion_probe: CompletionProbe,
        /// Not supported.
        pub json_patches: Required<Vec<PatchStep>>,
        /// Not supported.
        pub resource: ModifiedResource,
    }

    pub struct CompletionProbe {
        /// Not supported.
        pub initial_delay_seconds: Option<i32>,
        /// Not supported.
        pub match_expressions: CompletionTests,
        /// Not supported.
        pub period_seconds: Option<i32>,
        /// Not supported.
        pub timeout_seconds: Option<i32>,
    }

    pub struct CompletionTests {
        /// Not supported.
        pub failure: String,
        /// Not supported.
        pub success: Required<String>,
    }

    pub struct PatchStep {
        /// Not supported.
        pub op: Required<String>,
        /// Not supported.
        pub path: Required<String>,
        /// Not supported.
        pub value: Required<String>,
    }

    pub struct ModifiedResource {
        /// Not supported.
        pub api_group: Required<String>,
        /// Not supported.
        pub kind: Required<String>,
        /// Not supported.
        pub name: Required<String>,
    }

    pub struct ComponentInfo {
        /// The account that actions get as `KB_ACCOUNT_USERNAME` and `KB_ACCOUNT_PASSWORD`.
        pub account_name: String,
        /// The ComponentDefinition: a name, a prefix of a name, or a regular expression.
        pub component_definition_name: Required<String>,
        /// The images of the actions' pods for particular engine versions.
        pub image_mappings: Vec<VersionImages>,
        /// The Service that actions get as `KB_COMP_SVC_NAME`, with a `KB_COMP_SVC_PORT_NAME` for each port.
        pub service_name: String,
    }

    pub struct VersionImages {
        /// The images, by container name.
        pub images: Required<BTreeMap<String, String>>,
        /// The exact engine versions that use these images.
        pub service_versions: Required<Vec<String>>,
    }

    pub struct OpsSchema {
        /// An OpenAPI v3 schema of an object, with one property for each parameter.
        #[serde(rename = "openAPIV3Schema")]
        #[schemars(schema_with = "crate::schema::any_object")]
        pub open_api: Option<serde_json::Value>,
    }

    /// Selects database pods, and says what an action gets from them.
    pub struct PodInfoExtractor {
        /// The name by which actions refer to this entry.
        pub name: Required<String>,
        /// Environment variables for the action, read from the selected pod.
        pub env: Vec<ExtractedVar>,
        /// Selects among the component's pods.
        pub pod_selector: ExtractorSelector,
        /// The selected pod's volumes to mount in the action's pod, which then runs on the same node.
        pub volume_mounts: Vec<VolumeMount>,
    }

    pub struct ExtractorSelector {
        /// Whether the action runs for one matching pod or for all. Defaults to `Any`.
        pub multi_pod_selection_policy: Option<PodChoice>,
        /// Select only pods with this role.
        pub role: String,
    }

    pub struct ExtractedVar {
        /// The variable's name in the action.
        pub name: Required<String>,
        /// Leave the variable out if the pod has no such value.
        pub optional: bool,
        /// Where in the selected pod to read the value.
        pub value_from: ExtractedSource,
    }

    pub struct ExtractedSource {
        /// An environment variable of the pod. Takes precedence over `fieldPath`.
        pub env_ref: Option<EnvRef>,
        /// A field of the pod, such as `status.podIP`.
        pub field_path: Option<ObjectFieldSelector>,
    }

    pub struct EnvRef {
        /// The variable's name in the pod.
        pub env_name: Required<String>,
        /// The container that has the variable. Defaults to the first.
        pub target_container_name: String,
    }

    pub struct OpsPrecondition {
        /// The condition. The request fails unless it holds within `preConditionDeadlineSeconds`.
        pub rule: Option<OpsRule>,
    }

    pub struct OpsRule {
        /// A Go template over `.cluster`, `.component` and `.parameters`, which must give `true`.
        pub expression: Required<String>,
        /// What the request reports if the condition does not hold.
        pub message: Required<String>,
    }
}
