//! The keys of labels, annotations and finalizers. Those under `kubeblocks.io` keep KubeBlocks' names, because users'
//! scripts already read them.
//!
//! The tables here are the one list of keys. The operator validates keys under `ashlar.dev/` against them, and
//! `docs/reference/annotations.md` is generated from them and their doc comments.

/// Which values a key accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    /// Any text. The code that reads the key may check it further.
    Text,
    /// A boolean, as [`flag`] parses it.
    Flag,
    /// A whole number that is not negative.
    Number,
    /// The name of an object.
    Name,
    /// Names of namespaces separated by commas, or `*`.
    Namespaces,
    Json,
    /// A [`crate::Durability`].
    Durability,
}

/// Who sets a key, and who may rely on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// Users set the key.
    User,
    /// Authors of definitions and ActionSets set the key.
    Author,
    /// Ashlar sets the key, and users may read it.
    Informational,
    /// Ashlar sets and reads the key, and nobody else should.
    Internal,
}

/// One entry in the table of [`label`] or of [`annotation`].
pub struct KeyInfo {
    pub key: &'static str,
    pub audience: Audience,
    pub value_type: ValueType,
    /// The kinds on which the key is allowed, or empty for all. `Topology` stands for the `rabbitmq.com` kinds, and
    /// `ComponentSpec` for the `annotations` of a Cluster's component.
    pub kinds: &'static [&'static str],
    /// The constant's doc comment.
    pub description: &'static str,
}

/// Parses the value of a boolean annotation. Case and surrounding white space do not matter.
pub fn flag(text: &str) -> Option<bool> {
    text.trim().to_ascii_lowercase().parse().ok()
}

