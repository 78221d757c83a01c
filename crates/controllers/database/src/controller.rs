//! The controller of both kinds, as the runtime sees it.

use std::marker::PhantomData;

use ashlar_api::Wait;
use ashlar_kinds::{Kind, Object};
use ashlar_runtime::{Access, Context, Priority, Readiness, Scope};
use ashlar_shared::{Controller, controller::stable_metadata};
use serde_json::{Value, json};

use crate::{Resource, reconcile, rivals, status};

/// `T` is a Database or a DatabaseUser.
pub struct LoginController<T>(PhantomData<T>);

impl<T: Object> Controller for LoginController<T> {
    type Object = T;

    const READINESS: Readiness = Readiness::Ready;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::Secret, Access::Manage),
        (Kind::Cluster, Access::Read),
        (Kind::Component, Access::Read),
        (Kind::ComponentDefinition, Access::Read),
        (Kind::ComponentVersion, Access::Read),
        (Kind::Pod, Access::Read),
    ];
    const IS_CRD_OPTIONAL: bool = true;
    const IS_BULK: bool = true;
    const NAMED_AFTER: Kind = T::KIND;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a T) {
        if let Some(resource) = Resource::of(object) {
            reconcile::reconcile(ctx, resource);
        }
    }

    fn refusal_status(wait: &Wait, generation: Option<i64>) -> Value {
        json!({"waits": [wait], "conditions": null, "observedGeneration": generation})
    }

    fn report_standstill<'a>(ctx: &mut Context<'a>, object: &'a T) {
        if let Some(resource) = Resource::of(object) {
            status::report(ctx, resource, resource.status.cloned().unwrap_or_default());
        }
    }

    fn indexes(object: &T) -> Vec<Scope> {
        Resource::of(object).map(rivals::scopes).unwrap_or_default()
    }

    /// A Cluster reads the extensions of its Databases, whose statuses must not wake it.
    fn spec(object: &T) -> Option<Vec<u8>> {
        serde_json::to_vec(&(stable_metadata(object), &object.to_json()["spec"])).ok()
    }

    /// Objects that were ready go last, so that a switchover or a restart of the operator does not delay new ones.
    fn priority(object: &T, _: bool) -> Priority {
        if Resource::of(object).is_some_and(Resource::is_ready) { Priority::Routine } else { Priority::New }
    }
}
