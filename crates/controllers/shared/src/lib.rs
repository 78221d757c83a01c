//! What several controllers need: the [`Controller`] trait, and helpers for pods, Secrets, certificates and status.

mod abandoned;
pub mod accounts;
pub mod action;
pub mod adoption;
pub mod annotations;
pub mod authority;
pub mod choices;
pub mod conditions;
pub mod controller;
pub mod deletion;
pub mod endpoints;
pub mod foreign_kinds;
pub mod index;
pub mod kbagent;
pub mod lookup;
pub mod ordinals;
pub mod overdue;
pub mod pause;
pub mod period;
pub mod pod_failure;
pub mod pods;
pub mod precondition;
pub mod quantity;
pub mod registries;
pub mod restore_request;
pub mod scheduling;
pub mod service;
pub mod tls;
pub mod truncate;
pub mod validate;
pub mod versions;
pub mod watch_failure;

pub use self::controller::Controller;
