//! MySQL with semi-synchronous replication. `docs/mysql.md` has the user's view.

mod backup;
mod client;
mod definitions;
mod driver;
mod versions;

use ashlar_engine_kit::{DriverEntry, Engine, Revision, driver::ensure_series, example};
use ashlar_engine_replication::driver as replication;

const NAME: &str = "mysql";

pub const ENGINES: &[Engine] = &[Engine {
    name: NAME,
    revisions: &[Revision::FIRST, definitions::FOR_APPLICATIONS],
    pod_definitions: definitions::for_pods,
    shared_definitions: definitions::shared,
    clients: &[client::MYSQL],
    examples: &[example!("mysql.yaml")],
    conformance: client::CONFORMANCE,
}];

pub const DRIVERS: &[DriverEntry] = &[DriverEntry {
    name: NAME,
    new: replication::new::<driver::MySql>,
    restore: Some(replication::restore::<driver::MySql>),
    check_image: Some(|check| Box::pin(async move { ensure_series("mysqld", "--version", &check.version, 2).await })),
}];
