//! Many Databases in one Cluster, and those of other namespaces.

use std::time::{Duration, Instant};

use anyhow::ensure;
use ashlar_e2e::{Live, eventually, size};
use serde_json::json;
use tokio::time::sleep;

use super::{Application, DRIFT_SECONDS, is_ready, manifest};
use crate::{
    resource_use::{FLOW, operator_requests},
    sql::{Database, Engine},
};

mod exclusive {
    use super::*;

    #[test]
    fn postgresql_databases_at_rest_cost_no_request() {
        Live::exclusive().run(async |t| {
            let count = size(40, 1000);
            // The Lease and the watches are renewed whatever objects exist, so they are not counted.
            let counted = "verbs: [get, list, create, update, patch, delete], \
                apiGroups: ['', events.k8s.io, ashlar.dev, apps.kubeblocks.io, workloads.kubeblocks.io]";
            // An earlier test's namespace may still be ending.
            let own = FLOW.replace("namespaces: ['*'], clusterScope: true", "namespaces: [__NS__]");
            t.apply(&own.replace("verbs: ['*'], apiGroups: ['*']", counted)).await?;
            let server = Database::create(t, Engine::Postgres, json!({"replicas": 1})).await?;
            let idle = t.operator_mebibytes().await?;
            let began = Instant::now();
            let at_start = operator_requests(t).await?;
            for number in 0..count {
                t.create(manifest("Database", &format!("app-{number}"), "pg", json!({}))).await?;
            }
            for number in 0..count {
                t.wait_for("Database", &format!("app-{number}"), 600, is_ready).await?;
            }
            println!("{count} Databases were ready after {:.0?}", began.elapsed());
            sleep(Duration::from_secs(5)).await;

            let period = Duration::from_secs(size(20, 60));
            let before = operator_requests(t).await?;
            ensure!(before > at_start, "the operator's requests are not counted");
            sleep(period).await;
            let requests = operator_requests(t).await? - before;
            println!(
                "{requests} requests in {period:?}; the operator had {idle} MiB, and has {}",
                t.operator_mebibytes().await?
            );
            assert_eq!(requests, 0);

            let last = format!("app-{}", count - 1);
            server.login().await?.run(&format!("ALTER ROLE \"{last}\" NOLOGIN")).await?;
            let began = Instant::now();
            let application = Application::of(t, &last).await?;
            eventually("the repair", DRIFT_SECONDS, async || application.run("SELECT 1").await).await?;
            println!("a change by hand was undone after {:.1?}", began.elapsed());

            let versions = async || {
                let all = [t.list("Database", "").await?, t.list("Secret", "").await?].concat();
                anyhow::Ok(Vec::from_iter(all.iter().map(|object| object["metadata"]["resourceVersion"].clone())))
            };
            t.wait_for("Database", &last, 10, |database| database["status"]["lastRepair"].is_string()).await?;
            let before = versions().await?;
            t.kill_operator().await?;
            server.declare("Database", "late", json!({})).await?;
            let after = versions().await?;
            ensure!(before.iter().all(|version| after.contains(version)), "a new operator has written");
            t.delete("Cluster", "pg").await
        });
    }
}
