//! All that a client can create or change in MySQL, followed through each action of the operator.

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, eventually};
use jiff::Timestamp;
use serde_json::json;

use super::{Database, Engine, Login, PASSWORD};
use crate::backup::{self, Store};

const REFUSED: [&str; 7] = [
    "CREATE TABLE shop.t (i int) ENGINE = MyISAM",
    "CREATE TABLE shop.t (i int) ENGINE = MEMORY",
    "CREATE TABLE shop.t (i int) ENGINE = ARCHIVE",
    "CREATE TABLE shop.t (i int) ENGINE = MERGE",
    "CREATE TABLE shop.t (i int NOT NULL) ENGINE = CSV",
    "ALTER TABLE shop.items ENGINE = MyISAM",
    "UNINSTALL PLUGIN clone",
];

/// Its name, what makes it, and a query that gives 1 while it is there.
const KEPT: [(&str, &str, &str); 13] = [
    (
        "rows",
        "CREATE TABLE shop.items (id int PRIMARY KEY); INSERT shop.items VALUES (1)",
        "SELECT min(id) FROM shop.items",
    ),
    ("a BLACKHOLE table", "CREATE TABLE shop.sink (i int) ENGINE = BLACKHOLE", "SELECT count(*) + 1 FROM shop.sink"),
    (
        "a tablespace",
        "CREATE TABLESPACE space; CREATE TABLE shop.placed (i int) TABLESPACE space; INSERT shop.placed VALUES (1)",
        "SELECT i FROM shop.placed",
    ),
    (
        "a user with a role",
        "CREATE ROLE clerk; CREATE USER ann IDENTIFIED BY 'x' DEFAULT ROLE clerk; GRANT ALL ON shop.* TO ann",
        "SELECT count(*) FROM mysql.default_roles WHERE user = 'ann'",
    ),
    ("a view", "CREATE VIEW shop.one AS SELECT 1 AS i", "SELECT i FROM shop.one"),
    ("a routine", "CREATE FUNCTION shop.unit() RETURNS int DETERMINISTIC RETURN 1", "SELECT shop.unit()"),
    (
        "a trigger",
        "CREATE TRIGGER shop.guard BEFORE INSERT ON shop.placed FOR EACH ROW SET NEW.i = 1",
        "SELECT count(*) FROM information_schema.triggers WHERE trigger_name = 'guard'",
    ),
    (
        "an event that runs",
        "CREATE TABLE shop.beat (pod text); INSERT shop.beat VALUES (''); \
         CREATE DEFINER = ann EVENT shop.tick ON SCHEDULE EVERY 1 SECOND DO UPDATE shop.beat SET pod = @@hostname",
        "SELECT pod = @@hostname AND definer = 'ann@%' FROM shop.beat, information_schema.events WHERE event_name = 'tick'",
    ),
    (
        "an event that is disabled",
        "CREATE EVENT shop.wipe ON SCHEDULE EVERY 1 SECOND DISABLE DO DELETE FROM shop.items",
        "SELECT status = 'DISABLED' FROM information_schema.events WHERE event_name = 'wipe'",
    ),
    ("time zones", "DO 0", "SELECT convert_tz('2026-07-15 11:00', 'UTC', 'Europe/Berlin') = '2026-07-15 13:00'"),
    (
        "a plugin",
        "INSTALL PLUGIN mysql_no_login SONAME 'mysql_no_login.so'",
        "SELECT count(*) FROM information_schema.plugins WHERE plugin_name = 'mysql_no_login'",
    ),
    (
        "a component",
        "INSTALL COMPONENT 'file://component_query_attributes'",
        "SELECT mysql_query_attribute_string('none') IS NULL",
    ),
    (
        "a spatial reference system",
        "CREATE SPATIAL REFERENCE SYSTEM 1000001 NAME 'own' DEFINITION 'GEOGCS[\"own\",DATUM[\"d\",\
         SPHEROID[\"s\",6378137,298.25]],PRIMEM[\"p\",0],UNIT[\"degree\",0.0174],AXIS[\"Lat\",NORTH],AXIS[\"Lon\",EAST]]'",
        "SELECT count(*) FROM information_schema.st_spatial_reference_systems WHERE srs_id = 1000001",
    ),
];
/// From before such tables were refused.
const OLD_TABLE: &str = "CREATE TABLE shop.old (i int) ENGINE = MyISAM; INSERT shop.old VALUES (1)";
const PREPARED: &str =
    "CREATE TABLE shop.pending (i int); XA START 'x'; INSERT shop.pending VALUES (1); XA END 'x'; XA PREPARE 'x'";
