//! What objects of every kind have in common.

use std::{any::Any, collections::BTreeMap};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::Resource;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Key, Kind};

/// Labels, annotations or any other map of strings.
pub type Labels = BTreeMap<String, String>;

pub fn labels<const N: usize>(pairs: [(&str, &str); N]) -> Labels {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// The JSON form of a value. API types have only string keys, so they always have one.
pub fn json_of(value: &impl Serialize) -> Value {
    serde_json::to_value(value).unwrap_or_default()
}

/// An object whose kind is known only at run time.
pub trait AnyObject: Any + Send + Sync {
    fn kind(&self) -> Kind;
    fn metadata(&self) -> &ObjectMeta;
    fn to_json(&self) -> Value;

    fn name(&self) -> &str {
        self.metadata().name.as_deref().unwrap_or_default()
    }

    /// Empty for a cluster-wide object.
    fn namespace(&self) -> &str {
        self.metadata().namespace.as_deref().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.metadata().uid.as_deref().unwrap_or_default()
    }

    fn key(&self) -> Key {
        Key::new(self.kind(), self.namespace(), self.name())
    }

    /// Empty when the label is absent.
    fn label(&self, name: &str) -> &str {
        self.metadata().labels.as_ref().and_then(|labels| labels.get(name)).map_or("", String::as_str)
    }

    fn annotation(&self, name: &str) -> Option<&str> {
        self.metadata().annotations.as_ref()?.get(name).map(String::as_str)
    }

    /// Whether the object has this annotation, with the value true.
    fn flag(&self, name: &str) -> bool {
        self.annotation(name).and_then(ashlar_api::keys::flag) == Some(true)
    }

    fn has_finalizer(&self, name: &str) -> bool {
        self.metadata().finalizers.iter().flatten().any(|finalizer| finalizer == name)
    }

    fn is_terminating(&self) -> bool {
        self.metadata().deletion_timestamp.is_some()
    }

    /// The owner reference that has `controller: true`.
    fn controller(&self) -> Option<&OwnerReference> {
        self.metadata().owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
    }

    /// Whether `owner` is the object's controller. An earlier owner of the same name does not count.
    fn is_owned_by(&self, owner: &dyn AnyObject) -> bool {
        self.controller().is_some_and(|controller| controller.uid == owner.uid())
    }

    /// A reference that makes this object the controller of another.
    fn as_owner(&self) -> OwnerReference {
        OwnerReference {
            api_version: self.kind().resource().api_version,
            kind: self.kind().to_string(),
            name: self.name().into(),
            uid: self.uid().into(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        }
    }

    /// The metadata of an object that this one owns.
    fn child(&self, name: &str, labels: Labels) -> ObjectMeta {
        ObjectMeta {
            name: Some(name.into()),
            namespace: self.metadata().namespace.clone(),
            labels: Some(labels),
            owner_references: Some(vec![self.as_owner()]),
            ..Default::default()
        }
    }
}

/// An object whose kind is known to the compiler.
pub trait Object: AnyObject + Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned {
    const KIND: Kind;
}
