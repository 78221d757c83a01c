//! Copies one database from a restored server into a running Cluster.

use std::{fs, time::Duration};

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{RestoreSource, output, pipe};
use ashlar_engine_replication::driver::certificates;
use ashlar_protocol::backup::DatabaseCopy;
use tokio::process::Command;

use super::{
    MySql,
    dump::{FLOATS, client_error, skip_stale_views},
    list,
    session::{Session, full_name, identifier, literal},
};

const DUMP: [&str; 4] = ["--set-gtid-purged=OFF", "--no-tablespaces", "--skip-lock-tables", "--hex-blob"];
const SCHEMA: [&str; 3] = ["--no-data", "--skip-triggers", "--routines"];
const ROWS: [&str; 3] = ["--no-create-info", "--skip-triggers", "--complete-insert"];
/// These come last, so that they do not fire for the rows.
const TRIGGERS_AND_EVENTS: [&str; 4] = ["--no-data", "--no-create-info", "--triggers", "--events"];
const DATABASES: &str = "SELECT schema_name AS name, default_collation_name AS collation \
    FROM information_schema.schemata WHERE schema_name NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')";

/// Adapts a dump without rows to the copy, and leaves every other line as it is.
///
/// mysqldump sets the collation that the database had when a routine was created, and names the original to do so.
/// A general tablespace is no part of a database, so the Cluster may lack it.
fn adapt(dump: &[u8], copy: &DatabaseCopy) -> Vec<u8> {
    let [original, target] =
        [&copy.name, &copy.target_name].map(|name| format!("ALTER DATABASE {} CHARACTER SET ", identifier(name)));
    let adapted = |line: &[u8]| {
        let line = str::from_utf8(line).ok()?;
        if let Some(rest) = line.strip_prefix(&original) {
            return Some(format!("{target}{rest}").into_bytes());
        }
        let (_, rest) = line.strip_prefix(") /*!50100 TABLESPACE `")?.split_once("` */")?;
        Some(format!("){rest}").into_bytes())
    };
    dump.split_inclusive(|byte| *byte == b'\n')
        .flat_map(|line| adapted(line).unwrap_or_else(|| line.to_vec()))
        .collect()
}

/// Whether the body of a routine, trigger or event has the name before a dot.
fn names_schema(body: &str, name: &str) -> bool {
    let body = body.to_lowercase().replace(['`', '"'], "");
    let name = name.to_lowercase().replace(['`', '"'], "");
    body.match_indices(&name).any(|(start, _)| {
        !body[..start].ends_with(|c: char| c.is_alphanumeric() || "_$.".contains(c))
            && body[start + name.len()..].trim_start().starts_with('.')
    })
}

impl MySql {
    fn cluster_authorities(&self) -> Option<String> {
        let file = certificates(&self.context)?.authorities;
        file.exists().then(|| file.to_string_lossy().into_owned())
    }

    fn session_in_cluster(&self, copy: &DatabaseCopy) -> Result<Session> {
        let trust = self.cluster_authorities().map(|file| (file, copy.host.clone()));
        Ok(Session::at_peer(&copy.host, trust, "root", &self.context.require("MYSQL_ROOT_PASSWORD")?))
    }

    /// Fails if the copy's name is taken. An empty database is used, as the operator creates a dropped Database again.
    pub async fn check_database_copy(&self, copy: &DatabaseCopy) -> Result<()> {
        let name = &copy.target_name;
        let objects = [("tables", "table"), ("routines", "routine"), ("events", "event")].map(|(view, prefix)| {
            format!("SELECT 1 FROM information_schema.{view} WHERE {prefix}_schema = {}", literal(name))
        });
        let query = objects.join(" UNION ");
        let found =
            self.session_in_cluster(copy)?.rows(&query).await.with_context(|| format!("cannot use {}", copy.host))?;
        ensure!(
            found.is_empty(),
            "the Cluster has a database {name} with data, which is never overwritten; give the copy another name"
        );
        Ok(())
    }

    pub async fn copy_database(&self, copy: &DatabaseCopy, source: &RestoreSource) -> Result<()> {
        let all = self.maintenance.rows(DATABASES).await?;
        let names = || list(&Vec::from_iter(all.iter().map(|row| row["name"].to_owned())));
        let found = all.iter().find(|row| row["name"] == copy.name);
        let found = found.with_context(|| format!("the backup has no database {}; it has {}", copy.name, names()))?;
        let target = identifier(&copy.target_name);
        self.check_database_copy(copy).await?;
        let create = format!(
            "SET sql_log_bin = 1; CREATE DATABASE IF NOT EXISTS {target}; ALTER DATABASE {target} COLLATE {}",
            literal(&found["collation"])
        );
        self.session_in_cluster(copy)?.run(&create).await.context("cannot create the database")?;
        // MySQL cannot rename a database, so clients may have written to it by now, and only the user may drop it.
        self.load_database(copy, source)
            .await
            .with_context(|| format!("{target} is incomplete, so drop it before you try again"))
    }

    /// Drops the routines, triggers and events that would change the original from within a copy of another name.
    async fn drop_code_that_names(&self, database: &str) -> Result<Vec<String>> {
        let query = |(view, kind): (&str, &str)| {
            let (prefix, body) = match view {
                "routines" => ("routine", "routine_definition"),
                "triggers" => ("trigger", "action_statement"),
                _ => ("event", "event_definition"),
            };
            format!(
                "SELECT {kind} AS kind, {prefix}_name AS name, {body} AS body FROM information_schema.{view} WHERE {prefix}_schema = {}",
                literal(database)
            )
        };
        let mut dropped = Vec::new();
        for query in [("routines", "routine_type"), ("triggers", "'TRIGGER'"), ("events", "'EVENT'")].map(query) {
            for row in self.maintenance.rows(&query).await?.iter().filter(|row| names_schema(&row["body"], database)) {
                self.control
                    .run(&format!("DROP {} {}.{}", &row["kind"], identifier(database), identifier(&row["name"])))
                    .await?;
                dropped.push(format!("{} {}", row["kind"].to_lowercase(), &row["name"]));
            }
        }
        Ok(dropped)
    }

