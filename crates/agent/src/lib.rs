//! The process inside each pod: probes, actions and supervision.
//!
//! A built-in engine implements [`Driver`] and is handed a [`Context`].

mod capture;
mod context;
mod driver;
mod peer;
mod process;
mod text;

pub use capture::{Output, output};
pub use context::{Context, Pod, ROOT_VARIABLE};
pub use driver::{Driver, Factory, Parameters};
pub use nix::sys::signal::Signal;
pub use process::Process;
