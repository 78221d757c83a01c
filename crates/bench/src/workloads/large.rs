//! The cost of one pod's change in a large Cluster, at a quarter, half and all of the size.

use anyhow::{Context, Result};
use ashlar_planner::{Key, Kind};
use kube::{ResourceExt, api::ListParams};
use serde_json::{Value, json};

use super::fleet::{Fleet, cluster, component, define};
use crate::{
    Report,
    harness::{Harness, kubelet, operator::ASHLAR, server::NAMESPACE},
};

const CHANGES: usize = 20;

pub async fn measure(harness: &Harness, replicas: usize, report: &mut Report) -> Result<()> {
    let mut fleet = Fleet::start(harness, ASHLAR).await?;
    define(&fleet.plane.admin, include_str!("sharded.yaml"), "sharded").await?;
    for (unit, size) in [("shards", replicas.div_ceil(10)), ("replicas", replicas)] {
        let mut costs = Vec::new();
        for size in [size.div_ceil(4), size.div_ceil(2), size] {
            let name = format!("{unit}{size}");
            let mut object = cluster(&name, component("store", size));
            if unit == "shards" {
                object["spec"]["componentSpecs"] = json!([]);
                object["spec"]["shardings"] =
                    json!([{"name": "shard", "shards": size, "template": component("sharded", 3)}]);
            }
            costs.push(change_one_pod(&mut fleet, &name, &object, &format!("{size} {unit}"), report).await?);
        }
        report.add(unit, "CPU at four times the size, where a square gives 16", costs[2] / costs[0]);
    }
    Ok(())
}

async fn change_one_pod(
    fleet: &mut Fleet,
    name: &str,
    object: &Value,
    title: &str,
    report: &mut Report,
) -> Result<f64> {
    let server = fleet.plane.admin.clone();
    let operator = fleet.operator.pid();
    let start = std::time::Instant::now();
    server.create(object).await?;
    fleet.clusters.until_ready(name).await?;
    report.add(title, "seconds until it runs", start.elapsed().as_secs_f64());
    fleet.plane.audit.take_when_idle().await?;
    let of_cluster = ListParams::default().labels(&format!("{}={name}", ashlar_api::keys::label::INSTANCE)).limit(1);
    let pod = server.api(Kind::Pod).list_metadata(&of_cluster).await?.items.pop().context("it has no pod")?.name_any();
    let before = operator.cpu_seconds()?;
    for is_ready in [false, true].into_iter().cycle().take(CHANGES) {
        server.set_status(&Key::new(Kind::Pod, NAMESPACE, &pod), &kubelet::readiness(is_ready)).await?;
        fleet.clusters.until(|states| states.ready.contains_key(name) == is_ready).await?;
    }
    let requests = fleet.plane.audit.take_when_idle().await?;
    let milliseconds = (operator.cpu_seconds()? - before) * 1_000.0 / CHANGES as f64;
    report.add(title, "requests for one pod's change", requests.total() as f64 / CHANGES as f64);
    report.add(title, "CPU milliseconds for it", milliseconds);
    Ok(milliseconds)
}
