//! The controllers of Backups, Restores, their schedules and their repositories.
//!
//! The crates above this one may ask it which Backup fits a restore. They change backups only through API objects.

pub mod backup;
mod controllers;
mod scopes;

pub use self::controllers::*;
