//! PgBouncer, as a component beside PostgreSQL. `docs/pooler.md` has the user's view.

mod console;
pub mod definitions;
mod driver;
mod files;
mod metrics;

pub use self::driver::{check_image, new};
use crate::driver::{LOOKUP_FUNCTION, LOOKUP_ROLE};

/// The name of the definition, of the container and of the driver.
pub const NAME: &str = "pgbouncer";
pub const PORT: u16 = 6432;
pub const PORT_NAME: &str = "tcp-pgbouncer";

const CONFIG_FOLDER: &str = "/etc/pgbouncer";
const CONFIG_FILE: &str = "pgbouncer.ini";
const RUN_FOLDER: &str = "/tmp";
/// The var with the name of the Service that leads to the primary.
const PRIMARY_SERVICE: &str = "POSTGRESQL_HOST";
