//! The reconcile loop, without input or output, and without knowledge of any kind.
//!
//! ```text
//! watches, agents, polls ─▶ Store ─▶ WorkQueue ─▶ controller(Context) ─▶ Plan
//!                             └─ each look-up, hit or miss, is recorded, and requeues its reader when the answer changes
//! ```
//!
//! A [`Registry`] tells the runtime how each kind is cached and reconciled. The operator and the model both drive one
//! [`Reconciler`], and carry out its plans. State that cannot be watched is polled through [`external::External`].

mod cache;
mod context;
pub mod digest;
mod event;
pub mod external;
mod plan;
mod queue;
mod reconciler;
mod registry;
mod retry;
mod settings;

pub use self::{
    cache::{Agent, Cache, Dependency, Document, Group, Scope, Source, Store, WatchFailure, Watched},
    context::{ALLOW_ESCALATION, Context, ESCALATION_REFUSED, mark_removals, terminating},
    event::Event,
    plan::*,
    queue::{Priority, WorkQueue},
    reconciler::Reconciler,
    registry::{Access, CustomResource, Readiness, Registration, Registry, RegistryError},
    retry::back_off,
    settings::{Authority, CERTIFICATE_YEARS, Certificate, Family, Mirror, POLL_PERIOD, Registries, Settings},
};
