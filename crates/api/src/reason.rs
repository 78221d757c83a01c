//! Every reason for which the operator can wait. The table in `docs/troubleshooting.md` is generated from this list.

/// What all waits of one reason have in common.
pub struct ReasonInfo {
    /// The order in which waits are listed. A lower number is nearer the root cause.
    pub depth: u8,
    /// A wait that lasts longer is overdue.
    pub normal_seconds: u16,
    pub meaning: &'static str,
    /// What to do, for a wait that has no remedy of its own.
    pub advice: &'static str,
}

macro_rules! reasons {
    ($($name:ident, $depth:literal, $seconds:literal, $meaning:literal, $advice:literal;)*) => {
        api_enums! {
            /// Why the operator waits. New releases add reasons.
            #[derive(Default, PartialOrd, Ord, Hash)]
            pub enum Reason {
                $($name,)*
                #[default]
                #[serde(other)]
                Unknown,
            }
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name,)* Self::Unknown];

            pub fn info(self) -> ReasonInfo {
                let (depth, normal_seconds, meaning, advice) = match self {
                    $(Self::$name => ($depth, $seconds, $meaning, $advice),)*
                    Self::Unknown => (9, 300, "A newer operator gave a reason that this program does not know.", "Read the message."),
                };
                ReasonInfo { depth, normal_seconds, meaning, advice }
            }
        }
    };
}

