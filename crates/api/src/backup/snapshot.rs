//! The kinds of Kubernetes' snapshot controller, as far as Ashlar uses them.

use k8s_openapi::{
    api::core::v1::TypedLocalObjectReference,
    apimachinery::pkg::{
        api::resource::Quantity,
        apis::meta::v1::{ObjectMeta, Time},
    },
};
use serde::{Deserialize, Serialize};

pub const SNAPSHOT_GROUP: &str = "snapshot.storage.k8s.io";

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "snapshot.storage.k8s.io", version = "v1", kind = "VolumeSnapshot", namespaced)]
    #[kube(status = "VolumeSnapshotStatus", schema = "disabled")]
    pub struct VolumeSnapshotSpec {
        pub source: VolumeSnapshotSource,
        pub volume_snapshot_class_name: String,
    }

    pub struct VolumeSnapshotSource {
        pub persistent_volume_claim_name: String,
    }

    pub struct VolumeSnapshotStatus {
        pub bound_volume_snapshot_content_name: String,
        /// Set once the snapshot is cut. Later writes to the volume are not in it.
        pub creation_time: Option<Time>,
        pub error: Option<VolumeSnapshotError>,
        pub ready_to_use: bool,
        pub restore_size: Option<Quantity>,
    }

    pub struct VolumeSnapshotError {
        pub message: String,
    }
}

/// Its fields are at the top level, as in a StorageClass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VolumeSnapshotClass {
    pub metadata: ObjectMeta,
    pub driver: String,
}

impl k8s_openapi::Resource for VolumeSnapshotClass {
    const API_VERSION: &str = "snapshot.storage.k8s.io/v1";
    const GROUP: &str = SNAPSHOT_GROUP;
    const KIND: &str = "VolumeSnapshotClass";
    const VERSION: &str = "v1";
    const URL_PATH_SEGMENT: &str = "volumesnapshotclasses";
    type Scope = k8s_openapi::ClusterResourceScope;
}

impl k8s_openapi::Metadata for VolumeSnapshotClass {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl VolumeSnapshot {
    /// The `dataSource` of a PVC that starts as a copy of the snapshot with this name.
    pub fn data_source(name: &str) -> TypedLocalObjectReference {
        TypedLocalObjectReference {
            api_group: Some(SNAPSHOT_GROUP.into()),
            kind: "VolumeSnapshot".into(),
            name: name.into(),
        }
    }
}
