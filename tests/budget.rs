//! What the operator may ask of a real API server. Only counts are held to a limit, never times.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use ashlar_bench::{
    harness::{self, Harness, kubelet::NEVER_STARTS, operator::ASHLAR},
    workloads::{
        fairness::seconds_until_reason,
        fleet::{self, Fleet, PROBED, component},
    },
};

const CLUSTERS: usize = 10;
const REQUESTS_FOR_EACH: usize = 25;

#[test]
fn a_cluster_takes_25_requests_at_most_and_none_at_rest_and_no_wait_is_hidden() -> Result<()> {
    let programs = Path::new(env!("CARGO_BIN_EXE_ashlar-operator")).parent().context("no folder")?;
    let harness = Harness::new(programs.into(), Default::default())?;
    harness::isolate(async {
        let mut fleet = Fleet::start(&harness, ASHLAR).await?;
        // One at a time, or on a slow machine they would last long enough to report their progress.
        for number in 0..CLUSTERS {
            fleet.add(&fleet::name(number)).await?;
        }
        let requests = fleet.plane.audit.take_when_idle().await?;
        assert!((18 * CLUSTERS..=REQUESTS_FOR_EACH * CLUSTERS).contains(&requests.total()), "{requests:#?}");
        assert_eq!(requests.count(|request| request.code >= 400), 0, "{requests:#?}");

        tokio::time::sleep(Duration::from_secs(15)).await;
        let requests = fleet.plane.audit.take()?;
        assert_eq!(requests.total(), 0, "{requests:#?}");

        fleet.restart(&harness, ASHLAR).await?;
        let requests = fleet.plane.audit.take_when_idle().await?;
        assert!(requests.total() > 0 && requests.writes() == 0, "{requests:#?}");

        seconds_until_reason(&fleet, NEVER_STARTS.into(), component("store", 3), "PodStarting").await?;
        // An operator without flags has no image of the agent.
        fleet::define(&fleet.plane.admin, PROBED, "probed").await?;
        seconds_until_reason(&fleet, "probed".into(), component("probed", 1), "Unsupported").await.map(drop)
    })
}
