//! Commits a second on a default Cluster that archives its log, against three servers that are set up by hand.

use anyhow::{Context, Result};
use ashlar_e2e::{Live, Test, eventually, is_pod_ready, size};
use serde_json::json;

use super::{figure, resources};
use crate::backup::{self, Store};
use crate::sql::{Database, Engine};

const CLIENTS: u32 = 8;
const PODS: [&str; 3] = ["by-hand-0", "by-hand-1", "by-hand-2"];

/// The primary waits for one standby's flush, and compresses each WAL segment into a folder.
const POSTGRES_PRIMARY: &str = "initdb -U postgres -D /data/db >/dev/null; mkdir /data/archive
    echo 'host replication all all trust' >>/data/db/pg_hba.conf
    echo \"listen_addresses = '*'
    unix_socket_directories = '/tmp'
    shared_buffers = 512MB
    synchronous_standby_names = 'ANY 1 (*)'
    archive_mode = on
    archive_command = 'zstd -1q %p -o /data/archive/%f'\" >>/data/db/postgresql.conf
    pg_ctl -D /data/db -l /data/log start";
const POSTGRES_REPLICA: &str =
    "pg_basebackup -h $PRIMARY -U postgres -D /data/db -R -c fast; pg_ctl -D /data/db -l /data/log start";
const MYSQL_SERVER: &str = "mysqld --initialize-insecure --datadir=/data/db 2>/data/log
    mysqld --daemonize --datadir=/data/db --socket=/tmp/socket --mysqlx=OFF --log-error=/data/log --server-id=$ID \
      --gtid-mode=ON --enforce-gtid-consistency=ON --innodb-buffer-pool-size=1G --sync-relay-log=1 \
      --plugin-load='semisync_source.so;semisync_replica.so' --rpl-semi-sync-replica-enabled=ON";
const MYSQL_PRIMARY: &str = "mysql -uroot -S /tmp/socket -e \"CREATE USER copier; GRANT REPLICATION SLAVE ON *.* TO copier;
    SET GLOBAL rpl_semi_sync_source_timeout = 1000000, GLOBAL rpl_semi_sync_source_enabled = ON\"
    cd /data; mysqlbinlog -uroot -S /tmp/socket -R --raw --stop-never --connection-server-id=9 binlog.000001 &>/dev/null &";
const MYSQL_REPLICA: &str = "mysql -uroot -S /tmp/socket -e \"CHANGE REPLICATION SOURCE TO SOURCE_HOST = '$PRIMARY',
    SOURCE_USER = 'copier', SOURCE_SSL = 1, SOURCE_AUTO_POSITION = 1; START REPLICA\"";

async fn bash(t: &Test, pod: &str, container: &str, script: &str) -> Result<String> {
    t.exec(pod, container, &["bash", "-ec", script]).await
}

/// The best of several rounds in which each client commits one insert after another.
async fn commits_per_second(t: &Test, engine: Engine, pod: &str, container: &str) -> Result<f64> {
    let mut best = 0.0_f64;
    for _ in 0..size(1, 3) {
        let rate = if engine == Engine::Postgres {
            let script = format!(
                "export PGHOST=127.0.0.1 PGUSER=postgres PGPASSWORD=$POSTGRES_PASSWORD PGSSLMODE=disable
                psql -qc 'CREATE TABLE IF NOT EXISTS events (id BIGSERIAL PRIMARY KEY, note TEXT)'
                echo 'INSERT INTO events (note) VALUES (md5(random()::text))' | pgbench -n -f - -c {CLIENTS} -T {}",
                size(2, 10)
            );
            number_after(&bash(t, pod, container, &script).await?, "tps = ")?
        } else {
            let count = size(800, 12_000);
            let script = format!(
                "export MYSQL_PWD=$MYSQL_ROOT_PASSWORD; login='-uroot -h127.0.0.1 --ssl-mode=DISABLED --get-server-public-key'
                mysql $login -e 'CREATE SCHEMA IF NOT EXISTS s; CREATE TABLE IF NOT EXISTS s.events (id SERIAL PRIMARY KEY, note TEXT)'
                mysqlslap $login --create-schema=s -c {CLIENTS} --number-of-queries={count} -q 'INSERT events (note) VALUES (md5(rand()))'"
            );
            f64::from(count) / number_after(&bash(t, pod, container, &script).await?, "to run all queries: ")?
        };
        best = best.max(rate);
    }
    Ok(best)
}

