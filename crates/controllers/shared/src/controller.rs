//! The trait that each kind implements, and the steps that come before and after every reconcile.

use std::any::Any;

use ashlar_api::Wait;
use ashlar_kinds::{AnyObject, Key, Kind, Object};
use ashlar_runtime::{
    Access, Cache, Context, CustomResource, Family, Priority, Readiness, Registration, Scope, Store, Watched,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::{adoption, annotations, index, pause, watch_failure};

/// The controller of one kind that Ashlar serves.
///
/// One line in `ashlar-planner` registers it. That gives the kind a CRD, a watch, a cache, a place in the work queue,
/// its rules in the operator's ClusterRole, and the test by which `ashlar` waits for an object.
pub trait Controller {
    type Object: Object;

    /// How the status shows that an object is ready.
    const READINESS: Readiness;
    /// The other kinds that the controller reads and writes.
    const USES: &'static [(Kind, Access)] = &[];
    /// The controller runs only while this family is turned on.
    const FAMILY: Family = Family::Clusters;
    /// See [`CustomResource::is_optional`].
    const IS_CRD_OPTIONAL: bool = false;
    /// See [`Registration::is_bulk`].
    const IS_BULK: bool = false;
    /// See [`Registration::named_after`].
    const NAMED_AFTER: Kind = Kind::Cluster;
    /// The controller also runs for objects that are left to KubeBlocks. It then writes only to other objects, because
    /// two operators would undo each other's status.
    const RUNS_BESIDE_KUBEBLOCKS: bool = false;

    /// Plans one step towards what the object asks for. Any write of the plan may be the last one that is made.
    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a Self::Object);

    /// The fields of the status that say why an object is not acted on at all, as when it cannot be parsed.
    fn refusal_status(wait: &Wait, generation: Option<i64>) -> Value {
        json!({"phase": "Unavailable", "message": wait.message, "observedGeneration": generation})
    }

    /// Runs in place of [`Self::reconcile`] while a watch fails or KubeBlocks owns the object. The context has the
    /// wait.
    fn report_standstill<'a>(_ctx: &mut Context<'a>, _object: &'a Self::Object) {}

    /// The scopes in which other controllers find the object.
    fn indexes(object: &Self::Object) -> Vec<Scope> {
        index::by_labels(object)
    }

    /// See [`Cache::migrate`].
    fn migrate(_object: &mut Self::Object) {}

    /// See [`Cache::spec`].
    fn spec(_object: &Self::Object) -> Option<Vec<u8>> {
        None
    }

    /// See [`Registration::priority`].
    fn priority(_object: &Self::Object, _is_known: bool) -> Priority {
        Priority::Prompt
    }

    /// See [`Registration::is_unbuilt`].
    fn is_unbuilt(_store: &Store, _object: &Self::Object) -> bool {
        false
    }
}

/// The controller as the runtime takes it. Its reconcile first handles adoption, failed watches, pauses and bad keys.
pub fn registration<C: Controller>() -> Registration {
    Registration {
        kind: C::Object::KIND,
        family: C::FAMILY,
        cache: Cache {
            migrate: |object| {
                if let Some(object) = (object as &mut dyn Any).downcast_mut() {
                    C::migrate(object);
                }
            },
            spec: |object| C::spec(downcast(object)?),
            ..Cache::new(Watched::All, |object| downcast(object).map(C::indexes).unwrap_or_default())
        },
        needs_reconcile: |store, key, _| store.version(key).is_some(),
        reconcile: reconcile::<C>,
        priority: |object, is_known| downcast(object).map(|object| C::priority(object, is_known)).unwrap_or_default(),
        is_unbuilt: |store, object| downcast(object).is_some_and(|object| C::is_unbuilt(store, object)),
        is_bulk: C::IS_BULK,
        named_after: C::NAMED_AFTER,
        custom_resource: Some(CustomResource {
            is_optional: C::IS_CRD_OPTIONAL,
            readiness: C::READINESS,
            uses: C::USES,
        }),
    }
}

fn downcast<T: Object>(object: &dyn AnyObject) -> Option<&T> {
    (object as &dyn Any).downcast_ref()
}

fn reconcile<C: Controller>(ctx: &mut Context, key: &Key) {
    // The other controllers run beside KubeBlocks, and report a pause or a failed watch in conditions of their own.
    if C::FAMILY == Family::Clusters {
        if adoption::is_left_to_kubeblocks(ctx.settings(), key) {
            if C::RUNS_BESIDE_KUBEBLOCKS {
                run::<C>(ctx, key, C::reconcile);
                ctx.plan.writes.retain(|write| write.key != *key);
            }
            return;
        }
        if let Some(wait) = watch_failure::total(ctx, C::FAMILY).or_else(|| adoption::obstacle(ctx, key)) {
            ctx.wait(wait);
            return run::<C>(ctx, key, C::report_standstill);
        }
        ctx.pause = pause::find(ctx, key);
    }
    if !annotations::refuse(ctx, key, report_refusal::<C>) {
        run::<C>(ctx, key, C::reconcile);
        annotations::warn(ctx, key);
    }
}

fn run<'a, C: Controller>(ctx: &mut Context<'a>, key: &Key, step: fn(&mut Context<'a>, &'a C::Object)) {
    if let Some(object) = ctx.get(&key.namespace, &key.name) {
        step(ctx, object);
    } else if let Some(error) = ctx.parse_error(key) {
        report_refusal::<C>(ctx, key, key.invalid(format!("it cannot be read: {error}")));
    }
}

fn report_refusal<C: Controller>(ctx: &mut Context, key: &Key, wait: Wait) {
    let generation = ctx.get_any(key).and_then(|object| object.metadata().generation);
    ctx.patch_status(key, C::refusal_status(&wait, generation));
}

/// The priority of an object whose status has an observed generation and waits. After a restart of the operator, those
/// with nothing to do go last.
pub fn priority_by_status(object: &dyn AnyObject, is_known: bool, status: Option<(Option<i64>, &[Wait])>) -> Priority {
    if is_known || object.is_terminating() {
        return Priority::Prompt;
    }
    match status {
        None => Priority::New,
        Some((observed, [])) if observed == object.metadata().generation => Priority::Routine,
        Some(_) => Priority::Prompt,
    }
}

/// An object's metadata without the version that every write changes, for [`Controller::spec`].
pub fn stable_metadata(object: &dyn AnyObject) -> ObjectMeta {
    ObjectMeta { resource_version: None, ..object.metadata().clone() }
}
