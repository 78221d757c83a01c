//! The default resources of workers, used unless the method or the Restore sets any.
//!
//! A quota refuses a pod without requests and limits, and a node that is short of memory evicts such a pod first.

use std::collections::BTreeMap;

use ashlar_shared::quantity;
use k8s_openapi::{
    api::core::v1::{PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};

const GIBIBYTE: u64 = 1 << 30;

fn amounts(cpu: &str, memory: &str) -> BTreeMap<String, Quantity> {
    [("cpu", cpu), ("memory", memory)].map(|(name, amount)| (name.to_owned(), Quantity(amount.into()))).into()
}

/// The agent streams its data, and needs about 100 MiB.
pub fn for_agent() -> ResourceRequirements {
    ResourceRequirements { requests: Some(amounts("50m", "128Mi")), limits: Some(amounts("1", "256Mi")), claims: None }
}

/// Each core that compresses needs buffers of its own.
pub fn for_transfer(cores: i32) -> ResourceRequirements {
    let cores = cores.clamp(1, 64);
    let limits = amounts(&cores.to_string(), &format!("{}Mi", 256 + 32 * (cores - 2).max(0)));
    ResourceRequirements { limits: Some(limits), ..for_agent() }
}

/// The gateway buffers at most 128 MiB of uploads.
pub fn for_gateway() -> ResourceRequirements {
    ResourceRequirements { requests: Some(amounts("50m", "128Mi")), limits: Some(amounts("1", "512Mi")), claims: None }
}

/// The needs of an engine or its tools are unknown, so they get the database's limits, and at least one core and
/// 1 GiB. Where the database has no limit, no quota requires one.
pub fn for_tools(database: Option<&PodSpec>) -> ResourceRequirements {
    let mut limits = amounts("1", "1Gi");
    if let Some(container) = database.and_then(|spec| spec.containers.first()) {
        let own = container.resources.as_ref().and_then(|resources| resources.limits.clone()).unwrap_or_default();
        limits.retain(|name, _| own.contains_key(name));
        let is_larger = |(name, amount): &(String, Quantity)| match name.as_str() {
            "cpu" => quantity::whole(amount).is_some_and(|cores| cores > 1),
            "memory" => quantity::whole(amount).is_some_and(|bytes| bytes > GIBIBYTE),
            _ => false,
        };
        limits.extend(own.into_iter().filter(is_larger));
    }
    ResourceRequirements { limits: Some(limits).filter(|limits| !limits.is_empty()), ..for_agent() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tools_are_limited_where_the_database_is_and_never_more_tightly() {
        let limits = |own| {
            let spec = json!({"containers": [{"name": "db", "resources": {"limits": own}}]});
            json!(for_tools(Some(&serde_json::from_value(spec).unwrap())).limits)
        };
        assert_eq!(limits(json!({})), json!(null));
        assert_eq!(limits(json!({"memory": "256Mi"})), json!({"memory": "1Gi"}));
        assert_eq!(limits(json!({"cpu": "500m", "memory": "8Gi"})), json!({"cpu": "1", "memory": "8Gi"}));
        assert_eq!(limits(json!({"cpu": "4", "hugepages-2Mi": "2Gi"})), json!({"cpu": "4"}));
    }
}
