//! Installs Ashlar in a Kubernetes cluster: the CRDs, the operator with its permissions, and the built-in engines.
//!
//! The Helm [`chart`] is the one source of what is installed. An [`Installation`] renders it for one cluster and applies
//! it, and [`adopt`] does so in place of a running KubeBlocks.

mod add_ons;
pub mod adopt;
pub mod chart;
mod existing;
pub mod images;
mod installation;
pub mod objects;
mod sandbox;
mod settings;
mod uninstall;
mod values;

pub use self::installation::{Installation, Purpose};
pub use self::sandbox::for_sandbox;
pub use self::settings::Settings;
pub use self::uninstall::uninstall;
