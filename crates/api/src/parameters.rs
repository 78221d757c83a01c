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
    pub enum FileFormat {
        /// `KEY=value` lines, as in a `.env` file.
        Dotenv,
        /// Not supported.
        Hcl,
        /// An INI file, with sections.
        Ini,
        /// A JSON document.
        Json,
        /// A properties file.
        #[default]
        Properties,
        /// Treated like `properties`.
        PropsPlus,
        /// Plain `key=value` lines, such as the flags of a command.
        PropsUltra,
        /// The format of `redis.conf`.
        Redis,
        /// A TOML document.
        Toml,
        /// An XML document.
        Xml,
        /// A YAML document.
        Yaml,
    }

    pub enum CheckedPhase {
        /// The object is valid.
        Available,
        /// Not used by Ashlar.
        Deleting,
        /// The object is invalid, and `message` says why.
        Unavailable,
    }

    pub enum ParameterPhase {
        /// Not used by Ashlar.
        Creating,
        /// Not used by Ashlar.
        Deleting,
        /// The change has failed. If the engine refused it, the last good settings are back.
        FailedAndPause,
        /// The engine has refused the change, and the last good settings are being put back.
        FailedAndRetry,
        /// All pods have the settings.
        Finished,
        /// Not used by Ashlar.
        Init,
        /// The settings are invalid, and have not reached any pod.
        MergeFailed,
        /// Not used by Ashlar.
        Merged,
        /// The change has not started.
        Pending,
        /// A Parameter has written its change, and waits for the pods.
        Running,
        /// The pods are taking a ComponentParameter's settings.
        Upgrading,
    }

    #[serde(rename_all = "lowercase")]
    pub enum MergePolicy {
        /// Treated like `replace`.
        None,
        /// Merge the template's settings into the definition's files.
        Patch,
        /// The template's files replace the definition's files of the same names.
        Replace,
    }

    #[derive(Default)]
    pub enum UpdateType {
        /// Remove the parameter from its file.
        Remove,
        /// Give the parameter a value.
        #[default]
        Set,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "parameters.kubeblocks.io", version = "v1alpha1", kind = "ParametersDefinition")]
    #[kube(status = "CheckedStatus", shortname = "paramsdef", shortname = "pd", category = "kubeblocks")]
    #[kube(doc = "The parameters of one configuration file, and how a change to each takes effect.")]
    pub struct ParametersDefinitionSpec {
        /// The ComponentDefinition: a name, a prefix of a name, or a regular expression. If unset, a
        /// ParamConfigRenderer must name this object.
        pub component_def: String,
        /// Values of dynamic parameters that replace the template's without a restart, unless the user sets them. They
        /// apply only to the ComponentDefinition that has this object's name.
        pub default_values: BTreeMap<String, String>,
        /// Stored, but Ashlar does not act on it.
        pub deleted_policy: Option<DeletedPolicy>,
        /// Stored, but Ashlar does not act on it.
        #[serde(rename = "downwardAPIChangeTriggeredActions")]
        pub downward_actions: Vec<DownwardAction>,
        /// The parameters that take effect without a restart. If only `staticParameters` is given, all others do.
        pub dynamic_parameters: Vec<String>,
        /// The file's format.
        pub file_format_config: Option<FormatConfig>,
        /// The file's name in the config template.
        pub file_name: String,
        /// The parameters that can be set only when the Cluster is created.
        pub immutable_parameters: Vec<String>,
        /// Stored, but Ashlar does not act on it.
        pub merge_reload_and_restart: Option<bool>,
        /// The names, types and ranges of the parameters. Without a schema, any parameter is accepted.
        pub parameters_schema: Option<ParametersSchema>,
        /// How a running engine learns of a change, if the definition has no reconfigure action.
        pub reload_action: Option<ReloadAction>,
        /// Run the reconfigure action for static parameters too, before the restart.
        pub reload_static_params_before_restart: Option<bool>,
        /// If set, this object applies only to ComponentDefinitions with exactly this `serviceVersion`.
        pub service_version: String,
        /// The parameters that need a restart.
        pub static_parameters: Vec<String>,
        /// The name of the ComponentDefinition's config that has the file.
        pub template_name: String,
    }

    /// The result of validating an object.
    pub struct CheckedStatus {
        /// `FieldsIgnored`, if the spec has fields that Ashlar does not act on.
        pub conditions: Vec<Condition>,
        /// Why the object is unavailable.
        pub message: String,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// Whether the object is valid.
        pub phase: Option<CheckedPhase>,
    }

    pub struct FormatConfig {
        /// The file's syntax.
        pub format: FileFormat,
        /// Settings for the format `ini`.
        pub ini_config: Option<IniConfig>,
    }

    pub struct IniConfig {
        /// The section that holds the parameters.
        pub section_name: String,
    }

    pub struct ParametersSchema {
        /// The schema, in CUE. Takes precedence over `schemaInJSON`.
        pub cue: String,
        /// The schema, in OpenAPI v3.
        #[serde(rename = "schemaInJSON")]
        #[schemars(schema_with = "crate::schema::any_value")]
        pub open_api: Option<serde_json::Value>,
        /// The name of the CUE definition that describes the file.
        pub top_level_key: String,
    }

    pub struct DeletedPolicy {
        /// Stored, but Ashlar does not act on it.
        pub default_value: Option<String>,
        /// Stored, but Ashlar does not act on it.
        pub deleted_method: Required<String>,
    }

    pub struct DownwardAction {
        /// Stored, but Ashlar does not act on it.
        pub name: Required<String>,
        /// Stored, but Ashlar does not act on it.
        pub command: Vec<String>,
        /// Stored, but Ashlar does not act on it.
        pub items: Required<Vec<DownwardAPIVolumeFile>>,
        /// Stored, but Ashlar does not act on it.
        pub mount_point: Required<String>,
        /// Stored, but Ashlar does not act on it.
        pub script_config: Option<ScriptConfig>,
    }

    pub struct ScriptConfig {
        /// Stored, but Ashlar does not act on it.
        pub namespace: String,
        /// Stored, but Ashlar does not act on it.
        pub script_config_map_ref: Required<String>,
    }

    pub struct ReloadAction {
        /// The engine watches its file itself, so dynamic parameters need neither an action nor a restart.
        pub auto_trigger: Option<AutoTrigger>,
        /// A command that gets each changed parameter's name and value as arguments.
        pub shell_trigger: Option<ShellTrigger>,
        /// Stored, but Ashlar does not act on it.
        pub target_pod_selector: Option<LabelSelector>,
        /// Not run. Without a reconfigure action, a change restarts the pods.
        pub tpl_script_trigger: Option<ScriptTrigger>,
        /// Not run. Without a reconfigure action, a change restarts the pods.
        pub unix_signal_trigger: Option<SignalTrigger>,
    }

    pub struct AutoTrigger {
        /// Stored, but Ashlar does not act on it.
        pub process_name: String,
    }

    pub struct ShellTrigger {
        /// Stored, but Ashlar does not act on it.
        pub batch_params_formatter_template: String,
        /// Not supported. If it is set, the command is not run.
        pub batch_reload: bool,
        /// The program and its first arguments.
        pub command: Required<Vec<String>>,
        /// Not supported. If it is set, the command is not run.
        pub script_config: Option<ScriptConfig>,
        /// Stored, but Ashlar does not act on it.
        pub sync: bool,
        /// Not supported. If it is set, the command is not run.
        pub tools_setup: Option<ToolsSetup>,
    }

    pub struct ScriptTrigger {
        #[serde(flatten)]
        pub script: ScriptConfig,
        /// Stored, but Ashlar does not act on it.
        pub sync: bool,
    }

    pub struct SignalTrigger {
        /// Stored, but Ashlar does not act on it.
        pub process_name: Required<String>,
        /// Stored, but Ashlar does not act on it.
        pub signal: Required<String>,
    }

    pub struct ToolsSetup {
        /// Stored, but Ashlar does not act on it.
        pub mount_point: Required<String>,
        /// Stored, but Ashlar does not act on it.
        pub tool_configs: Vec<Tool>,
    }

    pub struct Tool {
        /// Stored, but Ashlar does not act on it.
        pub name: String,
        /// Stored, but Ashlar does not act on it.
        pub as_container_image: bool,
        /// Stored, but Ashlar does not act on it.
        pub command: Vec<String>,
        /// Stored, but Ashlar does not act on it.
        pub image: String,
        /// Stored, but Ashlar does not act on it.
        pub image_mappings: Vec<ToolImage>,
    }

    pub struct ToolImage {
        /// Stored, but Ashlar does not act on it.
        pub image: Required<String>,
        /// Stored, but Ashlar does not act on it.
        pub service_versions: Required<Vec<String>>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "parameters.kubeblocks.io", version = "v1alpha1", kind = "ParamConfigRenderer")]
    #[kube(status = "CheckedStatus", shortname = "pcr", category = "kubeblocks")]
    #[kube(doc = "Ties ParametersDefinitions to a ComponentDefinition, as in KubeBlocks 1.0.")]
    pub struct ParamConfigRendererSpec {
        /// The ComponentDefinition: a name, a prefix of a name, or a regular expression.
        pub component_def: Required<String>,
        /// The files that have parameters.
        pub configs: Vec<RenderedFile>,
        /// The names of the ParametersDefinitions. Each applies to the file in its `fileName`.
        pub parameters_defs: Vec<String>,
        /// If set, this object applies only to ComponentDefinitions with exactly this `serviceVersion`.
        pub service_version: String,
    }

    pub struct RenderedFile {
        /// The file's name.
        pub name: Required<String>,
        /// The file's format.
        pub file_format_config: Option<FormatConfig>,
        /// Stored, but Ashlar does not act on it. Files are rendered again after every change.
        pub re_render_resource_types: Vec<String>,
        /// The name of the ComponentDefinition's config that has the file. By default the operator looks for it.
        pub template_name: String,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "parameters.kubeblocks.io", version = "v1alpha1", kind = "ComponentParameter", namespaced)]
    #[kube(status = "ComponentParameterStatus", category = "kubeblocks")]
    #[kube(doc = "The engine parameters of the Component that has the same name.")]
    #[kube(printcolumn = r#"{"name": "CLUSTER", "type": "string", "jsonPath": ".spec.clusterName"}"#)]
    #[kube(printcolumn = r#"{"name": "COMPONENT", "type": "string", "jsonPath": ".spec.componentName"}"#)]
    pub struct ComponentParameterSpec {
        /// The Cluster's name, for information. The object's own name decides which Component it applies to.
        pub cluster_name: String,
        /// The component's name in the Cluster, for information.
        pub component_name: Required<String>,
        /// Settings by config template and file. `initial` and `desired` override them.
        pub config_item_details: Vec<TemplateSettings>,
        /// The current settings, which override `initial`. Requests write their changes here.
        pub desired: Option<ParameterInputs>,
        /// The settings that the component was created with.
        pub initial: Option<ParameterInputs>,
    }

    pub struct ParameterInputs {
        /// Parameter values, by name. The schemas say which file each belongs in.
        pub assignments: BTreeMap<String, String>,
        /// Changes to particular files, for parameters that the schema need not know.
        pub unmanaged_updates: Vec<FileUpdates>,
        /// Parameters to set or remove. They override `assignments`.
        pub updates: Vec<ParameterUpdate>,
        /// Your own templates, by the name of the definition's config.
        pub user_config_templates: BTreeMap<String, UserTemplate>,
    }

    pub struct ParameterUpdate {
        /// The parameter's name.
        pub key: Required<String>,
        /// Whether to set the parameter or remove it.
        pub r#type: UpdateType,
        /// The value to set.
        pub value: Option<String>,
    }

    pub struct FileUpdates {
        /// The file's name.
        pub file: Required<String>,
        /// The name of the definition's config that has the file.
        pub template: Required<String>,
        /// The changes, by section.
        pub updates: Vec<SectionUpdates>,
    }

    pub struct SectionUpdates {
        /// For an INI file, the section. Defaults to the one that the ParametersDefinition names.
        pub section: String,
        /// The parameters to set or remove.
        pub updates: Vec<ParameterUpdate>,
    }

    pub struct UserTemplate {
        /// The ConfigMap's namespace. Defaults to the Cluster's. A ConfigMap elsewhere needs the annotation
        /// `ashlar.dev/allowed-namespaces`.
        pub namespace: String,
        /// How the template combines with the definition's. Defaults to `replace`.
        pub policy: Option<MergePolicy>,
        /// The name of the ConfigMap that holds the templates.
        pub template_ref: Required<String>,
    }

    pub struct TemplateSettings {
        /// The name of the definition's config.
        pub name: Required<String>,
        /// The settings, by file name.
        pub config_file_params: BTreeMap<String, FileSettings>,
        /// Stored, but Ashlar does not act on it.
        pub config_spec: Option<FileTemplate>,
        /// Stored, but Ashlar does not act on it.
        #[schemars(schema_with = "crate::schema::any_object")]
        pub payload: Option<serde_json::Value>,
        /// Your own template for this config.
        pub user_config_templates: Option<UserTemplate>,
    }

    pub struct FileSettings {
        /// Text that replaces the whole file.
        pub content: Option<String>,
        /// Parameter values, by name.
        pub parameters: BTreeMap<String, String>,
        /// Changes to parameters that the schema need not know.
        pub unmanaged_updates: Vec<SectionUpdates>,
    }

    pub struct ComponentParameterStatus {
        /// The last spec that all pods took. The files return to it when a later spec fails.
        pub applied: Option<ComponentParameterSpec>,
        /// `Ready`, which is true in the phase `Finished`.
        pub conditions: Vec<Condition>,
        /// The phase of each config that has parameters.
        pub configuration_status: Vec<TemplateProgress>,
        /// Why the settings failed, or what they wait for.
        pub message: String,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// How far the settings have come.
        pub phase: Option<ParameterPhase>,
    }

    pub struct TemplateProgress {
        /// The name of the definition's config.
        pub name: Required<String>,
        /// Ashlar never sets this field.
        pub last_done_revision: String,
        /// Ashlar never sets this field.
        pub message: String,
        /// The same as the phase of the whole object.
        pub phase: Option<ParameterPhase>,
        /// Ashlar never sets this field.
        pub reconcile_detail: Option<ReconcileDetail>,
        /// Ashlar never sets this field.
        pub update_revision: String,
    }

    pub struct ReconcileDetail {
        /// Ashlar never sets this field.
        pub current_revision: String,
        /// Ashlar never sets this field.
        pub err_message: String,
        /// Ashlar never sets this field.
        pub exec_result: String,
        /// Ashlar never sets this field.
        pub expected_count: Option<i32>,
        /// Ashlar never sets this field.
        pub policy: String,
        /// Ashlar never sets this field.
        pub succeed_count: Option<i32>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "parameters.kubeblocks.io", version = "v1alpha1", kind = "Parameter", namespaced)]
    #[kube(status = "ParameterStatus", category = "kubeblocks")]
    #[kube(doc = "One change to a Cluster's engine parameters, as in KubeBlocks 1.0.")]
    #[kube(printcolumn = r#"{"name": "CLUSTER", "type": "string", "jsonPath": ".spec.clusterName"}"#)]
    pub struct ParameterSpec {
        /// The Cluster to change, in the same namespace.
        pub cluster_name: String,
        /// The changes, which are written into each component's ComponentParameter once.
        pub component_parameters: Required<Vec<ComponentAssignments>>,
    }

    pub struct ComponentAssignments {
        /// The name of the component or sharding in the Cluster.
        pub component_name: Required<String>,
        /// Parameter values, by name.
        pub parameters: BTreeMap<String, String>,
        /// Your own templates, by the name of the definition's config.
        pub user_config_templates: BTreeMap<String, UserTemplate>,
    }

    pub struct ParameterStatus {
        /// The phase of each component.
        pub component_reconfiguring_status: Vec<ComponentReconfiguring>,
        /// What the change waits for, or why it failed.
        pub message: String,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// How far the change has come.
        pub phase: Option<ParameterPhase>,
    }

    pub struct ComponentReconfiguring {
        /// The name of the component or sharding in the Cluster.
        pub component_name: Required<String>,
        /// Ashlar never sets this field.
        pub parameter_status: Vec<TemplateReconfiguring>,
        /// The same as the phase of the whole object.
        pub phase: Option<ParameterPhase>,
    }

    pub struct TemplateReconfiguring {
        #[serde(flatten)]
        pub progress: TemplateProgress,
        /// Ashlar never sets this field.
        pub updated_parameters: BTreeMap<String, FileSettings>,
        /// Ashlar never sets this field.
        pub user_config_templates: Option<UserTemplate>,
    }
}

impl ParameterPhase {
    /// Whether this spec has failed for good, and the last good files are in force.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::FailedAndPause | Self::MergeFailed)
    }
}
