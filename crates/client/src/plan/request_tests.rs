//! What was planned for a request is what the operator does.

use ashlar_api::Reason;
use ashlar_manifests as manifest;
use jiff::SignedDuration;

use super::*;

const POSTGRESQL: &str = include_str!("../../../../examples/postgresql.yaml");
const REPOSITORY: &str = "---
apiVersion: dataprotection.kubeblocks.io/v1alpha1
kind: BackupRepo
metadata: {name: store, annotations: {dataprotection.kubeblocks.io/is-default-repo: 'true'}}
spec: {storageProviderRef: s3, pvReclaimPolicy: Retain, config: {bucket: a, region: a}}
";

fn key(kind: Kind, name: &str) -> Key {
    Key::new(kind, "default", name)
}

fn get<'a>(world: &'a World, kind: Kind, name: &str) -> &'a Value {
    world.server.get(&key(kind, name)).unwrap_or(&Value::Null)
}

fn running() -> Result<World> {
    Ok(check::dry_run(&manifest::parse("file", &format!("{POSTGRESQL}{REPOSITORY}"))?, check::DEFAULT_DOMAIN)?.0)
}

fn request(name: &str, mut spec: Value) -> Value {
    spec["clusterName"] = "pg".into();
    json!({"apiVersion": "operations.kubeblocks.io/v1alpha1", "kind": "OpsRequest", "metadata": {"name": name}, "spec": spec})
}

fn scaling(name: &str, replicas: u8) -> Value {
    let scaling = json!({"componentName": "postgresql", "replicas": replicas});
    request(name, json!({"type": "HorizontalScaling", "horizontalScaling": [scaling]}))
}

fn restart(name: &str) -> Value {
    request(name, json!({"type": "Restart", "restart": [{"componentName": "postgresql"}]}))
}

fn switchover(name: &str, candidate: &str) -> Value {
    let switchover = json!({"instanceName": "pg-postgresql-0", "candidateName": candidate});
    request(name, json!({"type": "Switchover", "switchover": [switchover]}))
}

fn run(world: &mut World, objects: &[Value]) -> Result<()> {
    objects.iter().try_for_each(|object| world.apply(object).map(drop))?;
    world.settle()
}

fn plan(world: World, request: &Value) -> Result<Forecast> {
    let mut forecast = live::forecast_in(world, &manifest::parse("request", &request.to_string())?)?;
    forecast.keep_pods_and_data();
    Ok(forecast)
}

fn phase<'a>(world: &'a World, name: &str) -> &'a Value {
    &get(world, Kind::OpsRequest, name)["status"]["phase"]
}

fn pause(world: &mut World, value: &str) {
    world
        .server
        .edit(&key(Kind::Cluster, "pg"), |object| object["metadata"]["annotations"][annotation::PAUSED] = value.into());
}

#[test]
fn the_same_scaling_twice_removes_one_replica() -> Result<()> {
    let mut world = running()?;
    run(&mut world, &[restart("a"), scaling("b", 2), scaling("c", 2)])?;
    assert_eq!([phase(&world, "b"), phase(&world, "c")], ["Succeed"; 2]);
    assert_eq!(world.server.keys(Kind::PersistentVolumeClaim).len(), 2);
    Ok(())
}

#[test]
fn a_plan_counts_in_the_queue_and_names_it() -> Result<()> {
    let mut world = running()?;
    world.apply(&scaling("a", 5))?;
    let forecast = plan(world, &scaling("b", 3))?;
    let text = forecast.describe();
    assert!(
        text.starts_with("It would first wait for OpsRequest default/a") && forecast.deleted_volumes.len() == 2,
        "{text}"
    );
    Ok(())
}

#[test]
fn a_plan_has_its_steps_while_a_real_pod_is_starting_for_an_earlier_request() -> Result<()> {
    let mut world = running()?;
    world.apply(&restart("a"))?;
    world.server.edit(&key(Kind::Pod, "pg-postgresql-1"), |pod| {
        pod["metadata"]["uid"] = "real".into();
        pod["status"] = json!({"phase": "Pending"});
    });
    let text = plan(world, &restart("b"))?.describe();
    assert!(text.contains("this Restart comes first") && text.contains("would restart 3 pods"), "{text}");
    Ok(())
}

#[test]
fn a_plan_for_a_paused_cluster_has_its_steps_and_says_that_they_wait() -> Result<()> {
    let mut world = running()?;
    pause(&mut world, "True");
    let text = plan(world, &scaling("a", 4))?.describe();
    assert!(text.contains("ashlar resume pg") && text.contains("create Pod default/pg-postgresql-3"), "{text}");
    Ok(())
}

#[test]
fn only_the_removal_of_the_primary_has_a_switchover() -> Result<()> {
    assert!(!plan(running()?, &scaling("a", 2))?.describe().contains("switchover"));
    let mut world = running()?;
    run(&mut world, &[switchover("a", "pg-postgresql-2")])?;
    let text = plan(world, &scaling("b", 2))?.describe();
    assert!(text.contains("run switchover in Pod default/pg-postgresql-2"), "{text}");
    Ok(())
}

#[test]
fn a_plan_shows_a_stop_that_would_wait_for_the_last_copy() -> Result<()> {
    let mut world = running()?;
    world.server.keys(Kind::PersistentVolumeClaim).iter().for_each(|claim| _ = world.server.delete(claim));
    let forecast = plan(world, &request("a", json!({"type": "Stop"})))?;
    assert!(forecast.is_refused() && forecast.waits[0].reason == Reason::LastCopy, "{}", forecast.describe());
    Ok(())
}

