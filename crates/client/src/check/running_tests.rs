//! What the operator does about mistakes, with the built-in engines.

use ashlar_api::keys::{annotation, label};
use ashlar_model::JournalEntry;
use ashlar_planner::Kind;
use serde_json::{Value, json};

use super::*;

fn key(kind: Kind, name: &str) -> Key {
    Key::new(kind, "default", name)
}

fn get<'a>(world: &'a World, kind: Kind, name: &str) -> &'a Value {
    world.server.get(&key(kind, name)).unwrap_or(&Value::Null)
}

fn claim(name: &str) -> Value {
    json!({"name": name, "spec": {"resources": {"requests": {"storage": "1Gi"}}}})
}

/// The Cluster `db`, whose one component `m` has these changes.
fn cluster(definition: &str, changes: Value) -> Value {
    let mut component =
        json!({"name": "m", "componentDef": definition, "replicas": 2, "volumeClaimTemplates": [claim("data")]});
    json_patch::merge(&mut component, &changes);
    let spec = json!({"terminationPolicy": "Delete", "componentSpecs": [component]});
    json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "Cluster", "metadata": {"name": "db"}, "spec": spec})
}

fn apply(world: &mut World, object: &Value) -> Result<()> {
    world.journal.clear();
    world.apply(object)?;
    world.settle()
}

fn running(cluster: &Value) -> Result<World> {
    let mut world = dry_run(&[], DEFAULT_DOMAIN)?.0;
    apply(&mut world, cluster)?;
    assert_eq!(status(&world)["phase"], "Running", "{:#}", status(&world));
    Ok(world)
}

fn status(world: &World) -> &Value {
    &get(world, Kind::Cluster, "db")["status"]
}

fn message(world: &World) -> &str {
    status(world)["message"].as_str().unwrap_or_default()
}

fn mistakes(world: &World) -> &str {
    let mut conditions = status(world)["conditions"].as_array().into_iter().flatten();
    conditions
        .find(|condition| condition["type"] == "Misconfigured")
        .and_then(|condition| condition["message"].as_str())
        .unwrap_or_default()
}

fn touches_pods(world: &World) -> bool {
    world.journal.iter().any(|entry| matches!(entry, JournalEntry::Wrote { key, .. } if key.kind == Kind::Pod))
}

/// The Cluster's objects are repaired, and it has a primary again after the loss of one.
fn assert_is_repaired(world: &mut World) -> Result<()> {
    let is_primary = |pod: &Value| pod["metadata"]["labels"][label::ROLE] == "primary";
    let primary = world.server.list(Kind::Pod).find(|(_, pod)| is_primary(pod)).unwrap().0.clone();
    let lost = [key(Kind::ConfigMap, "db-m-env"), primary];
    lost.iter().for_each(|key| _ = world.server.delete(key));
    world.settle()?;
    assert!(lost.iter().all(|key| world.server.get(key).is_some()), "{:#}", status(world));
    assert_eq!(world.server.list(Kind::Pod).filter(|(_, pod)| is_primary(pod)).count(), 1);
    Ok(())
}

