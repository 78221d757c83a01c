//! PostgreSQL with streaming replication. `docs/postgresql.md` has the user's view.

mod backup;
mod client;
mod definitions;
mod driver;
mod hba;
mod pooler;
mod versions;

use ashlar_engine_kit::{DriverEntry, Engine, Revision, example};
use ashlar_engine_replication::driver as replication;

const NAME: &str = "postgresql";

pub const ENGINES: &[Engine] = &[Engine {
    name: NAME,
    revisions: &[Revision::FIRST, definitions::WITH_POOLER],
    pod_definitions: definitions::for_pods,
    shared_definitions: definitions::shared,
    clients: &[client::PSQL],
    examples: &[example!("postgresql.yaml"), example!("backup.yaml"), example!("application.yaml")],
    conformance: client::CONFORMANCE,
}];

pub const DRIVERS: &[DriverEntry] = &[
    DriverEntry {
        name: NAME,
        new: replication::new::<driver::Postgres>,
        restore: Some(replication::restore::<driver::Postgres>),
        check_image: Some(|check| Box::pin(driver::check_image(check))),
    },
    DriverEntry {
        name: pooler::NAME,
        new: pooler::new,
        restore: None,
        check_image: Some(|check| Box::pin(pooler::check_image(check))),
    },
];
