//! The controllers of Clusters, Components, their definitions and their parameters.
//!
//! A Cluster's controller writes one Component for each component and shard. A Component's controller writes an
//! InstanceSet and the objects that its pods need. Both use only definitions that their own controllers have validated.
//!
//! Besides the controllers, the crate offers what other crates need in order to change a Cluster:
//!
//! - [`dry_run`] validates a Cluster's spec before it is written.
//! - [`Assignment`] writes new parameters, and tracks whether the pods accept them.
//! - [`pod_count`] and [`is_service_name`] measure a spec against its limits.

mod cluster;
mod component;
mod controllers;
mod definitions;
mod parameters;
mod restore;

pub use self::{
    cluster::{dry_run, is_service_name, pod_count},
    controllers::{
        ClusterController, ClusterDefinitionController, ComponentController, ComponentDefinitionController,
        ComponentParameterController, ComponentVersionController, OpsDefinitionController,
        ParamConfigRendererController, ParameterController, ParametersDefinitionController,
        ServiceDescriptorController, ShardingDefinitionController, SidecarDefinitionController,
    },
    parameters::{Assignment, AssignmentStatus, ParameterError},
};
