//! `ashlar plan`: what the operator would make of manifests, worked out by its planners on a model.

mod earlier;
mod forecast;
pub mod live;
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

/// Fails on faults, and shows notes beside the output.
fn heed(findings: &[Finding]) -> Result<()> {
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
    heed(&findings)?;
    Ok(derived(&world).map(|(key, object)| presentable(key, object.clone())).collect())
}

fn derived(world: &World) -> impl Iterator<Item = (&Key, &Value)> {
    let is_operators_own = |key: &Key, object: &Value| {
        key.namespace == OPERATOR_NAMESPACE && object["metadata"]["ownerReferences"].is_null()
    };
    world.server.all().filter(move |(key, it)| {
        it["metadata"]["labels"][label::MANAGED_BY] == label::MANAGER
            && key.kind != Kind::Cluster
            && !is_operators_own(key, it)
    })
}

/// Without what the model has made up, and without secrets or their digests.
fn presentable(key: &Key, mut object: Value) -> Value {
    let remove = |value: Option<&mut Value>, names: &[&str]| {
        value
            .and_then(Value::as_object_mut)
            .into_iter()
            .for_each(|it| it.retain(|name, _| !names.contains(&name.as_str())))
    };
    remove(Some(&mut object), &["status"]);
    remove(
        object.pointer_mut("/metadata"),
        &["uid", "resourceVersion", "generation", "creationTimestamp", "finalizers"],
    );
    remove(object.pointer_mut("/metadata/ownerReferences/0"), &["uid"]);
    let own = [
        annotation::APPLIED,
        annotation::APPLIED_PASSWORD,
        annotation::SECRET_REVISION,
        annotation::INPUTS,
        annotation::RENEW_AT,
        annotation::POST_PROVISION_DONE,
    ];
    remove(object.pointer_mut("/metadata/annotations"), &own);
    if object["metadata"]["annotations"] == json!({}) {
        remove(object.pointer_mut("/metadata"), &["annotations"]);
    }
    match key.kind {
        Kind::Secret => object
            .get_mut("data")
            .and_then(Value::as_object_mut)
            .into_iter()
            .flatten()
            .for_each(|(_, value)| *value = MASK.into()),
        Kind::Pod if object["spec"]["nodeName"] == "model" => remove(object.get_mut("spec"), &["nodeName"]),
        Kind::Component => {
            let accounts =
                object.pointer_mut("/spec/systemAccounts").and_then(Value::as_array_mut).into_iter().flatten();
            accounts
                .filter_map(|account| account.pointer_mut("/passwordConfig/seed"))
                .for_each(|seed| *seed = MASK.into());
        }
        _ => {}
    }
    object
}
