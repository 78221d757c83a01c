//! Reconciles the `rabbitmq.com` kinds that declare something in a broker.
//!
//! Each object is compared by itself with the cached state of its broker. A reconcile makes at most one change, and
//! only once the broker has that change's prerequisites, so entities are created in dependency order.

mod declare;
mod desired;
mod links;
mod peers;
mod reference;
mod removal;
mod resource;
mod session;
mod status;
mod super_stream;
mod users;
mod vault_login;

use ashlar_api::{
    Wait,
    topology::{EntityId, TopologyStatus},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Family};
use ashlar_shared::{pause, watch_failure};

use self::{resource::Spec, session::Session};

pub use self::resource::Resource;

/// Why a reconcile ends before the broker has what the object declares.
enum Halt {
    /// The broker or Vault has not answered yet, so there is nothing new to report.
    Reading,
    /// A write to Kubernetes or a change in the broker has been planned.
    Acting,
    Wait(Wait),
}

impl From<Wait> for Halt {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

type Step<T = ()> = Result<T, Halt>;

pub(crate) fn reconcile<'a>(ctx: &mut Context<'a>, resource: Resource<'a>) {
    let mut status = resource.status.cloned().unwrap_or_default();
    ctx.pause = pause::find(ctx, &resource.object.key());
    let outcome = if let Some(wait) = watch_failure::total(ctx, Family::Topology) {
        Err(wait.into())
    } else if resource.object.is_terminating() {
        removal::reconcile(ctx, resource, &mut status)
    } else if let Spec::SuperStream(spec) = resource.spec {
        super_stream::reconcile(ctx, resource, spec, &mut status)
    } else {
        declare::reconcile(ctx, resource, &mut status)
    };
    status::report(ctx, resource, status, outcome);
}

/// The status of a topology object. None if it has no status yet, or is of another kind.
pub fn topology_status(object: &dyn AnyObject) -> Option<&TopologyStatus> {
    Resource::of(object)?.status
}

/// The entities that an object declares, as far as they follow from the object alone.
pub fn declared_by(object: &dyn AnyObject) -> Vec<EntityId> {
    Resource::of(object).map(|resource| resource.declared_ids()).unwrap_or_default()
}
