//! Passes the ownership of an object's fields to the operator.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{FieldsV1, ManagedFieldsEntry};
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::inventory::MANAGER;

/// The field manager of an adoption's edits. It is not the operator's, so the operator's applies do not remove them.
pub const HANDOVER_MANAGER: &str = "ashlar-adopt";

/// Makes the operator the manager of another operator's fields, so that its first apply removes those that it does not
/// set. `released` is a merge patch that takes out the fields of `metadata` which are to stay.
pub fn take(object: &mut DynamicObject, is_theirs: impl Fn(&ManagedFieldsEntry) -> bool, released: &Value) {
    let is_ours = |entry: &ManagedFieldsEntry| {
        (entry.manager.as_deref(), entry.operation.as_deref()) == (Some(MANAGER), Some("Apply"))
    };
    let entries = object.metadata.managed_fields.take().into_iter().flatten();
    let (taken, mut others): (Vec<_>, Vec<_>) = entries.partition(|entry| is_theirs(entry) || is_ours(entry));
    let mut fields = json!({});
    let outside_status = taken.iter().filter(|entry| entry.subresource.is_none());
    for owned in outside_status.flat_map(|entry| &entry.fields_v1) {
        json_patch::merge(&mut fields, &owned.0);
    }
    if let Some(metadata) = fields.get_mut("f:metadata") {
        json_patch::merge(metadata, released);
        json_patch::merge(metadata, &json!({"f:finalizers": null}));
    }
    fields = without_empty_metadata(fields);
    others.push(ManagedFieldsEntry {
        manager: Some(MANAGER.into()),
        operation: Some("Apply".into()),
        api_version: object.types.as_ref().map(|types| types.api_version.clone()),
        fields_type: Some("FieldsV1".into()),
        fields_v1: Some(FieldsV1(fields)),
        ..Default::default()
    });
    object.metadata.managed_fields = Some(others);
}

/// In managed fields, an empty set would mean ownership of the whole field.
fn without_empty_metadata(mut fields: Value) -> Value {
    if fields["f:metadata"]["f:annotations"] == json!({}) {
        json_patch::merge(&mut fields, &json!({"f:metadata": {"f:annotations": null}}));
    }
    if fields["f:metadata"] == json!({}) {
        json_patch::merge(&mut fields, &json!({"f:metadata": null}));
    }
    fields
}