fn number_after(text: &str, words: &str) -> Result<f64> {
    Ok(text.split_once(words).and_then(|(_, rest)| rest.split(' ').next()).context(text.to_owned())?.parse()?)
}

async fn start_by_hand(t: &Test, engine: Engine, image: &str) -> Result<()> {
    for (index, name) in PODS.iter().enumerate() {
        let mounts = json!([{"name": "data", "mountPath": "/data"}]);
        let container = json!({"name": "db", "image": image, "command": ["sleep", "3600"], "volumeMounts": mounts});
        let spec = json!({
            "containers": [container],
            "nodeName": format!("node{}", index + 1),
            "securityContext": {"runAsUser": 999},
            "terminationGracePeriodSeconds": 0,
            "volumes": [{"name": "data", "emptyDir": {}}],
        });
        t.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})).await?;
    }
    for (index, pod) in PODS.iter().enumerate() {
        t.wait_for("Pod", pod, 180, is_pod_ready).await?;
        let script = match (engine, index) {
            (Engine::Postgres, 0) => POSTGRES_PRIMARY.to_owned(),
            (Engine::Postgres, _) => POSTGRES_REPLICA.to_owned(),
            (Engine::MySql, 0) => format!("{MYSQL_SERVER}\n{MYSQL_PRIMARY}"),
            (Engine::MySql, _) => format!("{MYSQL_SERVER}\n{MYSQL_REPLICA}"),
        };
        bash(t, pod, "db", &format!("PRIMARY={} ID={}\n{script}", t.pod_ip(PODS[0]).await?, index + 1)).await?;
    }
    Ok(())
}

fn commits_against_servers_by_hand(engine: Engine) {
    Live::exclusive().unrestricted().run(async |t| {
        let (store, database) =
            tokio::try_join!(Store::start(t), Database::create(t, engine, json!({"resources": resources()})))?;
        store.serve(database.cluster, json!({"method": database.method(), "pitrEnabled": true}), None).await?;
        backup::archive_with_window(t).await?;
        let primary = database.primary().await?;
        let image = t.get("Pod", &primary).await?["spec"]["containers"][0]["image"].take();
        let ours = commits_per_second(t, engine, &primary, database.component_name).await?;
        backup::remove_cluster(t, database.cluster).await?;
        store.empty().await?;

        start_by_hand(t, engine, image.as_str().context("there is no image")?).await?;
        let theirs =
            eventually("the servers", 120, async || commits_per_second(t, engine, PODS[0], "db").await).await?;
        figure(
            &format!("{engine:?} commits a second to those by hand"),
            format!("{:.2} ({ours:.0} to {theirs:.0})", ours / theirs),
        );
        if engine == Engine::MySql {
            for pod in PODS {
                bash(t, pod, "db", "mysql -uroot -S /tmp/socket -e 'SET GLOBAL sync_relay_log = 10000'").await?;
            }
            let unsynced = commits_per_second(t, engine, PODS[0], "db").await?;
            figure("MySql commits a second by hand, with the default sync_relay_log", format!("{unsynced:.0}"));
        }
        anyhow::ensure!(ours > 0.0 && theirs > 0.0);
        Ok(())
    });
}

mod exclusive {
    use super::*;

    #[test]
    fn postgresql_commits_against_servers_by_hand() {
        commits_against_servers_by_hand(Engine::Postgres);
    }

    #[test]
    fn mysql_commits_against_servers_by_hand() {
        commits_against_servers_by_hand(Engine::MySql);
    }
}
