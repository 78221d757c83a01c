//! Clusters come and go, each with a new name. Whatever the operator forgets to forget shows in its memory.

use std::time::{Duration, Instant};

use anyhow::Result;
use ashlar_planner::Kind;

use super::fleet::{self, Fleet};
use crate::{
    Report,
    rig::{Rig, contestant::ASHLAR},
};

const LIVING: usize = 50;
const PACE: Duration = Duration::from_millis(500);
const READINGS: u32 = 6;

pub async fn measure(rig: &Rig, minutes: usize, report: &mut Report) -> Result<()> {
    let mut fleet = Fleet::start(rig, ASHLAR).await?;
    fleet.grow(LIVING).await?;
    let start = Instant::now();
    let period = Duration::from_mins(minutes as u64) / READINGS;
    let mut oldest = 0;
    let mut pace = tokio::time::interval(PACE);
    for reading in 1..=READINGS {
        while start.elapsed() < period * reading {
            pace.tick().await;
            fleet.plane.admin.api(Kind::Cluster).delete(&fleet::name(oldest), &Default::default()).await?;
            fleet.add(&fleet::name(oldest + LIVING)).await?;
            oldest += 1;
        }
        report.add(ASHLAR, &format!("MiB after {reading} of {READINGS} parts"), fleet.operator.pid().mebibytes()?);
    }
    fleet.clusters.until(|states| states.ready.len() == LIVING && states.waiting.is_empty()).await?;
    report.add(ASHLAR, "Clusters created and deleted", oldest as f64);
    Ok(())
}
