//! Many small Clusters: creating them, leaving them alone, and restarting over them.

use std::{
    fmt::Display,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use ashlar_api::names;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;

use super::{
    fleet::{Cost, Fleet},
    floor::{self, Pattern},
};
use crate::{
    Report, plot,
    rig::{
        Rig,
        contestant::{ASHLAR, Contestant},
    },
};

const ELECTED: Contestant = Contestant::Ashlar(&["--leader-elect", "--identity=bench"]);
const FLOOR: &str = "Floor";

pub async fn compare(rig: &Rig, count: usize, report: &mut Report, plot: Option<&Path>) -> Result<()> {
    let mut fleet = Fleet::start(rig, ASHLAR).await?;
    let own = fleet.grow(count).await?;
    let pattern = Pattern::of_first(&fleet.plane.admin).await?;
    record(report, ASHLAR, &own);
    restart(rig, ASHLAR, fleet, report).await?;
    let mut others = vec![(FLOOR.to_owned(), floor::measure(rig, &pattern, count).await?)];
    for (folder, is_tuned) in rig.peers.kubeblocks.iter().flat_map(|folder| [(folder, false), (folder, true)]) {
        let peer = Contestant::KubeBlocks { folder, is_tuned };
        others.push((peer.to_string(), Fleet::start(rig, peer).await?.grow(count).await?));
    }
    for (name, other) in &others {
        record(report, name, other);
        record_ratios(report, &own, name, other);
    }
    let lines = others.iter().map(|(name, cost)| (name.clone(), &cost.times[..]));
    let lines = Vec::from_iter([(ASHLAR.to_string(), &own.times[..])].into_iter().chain(lines));
    plot.map_or(Ok(()), |file| plot::draw(file, &lines))
}

pub async fn rest(rig: &Rig, minutes: usize, report: &mut Report) -> Result<()> {
    let mut fleet = Fleet::start(rig, ELECTED).await?;
    fleet.grow(300).await?;
    let start = Instant::now();
    let before = fleet.operator.pid().cpu_seconds()?;
    tokio::time::sleep(Duration::from_mins(minutes as u64)).await;
    let cpu = fleet.operator.pid().cpu_seconds()? - before;
    report.add(ASHLAR, "requests but watches and the lease", fleet.plane.audit.take()?.total() as f64);
    report.add(ASHLAR, "% of a core", 100.0 * cpu / start.elapsed().as_secs_f64());
    Ok(())
}

pub async fn thousands(rig: &Rig, count: usize, report: &mut Report) -> Result<()> {
    let few = Fleet::start(rig, ELECTED).await?.grow(count.div_ceil(10)).await?;
    let mut fleet = Fleet::start(rig, ELECTED).await?;
    let own = fleet.grow(count).await?;
    let pattern = Pattern::of_first(&fleet.plane.admin).await?;
    record(report, ASHLAR, &own);
    let each = |cost: &Cost| cost.cpu / cost.times.len() as f64;
    report.add(ASHLAR, "CPU per Cluster, over that with a tenth", each(&own) / each(&few));
    let lease = Api::<Lease>::namespaced(fleet.plane.admin.0.clone(), "ashlar-system").get(names::LEASE).await?;
    lease.spec.and_then(|spec| spec.holder_identity).context("nobody holds the lease")?;
    let terms = fleet.operator.log()?.matches("the caches are filled").count();
    report.add(ASHLAR, "times that leadership was lost", terms.saturating_sub(1) as f64);
    restart(rig, ASHLAR, fleet, report).await?;
    let floor = floor::measure(rig, &pattern, count).await?;
    record(report, FLOOR, &floor);
    record_ratios(report, &own, FLOOR, &floor);
    Ok(())
}

/// Twice, so that the new Cluster's writes are not taken for the restart's.
async fn restart(rig: &Rig, contestant: Contestant<'_>, mut fleet: Fleet, report: &mut Report) -> Result<()> {
    let seconds = fleet.restart(rig, contestant).await?;
    report.add(contestant, "restart: seconds to fill the caches", seconds);
    report.add(contestant, "restart: writes", fleet.plane.audit.take_all().await?.writes() as f64);
    report.add(contestant, "restart: CPU seconds", fleet.operator.pid().cpu_seconds()?);
    report.add(contestant, "restart: peak MiB", fleet.operator.pid().peak_mebibytes()?);
    fleet.restart(rig, contestant).await?;
    report.add(contestant, "restart: seconds from then until a new Cluster runs", fleet.add("new").await?);
    Ok(())
}

pub(super) fn record(report: &mut Report, name: impl Display + Copy, cost: &Cost) {
    report.add(name, "seconds until all are ready", cost.seconds);
    report.add(name, "requests for each", cost.requests.total() as f64 / cost.times.len() as f64);
    cost.requests.print();
    report.add(name, "API server CPU seconds", cost.server_cpu);
    if cost.peak_mebibytes > 0.0 {
        report.add(name, "CPU seconds", cost.cpu);
        report.add(name, "peak MiB", cost.peak_mebibytes);
    }
}

pub(super) fn record_ratios(report: &mut Report, own: &Cost, name: &str, other: &Cost) {
    let pair = format!("Ashlar over {name}");
    report.add(&pair, "time", own.seconds / other.seconds);
    report.add(&pair, "API server CPU", own.server_cpu / other.server_cpu);
    if other.peak_mebibytes > 0.0 {
        report.add(&pair, "CPU", own.cpu / other.cpu);
        report.add(&pair, "peak memory", own.peak_mebibytes / other.peak_mebibytes);
    }
}
