//! Lifecycle actions and probes, as definitions write them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::EnvVar;

use crate::Required;

api_enums! {
    /// Which of a Component's pods run an action.
    pub enum TargetPods {
        /// Every pod.
        All,
        /// One running pod, preferably a ready one other than the pod that the action concerns.
        Any,
        /// The pod whose ordinal is `matchingKey`.
        Ordinal,
        /// Every pod whose role is `matchingKey`.
        Role,
    }

    /// Which shards run a sharding's action.
    pub enum TargetShards {
        /// Every shard.
        All,
        /// The shard that is being added or removed, or else the first shard.
        Any,
    }

    #[serde(rename_all = "UPPERCASE")]
    #[strum(serialize_all = "UPPERCASE")]
    pub enum HttpMethod {
        /// Send a DELETE request.
        Delete,
        /// Send a GET request.
        Get,
        /// Send a HEAD request.
        Head,
        /// Send a PATCH request.
        Patch,
        /// Send a POST request.
        Post,
        /// Send a PUT request.
        Put,
    }

    #[serde(rename_all = "UPPERCASE")]
    pub enum HttpScheme {
        /// Connect without TLS.
        Http,
        /// Connect with TLS.
        Https,
    }
}

api_structs! {
    /// A command or a request that a pod's agent runs. An action runs at least once, so it must be safe to repeat.
    pub struct Action {
        /// Runs a command. Takes precedence over `http` and `grpc`.
        pub exec: Option<ExecAction>,
        /// Sends an HTTP request. Takes precedence over `grpc`.
        pub http: Option<HttpAction>,
        /// Makes a gRPC call.
        pub grpc: Option<GrpcAction>,
        /// Which pods run the action. By default one pod does, preferably the one that the action concerns.
        pub target_pod_selector: Option<TargetPods>,
        /// The role or ordinal that `targetPodSelector` looks for.
        pub matching_key: String,
        /// Stored, but Ashlar does not act on it.
        pub non_blocking: bool,
        /// When `postProvision` or a sharding's action may run: `Immediately` (the default), `RuntimeReady` (all pods
        /// are ready and up to date), `ComponentReady` or `ClusterReady`.
        pub pre_condition: String,
        /// How the agent retries before it reports a failure. The operator then repeats the action anyway.
        pub retry_policy: Option<RetryPolicy>,
        /// The time limit of each attempt. Defaults to 30, also when 0. A negative number means no limit.
        pub timeout_seconds: Option<i32>,
    }

    pub struct ExecAction {
        /// The program and its first arguments. No shell is involved.
        pub command: Vec<String>,
        /// Arguments to append to `command`.
        pub args: Vec<String>,
        /// The container whose image and volume mounts the agent's sidecar gets. Defaults to the first.
        pub container: String,
        /// Variables to add to the agent's sidecar. All actions share them.
        pub env: Vec<EnvVar>,
        /// The image of the agent's sidecar. All actions that name an image must name the same one.
        pub image: String,
        /// The role or ordinal that this object's `targetPodSelector` looks for.
        pub matching_key: String,
        /// Which pods run the command, if the action has no `targetPodSelector` of its own.
        pub target_pod_selector: Option<TargetPods>,
    }

    pub struct HttpAction {
        /// The request's body.
        pub body: String,
        /// The request's headers.
        pub headers: Vec<HttpHeader>,
        /// The host to connect to. Defaults to `127.0.0.1`.
        pub host: String,
        /// The request's method. Defaults to `GET`.
        pub method: Option<HttpMethod>,
        /// The request's path. Defaults to `/`.
        pub path: String,
        /// A port number, or the name of a container port.
        pub port: Required<String>,
        /// Whether to use TLS. Defaults to `HTTP`.
        pub scheme: Option<HttpScheme>,
    }

    pub struct HttpHeader {
        /// The header's name.
        pub name: Required<String>,
        /// The header's value.
        pub value: Required<String>,
    }

    pub struct GrpcAction {
        /// The host to connect to. Defaults to `127.0.0.1`.
        pub host: String,
        /// The name of the method to call.
        pub method: Required<String>,
        /// A port number, or the name of a container port.
        pub port: Required<String>,
        /// The values of the request message, by field name.
        pub request: BTreeMap<String, String>,
        /// Which fields of the response message hold the result.
        pub response: Option<GrpcResponse>,
        /// The full name of the gRPC service.
        pub service: Required<String>,
    }

    pub struct GrpcResponse {
        /// The field that holds the action's output.
        pub message: String,
        /// The field that reports an error. The action fails unless it is empty.
        pub status: String,
    }

    pub struct RetryPolicy {
        /// How many more attempts follow a failed one. Defaults to 0.
        pub max_retries: Option<i32>,
        /// The pause between attempts, in nanoseconds. Defaults to 0.
        pub retry_interval: Option<i64>,
        /// The pause between attempts, in seconds. Takes precedence over `retryInterval`.
        pub retry_interval_seconds: Option<i64>,
    }

    /// An action that each pod's agent runs periodically.
    pub struct Probe {
        #[serde(flatten)]
        pub action: Action,
        /// How many failures in a row make the agent report a failure. Defaults to 1.
        pub failure_threshold: Option<i32>,
        /// The delay before the first run. Defaults to 0.
        pub initial_delay_seconds: Option<i32>,
        /// The time between runs. Defaults to 60.
        pub period_seconds: Option<i32>,
        /// How many successes in a row make the agent report a success. Defaults to 1.
        pub success_threshold: Option<i32>,
    }

    /// An action that runs in the pods of one shard or of all shards.
    pub struct ShardingAction {
        #[serde(flatten)]
        pub action: Action,
        /// Which shards run the action. Defaults to `Any`.
        pub target_shard_selector: Option<TargetShards>,
    }

    pub struct NamedAction {
        /// The action's name.
        pub name: Required<String>,
        /// What to run.
        pub action: Action,
    }

    /// The actions through which the operator manages an engine.
    pub struct LifecycleActions {
        /// Creates, changes or deletes an account. It gets `KB_ACCOUNT_NAME`, `KB_ACCOUNT_PASSWORD` and
        /// `KB_ACCOUNT_STATEMENT`.
        pub account_provision: Option<Action>,
        /// Decides the Component's `Available` condition, as `available.withProbe` says.
        pub available_probe: Option<Probe>,
        /// Writes a replica's data to standard output, for `dataLoad` in a new replica.
        pub data_dump: Option<Action>,
        /// Reads the output of `dataDump` in a replica that is added, before its containers start.
        pub data_load: Option<Action>,
        /// Adds a new replica to the engine's cluster. It gets `KB_JOIN_MEMBER_POD_NAME` and `KB_JOIN_MEMBER_POD_FQDN`.
        pub member_join: Option<Action>,
        /// Takes a replica out of the engine's cluster before its pod is removed. It gets `KB_LEAVE_MEMBER_POD_NAME`
        /// and `KB_LEAVE_MEMBER_POD_FQDN`.
        pub member_leave: Option<Action>,
        /// Runs once after the Component is created, when its `preCondition` holds.
        pub post_provision: Option<Action>,
        /// Runs before the Component's pods are deleted with it. Skipped if no pod is running.
        pub pre_terminate: Option<Action>,
        /// Validated, but Ashlar never runs it.
        pub readonly: Option<Action>,
        /// Validated, but Ashlar never runs it.
        pub readwrite: Option<Action>,
        /// Tells a running engine that a config has changed, for configs without a `reconfigure` of their own.
        pub reconfigure: Option<Action>,
        /// Prints the pod's role, which becomes the label `kubeblocks.io/role`. A failure removes the label.
        pub role_probe: Option<Probe>,
        /// Moves a pod's role to another pod. Runs before a pod is updated or removed, before the primary is evicted,
        /// and for a Switchover request.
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
