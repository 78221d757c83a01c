//! Backups under writing clients, and point-in-time recovery.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ashlar_e2e::{Live, Test, eventually, name, waits};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Database, Engine, PASSWORD};
use crate::backup::{self, Store};

/// A component's `systemAccounts`, with an awkward password that differs for each `name`.
async fn accounts(t: &Test, engine: Engine, name: &str) -> Result<Value> {
    backup::put_secret(t, name, json!({"password": format!("{PASSWORD} {name}")})).await?;
    Ok(json!([{"name": engine.administrator(), "secretRef": {"name": name}}]))
}

impl<'a> Database<'a> {
    pub fn method(self) -> &'static str {
        self.choose("pg-basebackup", "xtrabackup")
    }

    pub(super) async fn archive_to(self, store: &Store<'_>) -> Result<String> {
        let desired = json!({"enabled": true, "method": self.method(), "pitrEnabled": true});
        store.serve(self.cluster, desired, Some("open sesame")).await?;
        backup::archive_with_window(self.t).await
    }

    pub(super) async fn rows(self, pod: &str) -> Result<HashSet<u64>> {
        let ids = self.login_at(pod).await?.connect().await?.column("SELECT id FROM ledger.entries").await?;
        Ok(ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?)
    }

    pub(super) async fn copy_of(self, cluster: &'static str, replicas: u8, changes: Value) -> Result<Self> {
        let mut manifest = backup::copy_of(self.t, self.cluster, cluster, changes).await?;
        manifest["spec"]["componentSpecs"][0]["replicas"] = replicas.into();
        manifest["spec"]["componentSpecs"][0]["systemAccounts"] = accounts(self.t, self.engine, cluster).await?;
        self.t.create(manifest).await.map(|()| Self { cluster, ..self })
    }

    /// Deletes the Cluster under writing clients, and checks that the archive has every acknowledged row.
    async fn loses_no_commit_to_its_deletion(self, log: &str) -> Result<()> {
        let t = self.t;
        let mut manifest = backup::copy_of(self.t, self.cluster, "last", json!({})).await?;
        self.login().await?.run("DROP SCHEMA ledger").await?;
        let start = Instant::now();
        let writers = self.writers().await?;
        backup::remove_cluster(t, self.cluster).await?;
        let acks = writers.since(start);
        let archive = t.get("Backup", log).await?;
        drop(writers);
        assert_eq!(backup::condition(&archive, "Flushed")["status"], "True", "{}", archive["status"]);
        assert!(archive["status"]["gaps"].is_null(), "{}", archive["status"]);

        let end = archive["status"]["recoveryWindows"][0]["end"].as_str().context("there is no window")?;
        manifest["spec"]["restore"] = backup::source(log, self.choose("latest", end));
        manifest["spec"]["componentSpecs"][0]["replicas"] = 1.into();
        t.create(manifest).await?;
        let last = Self { cluster: "last", ..self };
        backup::restored(t, last.cluster).await?;
        let rows = last.rows(&format!("{}-0", last.component())).await?;
        let lost = acks.iter().filter(|ack| !rows.contains(&ack.row)).count();
        println!("{} rows acknowledged up to the deletion, {lost} lost", acks.len());
        assert_eq!(lost, 0);
        Ok(())
    }
}

fn goes_back_to_before_a_dropped_table(engine: Engine, version: &str) {
    Live::concurrent().run(async |t| {
        let accounts = accounts(t, engine, "original").await?;
        let changes = json!({"replicas": 2, "serviceVersion": version, "systemAccounts": accounts});
        let (store, database) = tokio::try_join!(Store::start(t), Database::create(t, engine, changes))?;
        let start = Instant::now();
        let writers = database.writers().await?;
        let log = database.archive_to(&store).await?;

        let former = database.primary().await?;
        let epoch = database.epoch().await?;
        t.kill_container(&former, database.component_name).await?;
        database.wait_healthy_after(epoch).await?;
        if database.primary().await? == former {
            database.switch_to(&database.replicas().await?[0]).await?;
        }
        if version.starts_with("8.4") {
            let mut client = database.login().await?.connect().await?;
            for statement in ["SET gtid_next = 'AUTOMATIC:mine'", "INSERT INTO ledger.entries VALUES (9999999)"] {
                client.column(statement).await?;
            }
        }
        writers.resume_everywhere().await?;
        let before = Instant::now();
        let time = Timestamp::now();
        let after = Instant::now();
        writers.resume_everywhere().await?;
        database.login().await?.run("DROP TABLE ledger.entries").await?;
        let acks = writers.since(start);
        drop(writers);

        let early = database.copy_of("early", 1, json!({"spec": {"restore": backup::source(&log, "2020-01-01T00:00:00Z")}})).await?;
        t.wait_reason(early.cluster, &["OutsideWindow", "the recovery window is from"]).await?;
        assert!(t.list("Component", "app.kubernetes.io/instance=early").await?.is_empty());

        let copy = database.copy_of("copy", 2, json!({"spec": {"restore": backup::source(&log, &time.to_string())}})).await?;
        backup::restored(t, copy.cluster).await?;
        let rows = copy.rows(&copy.primary().await?).await?;
        let lost = acks.iter().filter(|ack| ack.at < before && !rows.contains(&ack.row)).count();
        let later = Vec::from_iter(acks.iter().filter(|ack| ack.begun > after));
        let early = later.iter().filter(|ack| rows.contains(&ack.row)).count();
        println!("{} rows restored, {lost} lost, {early} of {} later ones", rows.len(), later.len());
        assert!((lost, early) == (0, 0) && !later.is_empty() && acks.iter().any(|ack| ack.pod == former));
        assert_eq!(rows.contains(&9_999_999), version.starts_with("8.4"));
        assert!(t.get("Backup", &log).await?["status"]["gaps"].is_null());

        copy.login().await?.run("INSERT INTO ledger.entries VALUES (8888888)").await?;
        copy.login_as("kbadmin").await?.run("SELECT 1").await?;
        let replica = copy.replicas().await?.concat();
        eventually("the row on the replica", 30, async || copy.rows(&replica).await?.get(&8_888_888).map(drop).context("not yet")).await?;
        backup::remove_cluster(t, copy.cluster).await?;

        let full = t.list("Backup", "dataprotection.kubeblocks.io/backup-type=Full").await?;
        let full = name(&full[0]);
        let replica = database.replicas().await?.concat();
        let rebuild = json!({"componentName": database.component_name, "backupName": full, "inPlace": true, "instances": [{"name": replica}]});
        crate::operations::request(t, database.cluster, "rebuild", "RebuildInstance", json!({"force": true, "rebuildFrom": [rebuild]})).await?;
        crate::operations::ends(t, "rebuild", "Succeed", "").await?;
        assert_eq!(t.list("Restore", &format!("apps.kubeblocks.io/pod-name={replica}")).await?.len(), 1);
        assert!(!t.kubectl(&["logs", &replica]).await?.contains("it is copying"), "the backup was of no use");

        t.patch("Backup", full, json!({"spec": {"retentionPeriod": "1s"}})).await?;
        t.wait_for("Backup", full, 30, |it| waits(it).contains("the recovery window of")).await?;
        database.loses_no_commit_to_its_deletion(&log).await?;
        store.empty().await
    });
}

