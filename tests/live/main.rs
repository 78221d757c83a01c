//! Tests on real pods, in the sandbox. They need root on Linux. Each module is a suite: see `docs/testing.md`.

mod agent;
mod backup;
mod causes;
mod cli;
mod commands;
mod conformance;
mod corpus;
mod custom;
mod drain;
mod healing;
mod install;
mod legacy;
mod logs;
mod observed;
mod operations;
mod parameters;
mod rabbitmq;
mod redis;
mod resource_use;
mod rollout;
mod sandbox;
mod sql;
mod store;
mod tls;
mod topology;
mod tutorials;
mod upgrade;
mod upstream;

const ASHLAR: &str = env!("CARGO_BIN_EXE_ashlar");
