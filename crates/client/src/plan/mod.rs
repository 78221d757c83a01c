//! `ashlar plan`: what the operator would make of manifests, worked out by its controllers on a model.

mod forecast;
pub mod live;
mod pending;
#[cfg(test)]
mod request_tests;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use ashlar_api::keys::{annotation, label};
use ashlar_manifests::Manifest;
use ashlar_model::{OPERATOR_NAMESPACE, World};
use ashlar_planner::{Key, Kind};
use serde_json::{Value, json};

pub use self::forecast::Forecast;
use crate::check::{self, Finding, Severity};
use crate::screen::Screen;

const MASK: &str = "********";

/// If there is no fault, shows the notes beside the output.
fn fail_on_faults(findings: &[Finding]) -> Result<()> {
    let (faults, notes): (Vec<_>, Vec<_>) = findings.iter().partition(|finding| finding.severity == Severity::Fault);
    let lines: Vec<String> = faults.iter().map(ToString::to_string).collect();
    ensure!(faults.is_empty(), "the input has faults:\n{}", lines.join("\n"));
    let screen = Screen::new();
    notes.iter().for_each(|note| screen.notice(&note.to_string().replacen(": note", "", 1)));
    Ok(())
}

/// The objects that the operator would make of the manifests in an empty cluster.
pub fn objects(manifests: &[Manifest], cluster_domain: &str) -> Result<Vec<Value>> {
    let (world, findings) = check::dry_run(manifests, cluster_domain)?;
    fail_on_faults(&findings)?;
    Ok(derived(&world).map(|(key, object)| presentable(key, object.clone())).collect())
}

/// The objects that the operator has made for the input, without those that it keeps for itself.
fn derived(world: &World) -> impl Iterator<Item = (&Key, &Value)> {
    world.server.all().filter(|(key, object)| {
        let metadata = &object["metadata"];
        let is_internal = key.namespace == OPERATOR_NAMESPACE && metadata["ownerReferences"].is_null();
        metadata["labels"][label::MANAGED_BY] == label::MANAGER && key.kind != Kind::Cluster && !is_internal
    })
}

/// Removes what the model has made up, and secrets and their digests.
fn presentable(key: &Key, mut object: Value) -> Value {
    remove_fields(&mut object, "", &["status"]);
    remove_fields(
        &mut object,
        "/metadata",
        &["uid", "resourceVersion", "generation", "creationTimestamp", "finalizers"],
    );
    remove_fields(&mut object, "/metadata/ownerReferences/0", &["uid"]);
    let internal_annotations = [
        annotation::APPLIED,
        annotation::APPLIED_PASSWORD,
        annotation::SECRET_REVISION,
        annotation::INPUTS,
        annotation::RENEW_AT,
        annotation::POST_PROVISION_DONE,
    ];
    remove_fields(&mut object, "/metadata/annotations", &internal_annotations);
    if object["metadata"]["annotations"] == json!({}) {
        remove_fields(&mut object, "/metadata", &["annotations"]);
    }
    match key.kind {
        Kind::Secret => {
            for (_, value) in object.get_mut("data").and_then(Value::as_object_mut).into_iter().flatten() {
                *value = MASK.into();
            }
        }
        Kind::Pod if object["spec"]["nodeName"] == "model" => remove_fields(&mut object, "/spec", &["nodeName"]),
        Kind::Component => {
            let accounts =
                object.pointer_mut("/spec/systemAccounts").and_then(Value::as_array_mut).into_iter().flatten();
            for seed in accounts.filter_map(|account| account.pointer_mut("/passwordConfig/seed")) {
                *seed = MASK.into();
            }
        }
        _ => {}
    }
    object
}

fn remove_fields(object: &mut Value, pointer: &str, names: &[&str]) {
    if let Some(Value::Object(fields)) = object.pointer_mut(pointer) {
        fields.retain(|name, _| !names.contains(&name.as_str()));
    }
}