// Each entry has the name, the depth, the normal duration in seconds, the meaning and the advice.
reasons! {
    Paused, 0, 3600,
        "The object, or all of Ashlar, is paused, so nothing is changed or repaired.",
        "Run `ashlar resume`.";
    NoOperator, 0, 0,
        "No operator holds the leader lease. Only `ashlar why` reports this reason.",
        "Look at the pods of the Deployment `ashlar-operator`.";
    NotAdopted, 0, 0,
        "KubeBlocks or RabbitMQ's cluster operator has written the objects, so Ashlar leaves them alone.",
        "Run `ashlar adopt`, or take the namespace out of `watchNamespaces`.";
    InvalidSpec, 1, 0,
        "The object's spec is invalid.",
        "Correct the field. `ashlar check` finds such mistakes before they are applied.";
    Unsupported, 1, 0,
        "The object needs a feature that Ashlar lacks.",
        "Remove the field.";
    NotAllowed, 1, 0,
        "A Secret, Backup, Cluster or other object in another namespace does not exist, or does not allow this namespace to use it.",
        "Annotate that object with `ashlar.dev/allowed-namespaces`, or a broker with `rabbitmq.com/topology-allowed-namespaces`. For a Database, list its namespace in the Cluster's `databaseNamespaces`. For a secret in Vault, set `ashlar.dev/allowed-namespaces` in its custom metadata.";
    Conflict, 1, 0,
        "An older object declares the same thing in the broker differently, or the change would lock the operator out of the broker. Or a database or login exists already, and is not this object's.",
        "Make the two objects agree, or delete one. For a database or login, choose another name or set `adopt`.";
    NameTaken, 1, 0,
        "An object with a name that the Cluster needs already exists, and belongs to something else.",
        "Delete that object, or give the Cluster another name.";
    DeletionBlocked, 1, 0,
        "The object was deleted, but `DoNotTerminate` protects the Cluster, or `deleteIfEmpty` or `deleteIfUnused` protects a queue.",
        "Change `terminationPolicy`, drain the queue or unset that field. Until then the Cluster or queue keeps running.";
    DefinitionUnavailable, 1, 0,
        "A definition is invalid, or was changed while in use.",
        "Correct the definition. Clusters that use it keep running and are repaired.";
    ReferenceCycle, 1, 0,
        "Components wait for each other, through `serviceRefs`, vars or the topology's order.",
        "Remove one of the dependencies that the message lists.";
    Forbidden, 2, 0,
        "The operator lacks a permission.",
        "Restore the operator's ClusterRole.";
    WriteRefused, 2, 30,
        "The API server refuses a write, because of a quota, Pod Security, a webhook or validation.",
        "Remove the cause that the message quotes.";
    BrokerRefused, 2, 0,
        "RabbitMQ refuses a request: a bad value, a limit, a missing plugin or a missing permission.",
        "Remove the cause that the message quotes. The request is repeated.";
    VaultRefused, 2, 0,
        "Vault refuses to read a path: the operator's role may not read it, or it is not that of a KV version 2 secret.",
        "Correct the path, or the role's policy. The request is repeated.";
    BrokerDiffers, 2, 0,
        "A queue or exchange exists with other settings, which RabbitMQ cannot change.",
        "Drain the queue or exchange and delete it in the broker, or declare it with the settings that it has.";
    EngineRefused, 2, 30,
        "The engine refuses a statement for a Database or DatabaseUser.",
        "Remove the cause that the message quotes. The statement is repeated.";
    ImageRefused, 2, 0,
        "A new image has another series than `serviceVersion`, or lacks an extension, a library or a locale that the data needs. The pods keep their image.",
        "Name another image, or put the earlier one back.";
    TemplateFailed, 2, 0,
        "A config, a script or a var's expression cannot be rendered.",
        "Correct the template at the line that the message gives.";
    RevisionMismatch, 2, 30,
        "An account's `secretRefRevision` differs from its Secret's revision.",
        "Set `secretRefRevision` to the Secret's revision, or leave it out to follow the Secret.";
    LastCopy, 3, 0,
        "A stop, restart or scale-in would lose the only copy of some data: a pod's PVC is being deleted, or its data is not on a PVC.",
        "Take a backup or add a replica, as the remedy says. Then delete the pod yourself.";
    FailoverBlocked, 3, 30,
        "There is no primary, and promoting a replica could lose acknowledged writes.",
        "Bring back the pods that the message names, or give those writes up as the remedy says.";
    RepositoryUnusable, 3, 30,
        "A BackupRepo's store cannot be reached, refuses the credentials, or does not return what was written.",
        "Correct the BackupRepo or its Secret. The check is repeated every minute.";
    BackupFailed, 3, 0,
        "A backup has failed, was skipped, is damaged, failed its verification, or may lack the last commits.",
        "Remove the cause that the message quotes, and take another backup.";
    RestoreFailed, 3, 0,
        "A backup could not be restored: it is damaged, the passphrase is wrong, or a step has failed.",
        "Remove the cause and delete the Restore to try again, or restore another backup.";
    OutsideWindow, 3, 60,
        "The time for a point-in-time recovery is outside the recovery windows.",
        "Choose a time within the windows that the message gives. A time that has only just passed will be archived soon.";
    NoBaseBackup, 7, 900,
        "WAL or binlog is being archived, but no full backup has started since the archive began or since its last gap. Point-in-time recovery needs one.",
        "Take a full backup.";
    StillNeeded, 8, 3600,
        "A Backup or a BackupRepo is not deleted, because something else depends on it.",
        "Wait, or delete the object that the message names.";
    MissingObject, 3, 30,
        "An object that the spec refers to does not exist, in Kubernetes, in the broker or in the database.",
        "Create the object, or correct the reference.";
    MissingKey, 3, 30,
        "A Secret or ConfigMap lacks a key.",
        "Add the key, or correct the reference.";
    NodeLost, 3, 30,
        "A pod's node is not ready.",
        "Bring the node back. If it is gone for good, delete the Node. Ashlar never force-deletes a pod.";
    BrokerStopped, 3, 0,
        "The broker's cluster is stopped, has no replicas or is being deleted.",
        "Start the broker's cluster again.";
    ClusterStopped, 3, 0,
        "The Cluster of a Database or DatabaseUser is stopped or is being deleted.",
        "Start the Cluster.";
    BrokerUnreachable, 3, 120,
        "RabbitMQ's management API does not answer, is not trusted or refuses the login.",
        "Check the broker, and the address, certificate and credentials that the message names.";
    VaultUnreachable, 3, 120,
        "A login is in Vault, which is not configured, does not answer, is sealed, is not trusted or refuses the operator's login.",
        "Check Vault, and the values under `vault` in Ashlar's installation.";
    ForeignFinalizer, 3, 60,
        "Another controller's finalizer blocks the deletion of an object.",
        "Check that controller. Remove the finalizer only if the controller is gone.";
    CrashLooping, 4, 30,
        "A container keeps exiting.",
        "Read the container's last lines of output in the message. A corrected spec replaces the pod at once.";
    ImagePullFailed, 4, 60,
        "A node cannot pull an image.",
        "Correct the image's name, or the node's access to the registry.";
    OutOfMemory, 4, 0,
        "A container keeps being killed because it runs out of memory.",
        "Raise the memory limit.";
    PodFailed, 4, 30,
        "A pod has ended, for example by eviction, or a container cannot be created.",
        "Ashlar replaces a pod that has ended. Otherwise remove the cause that the message quotes.";
    Unschedulable, 4, 60,
        "No node fits the pod.",
        "Add capacity, or change the resources or the scheduling policy.";
    VolumeNotBound, 4, 30,
        "A PVC cannot get a volume, because its StorageClass does not exist or there is no default one.",
        "Create the StorageClass, or mark one as the default.";
    ParameterRejected, 4, 0,
        "The engine has refused a parameter, or did not start with it.",
        "Correct the ComponentParameter. Until then the last good settings are in force.";
    ActionFailed, 5, 30,
        "A lifecycle action fails.",
        "Remove the cause that the action's output shows. The action is repeated.";
    MissingValue, 5, 120,
        "A var's source has no value yet, such as a load balancer's address.",
        "Look at the object that the wait names.";
    Stalled, 6, 0,
        "A step of a backup or a restore has made no progress for 45 s.",
        "Check what the message names: the store, the database's pod, or the step's own log.";
    VolumePending, 6, 120,
        "A PVC waits for its provisioner.",
        "Check the provisioner, and the PVC's events.";
    PodStarting, 6, 300,
        "A pod is being scheduled, or its containers are starting.",
        "If this lasts, see the pod's events, which `ashlar why` shows.";
    Terminating, 6, 180,
        "An object is being deleted.",
        "If this lasts, see what the message names as blocking the deletion.";
    EngineNotReady, 7, 300,
        "The engine's driver reports that the engine is not serving, or is degraded.",
        "Follow the remedy that the driver gives.";
    AgentUnreachable, 7, 30,
        "The operator cannot reach a pod's agent. The pod keeps its role, and is not updated.",
        "Let the operator reach the pod's port 3501.";
    EndpointsStale, 7, 30,
        "A Service's endpoints have lacked a ready pod for 10 s, as can happen after an outage of the API server.",
        "The operator keeps prompting Kubernetes to update them. If this lasts, check kube-controller-manager.";
    PodNotReady, 8, 300,
        "A container does not pass its readiness probe.",
        "See the pod's log and events.";
    Replication, 8, 300,
        "A primary is being chosen, or no standby is in sync with the primary.",
        "Wait. If another wait is listed before this one, it is the cause.";
    RoleUnknown, 8, 120,
        "A pod has no role, or no pod has the role that is needed.",
        "See the role probe's output in the message.";
    ActionRunning, 8, 600,
        "A lifecycle action is running, or the engine is not ready for it yet.",
        "The message says what the engine waits for.";
    Transferring, 8, 3600,
        "A pod is taking, restoring, verifying or removing a backup.",
        "If this lasts, see that pod's log.";
    VolumeResizing, 8, 600,
        "A volume is being expanded.",
        "If this lasts, see the PVC's events. Setting the old size again cancels the expansion.";
    UpdateHeld, 8, 3600,
        "The update strategy, the update policy or a paused Rollout keeps a pod from being updated.",
        "Delete the pod when it suits you, or change the strategy.";
    UpdateQueued, 8, 3600,
        "The limit on concurrent updates for this definition's Clusters is reached, or the updates of two of them have failed.",
        "Wait, repair the Clusters that the message names, or annotate this Cluster with `ashlar.dev/urgent=true`.";
    Updating, 9, 900,
        "A pod is being updated, or waits for other pods to be updated first.",
        "Wait. If another wait is listed before this one, it is the cause.";
    WrongPhase, 8, 300,
        "An OpsRequest needs its Cluster in another phase.",
        "Wait, start the Cluster, or set `preConditionDeadlineSeconds` or `force`.";
    Overtaken, 8, 0,
        "An OpsRequest has ended early: it was cancelled, timed out, or was overridden by another change.",
        "Look at the Cluster, and create another request if you still want the change.";
    Predecessor, 9, 900,
        "Another object or step must finish first.",
        "Wait. If another wait is listed before this one, it is the cause.";
    Reconciling, 9, 60,
        "The operator is between two steps, or is creating other new Clusters first.",
        "If this lasts while no other Clusters are being created, see the operator's log, and report a bug.";
}

impl Reason {
    /// Whether a pod is broken, which makes its Component `Failed`.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::CrashLooping | Self::ImagePullFailed | Self::OutOfMemory | Self::PodFailed)
    }

    /// Whether the spec cannot be acted on as it is.
    pub fn is_refusal(self) -> bool {
        self.info().depth == 1 && self != Self::DeletionBlocked
    }
}
