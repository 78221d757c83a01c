//! The controllers of Databases and DatabaseUsers.
//!
//! The operator never logs in to an engine. It checks an object, declares it to the agent of the Cluster's primary, and
//! writes the Secret once the agent has found the login in order. The agent's driver repairs drift by itself.

mod controller;
mod declaration;
mod password;
mod reconcile;
mod resource;
mod rivals;
mod secret;
mod status;
mod target;
mod validation;

pub use self::{controller::LoginController, resource::Resource};
