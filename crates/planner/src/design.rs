//! An object's design: all but how it is doing.
//!
//! Each shard reads its Cluster and all its siblings. If their statuses woke it, one pod's change would cost the square
//! of the shards.

use std::any::Any;

use ashlar_api::{Cluster, Component};
use k8s_openapi::{api::policy::v1::PodDisruptionBudget, apimachinery::pkg::apis::meta::v1::ObjectMeta};

use crate::AnyObject;

/// Bytes that differ when the design does. None for the kinds that are only ever read whole.
pub fn of(object: &dyn AnyObject) -> Option<Vec<u8>> {
    let metadata = || ObjectMeta { resource_version: None, ..object.metadata().clone() };
    let object = object as &dyn Any;
    let bytes = if let Some(cluster) = object.downcast_ref::<Cluster>() {
        // With what the status records: the spec that it is about, each member's definition, and whether it was created.
        let record = cluster.status.as_ref().map(|status| {
            let members = status.components.iter().chain(status.shardings.iter().map(|(name, it)| (name, &it.common)));
            (
                status.observed_generation,
                Vec::from_iter(members.map(|(name, it)| (name, &it.comp_def, it.phase.is_some()))),
            )
        });
        serde_json::to_vec(&(metadata(), &cluster.spec, record))
    } else if let Some(component) = object.downcast_ref::<Component>() {
        serde_json::to_vec(&(metadata(), &component.spec))
    } else {
        let budget = object.downcast_ref::<PodDisruptionBudget>()?;
        serde_json::to_vec(&(metadata(), &budget.spec))
    };
    bytes.ok()
}
