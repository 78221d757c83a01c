//! Where a pod keeps the broker's files.

use ashlar_api::topology::server;

pub const DATA_DIR: &str = "/var/lib/rabbitmq/mnesia";
/// The driver's own files, and the settings as the broker reads them.
pub const WORK_DIR: &str = "/tmp/rabbitmq";
pub const BRIDGE_SOCKET: &str = "/tmp/rabbitmq/bridge";
pub const TEMPLATE_DIR: &str = "/etc/rabbitmq";
/// The Secret with a RabbitmqCluster's default user. It is mounted whole, so that a new password reaches the pod.
pub const LOGIN_FOLDER: &str = "/etc/rabbitmq-default-user";

/// The kind of object that the pod runs for.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// The data folder is inside the volume, and the user `root` is the operator's.
    Cluster,
    /// The data folder is the volume itself, and the default user is the user's.
    RabbitmqCluster,
}

impl Layout {
    /// The folder with the Erlang cookie. It is not on the data volume, so that no snapshot holds the cookie.
    pub fn home(self) -> &'static str {
        match self {
            Self::Cluster => WORK_DIR,
            Self::RabbitmqCluster => "/var/lib/rabbitmq",
        }
    }

    pub fn plugin_list(self) -> &'static str {
        match self {
            Self::Cluster => "/tmp/rabbitmq/enabled_plugins",
            Self::RabbitmqCluster => "/operator/enabled_plugins",
        }
    }

    /// The path of a file at the top of the data volume.
    pub fn on_volume(self, name: &str) -> String {
        match self {
            Self::Cluster => format!("/var/lib/rabbitmq/{name}"),
            Self::RabbitmqCluster => format!("{}{name}", server::DATA_FOLDER),
        }
    }
}
