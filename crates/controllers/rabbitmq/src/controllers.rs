//! The controllers, as the runtime sees them.

use std::marker::PhantomData;

use ashlar_api::{Wait, topology::RabbitmqCluster};
use ashlar_kinds::{Kind, Object};
use ashlar_runtime::{Access, Context, Family, Priority, Readiness, Scope};
use ashlar_shared::{Controller, controller::priority_by_status};
use serde_json::{Value, json};

use crate::{
    cluster,
    topology::{self, Resource},
};

pub struct RabbitmqClusterController;

impl Controller for RabbitmqClusterController {
    type Object = RabbitmqCluster;

    const READINESS: Readiness = Readiness::Ready;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::Cluster, Access::Manage),
        (Kind::Secret, Access::Manage),
        (Kind::ServiceAccount, Access::Manage),
        (Kind::Pod, Access::Patch),
        (Kind::Component, Access::Read),
        (Kind::ComponentDefinition, Access::Read),
        (Kind::ComponentVersion, Access::Read),
    ];
    const IS_CRD_OPTIONAL: bool = true;
    const NAMED_AFTER: Kind = Kind::RabbitmqCluster;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a RabbitmqCluster) {
        cluster::reconcile(ctx, object);
    }

    /// Under the CRD of RabbitMQ's cluster operator the API server drops this field, so that operator's objects stay as
    /// they are.
    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"waits": [wait]})
    }

    fn report_standstill<'a>(ctx: &mut Context<'a>, object: &'a RabbitmqCluster) {
        cluster::report_standstill(ctx, object);
    }

    fn priority(object: &RabbitmqCluster, is_known: bool) -> Priority {
        let status = object.status.as_ref().filter(|status| status.observed_generation.is_some());
        priority_by_status(object, is_known, status.map(|status| (status.observed_generation, &status.waits[..])))
    }
}

/// One controller serves every kind that declares something in a broker.
pub struct TopologyController<T>(PhantomData<T>);

impl<T: Object> Controller for TopologyController<T> {
    type Object = T;

    const READINESS: Readiness = Readiness::Ready;
    const USES: &'static [(Kind, Access)] = match T::KIND {
        Kind::SuperStream => {
            &[(Kind::Binding, Access::Create), (Kind::Exchange, Access::Create), (Kind::Queue, Access::Create)]
        }
        Kind::User => &[(Kind::Secret, Access::Manage)],
        _ => &[
            (Kind::Cluster, Access::Read),
            (Kind::RabbitmqCluster, Access::Read),
            (Kind::Service, Access::Read),
            (Kind::Secret, Access::Read),
            (Kind::ConfigMap, Access::Read),
        ],
    };
    const FAMILY: Family = Family::Topology;
    const IS_CRD_OPTIONAL: bool = true;
    const IS_BULK: bool = true;
    const NAMED_AFTER: Kind = T::KIND;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a T) {
        if let Some(resource) = Resource::of(object) {
            topology::reconcile(ctx, resource);
        }
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        let ready = json!({"type": "Ready", "status": "False", "message": wait.to_string()});
        json!({"waits": [wait], "conditions": [ready]})
    }

    fn indexes(object: &T) -> Vec<Scope> {
        Resource::of(object).map(|resource| resource.scopes()).unwrap_or_default()
    }

    /// Objects that were ready go last, so that a restart of the operator does not delay new ones.
    fn priority(object: &T, _: bool) -> Priority {
        if Resource::of(object).is_some_and(|resource| resource.is_current()) {
            Priority::Routine
        } else {
            Priority::New
        }
    }
}