/// In the full backup, and over by the time of the restore.
const ENDED_EVENT: &str = "CREATE EVENT shop.once ON SCHEDULE AT now() + INTERVAL 5 SECOND DISABLE DO DO 0";
/// In the binlog only. The table becomes InnoDB, and could have no key otherwise.
const AFTER_THE_DUMP: &str =
    "DROP EVENT shop.once; SET sql_mode = ''; CREATE TABLE shop.imported (id int PRIMARY KEY) ENGINE = CSV";
/// As a dump of all databases has it.
const OLD_PLUGIN: &str = "INSERT mysql.plugin VALUES ('rpl_semi_sync_master', 'semisync_master.so')";
/// This component refuses the generated passwords, which have no symbols.
const POLICY: &str = "INSTALL COMPONENT 'file://component_validate_password'";
const UNLOGGED: &str = "SET GLOBAL super_read_only = OFF; SET sql_log_bin = 0";

/// Whether it is done on the primary, what is done, and a query that gives 1 there once it is set back.
const SET_BACK: [(bool, &str, &str); 7] = [
    (true, "SET GLOBAL sync_binlog = 0", "SELECT @@sync_binlog"),
    (true, "SET PERSIST innodb_flush_log_at_trx_commit = 2", "SELECT @@innodb_flush_log_at_trx_commit"),
    (true, "SET GLOBAL rpl_semi_sync_source_enabled = OFF", "SELECT @@rpl_semi_sync_source_enabled"),
    (
        true,
        "DROP USER ashlar@'127.0.0.1'",
        "SELECT count(*) FROM mysql.user WHERE user = 'ashlar' AND super_priv = 'Y'",
    ),
    (
        true,
        "ALTER USER ashlar_replica ACCOUNT LOCK",
        "SELECT account_locked = 'N' FROM mysql.user WHERE user = 'ashlar_replica'",
    ),
    (false, "SET GLOBAL super_read_only = OFF", "SELECT @@super_read_only"),
    (
        false,
        "STOP REPLICA SQL_THREAD",
        "SELECT count(*) FROM information_schema.processlist WHERE state LIKE '%has read all%'",
    ),
];

/// Runs the statements on one connection.
async fn run(login: &Login, statements: &str) -> Result<()> {
    let mut client = login.connect().await?;
    for statement in statements.split("; ") {
        client.column(statement).await.with_context(|| statement.to_owned())?;
    }
    Ok(())
}

async fn until_true(login: &Login, what: &str, query: &str) -> Result<()> {
    eventually(what, 120, async || {
        let value = login.value(query).await?;
        ensure!(value == "1", "{query} gives {value}");
        Ok(())
    })
    .await
}

impl Database<'_> {
    async fn at_primary(self) -> Result<Login> {
        self.login_at(&self.primary().await?).await
    }

    async fn replica(self) -> Result<String> {
        self.replicas().await?.pop().context("there is no replica")
    }

    async fn has_all_after(self, action: &str) -> Result<()> {
        let login = self.at_primary().await?;
        for (name, _, query) in KEPT.iter().chain(&[("a table that was MyISAM", "", "SELECT i FROM shop.old")]) {
            until_true(&login, &format!("{name} after {action}"), query).await?;
        }
        println!("{:.0}: all is there after {action}", Timestamp::now());
        Ok(())
    }

    async fn wait_notice(self, words: &str) -> Result<()> {
        self.t.wait_for("Cluster", self.cluster, 120, |it| it["status"].to_string().contains(words)).await.map(drop)
    }

    async fn scale(self, replicas: u8) -> Result<()> {
        self.t.set("Cluster", self.cluster, "/spec/componentSpecs/0/replicas", replicas.into()).await
    }

    async fn configure(self, name: &str, key: &str, value: &str, phase: &str, words: &str) -> Result<()> {
        let change = json!([{"componentName": self.component_name, "parameters": [{"key": key, "value": value}]}]);
        crate::operations::request(self.t, self.cluster, name, "Reconfiguring", json!({"reconfigures": change}))
            .await?;
        crate::operations::ends(self.t, name, phase, words).await.map(drop)
    }

    /// Returns once the replica has a row that is written now.
    async fn replicates(self, id: u32) -> Result<()> {
        run(&self.at_primary().await?, &format!("INSERT shop.items VALUES ({id})")).await?;
        let query = format!("SELECT count(*) FROM shop.items WHERE id = {id}");
        // A replica has no role while it is being copied.
        let replica = eventually("a replica", 180, async || self.replica().await).await?;
        until_true(&self.login_at(&replica).await?, "a new row on the replica", &query).await
    }
}

