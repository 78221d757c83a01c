//! Every reason for which something can wait. `docs/troubleshooting.md` is made from this list.

/// What holds for all waits of one reason.
pub struct ReasonInfo {
    /// Lower is nearer the root cause: waits are listed in this order.
    pub depth: u8,
    /// A wait that lasts longer is overdue.
    pub normal_seconds: u16,
    pub meaning: &'static str,
    pub advice: &'static str,
}

macro_rules! reasons {
    ($($name:ident, $depth:literal, $seconds:literal, $meaning:literal, $advice:literal;)*) => {
        api_enums! {
            /// Why something waits. New releases add reasons.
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
                    Self::Unknown => (9, 300, "A newer operator gave a reason that this program lacks.", "Read the message."),
                };
                ReasonInfo { depth, normal_seconds, meaning, advice }
            }
        }
    };
}

reasons! {
    Paused, 0, 3600,
        "Someone has pulled the brake, so nothing is changed or repaired.",
        "Run `ashlar resume`.";
    NoOperator, 0, 0,
        "No operator holds the lease. Only `ashlar why` can say this.",
        "Look at the pods of the Deployment `ashlar-operator`.";
    NotAdopted, 0, 0,
        "KubeBlocks has written the Cluster's objects, so Ashlar leaves them alone.",
        "Run `ashlar adopt`, or take the namespace out of `watchNamespaces`.";
    InvalidSpec, 1, 0,
        "The object asks for something impossible.",
        "Correct the field. `ashlar check` finds these before they are applied.";
    Unsupported, 1, 0,
        "The object needs a feature that Ashlar lacks.",
        "Remove the field.";
    NotAllowed, 1, 0,
        "A Secret, ServiceDescriptor or broker of another namespace is absent, or does not let this one use it.",
        "Annotate it with `ashlar.dev/allowed-namespaces`; a broker with `rabbitmq.com/topology-allowed-namespaces`.";
    Conflict, 1, 0,
        "An older object declares the same thing in the broker differently, or it is the operator's own login.",
        "Make the two agree, or delete one.";
    NameTaken, 1, 0,
        "An object that the Cluster needs exists, and is someone else's.",
        "Delete that object, or give the Cluster another name.";
    DeletionBlocked, 1, 0,
        "It was deleted, but `DoNotTerminate` protects the Cluster, or a delete guard protects a queue.",
        "Change `terminationPolicy`, drain the queue or remove its guard. Until then it keeps running.";
    DefinitionUnavailable, 1, 0,
        "A definition is faulty, or was changed while in use.",
        "Correct it. Clusters that use it keep running and are repaired.";
    ReferenceCycle, 1, 0,
        "Members wait for each other, through references, vars or the topology's order.",
        "Remove one of the links that the message lists.";
    Forbidden, 2, 0,
        "The operator lacks a permission.",
        "Restore its ClusterRole.";
    WriteRefused, 2, 30,
        "The API server refuses an object: a quota, Pod Security, a webhook or validation.",
        "Remove the cause that the message quotes.";
    BrokerRefused, 2, 0,
        "RabbitMQ refuses a request: a bad value, a limit, a missing plugin or a missing permission.",
        "Remove the cause that the message quotes. The request is repeated.";
    BrokerDiffers, 2, 0,
        "A queue or exchange exists with other settings, which RabbitMQ cannot change.",
        "Drain it and delete it in the broker, or declare it as it is.";
    TemplateFailed, 2, 0,
        "A config, a script or a var's expression cannot be rendered.",
        "Correct it at the line that the message gives.";
    RevisionMismatch, 2, 30,
        "An account's `secretRefRevision` differs from its Secret's.",
        "Set it to the Secret's, or leave it out to follow the Secret.";
    LastCopy, 3, 0,
        "A stop, restart or scale-in would lose data: a pod's claim is being deleted, or its data is on no claim.",
        "Make a backup or add a replica, as the remedy says. Then delete the pod yourself.";
    FailoverBlocked, 3, 30,
        "There is no primary, and promoting a replica could lose acknowledged writes.",
        "Bring back the pods that the message names, or give those writes up as the remedy says.";
    RepositoryUnusable, 3, 30,
        "A BackupRepo's store cannot be reached, refuses the credentials, or does not give back what was written.",
        "Correct the BackupRepo or its Secret. It is tried again every minute.";
    BackupFailed, 3, 0,
        "A backup has failed, was left out, is damaged, did not pass its proof, or may lack the last commits.",
        "Remove the cause that the message quotes, and make another.";
    RestoreFailed, 3, 0,
        "A backup could not be restored: it is damaged, the passphrase is wrong, or a step has failed.",
        "Remove the cause and delete the Restore to try again, or ask for another backup.";
    OutsideWindow, 3, 60,
        "The time to restore to is not one that the backups cover.",
        "Choose one within the windows that the message gives. A time that has just passed is archived soon.";
    NoBaseBackup, 7, 900,
        "A log is archived, but no full backup has begun since its start or its last gap, so it restores nothing newer.",
        "Make a full backup.";
    StillNeeded, 8, 3600,
        "A Backup or a BackupRepo is not removed, since something else depends on it.",
        "Nothing, or delete what the message names.";
    MissingObject, 3, 30,
        "Something that is referred to does not exist, in Kubernetes or in the broker.",
        "Create it, or correct the reference.";
    MissingKey, 3, 30,
        "A Secret or ConfigMap lacks a key.",
        "Add the key, or correct the reference.";
    NodeLost, 3, 30,
        "A pod's node is not ready.",
        "Bring the node back. If it is gone for good, delete the Node; a pod is never forced off it.";
    BrokerStopped, 3, 0,
        "The broker's cluster is stopped, has no replicas or is being deleted.",
        "Start it again.";
    BrokerUnreachable, 3, 120,
        "RabbitMQ's management API does not answer, is not trusted or refuses the login.",
        "Check the broker, and the address, certificate and credentials that the message names.";
    ForeignFinalizer, 3, 60,
        "Another controller's finalizer holds an object that is being deleted.",
        "Check that controller. Remove the finalizer only if it is gone.";
    CrashLooping, 4, 30,
        "A container keeps exiting.",
        "Read its last lines in the message. A corrected spec replaces the pod at once.";
    ImagePullFailed, 4, 60,
        "A node cannot pull an image.",
        "Correct the image's name, or the node's access to the registry.";
    OutOfMemory, 4, 0,
        "A container keeps being killed for its memory.",
        "Raise the memory limit.";
    PodFailed, 4, 30,
        "A pod has ended, as by eviction, or a container cannot be created.",
        "An ended pod is replaced. Otherwise remove the cause that the message quotes.";
    Unschedulable, 4, 60,
        "No node fits the pod.",
        "Add capacity, or change the resources or the scheduling policy.";
    VolumeNotBound, 4, 30,
        "A claim can get no volume, for want of a StorageClass.",
        "Create the class, or mark one as the default.";
    ParameterRejected, 4, 0, "The engine has refused a setting, or did not start with it.", "Correct the ComponentParameter. Meanwhile the last good files are in force.";
    ActionFailed, 5, 30,
        "A lifecycle action fails.",
        "Remove the cause that its output shows. It is repeated.";
    MissingValue, 5, 120,
        "A var's source has no value yet, such as a load balancer's address.",
        "Look at the object that is named.";
    Stalled, 6, 0,
        "A step of a backup or a restore has made no progress for 45 s.",
        "Check what the message names: the store, the database's pod, or the step's own log.";
    VolumePending, 6, 120,
        "A claim waits for its provisioner.",
        "Check the provisioner, and the claim's events.";
    PodStarting, 6, 300,
        "A pod is being scheduled, or its containers are starting.",
        "If this lasts, see the pod's events, which `ashlar why` shows.";
    Terminating, 6, 180,
        "An object is being deleted.",
        "If this lasts, see what the message says holds it.";
    EngineNotReady, 7, 300,
        "The engine's driver says that it is not serving, or not whole.",
        "Follow the remedy, which is the driver's.";
    AgentUnreachable, 7, 30,
        "The operator cannot reach a pod's agent. The pod keeps its role, and is not updated.",
        "Let the operator reach the pod's port 3501.";
    EndpointsStale, 7, 30,
        "A Service has not led to a ready pod for 10 s, as can happen after an outage of the API server.",
        "The operator keeps reminding Kubernetes. If this lasts, check kube-controller-manager.";
    PodNotReady, 8, 300,
        "A container does not pass its readiness probe.",
        "See the pod's log and events.";
    Replication, 8, 300,
        "A primary is being chosen, or its commits are not yet, or no longer, held by a standby.",
        "Nothing, unless a deeper wait is listed.";
    RoleUnknown, 8, 120,
        "A pod has no role, or no pod has the role that is needed.",
        "See the role probe's output in the message.";
    ActionRunning, 8, 600,
        "A lifecycle action is running, or the engine says that it is too early.",
        "The message says what the engine waits for.";
    Transferring, 8, 3600,
        "A pod is making, restoring, checking or removing a backup.",
        "If this lasts, see that pod's log.";
    VolumeResizing, 8, 600,
        "A volume is growing.",
        "If this lasts, see the claim's events. Setting the old size again calls it off.";
    UpdateHeld, 8, 3600,
        "The update strategy, the policy or a Rollout's pause holds a pod back.",
        "Delete the pod when it suits you, or change the strategy.";
    UpdateQueued, 8, 3600, "As many Clusters of this definition are being updated as may be at once, or two of them have failed.", "Mend those that the message names, or annotate the Cluster with `ashlar.dev/urgent=true`.";
    Updating, 9, 900,
        "A pod is being updated, or waits for its turn.",
        "Nothing, unless a deeper wait is listed.";
    WrongPhase, 8, 300,
        "An OpsRequest needs its Cluster in another phase.",
        "Wait, start the Cluster, or set `preConditionDeadlineSeconds` or `force`.";
    Overtaken, 8, 0,
        "An OpsRequest has ended early: it was cancelled, ran out of time, or something else came between.",
        "Look at the Cluster, and ask again if the change is still wanted.";
    Predecessor, 9, 900,
        "Something else comes first.",
        "Nothing, unless a deeper wait is listed.";
    Reconciling, 9, 60,
        "The operator is between two steps, or builds other new Clusters first.",
        "If this lasts with no others ahead of it, see the operator's log, and report a bug.";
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

#[cfg(test)]
mod tests {
    use super::*;

    /// `UPDATE_DOCS=1 cargo test -p ashlar-api` writes the table.
    #[test]
    fn the_manual_lists_every_reason() {
        const HEAD: &str = "| Reason | Meaning | What to do | Overdue after |\n|---|---|---|---|\n";
        let row = |reason: &Reason| {
            let ReasonInfo { normal_seconds: seconds, meaning, advice, .. } = reason.info();
            let time = if seconds > 60 { format!("{} min", seconds / 60) } else { format!("{seconds} s") };
            format!("| `{reason}` | {meaning} | {advice} | {time} |\n")
        };
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/troubleshooting.md");
        let page = std::fs::read_to_string(path).unwrap();
        let wanted =
            [page.split_once(HEAD).unwrap().0, HEAD, &Reason::ALL.iter().map(row).collect::<String>()].concat();
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(path, &wanted).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == wanted, "run this test with UPDATE_DOCS=1");
    }
}