    async fn load_database(&self, copy: &DatabaseCopy, source: &RestoreSource) -> Result<()> {
        let database = literal(&copy.name);
        self.control.run(&format!("ALTER DATABASE {} READ ONLY = 0", identifier(&copy.name))).await?;
        if copy.target_name != copy.name {
            let dropped = self.drop_code_that_names(&copy.name).await?;
            if !dropped.is_empty() {
                source.set_notice(format!(
                    "left out, because they name {} and could change it: {}",
                    copy.name,
                    list(&dropped)
                ));
            }
        }
        self.load_definitions(copy, &SCHEMA).await?;
        // The copy has its foreign keys by now. Here they would keep a FLOAT from changing its type.
        let keys = format!(
            "SELECT constraint_schema AS db, table_name AS name, constraint_name AS id FROM information_schema.referential_constraints \
             WHERE {database} IN (constraint_schema, unique_constraint_schema)"
        );
        for key in self.maintenance.rows(&keys).await? {
            self.control
                .run(&format!("ALTER TABLE {} DROP FOREIGN KEY {}", full_name(&key), identifier(&key["id"])))
                .await?;
        }
        // mysqldump rounds a FLOAT. As a DOUBLE it is written with every digit, and fits its column in the copy exactly.
        for column in self.maintenance.rows(&format!("{FLOATS} AND table_schema = {database}")).await? {
            self.control
                .run(&format!("ALTER TABLE {} MODIFY {} DOUBLE", full_name(&column), identifier(&column["field"])))
                .await?;
        }
        let [dumped, loaded] =
            pipe(&mut self.dump_database(copy, &ROWS).await?, &mut self.client_of_cluster(copy)?).await?;
        ensure!(loaded.status.success(), "its rows do not load: {}", client_error(&loaded.stderr));
        dumped.checked().context("mysqldump has failed")?;
        // Beside the original, an event of the copy could do the same work a second time.
        if copy.target_name == copy.name {
            self.set_loaded_events().await?;
        } else {
            self.suspend_events().await?;
        }
        self.load_definitions(copy, &TRIGGERS_AND_EVENTS).await
    }

    async fn load_definitions(&self, copy: &DatabaseCopy, part: &[&str]) -> Result<()> {
        let file = self.write_private("definitions.sql", "")?;
        let result_file = format!("--result-file={file}");
        let mut dump = self.dump_database(copy, &[part, &[&result_file]].concat()).await?;
        output(&mut dump, Duration::MAX).await?.checked().context("mysqldump has failed")?;
        fs::write(&file, adapt(&fs::read(&file)?, copy))?;
        let [_, loaded] = pipe(Command::new("cat").arg(&file), &mut self.client_of_cluster(copy)?).await?;
        // Unlike an error in the rows, this one quotes no data.
        let error = loaded.stderr.lines().find(|line| line.starts_with("ERROR")).unwrap_or("the client has failed");
        ensure!(loaded.status.success(), "its definitions do not load: {error}");
        Ok(())
    }

    async fn dump_database(&self, copy: &DatabaseCopy, part: &[&str]) -> Result<Command> {
        let mut dump = self.client("mysqldump")?;
        skip_stale_views(&self.maintenance, dump.args(DUMP).args(part)).await?;
        dump.args(["--", &copy.name]);
        Ok(dump)
    }

    fn client_of_cluster(&self, copy: &DatabaseCopy) -> Result<Command> {
        let password = self.context.require("MYSQL_ROOT_PASSWORD")?;
        let escaped = password.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        let login = self.write_private("cluster.cnf", &format!("[client]\nuser=root\npassword=\"{escaped}\"\n"))?;
        let mut load = Command::new("mysql");
        load.args([
            format!("--defaults-file={login}"),
            format!("--host={}", copy.host),
            format!("--database={}", copy.target_name),
        ]);
        load.args(["--binary-mode", "--max-allowed-packet=1G", "--default-character-set=utf8mb4"]);
        match self.cluster_authorities() {
            Some(file) => load.args(["--ssl-mode=VERIFY_CA".into(), format!("--ssl-ca={file}")]),
            None => load.arg("--ssl-mode=REQUIRED"),
        };
        Ok(load)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_qualified_name_counts() {
        for body in ["DELETE FROM orders.t", "DELETE FROM `Orders` . `t`"] {
            assert!(names_schema(body, "orders"), "{body}");
        }
        for body in ["DELETE FROM orders", "DELETE FROM old_orders.t", "SELECT shop.orders.id"] {
            assert!(!names_schema(body, "orders"), "{body}");
        }
    }

    #[test]
    fn the_definitions_never_touch_the_original() {
        let copy = DatabaseCopy { name: "a".into(), target_name: "b".into(), host: String::new() };
        let dump = b") /*!50100 TABLESPACE `t` */ ENGINE=InnoDB;\nALTER DATABASE `a` CHARACTER SET latin1 ;\n\xff\n";
        assert_eq!(adapt(dump, &copy), b") ENGINE=InnoDB;\nALTER DATABASE `b` CHARACTER SET latin1 ;\n\xff\n");
    }
}
