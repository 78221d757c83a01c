//! What the operator does not spend.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use crate::causes::Case;
use crate::harness::{Live, Test};

async fn resident_mebibytes(t: &Test) -> Result<u64> {
    let metrics = t.operator_metrics().await?;
    let bytes = metrics.lines().find_map(|line| line.strip_prefix("process_resident_memory_bytes "));
    Ok(bytes.context("no such metric")?.parse::<u64>()? >> 20)
}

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

        let before = resident_mebibytes(t).await?;
        for number in 0..200 {
            let (kind, field) = [("Secret", "stringData"), ("ConfigMap", "data")][number % 2];
            let metadata = json!({"name": format!("large-{number}")});
            t.create(
                json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: {"a": "x".repeat(256 << 10)}}),
            )
            .await?;
        }
        tokio::time::sleep(Duration::from_secs(5)).await;
        let after = resident_mebibytes(t).await?;
        println!("50 MiB of other people's objects took the operator from {before} MiB to {after} MiB");
        assert!(after <= before + 5);
        // Every write and every call is logged.
        assert_eq!(t.operator_log().await?.matches(&t.namespace).count(), log);
        Ok(())
    });
}
