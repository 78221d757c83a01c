//! Logical backups by mysqldump.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    io::{BufRead, BufReader},
    time::Duration,
};

use anyhow::{Result, ensure};
use ashlar_agent::{RestoreSource, Sink};
use ashlar_engine_kit::driver::POLL_INTERVAL;
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

use super::{
    MySql, list,
    restore::{LOADING, WITHOUT_DURABILITY},
    session::{ADDRESS, PORT, Row, Session, USER, full_name, identifier, literal},
};

const DUMP: [&str; 8] = [
    "--all-databases",
    "--single-transaction",
    "--source-data=2",
    "--set-gtid-purged=ON",
    "--routines",
    "--events",
    "--triggers",
    "--hex-blob",
];
/// Writers queue up behind the lock that a dump takes for a moment.
const MAX_LOCK_SECONDS: u32 = 15;
const PREPARED_TIME: Duration = Duration::from_secs(30);
const TABLESPACES: &str = "SELECT name AS name, zip_page_size AS size FROM information_schema.innodb_tablespaces \
    WHERE space_type = 'General' AND name <> 'mysql'";
const REFERENCE_SYSTEMS: &str = "SELECT srs_id AS id, srs_name AS name, definition AS definition \
    FROM information_schema.st_spatial_reference_systems WHERE srs_id <> 0 AND NOT organization <=> 'EPSG'";
/// Views over a table or a column that is gone. mysqldump fails on them, and no server could create them again.
const STALE_VIEWS: &str = "SELECT table_schema AS db, table_name AS name FROM information_schema.tables \
    WHERE table_type = 'VIEW' AND table_comment <> 'VIEW'";
/// The columns whose values mysqldump rounds.
pub const FLOATS: &str = "SELECT table_schema AS db, table_name AS name, column_name AS field \
    FROM information_schema.columns JOIN information_schema.tables USING (table_schema, table_name) \
    WHERE data_type = 'float' AND table_type = 'BASE TABLE' AND generation_expression = '' \
    AND table_schema NOT IN ('mysql', 'sys', 'performance_schema')";
const NO_SUCH_TABLESPACE: &str = "ERROR 3510 ";

/// The statements that create the general tablespaces which the tables of a dump are in.
fn tablespaces(dump: impl BufRead) -> Result<String> {
    let mut all = BTreeMap::new();
    for line in dump.split(b'\n') {
        let line = line?;
        let Some(line) = str::from_utf8(&line).ok().filter(|text| text.starts_with(") /*!50100 TABLESPACE `")) else {
            continue;
        };
        let name = line.split_once("TABLESPACE ").and_then(|(_, rest)| rest.split_once(" */")).unwrap_or_default().0;
        let size =
            line.split_once(" KEY_BLOCK_SIZE=").and_then(|(_, rest)| rest.split([' ', ';']).next()?.parse::<u8>().ok());
        // In a name that is properly quoted, backticks come in pairs.
        let inner = name
            .strip_prefix('`')
            .and_then(|text| text.strip_suffix('`'))
            .filter(|text| !text.replace("``", "").contains('`'));
        if inner.is_some_and(|inner| !inner.starts_with("innodb_") && inner != "mysql") {
            all.insert(name.to_owned(), size.map(|size| format!(" FILE_BLOCK_SIZE = {size}K")).unwrap_or_default());
        }
    }
    Ok(all.iter().map(|(name, size)| format!("CREATE TABLESPACE {name}{size} ENGINE = InnoDB; ")).collect())
}

/// Has `command` leave the stale views out, and returns them.
pub async fn skip_stale_views(session: &Session, command: &mut Command) -> Result<Vec<Row>> {
    let views = session.rows(STALE_VIEWS).await?;
    command.args(views.iter().map(|view| format!("--ignore-table={}.{}", &view["db"], &view["name"])));
    Ok(views)
}

/// The code and line of a client's error. The rest of its message could quote the data.
pub fn client_error(stderr: &str) -> &str {
    let line = stderr.lines().find(|line| line.starts_with("ERROR"));
    line.and_then(|line| line.split(':').next()).unwrap_or("the client has failed")
}

/// Statements for what tables need and mysqldump leaves out. They go before the dump.
async fn preamble(session: &Session) -> Result<String> {
    let mut text = "SET sql_log_bin = 0, sql_mode = '';\n".to_owned();
    for row in session.rows(TABLESPACES).await? {
        let size = if &row["size"] == "0" { String::new() } else { format!(" FILE_BLOCK_SIZE = {}", &row["size"]) };
        text += &format!("CREATE TABLESPACE {}{size} ENGINE = InnoDB;\n", identifier(&row["name"]));
    }
    for row in session.rows(REFERENCE_SYSTEMS).await? {
        let id = &row["id"];
        let name = literal(&row["name"]);
        let definition = literal(&row["definition"]);
        text += &format!("CREATE SPATIAL REFERENCE SYSTEM IF NOT EXISTS {id} NAME {name} DEFINITION {definition};\n");
    }
    Ok(text + "SET sql_log_bin = 1, sql_mode = DEFAULT;\n")
}

impl MySql {
    pub fn client(&self, program: &str) -> Result<Command> {
        let login = format!("[client]\nuser={USER}\npassword={}\nhost={ADDRESS}\nport={PORT}\n", self.password);
        let mut command = Command::new(program);
        command.arg(format!("--defaults-file={}", self.write_private("client.cnf", &login)?));
        command.args(["--max-allowed-packet=1G", "--default-character-set=utf8mb4"]);
        Ok(command)
    }

