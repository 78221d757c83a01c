//! What drivers share inside the pod: the engine's process, its files, its certificate and its declared logins.

mod declarations;
mod files;
mod image;
mod marker;
mod server;
mod shared;
mod tls;

use ashlar_protocol::Waiting;

pub use self::{
    declarations::{Logins, Step, keep_declarations},
    files::{disk_space, remove_file, remove_folder, sync_volume, write_durably},
    image::ensure_series,
    marker::{Marker, check_claim, check_reuse},
    server::{ErrorFilter, POLL_INTERVAL, Server},
    shared::Shared,
    tls::{CertificateWatch, Certificates, TLS_FOLDER},
};

/// What a driver waits for, and what the user can do about it. Both appear in the Cluster's status.
pub fn waiting(message: impl Into<String>, remedy: &str) -> Waiting {
    Waiting { message: message.into(), remedy: remedy.to_owned() }
}
