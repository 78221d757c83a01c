//! The pooler: what pgbench sees of maintenance through it, and how soon it follows a failover.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually, is_full_size, size};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{Application, in_client, start_pod};
use crate::sql::{Database, Engine, faults::leading_operator};

const MAX_WAIT: Duration = Duration::from_secs(2);
const MAX_FOLLOW_TIME: Duration = Duration::from_secs(1);
/// The run ends early by SIGALRM, as if its time were up.
const START: &str = "cd /tmp; rm -f pgbench_log.* done; \
    (pgbench -n -c 8 -R 100 -T 900 -l \"$DB_uri\" & echo $! > pid; wait $! || true; touch done) > printed 2>&1 &";
/// The transactions, the longest in microseconds without pgbench's own lag, and the errors.
const STOP: &str = "cd /tmp; kill -ALRM $(cat pid) || true; until [ -e done ]; do sleep 0.1; done; \
    awk '$3 - $7 > most { most = $3 - $7 } END { printf \"%d %d \", NR, most }' pgbench_log.*; grep -c error printed || true";

async fn under_pgbench(t: &Test, title: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
    in_client(t, START).await?;
    sleep(Duration::from_secs(2)).await;
    work.await?;
    let printed = in_client(t, STOP).await?;
    let numbers = printed.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>()?;
    let [transactions, longest, errors] = numbers.try_into().ok().context(printed)?;
    let longest = Duration::from_micros(longest);
    println!("{title}: {transactions} transactions, {errors} errors, the longest took {longest:.2?}");
    ensure!(errors == 0 && transactions > 100, "{}", in_client(t, "cat /tmp/printed").await?);
    ensure!(longest <= MAX_WAIT || !is_full_size(), "a client has waited for {longest:?}");
    Ok(())
}

/// When a write on a new connection first succeeds.
async fn first_write(applications: &[Application]) -> Instant {
    loop {
        for application in applications {
            // A write that has gone to a lost node gets no answer.
            if matches!(timeout(MAX_WAIT, application.run("UPDATE beat SET n = n + 1")).await, Ok(Ok(_))) {
                return Instant::now();
            }
        }
        sleep(Duration::from_millis(20)).await;
    }
}

/// Writes through `pooled` and straight to each replica, once `fault` has taken the primary away.
async fn follows_a_failover(
    server: Database<'_>,
    pooled: &Application,
    fault: impl AsyncFnOnce(&str) -> Result<()>,
) -> Result<()> {
    let mut direct = Vec::new();
    for pod in server.replicas().await? {
        direct.push(pooled.at(&server.t.pod_ip(&pod).await?));
    }
    let primary = server.primary().await?;
    let address = server.t.pod_ip(&primary).await?;
    fault(&primary).await?;
    // A primary whose container is killed may come back as the primary.
    if timeout(Duration::from_millis(200), tokio::net::TcpStream::connect((&*address, 5432))).await.is_ok() {
        direct.push(pooled.at(&address));
    }
    let both = async { tokio::join!(first_write(&direct), first_write(std::slice::from_ref(pooled))) };
    let (at_primary, through_pooler) = timeout(Duration::from_secs(120), both).await?;
    let delay = through_pooler.saturating_duration_since(at_primary);
    println!("failover: the pooler follows {delay:.2?} after the first write to the new primary");
    ensure!(delay <= MAX_FOLLOW_TIME || !is_full_size(), "it took {delay:?}");
    Ok(())
}

/// A Cluster with a pooler, and the pooled Database `shop`.
async fn start(t: &Test, changes: Value) -> Result<(Database<'_>, Application)> {
    let server = Database::create(t, Engine::Postgres, changes).await?;
    t.set("Cluster", "pg", "/spec/componentSpecs/-", json!({"name": "pooler", "replicas": 2})).await?;
    t.wait_running("pg").await?;
    let shop = server.declare("Database", "shop", json!({"pooled": true})).await?;
    ensure!(shop.0.contains("@pg-pooler."), "the Secret does not lead to the pooler");
    eventually("the pooler", 30, async || shop.run("CREATE TABLE beat AS SELECT 0 AS n").await).await?;
    Ok((server, shop))
}

