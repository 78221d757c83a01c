//! Phases, and the one value that says why something is not ready.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::Reason;

api_enums! {
    pub enum Phase { Abnormal, Creating, Deleting, Failed, Running, Starting, Stopped, Stopping, Updating }
    pub enum DefinitionPhase { Available, Unavailable }
}

api_structs! {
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
        /// The Component that is held up. This and the rest are set in a Cluster's status.
        pub component: String,
        /// The place in the Cluster that the wait comes from.
        pub field: String,
        pub since: Option<Time>,
        /// It has lasted longer than is normal for its reason.
        pub overdue: bool,
    }

    pub struct DefinitionStatus {
        pub message: String,
        pub observed_generation: Option<i64>,
        pub phase: Option<DefinitionPhase>,
    }
}

impl Wait {
    /// `field` is a path in the member's spec or, if no member is concerned, in the Cluster.
    pub fn at(self, field: impl Into<String>) -> Self {
        Self { field: field.into(), ..self }
    }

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
