//! The benchmark. `docs/performance.md` has its method and its figures.

pub mod harness;
mod plot;
mod report;
pub mod workloads;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use self::harness::{Baselines, Harness};
pub use self::report::Report;

/// Measures Ashlar beside the programs that it replaces. Needs root, and `ip` from iproute2.
#[derive(Parser)]
#[command(name = "ashlar-bench", version)]
struct Options {
    /// What to measure [default: all]
    #[arg(value_name = "WORKS")]
    workloads: Vec<Workload>,
    /// Each figure is the median of so many.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// The number of Clusters, Queues and so on, or the minutes of rest or churn, in place of each work's own.
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    size: Option<u32>,
    #[command(flatten)]
    baselines: Baselines,
    /// Draw the last run of `clusters` into this SVG file.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Workload {
    /// 300 Clusters are created, and the operator restarts over them
    Clusters,
    /// 300 Clusters rest for 5 minutes
    Rest,
    /// 3,000 Clusters in ten namespaces, with leader election
    Thousands,
    /// One pod changes among up to 100 shards, and up to 1,000 replicas
    Large,
    /// 3,000 connections to stand-ins for agents
    Connections,
    /// 10,000 Secrets that are somebody else's
    Secrets,
    /// An agent probes in a real pod for a minute
    Agent,
    /// 5,000 Queues are created, and the operator restarts over them
    Queues,
    /// 100 Clusters beside silent agents, refused pods and a throttling API server
    Fairness,
    /// Clusters come and go for 30 minutes
    Churn,
}

pub fn main() -> Result<()> {
    let options = Options::parse();
    let programs = std::env::current_exe()?.parent().context("this program has no folder")?.to_owned();
    let harness = Harness::new(programs, options.baselines)?;
    let size = |default: usize| options.size.map_or(default, |size| size as usize);
    for workload in if options.workloads.is_empty() { Workload::value_variants() } else { &options.workloads } {
        let mut report = Report::default();
        for run in 1..=options.runs {
            eprintln!("{workload:?}, run {run}");
            let harness = &harness;
            let report = &mut report;
            match workload {
                Workload::Clusters => {
                    harness::isolate(workloads::clusters::compare(harness, size(300), report, options.plot.as_deref()))
                }
                Workload::Rest => harness::isolate(workloads::clusters::rest(harness, size(5), report)),
                Workload::Thousands => harness::isolate(workloads::clusters::thousands(harness, size(3_000), report)),
                Workload::Large => harness::isolate(workloads::large::measure(harness, size(1_000), report)),
                Workload::Connections => {
                    harness::isolate(workloads::connections::measure(harness, size(3_000), report))
                }
                Workload::Secrets => harness::isolate(workloads::secrets::measure(harness, size(10_000), report)),
                Workload::Agent => workloads::agent::compare(harness, size(1), report),
                Workload::Queues => harness::isolate(workloads::queues::compare(harness, size(5_000), report)),
                Workload::Fairness => harness::isolate(workloads::fairness::measure(harness, size(100), report)),
                Workload::Churn => harness::isolate(workloads::churn::measure(harness, size(30), report)),
            }?;
        }
        println!("## {workload:?}\n\n{report}");
    }
    Ok(())
}
