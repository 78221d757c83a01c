//! `rabbitmqctl`, for `ashlar connect` and for the conformance test.

use ashlar_engine_kit::{
    client::{Client, Ports, Program},
    conformance::Conformance,
    definitions::strings,
};

pub const RABBITMQCTL: Client = Client {
    service_kinds: &["rabbitmq"],
    program: Program::Tools { prefix: "rabbitmq", default: "rabbitmqctl" },
    ports: Ports::Fixed { plain: &[("amqp", 5672), ("http", 15672)], tls: &[("amqps", 5671), ("https", 15671)] },
    url_has_user: true,
    url_path: "",
};

/// A key is a global parameter, because a backup holds definitions and no messages.
pub const CONFORMANCE: Conformance = Conformance {
    example: "rabbitmq.yaml",
    needs: &[],
    write: |key, value| strings(&["set_global_parameter", key, &format!("\"{value}\"")]),
    read: |_| strings(&["list_global_parameters"]),
    skips: &[],
};
