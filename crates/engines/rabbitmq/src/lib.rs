//! RabbitMQ: one cluster, whose quorum queues follow its nodes. `docs/rabbitmq.md` has the user's view.

mod backup;
mod client;
mod definitions;
mod driver;
mod versions;

use ashlar_api::topology::server;
use ashlar_engine_kit::{DriverEntry, Engine, Revision, driver::ensure_series, example};
use ashlar_protocol::image::ImageCheck;
use futures::future::BoxFuture;

use self::driver::Layout;

const NAME: &str = "rabbitmq";

pub const ENGINES: &[Engine] = &[Engine {
    name: NAME,
    revisions: &[Revision::FIRST],
    pod_definitions: definitions::for_pods,
    shared_definitions: definitions::shared,
    clients: &[client::RABBITMQCTL],
    examples: &[example!("rabbitmq.yaml"), example!("rabbitmq-topology.yaml"), example!("rabbitmq-cluster.yaml")],
    conformance: client::CONFORMANCE,
}];

pub const DRIVERS: &[DriverEntry] = &[
    DriverEntry {
        name: NAME,
        new: |context| driver::new(context, Layout::Cluster),
        restore: Some(|context, source| driver::restore(context, source, Layout::Cluster)),
        check_image: Some(check_image),
    },
    DriverEntry {
        name: server::DEFINITION,
        new: |context| driver::new(context, Layout::RabbitmqCluster),
        restore: Some(|context, source| driver::restore(context, source, Layout::RabbitmqCluster)),
        check_image: Some(check_image),
    },
];

fn check_image(check: ImageCheck) -> BoxFuture<'static, anyhow::Result<()>> {
    Box::pin(async move { ensure_series("rabbitmqctl", "version", &check.version, 2).await })
}
