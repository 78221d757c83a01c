//! Lost volumes, full disks, and replicas that are stale or corrupt.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually, uid, waits};
use serde_json::json;

use super::{Database, Engine, Login};

async fn lose_volumes(database: Database<'_>, pods: &[&str]) -> Result<()> {
    let mut old = Vec::new();
    for pod in pods {
        old.push(database.t.get("Pod", pod).await?);
        database.t.delete("PersistentVolumeClaim", &format!("data-{pod}")).await?;
    }
    for pod in &old {
        database.t.delete("Pod", ashlar_e2e::name(pod)).await?;
    }
    Ok(())
}

async fn lose_each_volume(t: &Test, engine: Engine) -> Result<()> {
    let database =
        Database::create(t, engine, json!({"replicas": 2, "annotations": {"ashlar.dev/durability": "Required"}}))
            .await?;
    let writers = database.writers().await?;
    let epoch = database.epoch().await?;
    let first = database.primary().await?;
    lose_volumes(database, &[&first]).await?;
    database.wait_healthy_after(epoch).await?;
    let second = database.primary().await?;
    assert_ne!(second, first);

    // While the only standby is away, nothing is acknowledged.
    t.signal_container(&first, database.component_name, "SIGSTOP").await?;
    database.shell(&first, "kill -s KILL -- -1").await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let alone = Instant::now();
    if engine == Engine::Postgres {
        // A client that cancelled the waiting commit would be told of success, so the server must cut it off.
        let login = database.login().await?;
        let commit = tokio::time::timeout(Duration::from_secs(60), login.run("CREATE TABLE waiting ()")).await;
        ensure!(commit.context("a commit that waits is not cut off")?.is_err(), "a commit needed no standby");
    } else {
        tokio::time::sleep(Duration::from_secs(12)).await;
    }
    assert_eq!(writers.since(alone).len(), 0);
    t.set(
        "Cluster",
        database.cluster,
        "/spec/componentSpecs/0/annotations",
        json!({"ashlar.dev/durability": "Preferred"}),
    )
    .await?;
    writers.resume_everywhere().await?;
    t.wait_reason(database.cluster, &["commits alone"]).await?;
    assert_eq!(writers.count_lost().await?.1, 0);

    // Now the primary has rows that its replica lacks.
    lose_volumes(database, &[&second]).await?;
    t.wait_reason(database.cluster, &["FailoverBlocked", "has lost its data"]).await?;
    t.signal_container(&first, database.component_name, "SIGCONT").await?;
    let cluster = t.wait_reason(database.cluster, &[&format!("pod {first} ashlar.dev/promote")]).await?;
    let text = waits(&cluster);
    let epoch = database.epoch().await?;
    let command = text.split_once("`kubectl ").and_then(|(_, rest)| rest.split_once('`')).context("no remedy")?.0;
    t.kubectl(&["annotate", "pod", &second, &format!("ashlar.dev/promote={epoch}")]).await?;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(database.epoch().await?, epoch, "an empty volume is not promoted while a copy exists");
    t.kubectl(&Vec::from_iter(command.split(' '))).await?;
    database.wait_healthy_after(epoch).await?;
    let (rows, lost) = writers.count_lost().await?;
    ensure!(database.primary().await? == first && 0 < lost && lost < rows, "{lost} of {rows} rows are lost");
    abandon(database, &first).await
}

/// Gives the primary's pod to another owner, so that the operator cannot tell it of its successor.
async fn abandon(database: Database<'_>, primary: &str) -> Result<()> {
    let t = database.t;
    let mut client = database.login_at(primary).await?.connect().await?;
    let other = t.get("ConfigMap", "kube-root-ca.crt").await?;
    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "kube-root-ca.crt", "uid": uid(&other), "controller": true});
    t.patch("Pod", primary, json!({"metadata": {"ownerReferences": [owner]}})).await?;
    let sleep = client.column(database.choose("SELECT pg_sleep(90)", "DO SLEEP(90)")).await;
    ensure!(sleep.is_err(), "a primary that was replaced has kept its client");
    Ok(())
}

/// Locks the table of roles, which blocks every login on every pod.
async fn lock_roles(database: Database<'_>) -> Result<()> {
    let epoch = database.epoch().await?;
    let mut client = database.login().await?.connect().await?;
    client.column("BEGIN; LOCK pg_authid").await?;
    database.t.wait_reason(database.cluster, &[&database.primary().await?, "lets no new connection in"]).await?;
    client.column("COMMIT").await?;
    database.wait_healthy_after(0).await?;
    ensure!(database.epoch().await? == epoch, "a primary that was only blocked is replaced");
    Ok(())
}

