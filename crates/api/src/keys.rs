//! Labels, annotations and finalizers. Those under `kubeblocks.io` are the ones that users' scripts already read.

/// What the value of a key is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    /// Any text, or one that its reader checks.
    Text,
    /// What [`flag`] reads.
    Flag,
    /// A whole number that is not negative.
    Number,
    /// The name of an object.
    Name,
    /// Names of namespaces, joined by commas, or `*`.
    Namespaces,
    Json,
    Durability,
}

/// One key of [`label`] or [`annotation`].
pub struct KeyInfo {
    pub key: &'static str,
    pub value_type: ValueType,
    /// The kinds on which it has an effect; empty for all. `Topology` stands for the kinds that declare something in a
    /// broker, and `ComponentSpec` for the `annotations` of a Cluster's component.
    pub kinds: &'static [&'static str],
}

/// The one reading of every annotation that is true or false.
pub fn flag(text: &str) -> Option<bool> {
    text.trim().to_ascii_lowercase().parse().ok()
}

/// A module of constants, with the list `ALL` of them. A key under `ashlar.dev/` that is not in the list is refused.
macro_rules! keys {
    (@takes) => { super::ValueType::Text };
    (@takes $takes:ident) => { super::ValueType::$takes };
    (
        mod $module:ident;
        $($(#[$doc:meta])* pub const $name:ident: &str = $key:literal $(=> $takes:ident on [$($place:ident),*])?;)*
    ) => {
        pub mod $module {
            $($(#[$doc])* pub const $name: &str = $key;)*

            pub const ALL: &[super::KeyInfo] = &[$(super::KeyInfo {
                key: $name,
                value_type: keys!(@takes $($takes)?),
                kinds: &[$($(stringify!($place)),*)?],
            }),*];
        }
    };
}

keys! {
    mod label;

    pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
    /// The value of [`MANAGED_BY`] on everything that the operator makes.
    pub const MANAGER: &str = "kubeblocks";
    /// The Cluster's name.
    pub const INSTANCE: &str = "app.kubernetes.io/instance";
    /// The ComponentDefinition's name.
    pub const APP_COMPONENT: &str = "app.kubernetes.io/component";

    pub const CLUSTER_DEFINITION: &str = "clusterdefinition.kubeblocks.io/name";
    pub const COMPONENT_DEFINITION: &str = "componentdefinition.kubeblocks.io/name";
    pub const SHARDING_DEFINITION: &str = "shardingdefinition.kubeblocks.io/name";

    /// The Component's name without the Cluster's.
    pub const COMPONENT: &str = "apps.kubeblocks.io/component-name";
    pub const SHARDING: &str = "apps.kubeblocks.io/sharding-name";
    pub const SHARD_TEMPLATE: &str = "apps.kubeblocks.io/shard-template";
    pub const RELEASE_PHASE: &str = "apps.kubeblocks.io/release-phase";
    pub const SERVICE_VERSION: &str = "apps.kubeblocks.io/service-version";
    pub const POD: &str = "apps.kubeblocks.io/pod-name";
    pub const INSTANCE_TEMPLATE: &str = "apps.kubeblocks.io/instance-template";
    pub const CLAIM_TEMPLATE: &str = "apps.kubeblocks.io/vct-name";
    pub const ACCOUNT: &str = "apps.kubeblocks.io/system-account";
    pub const FILE_TEMPLATE: &str = "apps.kubeblocks.io/file-template";
    pub const ROLE: &str = "kubeblocks.io/role";

    pub const SET: &str = "workloads.kubeblocks.io/instance";
    pub const SET_MANAGED_BY: &str = "workloads.kubeblocks.io/managed-by";
    pub const SET_TEMPLATE: &str = "workloads.kubeblocks.io/template-name";
    pub const REVISION: &str = "controller-revision-hash";

    /// On a Cluster: the Rollout whose turn it is.
    pub const ROLLOUT: &str = "apps.kubeblocks.io/rollout-name";
    pub const OPS_TYPE: &str = "operations.kubeblocks.io/ops-type";
    pub const OPS_NAME: &str = "operations.kubeblocks.io/ops-name";
    /// On a Parameter: it holds what a new Cluster starts with.
    pub const INIT_PARAMETERS: &str = "config.kubeblocks.io/init-parameters";
    pub const BACKUP_POLICY: &str = "dataprotection.kubeblocks.io/backup-policy";
    pub const BACKUP_REPO: &str = "dataprotection.kubeblocks.io/backup-repo-name";
    pub const BACKUP_SCHEDULE: &str = "dataprotection.kubeblocks.io/backup-schedule";
    pub const BACKUP_TYPE: &str = "dataprotection.kubeblocks.io/backup-type";
    pub const BACKUP_CLUSTER_UID: &str = "dataprotection.kubeblocks.io/cluster-uid";
    pub const AUTOMATIC_BACKUP: &str = "dataprotection.kubeblocks.io/autobackup";
    /// On a Backup, with the value `Retain`: it outlives a Cluster whose policy is WipeOut.
    pub const BACKUP_PROTECTION: &str = "kubeblocks.io/backup-protection";
    /// On a worker's pod and Secret: the UID of the object that it works for.
    pub const WORKER_OF: &str = "ashlar.dev/worker-of";
    /// On a worker that restores a claim: the InstanceSet that the claim is for.
    pub const RESTORE_TARGET: &str = "ashlar.dev/fills";
    /// On what an installation consists of: `operator`, `storage`, or the name of a built-in engine.
    pub const PART: &str = "ashlar.dev/part";
    /// RabbitMQ's own operator sees only the Secrets that have it.
    pub const TOPOLOGY_SECRET: &str = "rabbitmq.com/topology-operator";
    pub const SUPER_STREAM: &str = "rabbitmq.com/super-stream";
    pub const SUPER_STREAM_KEY: &str = "rabbitmq.com/super-stream-routing-key";
}

keys! {
    mod annotation;

    pub const CLUSTER_UID: &str = "apps.kubeblocks.io/cluster-uid";
    pub const POST_PROVISION_DONE: &str = "kubeblocks.io/post-provision-done";
    pub const PRE_TERMINATE_DONE: &str = "kubeblocks.io/pre-terminate-done";
    pub const SKIP_PRE_TERMINATE: &str = "apps.kubeblocks.io/skip-pre-terminate";
    pub const SKIP_IMMUTABLE_CHECK: &str = "apps.kubeblocks.io/skip-immutable-check";
    pub const HOST_NETWORK: &str = "kubeblocks.io/host-network";
    pub const RESTART: &str = "kubeblocks.io/restart";
    pub const RESTORE: &str = "kubeblocks.io/restore-from-backup";
    pub const SECRET_REVISION: &str = "apps.kubeblocks.io/secret-revision";
    pub const ACCOUNT_PROVISIONED: &str = "apps.kubeblocks.io/system-account-provisioned";
    pub const SHARD_ANTI_AFFINITY: &str = "apps.kubeblocks.io/shard-pod-anti-affinity";
    pub const CLAIM_PREFIX: &str = "apps.kubeblocks.io/pvc-name-prefix";
    /// On an instance template.
    pub const MADE_BY_ROLLOUT: &str = "apps.kubeblocks.io/instance-template-created-by-rollout";
    /// KubeBlocks keeps it on every Component and InstanceSet that it manages. `ashlar adopt` removes it.
    pub const KUBEBLOCKS_GENERATION: &str = "kubeblocks.io/generation";

    /// On a Component, an InstanceSet or a certificate's Secret: KubeBlocks made it.
    pub const ADOPTED: &str = "ashlar.dev/adopted" => Text on [Component, InstanceSet, Secret];
    /// On a Secret: the other namespaces whose Clusters may read it, joined by commas, or `*`.
    pub const ALLOWED_NAMESPACES: &str = "ashlar.dev/allowed-namespaces" => Namespaces
        on [Secret, ConfigMap, ServiceDescriptor, Backup, BackupRepo, Cluster];
    /// On a ComponentDefinition: its engine takes a new password without a restart.
    pub const RELOADS_CREDENTIALS: &str = "ashlar.dev/reloads-credentials" => Flag on [ComponentDefinition];
    /// On a ComponentDefinition: its engine takes a new certificate without a restart.
    pub const RELOADS_CERTIFICATES: &str = "ashlar.dev/reloads-certificates" => Flag on [ComponentDefinition];
    /// On a ComponentDefinition: members with TLS cannot talk to members without.
    pub const TLS_NEEDS_STOP: &str = "ashlar.dev/tls-needs-stop" => Flag on [ComponentDefinition];
    /// On a ComponentDefinition: its driver takes orders, and the operator decides who leads.
    pub const FAILOVER: &str = "ashlar.dev/failover" => Flag on [ComponentDefinition];
    /// On a Cluster or one of its members: a [`crate::Durability`].
    pub const DURABILITY: &str = "ashlar.dev/durability" => Durability on [Cluster, ComponentSpec];
    /// On a pod: make it the primary whatever that loses. The value is the epoch, so it works once.
    pub const PROMOTE: &str = "ashlar.dev/promote" => Number on [Pod];
    /// On a ComponentDefinition: the series that each series of versions can be upgraded to, as JSON.
    pub const UPGRADE_PATHS: &str = "ashlar.dev/upgrade-paths" => Json on [ComponentDefinition];
    /// On a ComponentDefinition: how many of its Clusters are updated at once.
    pub const MAX_CONCURRENT_UPDATES: &str = "ashlar.dev/max-rollouts" => Number on [ComponentDefinition];
    /// On a ComponentDefinition: variables that only the image's entrypoint would read, joined by commas.
    pub const IGNORED_ENV: &str = "ashlar.dev/ignored-env" => Text on [ComponentDefinition];
    /// On a ComponentDefinition: the parameters that must fit into a pod's memory, each with its unit in bytes, as JSON.
    pub const MEMORY_PARAMETERS: &str = "ashlar.dev/memory-parameters" => Json on [ComponentDefinition];
    /// On a Cluster: its updates wait for no other Cluster's.
    pub const URGENT: &str = "ashlar.dev/urgent" => Flag on [Cluster];
    /// On a Cluster: how long the certificates that we issue are valid.
    pub const CERTIFICATE_LIFETIME: &str = "ashlar.dev/certificate-lifetime" => Text on [Cluster];
    /// On a Cluster: the parameters that each member starts with, as JSON.
    pub const INIT_PARAMETERS: &str = "config.kubeblocks.io/init-parameters";
    /// On a Cluster or topology object, or on the ConfigMap [`crate::names::PAUSE`] for all of them: change and repair nothing.
    pub const PAUSED: &str = "ashlar.dev/paused" => Flag on [Cluster, ConfigMap, Topology];
    /// On a pod or a shard's Component: let it go without the actions that would prepare for that.
    pub const SKIP_ACTIONS: &str = "ashlar.dev/skip-actions" => Flag on [Pod, Component, ComponentSpec];

    /// On a broker's cluster or connection Secret: the other namespaces that may declare things in it, or `*`.
    pub const TOPOLOGY_NAMESPACES: &str = "rabbitmq.com/topology-allowed-namespaces";
    /// On a broker's cluster: its management API, in place of its Service.
    pub const CONNECTION_URI: &str = "rabbitmq.com/operator-connection-uri";
    /// On a broker's cluster or connection Secret: the name in its certificate, if that is not its address.
    pub const TLS_SERVER_NAME: &str = "ashlar.dev/tls-server-name" => Text on [Cluster, RabbitmqCluster, Secret];
    /// On a Vhost or Queue: a Queue that protected its messages has gone, so it is deleted in the broker only if empty.
    pub const RETAINED_QUEUES: &str = "ashlar.dev/holds-retained-queues" => Text on [Topology];

    /// On a Cluster: the OpsRequests whose turn it is, as JSON.
    pub const OPS_REQUESTS: &str = "kubeblocks.io/ops-request";
    /// On a Backup or a Cluster that an OpsRequest has made: the request's UID.
    pub const REQUEST: &str = "ashlar.dev/request" => Text on [Backup, Cluster];
    /// On an OpsRequest: others that must succeed first, joined by commas.
    pub const AFTER_OPS: &str = "operations.kubeblocks.io/dependent-on-successful-ops";

    pub const DEFAULT_REPO: &str = "dataprotection.kubeblocks.io/is-default-repo";
    pub const DEFAULT_POLICY: &str = "dataprotection.kubeblocks.io/is-default-policy";
    /// On a BackupPolicy or BackupSchedule: it no longer follows its template.
    pub const UNSYNCED: &str = "dataprotection.kubeblocks.io/disable-sync-from-template";
    /// On the ActionSet of a log: its own step restores the full backup too.
    pub const SKIPS_BASE: &str = "dataprotection.kubeblocks.io/skip-base-backup-restore-in-pitr";
    /// On a Backup: its Cluster, as JSON.
    pub const CLUSTER_SNAPSHOT: &str = "kubeblocks.io/cluster-snapshot";
    /// On a Backup: the `serviceKind` of its engine.
    pub const SERVICE_KIND: &str = "ashlar.dev/service-kind";
    /// On a Backup that was imported: the UID of the one that wrote the files.
    pub const ORIGIN: &str = "ashlar.dev/origin";
    /// On a Backup, or on a Cluster for those of its `spec.backup`: prove it by restoring it.
    pub const VERIFY: &str = "ashlar.dev/verify" => Flag on [Cluster, Backup];
    /// On a Cluster: the Secret whose key `passphrase` encrypts its backups.
    pub const BACKUP_PASSPHRASE: &str = "ashlar.dev/backup-passphrase" => Name on [Cluster];
    /// On a BackupRepo: each new value makes a Backup of whatever is described in the store.
    pub const IMPORT: &str = "ashlar.dev/import" => Text on [BackupRepo];
    /// On an ActionSet: only a member's first pod is restored, and the others copy from it.
    pub const RESTORES_ONE: &str = "ashlar.dev/restores-one-replica" => Flag on [ActionSet];
    /// On an ActionSet: a command, as JSON, that must succeed in a pod before a backup counts as proven.
    pub const VERIFY_COMMAND: &str = "ashlar.dev/check" => Json on [ActionSet];
    /// On a Component or InstanceSet that is being restored, and on a claim until it is filled: from what, as JSON.
    pub const RESTORE_REQUEST: &str = "ashlar.dev/restore-order";
    /// On a claim that has been filled: for which Cluster, from which Backup and to what time.
    pub const RESTORED_FROM: &str = "ashlar.dev/restored-from";
    /// On a Backup: the `retentionPolicy` that counts once its BackupPolicy is gone.
    pub const RETENTION_POLICY: &str = "ashlar.dev/retention-policy" => Text on [Backup];
    /// On a PersistentVolume that holds backups: the reclaim policy that it had before it was retained.
    pub const RECLAIM_POLICY: &str = "ashlar.dev/reclaim-policy";
    /// On a BackupSchedule: the `spec.backup` that was last merged into it, as JSON.
    pub const MERGED_BACKUP: &str = "ashlar.dev/merged-backup";

    /// On a Service. It is changed to make Kubernetes update the endpoints.
    pub const RESYNC: &str = "ashlar.dev/resync";
    /// On an object of ours: what is wrong with its other keys under `ashlar.dev/`.
    pub const MISCONFIGURED: &str = "ashlar.dev/misconfigured";
    /// A digest of what was last applied.
    pub const APPLIED: &str = "ashlar.dev/applied";
    /// On an account's Secret: a keyed digest of the password that the engine has.
    pub const APPLIED_PASSWORD: &str = "ashlar.dev/applied-password";
    /// On an account's Secret: which founding of the database it was created in.
    pub const PROVISIONED_IN: &str = "ashlar.dev/provisioned-in";
    /// On a pod: digests of the user's inputs that it was made from.
    pub const INPUTS: &str = "ashlar.dev/inputs";
    /// On a pod: a digest of the mirrors and pull secrets that it was made with.
    pub const REGISTRIES: &str = "ashlar.dev/registries";
    /// On the operator's lease: the namespaces that it watches, with commas between them. Absent for all.
    pub const WATCHED_NAMESPACES: &str = "ashlar.dev/watched-namespaces";
    /// On a pod: the settings that its engine has been told.
    pub const RELOADS: &str = "ashlar.dev/reloads";
    /// On a pod: a digest of its certificate. Any change to a pod makes the kubelet refresh its files.
    pub const CERTIFICATE: &str = "ashlar.dev/certificate";
    /// On a certificate's Secret: a digest of the names that it is valid for.
    pub const CERTIFIED_NAMES: &str = "ashlar.dev/certified-names";
    /// On an InstanceSet: a copy of the last good settings, in case their ComponentParameter is deleted.
    pub const LAST_GOOD_PARAMETERS: &str = "ashlar.dev/good-parameters";
    /// On an InstanceSet: the last version that all of its pods ran.
    pub const LAST_GOOD_VERSION: &str = "ashlar.dev/proven-version" => Text on [InstanceSet];
    /// On a pod: the version that came with its role.
    pub const ROLE_VERSION: &str = "ashlar.dev/role-version";
    /// On a certificate's Secret: when it is next renewed.
    pub const RENEW_AT: &str = "ashlar.dev/renew-at" => Text on [Secret];
    /// On a Component or InstanceSet: its owner has let it go, so its deletion is no accident.
    pub const RETIRED: &str = "ashlar.dev/retired" => Text on [Component, InstanceSet];
    /// On what a Component or InstanceSet left behind when it was deleted by accident: the Cluster's UID.
    pub const ORPHAN_OF: &str = "ashlar.dev/orphan-of";
    /// Beside [`ORPHAN_OF`]: how far the claim's pod had joined or left.
    pub const MEMBERSHIP: &str = "ashlar.dev/membership";
    /// On a shard's Component, while it joins or leaves.
    pub const SHARD_STATE: &str = "ashlar.dev/shard-state";
    /// On an InstanceSet: its claims get no owner, so that no cascade can reach them.
    pub const PROTECTED: &str = "ashlar.dev/protected" => Text on [InstanceSet];
    /// On a definition whose driver has metrics, and on its InstanceSets: where the agent serves them.
    pub const METRICS_PORT: &str = "ashlar.dev/metrics-port" => Number on [ComponentDefinition, InstanceSet];
    /// On an InstanceSet: its pods need their ServiceAccount's token.
    pub const USES_TOKEN: &str = "ashlar.dev/uses-token";
}

pub mod finalizer {
    pub const CLUSTER: &str = "cluster.kubeblocks.io/finalizer";
    pub const COMPONENT: &str = "component.kubeblocks.io/finalizer";
    pub const INSTANCE_SET: &str = "instanceset.workloads.kubeblocks.io/finalizer";
    pub const CLUSTER_DEFINITION: &str = "clusterdefinition.kubeblocks.io/finalizer";
    pub const COMPONENT_DEFINITION: &str = "componentdefinition.kubeblocks.io/finalizer";
    pub const SHARDING_DEFINITION: &str = "shardingdefinition.kubeblocks.io/finalizer";

    pub const BACKUP: &str = "dataprotection.kubeblocks.io/finalizer";

    pub fn topology(plural: &str) -> String {
        format!("deletion.finalizers.{plural}.rabbitmq.com")
    }

    /// Those of Clusters, definitions and backups.
    pub const ALL: [&str; 7] =
        [CLUSTER, COMPONENT, INSTANCE_SET, CLUSTER_DEFINITION, COMPONENT_DEFINITION, SHARDING_DEFINITION, BACKUP];
}

#[cfg(test)]
mod tests {
    use std::{fs, path::PathBuf};

    use super::*;

    #[test]
    fn a_flag_is_true_or_false_in_any_case() {
        let read = ["true", "True", " TRUE\n", "False", "yes", "1", ""].map(flag);
        assert_eq!(read, [Some(true), Some(true), Some(true), Some(false), None, None, None]);
    }

    /// The operator would take such a key on its own objects for a misspelt one.
    #[test]
    fn no_key_is_used_without_being_declared() {
        let folder = |name: &str| PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src");
        let mut open = Vec::from(["engines", "operator", "planner"].map(folder));
        while let Some(path) = open.pop() {
            if path.is_dir() {
                open.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
                continue;
            }
            let text = fs::read_to_string(&path).unwrap_or_default();
            for rest in text.split("#[cfg(test)]").next().unwrap().split("ashlar.dev/").skip(1) {
                let name = rest.split(|c: char| !c.is_ascii_lowercase() && c != '-').next().unwrap();
                let is_declared =
                    label::ALL.iter().chain(annotation::ALL).any(|it| it.key == format!("ashlar.dev/{name}"));
                assert!(is_declared || name.is_empty(), "{} uses ashlar.dev/{name}", path.display());
            }
        }
    }
}
