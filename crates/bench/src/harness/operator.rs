//! The operators that are compared, and how each is started.

use std::{fmt, fs, path::Path, process::Command};

use anyhow::{Context, Result};
use ashlar_planner::Kind;
use serde_json::Value;

use super::{Harness, control_plane::ControlPlane, process::Process, server::NAMESPACE};

/// An operator under test.
#[derive(Clone, Copy)]
pub enum Operator<'a> {
    /// Ashlar's operator with these flags.
    Ashlar(&'a [&'a str]),
    /// With `is_tuned`, KubeBlocks has no limit on its rate of requests.
    KubeBlocks {
        folder: &'a Path,
        is_tuned: bool,
    },
    Topology {
        folder: &'a Path,
        workers: u8,
    },
}

pub const ASHLAR: Operator = Operator::Ashlar(&[]);

impl Operator<'_> {
    /// A kind that the operator serves, by which to check that its CRDs are installed.
    pub fn served_kind(self) -> Kind {
        if matches!(self, Self::Topology { .. }) { Kind::Queue } else { Kind::Cluster }
    }

    pub fn crds(self) -> Result<Vec<Value>> {
        let (Self::KubeBlocks { folder, .. } | Self::Topology { folder, .. }) = self else {
            return Ok(ashlar_planner::crds().iter().map(serde_json::to_value).collect::<Result<_, _>>()?);
        };
        let read = |file: &Path| anyhow::Ok(serde_saphyr::from_str(&fs::read_to_string(file)?)?);
        let files = fs::read_dir(folder.join("crds")).with_context(|| format!("{folder:?} has no `crds`"))?;
        files
            .flatten()
            .map(|file| read(&file.path()).with_context(|| format!("cannot read {:?}", file.path())))
            .collect()
    }

    /// Starts the operator, and waits until its caches are filled.
    pub async fn start(self, harness: &Harness, plane: &ControlPlane) -> Result<Process> {
        let mut command = Command::new(match self {
            Self::Ashlar(_) => harness.ashlar.join("ashlar-operator"),
            Self::KubeBlocks { folder, .. } | Self::Topology { folder, .. } => folder.join("manager"),
        });
        command.env_clear().env("KUBECONFIG", plane.file("operator.conf"));
        match self {
            Self::Ashlar(flags) => command.args(flags),
            Self::KubeBlocks { is_tuned: false, .. } => &mut command,
            Self::KubeBlocks { .. } => command.envs([("CLIENT_QPS", "100000"), ("CLIENT_BURST", "100000")]),
            Self::Topology { workers, .. } => command
                .envs([("ENABLE_WEBHOOKS", "false"), ("OPERATOR_NAMESPACE", NAMESPACE)])
                .env("MAX_CONCURRENT_RECONCILES", workers.to_string()),
        };
        let mut process = Process::start(&mut command, &plane.file("operator.log"))?;
        let ready_message = if matches!(self, Self::Ashlar(_)) { "the caches are filled" } else { "Starting workers" };
        process.wait_for_log(ready_message).await?;
        Ok(process)
    }
}

impl fmt::Display for Operator<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ashlar(_) => write!(f, "Ashlar"),
            Self::KubeBlocks { is_tuned, .. } => write!(f, "KubeBlocks{}", if *is_tuned { ", tuned" } else { "" }),
            Self::Topology { workers, .. } => write!(f, "Topology Operator ({workers} at a time)"),
        }
    }
}
