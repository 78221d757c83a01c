//! Lets a watch deliver objects as text.

use std::{borrow::Cow, fmt};

use ashlar_planner::Document;
use kube::{
    Resource,
    core::{ApiResource, DynamicObject, DynamicResourceScope, ObjectMeta},
};
use serde::Deserialize;

/// An object that kube's watcher can deliver without parsing more than its metadata.
#[derive(Clone, Deserialize)]
#[serde(from = "Document")]
pub struct Unparsed {
    /// Only the fields that the watcher reads.
    metadata: ObjectMeta,
    pub document: Document,
}

impl From<Document> for Unparsed {
    fn from(document: Document) -> Self {
        let metadata = ObjectMeta {
            namespace: Some(document.namespace.clone()),
            name: Some(document.name.clone()),
            resource_version: Some(document.version.to_string()),
            ..Default::default()
        };
        Self { metadata, document }
    }
}

/// Leaves out the text, which may be a Secret's.
impl fmt::Debug for Unparsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.metadata.fmt(f)
    }
}

impl Resource for Unparsed {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
