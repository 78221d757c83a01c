//! The process inside each pod: probes, actions and supervision.
//!
//! A built-in engine implements [`Driver`] and is handed a [`Context`].

mod action;
mod calls;
mod capture;
mod command;
mod context;
mod declarations;
mod driver;
mod exporter;
mod health;
mod link;
mod log;
mod metrics;
mod peer;
mod probe;
mod process;
mod server;
mod session;
mod sink;
mod text;
mod transfer;
mod worker;

pub use capture::{Output, output, pipe};
pub use command::main;
pub use context::{Context, Pod, ROOT_VARIABLE, cryptography};
pub use declarations::Declarations;
pub use driver::{Driver, Operation, OperationName, Parameters};
pub use metrics::Metrics;
pub use nix::sys::signal::Signal;
pub use process::Process;
pub use server::listen;
pub use sink::Sink;
pub use worker::{DriverEntry, Factory, ImageChecker, RestoreSource, Restorer};
