//! Many Queues on one real broker: creating them, and restarting over them.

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
    rig::{
        Rig,
        board::Board,
        broker::{self, Broker, GUEST},
        contestant::{ASHLAR, Contestant},
        eventually,
        plane::Plane,
        server::NAMESPACE,
    },
};

/// So many queues vanish while the operator is away. When all are back, it has checked everything.
const SAMPLES: usize = 50;

pub async fn compare(rig: &Rig, count: usize, report: &mut Report) -> Result<()> {
    let (own, own_check) = measure(rig, ASHLAR, count, report).await?;
    for (folder, workers) in rig.peers.topology.iter().flat_map(|folder| [(folder, 1), (folder, 32)]) {
        let peer = Contestant::Topology { folder, workers };
        let (cost, check) = measure(rig, peer, count, report).await?;
        record_ratios(report, &own, &peer.to_string(), &cost);
        report.add(format!("Ashlar over {peer}"), "restart: time to check all", own_check / check);
    }
    Ok(())
}

/// Returns the cost of creating them, and the seconds from a restart until all are checked.
async fn measure(rig: &Rig, contestant: Contestant<'_>, count: usize, report: &mut Report) -> Result<(Cost, f64)> {
    let mut plane = Plane::start(rig, contestant).await?;
    let broker = Broker::start(rig, &plane).await?;
    let mut operator = contestant.start(rig, &plane).await?;
    let metadata =
        json!({"name": "broker", "namespace": NAMESPACE, "labels": {"rabbitmq.com/topology-operator": "true"}});
    let login = json!({"uri": broker::URL, "username": GUEST, "password": GUEST});
    plane
        .admin
        .create(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": login}))
        .await?;
    let board = Board::watch(&plane.admin, Kind::Queue);
    plane.audit.take_all().await?;
    let cost =
        fleet::create(&mut plane, &operator, &board, (0..count).map(|it| queue(&fleet::name(it))).collect()).await?;
    record(report, contestant, &cost);

    operator.stop();
    let samples = Vec::from_iter((0..count).rev().step_by(count.div_ceil(SAMPLES)).map(fleet::name));
    for name in &samples {
        broker.delete_queue(name).await?;
    }
    let start = Instant::now();
    operator = contestant.start(rig, &plane).await?;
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
        board.until_ready("new").await.map(|()| start.elapsed().as_secs_f64())
    };
    let (check, new) = tokio::try_join!(check, new)?;
    report.add(contestant, "restart: seconds until all are checked", check);
    report.add(contestant, "restart: seconds from full caches until a new Queue is Ready", new);
    let writes = plane.audit.take_all().await?.writes();
    report.add(contestant, "restart: writes, with the repairs and the new Queue", writes as f64);
    if matches!(contestant, Contestant::Ashlar(_)) {
        operator.stop();
        let _operator = contestant.start(rig, &plane).await?;
        tokio::time::sleep(std::time::Duration::from_secs_f64(check)).await;
        report.add(contestant, "restart: writes, with nothing to do", plane.audit.take_all().await?.writes() as f64);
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
