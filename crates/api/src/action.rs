//! Lifecycle actions and probes, as definitions write them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::EnvVar;

use crate::Required;

api_enums! {
    pub enum TargetPods { All, Any, Ordinal, Role }
    pub enum TargetShards { All, Any }

    #[serde(rename_all = "UPPERCASE")]
    #[strum(serialize_all = "UPPERCASE")]
    pub enum HttpMethod { Delete, Get, Head, Patch, Post, Put }

    #[serde(rename_all = "UPPERCASE")]
    pub enum HttpScheme { Http, Https }
}

api_structs! {
    pub struct Action {
        pub exec: Option<ExecAction>,
        pub http: Option<HttpAction>,
        pub grpc: Option<GrpcAction>,
        pub target_pod_selector: Option<TargetPods>,
        /// The role or ordinal that targetPodSelector looks for.
        pub matching_key: String,
        pub non_blocking: bool,
        /// Immediately, RuntimeReady, ComponentReady or ClusterReady.
        pub pre_condition: String,
        pub retry_policy: Option<RetryPolicy>,
        /// For each attempt. Zero means 30; a negative number means no limit.
        pub timeout_seconds: Option<i32>,
    }

    pub struct ExecAction {
        pub command: Vec<String>,
        pub args: Vec<String>,
        /// The container whose volumes the command sees.
        pub container: String,
        pub env: Vec<EnvVar>,
        pub image: String,
        pub matching_key: String,
        pub target_pod_selector: Option<TargetPods>,
    }

    pub struct HttpAction {
        pub body: String,
        pub headers: Vec<HttpHeader>,
        pub host: String,
        pub method: Option<HttpMethod>,
        pub path: String,
        /// A number, or the name of a container port.
        pub port: Required<String>,
        pub scheme: Option<HttpScheme>,
    }

    pub struct HttpHeader {
        pub name: Required<String>,
        pub value: Required<String>,
    }

    pub struct GrpcAction {
        pub host: String,
        pub method: Required<String>,
        pub port: Required<String>,
        pub request: BTreeMap<String, String>,
        pub response: Option<GrpcResponse>,
        pub service: Required<String>,
    }

    pub struct GrpcResponse {
        pub message: String,
        pub status: String,
    }

    pub struct RetryPolicy {
        pub max_retries: Option<i32>,
        /// In nanoseconds.
        pub retry_interval: Option<i64>,
        pub retry_interval_seconds: Option<i64>,
    }

    pub struct Probe {
        #[serde(flatten)]
        pub action: Action,
        pub failure_threshold: Option<i32>,
        pub initial_delay_seconds: Option<i32>,
        pub period_seconds: Option<i32>,
        pub success_threshold: Option<i32>,
    }

    pub struct ShardingAction {
        #[serde(flatten)]
        pub action: Action,
        pub target_shard_selector: Option<TargetShards>,
    }

    pub struct NamedAction {
        pub name: Required<String>,
        pub action: Action,
    }

    pub struct LifecycleActions {
        pub account_provision: Option<Action>,
        pub available_probe: Option<Probe>,
        pub data_dump: Option<Action>,
        pub data_load: Option<Action>,
        pub member_join: Option<Action>,
        pub member_leave: Option<Action>,
        pub post_provision: Option<Action>,
        pub pre_terminate: Option<Action>,
        pub readonly: Option<Action>,
        pub readwrite: Option<Action>,
        pub reconfigure: Option<Action>,
        pub role_probe: Option<Probe>,
        pub switchover: Option<Action>,
    }
}

impl LifecycleActions {
    /// Every action and probe that is set, under its field name.
    pub fn all(&self) -> impl Iterator<Item = (&'static str, &Action)> {
        [
            ("roleProbe", self.role_probe.as_ref().map(|probe| &probe.action)),
            ("postProvision", self.post_provision.as_ref()),
            ("preTerminate", self.pre_terminate.as_ref()),
            ("switchover", self.switchover.as_ref()),
            ("memberJoin", self.member_join.as_ref()),
            ("memberLeave", self.member_leave.as_ref()),
            ("readonly", self.readonly.as_ref()),
            ("readwrite", self.readwrite.as_ref()),
            ("dataDump", self.data_dump.as_ref()),
            ("dataLoad", self.data_load.as_ref()),
            ("reconfigure", self.reconfigure.as_ref()),
            ("accountProvision", self.account_provision.as_ref()),
            ("availableProbe", self.available_probe.as_ref().map(|probe| &probe.action)),
        ]
        .into_iter()
        .filter_map(|(name, action)| Some((name, action?)))
    }
}
