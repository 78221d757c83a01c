//! The controllers of RabbitmqClusters, and of RabbitMQ's queues, users and other topology.
//!
//! The controllers do no I/O. [`broker`] has the types in which they ask for polls and changes, which the operator
//! carries out through the management API. [`vault`] has those for the logins that are in Vault.

pub mod broker;
mod cluster;
mod controllers;
mod spec;
mod topology;
pub mod vault;

pub use self::{
    controllers::*,
    spec::has_claims,
    topology::{declared_by, topology_status},
};
