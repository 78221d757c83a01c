//! The controllers of OpsRequests and Rollouts.

mod controllers;
pub mod operations;
mod rollout;

pub use self::controllers::*;
