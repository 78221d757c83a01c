//! What the operator was started with.

mod authority;
mod registries;

use std::collections::BTreeSet;

use jiff::SignedDuration;

pub use self::{
    authority::{Authority, CERTIFICATE_YEARS, Certificate},
    registries::{Mirror, Registries},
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

pub struct Settings {
    /// Where the operator keeps its own objects.
    pub namespace: String,
    /// The image from which pods copy the agent.
    pub agent_image: String,
    pub cluster_domain: String,
    pub authority: Authority,
    pub controllers: Vec<Family>,
    /// How often each external server is read, to find drift.
    pub poll_period: SignedDuration,
    /// Reach a RabbitmqCluster without TLS, where it allows that.
    pub prefers_plain_http: bool,
    pub registries: Registries,
    /// The operator's own is among them. Empty for all.
    pub watched_namespaces: BTreeSet<String>,
    /// If there are any, KubeBlocks runs the others, and reports on all that is cluster-wide.
    pub adopted_namespaces: BTreeSet<String>,
}
