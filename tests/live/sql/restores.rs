//! Increments, volume snapshots and each kind of restore, checked row by row against what the writers were told.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually, name, waits};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Database, Engine, Writers};
use crate::backup::{self, Store};

/// The rows that a restore must have, and those that it must not have.
struct Expected {
    present: Vec<u64>,
    absent: Vec<u64>,
}

impl Expected {
    /// What a restore to some time within `work` must give.
    async fn around<T>(writers: &Writers, start: Instant, work: impl Future<Output = Result<T>>) -> Result<(Self, T)> {
        writers.resume_everywhere().await?;
        let present = writers.since(start).iter().map(|ack| ack.row).collect();
        let result = work.await?;
        let end = Instant::now();
        writers.resume_everywhere().await?;
        let absent = writers.since(end).iter().filter(|ack| ack.begun > end).map(|ack| ack.row).collect();
        Ok((Self { present, absent }, result))
    }

    fn check(&self, what: &str, rows: &HashSet<u64>) -> Result<()> {
        let lost = self.present.iter().filter(|row| !rows.contains(row)).count();
        let early = self.absent.iter().filter(|row| rows.contains(row)).count();
        println!("{what}: {lost} of {} rows lost, {early} of {} later ones", self.present.len(), self.absent.len());
        ensure!((lost, early) == (0, 0) && !self.present.is_empty(), "{what} has the wrong rows");
        Ok(())
    }

    async fn check_every_pod(&self, what: &str, database: Database<'_>) -> Result<()> {
        for pod in database.t.pods(database.cluster).await? {
            eventually(what, 20, async || self.check(what, &database.rows(name(&pod)).await?)).await?;
        }
        Ok(())
    }
}