#[test]
fn a_request_that_waits_for_the_last_copy_lets_its_remedies_go_ahead() -> Result<()> {
    let mut world = running()?;
    run(&mut world, &[scaling("a", 1)])?;
    world.server.keys(Kind::PersistentVolumeClaim).iter().for_each(|claim| _ = world.server.delete(claim));
    run(&mut world, &[request("b", json!({"type": "Stop"}))])?;
    run(&mut world, &[request("c", json!({"type": "Backup"}))])?;
    assert_eq!(world.server.keys(Kind::Backup).len(), 1);
    run(&mut world, &[request("d", json!({"type": "Start"}))])?;
    assert_eq!([phase(&world, "b"), phase(&world, "d")], ["Aborted", "Running"]);
    let mut forced = restart("e");
    forced["spec"]["force"] = true.into();
    run(&mut world, &[forced])?;
    assert_eq!(phase(&world, "e"), "Running");
    run(&mut world, &[scaling("f", 2)])?;
    assert_eq!([phase(&world, "d"), phase(&world, "e"), phase(&world, "f")], ["Succeed"; 3]);
    Ok(())
}

#[test]
fn a_plan_fails_for_a_size_that_is_a_mistake_or_that_no_node_has() -> Result<()> {
    for (memory, words) in [("512m", "memory limit is 512m"), ("9000Gi", "the largest has 16Gi"), ("8Gi", "")] {
        let mut world = running()?;
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a"}, "status": {"allocatable": {"memory": "16Gi"}}});
        world.apply(&node)?;
        let amounts = json!({"componentName": "postgresql", "limits": {"memory": memory}});
        let forecast = plan(world, &request("a", json!({"type": "VerticalScaling", "verticalScaling": [amounts]})));
        let error = forecast.err().map(|error| error.to_string()).unwrap_or_default();
        assert!(error.contains(words) && error.is_empty() == words.is_empty(), "{memory}: {error}");
    }
    Ok(())
}

#[test]
fn a_plan_is_made_while_a_store_is_searched() -> Result<()> {
    let mut world = running()?;
    let repository = Key::new(Kind::BackupRepo, "", "store");
    world.workers.stalls = |pod| ashlar_model::task(pod) == "scan";
    world.server.edit(&repository, |object| object["metadata"]["annotations"][annotation::IMPORT] = "all".into());
    world.settle()?;
    assert!(world.server.keys(Kind::Pod).iter().any(|pod| pod.name.contains("scan")));
    assert!(plan(world, &restart("a"))?.describe().contains("would restart 3 pods"));
    Ok(())
}

#[test]
fn a_switchover_ends_when_its_candidate_is_scaled_away() -> Result<()> {
    let mut world = running()?;
    world.apply(&switchover("a", "pg-postgresql-2"))?;
    let has_begun = |world: &World| phase(world, "a") == "Running";
    world.settle_with(|world, _| if has_begun(world) { anyhow::bail!("it has begun") } else { Ok(()) }).unwrap_err();
    // The operator is away while the candidate is taken out of the spec.
    for (kind, name, field) in [
        (Kind::Cluster, "pg", "/spec/componentSpecs/0/replicas"),
        (Kind::Component, "pg-postgresql", "/spec/replicas"),
        (Kind::InstanceSet, "pg-postgresql", "/spec/replicas"),
    ] {
        world.server.edit(&key(kind, name), |object| *object.pointer_mut(field).unwrap() = 2.into());
    }
    world.restart_operator();
    world.settle()?;
    let status = &get(&world, Kind::OpsRequest, "a")["status"];
    assert!(status["phase"] == "Aborted" && status["message"].to_string().contains("scaled away"), "{status:#}");
    Ok(())
}

#[test]
fn a_stopped_cluster_is_not_backed_up_and_two_backups_in_a_second_have_two_names() -> Result<()> {
    let backup = |name| request(name, json!({"type": "Backup"}));
    let mut world = running()?;
    run(&mut world, &[backup("a"), backup("b")])?;
    assert_eq!(world.server.keys(Kind::Backup).len(), 2);

    let mut world = running()?;
    run(&mut world, &[request("a", json!({"type": "Stop"}))])?;
    run(&mut world, &[backup("b")])?;
    assert!(phase(&world, "b") == "Failed" && world.server.keys(Kind::Backup).is_empty());
    Ok(())
}

#[test]
fn requests_and_their_backups_never_act_on_a_later_cluster_of_the_name() -> Result<()> {
    let mut world = running()?;
    world.server.delete(&key(Kind::Cluster, "pg"));
    world.settle()?;
    // As they are stored if no operator has given them an owner.
    let spec = json!({"backupPolicyName": "pg-postgresql-backup-policy", "backupMethod": "pg-basebackup"});
    let metadata = json!({"name": "old", "annotations": {annotation::REQUEST: "gone"}});
    let backup = json!({"apiVersion": "dataprotection.kubeblocks.io/v1alpha1", "kind": "Backup", "metadata": metadata, "spec": spec});
    for object in [request("a", json!({"type": "Backup"})), scaling("b", 1), backup] {
        world.apply(&object)?;
    }
    world.server.now += SignedDuration::from_secs(60);
    run(&mut world, &[manifest::parse("file", POSTGRESQL)?.remove(0).body])?;
    assert_eq!([phase(&world, "a"), phase(&world, "b")], ["Aborted"; 2]);
    assert_eq!(get(&world, Kind::Backup, "old")["status"]["phase"], "Failed");
    assert_eq!(world.server.keys(Kind::PersistentVolumeClaim).len(), 3);

    run(&mut world, &[request("c", json!({"type": "Backup"}))])?;
    world.server.delete(&key(Kind::Cluster, "pg"));
    world.settle()?;
    assert!(get(&world, Kind::OpsRequest, "c").is_null());
    Ok(())
}
