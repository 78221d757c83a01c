//! Camellia's proxy, which makes any Redis look like a single server. `docs/redis.md` has the user's view.

mod client;
mod definitions;
mod driver;

use ashlar_engine_kit::{DriverEntry, Engine, Revision, example};

/// The name of the definitions, of the container and of the driver.
const PROXY: &str = "camellia-redis-proxy";

pub const ENGINES: &[Engine] = &[Engine {
    name: "camellia",
    revisions: &[Revision::FIRST],
    pod_definitions: definitions::for_pods,
    shared_definitions: definitions::shared,
    clients: &[client::CLIENT],
    examples: &[example!("camellia.yaml"), example!("camellia-standalone.yaml")],
    conformance: client::CONFORMANCE,
}];

pub const DRIVERS: &[DriverEntry] = &[DriverEntry { name: PROXY, new: driver::new, restore: None, check_image: None }];
