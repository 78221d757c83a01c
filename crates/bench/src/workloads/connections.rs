//! The cost of an open connection to an agent, and the time until a reported role is on the pod's label.

use std::time::{Duration, Instant};

use anyhow::Result;
use ashlar_planner::Kind;

use super::fleet::{self, Fleet, PROBED, WITH_AGENTS, cluster, component};
use crate::{
    Report,
    harness::{Harness, agents::Agents, tracker::Tracker},
    report::median,
};

const REPLICAS: usize = 10;
const ROLE_CHANGES: usize = 100;

pub async fn measure(harness: &Harness, count: usize, report: &mut Report) -> Result<()> {
    let mut fleet = Fleet::start(harness, WITH_AGENTS).await?;
    let clusters = count.div_ceil(REPLICAS);
    let server = fleet.plane.admin.clone();
    let count = clusters * REPLICAS;
    let pods = Tracker::watch(&server, Kind::Pod);
    fleet::define(&server, PROBED, "probed").await?;
    server.create_all((0..clusters).map(|number| cluster(&fleet::name(number), component("probed", REPLICAS)))).await?;
    pods.until(|states| states.ready.len() == count).await?;
    // Two new operators are compared, over the same pods: without addresses, and with them.
    fleet.plane.audit.take_when_idle().await?;
    fleet.restart(harness, WITH_AGENTS).await?;
    fleet.plane.audit.take_when_idle().await?;
    let without = fleet.operator.pid().mebibytes()?;
    let mut agents = Agents::start(&server).await?;
    fleet.clusters.until(|states| states.ready.len() == clusters).await?;
    fleet.plane.audit.take_when_idle().await?;
    let connections_seen = *agents.connections_seen.borrow();
    fleet.restart(harness, WITH_AGENTS).await?;
    let all = agents.connections_seen.wait_for(|now| *now >= connections_seen + count);
    tokio::time::timeout(Duration::from_secs(120), all).await?.map(drop)?;
    report.add(WITH_AGENTS, "restart: writes", fleet.plane.audit.take_when_idle().await?.writes() as f64);
    let operator = fleet.operator.pid();
    let start = Instant::now();
    let before = operator.cpu_seconds()?;
    tokio::time::sleep(Duration::from_secs(2 * ashlar_protocol::PING_SECONDS)).await;
    report.add(WITH_AGENTS, "% of a core", 100.0 * (operator.cpu_seconds()? - before) / start.elapsed().as_secs_f64());
    let each = |mebibytes: f64| mebibytes * 1024.0 / count as f64;
    report.add(WITH_AGENTS, "KiB for each connection", each(operator.mebibytes()? - without));
    // Connections may reuse freed memory, so the difference can be too low. The next figure is an upper bound.
    report.add(WITH_AGENTS, "KiB of the whole operator, for each connection", each(operator.mebibytes()?));

    let mut times = Vec::new();
    for (pod, role) in agents.roles.iter().filter(|(pod, _)| pod.ends_with("-0")).take(ROLE_CHANGES) {
        let start = Instant::now();
        role.send("leader")?;
        pods.until(|states| states.roles.get(pod).is_some_and(|role| role == "leader")).await?;
        times.push(start.elapsed().as_secs_f64() * 1_000.0);
    }
    report.add(WITH_AGENTS, "milliseconds from a role to its label, median", median(&times));
    report.add(WITH_AGENTS, "the same, longest", times.into_iter().fold(0.0, f64::max));
    Ok(())
}
