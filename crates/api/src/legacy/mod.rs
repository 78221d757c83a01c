//! The manifests of KubeBlocks 0.8 and 0.9, and what they mean in today's API.
//!
//! The operator and `ashlar convert` share this mapping. It depends on nothing but the manifests, so a converted file
//! asks for exactly what the original did.

mod cluster;
mod fields;
mod request;
mod request_fields;
mod scheduling;
pub mod successors;
#[cfg(test)]
mod tests;

pub use self::{cluster::StoredSpec, fields::*, request_fields::*};

/// The version in which KubeBlocks served Clusters before 1.0.
pub const VERSION: &str = "v1alpha1";
/// The `apiVersion` of the old Clusters and OpsRequests.
pub const API_VERSION: &str = "apps.kubeblocks.io/v1alpha1";

/// Something that the mapping could not carry over as it was.
#[derive(Clone, Debug, PartialEq)]
pub struct Remark {
    pub effect: Effect,
    /// The path of the old field, such as `spec.componentSpecs[0].enabledLogs`.
    pub field: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// Nothing acts on the field.
    Ignored,
    /// Ashlar does something else in its place.
    Substituted,
}

impl std::fmt::Display for Remark {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.field, self.message)
    }
}

/// Collects the remarks of one mapping.
#[derive(Default)]
struct Remarks(Vec<Remark>);

impl Remarks {
    fn ignored(&mut self, field: impl Into<String>, message: impl Into<String>) {
        self.0.push(Remark { effect: Effect::Ignored, field: field.into(), message: message.into() });
    }

    fn substituted(&mut self, field: impl Into<String>, message: impl Into<String>) {
        self.0.push(Remark { effect: Effect::Substituted, field: field.into(), message: message.into() });
    }
}

/// An empty string means the same as none.
fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}
