//! What the operator was started with.

mod authority;
mod registries;

use std::collections::BTreeSet;

use jiff::SignedDuration;

pub use self::{
    authority::{Authority, CERTIFICATE_YEARS, Certificate},
    registries::{InvalidMirror, Mirror, Registries},
};

/// The default of [`Settings::poll_period`]. It leaves time to repair drift within 30 s.
pub const POLL_PERIOD: SignedDuration = SignedDuration::from_secs(20);

/// Controllers that are turned on and off together, by the flag `--controllers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Family {
    Clusters,
    Topology,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::Clusters, Self::Topology];
}

/// The operator's options. They do not change while a [`crate::Reconciler`] lives.
pub struct Settings {
    /// Where the operator keeps its own objects.
    pub namespace: String,
    /// The image from which pods copy the agent.
    pub agent_image: String,
    /// The DNS suffix of Services, such as `cluster.local`.
    pub cluster_domain: String,
    pub authority: Authority,
    /// The families that are turned on.
    pub controllers: Vec<Family>,
    /// How often each external server is read, to find drift.
    pub poll_period: SignedDuration,
    /// Reach a RabbitmqCluster without TLS, where it allows that.
    pub prefers_plain_http: bool,
    pub registries: Registries,
    /// The namespaces that are watched, including the operator's own. Empty for all.
    pub watched_namespaces: BTreeSet<String>,
    /// If not empty, KubeBlocks runs the Clusters of all other namespaces, and writes the status of cluster-wide
    /// objects.
    pub adopted_namespaces: BTreeSet<String>,
}
