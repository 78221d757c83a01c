//! The flags for CPU, memory and storage.

use anyhow::{Result, ensure};
use ashlar_client::request::Amounts;
use ashlar_config::quantity::thousandths;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

#[derive(clap::Args)]
pub struct AmountFlags {
    /// Cores for each pod, such as 2 or 500m; both its request and its limit
    #[arg(long, value_parser = cores)]
    pub cpu: Option<Quantity>,
    /// Memory for each pod, such as 2Gi; both its request and its limit
    #[arg(long, value_parser = bytes)]
    pub memory: Option<Quantity>,
    /// The size of each pod's volume, such as 20Gi
    #[arg(long, value_parser = bytes)]
    pub storage: Option<Quantity>,
}

impl AmountFlags {
    pub fn amounts(&self) -> Amounts {
        Amounts { cpu: self.cpu.clone(), memory: self.memory.clone(), storage: self.storage.clone() }
    }
}

fn cores(text: &str) -> Result<Quantity> {
    let is_plausible = thousandths(text).is_some_and(|amount| (1..=10_000_000).contains(&amount));
    ensure!(is_plausible, "give cores, such as 2, 0.5 or 500m");
    Ok(Quantity(text.into()))
}

/// Refuses less than 1Mi, which is a forgotten unit: to Kubernetes, `512` is 512 bytes and `512m` is half a byte.
fn bytes(text: &str) -> Result<Quantity> {
    let is_plausible = thousandths(text).is_some_and(|amount| amount >= 1000 << 20);
    ensure!(is_plausible, "give a size with its unit, such as 512Mi or 2Gi");
    Ok(Quantity(text.into()))
}
