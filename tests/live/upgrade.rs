//! An upgrade of the operator, from a release whose programs are in the folder `ASHLAR_RELEASE`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Output, Test, eventually, is_pod_ready, name, uid};
use serde_json::{Value, json};

use crate::backup::{archive_with_window, condition};
use crate::commands::User;
use crate::rabbitmq::client::Client;
use crate::sql::applications;

const LACKS_PROTECTIONS: &str = "the older agent";

/// A Cluster, and the shell words for its client that count its writes.
struct Database {
    name: &'static str,
    options: &'static str,
    prepare: &'static str,
    write: &'static str,
    count: &'static str,
}

const DATABASES: [Database; 4] = [
    Database {
        name: "pg",
        options: "postgresql",
        prepare: "'create table notes (id serial primary key)'",
        write: "insert into notes default values",
        count: "-Atc 'select count(*) from notes'",
    },
    Database {
        name: "my",
        options: "mysql",
        prepare: "'create database shop; create table shop.notes (id serial primary key)'",
        write: "'insert into shop.notes values ()'",
        count: "-Ne 'select count(*) from shop.notes'",
    },
    Database {
        name: "pair",
        options: "valkey --topology replication --memory 256Mi",
        prepare: "set notes 0",
        write: "incr notes",
        count: "get notes",
    },
    Database {
        name: "shards",
        options: "redis --topology cluster --memory 256Mi",
        prepare: "set notes 0",
        write: "incr notes",
        count: "get notes",
    },
];

fn clusters() -> impl Iterator<Item = &'static str> {
    DATABASES.iter().map(|database| database.name).chain(["broker"])
}

fn lacks_protections(cluster: &Value) -> bool {
    condition(cluster, "Notice")["message"].as_str().is_some_and(|notice| notice.contains(LACKS_PROTECTIONS))
}

/// Replaces the sandbox by one of the release, whose command is `release` in the shell that is returned.
async fn start_release(t: &Test, release: PathBuf) -> Result<User<'_>> {
    t.ashlar(&["down", "--wipe"]).await?.success()?;
    let mut up = tokio::process::Command::new(&release);
    up.args(["up", "--nodes", "3"]).env("ASHLAR_HOME", t.sandbox.home()).env_remove("KUBECONFIG");
    t.on_host(async move { Output::from(up.output().await?).success() }).await?;
    t.reconnect().await?;
    t.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": t.namespace}})).await?;
    let user = User::new(t).await?;
    std::os::unix::fs::symlink(release, user.path("release"))?;
    Ok(user)
}

/// Makes every engine with the release, writes once to each, and backs it up.
async fn fill(t: &Test, user: &User<'_>) -> Result<Client> {
    user.ok("release sandbox s3 && release create rabbitmq broker --memory 512Mi --timeout 900").await?;
    for Database { name, options, prepare, write, .. } in &DATABASES {
        user.ok(&format!("release create {options} {name} --timeout 900")).await?;
        let prepare = format!("release connect {name} -- {prepare}");
        eventually("the first write", 60, async || user.ok(&prepare).await).await?;
        user.ok(&format!("release connect {name} -- {write} && release backup {name} --name {name}-old")).await?;
    }
    let backup =
        json!({"enabled": true, "method": "pg-basebackup", "cronExpression": "0 2 * * *", "pitrEnabled": true});
    t.patch("Cluster", "pg", json!({"spec": {"backup": backup}})).await?;
    archive_with_window(t).await?;
    Client::new(t, "broker").await
}

async fn write_to_all(user: &User<'_>) -> Result<()> {
    for Database { name, write, .. } in &DATABASES {
        user.ok(&format!("ashlar connect {name} -- {write}")).await?;
    }
    Ok(())
}

/// The UID of each database's pod, and how often its containers have restarted.
async fn pods(t: &Test) -> Result<BTreeMap<String, (String, Vec<Value>)>> {
    let pods = t.list("Pod", "workloads.kubeblocks.io/instance").await?;
    ensure!(!pods.is_empty(), "no pod was found");
    let identify = |pod: &Value| {
        let containers = pod["status"]["containerStatuses"].as_array().context("the pod has not started")?;
        let restarts = containers.iter().map(|container| container["restartCount"].clone()).collect();
        Ok((name(pod).to_owned(), (uid(pod).to_owned(), restarts)))
    };
    pods.iter().map(identify).collect()
}

mod exclusive {
    use super::*;

    #[test]
    #[ignore = "needs ASHLAR_RELEASE"]
    fn an_upgrade_from_a_release_restarts_no_pod_and_loses_nothing() {
        let release =
            PathBuf::from(std::env::var_os("ASHLAR_RELEASE").expect("ASHLAR_RELEASE is not set")).join("ashlar");
        Live::exclusive().run(async |t| {
            let user = start_release(t, release).await?;
            let broker = fill(t, &user).await?;
            let before = pods(t).await?;

            user.ok("release scale pg --replicas 3 --no-wait").await?;
            broker.publish_during(async { t.ashlar(&["up"]).await?.success() }).await?;
            t.wait_for("Pod", "pg-postgresql-2", 180, is_pod_ready).await?;
            for cluster in clusters() {
                t.wait_running(cluster).await?;
                t.wait_for("Cluster", cluster, 60, lacks_protections).await?;
            }
            write_to_all(&user).await?;

            for Database { name, count, .. } in &DATABASES {
                user.ok(&format!("ashlar restore copy --backup {name}-old --no-schedule")).await?;
                assert_eq!(user.ok(&format!("ashlar connect copy -- {count}")).await?.trim(), "1");
                user.ok(&format!("ashlar delete copy --yes && ashlar backup {name}")).await?;
            }
            // The archive has gone on across the upgrade.
            let now = jiff::Timestamp::now();
            let count = DATABASES[0].count;
            user.ok(&format!("ashlar restore copy --from pg --time {now} --replicas 1 --no-schedule")).await?;
            assert_eq!(user.ok(&format!("ashlar connect copy -- {count}")).await?.trim(), "2");
            user.ok("ashlar delete copy --yes").await?;
            let after = pods(t).await?;
            for (pod, identity) in &before {
                assert_eq!(after.get(pod), Some(identity), "{pod} has restarted");
            }

            t.create(applications::manifest("Database", "app", "pg", json!({"pooled": true}))).await?;
            applications::wait_mentions(t, "Database", "app", "Restart").await?;

            // Old and new agents share each Cluster while it restarts.
            for cluster in clusters() {
                broker.publish_during(user.ok(&format!("ashlar restart {cluster} --timeout 900"))).await?;
                t.wait_for("Cluster", cluster, 60, |cluster| !lacks_protections(cluster)).await?;
            }
            t.set("Cluster", "pg", "/spec/componentSpecs/-", json!({"name": "pooler", "replicas": 2})).await?;
            t.wait_running("pg").await?;
            applications::wait_ready(t, "Database", "app").await?;
            t.set("Cluster", "pg", "/spec/componentSpecs/0/componentDef", json!("postgresql-18-1.1.0")).await?;
            t.wait_running("pg").await?;
            let uri = t.secret("app-credentials", "uri").await?;
            let (client, connection) = tokio_postgres::connect(&uri, tokio_postgres::NoTls).await?;
            tokio::spawn(connection);
            client.batch_execute("CREATE TABLE own (); SHOW pg_stat_statements.max").await?;

            write_to_all(&user).await?;
            for Database { name, count, .. } in &DATABASES {
                assert_eq!(user.ok(&format!("ashlar connect {name} -- {count}")).await?.trim(), "3");
            }
            broker.read_all_back().await
        });
    }
}