    /// Kills a dump whose FLUSH TABLES waits too long, since every writer waits behind it.
    async fn limit_lock_wait(&self) -> Result<Infallible> {
        let stuck = format!(
            "SELECT id AS id FROM information_schema.processlist \
             WHERE user = '{USER}' AND info LIKE 'FLUSH %TABLES%' AND time > {MAX_LOCK_SECONDS}"
        );
        loop {
            sleep(Duration::from_secs(2)).await;
            if let Some(row) = self.probe.rows(&stuck).await?.first() {
                self.probe.run(&format!("KILL CONNECTION {}", &row["id"])).await?;
                anyhow::bail!("a statement that has run for more than {MAX_LOCK_SECONDS} s is in the way");
            }
        }
    }

    /// Waits for prepared XA transactions to end. A dump has their GTIDs and not their rows, so the binlog could not be
    /// applied after it.
    async fn wait_for_prepared(&self) -> Result<()> {
        let prepared = || async {
            anyhow::Ok(BTreeSet::from_iter(
                self.maintenance.rows("XA RECOVER").await?.iter().map(|row| row["data"].to_owned()),
            ))
        };
        let mut left = prepared().await?;
        let started = Instant::now();
        while !left.is_empty() && started.elapsed() < PREPARED_TIME {
            sleep(25 * POLL_INTERVAL).await;
            left = &left & &prepared().await?;
        }
        let is_archived = self.context.configuration().is_some_and(|configuration| configuration.archived);
        let names = list(&Vec::from_iter(left.iter().map(|name| literal(name))));
        ensure!(
            left.is_empty() || !is_archived,
            "XA transactions stay prepared: {names}. Commit them or roll them back"
        );
        Ok(())
    }

    /// Returns what users should know of the dump.
    pub async fn send_dump(&self, sink: &mut Sink<'_>) -> Result<Vec<String>> {
        self.wait_for_prepared().await?;
        // The snapshot does not cover the schema, so a backup lock does. The lock ends with this connection.
        let holder = self.control.another();
        let mut command = self.client("mysqldump")?;
        let id =
            holder.row("SET lock_wait_timeout = 60; LOCK INSTANCE FOR BACKUP; SELECT connection_id() AS id").await?;
        let stale = skip_stale_views(&holder, command.args(DUMP)).await?;
        sink.send(preamble(&holder).await?.as_bytes()).await?;
        tokio::select! {
            result = sink.run(&mut command) => result?,
            Err(error) = self.limit_lock_wait() => return Err(error),
        }
        ensure!(holder.row("SELECT connection_id() AS id").await?["id"] == id["id"], "its lock on the schema was lost");
        let notice = |rows: &[Row], what: &str| {
            let names = Vec::from_iter(BTreeSet::from_iter(rows.iter().map(full_name)));
            (!names.is_empty()).then(|| format!("{what}: {}.", list(&names)))
        };
        let notices = [
            notice(&stale, "It lacks these views, which name a table or a column that is gone"),
            notice(&holder.rows(FLOATS).await?, "It has only six digits of each FLOAT in these tables"),
        ];
        Ok(notices.into_iter().flatten().collect())
    }

    /// Loads the dump into a new data directory, and leaves the server running.
    pub async fn load_dump(&self, source: &RestoreSource) -> Result<()> {
        let mut error = self.try_to_load(source, "").await?;
        // An older agent's dump does not create its tablespaces.
        if error.as_ref().is_some_and(|error| error.starts_with(NO_SUCH_TABLESPACE)) {
            error =
                self.try_to_load(source, &source.read_full(|dump| tablespaces(BufReader::new(dump))).await?).await?;
        }
        ensure!(error.is_none(), "the dump does not load: {}", error.unwrap_or_default());
        self.set_loaded_events().await
    }

    /// Returns the client's error, if it fails.
    async fn try_to_load(&self, source: &RestoreSource, first: &str) -> Result<Option<String>> {
        self.initialize(&LOADING).await?;
        self.control.run(&format!("{WITHOUT_DURABILITY}; {first}DO 0")).await?;
        let loaded = source.pipe_into(self.client("mysql")?.arg("--binary-mode")).await?;
        Ok((!loaded.status.success()).then(|| client_error(&loaded.stderr).into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tablespaces_of_a_dump_that_does_not_create_them_are_found_in_its_tables() {
        let dump = ") /*!50100 TABLESPACE `mysql` */ ENGINE=InnoDB;\n) /*!50100 TABLESPACE `innodb_system` */ ENGINE=InnoDB;\n\
            ) /*!50100 TABLESPACE `a``b` */ ENGINE=InnoDB;\n) /*!50100 TABLESPACE `z` */ ENGINE=InnoDB KEY_BLOCK_SIZE=8;\n\
            ) /*!50100 TABLESPACE `x`; DROP DATABASE `d` */\nINSERT INTO t VALUES (') /*!50100 TABLESPACE `no` */');\n";
        assert_eq!(
            tablespaces(dump.as_bytes()).unwrap(),
            "CREATE TABLESPACE `a``b` ENGINE = InnoDB; CREATE TABLESPACE `z` FILE_BLOCK_SIZE = 8K ENGINE = InnoDB; "
        );
    }
}
