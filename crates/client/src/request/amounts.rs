//! The CPU, memory and storage that a user asks for.

use k8s_openapi::api::core::v1::ResourceRequirements;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Serialize};

/// Amounts for each pod. `None` leaves an amount as it is.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Amounts {
    pub cpu: Option<Quantity>,
    pub memory: Option<Quantity>,
    pub storage: Option<Quantity>,
}

impl Amounts {
    /// Sets CPU and memory in `resources`, as both request and limit.
    pub fn applied_to(&self, mut resources: ResourceRequirements) -> ResourceRequirements {
        for (name, amount) in [("cpu", &self.cpu), ("memory", &self.memory)] {
            let Some(amount) = amount else { continue };
            for side in [&mut resources.requests, &mut resources.limits] {
                side.get_or_insert_default().insert(name.into(), amount.clone());
            }
        }
        resources
    }
}
