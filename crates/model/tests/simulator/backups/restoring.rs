//! What a restored Cluster takes from its original.

use ashlar_api::keys::annotation;
use ashlar_protocol::backup::DESCRIPTION_FILE;

use super::*;
use crate::cases::key;

/// An engine with a parameter, and a file of access rules.
const CONFIGURABLE: &str = r##"
apiVersion: v1
kind: ConfigMap
metadata: {name: defaults}
data: {conf: "speed 1\n", rules: anyone}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: mine}
data: {rules: friends}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata: {name: ledger-2}
spec:
  serviceKind: ledger
  configs: [{name: conf, template: defaults, volumeName: conf}]
  runtime:
    containers:
      - {name: ledger, command: [/ashlar/bin/ashlar-agent, run, ledger], volumeMounts: [{name: data, mountPath: /data}]}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentVersion
metadata: {name: ledger}
spec:
  compatibilityRules: [{compDefs: [ledger-2], releases: [old, new]}]
  releases:
    - {name: old, serviceVersion: 2.0.0, images: {ledger: "ledger:2.0"}}
    - {name: new, serviceVersion: 2.1.0, images: {ledger: "ledger:2.1"}}
---
apiVersion: parameters.kubeblocks.io/v1alpha1
kind: ParametersDefinition
metadata: {name: ledger}
spec:
  componentDef: ledger-2
  templateName: conf
  fileName: conf
  fileFormatConfig: {format: redis}
  parametersSchema: {cue: "#Ledger: {speed: int}"}
"##;

/// A Cluster that started with a speed of 2, and was then given 3 and the rules in `mine`. It has no backup yet.
fn configured() -> Result<World> {
    let mut world = new_world()?;
    serde_saphyr::from_multiple::<Value>(CONFIGURABLE)?.iter().try_for_each(|it| world.apply(it).map(drop))?;
    let mut original = cluster(Value::Null);
    let initial = json!({"main": {"assignments": {"speed": "2"}}}).to_string();
    original["metadata"]["annotations"] = json!({annotation::INIT_PARAMETERS: initial});
    let resources = json!({"limits": {"memory": "1Gi"}});
    let main = json!({"componentDef": "ledger-2", "serviceVersion": "2.0.0", "resources": resources});
    json_patch::merge(&mut original["spec"]["componentSpecs"][0], &main);
    world.apply(&original)?;
    world.settle()?;
    let desired = json!({"assignments": {"speed": "3"}, "userConfigTemplates": {"conf": {"templateRef": "mine"}}});
    world.server.edit(&key(Kind::ComponentParameter, "db-main"), |it| it["spec"]["desired"] = desired);
    world.settle()?;
    Ok(world)
}

fn restore(world: &mut World, name: &str, request: Value) -> Result<()> {
    let spec = json!({"clusterName": name, "type": "Restore", "restore": request});
    let version = Kind::OpsRequest.resource().api_version;
    world.apply(&json!({"apiVersion": version, "kind": "OpsRequest", "metadata": {"name": name}, "spec": spec}))?;
    world.settle()?;
    let status = &world.server.get(&key(Kind::OpsRequest, name)).unwrap()["status"];
    assert_eq!(status["phase"], "Succeed", "{status}");
    Ok(())
}

/// The image, memory and settings of the Cluster's pod.
fn settings(world: &World, cluster: &str) -> String {
    let files = &world.server.get(&key(Kind::ConfigMap, &format!("{cluster}-main-conf"))).unwrap()["data"];
    let engine = &world.server.get(&key(Kind::Pod, &format!("{cluster}-main-0"))).unwrap()["spec"]["containers"][0];
    let all = [&engine["image"], &engine["resources"]["limits"]["memory"], &files["conf"], &files["rules"]];
    all.map(|value| value.as_str().unwrap_or_default().trim()).join(", ")
}

const FIRST: &str = "ledger:2.0, 1Gi, speed 3, friends";

