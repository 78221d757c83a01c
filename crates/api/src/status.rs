//! Phases, and the one value that says why something is not ready.

use std::fmt;

choices! {
    pub enum Phase { Abnormal, Creating, Deleting, Failed, Running, Starting, Stopped, Stopping, Updating }
    pub enum DefinitionPhase { Available, Unavailable }

    /// Why something waits. New releases add reasons.
    #[derive(Default)]
    pub enum Reason {
        ActionFailed,
        ActionRunning,
        AgentUnreachable,
        CrashLooping,
        DefinitionUnavailable,
        DeletionBlocked,
        EngineNotReady,
        ImagePullFailed,
        InvalidSpec,
        MissingKey,
        MissingObject,
        MissingValue,
        NameTaken,
        NotAllowed,
        OutOfMemory,
        PodFailed,
        PodNotReady,
        PodStarting,
        Predecessor,
        Reconciling,
        RevisionMismatch,
        RoleUnknown,
        TemplateFailed,
        Terminating,
        Unschedulable,
        Unsupported,
        UpdateHeld,
        Updating,
        VolumeNotBound,
        VolumeResizing,
        WriteRefused,
        #[default]
        #[serde(other)]
        Unknown,
    }
}

shapes! {
    pub struct ObjectName {
        pub kind: String,
        pub namespace: String,
        pub name: String,
    }

    /// One thing that is awaited.
    pub struct Wait {
        #[serde(default)]
        #[schemars(with = "String")]
        pub reason: Reason,
        #[serde(default)]
        pub object: ObjectName,
        pub message: String,
        /// What a person can do. Empty when the wait ends by itself.
        pub remedy: String,
    }

    pub struct DefinitionStatus {
        pub message: String,
        pub observed_generation: Option<i64>,
        pub phase: Option<DefinitionPhase>,
    }
}

impl Reason {
    /// Whether a pod is broken, which makes its Component `Failed`.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::CrashLooping | Self::ImagePullFailed | Self::OutOfMemory | Self::PodFailed)
    }

    /// Lower is nearer the root cause: waits are listed in this order.
    pub fn depth(self) -> u8 {
        use Reason::*;
        match self {
            InvalidSpec | Unsupported | NotAllowed | NameTaken | DeletionBlocked | DefinitionUnavailable => 0,
            WriteRefused | TemplateFailed | RevisionMismatch => 1,
            MissingObject | MissingKey => 2,
            CrashLooping | ImagePullFailed | OutOfMemory | PodFailed | Unschedulable | VolumeNotBound => 3,
            ActionFailed | MissingValue => 4,
            PodStarting | Terminating => 5,
            EngineNotReady | AgentUnreachable => 6,
            PodNotReady | RoleUnknown | ActionRunning | VolumeResizing | UpdateHeld => 7,
            Updating | Predecessor | Reconciling | Unknown => 8,
        }
    }
}

impl Wait {
    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: remedy.into(), ..self }
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{} {}", self.kind, self.name),
            namespace => write!(f, "{} {namespace}/{}", self.kind, self.name),
        }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.object, self.message.trim_end_matches('.'))?;
        if self.remedy.is_empty() { Ok(()) } else { write!(f, ". {}", self.remedy) }
    }
}