#[test]
fn postgresql_goes_back_to_before_a_dropped_table() {
    goes_back_to_before_a_dropped_table(Engine::Postgres, "18.4.0");
}

#[test]
fn mysql_goes_back_to_before_a_dropped_table() {
    goes_back_to_before_a_dropped_table(Engine::MySql, "8.4.2");
}

#[test]
fn postgresql_14_goes_back_to_before_a_dropped_table() {
    goes_back_to_before_a_dropped_table(Engine::Postgres, "14.23.0");
}

#[test]
fn mysql_8_0_goes_back_to_before_a_dropped_table() {
    goes_back_to_before_a_dropped_table(Engine::MySql, "8.0.33");
}

#[test]
fn a_gap_in_mysqls_binlog_archive_shows_and_a_new_full_backup_follows() {
    Live::concurrent().run(async |t| {
        let store = Store::start(t).await?;
        let database = Database::create(t, Engine::MySql, json!({"replicas": 1})).await?;
        let log = database.archive_to(&store).await?;
        let archive =
            async |is_on: bool| store.serve(database.cluster, json!({"pitrEnabled": is_on}), Some("open sesame")).await;
        archive(false).await?;
        backup::ends(t, &log, "Completed", "").await?;
        let login = database.login().await?;
        let lost = Timestamp::now();
        login.run("CREATE SCHEMA unarchived; FLUSH BINARY LOGS; DO sleep(2); PURGE BINARY LOGS BEFORE now()").await?;
        archive(true).await?;
        let found = t.wait_for("Backup", &log, 240, |it| it["status"]["recoveryWindows"][1].is_object()).await?;
        assert!(found["status"]["gaps"][0].is_object(), "{found}");
        database.copy_of("copy", 1, json!({"spec": {"restore": backup::source(&log, &lost.to_string())}})).await?;
        t.wait_reason("copy", &["OutsideWindow", " and from "]).await?;

        // The archive began when there was no role to choose a pod by.
        let more = r#"[{"op": "replace", "path": "/spec/componentSpecs/0/replicas", "value": 2}]"#;
        t.kubectl(&["patch", "cluster", database.cluster, "--type=json", "-p", more]).await?;
        t.wait_for("Pod", "my-mysql-1", 240, |it| it["metadata"]["labels"]["kubeblocks.io/role"] == "secondary")
            .await?;
        database.wait_healthy_after(0).await?;
        database.switch_to("my-mysql-1").await?;
        let time = format!("{:.0}", Timestamp::now() + Duration::from_secs(5));
        t.wait_for("Backup", &log, 120, |it| it["status"]["timeRange"]["end"].as_str() > Some(&time)).await?;
        archive(false).await?;
        store.empty().await
    });
}

/// Returns the continuous Backup's name, and a time at which there are rows that are in no full backup.
pub async fn archive_some_rows(t: &Test, store: &Store<'_>) -> Result<(String, String)> {
    let database = Database::create(t, Engine::Postgres, json!({"replicas": 1})).await?;
    let log = database.archive_to(store).await?;
    database.login().await?.run("CREATE TABLE numbers AS SELECT generate_series(1, 100) AS n").await?;
    // Long enough for the archive to have gone quiet.
    let time = format!("{:.0}", Timestamp::now() + Duration::from_secs(25));
    t.wait_for("Backup", &log, 120, |it| it["status"]["timeRange"]["end"].as_str() > Some(&time)).await?;
    Ok((log, time))
}

pub async fn find_the_rows(t: &Test, (log, time): &(String, String)) -> Result<()> {
    let restore = json!({"restore": {"backupName": log, "restorePointInTime": time}});
    crate::operations::request(t, "pg", "rows", "Restore", restore).await?;
    crate::operations::ends(t, "rows", "Succeed", "").await?;
    let database = Database { t, engine: Engine::Postgres, cluster: "pg", component_name: "postgresql" };
    assert_eq!(database.login().await?.value("SELECT sum(n) FROM numbers").await?, "5050");
    Ok(())
}
