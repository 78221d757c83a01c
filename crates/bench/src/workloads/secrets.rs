//! The cost of unrelated Secrets, while they are created and when the operator starts.

use anyhow::Result;
use serde_json::json;

use super::fleet::Fleet;
use crate::{
    Report,
    harness::{Harness, operator::ASHLAR, server::NAMESPACE},
};

const BYTES: usize = 50_000;

pub async fn measure(harness: &Harness, count: usize, report: &mut Report) -> Result<()> {
    let mut fleet = Fleet::start(harness, ASHLAR).await?;
    fleet.add("before").await?;
    let before = fleet.operator.pid().peak_mebibytes()?;
    let secret = |number| {
        let metadata = json!({"name": format!("unrelated-{number}"), "namespace": NAMESPACE});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"text": "x".repeat(BYTES)}})
    };
    fleet.plane.admin.create_all((0..count).map(secret)).await?;
    // This Cluster's Secret is created last, so once the Cluster runs the operator has seen all the others.
    fleet.add("after").await?;
    report.add(ASHLAR, "more peak MiB while they are made", fleet.operator.pid().peak_mebibytes()? - before);
    report.add(ASHLAR, "restart: seconds to fill the caches", fleet.restart(harness, ASHLAR).await?);
    fleet.add("restarted").await?;
    report.add(ASHLAR, "restart: more peak MiB", fleet.operator.pid().peak_mebibytes()? - before);
    Ok(())
}
