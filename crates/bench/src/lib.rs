//! The benchmark. `docs/performance.md` has its method and its figures.

mod plot;
mod report;
pub mod rig;
pub mod work;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

pub use self::report::Report;
use self::rig::{Peers, Rig};

/// Measures Ashlar beside the programs that it replaces. Needs root, and `ip` from iproute2.
#[derive(Parser)]
#[command(name = "ashlar-bench", version)]
struct Options {
    /// What to measure [default: all]
    works: Vec<Work>,
    /// Each figure is the median of so many.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// The number of Clusters, Queues and so on, or the minutes of rest or churn, in place of each work's own.
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    size: Option<u32>,
    #[command(flatten)]
    peers: Peers,
    /// Draw the last run of `clusters` into this SVG file.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Work {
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
    let rig = Rig::new(programs, options.peers)?;
    let size = |own: usize| options.size.map_or(own, |size| size as usize);
    for work in if options.works.is_empty() { Work::value_variants() } else { &options.works } {
        let mut report = Report::default();
        for run in 1..=options.runs {
            eprintln!("{work:?}, run {run}");
            let rig = &rig;
            let report = &mut report;
            match work {
                Work::Clusters => {
                    rig::isolate(work::clusters::compare(rig, size(300), report, options.plot.as_deref()))
                }
                Work::Rest => rig::isolate(work::clusters::rest(rig, size(5), report)),
                Work::Thousands => rig::isolate(work::clusters::thousands(rig, size(3_000), report)),
                Work::Large => rig::isolate(work::large::measure(rig, size(1_000), report)),
                Work::Connections => rig::isolate(work::connections::measure(rig, size(3_000), report)),
                Work::Secrets => rig::isolate(work::secrets::measure(rig, size(10_000), report)),
                Work::Agent => work::agent::compare(rig, size(1), report),
                Work::Queues => rig::isolate(work::queues::compare(rig, size(5_000), report)),
                Work::Fairness => rig::isolate(work::fairness::measure(rig, size(100), report)),
                Work::Churn => rig::isolate(work::churn::measure(rig, size(30), report)),
            }?;
        }
        println!("## {work:?}\n\n{report}");
    }
    Ok(())
}
