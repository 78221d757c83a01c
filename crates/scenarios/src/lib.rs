//! Tests of what the controllers decide: manifests go into the model of Kubernetes, and waits, statuses and writes come
//! out. Each controller crate has a module.

#![cfg(test)]

mod apps;
mod backup;
mod built_in;
mod database;
mod legacy;
mod operations;
mod properties;
mod rabbitmq;
mod rabbitmq_cluster;
mod restores;
mod scenario;
mod store;
mod vault;
mod workload;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
