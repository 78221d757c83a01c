//! Reads and writes objects as JSON, the way that a user's script sees them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::{Api, ApiResource, AttachParams, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch};
use serde_json::Value;
use tokio::io::AsyncReadExt;

use super::Test;

/// The kinds of RabbitMQ's Messaging Topology Operator.
pub const TOPOLOGY_KINDS: [&str; 13] = [
    "Binding",
    "Exchange",
    "Federation",
    "OperatorPolicy",
    "Permission",
    "Policy",
    "Queue",
    "SchemaReplication",
    "Shovel",
    "SuperStream",
    "TopicPermission",
    "User",
    "Vhost",
];
pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn uid(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().unwrap_or_default()
}

fn group_of(kind: &str) -> &'static str {
    match kind {
        "Cluster" | "Component" | "ComponentVersion" | "Rollout" | "ServiceDescriptor" => "apps.kubeblocks.io",
        "ClusterDefinition" | "ComponentDefinition" | "ShardingDefinition" => "apps.kubeblocks.io",
        "OpsRequest" => "operations.kubeblocks.io",
        "ComponentParameter" | "Parameter" => "parameters.kubeblocks.io",
        "Backup" | "BackupPolicy" | "BackupRepo" | "BackupSchedule" | "Restore" => "dataprotection.kubeblocks.io",
        "PodDisruptionBudget" => "policy",
        "InstanceSet" => "workloads.kubeblocks.io",
        "ClusterRole" | "Role" | "RoleBinding" => "rbac.authorization.k8s.io",
        "Deployment" => "apps",
        "CustomResourceDefinition" => "apiextensions.k8s.io",
        "EndpointSlice" => "discovery.k8s.io",
        "StorageClass" => "storage.k8s.io",
        "Lease" => "coordination.k8s.io",
        "Database" | "DatabaseUser" => "ashlar.dev",
        "RabbitmqCluster" => "rabbitmq.com",
        _ if TOPOLOGY_KINDS.contains(&kind) => "rabbitmq.com",
        _ => "",
    }
}

pub fn resource(kind: &str) -> ApiResource {
    let version = match (group_of(kind), kind) {
        (_, "Rollout" | "SuperStream") | ("operations.kubeblocks.io" | "parameters.kubeblocks.io", _) => "v1alpha1",
        ("dataprotection.kubeblocks.io" | "ashlar.dev", _) => "v1alpha1",
        ("rabbitmq.com", _) => "v1beta1",
        _ => "v1",
    };
    ApiResource::from_gvk(&GroupVersionKind::gvk(group_of(kind), version, kind))
}

fn is_cluster_scoped(kind: &str) -> bool {
    kind.ends_with("Definition")
        || matches!(
            kind,
            "BackupRepo"
                | "ComponentVersion"
                | "ClusterRole"
                | "Namespace"
                | "Node"
                | "PersistentVolume"
                | "StorageClass"
        )
}

impl Test {
    fn api(&self, namespace: &str, kind: &str) -> Api<DynamicObject> {
        let resource = resource(kind);
        if is_cluster_scoped(kind) {
            Api::all_with(self.client.clone(), &resource)
        } else {
            Api::namespaced_with(self.client.clone(), namespace, &resource)
        }
    }

    /// Runs `kubectl apply`, with `__NS__` replaced by the test's namespace. Definitions are deleted afterwards.
    pub async fn apply(&self, yaml: &str) -> Result<()> {
        let yaml = yaml.replace("__NS__", &self.namespace);
        let applied = self.kubectl_with_input(&["apply", "--filename=-", "--output=name"], &yaml).await?;
        let is_definition = |line: &&str| {
            ["definition.", "componentversion.", "storageclass.", "backuprepo.", "actionset.", "backuppolicytemplate."]
                .iter()
                .any(|kind| line.contains(kind))
        };
        self.definitions.lock().unwrap().extend(applied.lines().filter(is_definition).map(str::to_owned));
        Ok(())
    }

    pub async fn create(&self, object: Value) -> Result<()> {
        let api = self.api(&self.namespace, object["kind"].as_str().context("the object has no kind")?);
        api.create(&Default::default(), &serde_json::from_value(object)?).await?;
        Ok(())
    }

