//! Creates and deletes Clusters, each with a new name, to show whether the operator leaks memory.

use std::time::{Duration, Instant};

use anyhow::Result;
use ashlar_planner::Kind;

use super::fleet::{self, Fleet};
use crate::{
    Report,
    harness::{Harness, operator::ASHLAR},
};

const LIVE_CLUSTERS: usize = 50;
const INTERVAL: Duration = Duration::from_millis(500);
const READINGS: u32 = 6;

pub async fn measure(harness: &Harness, minutes: usize, report: &mut Report) -> Result<()> {
    let mut fleet = Fleet::start(harness, ASHLAR).await?;
    fleet.grow(LIVE_CLUSTERS).await?;
    let start = Instant::now();
    let period = Duration::from_mins(minutes as u64) / READINGS;
    let mut oldest = 0;
    let mut interval = tokio::time::interval(INTERVAL);
    for reading in 1..=READINGS {
        while start.elapsed() < period * reading {
            interval.tick().await;
            fleet.plane.admin.api(Kind::Cluster).delete(&fleet::name(oldest), &Default::default()).await?;
            fleet.add(&fleet::name(oldest + LIVE_CLUSTERS)).await?;
            oldest += 1;
        }
        report.add(ASHLAR, &format!("MiB after {reading} of {READINGS} parts"), fleet.operator.pid().mebibytes()?);
    }
    fleet.clusters.until(|states| states.ready.len() == LIVE_CLUSTERS && states.waiting.is_empty()).await?;
    report.add(ASHLAR, "Clusters created and deleted", oldest as f64);
    Ok(())
}
