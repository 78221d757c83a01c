//! The parts of a status that many kinds share: phases, and the waits that say why an object is not ready.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::Reason;

api_enums! {
    /// The state of a Cluster or a Component, in one word.
    pub enum Phase {
        /// Some of the Cluster's components have failed, but not all.
        Abnormal,
        /// It has not been `Running` yet.
        Creating,
        /// It is being deleted.
        Deleting,
        /// A pod keeps crashing or cannot start. For a Cluster, in every component.
        Failed,
        /// The pods are up to date and available.
        Running,
        /// It is starting after a stop.
        Starting,
        /// It has no pods, and keeps its volumes.
        Stopped,
        /// Its pods are being deleted for a stop.
        Stopping,
        /// A change is being applied, or a pod is being repaired.
        Updating,
    }

    pub enum DefinitionPhase {
        /// The object is valid and can be used.
        Available,
        /// The object is invalid, and `message` says why.
        Unavailable,
    }
}

api_structs! {
    /// Names a Kubernetes object, or something in a RabbitMQ broker.
    pub struct ObjectName {
        /// The object's kind. In lower case for something in a broker.
        pub kind: String,
        /// The object's namespace, if it has one.
        pub namespace: String,
        /// The object's name.
        pub name: String,
    }

    /// One thing that the operator is waiting for.
    pub struct Wait {
        /// The cause as one word, such as `Unschedulable`. The troubleshooting guide lists all reasons.
        #[serde(default)]
        #[schemars(with = "String")]
        pub reason: Reason,
        /// The object that is being waited for.
        #[serde(default)]
        pub object: ObjectName,
        /// What is the matter with `object`.
        pub message: String,
        /// What you can do about it. Often empty if the wait ends by itself.
        pub remedy: String,
        /// The Component that is held up, if any.
        pub component: String,
        /// The path of the field that causes the wait, if it is known.
        pub field: String,
        /// When the wait began. Not set on a Component or an InstanceSet.
        pub since: Option<Time>,
        /// Whether the wait has lasted longer than is normal for its reason.
        pub overdue: bool,
    }

    /// The result of validating an object.
    pub struct DefinitionStatus {
        /// Why the object is unavailable, or a remark about one that is available.
        pub message: String,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// Whether the object is valid.
        pub phase: Option<DefinitionPhase>,
    }
}

impl Wait {
    /// Names the field that causes the wait. The path is relative to the component's entry in the Cluster or, if the
    /// wait concerns no component, to the whole object.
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
