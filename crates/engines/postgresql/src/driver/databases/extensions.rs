//! The extensions of a declared database.

use anyhow::{Result, ensure};
use ashlar_protocol::declaration::Problem;
use postgres_protocol::escape::{escape_identifier, escape_literal};

use crate::driver::session::Connection;

/// These are not marked as trusted, but give a database's owner no access to files, to the network or to other
/// databases.
const HARMLESS: [&str; 8] = [
    "address_standardizer",
    "bloom",
    "earthdistance",
    "pg_stat_statements",
    "postgis",
    "postgis_raster",
    "postgis_topology",
    "vector",
];

/// Creates the extensions that are missing. Only a declaration from the Cluster's own namespace, which has the
/// superuser's password anyway, may create any that it likes.
pub async fn create(connection: &Connection, names: &[String], is_local: bool) -> Result<Option<Problem>> {
    let mut problem = None;
    for name in names {
        let literal = escape_literal(name);
        let query = format!("SELECT name, installed_version FROM pg_available_extensions WHERE name = {literal}");
        let [available, installed] = connection.row(&query).await?;
        if available.is_empty() {
            problem.get_or_insert(Problem::MissingExtension { name: name.clone() });
        } else if installed.is_empty() {
            if !is_local && !HARMLESS.contains(&name.as_str()) {
                let query =
                    format!("SELECT bool_and(trusted) FROM pg_available_extension_versions WHERE name = {literal}");
                ensure!(
                    connection.row(&query).await? == ["t"],
                    "the extension {name} is not trusted, so a superuser must create it for another namespace"
                );
            }
            // The agent's search_path would put it into pg_catalog. With CASCADE, an extension's own schema wins.
            connection
                .run(&format!("CREATE EXTENSION IF NOT EXISTS {} SCHEMA public CASCADE", escape_identifier(name)))
                .await?;
        }
    }
    Ok(problem)
}
