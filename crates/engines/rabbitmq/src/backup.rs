//! Backups of a broker's definitions: users, virtual hosts, queues and the like. They hold no messages.

use ashlar_engine_kit::backup::BackupMethods;

pub const METHODS: BackupMethods = BackupMethods {
    driver: crate::NAME,
    definitions: r"^rabbitmq-\d+\.\d+\.\d+$",
    role: "",
    fallback_role: "",
    full: "definitions",
    continuous: None,
    verify: &[],
};
