//! What drivers share inside the pod: the engine's process, files on its volume, and its certificate.

mod files;
mod server;
mod shared;
mod tls;

use ashlar_protocol::Waiting;

pub use self::{
    files::{disk_space, remove_folder, write_durably},
    server::{ErrorFilter, POLL_INTERVAL, Server},
    shared::Shared,
    tls::{CertificateWatch, Certificates, TLS_FOLDER},
};

/// What a driver waits for, and what the user can do about it. Both appear in the Cluster's status.
pub fn waiting(message: impl Into<String>, remedy: &str) -> Waiting {
    Waiting { message: message.into(), remedy: remedy.to_owned() }
}