    /// `kind` is spelt as in a manifest, such as `Pod`.
    pub async fn get(&self, kind: &str, name: &str) -> Result<Value> {
        self.find(kind, name).await?.with_context(|| format!("there is no {kind} {name}"))
    }

    pub async fn find(&self, kind: &str, name: &str) -> Result<Option<Value>> {
        Ok(self.api(&self.namespace, kind).get_opt(name).await?.map(serde_json::to_value).transpose()?)
    }

    /// The objects that match a label selector, in name order. An empty selector matches all.
    pub async fn list(&self, kind: &str, selector: &str) -> Result<Vec<Value>> {
        self.list_in(&self.namespace, kind, selector).await
    }

    pub async fn list_in(&self, namespace: &str, kind: &str, selector: &str) -> Result<Vec<Value>> {
        let objects = self.api(namespace, kind).list(&ListParams::default().labels(selector)).await?;
        Ok(objects.into_iter().map(serde_json::to_value).collect::<Result<_, _>>()?)
    }

    /// The pods of a Cluster, in name order.
    pub async fn pods(&self, cluster: &str) -> Result<Vec<Value>> {
        self.list("Pod", &format!("app.kubernetes.io/instance={cluster}")).await
    }

    /// A JSON merge patch, which replaces lists whole. See [`Self::set`] for one value inside a list.
    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Result<()> {
        self.api(&self.namespace, kind).patch(name, &Default::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    /// Sets the field at a JSON pointer, such as `/spec/componentSpecs/0/replicas`.
    pub async fn set(&self, kind: &str, name: &str, pointer: &str, value: Value) -> Result<()> {
        let patch = serde_json::json!([{"op": "add", "path": pointer, "value": value}]).to_string();
        self.kubectl(&["patch", kind, name, "--type=json", "--patch", &patch]).await.map(drop)
    }

    /// Asks for deletion and does not wait. An object that is gone already is no error.
    pub async fn delete(&self, kind: &str, name: &str) -> Result<()> {
        match self.api(&self.namespace, kind).delete(name, &DeleteParams::background()).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            result => Ok(result.map(drop)?),
        }
    }

    pub async fn secret(&self, name: &str, key: &str) -> Result<String> {
        let secret = Api::<Secret>::namespaced(self.client.clone(), &self.namespace).get(name).await?;
        let value = secret.data.unwrap_or_default().remove(key);
        Ok(String::from_utf8(value.with_context(|| format!("the Secret {name} has no key {key}"))?.0)?)
    }

    /// Runs a command in a container and returns its standard output. Any other exit code than 0 is an error.
    pub async fn exec(&self, pod: &str, container: &str, command: &[&str]) -> Result<String> {
        let run = async {
            let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
            let mut process = pods.exec(pod, command.to_vec(), &AttachParams::default().container(container)).await?;
            let streams = process.stdout().zip(process.stderr()).zip(process.take_status());
            let ((mut out, mut err), status) = streams.context("the streams are missing")?;
            let mut stdout = String::new();
            let mut stderr = String::new();
            tokio::try_join!(out.read_to_string(&mut stdout), err.read_to_string(&mut stderr))?;
            let status = status.await.context("the connection ended early")?;
            let message = status.message.unwrap_or_default();
            ensure!(status.status.as_deref() == Some("Success"), "{message}\n{stdout}{stderr}");
            Ok(stdout)
        };
        let finished = tokio::time::timeout(Duration::from_secs(180), run).await;
        finished.map_err(Into::into).flatten().with_context(|| format!("{command:?} in {pod}"))
    }

    pub async fn pod_ip(&self, pod: &str) -> Result<String> {
        let found = self.get("Pod", pod).await?;
        Ok(found["status"]["podIP"].as_str().with_context(|| format!("the pod {pod} has no address"))?.to_owned())
    }

    /// The full DNS name of a Service, or of a pod given as `POD.HEADLESS-SERVICE`.
    pub fn host(&self, service: &str) -> String {
        format!("{service}.{}.svc.cluster.local", self.namespace)
    }
}