async fn administer(database: Database<'_>) -> Result<()> {
    let primary = database.at_primary().await?;
    let replica = database.login_at(&database.replica().await?).await?;
    let side = |is_primary| if is_primary { &primary } else { &replica };
    let copy = replica.value("SELECT @@server_uuid").await?;
    for (is_primary, statement, _) in SET_BACK {
        run(side(is_primary), statement).await?;
    }
    for (is_primary, statement, query) in SET_BACK {
        until_true(side(is_primary), &format!("the undoing of {statement}"), query).await?;
    }
    run(&primary, "SET sql_log_bin = 0; DELETE FROM mysql.user WHERE user = 'kbreplicator'").await?;
    until_true(&primary, "a login that a dump lacks", "SELECT count(*) FROM mysql.user WHERE user = 'kbreplicator'")
        .await?;
    run(&replica, "FLUSH PRIVILEGES; FLUSH TABLES shop.items; STOP REPLICA; RESET REPLICA ALL").await?;
    let executed = replica.value("SELECT @@gtid_executed").await?;
    until_true(&primary, "the replica's FLUSH", &format!("SELECT gtid_subset('{executed}', @@gtid_executed)")).await?;
    database.replicates(2).await?;
    ensure!(replica.value("SELECT @@server_uuid").await? == copy, "the replica was copied again");

    let other = Login { host: primary.host.clone(), ..database.login_as("kbadmin").await? };
    run(&primary, "SET GLOBAL max_connections = 77; ALTER USER root IDENTIFIED BY 'x', kbadmin IDENTIFIED BY 'x'")
        .await?;
    for login in [&primary, &other] {
        until_true(login, &format!("the password of {}", login.user), "SELECT 1").await?;
    }
    database.wait_notice("innodb_flush_log_at_trx_commit, max_connections").await?;
    database.configure("limited", "innodb_io_capacity", "999999", "Failed", "another setting limits it").await?;

    run(
        &primary,
        "UPDATE mysql.user SET plugin = 'absent' WHERE user IN ('kbreplicator', 'kbprobe'); FLUSH PRIVILEGES",
    )
    .await?;
    until_true(&primary, "the accounts' plugins", "SELECT count(*) = 0 FROM mysql.user WHERE plugin = 'absent'")
        .await?;

    let secret = format!("{}-account-root", database.component());
    database.t.patch("Secret", &secret, json!({"stringData": {"password": PASSWORD}})).await?;
    until_true(&database.at_primary().await?, "the new password", "SELECT 1").await?;
    primary.run("DO 0").await.context("the old password has had no grace")
}

/// The wait names what no other pod could be given.
async fn hold_a_switchover(database: Database<'_>) -> Result<()> {
    let primary = database.at_primary().await?;
    let channel = "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = 3306 FOR CHANNEL 'own'";
    run(&primary, &format!("{channel}; START REPLICA SQL_THREAD FOR CHANNEL 'own'")).await?;
    let release = async {
        let is_named =
            |it: &serde_json::Value| it.to_string().contains("no other pod would have replication channel 'own'");
        eventually("the switchover to wait", 120, async || {
            ensure!(database.t.list("OpsRequest", "").await?.iter().any(is_named), "no request names the channel");
            Ok(())
        })
        .await?;
        run(&primary, "STOP REPLICA FOR CHANNEL 'own'; RESET REPLICA ALL FOR CHANNEL 'own'").await
    };
    let replica = database.replica().await?;
    tokio::try_join!(database.switch_to(&replica), release).map(drop)
}

/// The replica is as a clone leaves it, and another is asked for.
async fn scale_out_with_an_old_table(database: Database<'_>) -> Result<()> {
    let t = database.t;
    let replica = database.replica().await?;
    run(&database.login_at(&replica).await?, &format!("{UNLOGGED}; TRUNCATE shop.old")).await?;
    t.kill_container(&replica, database.component_name).await?;
    database.scale(3).await?;
    for pod in [&*replica, "my-mysql-2"] {
        let is_named =
            |wait: &str| wait.contains(pod) && wait.contains("`shop`.`old`") && wait.contains("ENGINE=InnoDB");
        t.wait_for("Cluster", database.cluster, 240, |it| ashlar_e2e::waits(it).lines().any(is_named)).await?;
    }
    run(&database.at_primary().await?, "ALTER TABLE shop.old ENGINE = InnoDB").await?;
    t.wait_running(database.cluster).await?;
    until_true(&database.login_at(&replica).await?, "the row on the replica", "SELECT i FROM shop.old").await
}

