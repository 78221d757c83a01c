//! The controllers of Clusters, Components, their definitions and their parameters.

pub mod cluster;
mod component;
mod controllers;
mod definitions;
pub mod parameters;
mod restore;

pub use self::controllers::*;
