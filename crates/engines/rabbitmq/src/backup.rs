//! Backups of a broker's definitions: users, virtual hosts, queues and the like. They hold no messages.

use ashlar_api::topology::server;
use ashlar_engine_kit::backup::BackupMethods;

pub const METHODS: BackupMethods = BackupMethods::new(crate::NAME, r"^rabbitmq-\d+\.\d+\.\d+$", "definitions");
pub const SERVER_METHODS: BackupMethods = BackupMethods {
    volume: server::DATA_VOLUME,
    ..BackupMethods::new(server::DEFINITION, r"^rmq-server-\d+\.\d+\.\d+$", "definitions")
};
