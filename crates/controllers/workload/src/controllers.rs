//! The controllers of this crate, as the runtime sees them.

use ashlar_api::{InstanceSet, Wait, keys::annotation};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::{Access, Context, Priority, Readiness, Scope};
use ashlar_shared::{Controller, controller::priority_by_status, index};
use serde_json::{Value, json};

use crate::instance_set;

/// Runs the pods and PVCs of an InstanceSet.
pub struct InstanceSetController;

impl Controller for InstanceSetController {
    type Object = InstanceSet;

    const READINESS: Readiness = Readiness::ReadyWithPods;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::Pod, Access::Manage),
        (Kind::PersistentVolumeClaim, Access::Manage),
        (Kind::PodDisruptionBudget, Access::Manage),
        (Kind::Service, Access::Manage),
        (Kind::Secret, Access::Manage),
        (Kind::ConfigMap, Access::Manage),
        (Kind::Pod, Access::Resize),
        (Kind::Cluster, Access::Read),
        (Kind::Component, Access::Read),
        (Kind::OpsRequest, Access::Read),
        (Kind::Backup, Access::Read),
        (Kind::ActionSet, Access::Read),
        (Kind::Restore, Access::Read),
        (Kind::Node, Access::Read),
        (Kind::StorageClass, Access::Read),
    ];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a InstanceSet) {
        instance_set::reconcile(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"waits": [wait]})
    }

    fn indexes(object: &InstanceSet) -> Vec<Scope> {
        let database = object.spec.agent.as_ref().map(|agent| &agent.pooler_of).filter(|name| !name.is_empty());
        index::by_labels(object)
            .into_iter()
            .chain(database.map(|name| index::poolers(object.namespace(), name)))
            .collect()
    }

    /// Release 0.1.0 kept these fields in annotations. The Component's next write replaces those.
    fn migrate(object: &mut InstanceSet) {
        let Some(annotations) = &object.metadata.annotations else { return };
        let spec = &mut object.spec;
        spec.protect_claims |= annotations.contains_key(annotation::PROTECTED);
        spec.uses_service_account_token |= annotations.contains_key(annotation::USES_TOKEN);
        if spec.metrics_port.is_none() {
            spec.metrics_port = annotations.get(annotation::METRICS_PORT).and_then(|port| port.parse().ok());
        }
        if spec.last_good_version.is_empty() {
            spec.last_good_version = annotations.get(annotation::LAST_GOOD_VERSION).cloned().unwrap_or_default();
        }
        if spec.last_good_parameters.is_none() {
            let text = annotations.get(annotation::LAST_GOOD_PARAMETERS);
            spec.last_good_parameters = text.and_then(|text| serde_json::from_str(text).ok());
        }
    }

    fn priority(object: &InstanceSet, is_known: bool) -> Priority {
        if object.status.is_none() {
            // Its Component is being built, and has waited for that already.
            return Priority::Prompt;
        }
        let status = object.status.as_ref().map(|status| (status.observed_generation, &status.waits[..]));
        priority_by_status(object, is_known, status)
    }
}
