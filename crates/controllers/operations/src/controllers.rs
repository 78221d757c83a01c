//! The controllers of this crate, as the runtime sees them.

use ashlar_api::{Rollout, Wait, legacy::LegacyOpsRequest, operations::OpsRequest};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::{Access, Context, Readiness, Scope};
use ashlar_shared::{Controller, index};
use serde_json::{Value, json};

use crate::{legacy_request, ops_request, rollout};

pub struct OpsRequestController;

impl Controller for OpsRequestController {
    type Object = OpsRequest;

    const READINESS: Readiness = Readiness::Succeeded;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::OpsRequest, Access::Delete),
        (Kind::PersistentVolumeClaim, Access::Manage),
        (Kind::PersistentVolume, Access::Patch),
        (Kind::Restore, Access::Manage),
        (Kind::InstanceSet, Access::Delete),
        (Kind::Backup, Access::Patch),
        (Kind::Cluster, Access::Create),
        (Kind::Backup, Access::Create),
        (Kind::Cluster, Access::Patch),
        (Kind::ComponentParameter, Access::Patch),
        (Kind::Pod, Access::Manage),
        (Kind::Secret, Access::Manage),
        (Kind::Component, Access::Read),
        (Kind::OpsDefinition, Access::Read),
        (Kind::LegacyOpsRequest, Access::Read),
        (Kind::BackupPolicy, Access::Read),
        (Kind::Service, Access::Read),
        (Kind::StorageClass, Access::Read),
        (Kind::Node, Access::Read),
    ];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a OpsRequest) {
        ops_request::reconcile(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"waits": [wait]})
    }

    fn indexes(request: &OpsRequest) -> Vec<Scope> {
        vec![index::cluster(request.namespace(), &request.spec.cluster_name)]
    }
}

pub struct LegacyRequestController;

impl Controller for LegacyRequestController {
    type Object = LegacyOpsRequest;

    const READINESS: Readiness = Readiness::Succeeded;
    const USES: &'static [(Kind, Access)] =
        &[(Kind::LegacyOpsRequest, Access::Delete), (Kind::OpsRequest, Access::Manage), (Kind::Cluster, Access::Read)];
    const IS_CRD_OPTIONAL: bool = true;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a LegacyOpsRequest) {
        legacy_request::reconcile(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"waits": [wait]})
    }
}

pub struct RolloutController;

impl Controller for RolloutController {
    type Object = Rollout;

    const READINESS: Readiness = Readiness::Ready;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::Cluster, Access::Patch),
        (Kind::Component, Access::Read),
        (Kind::InstanceSet, Access::Read),
        (Kind::Pod, Access::Read),
    ];
    const IS_CRD_OPTIONAL: bool = true;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a Rollout) {
        rollout::reconcile(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"state": "Error", "message": wait.to_string(), "waits": [wait]})
    }
}
