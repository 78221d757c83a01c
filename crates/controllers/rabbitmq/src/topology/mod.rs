//! The planners of the `rabbitmq.com` kinds.
//!
//! Each object is planned by itself, against the picture of its broker in the [ledger](crate::broker::Ledger). A pass
//! makes at most one change, and only once the broker holds what that needs, so the order of dependencies follows.

mod declare;
mod links;
mod peers;
mod reference;
mod removal;
mod resource;
mod session;
mod status;
mod super_stream;
mod users;
mod wishes;

use ashlar_api::{
    Wait,
    topology::{EntityId, TopologyStatus},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Family};
use ashlar_shared::{pause, watch_failure};

use self::{resource::Spec, session::Session};

pub use self::resource::Resource;

/// Why a pass ends before its object is as it should be.
enum Halt {
    /// The broker has not answered yet, so there is nothing new to report.
    Reading,
    /// A write or a change has been asked for.
    Acting,
    Wait(Wait),
}

impl From<Wait> for Halt {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

type Step<T = ()> = Result<T, Halt>;

pub(crate) fn plan<'a>(ctx: &mut Context<'a>, resource: Resource<'a>) {
    let mut status = resource.status.cloned().unwrap_or_default();
    ctx.pause = pause::find(ctx, &resource.object.key());
    let outcome = if let Some(wait) = watch_failure::total(ctx, Family::Topology) {
        Err(wait.into())
    } else if resource.object.is_terminating() {
        removal::plan(ctx, resource, &mut status)
    } else if let Spec::SuperStream(spec) = resource.spec {
        super_stream::plan(ctx, resource, spec, &mut status)
    } else {
        declare::plan(ctx, resource, &mut status)
    };
    status::report(ctx, resource, status, outcome);
}

/// None for an object that has none yet, or is of another kind.
pub fn topology_status(object: &dyn AnyObject) -> Option<&TopologyStatus> {
    Resource::of(object)?.status
}

/// What an object asks its broker to hold, as far as the object alone tells.
pub fn declared_by(object: &dyn AnyObject) -> Vec<EntityId> {
    Resource::of(object).map(|resource| resource.claims()).unwrap_or_default()
}
