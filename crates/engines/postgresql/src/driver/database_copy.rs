//! Copies one database from a restored server into a running Cluster.
//!
//! The database is loaded under a temporary name and renamed at the end, so it appears whole or not at all.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{output, pipe};
use ashlar_engine_replication::driver::certificates;
use ashlar_protocol::backup::DatabaseCopy;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio::process::Command;

use super::Postgres;

const MAX_NAME_BYTES: usize = 63;

impl Postgres {
    /// A client program that logs in to the Cluster's primary as its administrator.
    fn client_of_cluster(&self, program: &str, copy: &DatabaseCopy) -> Result<Command> {
        let mut command = Command::new(program);
        command.args(["--no-password", "--username=postgres", "--dbname=postgres", "--host", &copy.host]);
        command.env("PGPASSWORD", self.context.require("POSTGRES_PASSWORD")?).env("PGCONNECT_TIMEOUT", "30");
        command.env("PGOPTIONS", "-c statement_timeout=0 -c default_transaction_read_only=off");
        if let Some(authorities) =
            certificates(&self.context).map(|files| files.authorities).filter(|file| file.exists())
        {
            command.env("PGSSLMODE", "verify-ca").env("PGSSLROOTCERT", authorities);
        }
        Ok(command)
    }

    async fn run_in_cluster(&self, copy: &DatabaseCopy, statement: &str) -> Result<String> {
        let mut command = self.client_of_cluster("psql", copy)?;
        let printed = output(command.args(["-XAtq", "--command", statement]), Duration::MAX).await?.checked();
        Ok(printed.with_context(|| format!("cannot use {}", copy.host))?.trim().into())
    }

    /// Fails early, before any data is read, if the copy could not be given its name.
    pub async fn check_database_copy(&self, copy: &DatabaseCopy) -> Result<()> {
        let name = &copy.target_name;
        ensure!(name.len() <= MAX_NAME_BYTES, "the name {name} is longer than {MAX_NAME_BYTES} bytes");
        let query = format!("SELECT count(*) FROM pg_catalog.pg_database WHERE datname = {}", escape_literal(name));
        let count = self.run_in_cluster(copy, &query).await?;
        ensure!(
            count == "0",
            "the Cluster has a database {name}, which is never overwritten; give the copy another name"
        );
        Ok(())
    }

    pub async fn copy_database(&self, copy: &DatabaseCopy) -> Result<()> {
        // Another attempt gets the same name, and so removes what this one leaves.
        let temporary =
            format!("ashlar_restore_{:x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(&copy.target_name));
        let roles = self.rename_restored(&copy.name, &temporary).await?;
        let remove = format!("DROP DATABASE IF EXISTS {temporary}");
        self.run_in_cluster(copy, &remove).await?;
        for role in roles {
            let query = format!("SELECT count(*) FROM pg_catalog.pg_roles WHERE rolname = {}", escape_literal(&role));
            if self.run_in_cluster(copy, &query).await? == "0" {
                self.run_in_cluster(copy, &format!("CREATE ROLE {} NOLOGIN", escape_identifier(&role))).await?;
            }
        }
        let loaded = async {
            let mut dump = Command::new("pg_dump");
            dump.args(["--format=custom", "--compress=0", "--no-subscriptions", "--dbname", &temporary]);
            dump.args(["--username", self.session.role(), "--host"]).arg(&self.run);
            let mut load = self.client_of_cluster("pg_restore", copy)?;
            let [dumped, loaded] = pipe(&mut dump, load.args(["--create", "--exit-on-error"])).await?;
            // The later lines of an error could quote the data.
            let causes = Vec::from_iter([&dumped, &loaded].into_iter().filter_map(|it| it.stderr.lines().next()));
            ensure!(dumped.status.success() && loaded.status.success(), "it does not load: {}", causes.join("; "));
            let rename = format!("ALTER DATABASE {temporary} RENAME TO {}", escape_identifier(&copy.target_name));
            self.run_in_cluster(copy, &rename).await.map(drop)
        };
        let result = loaded.await;
        if result.is_err() {
            let _ = self.run_in_cluster(copy, &remove).await;
        }
        result
    }

    /// Renames a database of the restored server. Returns the roles that own something in it, or have a right to.
    async fn rename_restored(&self, name: &str, temporary: &str) -> Result<Vec<String>> {
        let connection = self.session.connect_to(if name == "template1" { "postgres" } else { "template1" }).await?;
        let [names] = connection
            .row("SELECT json_agg(datname ORDER BY datname) FROM pg_database WHERE NOT datistemplate")
            .await?;
        let names: Vec<String> = serde_json::from_str(&names).unwrap_or_default();
        let shown = names[..names.len().min(20)].join(", ");
        ensure!(names.iter().any(|known| known == name), "the backup has no database {name}; it has {shown}");
        let literal = escape_literal(name);
        let roles = format!(
            "SELECT coalesce(json_agg(DISTINCT rolname), '[]') FROM pg_database d, pg_shdepend s JOIN pg_roles r ON r.oid = refobjid \
             WHERE datname = {literal} AND refclassid = 'pg_authid'::regclass \
             AND (dbid = d.oid OR (classid = 'pg_database'::regclass AND objid = d.oid))"
        );
        let [roles] = connection.row(&roles).await?;
        let statements = format!(
            "SET synchronous_commit = local; SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = {literal}; \
             ALTER DATABASE {} RENAME TO {temporary}; ALTER DATABASE {temporary} ALLOW_CONNECTIONS true",
            escape_identifier(name)
        );
        connection.run(&statements).await?;
        Ok(serde_json::from_str(&roles)?)
    }
}