#[test]
fn postgresql_behind_its_pooler_gives_pgbench_no_error_in_maintenance() {
    Live::concurrent().run(async |t| {
        let (server, shop) = start(t, json!({"replicas": size(2, 3), "serviceVersion": "18.1.0"})).await?;
        Application(shop.0.replace("shop:", "shop:wrong")).is_denied("SELECT 1").await?;
        // KubeBlocks' clients use this port of the primary's Service.
        Application(shop.0.replace("@pg-pooler.", "@pg-postgresql-postgresql.")).run("SELECT 1").await?;
        let url = format!("http://{}:9127/metrics", t.pod_ip("pg-pooler-0").await?);
        let metrics = reqwest::Client::builder().no_proxy().build()?.get(url).send().await?.text().await?;
        ensure!(metrics.contains("pgbouncer_up 1") && metrics.contains("pgbouncer_pools_client_waiting"), "{metrics}");

        start_pod(t, "client", "docker.io/library/postgres:18.4-bookworm", &["shop"], "sleep 3600").await?;
        in_client(t, "pgbench -i -q -s 8 \"$DB_uri\"").await?;
        let settled = async |kind, field, spec| {
            server.operate(kind, field, spec).await?;
            t.wait_running("pg").await.map(drop)
        };
        under_pgbench(t, "minor upgrade", settled("Upgrade", "upgrade", json!({"serviceVersion": "18.4.0"}))).await?;
        for round in 0..size(1, 3) {
            let memory = format!("{}Mi", 900 - 50 * round);
            let resize =
                json!({"requests": {"cpu": "250m", "memory": memory}, "limits": {"cpu": "1", "memory": memory}});
            under_pgbench(t, "resize", settled("VerticalScaling", "verticalScaling", resize)).await?;
            let parameter =
                json!({"parameters": [{"key": "max_connections", "value": (150 + 100 * round).to_string()}]});
            under_pgbench(t, "restart for a parameter", settled("Reconfiguring", "reconfigures", parameter)).await?;
            let epoch = server.epoch().await?;
            follows_a_failover(server, &shop, async |primary| t.kill_container(primary, "postgresql").await).await?;
            server.wait_healthy_after(epoch).await?;
        }
        let balances =
            "SELECT (SELECT sum(abalance) FROM pgbench_accounts) = (SELECT sum(bbalance) FROM pgbench_branches)";
        shop.comes_to_see(balances, "t").await
    });
}

mod exclusive {
    use super::*;

    /// A lost node closes no connection, so the pooler has to give its own up.
    #[test]
    fn the_pooler_leaves_a_postgresql_primary_whose_node_is_lost() {
        Live::exclusive().run(async |t| {
            let own = json!({"matchLabels": {"apps.kubeblocks.io/component-name": "postgresql"}});
            let rule = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": own});
            let apart = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [rule]}});
            let (server, shop) = start(t, json!({"replicas": 3, "schedulingPolicy": {"affinity": apart}})).await?;
            let node_of = async |pod: &str| {
                anyhow::Ok(t.get("Pod", pod).await?["spec"]["nodeName"].as_str().unwrap_or_default().to_owned())
            };
            // The sandbox has one operator, which has to survive.
            if node_of(&server.primary().await?).await? == leading_operator(t).await?.1 {
                server.switch_to(&server.replicas().await?[0]).await?;
            }
            let node = node_of(&server.primary().await?).await?;
            let pooler = if node_of("pg-pooler-0").await? == node { "pg-pooler-1" } else { "pg-pooler-0" };
            let pooled = shop.at(&format!("{}:6432", t.pod_ip(pooler).await?));
            let mut open = pooled.connect().await?;
            open.column("BEGIN; SELECT 1").await?;
            let result = follows_a_failover(server, &pooled, async |_| t.connect_node(&node, false).await).await;
            let ended = timeout(Duration::from_secs(5), open.column("SELECT 1")).await;
            t.connect_node(&node, true).await?;
            ensure!(matches!(ended, Ok(Err(_))), "the open transaction has not ended");
            result
        });
    }
}