/// Declares a constant for each key, grouped by [`Audience`], and the list `ALL` of them. A key without
/// `=> ValueType on [Kinds]` takes any text on any kind.
macro_rules! keys {
    (@value_type) => { super::ValueType::Text };
    (@value_type $value_type:ident) => { super::ValueType::$value_type };
    ($($audience:ident {$(
        $(#[doc = $doc:literal])+
        pub const $name:ident: &str = $key:literal $(=> $value_type:ident on [$($kind:ident),*])?;
    )*})*) => {
        $($($(#[doc = $doc])+ pub const $name: &str = $key;)*)*

        /// Every key of this module. The operator refuses a key under `ashlar.dev/` that is not listed.
        pub const ALL: &[super::KeyInfo] = &[$($(super::KeyInfo {
            key: $name,
            audience: super::Audience::$audience,
            value_type: keys!(@value_type $($value_type)?),
            kinds: &[$($(stringify!($kind)),*)?],
            description: concat!($($doc),+),
        },)*)*];
    };
}

pub mod label {
    /// The value of [`MANAGED_BY`] on everything that the operator creates.
    pub const MANAGER: &str = "kubeblocks";

    keys! {
        User {
            /// On a Parameter, with the value `true`: its parameters are those that a new Cluster starts with.
            pub const INIT_PARAMETERS: &str = "config.kubeblocks.io/init-parameters";
            /// On a Backup, with the value `Retain`: the Backup outlives a Cluster whose `terminationPolicy` is
            /// `WipeOut`.
            pub const BACKUP_PROTECTION: &str = "kubeblocks.io/backup-protection";
            /// `true` on a RabbitmqCluster: changes to its spec are not applied. Its pods are still repaired.
            pub const PAUSE_RECONCILIATION: &str = "rabbitmq.com/pauseReconciliation";
        }

        Informational {
            /// `kubeblocks` on the pods, PVCs, Services and other objects that the operator creates.
            pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
            /// The Cluster's name.
            pub const INSTANCE: &str = "app.kubernetes.io/instance";
            /// The ComponentDefinition's name.
            pub const APP_COMPONENT: &str = "app.kubernetes.io/component";
            /// On the pods and other objects of a RabbitmqCluster: its name.
            pub const APP_NAME: &str = "app.kubernetes.io/name";
            /// `rabbitmq` on the pods and other objects of a RabbitmqCluster.
            pub const PART_OF: &str = "app.kubernetes.io/part-of";
            /// On a Cluster: its ClusterDefinition's name.
            pub const CLUSTER_DEFINITION: &str = "clusterdefinition.kubeblocks.io/name";
            /// On a Component: its ComponentDefinition's name.
            pub const COMPONENT_DEFINITION: &str = "componentdefinition.kubeblocks.io/name";
            /// On a shard's Component: its ShardingDefinition's name.
            pub const SHARDING_DEFINITION: &str = "shardingdefinition.kubeblocks.io/name";
            /// The component's name, without the Cluster's.
            pub const COMPONENT: &str = "apps.kubeblocks.io/component-name";
            /// The sharding's name.
            pub const SHARDING: &str = "apps.kubeblocks.io/sharding-name";
            /// The name of the shard's shard template.
            pub const SHARD_TEMPLATE: &str = "apps.kubeblocks.io/shard-template";
            /// On a pod: `stable`, or `canary` while the pod is kept out of Services.
            pub const RELEASE_PHASE: &str = "apps.kubeblocks.io/release-phase";
            /// The engine's version, with `_` in place of `+`.
            pub const SERVICE_VERSION: &str = "apps.kubeblocks.io/service-version";
            /// On a pod and its PVCs: the pod's name.
            pub const POD: &str = "apps.kubeblocks.io/pod-name";
            /// On a pod and its PVCs: the name of its instance template.
            pub const INSTANCE_TEMPLATE: &str = "apps.kubeblocks.io/instance-template";
            /// On a PVC: the name of its volume claim template.
            pub const CLAIM_TEMPLATE: &str = "apps.kubeblocks.io/vct-name";
            /// On an account's Secret: the account's name.
            pub const ACCOUNT: &str = "apps.kubeblocks.io/system-account";
            /// `true` on a ConfigMap that holds rendered configs or scripts.
            pub const FILE_TEMPLATE: &str = "apps.kubeblocks.io/file-template";
            /// On a pod: its current role, such as `primary`.
            pub const ROLE: &str = "kubeblocks.io/role";
            /// The InstanceSet's name.
            pub const SET: &str = "workloads.kubeblocks.io/instance";
            /// `InstanceSet` on the objects that an InstanceSet creates.
            pub const SET_MANAGED_BY: &str = "workloads.kubeblocks.io/managed-by";
            /// On a pod: the name of its instance template.
            pub const SET_TEMPLATE: &str = "workloads.kubeblocks.io/template-name";
            /// On a pod: a digest of what the pod was made from.
            pub const REVISION: &str = "controller-revision-hash";
            /// On a Cluster: the Rollout that is changing it.
            pub const ROLLOUT: &str = "apps.kubeblocks.io/rollout-name";
            /// On an OpsRequest: its type.
            pub const OPS_TYPE: &str = "operations.kubeblocks.io/ops-type";
            /// On the pod of a custom action: the OpsRequest's name.
            pub const OPS_NAME: &str = "operations.kubeblocks.io/ops-name";
            /// On a Backup: its BackupPolicy's name.
            pub const BACKUP_POLICY: &str = "dataprotection.kubeblocks.io/backup-policy";
            /// On a Backup, and on a volume that holds backups: the BackupRepo's name.
            pub const BACKUP_REPO: &str = "dataprotection.kubeblocks.io/backup-repo-name";
            /// On a scheduled Backup: its BackupSchedule's name.
            pub const BACKUP_SCHEDULE: &str = "dataprotection.kubeblocks.io/backup-schedule";
            /// On a Backup: its type, such as `Full` or `Continuous`.
            pub const BACKUP_TYPE: &str = "dataprotection.kubeblocks.io/backup-type";
            /// On a Backup: the UID of the Cluster that was backed up.
            pub const BACKUP_CLUSTER_UID: &str = "dataprotection.kubeblocks.io/cluster-uid";
            /// `true` on a scheduled Backup.
            pub const AUTOMATIC_BACKUP: &str = "dataprotection.kubeblocks.io/autobackup";
            /// On a pod that runs a step of a backup or a restore, and on its Secret: the UID of the object that it
            /// works for.
            pub const WORKER_OF: &str = "ashlar.dev/worker-of";
            /// On a PVC that keeps a volume which a restore in place has taken from a Cluster: the Cluster's name.
            pub const KEPT_FROM: &str = "ashlar.dev/kept-from";
            /// On the objects of an installation: `operator`, `storage`, or the name of a built-in engine.
            pub const PART: &str = "ashlar.dev/part";
            /// `true` on a User's generated Secret. RabbitMQ's own operator sees only Secrets with this label.
            pub const TOPOLOGY_SECRET: &str = "rabbitmq.com/topology-operator";
            /// On the Exchange, Queues and Bindings of a SuperStream: its name.
            pub const SUPER_STREAM: &str = "rabbitmq.com/super-stream";
            /// On a partition's Queue and Binding: its routing key.
            pub const SUPER_STREAM_KEY: &str = "rabbitmq.com/super-stream-routing-key";
        }

        Internal {
            /// On a pod that RabbitMQ's cluster operator has made: it may stop without waiting for its peers.
            pub const SKIP_STOP_CHECKS: &str = "skipPreStopChecks";
            /// On a pod that restores a PVC: the InstanceSet that the PVC is for.
            pub const RESTORE_TARGET: &str = "ashlar.dev/fills";
        }
    }
}

pub mod annotation {
    keys! {
            User {
                /// Change and repair nothing, except that failover goes on. On the ConfigMap `ashlar-brake` in the
                /// operator's namespace, it pauses everything.
                pub const PAUSED: &str = "ashlar.dev/paused"
    => Flag on [Cluster, ConfigMap, Database, DatabaseUser, Topology];
                /// What a commit waits for in PostgreSQL and MySQL. `Preferred`, the default, waits for a standby while
                /// there is one. `Required` always waits for one, and `Asynchronous` never does. A component's value
                /// overrides the Cluster's.
                pub const DURABILITY: &str = "ashlar.dev/durability" => Durability on [Cluster, ComponentSpec];
                /// Make this pod the primary, even if that loses acknowledged writes. The value is the InstanceSet's
                /// `status.failover.epoch`, so it works only once.
                pub const PROMOTE: &str = "ashlar.dev/promote" => Number on [Pod];
                /// Update this Cluster without waiting for the limit on concurrent updates.
                pub const URGENT: &str = "ashlar.dev/urgent" => Flag on [Cluster];
                /// Update or remove this pod or shard without the actions that prepare for that, such as `switchover`
                /// or
                /// `shardRemove`. Data may be lost.
                pub const SKIP_ACTIONS: &str = "ashlar.dev/skip-actions" => Flag on [Pod, Component, ComponentSpec];
                /// Delete the object without running `preTerminate`.
                pub const SKIP_PRE_TERMINATE: &str = "apps.kubeblocks.io/skip-pre-terminate"
                    => Flag on [Cluster, Component];
                /// The other namespaces whose objects may read or restore from this Secret, ConfigMap,
                /// ServiceDescriptor or Backup. It has no effect on the other kinds.
                pub const ALLOWED_NAMESPACES: &str = "ashlar.dev/allowed-namespaces"
                    => Namespaces on [Secret, ConfigMap, ServiceDescriptor, Backup, BackupRepo, Cluster];
                /// How long the certificates that the operator issues are valid, from `1m` to `3650d`. Defaults to
                /// `365d`. They are renewed after two thirds of that time.
                pub const CERTIFICATE_LIFETIME: &str = "ashlar.dev/certificate-lifetime" => Text on [Cluster];
                /// The parameters that each component starts with, such as `{"redis": {"assignments": {"maxclients":
                /// "500"}}}`.
                pub const INIT_PARAMETERS: &str = "config.kubeblocks.io/init-parameters" => Json on [Cluster];
                /// The components and shardings that run on the host's network, separated by commas.
                pub const HOST_NETWORK: &str = "kubeblocks.io/host-network" => Text on [Cluster];
                /// The shardings, separated by commas, in which the pods of one shard must run on different nodes.
                pub const SHARD_ANTI_AFFINITY: &str = "apps.kubeblocks.io/shard-pod-anti-affinity" => Text on [Cluster];
                /// A new value recreates the pods. A Restart request writes its start time here.
                pub const RESTART: &str = "kubeblocks.io/restart" => Text on [ComponentSpec];
                /// The revision of a password, which an account's `secretRefRevision` must match.
                pub const SECRET_REVISION: &str = "apps.kubeblocks.io/secret-revision" => Text on [Secret];
                /// The OpsRequests that must succeed before this one starts, separated by commas.
                pub const AFTER_OPS: &str = "operations.kubeblocks.io/dependent-on-successful-ops" => Text on [OpsRequest];
                /// Restore a new Cluster, like `spec.restore`. The form is `{"COMPONENT": {"name": "BACKUP"}}`,
                /// optionally with `namespace` and `restoreTime`.
                pub const RESTORE: &str = "kubeblocks.io/restore-from-backup" => Json on [Cluster];
                /// Verify a Backup by restoring it into a temporary Cluster. On a Cluster, it applies to the full
                /// backups of `spec.backup`.
                pub const VERIFY: &str = "ashlar.dev/verify" => Flag on [Cluster, Backup];
                /// Encrypt the Cluster's backups with the key `passphrase` of this Secret.
                pub const BACKUP_PASSPHRASE: &str = "ashlar.dev/backup-passphrase" => Name on [Cluster];
                /// Each new value creates a Backup for every backup that is found in the store. A value that starts
                /// with
                /// `/` limits the search to that directory.
                pub const IMPORT: &str = "ashlar.dev/import" => Text on [BackupRepo];
                /// Use this BackupRepo for policies that name none. Only one may have it.
                pub const DEFAULT_REPO: &str = "dataprotection.kubeblocks.io/is-default-repo" => Flag on [BackupRepo];
                /// Use this policy for Backup requests that name none. The operator sets it on the policies that it
                /// creates.
                pub const DEFAULT_POLICY: &str = "dataprotection.kubeblocks.io/is-default-policy" => Flag on [BackupPolicy];
                /// Stop updating the object from its BackupPolicyTemplate and its Cluster.
                pub const UNSYNCED: &str = "dataprotection.kubeblocks.io/disable-sync-from-template"
                    => Flag on [BackupPolicy, BackupSchedule];
                /// On a broker's cluster or connection Secret: the other namespaces that may declare things in the
                /// broker.
                pub const TOPOLOGY_NAMESPACES: &str = "rabbitmq.com/topology-allowed-namespaces"
                    => Namespaces on [Cluster, RabbitmqCluster, Secret];
                /// The URI of the broker's management API, in place of its Service.
                pub const CONNECTION_URI: &str = "rabbitmq.com/operator-connection-uri"
                    => Text on [Cluster, RabbitmqCluster];
                /// On a broker's cluster or connection Secret: the name in the broker's certificate, if that differs
                /// from its address.
                pub const TLS_SERVER_NAME: &str = "ashlar.dev/tls-server-name"
                    => Text on [Cluster, RabbitmqCluster, Secret];
                /// The RabbitMQ version in the image, such as `4.1.3`, if the image's tag does not give it.
                pub const RABBITMQ_VERSION: &str = "rabbitmq.com/version" => Text on [RabbitmqCluster];
                /// Do not give the pods the default constraint that spreads them over zones.
                pub const NO_DEFAULT_SPREAD: &str = "rabbitmq.com/disable-default-topology-spread-constraints"
                    => Flag on [RabbitmqCluster];
            }

            Author {
                /// With any value, the definition may change while it is in use. That can recreate pods.
                pub const SKIP_IMMUTABLE_CHECK: &str = "apps.kubeblocks.io/skip-immutable-check"
                    => Text on [ComponentDefinition];
                /// The operator chooses the primary and tells each pod's driver its role. Only the drivers `postgresql`
                /// and
                /// `mysql` support this.
                pub const FAILOVER: &str = "ashlar.dev/failover" => Flag on [ComponentDefinition];
                /// The engine takes a new password without a restart.
                pub const RELOADS_CREDENTIALS: &str = "ashlar.dev/reloads-credentials" => Flag on [ComponentDefinition];
                /// The engine takes a new certificate without a restart.
                pub const RELOADS_CERTIFICATES: &str = "ashlar.dev/reloads-certificates" => Flag on [ComponentDefinition];
                /// Replicas with TLS cannot talk to replicas without it, so TLS can be turned on or off only while the
                /// Cluster is stopped.
                pub const TLS_NEEDS_STOP: &str = "ashlar.dev/tls-needs-stop" => Flag on [ComponentDefinition];
                /// The series of versions that each series can be upgraded to, such as `{"1": ["2"], "2": []}`.
                pub const UPGRADE_PATHS: &str = "ashlar.dev/upgrade-paths" => Json on [ComponentDefinition];
                /// How many Clusters of this definition are updated at once. Defaults to 5.
                pub const MAX_CONCURRENT_UPDATES: &str = "ashlar.dev/max-rollouts" => Number on [ComponentDefinition];
                /// Variables that only the image's entrypoint would read, separated by commas. A Cluster that sets one
                /// is refused.
                pub const IGNORED_ENV: &str = "ashlar.dev/ignored-env" => Text on [ComponentDefinition];
                /// The parameters that must stay below the pod's memory limit, each with its unit in bytes, such as
                /// `{"cache_size": 1}`.
                pub const MEMORY_PARAMETERS: &str = "ashlar.dev/memory-parameters" => Json on [ComponentDefinition];
                /// The port on which a built-in engine's agent serves metrics.
                pub const METRICS_PORT: &str = "ashlar.dev/metrics-port" => Number on [ComponentDefinition, InstanceSet];
                /// Restore only a component's first replica. The others copy their data from it.
                pub const RESTORES_ONE: &str = "ashlar.dev/restores-one-replica" => Flag on [ActionSet];
                /// The backups hold all of a Cluster's data, so they may be restored in place. The value lists the
                /// beginnings of the names of other definitions whose components start anew then, such as `[]`.
                pub const RESTORES_IN_PLACE: &str = "ashlar.dev/restores-in-place" => Json on [ActionSet];
                /// The restore step can copy one database into a running Cluster.
                pub const RESTORES_DATABASE: &str = "ashlar.dev/restores-one-database" => Flag on [ActionSet];
                /// A command, as a list of strings, that must succeed in the restored pods for a backup to pass
                /// verification.
                pub const VERIFY_COMMAND: &str = "ashlar.dev/check" => Json on [ActionSet];
                /// On a continuous ActionSet: its own steps also restore the full backup.
                pub const SKIPS_BASE: &str = "dataprotection.kubeblocks.io/skip-base-backup-restore-in-pitr"
                    => Flag on [ActionSet];
            }

            Informational {
                /// What is wrong with the object's other keys under `ashlar.dev/`. A Cluster has the condition
                /// `Misconfigured` instead.
                pub const MISCONFIGURED: &str = "ashlar.dev/misconfigured";
                /// The OpsRequests that have started and not ended.
                pub const OPS_REQUESTS: &str = "kubeblocks.io/ops-request" => Json on [Cluster];
                /// The last OpsRequest that has restored the Cluster in place.
                pub const RESTORED_IN_PLACE: &str = "ashlar.dev/restored-in-place" => Text on [Cluster];
                /// The Cluster as it was when the backup started.
                pub const CLUSTER_SNAPSHOT: &str = "kubeblocks.io/cluster-snapshot" => Json on [Backup];
                /// On a certificate's Secret: when the operator next renews the certificate.
                pub const RENEW_AT: &str = "ashlar.dev/renew-at" => Text on [Secret];
            }

            Internal {
                /// On a Component or InstanceSet: its Cluster's UID.
                pub const CLUSTER_UID: &str = "apps.kubeblocks.io/cluster-uid";
                /// On an OpsRequest: the UID of the request of the group `apps.kubeblocks.io` that it carries out.
                pub const LEGACY_REQUEST: &str = "ashlar.dev/legacy-request";
                /// On a Component and its InstanceSet: when `postProvision` succeeded.
                pub const POST_PROVISION_DONE: &str = "kubeblocks.io/post-provision-done";
                /// On a Component: when `preTerminate` succeeded or was skipped.
                pub const PRE_TERMINATE_DONE: &str = "kubeblocks.io/pre-terminate-done";
                /// On an account's Secret: the account has been created in the engine.
                pub const ACCOUNT_PROVISIONED: &str = "apps.kubeblocks.io/system-account-provisioned";
                /// On an InstanceSet's volume claim template: its `persistentVolumeClaimName`.
                pub const CLAIM_PREFIX: &str = "apps.kubeblocks.io/pvc-name-prefix";
                /// On an instance template that a Rollout has added.
                pub const MADE_BY_ROLLOUT: &str = "apps.kubeblocks.io/instance-template-created-by-rollout";
                /// KubeBlocks keeps this on every Component and InstanceSet that it manages. `ashlar adopt` removes it.
                pub const KUBEBLOCKS_GENERATION: &str = "kubeblocks.io/generation";
                /// KubeBlocks created this object, and `ashlar adopt` has taken it over.
                pub const ADOPTED: &str = "ashlar.dev/adopted" => Text on [Component, InstanceSet, Secret];
                /// On a Vhost or Queue: another Queue that protected its messages was deleted, so this one is deleted
                /// in the broker only if it is empty.
                pub const RETAINED_QUEUES: &str = "ashlar.dev/holds-retained-queues" => Text on [Topology];
                /// The UID of the OpsRequest that created this object.
                pub const REQUEST: &str = "ashlar.dev/request" => Text on [Backup, Cluster];
                /// On a Backup: the `serviceKind` of its engine.
                pub const SERVICE_KIND: &str = "ashlar.dev/service-kind";
                /// On an imported Backup: the UID of the Backup that wrote the files.
                pub const ORIGIN: &str = "ashlar.dev/origin";
                /// The restore request, as JSON. It is on a Component and an InstanceSet while they are restored, and
                /// on a PVC until it is filled.
                pub const RESTORE_REQUEST: &str = "ashlar.dev/restore-order";
                /// On a PVC that was made from a snapshot: a restore has begun to change it.
                pub const RESTORE_STARTED: &str = "ashlar.dev/restore-started";
                /// On a Cluster: what a restore in place needs of its components, as JSON.
                pub const IN_PLACE_RESTORE: &str = "ashlar.dev/in-place-restore";
                /// On a Backup: a restore in place has replaced its Cluster's data since. An archive then ends.
                pub const SUPERSEDED: &str = "ashlar.dev/superseded";
                /// On a VolumeSnapshot: the pod's UID, role and epoch when the snapshot was asked for.
                pub const TAKEN_FROM: &str = "ashlar.dev/taken-from";
                /// On a restored PVC: for which Cluster it was filled, from which Backup and to what time.
                pub const RESTORED_FROM: &str = "ashlar.dev/restored-from";
                /// How release 0.1.0 stored the Backup's `status.retentionPolicy`. It is still read.
                pub const RETENTION_POLICY: &str = "ashlar.dev/retention-policy" => Text on [Backup];
                /// On a PersistentVolume that holds backups: its reclaim policy before the operator set that to
                /// `Retain`.
                pub const RECLAIM_POLICY: &str = "ashlar.dev/reclaim-policy";
                /// How release 0.1.0 stored the BackupSchedule's `spec.merged`. It is still read.
                pub const MERGED_BACKUP: &str = "ashlar.dev/merged-backup";
                /// On a Service: the operator changes it to make Kubernetes update the endpoints.
                pub const RESYNC: &str = "ashlar.dev/resync";
                /// A digest of what the operator last applied to the object.
                pub const APPLIED: &str = "ashlar.dev/applied";
                /// On an account's Secret: a keyed digest of the password that the engine has.
                pub const APPLIED_PASSWORD: &str = "ashlar.dev/applied-password";
                /// On an account's Secret: the bootstrap epoch of the database in which the account was created.
                pub const PROVISIONED_IN: &str = "ashlar.dev/provisioned-in";
                /// On the Secret of a Database or DatabaseUser: its `status.password`, which must change with the
                /// password.
                pub const PASSWORD_STATUS: &str = "ashlar.dev/password-status";
                /// On a pod: a digest of the Cluster's own image, or of the extensions that the image was chosen for.
                pub const IMAGE_FOR: &str = "ashlar.dev/image-for";
                /// On a pod: the content of its `/etc/passwd`.
                pub const PASSWD: &str = "ashlar.dev/passwd";
                /// On a pod: digests of the user's inputs that it was made from.
                pub const INPUTS: &str = "ashlar.dev/inputs";
                /// On a pod: a digest of the registry mirrors and pull secrets that it was made with.
                pub const REGISTRIES: &str = "ashlar.dev/registries";
                /// On the operator's Lease: the namespaces that it watches, separated by commas. Absent if it watches
                /// all.
                pub const WATCHED_NAMESPACES: &str = "ashlar.dev/watched-namespaces";
                /// On a pod: the settings that its running engine has been given.
                pub const RELOADS: &str = "ashlar.dev/reloads";
                /// On a pod and a certificate's Secret: a digest of the certificate. Changing it on the pod makes the
                /// kubelet refresh the mounted files.
                pub const CERTIFICATE: &str = "ashlar.dev/certificate";
                /// On a certificate's Secret: a digest of the names that the certificate is valid for.
                pub const CERTIFIED_NAMES: &str = "ashlar.dev/certified-names";
                /// How release 0.1.0 stored the InstanceSet's `spec.lastGoodParameters`. It is still read.
                pub const LAST_GOOD_PARAMETERS: &str = "ashlar.dev/good-parameters";
                /// How release 0.1.0 stored the InstanceSet's `spec.lastGoodVersion`. It is still read.
                pub const LAST_GOOD_VERSION: &str = "ashlar.dev/proven-version" => Text on [InstanceSet];
                /// On a pod: the version that its role probe printed with the role. The higher version wins an
                /// exclusive role.
                pub const ROLE_VERSION: &str = "ashlar.dev/role-version";
                /// The object's owner is deleting it on purpose. Without this mark a deletion counts as an accident,
                /// and its pods and PVCs stay.
                pub const RETIRED: &str = "ashlar.dev/retired" => Text on [Component, InstanceSet];
                /// On the objects that a Component or InstanceSet left behind when it was deleted by accident: the
                /// Cluster's UID.
                pub const ORPHAN_OF: &str = "ashlar.dev/orphan-of";
                /// On a PVC that was left behind by accident: how far its replica had joined or left.
                pub const MEMBERSHIP: &str = "ashlar.dev/membership";
                /// On a shard's Component, while the shard is being added or removed: how far that has come.
                pub const SHARD_STATE: &str = "ashlar.dev/shard-state";
                /// How release 0.1.0 stored the InstanceSet's `spec.protectClaims`. It is still read.
                pub const PROTECTED: &str = "ashlar.dev/protected" => Text on [InstanceSet];
                /// How release 0.1.0 stored the InstanceSet's `spec.usesServiceAccountToken`. It is still read.
                pub const USES_TOKEN: &str = "ashlar.dev/uses-token";
            }
        }
}

/// The finalizers that the operator adds.
pub mod finalizer {
    pub const CLUSTER: &str = "cluster.kubeblocks.io/finalizer";
    pub const COMPONENT: &str = "component.kubeblocks.io/finalizer";
    pub const INSTANCE_SET: &str = "instanceset.workloads.kubeblocks.io/finalizer";
    pub const CLUSTER_DEFINITION: &str = "clusterdefinition.kubeblocks.io/finalizer";
    pub const COMPONENT_DEFINITION: &str = "componentdefinition.kubeblocks.io/finalizer";
    pub const SHARDING_DEFINITION: &str = "shardingdefinition.kubeblocks.io/finalizer";

    pub const BACKUP: &str = "dataprotection.kubeblocks.io/finalizer";
    /// On an OpsRequest that restores in place.
    pub const OPS_REQUEST: &str = "opsrequest.kubeblocks.io/finalizer";
    /// On a Database or DatabaseUser.
    pub const DATABASE: &str = "databases.ashlar.dev/finalizer";
    pub const RABBITMQ_CLUSTER: &str = "rabbitmqclusters.ashlar.dev/finalizer";
    /// Marks a RabbitmqCluster as that of RabbitMQ's cluster operator, until `ashlar adopt` removes it.
    pub const CLUSTER_OPERATOR: &str = "deletion.finalizers.rabbitmqclusters.rabbitmq.com";

    /// The finalizer of a `rabbitmq.com` kind, by the plural of its name.
    pub fn topology(plural: &str) -> String {
        format!("deletion.finalizers.{plural}.rabbitmq.com")
    }

    /// All finalizers except those of the topology kinds and of other operators.
    pub const ALL: [&str; 10] = [
        CLUSTER,
        COMPONENT,
        INSTANCE_SET,
        CLUSTER_DEFINITION,
        COMPONENT_DEFINITION,
        SHARDING_DEFINITION,
        BACKUP,
        OPS_REQUEST,
        DATABASE,
        RABBITMQ_CLUSTER,
    ];
}

#[cfg(test)]
mod tests {
    use std::{ffi::OsStr, fs, path::PathBuf};

    use super::*;

    #[test]
    fn a_flag_is_true_or_false_in_any_case() {
        let read = ["true", "True", " TRUE\n", "False", "yes", "1", ""].map(flag);
        assert_eq!(read, [Some(true), Some(true), Some(true), Some(false), None, None, None]);
    }

    /// The operator would report an undeclared key on its own objects as misspelt.
    #[test]
    fn no_key_is_used_without_being_declared() {
        let mut open = vec![PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..")];
        let mut uses = 0;
        while let Some(path) = open.pop() {
            // Tests misspell keys on purpose, and the sandbox's own key is on no object that the operator checks.
            if path.file_stem().and_then(OsStr::to_str).is_some_and(|name| name.ends_with("tests") || name == "sandbox")
            {
                continue;
            }
            if path.is_dir() {
                open.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
                continue;
            }
            let text = fs::read_to_string(&path).unwrap_or_default();
            for rest in text.split("#[cfg(test)]").next().unwrap().split("ashlar.dev/").skip(1) {
                let name = rest.split(|c: char| !c.is_ascii_lowercase() && c != '-').next().unwrap();
                let is_declared =
                    label::ALL.iter().chain(annotation::ALL).any(|info| info.key == format!("ashlar.dev/{name}"));
                let is_no_key = name.is_empty() || name == "finalizer" || rest.starts_with("v1");
                assert!(is_declared || is_no_key, "{} uses ashlar.dev/{name}", path.display());
                uses += 1;
            }
        }
        assert!(uses > annotation::ALL.len() / 2, "the test has not found the source files");
    }
}
