//! Parameters: what an engine's files may hold, and what a user has set in them.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::DownwardAPIVolumeFile,
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector},
};

use crate::{FileTemplate, Required};

api_enums! {
    #[derive(Default)]
    #[serde(rename_all = "kebab-case")]
    pub enum FileFormat { Dotenv, Hcl, Ini, Json, #[default] Properties, PropsPlus, PropsUltra, Redis, Toml, Xml, Yaml }

    pub enum CheckedPhase { Available, Deleting, Unavailable }

    pub enum ParameterPhase {
        Creating, Deleting, FailedAndPause, FailedAndRetry, Finished, Init, MergeFailed, Merged, Pending, Running,
        Upgrading,
    }

    #[serde(rename_all = "lowercase")]
    pub enum MergePolicy { None, Patch, Replace }

    #[derive(Default)]
    pub enum UpdateType { Remove, #[default] Set }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "parameters.kubeblocks.io", version = "v1alpha1", kind = "ParametersDefinition")]
    #[kube(status = "CheckedStatus", shortname = "paramsdef", shortname = "pd", category = "kubeblocks")]
    #[kube(doc = "What one file of an engine may hold, and how a change takes effect.")]
    pub struct ParametersDefinitionSpec {
        /// A ComponentDefinition's name, a prefix of it, or a regular expression.
        pub component_def: String,
        /// Values of dynamic parameters that replace the template's without a restart, unless the user sets them.
        /// They apply only to the ComponentDefinition that has this object's name.
        pub default_values: BTreeMap<String, String>,
        pub deleted_policy: Option<DeletedPolicy>,
        #[serde(rename = "downwardAPIChangeTriggeredActions")]
        pub downward_actions: Vec<DownwardAction>,
        /// These take effect without a restart.
        pub dynamic_parameters: Vec<String>,
        pub file_format_config: Option<FormatConfig>,
        pub file_name: String,
        /// These can be chosen only at creation.
        pub immutable_parameters: Vec<String>,
        pub merge_reload_and_restart: Option<bool>,
        pub parameters_schema: Option<ParametersSchema>,
        pub reload_action: Option<ReloadAction>,
        /// Hand static parameters to the reconfigure action too.
        pub reload_static_params_before_restart: Option<bool>,
        /// If set, it must be the ComponentDefinition's own.
        pub service_version: String,
        pub static_parameters: Vec<String>,
        pub template_name: String,
    }

    pub struct CheckedStatus {
        pub conditions: Vec<Condition>,
        pub message: String,
        pub observed_generation: Option<i64>,
        pub phase: Option<CheckedPhase>,
    }

    pub struct FormatConfig {
        pub format: FileFormat,
        pub ini_config: Option<IniConfig>,
    }

    pub struct IniConfig {
        pub section_name: String,
    }

    pub struct ParametersSchema {
        pub cue: String,
        /// OpenAPI, for a definition without CUE.
        #[serde(rename = "schemaInJSON")]
        #[schemars(schema_with = "crate::crd::any_value")]
        pub open_api: Option<serde_json::Value>,
        pub top_level_key: String,
    }

    pub struct DeletedPolicy {
        pub default_value: Option<String>,
        pub deleted_method: Required<String>,
    }

    pub struct DownwardAction {
        pub name: Required<String>,
        pub command: Vec<String>,
        pub items: Required<Vec<DownwardAPIVolumeFile>>,
        pub mount_point: Required<String>,
        pub script_config: Option<ScriptConfig>,
    }

    pub struct ScriptConfig {
        pub namespace: String,
        pub script_config_map_ref: Required<String>,
    }

    pub struct ReloadAction {
        /// The engine watches its file by itself.
        pub auto_trigger: Option<AutoTrigger>,
        pub shell_trigger: Option<ShellTrigger>,
        pub target_pod_selector: Option<LabelSelector>,
        pub tpl_script_trigger: Option<ScriptTrigger>,
        pub unix_signal_trigger: Option<SignalTrigger>,
    }

    pub struct AutoTrigger {
        pub process_name: String,
    }

    pub struct ShellTrigger {
        pub batch_params_formatter_template: String,
        pub batch_reload: bool,
        pub command: Required<Vec<String>>,
        pub script_config: Option<ScriptConfig>,
        pub sync: bool,
        pub tools_setup: Option<ToolsSetup>,
    }

    pub struct ScriptTrigger {
        #[serde(flatten)]
        pub script: ScriptConfig,
        pub sync: bool,
    }

    pub struct SignalTrigger {
        pub process_name: Required<String>,
        pub signal: Required<String>,
    }

    pub struct ToolsSetup {
        pub mount_point: Required<String>,
        pub tool_configs: Vec<Tool>,
    }

    pub struct Tool {
        pub name: String,
        pub as_container_image: bool,
        pub command: Vec<String>,
        pub image: String,
        pub image_mappings: Vec<ToolImage>,
    }

    pub struct ToolImage {
        pub image: Required<String>,
        pub service_versions: Required<Vec<String>>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "parameters.kubeblocks.io", version = "v1alpha1", kind = "ParamConfigRenderer")]
    #[kube(status = "CheckedStatus", shortname = "pcr", category = "kubeblocks")]
    #[kube(doc = "Ties ParametersDefinitions to a ComponentDefinition, as in KubeBlocks 1.0.")]
    pub struct ParamConfigRendererSpec {
        pub component_def: Required<String>,
        pub configs: Vec<RenderedFile>,
        pub parameters_defs: Vec<String>,
        pub service_version: String,
    }

    pub struct RenderedFile {
        pub name: Required<String>,
        pub file_format_config: Option<FormatConfig>,
        /// Not needed: files follow every change.
        pub re_render_resource_types: Vec<String>,
        pub template_name: String,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "parameters.kubeblocks.io", version = "v1alpha1", kind = "ComponentParameter", namespaced)]
    #[kube(status = "ComponentParameterStatus", category = "kubeblocks")]
    #[kube(doc = "The settings of the Component that has the same name.")]
    #[kube(printcolumn = r#"{"name": "CLUSTER", "type": "string", "jsonPath": ".spec.clusterName"}"#)]
    #[kube(printcolumn = r#"{"name": "COMPONENT", "type": "string", "jsonPath": ".spec.componentName"}"#)]
    pub struct ComponentParameterSpec {
        pub cluster_name: String,
        pub component_name: Required<String>,
        /// Settings by file. Those in initial override them.
        pub config_item_details: Vec<TemplateSettings>,
        /// Overrides initial.
        pub desired: Option<ParameterInputs>,
        pub initial: Option<ParameterInputs>,
    }

    pub struct ParameterInputs {
        pub assignments: BTreeMap<String, String>,
        /// Written without a look at the schema's names.
        pub unmanaged_updates: Vec<FileUpdates>,
        /// They override assignments.
        pub updates: Vec<ParameterUpdate>,
        /// By the name of the definition's template.
        pub user_config_templates: BTreeMap<String, UserTemplate>,
    }

    pub struct ParameterUpdate {
        pub key: Required<String>,
        pub r#type: UpdateType,
        pub value: Option<String>,
    }

    pub struct FileUpdates {
        pub file: Required<String>,
        pub template: Required<String>,
        pub updates: Vec<SectionUpdates>,
    }

    pub struct SectionUpdates {
        pub section: String,
        pub updates: Vec<ParameterUpdate>,
    }

    pub struct UserTemplate {
        pub namespace: String,
        /// With patch, its settings go into the definition's files. Otherwise its files replace them.
        pub policy: Option<MergePolicy>,
        pub template_ref: Required<String>,
    }

    pub struct TemplateSettings {
        pub name: Required<String>,
        pub config_file_params: BTreeMap<String, FileSettings>,
        pub config_spec: Option<FileTemplate>,
        #[schemars(schema_with = "crate::crd::any_object")]
        pub payload: Option<serde_json::Value>,
        pub user_config_templates: Option<UserTemplate>,
    }

    pub struct FileSettings {
        /// Replaces the file.
        pub content: Option<String>,
        pub parameters: BTreeMap<String, String>,
        pub unmanaged_updates: Vec<SectionUpdates>,
    }

    pub struct ComponentParameterStatus {
        /// The last spec that all pods took. The files return to it when a later one fails.
        pub applied: Option<ComponentParameterSpec>,
        pub conditions: Vec<Condition>,
        pub configuration_status: Vec<TemplateProgress>,
        pub message: String,
        pub observed_generation: Option<i64>,
        pub phase: Option<ParameterPhase>,
    }

    pub struct TemplateProgress {
        pub name: Required<String>,
        pub last_done_revision: String,
        pub message: String,
        pub phase: Option<ParameterPhase>,
        pub reconcile_detail: Option<ReconcileDetail>,
        pub update_revision: String,
    }

    pub struct ReconcileDetail {
        pub current_revision: String,
        pub err_message: String,
        pub exec_result: String,
        pub expected_count: Option<i32>,
        pub policy: String,
        pub succeed_count: Option<i32>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "parameters.kubeblocks.io", version = "v1alpha1", kind = "Parameter", namespaced)]
    #[kube(status = "ParameterStatus", category = "kubeblocks")]
    #[kube(doc = "One change to a Cluster's settings, as in KubeBlocks 1.0.")]
    #[kube(printcolumn = r#"{"name": "CLUSTER", "type": "string", "jsonPath": ".spec.clusterName"}"#)]
    pub struct ParameterSpec {
        pub cluster_name: String,
        pub component_parameters: Required<Vec<ComponentAssignments>>,
    }

    pub struct ComponentAssignments {
        pub component_name: Required<String>,
        pub parameters: BTreeMap<String, String>,
        pub user_config_templates: BTreeMap<String, UserTemplate>,
    }

    pub struct ParameterStatus {
        pub component_reconfiguring_status: Vec<ComponentReconfiguring>,
        pub message: String,
        pub observed_generation: Option<i64>,
        pub phase: Option<ParameterPhase>,
    }

    pub struct ComponentReconfiguring {
        pub component_name: Required<String>,
        pub parameter_status: Vec<TemplateReconfiguring>,
        pub phase: Option<ParameterPhase>,
    }

    pub struct TemplateReconfiguring {
        #[serde(flatten)]
        pub progress: TemplateProgress,
        pub updated_parameters: BTreeMap<String, FileSettings>,
        pub user_config_templates: Option<UserTemplate>,
    }
}

impl ParameterPhase {
    /// Whether nothing more comes of this spec, and the files are the last good ones.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::FailedAndPause | Self::MergeFailed)
    }
}