#[test]
fn a_change_that_the_data_cannot_take_is_held_back_while_the_cluster_is_repaired() -> Result<()> {
    let version = |version: &str| json!({"serviceVersion": version});
    let prefixed = json!({"name": "data", "persistentVolumeClaimName": "other", "spec": claim("data")["spec"]});
    for (definition, first, changes, words) in [
        ("postgresql-16", "16.9.0", json!({"componentDef": "mysql-8.4"}), "the data is that of postgresql"),
        ("redis-8", "8.0.1", json!({"componentDef": "valkey-8", "serviceVersion": "8.0.1"}), "runs valkey"),
        ("redis-8", "8.6.3", json!({"componentDef": "redis-7", "serviceVersion": "7.0.6"}), "cannot go from"),
        ("redis-7", "7.4.2", version("7.2.14"), "cannot go from version 7.4.2 to 7.2.14"),
        ("valkey-9", "9.0.0", json!({"componentDef": "valkey-8"}), "cannot go from"),
        ("mysql-8.0", "8.0.45", version("8.0.33"), "cannot go from"),
        ("postgresql-16", "16.9.0", json!({"volumeClaimTemplates": null}), "cannot be removed or renamed"),
        ("postgresql-16", "16.9.0", json!({"volumeClaimTemplates": [claim("pgdata")]}), "removed or renamed"),
        ("postgresql-16", "16.9.0", json!({"volumeClaimTemplates": [prefixed]}), "persistentVolumeClaimName"),
        ("postgresql-16", "16.9.0", json!({"resources": {"limits": {"memory": "512m"}}}), "memory limit is 512m"),
        ("postgresql-16", "16.9.0", json!({"name": "main"}), "in place of m"),
    ] {
        let good = cluster(definition, version(first));
        let mut world = running(&good)?;
        apply(&mut world, &cluster(definition, changes))?;
        assert!(message(&world).contains(words) && !touches_pods(&world), "{words}: {:#}", status(&world));
        assert_eq!(status(&world)["components"]["m"]["serviceVersion"], first);
        assert_is_repaired(&mut world)?;
        apply(&mut world, &good)?;
        assert!(message(&world).is_empty() && !touches_pods(&world), "{words}: {:#}", status(&world));
    }
    Ok(())
}

#[test]
fn versions_that_read_each_others_data_are_let_through() -> Result<()> {
    for (pattern, from, to) in
        [("^redis-\\d", "7.2.14", "8.4.0"), ("redis-8", "8.4.3", "8.4.0"), ("mysql-8.0", "8.0.33", "8.0.46")]
    {
        let mut world = running(&cluster(pattern, json!({"serviceVersion": from})))?;
        apply(&mut world, &cluster(pattern, json!({"serviceVersion": to})))?;
        assert_eq!(get(&world, Kind::Pod, "db-m-0")["metadata"]["labels"][label::SERVICE_VERSION], to);
    }
    Ok(())
}

#[test]
fn a_cluster_that_is_held_back_still_stops_and_starts() -> Result<()> {
    let mut world = running(&cluster("postgresql-16", json!({})))?;
    apply(&mut world, &cluster("mysql-8.4", json!({"stop": true})))?;
    assert_eq!(world.server.keys(Kind::Pod), []);
    apply(&mut world, &cluster("mysql-8.4", json!({})))?;
    assert_eq!(get(&world, Kind::Pod, "db-m-0")["spec"]["containers"][0]["name"], "postgresql");
    Ok(())
}

#[test]
fn retained_claims_go_only_to_an_engine_and_a_version_that_read_them() -> Result<()> {
    let retained =
        json!({"serviceVersion": "16.9.0", "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain"}});
    let mut world = running(&cluster("postgresql", retained))?;
    world.server.delete(&key(Kind::Cluster, "db"));
    world.settle()?;
    for (definition, words) in [("mysql-8.4", "the data is that of postgresql"), ("postgresql", "16.9.0 to 18.")] {
        apply(&mut world, &cluster(definition, json!({})))?;
        assert!(message(&world).contains(words) && message(&world).contains("retained claim"), "{}", message(&world));
        assert_eq!(world.server.keys(Kind::Pod), []);
    }
    apply(&mut world, &cluster("postgresql-16", json!({})))?;
    assert_eq!(status(&world)["phase"], "Running");
    Ok(())
}

/// A Cluster as an operator would leave it that let these mistakes through.
fn running_with_mistakes(replicas: u8) -> Result<(World, Value)> {
    let mut world = running(&cluster("postgresql-16", json!({"replicas": replicas, "volumeClaimTemplates": null})))?;
    let changes = json!({
        "replicas": replicas,
        "volumeClaimTemplates": [claim("pgdata")],
        "env": [{"name": "POSTGRES_DB", "value": "shop"}],
        "resources": {"requests": {"memory": "512m"}},
    });
    world.server.edit(&key(Kind::Component, "db-m"), |component| json_patch::merge(&mut component["spec"], &changes));
    let mut faulty = cluster("postgresql-16", changes);
    faulty["metadata"]["annotations"] = json!({"ashlar.dev/durabilty": "Required"});
    apply(&mut world, &faulty)?;
    world.server.keys(Kind::Pod).iter().for_each(|pod| _ = world.server.delete(pod));
    world.settle()?;
    world.restart_operator();
    apply(&mut world, &faulty)?;
    Ok((world, faulty))
}

