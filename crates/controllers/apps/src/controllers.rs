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

/// Creates a Cluster's Components, Services and backup policies, and reports their combined status.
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
        (Kind::OpsRequest, Access::Read),
        (Kind::RabbitmqCluster, Access::Read),
        (Kind::InstanceSet, Access::Patch),
        (Kind::Pod, Access::Patch),
        (Kind::PersistentVolumeClaim, Access::Patch),
        (Kind::ConfigMap, Access::Patch),
        (Kind::ServiceAccount, Access::Create),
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
        (Kind::Database, Access::Read),
        (Kind::EndpointSlice, Access::Read),
    ];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a Cluster) {
        cluster::reconcile(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"waits": [wait]})
    }

    fn report_standstill<'a>(ctx: &mut Context<'a>, object: &'a Cluster) {
        cluster::report_standstill(ctx, object);
    }

    fn migrate(object: &mut Cluster) {
        object.read_legacy_fields();
    }

    /// Each shard reads its Cluster. If every change of the status woke them all, the work would be quadratic in
    /// shards.
    fn spec(object: &Cluster) -> Option<Vec<u8>> {
        // Components also read what the status records: the generation, their definition, and whether they were
        // created.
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

/// Creates a Component's InstanceSet and the objects that its pods need.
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
        (Kind::Pod, Access::Create),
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
        component::reconcile(ctx, object);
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

    /// Whether the Component belongs to a Cluster that is being created, and has no status yet.
    fn is_unbuilt(store: &Store, object: &Component) -> bool {
        if object.status.is_some() || object.is_terminating() {
            return false;
        }
        let cluster = store.get::<Cluster>(&Key::new(Kind::Cluster, object.namespace(), object.label(label::INSTANCE)));
        cluster.and_then(|cluster| cluster.status.as_ref()?.phase) == Some(Phase::Creating)
    }
}

/// Validates a ClusterDefinition, and keeps it while a Cluster uses it.
pub struct ClusterDefinitionController;

impl Controller for ClusterDefinitionController {
    type Object = ClusterDefinition;

    const READINESS: Readiness = Readiness::Available;
    const USES: &'static [(Kind, Access)] = &[(Kind::Cluster, Access::Read)];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ClusterDefinition) {
        definitions::cluster_definition(ctx, object);
    }
}

/// Validates a ComponentDefinition, creates its ClusterRole, and keeps it while a Component uses it.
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

/// Validates a ComponentVersion, and lists its service versions in its status.
pub struct ComponentVersionController;

impl Controller for ComponentVersionController {
    type Object = ComponentVersion;

    const READINESS: Readiness = Readiness::Available;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ComponentVersion) {
        definitions::component_version(ctx, object);
    }
}

/// Validates a ShardingDefinition, and keeps it while a shard uses it.
pub struct ShardingDefinitionController;

impl Controller for ShardingDefinitionController {
    type Object = ShardingDefinition;

    const READINESS: Readiness = Readiness::Available;
    const USES: &'static [(Kind, Access)] = &[(Kind::Component, Access::Read)];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ShardingDefinition) {
        definitions::sharding_definition(ctx, object);
    }
}

/// Validates a SidecarDefinition, and lists the ComponentDefinitions that it matches.
pub struct SidecarDefinitionController;

impl Controller for SidecarDefinitionController {
    type Object = SidecarDefinition;

    const READINESS: Readiness = Readiness::Available;
    const USES: &'static [(Kind, Access)] = &[(Kind::ComponentDefinition, Access::Read)];
    const IS_CRD_OPTIONAL: bool = true;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a SidecarDefinition) {
        definitions::sidecar::reconcile(ctx, object);
    }
}

/// Validates a ServiceDescriptor.
pub struct ServiceDescriptorController;

impl Controller for ServiceDescriptorController {
    type Object = ServiceDescriptor;

    const READINESS: Readiness = Readiness::Available;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ServiceDescriptor) {
        definitions::service_descriptor(ctx, object);
    }
}

/// Validates an OpsDefinition.
pub struct OpsDefinitionController;

impl Controller for OpsDefinitionController {
    type Object = OpsDefinition;

    const READINESS: Readiness = Readiness::Available;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a OpsDefinition) {
        definitions::ops_definition(ctx, object);
    }
}

/// Validates a ParametersDefinition and its schema.
pub struct ParametersDefinitionController;

impl Controller for ParametersDefinitionController {
    type Object = ParametersDefinition;

    const READINESS: Readiness = Readiness::Available;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ParametersDefinition) {
        definitions::parameters_definition(ctx, object);
    }
}

/// Validates a ParamConfigRenderer.
pub struct ParamConfigRendererController;

impl Controller for ParamConfigRendererController {
    type Object = ParamConfigRenderer;

    const READINESS: Readiness = Readiness::Available;
    const USES: &'static [(Kind, Access)] = &[(Kind::ParametersDefinition, Access::Read)];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ParamConfigRenderer) {
        definitions::renderer(ctx, object);
    }
}

/// Reports on a ComponentParameter that has no Component. The Component's controller applies all others.
pub struct ComponentParameterController;

impl Controller for ComponentParameterController {
    type Object = ComponentParameter;

    const READINESS: Readiness = Readiness::Finished;
    const USES: &'static [(Kind, Access)] = &[(Kind::Component, Access::Read)];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ComponentParameter) {
        parameters::report_missing_component(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"phase": "MergeFailed", "message": wait.message})
    }
}

/// Writes a Parameter's values into ComponentParameters, and reports whether the pods accept them.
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
        parameters::reconcile_request(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"phase": "MergeFailed", "message": wait.message})
    }

    fn indexes(request: &Parameter) -> Vec<Scope> {
        vec![index::cluster(request.namespace(), &request.spec.cluster_name)]
    }
}
