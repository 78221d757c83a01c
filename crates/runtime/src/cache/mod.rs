//! What the operator has observed.

mod content;
mod document;
mod index;
mod policy;
mod store;

pub(crate) use self::content::Content;
pub use self::{
    document::Document,
    index::{Group, Scope},
    policy::{Cache, Watched},
    store::{Agent, Dependency, Source, Store, WatchFailure},
};
