//! Failovers with all controllers, on the model of Kubernetes.

use anyhow::{Context, Result};
use ashlar_api::keys::{annotation, label};
use ashlar_model::World;
use ashlar_planner::{Key, Kind};
use serde_json::{Value, json};

use crate::cases::key;

fn running() -> Result<World> {
    let mut world = World::new(jiff::Timestamp::from_second(1_800_000_000)?, "cluster.local")?;
    let definition = json!({
        "roles": [{"name": "primary", "updatePriority": 2, "isExclusive": true}, {"name": "secondary", "updatePriority": 1}],
        "lifecycleActions": {"roleProbe": {"exec": {"command": ["x"]}}, "switchover": {"exec": {"command": ["x"]}}},
        "runtime": {"containers": [{"name": "sql", "image": "sql:1", "volumeMounts": [{"name": "data", "mountPath": "/d"}]}]},
    });
    let claim = json!({"name": "data", "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}});
    let component = json!({"name": "sql", "componentDef": "sql", "replicas": 2, "volumeClaimTemplates": [claim]});
    for (kind, metadata, spec) in [
        ("ComponentDefinition", json!({"name": "sql", "annotations": {"ashlar.dev/failover": "true"}}), definition),
        ("Cluster", json!({"name": "db"}), json!({"terminationPolicy": "Delete", "componentSpecs": [component]})),
    ] {
        world
            .apply(&json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": kind, "metadata": metadata, "spec": spec}))?;
    }
    world.settle()?;
    assert_eq!((&record(&world)?["covered"], roles(&world)), (&json!(true), json!(["primary", "secondary"])));
    Ok(world)
}

fn record(world: &World) -> Result<&Value> {
    Ok(&world.server.get(&key(Kind::InstanceSet, "db-sql")).context("there is no set")?["status"]["failover"])
}

fn roles(world: &World) -> Value {
    world.server.list(Kind::Pod).map(|(_, pod)| pod["metadata"]["labels"][label::ROLE].clone()).collect()
}

#[test]
fn under_either_pause_the_pod_that_is_left_is_primary_and_commits_alone() -> Result<()> {
    for (is_global, lost, left) in [(false, 1, "db-sql-0"), (true, 1, "db-sql-0"), (false, 0, "db-sql-1")] {
        let mut world = running()?;
        let paused = json!({annotation::PAUSED: "true"});
        if is_global {
            let pause = Key::new(Kind::ConfigMap, "ashlar-system", ashlar_api::names::PAUSE);
            let metadata = json!({"name": pause.name, "namespace": pause.namespace, "annotations": paused});
            world.apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}))?;
        } else {
            world.server.edit(&key(Kind::Cluster, "db"), |it| it["metadata"]["annotations"] = paused);
        }
        world.settle()?;
        // The model's pods would be gone before their agents could say anything.
        let pod = key(Kind::Pod, &format!("db-sql-{lost}"));
        world.server.edit(&pod, |it| it["metadata"]["finalizers"] = json!(["example.com/stopping"]));
        world.server.delete(&pod);
        world.settle()?;
        let record = record(&world)?;
        assert!(record["primary"]["pod"] == left && record["synchronous"] != true, "{record}");
        assert_eq!([&roles(&world)[1 - lost], &roles(&world)[lost]], ["primary", "secondary"]);
    }
    Ok(())
}

#[test]
fn a_replica_is_not_rebuilt_while_the_primarys_claim_is_being_deleted() -> Result<()> {
    for (is_deleted, phase) in [(false, "Succeed"), (true, "Failed")] {
        let mut world = running()?;
        if is_deleted {
            world.server.delete(&key(Kind::PersistentVolumeClaim, "data-db-sql-0"));
        }
        let claim = |world: &World| world.server.get(&key(Kind::PersistentVolumeClaim, "data-db-sql-1")).cloned();
        let before = claim(&world).context("there is no claim")?["metadata"]["uid"].clone();
        let from = json!([{"componentName": "sql", "inPlace": true, "instances": [{"name": "db-sql-1"}]}]);
        let spec = json!({"clusterName": "db", "type": "RebuildInstance", "force": true, "rebuildFrom": from});
        let api = "operations.kubeblocks.io/v1alpha1";
        world.apply(&json!({"apiVersion": api, "kind": "OpsRequest", "metadata": {"name": "r"}, "spec": spec}))?;
        world.settle()?;
        let status = &world.server.get(&key(Kind::OpsRequest, "r")).context("there is no request")?["status"];
        assert_eq!(status["phase"], phase, "{status}");
        assert_eq!(claim(&world).context("there is no claim")?["metadata"]["uid"] == before, is_deleted);
    }
    Ok(())
}
