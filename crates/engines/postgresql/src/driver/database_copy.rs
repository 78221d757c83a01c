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
/// Whether a database has nothing but what PostgreSQL and extensions have put there.
const IS_EMPTY: &str = "SELECT NOT EXISTS (SELECT FROM pg_largeobject_metadata) AND NOT EXISTS (\
    SELECT FROM (SELECT tableoid AS class, oid FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'S', 'f') \
    UNION ALL SELECT tableoid, oid FROM pg_proc) AS own WHERE oid >= 16384 \
    AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid) = (class, own.oid) AND deptype IN ('e', 'i')))";

impl Postgres {
    /// A client program that logs in to the Cluster's primary as its administrator.
    fn client_of_cluster(&self, program: &str, copy: &DatabaseCopy) -> Result<Command> {
        let mut command = Command::new(program);
        command.args(["--no-password", "--username=postgres", "--host", &copy.host]);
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
        self.run_in_database(copy, "postgres", statement).await
    }

    async fn run_in_database(&self, copy: &DatabaseCopy, database: &str, statement: &str) -> Result<String> {
        let mut command = self.client_of_cluster("psql", copy)?;
        // Unlike an argument, the variable is never read as a connection string.
        command.env("PGDATABASE", database);
        let printed = output(command.args(["-XAtq", "--command", statement]), Duration::MAX).await?.checked();
        Ok(printed.with_context(|| format!("cannot use {}", copy.host))?.trim().into())
    }

    /// Fails if the copy could not be given its name. Returns whether an empty database has that name, as after the
    /// operator has created a dropped Database again.
    pub async fn check_database_copy(&self, copy: &DatabaseCopy) -> Result<bool> {
        let name = &copy.target_name;
        ensure!(name.len() <= MAX_NAME_BYTES, "the name {name} is longer than {MAX_NAME_BYTES} bytes");
        let query = format!("SELECT count(*) FROM pg_catalog.pg_database WHERE datname = {}", escape_literal(name));
        let exists = self.run_in_cluster(copy, &query).await? != "0";
        let is_own = ["postgres", "template0", "template1"].contains(&name.as_str());
        ensure!(
            !exists || (!is_own && self.run_in_database(copy, name, IS_EMPTY).await? == "t"),
            "the Cluster has a database {name} with data, which is never overwritten; give the copy another name"
        );
        Ok(exists)
    }

    /// Gives the loaded database its name. An empty namesake is dropped only once nobody can write to it any more.
    async fn give_name(&self, copy: &DatabaseCopy, temporary: &str) -> Result<()> {
        let target = escape_identifier(&copy.target_name);
        let rename = format!("ALTER DATABASE {temporary} RENAME TO {target}");
        if !self.check_database_copy(copy).await? {
            return self.run_in_cluster(copy, &rename).await.map(drop);
        }
        let displaced = format!("{temporary}_old");
        // A lock on the database keeps new sessions out until the transaction ends.
        let swap = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = {}; \
             ALTER DATABASE {target} RENAME TO {displaced}; {rename}",
            escape_literal(&copy.target_name)
        );
        self.run_in_cluster(copy, &swap).await.context("clients keep using the empty database of that name")?;
        if self.run_in_database(copy, &displaced, IS_EMPTY).await? == "t" {
            self.run_in_cluster(copy, &format!("DROP DATABASE {displaced}")).await?;
        }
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
            let [dumped, loaded] =
                pipe(&mut dump, load.args(["--dbname=postgres", "--create", "--exit-on-error"])).await?;
            // The later lines of an error could quote the data.
            let causes = Vec::from_iter([&dumped, &loaded].into_iter().filter_map(|it| it.stderr.lines().next()));
            ensure!(dumped.status.success() && loaded.status.success(), "it does not load: {}", causes.join("; "));
            self.give_name(copy, &temporary).await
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
