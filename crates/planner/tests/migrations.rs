//! Objects as release 0.1.0 stored them must read as they would be written today.

use ashlar_api::{
    InstanceSet,
    backup::{Backup, BackupRetention, BackupSchedule},
};
use ashlar_planner::{Key, Object, registry};
use serde_json::{Value, json};

fn read<T: Object>(annotations: Value, spec: Value) -> T {
    let mut store = registry().store();
    let metadata = json!({"namespace": "n", "name": "a", "resourceVersion": "1", "annotations": annotations});
    let api_version = T::KIND.resource().api_version;
    let object = json!({"apiVersion": api_version, "kind": T::KIND.name(), "metadata": metadata, "spec": spec, "status": {"replicas": 1}});
    store.put(T::KIND, object);
    store.get::<T>(&Key::new(T::KIND, "n", "a")).unwrap().clone()
}

#[test]
fn the_annotations_of_an_instance_set_become_fields_and_a_field_that_is_set_wins() {
    let annotations = json!({
        "ashlar.dev/protected": "true",
        "ashlar.dev/uses-token": "true",
        "ashlar.dev/metrics-port": "9187",
        "ashlar.dev/proven-version": "16.4",
        "ashlar.dev/good-parameters": r#"{"componentName":"db","desired":{"assignments":{"work_mem":"8MB"}}}"#,
    });
    let spec = read::<InstanceSet>(annotations.clone(), json!({"selector": {}, "template": {}})).spec;
    assert!(spec.protect_claims && spec.uses_service_account_token);
    assert_eq!((spec.metrics_port, spec.last_good_version.as_str()), (Some(9187), "16.4"));
    assert_eq!(spec.last_good_parameters.unwrap().desired.unwrap().assignments["work_mem"], "8MB");

    let newer = json!({"selector": {}, "template": {}, "lastGoodVersion": "16.5"});
    assert_eq!(read::<InstanceSet>(annotations, newer).spec.last_good_version, "16.5");
}

#[test]
fn a_backup_keeps_its_retention_policy() {
    let spec = json!({"backupPolicyName": "p", "backupMethod": "m"});
    let backup = read::<Backup>(json!({"ashlar.dev/retention-policy": "none"}), spec);
    assert_eq!(backup.status.unwrap().retention_policy, Some(BackupRetention::None));
}

#[test]
fn a_schedule_keeps_what_was_merged_into_it() {
    let merged = |text| {
        let spec = json!({"backupPolicyName": "p", "schedules": []});
        read::<BackupSchedule>(json!({"ashlar.dev/merged-backup": text}), spec).spec.merged.unwrap()
    };
    assert_eq!(merged("[null,false]"), Default::default());
    let merged = merged(r#"[{"enabled":true,"method":"m"},true]"#);
    assert!(merged.verify && merged.backup.unwrap().enabled);
}
