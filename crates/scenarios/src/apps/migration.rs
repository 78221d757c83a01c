//! An operator takes over the objects that release 0.1.0 has stored.

use ashlar_api::keys::annotation;
use ashlar_planner::Kind;
use serde_json::{Value, json};

use crate::scenario::{merged, object};
use crate::store;

/// The fields of an InstanceSet's spec that were annotations.
const MOVED: [(&str, &str); 4] = [
    ("protectClaims", annotation::PROTECTED),
    ("usesServiceAccountToken", annotation::USES_TOKEN),
    ("lastGoodVersion", annotation::LAST_GOOD_VERSION),
    ("lastGoodParameters", annotation::LAST_GOOD_PARAMETERS),
];

/// The manifest that the old operator has applied for this InstanceSet.
fn old_form(set: &Value) -> Value {
    let mut spec = set["spec"].as_object().unwrap().clone();
    let mut annotations = set["metadata"]["annotations"].clone();
    annotations[annotation::APPLIED] = "the digest of the old form".into();
    for (field, name) in MOVED {
        let Some(value) = spec.remove(field) else { panic!("the InstanceSet has no {field}") };
        annotations[name] = if value.is_string() { value } else { value.to_string().into() };
    }
    let metadata = json!({"labels": set["metadata"]["labels"], "annotations": annotations});
    object(Kind::InstanceSet, "db-store", json!({"metadata": metadata, "spec": spec}))
}

#[test]
fn the_annotations_of_an_instance_set_become_fields_and_no_pod_or_claim_is_touched() {
    let mut s = store::installed_with_parameters();
    // Only an engine with upgrade paths records its last good version.
    let annotations = json!({annotation::UPGRADE_PATHS: r#"{"1": []}"#});
    s.patch(Kind::ComponentDefinition, "default-store", json!({"metadata": {"annotations": annotations}}));
    let initial = json!({"store": {"assignments": {"speed": "7"}}}).to_string();
    let changes = json!({
        "metadata": {"annotations": {"config.kubeblocks.io/init-parameters": initial}},
        "spec": {"terminationPolicy": "DoNotTerminate"},
    });
    s.apply(&merged(store::cluster("db", &[store::component(2, json!({}))]), changes));
    s.expect_running("db");
    let before = s.get(Kind::InstanceSet, "db-store").clone();
    let start = s.world.server.log.len();

    s.apply(&old_form(&before));
    s.world.restart_operator();
    // Every controller plans on the old form, before any write replaces it.
    while s.world.operator.plan(&s.world.server) {}
    s.expect_running("db");

    let after = s.get(Kind::InstanceSet, "db-store");
    assert_eq!(after["spec"], before["spec"]);
    assert_eq!(after["metadata"]["annotations"], before["metadata"]["annotations"]);
    let changed = s.world.server.log[start..].iter().map(|change| &change.key);
    let touched = Vec::from_iter(changed.filter(|key| matches!(key.kind, Kind::Pod | Kind::PersistentVolumeClaim)));
    assert!(touched.is_empty(), "{touched:?}");
    for claim in ["data-db-store-0", "data-db-store-1"] {
        assert_eq!(s.get(Kind::PersistentVolumeClaim, claim)["metadata"]["ownerReferences"], Value::Null);
    }
}
