//! What the `ashlar` command, its installer and its web console share.
//!
//! - [`connection`], [`apply`], [`stored`] and [`wait`] talk to a Kubernetes cluster.
//! - [`status`] and [`why`] read how a Cluster is doing, and what it waits for.
//! - [`check`] and [`plan`] run the controllers on a model, to tell what manifests would do.
//! - [`request`] turns a change that a user asks for into OpsRequests.

pub mod api_error;
pub mod apply;
pub mod check;
pub mod connection;
pub mod engines;
pub mod plan;
pub mod random;
pub mod request;
pub mod screen;
pub mod status;
pub mod stored;
pub mod text;
pub mod wait;
pub mod why;