fn parse_rows(text: &str) -> Result<HashSet<u64>> {
    Ok(text.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
}

impl Database<'_> {
    /// A shell command that prints the rows of the ledger in a database.
    fn rows_command(self, database: &str) -> String {
        self.choose(
            format!("psql -U postgres -XAt -d '{database}' -c 'SELECT id FROM ledger.entries'"),
            format!("MYSQL_PWD=$MYSQL_ROOT_PASSWORD mysql -uroot -Ne 'SELECT id FROM entries' '{database}'"),
        )
    }

    /// Creates, fills, renames and drops tables until it is dropped.
    async fn churn(self) -> Result<()> {
        let mut client = self.login().await?.connect().await?;
        for round in 0..100_000 {
            let table = format!("ledger.t{round}");
            client.column(&format!("CREATE TABLE {table} (id BIGINT PRIMARY KEY)")).await?;
            client.column(&format!("INSERT INTO {table} VALUES (1), (2)")).await?;
            client.column(&format!("ALTER TABLE {table} RENAME TO {}u{round}", self.choose("", "ledger."))).await?;
            if round % 4 > 0 {
                client.column(&format!("DROP TABLE ledger.u{round}")).await?;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    async fn take_under_churn(self, name: &str, method: &str) -> Result<Value> {
        let component = self.component();
        tokio::select! {
            result = backup::take(self.t, name, &component, method) => result,
            result = self.churn() => result.and(Err(anyhow::anyhow!("the backup has not ended"))),
        }
    }
}

fn size(status: &Value) -> u64 {
    status["totalSize"].as_str().and_then(|text| text.parse().ok()).unwrap_or_default()
}

fn increments_restore_into_another_namespace(engine: Engine, version: &str) {
    Live::concurrent().run(async |t| {
        let changes = json!({"replicas": 2, "serviceVersion": version});
        let (store, database) = tokio::try_join!(Store::start(t), Database::create(t, engine, changes))?;
        store.use_tls().await?;
        let method = database.method();
        let increment = format!("{method}-inc");
        store.serve(database.cluster, json!({"method": method, "enabled": true, "cronExpression": "0 0 29 2 *"}), None).await?;
        let start = Instant::now();
        let writers = database.writers().await?;
        let login = database.login().await?;
        let numbers = database.choose(
            "SELECT n, md5(n::text) FROM generate_series(1, 300000) n",
            "WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 550) \
             SELECT a.n * 1000 + b.n, md5(a.n * 1000 + b.n) FROM s a, s b",
        );
        for table in ["kept", "dropped"] {
            login.run(&format!("CREATE TABLE ledger.{table} (id INT PRIMARY KEY, digest CHAR(32))")).await?;
            login.run(&format!("INSERT INTO ledger.{table} {numbers}")).await?;
        }
        if engine == Engine::MySql {
            login.run("CREATE TABLE ledger.odd (id INT PRIMARY KEY, f FLOAT, old INT); INSERT ledger.odd VALUES (1, 16777215, 0)").await?;
            login.run("CREATE VIEW ledger.stale AS SELECT old FROM ledger.odd; ALTER TABLE ledger.odd DROP COLUMN old").await?;
        }
        let full = database.take_under_churn("full", method).await?;
        assert_eq!(full["actions"][0]["targetPodName"], database.replicas().await?.concat());
        assert!(backup::condition(&json!({"status": full}), "Notice").is_null(), "{full}");

        login.run("DROP TABLE ledger.dropped").await?;
        backup::take(t, "first", &database.component(), &increment).await?;
        // The chain goes on across a change of the pod that is read.
        database.switch_to(&database.replicas().await?[0]).await?;
        let login = database.login().await?;
        backup::take(t, "second", &database.component(), &increment).await?;
        login.run("UPDATE ledger.kept SET digest = 'changed' WHERE id = 1001").await?;
        let sum = "SELECT concat(count(*), ' ', min(digest), ' ', sum(ascii(digest))) FROM ledger.kept";
        let kept = login.value(sum).await?;
        let (expected, third) = Expected::around(&writers, start, backup::take(t, "third", &database.component(), &increment)).await?;
        drop(writers);
        println!("the full backup has {} bytes, and the last increment {}", size(&full), size(&third));
        assert!(third["parentBackupName"] == "second" && size(&third) < size(&full) / 2, "{third}");

        t.patch("Backup", "full", json!({"spec": {"retentionPeriod": "1s"}})).await?;
        t.wait_for("Backup", "full", 30, |it| waits(it).contains("builds on it")).await?;

        let other = format!("{}-b", t.namespace);
        t.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": other}})).await?;
        let from = format!("{}/{}", t.namespace, database.cluster);
        t.ashlar(&["restore", "copy", "-n", &other, "--from", &from, "--replicas", "1", "--no-schedule"]).await?.success()?;
        let pod = format!("copy-{}-0", database.component_name);
        let run = async |script: &str| t.kubectl(&["-n", &other, "exec", &pod, "-c", database.component_name, "--", "sh", "-c", script]).await;
        let read = database.rows_command(database.choose("postgres", "ledger"));
        expected.check("the copy", &parse_rows(&run(&read).await?)?)?;
        let client = database.choose("psql -U postgres -XAtc", "MYSQL_PWD=$MYSQL_ROOT_PASSWORD mysql -uroot -Ne");
        assert_eq!(run(&format!("{client} \"{sum}\"")).await?.trim(), kept);
        assert!(run(&format!("{client} 'SELECT 1 FROM ledger.dropped'")).await.is_err());
        if engine == Engine::MySql {
            assert_eq!(run(&format!("{client} 'SELECT cast(f AS SIGNED) FROM ledger.odd'")).await?.trim(), "16777215");
        }
        let schedules = t.kubectl(&["-n", &other, "get", "backupschedules", "-o=jsonpath={..schedules[*].enabled}"]).await?;
        assert!(!schedules.contains("true") && t.list_in(&other, "Pod", "app.kubernetes.io/instance=copy").await?.len() == 1);
        t.delete("Namespace", &other).await?;
        store.empty().await
    });
}

#[test]
fn postgresql_increments_restore_into_another_namespace() {
    increments_restore_into_another_namespace(Engine::Postgres, "18.4.0");
}

#[test]
fn mysql_increments_restore_into_another_namespace() {
    increments_restore_into_another_namespace(Engine::MySql, "8.4.2");
}

#[test]
fn mysql_8_0_increments_restore_into_another_namespace() {
    increments_restore_into_another_namespace(Engine::MySql, "8.0.33");
}

#[test]
fn a_mysql_dump_moves_to_the_next_series_despite_a_stale_view() {
    Live::concurrent().run(async |t| {
        let changes = json!({"replicas": 1, "serviceVersion": "8.0.33"});
        let (store, database) = tokio::try_join!(Store::start(t), Database::create(t, Engine::MySql, changes))?;
        store.serve(database.cluster, json!({"method": "mysqldump"}), None).await?;
        let start = Instant::now();
        let writers = database.writers().await?;
        let login = database.login().await?;
        login.run("CREATE TABLE ledger.odd (id INT PRIMARY KEY, old INT); CREATE VIEW ledger.stale AS SELECT old FROM ledger.odd").await?;
        login.run("ALTER TABLE ledger.odd DROP COLUMN old").await?;
        let (expected, dump) = Expected::around(&writers, start, backup::take(t, "dump", &database.component(), "mysqldump")).await?;
        drop(writers);
        assert!(backup::condition(&json!({"status": dump}), "Notice")["message"].to_string().contains("stale"), "{dump}");
        let mut manifest = backup::copy_of(t, database.cluster, "copy", json!({"spec": {"restore": backup::source("dump", "")}})).await?;
        manifest["spec"]["componentSpecs"][0]["serviceVersion"] = "8.4.2".into();
        t.create(manifest).await?;
        backup::restored(t, "copy").await?;
        expected.check_every_pod("the copy", Database { cluster: "copy", ..database }).await?;
        store.empty().await
    });
}

fn snapshots_start_clusters_recoveries_and_replicas(engine: Engine) {
    Live::concurrent().run(async |t| {
        backup::enable_snapshots(t).await?;
        let (store, database) = tokio::try_join!(Store::start(t), Database::create(t, engine, json!({"replicas": 1})))?;
        let start = Instant::now();
        let writers = database.writers().await?;
        store.serve(database.cluster, json!({"method": "volume-snapshot", "pitrEnabled": true}), None).await?;
        let log = backup::archive_with_window(t).await?;
        let (at_snapshot, _) =
            Expected::around(&writers, start, database.take_under_churn("snapshot", "volume-snapshot")).await?;
        tokio::time::sleep(Duration::from_secs(2)).await;
        let (at_time, time) = Expected::around(&writers, start, async { Ok(Timestamp::now().to_string()) }).await?;
        assert!(store.files("data.zst").await?.is_empty());

        for (cluster, source, expected) in
            [("copy", backup::source("snapshot", ""), at_snapshot), ("later", backup::source(&log, &time), at_time)]
        {
            let copy = database.copy_of(cluster, 1, json!({"spec": {"restore": source}})).await?;
            backup::restored(t, cluster).await?;
            let claim = t.get("PersistentVolumeClaim", &format!("data-{}-0", copy.component())).await?;
            assert!(claim["spec"]["dataSource"]["name"].to_string().contains("snapshot-data"), "{claim}");
            expected.check_every_pod(cluster, copy).await?;
            copy.login().await?.run("INSERT INTO ledger.entries VALUES (8888888)").await?;
            backup::remove_cluster(t, cluster).await?;
        }

        let scaling = json!({"scaleOut": {"replicaChanges": 1, "fromBackup": {"name": "snapshot"}}});
        database.operate("HorizontalScaling", "horizontalScaling", scaling).await?;
        database.wait_healthy_after(0).await?;
        let replica = database.replicas().await?.concat();
        assert!(!t.kubectl(&["logs", &replica]).await?.contains("it is copying"), "the snapshot was of no use");
        database.switch_to(&replica).await?;
        assert_eq!(writers.count_lost().await?.1, 0);
        drop(writers);

        let first = t.kubectl(&["get", "backup", "snapshot", "-o=jsonpath={.status.volumeSnapshots[0].name}"]).await?;
        t.kubectl(&["delete", "volumesnapshot", &first]).await?;
        t.wait_for("Backup", "snapshot", 30, |it| backup::condition(it, "Intact")["status"] == "False").await?;
        store.serve(database.cluster, json!({"pitrEnabled": false}), None).await?;
        store.empty().await?;
        assert_eq!(t.kubectl(&["get", "volumesnapshots", "-o=name"]).await?, "");
        Ok(())
    });
}

#[test]
fn postgresql_snapshots_start_clusters_recoveries_and_replicas() {
    snapshots_start_clusters_recoveries_and_replicas(Engine::Postgres);
}

#[test]
fn mysql_snapshots_start_clusters_recoveries_and_replicas() {
    snapshots_start_clusters_recoveries_and_replicas(Engine::MySql);
}

/// What a dump of one database would fail on, or would let reach into the original.
const AWKWARD_SCHEMA: [&str; 8] = [
    "CREATE TABLESPACE own",
    "CREATE TABLE ledger.parent (f FLOAT PRIMARY KEY)",
    "CREATE TABLE ledger.child (f FLOAT PRIMARY KEY, FOREIGN KEY (f) REFERENCES ledger.parent (f)) TABLESPACE own",
    "INSERT ledger.parent VALUES (16777215)",
    "INSERT ledger.child VALUES (16777215)",
    "CREATE PROCEDURE ledger.purge_all() DELETE FROM ledger.entries",
    "CREATE PROCEDURE ledger.harmless() DELETE FROM entries",
    "ALTER DATABASE ledger CHARACTER SET latin1",
];

async fn volumes(t: &Test, selector: &str) -> Result<HashSet<String>> {
    Ok(t.list("PersistentVolumeClaim", selector)
        .await?
        .iter()
        .map(|claim| claim["spec"]["volumeName"].to_string())
        .collect())
}

fn is_restored_in_place_and_one_database_at_a_time(engine: Engine) {
    Live::concurrent().run(async |t| {
        let (store, database) = tokio::try_join!(Store::start(t), Database::create(t, engine, json!({"replicas": 2})))?;
        let cluster = database.cluster;
        let start = Instant::now();
        let writers = database.writers().await?;
        if engine == Engine::MySql {
            let mut client = database.login().await?.connect().await?;
            for statement in AWKWARD_SCHEMA {
                client.column(statement).await?;
            }
        }
        let log = database.archive_to(&store).await?;
        let (at_time, time) = Expected::around(&writers, start, async { Ok(Timestamp::now().to_string()) }).await?;

        let source = database.choose("postgres", "ledger");
        let one = [cluster, "--time", &time, "--database", source];
        let refusal = backup::run_restore(t, &one).await.err().context("a database was overwritten")?;
        assert!(format!("{refusal:#}").contains("never overwritten"), "{refusal:#}");
        database
            .login()
            .await?
            .run(database.choose(r#"CREATE DATABASE "Old Ledger""#, "CREATE DATABASE `Old Ledger`"))
            .await?;
        if engine == Engine::MySql {
            database.login().await?.run("ALTER DATABASE ledger CHARACTER SET utf8mb4; DROP TABLE ledger.child; DROP TABLESPACE own").await?;
        }
        let printed = backup::run_restore(t, &[&one[..], &["--as", "Old Ledger"]].concat()).await?;
        if engine == Engine::MySql {
            let facts = "SELECT concat(default_character_set_name, ' ', (SELECT cast(f AS SIGNED) FROM `Old Ledger`.child), ' ', \
                (SELECT group_concat(routine_name) FROM information_schema.routines WHERE routine_schema = 'Old Ledger')) \
                FROM information_schema.schemata WHERE schema_name = 'ledger'";
            assert_eq!(database.login().await?.value(facts).await?, "utf8mb4 16777215 harmless");
            assert!(printed.contains("procedure purge_all"), "{printed}");
        }
        let replica = database.replicas().await?.concat();
        eventually("the database on the replica", 30, async || {
            at_time.check(
                "the database",
                &parse_rows(&database.shell(&replica, &database.rows_command("Old Ledger")).await?)?,
            )
        })
        .await?;

        // A restore that fails gives the Cluster its volumes back, with every row that was acknowledged.
        let own = format!("app.kubernetes.io/instance={cluster}");
        let old = volumes(t, &own).await?;
        backup::take(t, "bad", &database.component(), database.method()).await?;
        store.flip_a_bit(&store.files("/bad/data").await?.concat()).await?;
        let failure = backup::run_restore(t, &[cluster, "--in-place", "--backup", "bad"])
            .await
            .err()
            .context("it was restored")?;
        assert!(format!("{failure:#}").contains("damaged"), "{failure:#}");
        t.wait_running(cluster).await?;
        writers.resume_everywhere().await?;
        assert_eq!((writers.count_lost().await?.1, volumes(t, &own).await?), (0, old.clone()));
        assert!(volumes(t, "ashlar.dev/kept-from").await?.is_empty());
        drop(writers);

        let uid = t.get("Cluster", cluster).await?["metadata"]["uid"].take();
        let login = database.login().await?;
        let printed = backup::run_restore(t, &[cluster, "--in-place", "--time", &time]).await?;
        assert!(printed.contains("delete pvc"), "{printed}");
        database.wait_healthy_after(0).await?;
        at_time.check_every_pod("the Cluster", database).await?;
        login.run("INSERT INTO ledger.entries VALUES (8888888)").await?;
        database.login_as("kbadmin").await?.run("SELECT 1").await?;
        assert_eq!(
            (t.get("Cluster", cluster).await?["metadata"]["uid"].take(), volumes(t, "ashlar.dev/kept-from").await?),
            (uid, old)
        );

        // The new data gets an archive and a full backup of its own.
        backup::ends(t, &log, "Completed", "").await?;
        eventually("a new recovery window", 240, async || {
            let logs = t.list("Backup", "dataprotection.kubeblocks.io/backup-type=Continuous").await?;
            ensure!(
                logs.iter().any(|it| it["status"]["phase"] == "Running" && it["status"]["recoveryWindows"].is_array())
            );
            Ok(())
        })
        .await?;
        backup::remove_cluster(t, cluster).await?;
        assert_eq!(volumes(t, "ashlar.dev/kept-from").await?.len(), 2);
        store.empty().await
    });
}

#[test]
fn postgresql_is_restored_in_place_and_one_database_at_a_time() {
    is_restored_in_place_and_one_database_at_a_time(Engine::Postgres);
}

#[test]
fn mysql_is_restored_in_place_and_one_database_at_a_time() {
    is_restored_in_place_and_one_database_at_a_time(Engine::MySql);
}

#[test]
fn one_manifest_starts_empty_only_while_the_store_has_no_backup() {
    Live::concurrent().run(async |t| {
        let store = Store::start(t).await?;
        let mut manifest: Value = serde_saphyr::from_str(include_str!("../../../examples/postgresql.yaml"))?;
        let source = json!({"apiGroup": "dataprotection.kubeblocks.io", "kind": "BackupRepo", "name": t.namespace});
        let schedule = json!({"repoName": t.namespace, "method": "pg-basebackup", "pitrEnabled": true});
        json_patch::merge(&mut manifest["spec"], &json!({"restore": {"source": source}, "backup": schedule}));
        manifest["spec"]["componentSpecs"][0]["replicas"] = 1.into();
        let database = Database { t, engine: Engine::Postgres, cluster: "pg", component_name: "postgresql" };
        t.create(manifest.clone()).await?;
        assert_eq!(backup::condition(&t.wait_running("pg").await?, "Restore")["reason"], "NoBackup");
        let start = Instant::now();
        let writers = database.writers().await?;
        backup::archive_with_window(t).await?;
        backup::remove_cluster(t, "pg").await?;
        let expected =
            Expected { present: writers.since(start).iter().map(|ack| ack.row).collect(), absent: Vec::new() };
        drop(writers);

        // Only the store knows of the backups now, and it does not answer at first.
        for found in t.list("Backup", "").await? {
            t.patch("Backup", name(&found), json!({"spec": {"deletionPolicy": "Retain"}})).await?;
        }
        t.kubectl(&["delete", "backups", "--all", "--timeout=120s"]).await?;
        let key = t.secret("store-keys", "secretAccessKey").await?;
        t.patch("Secret", "store-keys", json!({"stringData": {"secretAccessKey": "wrong"}})).await?;
        t.create(manifest).await?;
        t.wait_reason("pg", &["403"]).await?;
        assert!(t.list("Component", "").await?.is_empty());
        t.patch("Secret", "store-keys", json!({"stringData": {"secretAccessKey": key}})).await?;
        backup::restored(t, "pg").await?;
        expected.check_every_pod("the Cluster", database).await?;

        backup::remove_cluster(t, "pg").await?;
        for found in t.list("Backup", "").await? {
            t.patch("Backup", name(&found), json!({"spec": {"deletionPolicy": "Delete"}})).await?;
        }
        store.empty().await
    });
}