/// Returns once the replica has left the Service for reads, and has come back to it.
async fn stall(database: Database<'_>, replica: &str) -> Result<()> {
    let host = format!("{}-ro", database.component());
    let reader = Login { host, ..database.login().await? };
    let read = async || tokio::time::timeout(Duration::from_secs(5), reader.run("SELECT 1")).await?;
    let mut client = database.login_at(replica).await?.connect().await?;
    client.column(database.choose("SELECT pg_wal_replay_pause()", "LOCK TABLES ledger.entries READ")).await?;
    eventually("a read", 30, read).await?;
    database.t.wait_reason(database.cluster, &[replica, "has stopped applying"]).await?;
    eventually("the Service to refuse reads", 30, async || read().await.err().context("it answers")).await?;
    client.column(database.choose("SELECT pg_wal_replay_resume()", "UNLOCK TABLES")).await?;
    database.wait_healthy_after(0).await?;
    eventually("a read", 30, read).await
}

/// Returns once the replica is a standby again, with other data.
async fn corrupt(database: Database<'_>, replica: &str, damage: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    let copy = async || {
        let set = database.t.get("InstanceSet", &database.component()).await?;
        set["status"]["failover"]["standbys"][0]["copy"].as_str().map(String::from).context("there is no standby")
    };
    let pod = database.t.get("Pod", replica).await?;
    let old = copy().await?;
    damage().await?;
    eventually("a new copy", 240, async || (copy().await? != old).then_some(()).context("it has the old one")).await?;
    database.wait_healthy_after(0).await?;
    ensure!(uid(&database.t.get("Pod", replica).await?) == uid(&pod), "the pod was replaced");
    Ok(())
}

async fn fill_and_corrupt(t: &Test, engine: Engine) -> Result<()> {
    // The sandbox's volumes have no size, but one in memory has.
    let volumes = json!([{"name": "data", "emptyDir": {"medium": "Memory", "sizeLimit": "600Mi"}}]);
    let changes = json!({"replicas": 2, "volumeClaimTemplates": null, "volumes": volumes, "resources": {"limits": {"memory": "1900Mi"}}});
    let database = Database::create(t, engine, changes).await?;
    let writers = database.writers().await?;
    let replica = database.replicas().await?.remove(0);
    let volume = database.choose("/home/postgres/pgdata", "/var/lib/mysql");
    database.shell(&replica, &format!("head -c 600M /dev/zero > {volume}/ballast; true")).await?;
    t.wait_reason(database.cluster, &[&replica, "its data volume is full"]).await?;
    writers.resume_everywhere().await?;
    database.shell(&replica, &format!("rm {volume}/ballast")).await?;
    database.wait_healthy_after(0).await?;

    let replica = database.replicas().await?.remove(0);
    stall(database, &replica).await?;
    if engine == Engine::Postgres {
        lock_roles(database).await?;
    }

    let spoil = async |how: &str| {
        database.shell(&replica, &format!("kill -s STOP -- -1; {how}; kill -s KILL -- -1")).await.map(drop)
    };
    let zero = |file| format!("dd if=/dev/zero of={file} bs=8k count=8 conv=notrunc");
    let first = zero(database.choose("$PGDATA/global/pg_control", "/var/lib/mysql/data/ibdata1"));
    corrupt(database, &replica, async || spoil(&first).await).await?;
    let second = async || match engine {
        Engine::Postgres => spoil("echo junk > $PGDATA/global/pg_control").await,
        Engine::MySql => {
            let damage = "SET GLOBAL super_read_only = OFF; SET sql_log_bin = 0; DROP TABLE ledger.entries";
            eventually("the damage", 10, async || database.login_at(&replica).await?.run(damage).await).await
        }
    };
    corrupt(database, &replica, second).await?;
    let is_told = |cluster: &serde_json::Value| cluster["status"].to_string().contains("one copy after another");
    t.wait_for("Cluster", database.cluster, 30, is_told).await?;

    writers.resume_everywhere().await?;
    let rebuild =
        json!([{"componentName": database.component_name, "inPlace": true, "instances": [{"name": replica}]}]);
    let spec = json!({"force": true, "rebuildFrom": rebuild});
    crate::operations::request(t, database.cluster, "rebuild", "RebuildInstance", spec).await?;
    crate::operations::ends(t, "rebuild", "Succeed", "").await?;
    database.wait_healthy_after(0).await?;
    assert_eq!(writers.count_lost().await?.1, 0);
    Ok(())
}

#[test]
fn postgresql_promotes_no_replica_that_lacks_a_row_unless_told_to() {
    Live::concurrent().run(async |t| lose_each_volume(t, Engine::Postgres).await);
}

#[test]
fn mysql_promotes_no_replica_that_lacks_a_row_unless_told_to() {
    Live::concurrent().run(async |t| lose_each_volume(t, Engine::MySql).await);
}

#[test]
fn postgresql_names_a_full_disk_and_a_stale_replica_and_repairs_a_corrupt_one() {
    Live::concurrent().run(async |t| fill_and_corrupt(t, Engine::Postgres).await);
}

#[test]
fn mysql_names_a_full_disk_and_a_stale_replica_and_repairs_a_corrupt_one() {
    Live::concurrent().run(async |t| fill_and_corrupt(t, Engine::MySql).await);
}