#[test]
fn mysql_keeps_or_refuses_all_that_a_client_can_make() {
    Live::concurrent().run(async |t| {
        let (store, database) =
            tokio::try_join!(Store::start(t), Database::create(t, Engine::MySql, json!({"replicas": 2})))?;
        let login = database.at_primary().await?;
        run(&login, "CREATE DATABASE shop").await?;
        for (_, statements, _) in KEPT {
            run(&login, statements).await?;
        }
        for statement in REFUSED {
            let refusal = login.run(statement).await.err().map(|error| format!("{error:#}")).unwrap_or_default();
            ensure!(
                refusal.contains("is disabled") || refusal.contains("can not be unloaded"),
                "{statement}: {refusal}"
            );
        }

        database.configure("permit", "disabled_storage_engines", "CSV", "Succeed", "").await?;
        database.wait_healthy_after(0).await?;
        run(&database.at_primary().await?, OLD_TABLE).await?;
        database.has_all_after("a restart").await?;
        run(&database.at_primary().await?, ENDED_EVENT).await?;
        store
            .serve(database.cluster, json!({"enabled": true, "method": "xtrabackup", "pitrEnabled": true}), None)
            .await?;
        let log = backup::archive_with_window(t).await?;
        run(&database.at_primary().await?, PREPARED).await?;
        run(&database.at_primary().await?, AFTER_THE_DUMP).await?;

        administer(database).await?;
        run(&database.at_primary().await?, OLD_PLUGIN).await?;
        run(&database.at_primary().await?, POLICY).await?;
        hold_a_switchover(database).await?;
        database.has_all_after("a switchover").await?;
        let epoch = database.epoch().await?;
        t.kill_container(&database.primary().await?, database.component_name).await?;
        database.wait_healthy_after(epoch).await?;
        database.has_all_after("a failover").await?;

        scale_out_with_an_old_table(database).await?;
        database.switch_to("my-mysql-2").await?;
        database.has_all_after("a scale-out").await?;
        let epoch = database.epoch().await?;
        database.scale(2).await?;
        t.wait_gone("Pod", "my-mysql-2").await?;
        database.wait_healthy_after(epoch).await?;
        database.has_all_after("a scale-in").await?;

        let time = format!("{:.0}", Timestamp::now());
        let replica = database.replica().await?;
        let restore = async {
            t.wait_for("Backup", &log, 120, |it| it["status"]["timeRange"]["end"].as_str() > Some(&time)).await?;
            let mut copy =
                backup::copy_of(t, database.cluster, "copy", json!({"spec": {"restore": backup::source(&log, &time)}}))
                    .await?;
            copy["spec"]["componentSpecs"][0]["replicas"] = 1.into();
            t.create(copy).await?;
            backup::restored(t, "copy").await?;
            let copy = Database { cluster: "copy", ..database };
            copy.has_all_after("a restore").await?;
            run(&copy.at_primary().await?, "XA COMMIT 'x'").await?;
            backup::remove_cluster(t, "copy").await
        };
        let rebuild = async {
            let rebuild =
                json!({"componentName": database.component_name, "inPlace": true, "instances": [{"name": replica}]});
            let spec = json!({"force": true, "rebuildFrom": [rebuild]});
            crate::operations::request(t, database.cluster, "rebuild", "RebuildInstance", spec).await?;
            crate::operations::ends(t, "rebuild", "Succeed", "").await?;
            database.wait_healthy_after(0).await
        };
        tokio::try_join!(restore, rebuild)?;
        store.serve(database.cluster, json!({"enabled": false, "pitrEnabled": false}), None).await?;

        run(&database.at_primary().await?, &format!("{UNLOGGED}; INSERT shop.items VALUES (3)")).await?;
        database.switch_to(&replica).await?;
        database.has_all_after("a rebuild").await?;
        let primary = database.at_primary().await?;
        until_true(&primary, "the row that was not logged", "SELECT count(*) FROM shop.items WHERE id = 3").await?;
        run(&primary, "XA COMMIT 'x'; RESET BINARY LOGS AND GTIDS").await?;
        database.replicates(4).await?;
        let has_two = "SELECT count(*) = 0 FROM mysql.user WHERE user_attributes->'$.additional_password' IS NOT NULL";
        until_true(&primary, "the end of the old password", has_two).await?;
        store.empty().await
    });
}
