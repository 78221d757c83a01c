//! Takes the brokers of RabbitMQ's cluster operator over, and gives them back.
//!
//! The CRD decides which operator has the kind, and the cluster operator's finalizer marks each broker that Ashlar must
//! leave alone. So that finalizer goes last in a takeover, and returns first on the way back. Every step is idempotent:
//! an interrupted command can be run again, or be reversed by the other.

mod broker;
mod cluster_operator;
mod crd;
mod guard;
mod handback;
mod handover;
mod obstacles;
mod own_operator;
mod record;
mod rehearsal;
mod report;
mod takeover;
#[cfg(test)]
mod tests;
mod way_back;
mod writes;

pub use self::{report::Report, takeover::take_over, way_back::give_back};
