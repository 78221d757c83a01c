//! CPU, memory and storage, as people type them.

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

fn cores(text: &str) -> Result<Quantity, String> {
    let is_plausible = thousandths(text).is_some_and(|amount| (1..=10_000_000).contains(&amount));
    is_plausible.then(|| Quantity(text.into())).ok_or_else(|| "give cores, such as 2, 0.5 or 500m".into())
}

/// To Kubernetes, `512` is half a kilobyte and `512m` half a byte.
fn bytes(text: &str) -> Result<Quantity, String> {
    let is_plausible = thousandths(text).is_some_and(|amount| amount >= 1000 << 20);
    is_plausible.then(|| Quantity(text.into())).ok_or_else(|| "give a size with its unit, such as 512Mi or 2Gi".into())
}
