//! RabbitMQ: one cluster, whose quorum queues follow its nodes. `docs/rabbitmq.md` has the user's view.

mod backup;
mod client;
mod definitions;
mod driver;
mod versions;

use ashlar_engine_kit::{DriverEntry, Engine, Revision, driver::ensure_series, example};

const NAME: &str = "rabbitmq";

pub const ENGINES: &[Engine] = &[Engine {
    name: NAME,
    revisions: &[Revision::FIRST],
    pod_definitions: definitions::for_pods,
    shared_definitions: definitions::shared,
    clients: &[client::RABBITMQCTL],
    examples: &[example!("rabbitmq.yaml"), example!("rabbitmq-topology.yaml")],
    conformance: client::CONFORMANCE,
}];

pub const DRIVERS: &[DriverEntry] = &[DriverEntry {
    name: NAME,
    new: driver::new,
    restore: Some(driver::restore),
    check_image: Some(|check| {
        Box::pin(async move { ensure_series("rabbitmqctl", "version", &check.version, 2).await })
    }),
}];
