//! Many small Clusters: creating them, leaving them idle, and restarting the operator while they exist.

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
    Report,
    harness::{
        Harness,
        operator::{ASHLAR, Operator},
    },
    plot,
};

const WITH_LEADER_ELECTION: Operator = Operator::Ashlar(&["--leader-elect", "--identity=bench"]);
const FLOOR: &str = "Floor";

pub async fn compare(harness: &Harness, count: usize, report: &mut Report, plot: Option<&Path>) -> Result<()> {
    let mut fleet = Fleet::start(harness, ASHLAR).await?;
    let ashlar = fleet.grow(count).await?;
    let pattern = Pattern::of_first(&fleet.plane.admin).await?;
    record(report, ASHLAR, &ashlar);
    restart(harness, ASHLAR, fleet, report).await?;
    let mut others = vec![(FLOOR.to_owned(), floor::measure(harness, &pattern, count).await?)];
    for (folder, is_tuned) in harness.baselines.kubeblocks.iter().flat_map(|folder| [(folder, false), (folder, true)]) {
        let baseline = Operator::KubeBlocks { folder, is_tuned };
        others.push((baseline.to_string(), Fleet::start(harness, baseline).await?.grow(count).await?));
    }
    for (name, other) in &others {
        record(report, name, other);
        record_ratios(report, &ashlar, name, other);
    }
    let lines = others.iter().map(|(name, cost)| (name.clone(), &cost.times[..]));
    let lines = Vec::from_iter([(ASHLAR.to_string(), &ashlar.times[..])].into_iter().chain(lines));
    plot.map_or(Ok(()), |file| plot::draw(file, &lines))
}

pub async fn rest(harness: &Harness, minutes: usize, report: &mut Report) -> Result<()> {
    let mut fleet = Fleet::start(harness, WITH_LEADER_ELECTION).await?;
    fleet.grow(300).await?;
    let start = Instant::now();
    let before = fleet.operator.pid().cpu_seconds()?;
    tokio::time::sleep(Duration::from_mins(minutes as u64)).await;
    let cpu = fleet.operator.pid().cpu_seconds()? - before;
    report.add(ASHLAR, "requests but watches and the lease", fleet.plane.audit.take()?.total() as f64);
    report.add(ASHLAR, "% of a core", 100.0 * cpu / start.elapsed().as_secs_f64());
    Ok(())
}

pub async fn thousands(harness: &Harness, count: usize, report: &mut Report) -> Result<()> {
    let few = Fleet::start(harness, WITH_LEADER_ELECTION).await?.grow(count.div_ceil(10)).await?;
    let mut fleet = Fleet::start(harness, WITH_LEADER_ELECTION).await?;
    let ashlar = fleet.grow(count).await?;
    let pattern = Pattern::of_first(&fleet.plane.admin).await?;
    record(report, ASHLAR, &ashlar);
    let each = |cost: &Cost| cost.cpu / cost.times.len() as f64;
    report.add(ASHLAR, "CPU per Cluster, over that with a tenth", each(&ashlar) / each(&few));
    let lease = Api::<Lease>::namespaced(fleet.plane.admin.0.clone(), "ashlar-system").get(names::LEASE).await?;
    lease.spec.and_then(|spec| spec.holder_identity).context("nobody holds the lease")?;
    let terms = fleet.operator.log()?.matches("the caches are filled").count();
    report.add(ASHLAR, "times that leadership was lost", terms.saturating_sub(1) as f64);
    restart(harness, ASHLAR, fleet, report).await?;
    let floor = floor::measure(harness, &pattern, count).await?;
    record(report, FLOOR, &floor);
    record_ratios(report, &ashlar, FLOOR, &floor);
    Ok(())
}

/// Restarts the operator twice, so that the writes for the new Cluster are not counted as the restart's.
async fn restart(harness: &Harness, under_test: Operator<'_>, mut fleet: Fleet, report: &mut Report) -> Result<()> {
    let seconds = fleet.restart(harness, under_test).await?;
    report.add(under_test, "restart: seconds to fill the caches", seconds);
    report.add(under_test, "restart: writes", fleet.plane.audit.take_when_idle().await?.writes() as f64);
    report.add(under_test, "restart: CPU seconds", fleet.operator.pid().cpu_seconds()?);
    report.add(under_test, "restart: peak MiB", fleet.operator.pid().peak_mebibytes()?);
    fleet.restart(harness, under_test).await?;
    report.add(under_test, "restart: seconds from then until a new Cluster runs", fleet.add("new").await?);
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

pub(super) fn record_ratios(report: &mut Report, ashlar: &Cost, name: &str, other: &Cost) {
    let pair = format!("Ashlar over {name}");
    report.add(&pair, "time", ashlar.seconds / other.seconds);
    report.add(&pair, "API server CPU", ashlar.server_cpu / other.server_cpu);
    if other.peak_mebibytes > 0.0 {
        report.add(&pair, "CPU", ashlar.cpu / other.cpu);
        report.add(&pair, "peak memory", ashlar.peak_mebibytes / other.peak_mebibytes);
    }
}
