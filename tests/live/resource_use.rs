//! The operator's memory, requests and start-up time, beside other people's objects and with Clusters at rest.

use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_e2e::{Live, Test, is_full_size, size};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::causes::Case;

/// Gives the operator's requests a name in the API server's own metrics.
pub const FLOW: &str = "
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: ashlar-operator}
spec:
  matchingPrecedence: 500
  priorityLevelConfiguration: {name: workload-low}
  rules:
    - subjects: [{kind: ServiceAccount, serviceAccount: {namespace: ashlar-system, name: ashlar-operator}}]
      resourceRules: [{verbs: ['*'], apiGroups: ['*'], resources: ['*'], namespaces: ['*'], clusterScope: true}]
";

pub async fn operator_requests(t: &Test) -> Result<u64> {
    let metrics = t.kubectl(&["get", "--raw", "/metrics"]).await?;
    let name = r#"apiserver_flowcontrol_dispatched_requests_total{flow_schema="ashlar-operator""#;
    let count = metrics.lines().filter(|line| line.starts_with(name)).find_map(|line| line.rsplit(' ').next());
    Ok(count.context("the API server has counted none")?.parse()?)
}

async fn add_foreign_objects(t: &Test, count: usize) -> Result<()> {
    for number in 0..count {
        let (kind, field) = [("Secret", "stringData"), ("ConfigMap", "data")][number % 2];
        let metadata = json!({"name": format!("large-{number}")});
        t.create(json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: {"a": "x".repeat(256 << 10)}}))
            .await?;
    }
    Ok(())
}

/// From the operator's start to its first status, on an object that was made while it was away.
async fn start_up_time(t: &Test, name: &str) -> Result<SignedDuration> {
    t.scale_operator(0).await?;
    t.create(crate::store::cluster(name, &[json!({"name": "m", "componentDef": "none"})])).await?;
    t.scale_operator(1).await?;
    t.wait_for("Cluster", name, 60, |cluster| !cluster["status"].is_null()).await?;
    let log = t.operator_log().await?;
    let time_of = |words: &str| {
        let line: Value = log.lines().find(|line| line.contains(words)).context("no such line")?.parse()?;
        anyhow::Ok(line["timestamp"].as_str().unwrap_or_default().parse::<Timestamp>()?)
    };
    Ok(time_of(name)?.duration_since(time_of("leading")?))
}

mod exclusive {
    use super::*;

    #[test]
    fn other_peoples_secrets_cost_no_memory_and_clusters_at_rest_cost_no_request() {
        Live::exclusive().run(async |t| {
            let names = ["a", "b", "c"];
            for name in names {
                Case::start(t, name, json!({})).await?;
            }
            for name in names {
                t.wait_running(name).await?;
            }
            let log = t.operator_log().await?.matches(&t.namespace).count();

            let before = t.operator_mebibytes().await?;
            add_foreign_objects(t, 200).await?;
            tokio::time::sleep(Duration::from_secs(5)).await;
            let after = t.operator_mebibytes().await?;
            println!("50 MiB of other people's objects took the operator from {before} MiB to {after} MiB");
            assert!(after <= before + 5);
            // Every write and every call is logged.
            assert_eq!(t.operator_log().await?.matches(&t.namespace).count(), log);
            Ok(())
        });
    }

    #[test]
    fn other_peoples_secrets_barely_delay_the_start() {
        Live::exclusive().run(async |t| {
            let before = (start_up_time(t, "before").await?, t.operator_mebibytes().await?);
            let count = size(200, 600);
            add_foreign_objects(t, count).await?;
            let after = (start_up_time(t, "after").await?, t.operator_mebibytes().await?);
            println!(
                "{} MiB of other people's objects took start-up time and MiB from {before:?} to {after:?}",
                count / 4
            );
            assert!(after.1 <= before.1 + 5);
            assert!(after.0 < before.0 + SignedDuration::from_secs(2) || !is_full_size());
            Ok(())
        });
    }

    #[test]
    fn clusters_at_rest_cost_only_the_lease_and_the_watches() {
        Live::exclusive().run(async |t| {
            t.apply(FLOW).await?;
            let names: Vec<String> = (0..size(10, 100)).map(|number| format!("c{number}")).collect();
            for batch in names.chunks(10) {
                for name in batch {
                    Case::start(t, name, json!({})).await?;
                }
                for name in batch {
                    t.wait_running(name).await?;
                }
            }
            tokio::time::sleep(Duration::from_secs(10)).await;
            let before = (operator_requests(t).await?, t.operator_log().await?.matches(&t.namespace).count());
            tokio::time::sleep(Duration::from_secs(60)).await;
            let requests = operator_requests(t).await? - before.0;
            println!("{requests} requests in a minute, and {} MiB", t.operator_mebibytes().await?);
            // Six renewals of the lease, and each watch at most once.
            assert!((5..=50).contains(&requests));
            assert_eq!(t.operator_log().await?.matches(&t.namespace).count(), before.1);
            Ok(())
        });
    }
}
