//! The controllers of RabbitMQ's queues, users and other topology.

pub mod broker;
mod controllers;
pub mod topology;

pub use self::controllers::*;
