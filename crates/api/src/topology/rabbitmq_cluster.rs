//! RabbitmqCluster, the kind of RabbitMQ's own cluster operator. Ashlar runs each through a Cluster of the same name.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Affinity, LocalObjectReference, ResourceRequirements, ServiceSpec, Toleration},
    apimachinery::pkg::{
        api::resource::Quantity,
        apis::meta::v1::{Condition, LabelSelector},
        util::intstr::IntOrString,
    },
};
use serde_json::{Value, json};

use super::LocalName;
use crate::{
    ClusterBackup, ClusterRestore, InstanceUpdateType, PodManagementPolicy, PodTemplate, RetentionPolicy, ServiceType,
    SetClaimTemplate, Wait,
};

/// The value of `status.operator`.
pub(crate) const OPERATOR: &str = "Ashlar";

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "RabbitmqCluster", namespaced)]
    #[kube(status = "RabbitmqClusterStatus", shortname = "rmq", category = "rabbitmq")]
    #[kube(doc = "A RabbitMQ broker. The operator runs it through a Cluster of the same name.")]
    #[kube(printcolumn = r#"{"name": "AllReplicasReady", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"AllReplicasReady\")].status"}"#)]
    #[kube(printcolumn = r#"{"name": "ReconcileSuccess", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"ReconcileSuccess\")].status"}"#)]
    pub struct RabbitmqClusterSpec {
        /// The pods' affinity.
        pub affinity: Option<Affinity>,
        /// Enable the stable feature flags of a new version once all nodes run it. That cannot be undone.
        pub auto_enable_all_feature_flags: bool,
        /// Schedules backups of the broker's definitions, with the method `definitions`. Only Ashlar has this field.
        pub backup: Option<ClusterBackup>,
        /// Stored, but Ashlar does not act on it. A node starts as soon as its name resolves.
        pub delay_start_seconds: Option<i32>,
        /// The RabbitMQ image. Its tag, or else the annotation `rabbitmq.com/version`, gives the version. Defaults to the
        /// official image of the default version at creation, which then stays.
        pub image: String,
        /// The Secrets with which the image is pulled.
        pub image_pull_secrets: Vec<LocalObjectReference>,
        /// Changes to the pods, the volumes and the Service.
        pub r#override: Option<RabbitmqOverride>,
        /// Each node's data volume.
        pub persistence: Option<RabbitmqPersistence>,
        /// RabbitMQ's own settings.
        pub rabbitmq: Option<RabbitmqConfig>,
        /// The number of nodes. Defaults to 1. Lowering it moves the queues off the leaving nodes first. 0 stops the
        /// broker and keeps its volumes.
        #[schemars(range(min = 0))]
        pub replicas: Option<i32>,
        /// The CPU and memory of the container `rabbitmq`. Defaults to a request of 1 CPU, a limit of 2, and 2Gi.
        pub resources: Option<ResourceRequirements>,
        /// Fills a new broker with the definitions in a Backup of a RabbitmqCluster. Only Ashlar has this field.
        pub restore: Option<ClusterRestore>,
        /// Where the default user comes from, in place of the Secret `NAME-default-user`.
        pub secret_backend: Option<RabbitmqSecretBackend>,
        /// The Service through which clients connect.
        pub service: Option<RabbitmqService>,
        /// Do not spread the queues' leaders over the nodes after an update.
        pub skip_post_deploy_steps: bool,
        /// How long a pod may take to stop. Defaults to 60.
        #[schemars(range(min = 0))]
        pub termination_grace_period_seconds: Option<i64>,
        /// Serve TLS with your own certificate.
        pub tls: Option<RabbitmqTls>,
        /// The taints that the pods tolerate.
        pub tolerations: Vec<Toleration>,
    }

    pub struct RabbitmqConfig {
        /// Lines of `rabbitmq.conf`, which override the defaults. A change restarts the pods one by one.
        #[schemars(length(max = 100_000))]
        pub additional_config: String,
        /// Plugins to enable besides management and Prometheus. The Service gets their ports.
        #[schemars(length(max = 100))]
        pub additional_plugins: Vec<String>,
        /// The file `advanced.config`.
        #[schemars(length(max = 100_000))]
        pub advanced_config: String,
        /// The file `rabbitmq-env.conf`. It must hold no command substitution.
        #[schemars(length(max = 100_000))]
        pub env_config: String,
        /// The file `/etc/rabbitmq/erl_inetrc`.
        #[schemars(length(max = 2000))]
        pub erlang_inet_config: String,
    }

    pub struct RabbitmqPersistence {
        /// The volume that stands in for a PVC while `storage` is 0.
        pub empty_dir: Option<RabbitmqEmptyDir>,
        /// The size of each PVC, which can only grow. Defaults to 10Gi. With 0, a pod's data is lost with the pod.
        pub storage: Option<Quantity>,
        /// The StorageClass of new PVCs. Defaults to the default class.
        pub storage_class_name: Option<String>,
    }

    pub struct RabbitmqEmptyDir {
        /// `Memory` for a volume in RAM. Defaults to the node's disk.
        pub medium: String,
        /// The most that the volume may hold.
        pub size_limit: Option<Quantity>,
    }

    pub struct RabbitmqService {
        /// Annotations to add to the Service.
        pub annotations: BTreeMap<String, String>,
        /// `SingleStack`, `PreferDualStack` or `RequireDualStack`. It also applies to the headless Service.
        pub ip_family_policy: Option<String>,
        /// Labels to add to the Service.
        pub labels: BTreeMap<String, String>,
        /// The Service's type. Defaults to `ClusterIP`.
        pub r#type: Option<ServiceType>,
    }

    pub struct RabbitmqSecretBackend {
        /// A Secret of your own, whose key `default_user.conf` sets `default_user` and `default_pass`.
        pub external_secret: Option<LocalName>,
        /// Have Vault's agent injector give the pods their default user, their certificate, or both.
        pub vault: Option<RabbitmqVault>,
    }

    pub struct RabbitmqVault {
        /// Annotations for the injector, which override those that the operator sets on the pods.
        pub annotations: BTreeMap<String, String>,
        /// The path of a version 2 key-value secret with `username` and `password`.
        pub default_user_path: String,
        /// Stored, but Ashlar does not act on it. The pod's agent applies a new password itself.
        pub default_user_updater_image: Option<String>,
        /// The Vault role that the ServiceAccount `NAME-server` may take.
        pub role: String,
        /// Have Vault issue the certificate.
        pub tls: Option<RabbitmqVaultTls>,
    }

    pub struct RabbitmqVaultTls {
        /// Further DNS names for the certificate, separated by commas. The pods' names are always included.
        pub alt_names: String,
        /// The certificate's common name. Defaults to `NAME.NAMESPACE.svc`.
        pub common_name: String,
        /// IP addresses for the certificate, separated by commas.
        pub ip_sans: String,
        /// The path at which the PKI engine issues certificates, such as `pki/issue/rabbitmq`.
        pub pki_issuer_path: String,
        /// The path of the CA certificate that clients are verified with. Defaults to the issuing CA.
        pub pki_root_path: String,
    }

    pub struct RabbitmqTls {
        /// A Secret with the key `ca.crt`. With it, the broker verifies the certificates that clients show.
        pub ca_secret_name: String,
        /// Close all ports without TLS, including those of plugins.
        #[serde(rename = "disableNonTLSListeners")]
        pub is_required: bool,
        /// A Secret with the keys `tls.crt` and `tls.key`. A renewed certificate needs no restart.
        pub secret_name: String,
    }

    pub struct RabbitmqOverride {
        /// Merged into the Service through which clients connect.
        pub service: Option<ServicePatch>,
        /// Changes to the pods and their PVCs. There is no StatefulSet, so some of its fields have no effect.
        pub stateful_set: Option<StatefulSetPatch>,
    }

    pub struct MetadataPatch {
        /// Annotations to add.
        pub annotations: BTreeMap<String, String>,
        /// Labels to add.
        pub labels: BTreeMap<String, String>,
    }

    pub struct ServicePatch {
        /// The Service's labels and annotations.
        pub metadata: Option<MetadataPatch>,
        /// Fields of the Service's spec. Ports are merged by their numbers.
        pub spec: Option<ServiceSpec>,
    }

    pub struct StatefulSetPatch {
        /// Stored, but Ashlar does not act on it.
        pub metadata: Option<MetadataPatch>,
        /// The pods and their PVCs.
        pub spec: Option<StatefulSetSpecPatch>,
    }

    pub struct StatefulSetSpecPatch {
        /// Stored, but Ashlar does not act on it. An update waits until a node's queues have caught up.
        pub min_ready_seconds: Option<i32>,
        /// Whether PVCs are kept after a scale-in and after deletion. By default they are deleted.
        pub persistent_volume_claim_retention_policy: Option<RetentionPolicy>,
        /// Stored, but Ashlar does not act on it. The pods always start in parallel.
        pub pod_management_policy: Option<PodManagementPolicy>,
        /// Overrides `spec.replicas`.
        #[schemars(range(min = 0))]
        pub replicas: Option<i32>,
        /// Stored, but Ashlar does not act on it.
        pub selector: Option<LabelSelector>,
        /// Stored, but Ashlar does not act on it. The headless Service is always `NAME-nodes`.
        pub service_name: String,
        /// Merged into the pods, as a Cluster's `podSpec` is.
        pub template: Option<PodTemplate>,
        /// Whether pods are updated automatically, and which.
        pub update_strategy: Option<StatefulSetUpdate>,
        /// The PVCs of each pod, in place of the default one. One must be named `persistence`.
        pub volume_claim_templates: Vec<SetClaimTemplate>,
    }

    pub struct StatefulSetUpdate {
        /// Limits on a rolling update.
        pub rolling_update: Option<StatefulSetRollingUpdate>,
        /// Who triggers a pod's update. Defaults to `RollingUpdate`.
        pub r#type: Option<InstanceUpdateType>,
    }

    pub struct StatefulSetRollingUpdate {
        /// Stored, but Ashlar does not act on it. One pod is updated at a time.
        pub max_unavailable: Option<IntOrString>,
        /// Pods with a lower ordinal are not updated.
        pub partition: Option<i32>,
    }

    pub struct RabbitmqClusterStatus {
        /// The Secret with the default user, as the Service Binding specification reads it. Absent with Vault's user.
        pub binding: Option<LocalName>,
        /// `Ready`, `AllReplicasReady`, `ClusterAvailable`, `NoWarnings` and `ReconcileSuccess`. Where they apply, also
        /// `FieldsIgnored`, `Misconfigured` and `Notice`.
        pub conditions: Vec<Condition>,
        /// Where clients find the broker and its default user. Absent with Vault's user.
        pub default_user: Option<RabbitmqDefaultUser>,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// Always `Ashlar`. Only Ashlar's CRD has this field, so its absence shows that another operator runs the broker.
        pub operator: String,
        /// Why the broker is not ready, with the root cause first.
        pub waits: Vec<Wait>,
    }

    pub struct RabbitmqDefaultUser {
        /// The Secret with the default user.
        pub secret_reference: Option<RabbitmqSecretReference>,
        /// The Service through which clients connect.
        pub service_reference: Option<RabbitmqServiceReference>,
    }

    pub struct RabbitmqSecretReference {
        /// The keys that hold `username` and `password`.
        pub keys: BTreeMap<String, String>,
        /// The Secret's name.
        pub name: String,
        /// The Secret's namespace.
        pub namespace: String,
    }

    pub struct RabbitmqServiceReference {
        /// The Service's name.
        pub name: String,
        /// The Service's namespace.
        pub namespace: String,
    }
}

impl RabbitmqCluster {
    /// Whether the object was read through Ashlar's CRD, and not through that of RabbitMQ's cluster operator.
    pub fn has_own_crd(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.operator == OPERATOR)
    }

    /// Fills in what the API server would, by the defaults of Ashlar's CRD.
    pub fn fill_defaults(object: &mut Value) {
        if object["spec"].is_null() {
            object["spec"] = json!({});
        }
        object["status"]["operator"] = OPERATOR.into();
    }
}

impl RabbitmqClusterSpec {
    pub fn stateful_set(&self) -> Option<&StatefulSetSpecPatch> {
        self.r#override.as_ref()?.stateful_set.as_ref()?.spec.as_ref()
    }

    pub fn node_count(&self) -> i32 {
        self.stateful_set().and_then(|set| set.replicas).or(self.replicas).unwrap_or(1)
    }

    pub fn vault(&self) -> Option<&RabbitmqVault> {
        self.secret_backend.as_ref()?.vault.as_ref()
    }
}
