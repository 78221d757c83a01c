//! The reconcile loop, without input or output, and without knowledge of any kind.
//!
//! ```text
//! watches, agents, polls ─▶ Store ─▶ WorkQueue ─▶ controller(Context) ─▶ Plan
//!                             └─ each look-up, hit or miss, is recorded, and requeues its reader when the answer
//! changes
//! ```
//!
//! A [`Registry`] tells the runtime how each kind is cached and reconciled. The operator and the model both drive one
//! [`Reconciler`], and carry out its plans. State that cannot be watched is polled through [`external::External`].
//!
//! # What a controller can rely on
//!
//! - A reconcile is a plain function: it reads through a [`Context`], and its result is a [`Plan`]. The time and the
//!   random bytes are inputs, so a simulation can replay it.
//! - An object is reconciled again whenever something that its last reconcile read has changed. No periodic resync is
//!   needed.
//! - An object is not reconciled while the requests of its last plan are under way, and the next reconcile sees what
//!   the API server answered.
//! - A refused write is repeated, with a growing delay, for as long as the controller asks for it.
//!
//! # What a controller must allow for
//!
//! - The [`Store`] may be behind the API server. A write that is right only for the state that was read needs a
//!   precondition, such as that of [`Context::patch_if_unchanged`].
//! - Any write may be the last before the operator restarts, and the writes of one plan fail independently.

mod cache;
mod context;
pub mod digest;
mod event;
pub mod external;
mod plan;
mod queue;
mod reconciler;
mod refusal;
mod registry;
mod retry;
mod settings;

pub use self::{
    cache::{Agent, Cache, Dependency, Document, Group, Scope, Source, Store, WatchFailure, Watched},
    context::{Context, mark_removals, terminating},
    event::Event,
    plan::*,
    queue::{Priority, WorkQueue},
    reconciler::Reconciler,
    refusal::{ALLOW_ESCALATION, ESCALATION_REFUSED, Refusal, RefusalCause},
    registry::{Access, CustomResource, Readiness, Registration, Registry, RegistryError},
    retry::back_off,
    settings::{
        Authority, CERTIFICATE_YEARS, Certificate, Family, InvalidMirror, Mirror, POLL_PERIOD, Registries, Settings,
    },
};