#[test]
fn a_cluster_that_has_mistakes_keeps_running_and_is_told() -> Result<()> {
    let (mut world, mut faulty) = running_with_mistakes(2)?;
    assert!(status(&world)["phase"] == "Running" && !touches_pods(&world), "{:#}", status(&world));
    for words in ["template pgdata", "POSTGRES_DB", "512m", "ashlar.dev/durability?"] {
        assert!(mistakes(&world).contains(words), "{words}: {}", mistakes(&world));
    }
    assert_is_repaired(&mut world)?;
    faulty["spec"]["componentSpecs"][0]["replicas"] = 3.into();
    apply(&mut world, &faulty)?;
    assert!(status(&world)["phase"] == "Running" && world.server.keys(Kind::Pod).len() == 3);

    world.server.delete(&key(Kind::Component, "db-m"));
    apply(&mut world, &faulty)?;
    assert!(status(&world)["phase"] == "Running" && world.server.keys(Kind::Component).len() == 1);
    Ok(())
}

#[test]
fn correcting_a_claims_name_moves_the_data_or_waits_for_a_copy() -> Result<()> {
    let (mut world, _) = running_with_mistakes(1)?;
    let pod = get(&world, Kind::Pod, "db-m-0")["metadata"]["uid"].clone();
    apply(&mut world, &cluster("postgresql-16", json!({"replicas": 1})))?;
    assert_eq!(status(&world)["waits"][0]["reason"], "LastCopy");
    assert_eq!(get(&world, Kind::Pod, "db-m-0")["metadata"]["uid"], pod);

    apply(&mut world, &cluster("postgresql-16", json!({"replicas": 2})))?;
    assert!(status(&world)["phase"] == "Running" && mistakes(&world).is_empty(), "{:#}", status(&world));
    assert!(get(&world, Kind::Pod, "db-m-0")["spec"]["volumes"].to_string().contains("\"data-db-m-0\""));
    Ok(())
}

#[test]
fn a_new_object_with_a_misspelt_key_is_not_acted_on_and_one_in_use_is_told() -> Result<()> {
    let mut world = dry_run(&[], DEFAULT_DOMAIN)?.0;
    let typo = json!({"ashlar.dev/pause": "true"});
    let with_typo = |object: &Value| {
        let mut object = object.clone();
        object["metadata"]["annotations"] = typo.clone();
        object
    };
    let broker = cluster("rabbitmq", json!({"replicas": 1}));
    apply(&mut world, &with_typo(&broker))?;
    assert!(
        message(&world).contains("Did you mean ashlar.dev/paused?") && world.server.keys(Kind::Component).is_empty()
    );
    apply(&mut world, &broker)?;

    let spec = json!({"name": "shop", "rabbitmqClusterReference": {"name": "db"}});
    let vhost = json!({"apiVersion": "rabbitmq.com/v1beta1", "kind": "Vhost", "metadata": {"name": "a"}, "spec": spec});
    for (object, is_ready, is_told) in
        [(with_typo(&vhost), false, true), (vhost.clone(), true, false), (with_typo(&vhost), true, true)]
    {
        apply(&mut world, &object)?;
        let held = get(&world, Kind::Vhost, "a");
        assert_eq!(held["status"]["waits"].is_null(), is_ready, "{held:#}");
        assert_eq!(held["metadata"]["annotations"][annotation::MISCONFIGURED].is_string(), is_told, "{held:#}");
    }

    let spec = json!({"clusterName": "db", "type": "Stop"});
    let request = json!({"apiVersion": "operations.kubeblocks.io/v1alpha1", "kind": "OpsRequest", "metadata": {"name": "a"}, "spec": spec});
    apply(&mut world, &with_typo(&request))?;
    assert!(get(&world, Kind::OpsRequest, "a")["status"]["phase"] == "Failed" && !touches_pods(&world));
    Ok(())
}

