//! The controllers of OpsRequests and Rollouts.
//!
//! Both edit a Cluster's spec and follow the effect; the controllers of the Cluster and its children do the work.
//! [`queues_behind`] lets a client predict whether a new request has to wait.

mod controllers;
mod gitops;
mod legacy_request;
mod ops_request;
mod rollout;

pub use self::{controllers::*, ops_request::queues_behind};
