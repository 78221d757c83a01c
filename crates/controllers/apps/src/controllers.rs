//! The controllers of this crate, as the runtime sees them.

use ashlar_api::{
    Cluster, ClusterDefinition, Component, ComponentDefinition, ComponentVersion, Phase, ServiceDescriptor,
    ShardingDefinition, SidecarDefinition, Wait,
    keys::label,
    ops_definition::OpsDefinition,
    parameters::{ComponentParameter, ParamConfigRenderer, Parameter, ParametersDefinition},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::{Access, Context, Priority, Readiness, Scope, Store};
use ashlar_shared::{
    Controller,
    controller::{priority_by_status, stable_metadata},
    index,
};
use serde_json::{Value, json};

use crate::{cluster, component, definitions, parameters};

pub struct ClusterController;

impl Controller for ClusterController {
    type Object = Cluster;

    const READINESS: Readiness = Readiness::Running;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::Component, Access::Manage),
        (Kind::Service, Access::Manage),
        (Kind::Secret, Access::Manage),
        (Kind::BackupPolicy, Access::Manage),
        (Kind::BackupSchedule, Access::Manage),
        (Kind::Backup, Access::Manage),
        (Kind::Restore, Access::Manage),
        (Kind::InstanceSet, Access::Patch),
        (Kind::Pod, Access::Patch),
        (Kind::PersistentVolumeClaim, Access::Patch),
        (Kind::ConfigMap, Access::Patch),
        (Kind::ServiceAccount, Access::Patch),
        (Kind::RoleBinding, Access::Patch),
        (Kind::ComponentParameter, Access::Patch),
        (Kind::InstanceSet, Access::Delete),
        (Kind::Pod, Access::Delete),
        (Kind::PersistentVolumeClaim, Access::Delete),
        (Kind::ConfigMap, Access::Delete),
        (Kind::ServiceAccount, Access::Delete),
        (Kind::RoleBinding, Access::Delete),
        (Kind::ComponentParameter, Access::Delete),
        (Kind::ClusterDefinition, Access::Read),
        (Kind::ComponentDefinition, Access::Read),
        (Kind::ComponentVersion, Access::Read),
        (Kind::ShardingDefinition, Access::Read),
        (Kind::SidecarDefinition, Access::Read),
        (Kind::BackupPolicyTemplate, Access::Read),
        (Kind::ActionSet, Access::Read),
        (Kind::EndpointSlice, Access::Read),
    ];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a Cluster) {
        cluster::plan(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"waits": [wait]})
    }

    fn report_standstill<'a>(ctx: &mut Context<'a>, object: &'a Cluster) {
        cluster::report_standstill(ctx, object);
    }

    /// Each shard reads its Cluster. If the whole status woke it, one pod's change would cost the square of the shards.
    fn spec(object: &Cluster) -> Option<Vec<u8>> {
        // Components also read what the status records: the generation, their definition, and whether they were created.
        let record = object.status.as_ref().map(|status| {
            let shardings = status.shardings.iter().map(|(name, sharding)| (name, &sharding.common));
            let components = status.components.iter().chain(shardings);
            let components = components.map(|(name, component)| (name, &component.comp_def, component.phase.is_some()));
            (status.observed_generation, Vec::from_iter(components))
        });
        serde_json::to_vec(&(stable_metadata(object), &object.spec, record)).ok()
    }

    fn priority(object: &Cluster, is_known: bool) -> Priority {
        let status = object.status.as_ref().map(|status| (status.observed_generation, &status.waits[..]));
        priority_by_status(object, is_known, status)
    }
}

pub struct ComponentController;

impl Controller for ComponentController {
    type Object = Component;

    const READINESS: Readiness = Readiness::Running;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::InstanceSet, Access::Manage),
        (Kind::Service, Access::Manage),
        (Kind::ConfigMap, Access::Manage),
        (Kind::Secret, Access::Manage),
        (Kind::ServiceAccount, Access::Manage),
        (Kind::RoleBinding, Access::Manage),
        (Kind::ComponentParameter, Access::Manage),
        (Kind::Pod, Access::Patch),
        (Kind::PersistentVolumeClaim, Access::Patch),
        (Kind::Pod, Access::Delete),
        (Kind::PersistentVolumeClaim, Access::Delete),
        (Kind::Cluster, Access::Read),
        (Kind::ComponentDefinition, Access::Read),
        (Kind::ComponentVersion, Access::Read),
        (Kind::ServiceDescriptor, Access::Read),
        (Kind::ParametersDefinition, Access::Read),
        (Kind::ParamConfigRenderer, Access::Read),
        (Kind::Parameter, Access::Read),
        (Kind::Backup, Access::Read),
        (Kind::EndpointSlice, Access::Read),
    ];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a Component) {
        component::plan(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"waits": [wait]})
    }

    /// Each shard reads all of its siblings, whose statuses must not wake it.
    fn spec(object: &Component) -> Option<Vec<u8>> {
        serde_json::to_vec(&(stable_metadata(object), &object.spec)).ok()
    }

    fn priority(object: &Component, is_known: bool) -> Priority {
        let status = object.status.as_ref().map(|status| (status.observed_generation, &status.waits[..]));
        priority_by_status(object, is_known, status)
    }

    /// A Component of a new Cluster that has nothing to show yet.
    fn is_unbuilt(store: &Store, object: &Component) -> bool {
        if object.status.is_some() || object.is_terminating() {
            return false;
        }
        let cluster = store.get::<Cluster>(&Key::new(Kind::Cluster, object.namespace(), object.label(label::INSTANCE)));
        cluster.and_then(|cluster| cluster.status.as_ref()?.phase) == Some(Phase::Creating)
    }
}

