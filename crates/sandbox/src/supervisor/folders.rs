//! What the imitated storage driver's volumes and snapshots share.

use std::path::PathBuf;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;

use crate::home::State;
use crate::machine::{Machine, VOLUMES};

pub const PROVISIONER: &str = "ashlar.dev/sandbox";
pub const HOSTNAME: &str = "kubernetes.io/hostname";

/// Returns a volume's folder. The path is built from a known node and the object's name, which holds no slash, so it
/// cannot lead out of the sandbox.
pub fn folder(state: &State, volume: &PersistentVolume) -> Result<PathBuf> {
    let node = volume.labels().get(HOSTNAME).and_then(|name| Machine::named(name));
    let node = node.context("the volume is on no node of the sandbox")?;
    Ok(node.folder(state).join("lib").join(VOLUMES).join(volume.name_any()))
}

/// Treats one HTTP status as success.
pub fn ignore_status<T>(code: u16, outcome: kube::Result<T>) -> Result<()> {
    match outcome {
        Err(kube::Error::Api(status)) if status.code == code => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}
