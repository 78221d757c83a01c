//! The list of all controllers, and the one crate through which programs use them.

pub mod rbac;

use std::sync::LazyLock;

use ashlar_api::{Served, database, topology};
use ashlar_apps as apps;
use ashlar_backup as backup;
use ashlar_database::LoginController;
use ashlar_operations as operations;
use ashlar_rabbitmq::{RabbitmqClusterController, TopologyController};
use ashlar_shared::{Controller, controller::registration, foreign_kinds};
use ashlar_workload as workload;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;

pub use ashlar_apps::pod_count;
pub use ashlar_backup::{Choice, NoChoice, RecordedCluster, restored_cluster};
pub use ashlar_database::Resource as LoginResource;
pub use ashlar_kinds::{AnyObject, Key, Kind, Object};
pub use ashlar_operations::queues_behind;
pub use ashlar_rabbitmq::{broker, declared_by, has_claims, topology_status, vault};
pub use ashlar_runtime::*;
pub use ashlar_shared::{
    annotations::key_mistakes,
    authority,
    lookup::rabbitmq_cluster_of,
    restore_request::LATEST,
    tls::end_of_certificates,
    versions::{Pattern, compare_names, compare_versions, image_rules},
};
pub use ashlar_workload::{failover, instance_set::is_leading};

/// Makes two separate lists, so that the operator does not link the code that generates CRDs.
macro_rules! controllers {
    ($($controller:ty,)*) => {
        fn controllers() -> Vec<Registration> {
            vec![$(registration::<$controller>()),*]
        }

        /// The kinds that Ashlar serves, from which the CRDs and the reference are generated. Sorted by name.
        pub fn served() -> Vec<Served> {
            let mut all = vec![$(Served::of::<<$controller as Controller>::Object>()),*];
            all.sort_by(|left, right| left.resource.kind.cmp(&right.resource.kind));
            all
        }
    };
}

// Every kind that Ashlar serves has one line here.
controllers! {
    apps::ClusterController,
    apps::ComponentController,
    apps::ClusterDefinitionController,
    apps::ComponentDefinitionController,
    apps::ComponentVersionController,
    apps::ShardingDefinitionController,
    apps::SidecarDefinitionController,
    apps::ServiceDescriptorController,
    apps::OpsDefinitionController,
    apps::ParametersDefinitionController,
    apps::ParamConfigRendererController,
    apps::ComponentParameterController,
    apps::ParameterController,
    workload::InstanceSetController,
    operations::OpsRequestController,
    operations::LegacyRequestController,
    operations::RolloutController,
    backup::BackupController,
    backup::RestoreController,
    backup::BackupRepoController,
    backup::BackupScheduleController,
    backup::BackupPolicyController,
    backup::BackupPolicyTemplateController,
    backup::ActionSetController,
    backup::StorageProviderController,
    LoginController<database::Database>,
    LoginController<database::DatabaseUser>,
    RabbitmqClusterController,
    TopologyController<topology::Vhost>,
    TopologyController<topology::User>,
    TopologyController<topology::Permission>,
    TopologyController<topology::TopicPermission>,
    TopologyController<topology::Policy>,
    TopologyController<topology::OperatorPolicy>,
    TopologyController<topology::Exchange>,
    TopologyController<topology::Queue>,
    TopologyController<topology::Binding>,
    TopologyController<topology::Federation>,
    TopologyController<topology::Shovel>,
    TopologyController<topology::SchemaReplication>,
    TopologyController<topology::SuperStream>,
}

/// How each kind is watched, cached and reconciled.
pub fn registry() -> &'static Registry {
    static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
        let registrations = controllers().into_iter().chain(foreign_kinds::registrations()).collect();
        // No input reaches this, so every test finds a kind that was forgotten.
        Registry::new(registrations).unwrap_or_else(|error| panic!("{error}"))
    });
    &REGISTRY
}

/// The reconcile loop with all controllers.
pub fn reconciler(settings: Settings) -> Reconciler {
    let authority = authority::key(&settings.namespace);
    let mut reconciler = Reconciler::new(registry(), settings);
    // No watch would report that the Secret is absent.
    reconciler.queue.wake(&authority);
    reconciler
}

/// Whether Ashlar has a CRD and a controller for the kind.
pub fn is_served(kind: Kind) -> bool {
    registry().get(kind).custom_resource.is_some()
}

/// The CRD of every kind that Ashlar serves. Generating them takes a moment.
pub fn crds() -> Vec<CustomResourceDefinition> {
    served().iter().map(Served::crd).collect()
}
