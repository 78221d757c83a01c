//! The Kubernetes kinds that controllers read and write, and how one object is named.
//!
//! The list below only gives each type a [`Kind`], and its order means nothing. How a kind is watched, cached and
//! reconciled comes from its registration in `ashlar-planner`.

mod key;
mod object;

use std::{any::TypeId, borrow::Cow, sync::Arc};

use ashlar_api::{
    Cluster, ClusterDefinition, Component, ComponentDefinition, ComponentVersion, InstanceSet, Rollout,
    ServiceDescriptor, ShardingDefinition, SidecarDefinition,
    backup::{
        ActionSet, Backup, BackupPolicy, BackupPolicyTemplate, BackupRepo, BackupSchedule, Restore, SNAPSHOT_GROUP,
        StorageProvider, VolumeSnapshot, VolumeSnapshotClass,
    },
    database::{self, Database, DatabaseUser},
    legacy::{self, LegacyOpsRequest},
    operations::OpsRequest,
    ops_definition::OpsDefinition,
    parameters::{ComponentParameter, ParamConfigRenderer, Parameter, ParametersDefinition},
    topology::{
        self, Binding, Exchange, Federation, OperatorPolicy, Permission, Policy, Queue, RabbitmqCluster,
        SchemaReplication, Shovel, SuperStream, TopicPermission, User, Vhost,
    },
};
use k8s_openapi::{
    api::{
        core::v1::{ConfigMap, Node, PersistentVolume, PersistentVolumeClaim, Pod, Secret, Service, ServiceAccount},
        discovery::v1::EndpointSlice,
        policy::v1::PodDisruptionBudget,
        rbac::v1::{ClusterRole, RoleBinding},
        storage::v1::StorageClass,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{
    Resource,
    core::{ApiResource, NamespaceResourceScope},
};
use serde_json::Value;

pub use self::{
    key::Key,
    object::{AnyObject, Labels, Object, json_of, labels},
};

macro_rules! kinds {
    ($($kind:ident),* $(,)?) => {
        /// A kind that Ashlar serves or uses.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumString)]
        pub enum Kind { $($kind),* }

        impl Kind {
            /// Every kind, at the index of its discriminant.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            pub fn resource(self) -> ApiResource {
                match self { $(Self::$kind => ApiResource::erase::<$kind>(&())),* }
            }

            /// As in a manifest's `kind`, except for `LegacyOpsRequest`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$kind => stringify!($kind)),* }
            }

            /// The API group, which is empty for Kubernetes' core kinds.
            pub fn group(self) -> Cow<'static, str> {
                match self { $(Self::$kind => $kind::group(&())),* }
            }

            pub fn is_namespaced(self) -> bool {
                let scope = match self { $(Self::$kind => TypeId::of::<<$kind as Resource>::Scope>()),* };
                scope == TypeId::of::<NamespaceResourceScope>()
            }

            fn deserialize(self, text: &str) -> serde_json::Result<Arc<dyn AnyObject>> {
                Ok(match self { $(Self::$kind => Arc::new(serde_json::from_str::<$kind>(text)?)),* })
            }
        }

        $(
            impl Object for $kind {
                const KIND: Kind = Kind::$kind;
            }

            impl AnyObject for $kind {
                fn kind(&self) -> Kind {
                    Kind::$kind
                }

                fn metadata(&self) -> &ObjectMeta {
                    &self.metadata
                }

                fn to_json(&self) -> Value {
                    json_of(self)
                }
            }
        )*
    };
}

kinds! {
    Cluster, Component, InstanceSet,
    ClusterDefinition, ComponentDefinition, ComponentVersion, ShardingDefinition, ServiceDescriptor, OpsRequest,
    OpsDefinition, ParametersDefinition, ParamConfigRenderer, ComponentParameter, Parameter, SidecarDefinition, Rollout,
    StorageProvider, BackupRepo, ActionSet, BackupPolicyTemplate, BackupPolicy, BackupSchedule, Backup, Restore,
    Vhost, User, Permission, TopicPermission, Policy, OperatorPolicy, Exchange, Queue, Binding, Federation, Shovel,
    SchemaReplication, SuperStream,
    Database, DatabaseUser,
    LegacyOpsRequest,
    Pod, PersistentVolumeClaim, Service, ConfigMap, Secret, ServiceAccount, RoleBinding, ClusterRole, EndpointSlice,
    PersistentVolume,
    StorageClass, Node, PodDisruptionBudget, RabbitmqCluster, VolumeSnapshot, VolumeSnapshotClass,
}

impl Kind {
    /// The kind that a manifest with this `apiVersion` and `kind` has.
    pub fn of_manifest(api_version: &str, kind: &str) -> Option<Self> {
        match (api_version, kind.parse().ok()?) {
            (legacy::API_VERSION, Self::Cluster) => Some(Self::Cluster),
            (legacy::API_VERSION, Self::OpsRequest) => Some(Self::LegacyOpsRequest),
            (_, Self::LegacyOpsRequest) => None,
            (_, kind) => (kind.resource().api_version == api_version).then_some(kind),
        }
    }

    /// As [`Self::read`], from parsed JSON.
    pub fn parse(self, json: Value) -> serde_json::Result<Arc<dyn AnyObject>> {
        self.read(&json.to_string())
    }

    /// Parses an object of this kind. The error leaves out the line and column, because no user sees the text.
    pub fn read(self, text: &str) -> serde_json::Result<Arc<dyn AnyObject>> {
        self.deserialize(text).map_err(|error| {
            let message = error.to_string();
            serde::de::Error::custom(message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause))
        })
    }

    /// Whether the kind exists only where Kubernetes' snapshot controller is installed.
    pub fn is_of_snapshots(self) -> bool {
        self.group() == SNAPSHOT_GROUP
    }

    /// Whether this is the OpsRequest of either group.
    pub fn is_request(self) -> bool {
        matches!(self, Self::OpsRequest | Self::LegacyOpsRequest)
    }

    /// Whether objects of this kind declare a login inside a Cluster's engine.
    pub fn is_login(self) -> bool {
        self.group() == database::GROUP
    }

    /// Whether objects of this kind declare something inside a RabbitMQ broker.
    pub fn is_topology(self) -> bool {
        self.group() == topology::GROUP && self != Self::RabbitmqCluster
    }
}