#[test]
fn memory_cannot_shrink_below_a_parameter() -> Result<()> {
    let sized = |memory: &str| {
        let mut cluster = cluster("postgresql-16", json!({"resources": {"limits": {"memory": memory}}}));
        let parameters = json!({"m": {"assignments": {"shared_buffers": "2GB"}}}).to_string();
        cluster["metadata"]["annotations"] = json!({annotation::INIT_PARAMETERS: parameters});
        cluster
    };
    let mut world = running(&sized("4Gi"))?;
    apply(&mut world, &sized("1Gi"))?;
    assert!(message(&world).contains("shared_buffers is 2GB") && !touches_pods(&world), "{}", message(&world));
    Ok(())
}

/// The Cluster `db`, with a Redis Cluster that names no ShardingDefinition.
fn sharded(shards: u8, mut changes: Value) -> Value {
    changes["replicas"] = 1.into();
    let mut cluster = cluster("redis-cluster-7", changes);
    let sharding = json!({"name": "shard", "shards": shards, "template": cluster["spec"]["componentSpecs"][0]});
    cluster["spec"] = json!({"terminationPolicy": "Delete", "shardings": [sharding]});
    cluster
}

#[test]
fn keys_move_between_shards_that_name_no_sharding_definition() -> Result<()> {
    let mut world = running(&sharded(3, json!({})))?;
    for (shards, wanted) in [(4, "shardAdd"), (3, "shardRemove")] {
        apply(&mut world, &sharded(shards, json!({})))?;
        let has_run =
            world.journal.iter().any(|entry| matches!(entry, JournalEntry::Called { action, .. } if action == wanted));
        assert!(has_run && status(&world)["phase"] == "Running", "{wanted}: {:#}", status(&world));
        assert_eq!(world.server.keys(Kind::Component).len(), usize::from(shards));
    }
    Ok(())
}

#[test]
fn a_new_sharding_goes_on_with_all_of_the_retained_claims() -> Result<()> {
    let retained = || json!({"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain"}});
    let mut world = running(&sharded(4, retained()))?;
    let claims = world.server.keys(Kind::PersistentVolumeClaim);
    world.server.delete(&key(Kind::Cluster, "db"));
    world.settle()?;
    apply(&mut world, &sharded(3, retained()))?;
    assert!(message(&world).contains("retained claims of 4"), "{:#}", status(&world));
    apply(&mut world, &sharded(4, retained()))?;
    assert_eq!(status(&world)["phase"], "Running");
    assert_eq!(world.server.keys(Kind::PersistentVolumeClaim), claims);
    Ok(())
}

#[test]
fn a_redis_pod_that_is_down_while_none_leads_is_given_up_only_by_name() -> Result<()> {
    let mut world = running(&cluster("redis-8", json!({})))?;
    let pods = world.server.keys(Kind::Pod);
    world.crashes = |_, _| true;
    pods.iter().for_each(|pod| _ = world.server.delete(pod));
    world.settle()?;
    apply(&mut world, &cluster("redis-8", json!({"replicas": 1})))?;
    assert!(message(&world).contains("db-m-1 is not removed"), "{:#}", status(&world));
    assert_eq!(world.server.keys(Kind::PersistentVolumeClaim).len(), 2);
    apply(&mut world, &cluster("redis-8", json!({"replicas": 1, "offlineInstances": ["db-m-1"]})))?;
    assert_eq!(world.server.keys(Kind::PersistentVolumeClaim).len(), 1);
    Ok(())
}

#[test]
fn a_stopped_redis_is_scaled_in_only_once_all_its_pods_have_started() -> Result<()> {
    let mut world = running(&cluster("redis-8", json!({})))?;
    apply(&mut world, &cluster("redis-8", json!({"stop": true})))?;
    apply(&mut world, &cluster("redis-8", json!({"stop": true, "replicas": 1})))?;
    assert!(message(&world).contains("db-m-1 is not removed"), "{:#}", status(&world));
    apply(&mut world, &cluster("redis-8", json!({"replicas": 1})))?;
    assert_eq!(status(&world)["phase"], "Running", "{:#}", status(&world));
    assert_eq!(world.server.keys(Kind::PersistentVolumeClaim).len(), 1);
    Ok(())
}
