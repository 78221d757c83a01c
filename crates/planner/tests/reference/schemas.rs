//! The schemas of the CRDs, and what `kubectl explain` shows of them.

use ashlar_api::Served;
use ashlar_planner::{crds, served};
use serde_json::Value;

fn cluster_field(path: &str) -> Value {
    let crd = served().iter().find(|kind| kind.resource.kind == "Cluster").unwrap().crd();
    let schema = serde_json::to_value(&crd.spec.versions[0].schema).unwrap();
    let field = path
        .split('.')
        .fold(&schema["openAPIV3Schema"], |parent, name| &parent.get("items").unwrap_or(parent)["properties"][name]);
    assert!(field.is_object(), "a Cluster has no field {path}");
    field.clone()
}

#[test]
fn our_fields_are_described_and_those_inside_kubernetes_types_are_not() {
    let spec = cluster_field("spec.componentSpecs.volumeClaimTemplates.spec");
    assert!(spec["description"].as_str().unwrap().contains("an empty `storageClassName` means the default class"));
    assert!(!spec["properties"].to_string().contains("description"));
}

#[test]
fn an_enum_is_a_plain_list_of_values_whose_meanings_are_in_the_description() {
    let policy = cluster_field("spec.componentSpecs.persistentVolumeClaimRetentionPolicy.whenScaled");
    assert!(policy["description"].as_str().unwrap().ends_with("\n- `Retain`: Keep the PVCs."));
    let expected = serde_json::json!({
        "type": "string", "enum": ["Delete", "Retain"], "description": policy["description"],
    });
    assert_eq!(policy, expected);
}

/// `kubectl apply` without `--server-side` copies the whole object into an annotation, which holds 256 KiB.
#[test]
fn every_crd_fits_a_client_side_apply() {
    for crd in crds() {
        let size = serde_json::to_vec(&crd).unwrap().len();
        assert!(size < 250 << 10, "{} has {size} bytes", crd.spec.names.kind);
    }
}

#[test]
fn every_field_and_every_enum_value_has_a_description() {
    let kinds = served();
    let types = Served::types(&kinds);
    let is_kind = |name: &str| kinds.iter().any(|kind| kind.type_name == name);
    let mut lacking = Vec::new();
    for (name, definition) in types.all().into_iter().filter(|(name, _)| !is_kind(name)) {
        let fields = definition.fields().into_iter().map(|field| (field.name, field.description));
        let variants = definition.variants().into_iter().map(|variant| (variant.value, variant.description));
        let undescribed = fields.chain(variants).filter(|(_, description)| description.is_empty());
        lacking.extend(undescribed.map(|(part, _)| format!("{name}.{part}")));
    }
    assert!(types.get("ClusterSpec").is_some_and(|spec| spec.fields().len() > 5));
    assert!(lacking.is_empty(), "these need a doc comment: {lacking:#?}");
}
