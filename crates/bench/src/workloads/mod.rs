//! The workloads, one in each module. Each makes one run, and adds its figures to a report.

pub mod agent;
pub mod churn;
pub mod clusters;
pub mod connections;
pub mod fairness;
pub mod fleet;
mod floor;
pub mod large;
pub mod queues;
pub mod secrets;
