//! Many Queues on one real broker: creating them, and restarting the operator while they exist.

use std::time::Instant;

use anyhow::{Context, Result};
use ashlar_planner::Kind;
use serde_json::{Value, json};

use super::{
    clusters::{record, record_ratios},
    fleet::{self, Cost},
};
use crate::{
    Report,
    harness::{
        Harness,
        broker::{self, Broker, GUEST},
        control_plane::ControlPlane,
        eventually,
        operator::{ASHLAR, Operator},
        server::NAMESPACE,
        tracker::Tracker,
    },
};

/// How many queues are deleted while the operator is stopped. When all are back, the operator has checked every queue.
const SAMPLES: usize = 50;

pub async fn compare(harness: &Harness, count: usize, report: &mut Report) -> Result<()> {
    let (ashlar, ashlar_check) = measure(harness, ASHLAR, count, report).await?;
    for (folder, workers) in harness.baselines.topology.iter().flat_map(|folder| [(folder, 1), (folder, 32)]) {
        let baseline = Operator::Topology { folder, workers };
        let (cost, check) = measure(harness, baseline, count, report).await?;
        record_ratios(report, &ashlar, &baseline.to_string(), &cost);
        report.add(format!("Ashlar over {baseline}"), "restart: time to check all", ashlar_check / check);
    }
    Ok(())
}

/// Returns the cost of creating the Queues, and the seconds from a restart until all are checked.
async fn measure(
    harness: &Harness,
    under_test: Operator<'_>,
    count: usize,
    report: &mut Report,
) -> Result<(Cost, f64)> {
    let mut plane = ControlPlane::start(harness, under_test).await?;
    let broker = Broker::start(harness, &plane).await?;
    let mut operator = under_test.start(harness, &plane).await?;
    let metadata =
        json!({"name": "broker", "namespace": NAMESPACE, "labels": {"rabbitmq.com/topology-operator": "true"}});
    let login = json!({"uri": broker::URL, "username": GUEST, "password": GUEST});
    plane
        .admin
        .create(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": login}))
        .await?;
    let tracker = Tracker::watch(&plane.admin, Kind::Queue);
    plane.audit.take_when_idle().await?;
    let cost =
        fleet::create(&mut plane, &operator, &tracker, (0..count).map(|number| queue(&fleet::name(number))).collect())
            .await?;
    record(report, under_test, &cost);

    operator.stop();
    let samples = Vec::from_iter((0..count).rev().step_by(count.div_ceil(SAMPLES)).map(fleet::name));
    for name in &samples {
        broker.delete_queue(name).await?;
    }
    let start = Instant::now();
    operator = under_test.start(harness, &plane).await?;
    let check = async {
        for name in &samples {
            eventually(name, 900, || async { broker.has_queue(name).await?.then_some(()).context("it is not back") })
                .await?;
        }
        anyhow::Ok(start.elapsed().as_secs_f64())
    };
    let new = async {
        let start = Instant::now();
        plane.admin.create(&queue("new")).await?;
        tracker.until_ready("new").await.map(|()| start.elapsed().as_secs_f64())
    };
    let (check, new) = tokio::try_join!(check, new)?;
    report.add(under_test, "restart: seconds until all are checked", check);
    report.add(under_test, "restart: seconds from full caches until a new Queue is Ready", new);
    let writes = plane.audit.take_when_idle().await?.writes();
    report.add(under_test, "restart: writes, with the repairs and the new Queue", writes as f64);
    if matches!(under_test, Operator::Ashlar(_)) {
        operator.stop();
        let _operator = under_test.start(harness, &plane).await?;
        tokio::time::sleep(std::time::Duration::from_secs_f64(check)).await;
        report.add(
            under_test,
            "restart: writes, with nothing to do",
            plane.audit.take_when_idle().await?.writes() as f64,
        );
    }
    Ok((cost, check))
}

fn queue(name: &str) -> Value {
    json!({
        "apiVersion": "rabbitmq.com/v1beta1",
        "kind": "Queue",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {"name": name, "durable": true, "rabbitmqClusterReference": {"connectionSecret": {"name": "broker"}}},
    })
}
