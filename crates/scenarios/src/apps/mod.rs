//! The controllers of Clusters, Components, their definitions and their parameters.

mod lifecycle;
mod migration;
mod waits;