#[test]
fn a_restore_from_a_log_has_the_settings_of_its_time_and_the_store_has_them_too() -> Result<()> {
    let mut world = configured()?;
    let db = key(Kind::Cluster, "db");
    world.server.edit(&db, |it| it["spec"]["backup"] = with_log());
    world.settle()?;
    pass_hours(&mut world, 1)?;
    let before = world.server.now;
    pass_hours(&mut world, 1)?;
    let main = json!({"serviceVersion": "2.1.0", "resources": {"limits": {"memory": "2Gi"}}});
    world.server.edit(&db, |it| json_patch::merge(&mut it["spec"]["componentSpecs"][0], &main));
    world.server.edit(&key(Kind::ConfigMap, "mine"), |it| it["data"]["rules"] = "family".into());
    let parameters = key(Kind::ComponentParameter, "db-main");
    world.server.edit(&parameters, |it| it["spec"]["desired"]["assignments"]["speed"] = "4".into());
    let described = secrets_made(&mut world)?.into_iter().rev().find_map(|(_, mut it)| it.remove(DESCRIPTION_FILE));
    let described: Value = serde_json::from_str(&described.unwrap())?;
    pass_hours(&mut world, 1)?;

    // Neither a spec that is refused nor the loss of the originals is on record.
    world.server.edit(&db, |it| it["spec"]["componentSpecs"][0]["serviceVersion"] = "9.9.9".into());
    world.server.delete(&key(Kind::ConfigMap, "mine"));
    world.settle()?;
    world.server.delete(&db);
    world.settle()?;
    let (log, backup) = world.server.list(Kind::Backup).find(|(_, backup)| is_log(backup)).unwrap();
    assert_eq!(described["backup"]["status"]["clusterHistory"], backup["status"]["clusterHistory"]);

    let log = log.name.clone();
    restore(&mut world, "early", json!({"backupName": log, "restorePointInTime": before}))?;
    assert_eq!(settings(&world, "early"), FIRST);
    restore(&mut world, "late", json!({"backupName": log, "restorePointInTime": "latest", "withoutSchedule": true}))?;
    assert_eq!(settings(&world, "late"), "ledger:2.1, 2Gi, speed 4, family");
    let is_backed_up =
        |name: &str| world.server.list(Kind::Backup).any(|(_, it)| it["metadata"]["labels"][label::INSTANCE] == name);
    assert_eq!([is_backed_up("early"), is_backed_up("late")], [true, false]);
    Ok(())
}

#[test]
fn a_verification_and_a_cluster_written_by_hand_get_the_parameters_of_the_backup() -> Result<()> {
    let mut world = configured()?;
    let mut verified = backup("today");
    verified["metadata"]["annotations"] = json!({annotation::VERIFY: "true"});
    world.apply(&verified)?;
    let mut seen = None;
    world.settle_with(|world, _| {
        let scratch =
            world.server.list(Kind::Pod).find_map(|(key, _)| key.name.strip_suffix("-main-0").filter(|it| *it != "db"));
        seen = seen.take().or_else(|| scratch.map(|name| settings(world, name)));
        Ok(())
    })?;
    assert_eq!(seen.as_deref(), Some(FIRST));

    let mut copy = cluster(Value::Null);
    let own = json!({"main": {"assignments": {"speed": "7"}}}).to_string();
    copy["metadata"] = json!({"name": "copy", "annotations": {annotation::INIT_PARAMETERS: own}});
    copy["spec"]["componentSpecs"][0]["componentDef"] = "ledger-2".into();
    copy["spec"]["restore"] = json!({"source": {"apiGroup": "", "kind": "Backup", "name": "today"}});
    world.apply(&copy)?;
    world.settle()?;
    assert_eq!(settings(&world, "copy"), "ledger:2.1, , speed 7, friends");
    Ok(())
}

#[test]
fn a_backup_without_a_history_restores_with_the_spec_and_annotations_that_it_has() -> Result<()> {
    let mut world = configured()?;
    world
        .server
        .edit(&key(Kind::Cluster, "db"), |it| it["metadata"]["annotations"][annotation::VERIFY] = "true".into());
    world.apply(&backup("today"))?;
    world.settle()?;
    world.server.edit(&key(Kind::Backup, "today"), |it| it["status"]["clusterHistory"] = json!([]));
    restore(&mut world, "copy", json!({"backupName": "today", "replicas": 2}))?;
    assert_eq!(settings(&world, "copy"), "ledger:2.0, 1Gi, speed 2, anyone");
    let copy = world.server.get(&key(Kind::Cluster, "copy")).unwrap();
    assert_eq!(copy["metadata"]["annotations"][annotation::VERIFY], "true");
    assert!(world.server.get(&key(Kind::Pod, "copy-main-1")).is_some());
    Ok(())
}

#[test]
fn the_store_learns_that_a_backup_has_failed_its_verification_and_that_the_verdict_is_withdrawn() -> Result<()> {
    let mut world = configured()?;
    world.apply(&backup("today"))?;
    world.settle()?;
    world.workers.failure = |pod| pod["metadata"]["name"].as_str()?.starts_with("verify-").then(|| "no good".into());
    for (verify, verdict) in [("true", json!("False")), ("false", Value::Null)] {
        world
            .server
            .edit(&key(Kind::Backup, "today"), |it| it["metadata"]["annotations"][annotation::VERIFY] = verify.into());
        let described = secrets_made(&mut world)?.into_iter().find_map(|(_, mut it)| it.remove(DESCRIPTION_FILE));
        let described: Value = serde_json::from_str(&described.unwrap())?;
        assert_eq!(condition(&described["backup"], "Verified")["status"], verdict);
    }
    assert!(world.server.list(Kind::Pod).all(|(key, _)| !key.name.starts_with("today")));
    Ok(())
}
