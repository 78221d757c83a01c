//! Copies one database from a restored server into a running Cluster.

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::pipe;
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

impl MySql {
    fn cluster_authorities(&self) -> Option<String> {
        let file = certificates(&self.context)?.authorities;
        file.exists().then(|| file.to_string_lossy().into_owned())
    }

    fn session_in_cluster(&self, copy: &DatabaseCopy) -> Result<Session> {
        let trust = self.cluster_authorities().map(|file| (file, copy.host.clone()));
        Ok(Session::at_peer(&copy.host, trust, "root", &self.context.require("MYSQL_ROOT_PASSWORD")?))
    }

    /// Fails early, before any data is read, if the copy could not be given its name.
    pub async fn check_database_copy(&self, copy: &DatabaseCopy) -> Result<()> {
        let name = &copy.target_name;
        let query = format!("SELECT 1 FROM information_schema.schemata WHERE schema_name = {}", literal(name));
        let found =
            self.session_in_cluster(copy)?.rows(&query).await.with_context(|| format!("cannot use {}", copy.host))?;
        ensure!(
            found.is_empty(),
            "the Cluster has a database {name}, which is never overwritten; give the copy another name"
        );
        Ok(())
    }

    pub async fn copy_database(&self, copy: &DatabaseCopy) -> Result<()> {
        let all = self.maintenance.rows(DATABASES).await?;
        let names = || list(&Vec::from_iter(all.iter().map(|row| row["name"].to_owned())));
        let found = all.iter().find(|row| row["name"] == copy.name);
        let found = found.with_context(|| format!("the backup has no database {}; it has {}", copy.name, names()))?;
        let target = identifier(&copy.target_name);
        let create = format!("SET sql_log_bin = 1; CREATE DATABASE {target} COLLATE {}", literal(&found["collation"]));
        self.session_in_cluster(copy)?.run(&create).await.context("cannot create the database")?;
        // MySQL cannot rename a database, so clients may have written to it by now, and only the user may drop it.
        self.load_database(copy)
            .await
            .with_context(|| format!("{target} is incomplete, so drop it before you try again"))
    }

    async fn load_database(&self, copy: &DatabaseCopy) -> Result<()> {
        let database = literal(&copy.name);
        self.control.run(&format!("ALTER DATABASE {} READ ONLY = 0", identifier(&copy.name))).await?;
        self.pipe_database(copy, &SCHEMA).await?;
        // mysqldump rounds a FLOAT. As a DOUBLE it is written with every digit, and fits its column in the copy exactly.
        for column in self.maintenance.rows(&format!("{FLOATS} AND table_schema = {database}")).await? {
            self.control
                .run(&format!("ALTER TABLE {} MODIFY {} DOUBLE", full_name(&column), identifier(&column["field"])))
                .await?;
        }
        self.pipe_database(copy, &ROWS).await?;
        // Beside the original, an event of the copy could do the same work a second time.
        if copy.target_name == copy.name {
            self.set_loaded_events().await?;
        } else {
            self.suspend_events().await?;
        }
        self.pipe_database(copy, &TRIGGERS_AND_EVENTS).await
    }

    async fn pipe_database(&self, copy: &DatabaseCopy, part: &[&str]) -> Result<()> {
        let mut dump = self.client("mysqldump")?;
        skip_stale_views(&self.maintenance, dump.args(DUMP).args(part)).await?;
        dump.args(["--", &copy.name]);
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
        let [dumped, loaded] = pipe(&mut dump, &mut load).await?;
        ensure!(loaded.status.success(), "it does not load: {}", client_error(&loaded.stderr));
        dumped.checked().map(drop).context("mysqldump has failed")
    }
}