pub struct ClusterDefinitionController;

impl Controller for ClusterDefinitionController {
    type Object = ClusterDefinition;

    const READINESS: Readiness = Readiness::Available;
    const USES: &'static [(Kind, Access)] = &[(Kind::Cluster, Access::Read)];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ClusterDefinition) {
        definitions::cluster_definition(ctx, object);
    }
}

pub struct ComponentDefinitionController;

impl Controller for ComponentDefinitionController {
    type Object = ComponentDefinition;

    const READINESS: Readiness = Readiness::Available;
    const USES: &'static [(Kind, Access)] = &[(Kind::ClusterRole, Access::Manage), (Kind::Component, Access::Read)];
    // Our pods need the definition's ClusterRole, whoever reports on the definition.
    const RUNS_BESIDE_KUBEBLOCKS: bool = true;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ComponentDefinition) {
        definitions::component_definition(ctx, object);
    }
}

pub struct ComponentVersionController;

impl Controller for ComponentVersionController {
    type Object = ComponentVersion;

    const READINESS: Readiness = Readiness::Available;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ComponentVersion) {
        definitions::component_version(ctx, object);
    }
}

pub struct ShardingDefinitionController;

impl Controller for ShardingDefinitionController {
    type Object = ShardingDefinition;

    const READINESS: Readiness = Readiness::Available;
    const USES: &'static [(Kind, Access)] = &[(Kind::Component, Access::Read)];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ShardingDefinition) {
        definitions::sharding_definition(ctx, object);
    }
}

pub struct SidecarDefinitionController;

impl Controller for SidecarDefinitionController {
    type Object = SidecarDefinition;

    const READINESS: Readiness = Readiness::Available;
    const USES: &'static [(Kind, Access)] = &[(Kind::ComponentDefinition, Access::Read)];
    const IS_CRD_OPTIONAL: bool = true;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a SidecarDefinition) {
        definitions::sidecar::plan(ctx, object);
    }
}

pub struct ServiceDescriptorController;

impl Controller for ServiceDescriptorController {
    type Object = ServiceDescriptor;

    const READINESS: Readiness = Readiness::Available;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ServiceDescriptor) {
        definitions::service_descriptor(ctx, object);
    }
}

pub struct OpsDefinitionController;

impl Controller for OpsDefinitionController {
    type Object = OpsDefinition;

    const READINESS: Readiness = Readiness::Available;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a OpsDefinition) {
        definitions::ops_definition(ctx, object);
    }
}

pub struct ParametersDefinitionController;

impl Controller for ParametersDefinitionController {
    type Object = ParametersDefinition;

    const READINESS: Readiness = Readiness::Available;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ParametersDefinition) {
        definitions::parameters_definition(ctx, object);
    }
}

pub struct ParamConfigRendererController;

impl Controller for ParamConfigRendererController {
    type Object = ParamConfigRenderer;

    const READINESS: Readiness = Readiness::Available;
    const USES: &'static [(Kind, Access)] = &[(Kind::ParametersDefinition, Access::Read)];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ParamConfigRenderer) {
        definitions::renderer(ctx, object);
    }
}

/// A Component applies its ComponentParameter. This controller reports on those that no Component takes.
pub struct ComponentParameterController;

impl Controller for ComponentParameterController {
    type Object = ComponentParameter;

    const READINESS: Readiness = Readiness::Finished;
    const USES: &'static [(Kind, Access)] = &[(Kind::Component, Access::Read)];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ComponentParameter) {
        parameters::plan_unclaimed(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"phase": "MergeFailed", "message": wait.message})
    }
}

pub struct ParameterController;

impl Controller for ParameterController {
    type Object = Parameter;

    const READINESS: Readiness = Readiness::Finished;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::ComponentParameter, Access::Patch),
        (Kind::Cluster, Access::Read),
        (Kind::Component, Access::Read),
        (Kind::ComponentDefinition, Access::Read),
        (Kind::ParametersDefinition, Access::Read),
        (Kind::ParamConfigRenderer, Access::Read),
    ];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a Parameter) {
        parameters::plan_request(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"phase": "MergeFailed", "message": wait.message})
    }

    fn indexes(request: &Parameter) -> Vec<Scope> {
        vec![index::cluster(request.namespace(), &request.spec.cluster_name)]
    }
}
