//! Redis Cluster.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually, name, uid};
use serde_json::{Value, json};

use super::client::{Route, Target, Writes};
use super::{replace_pods, with_role};

pub const EXAMPLE: &str = include_str!("../../../examples/redis-shards.yaml");
pub const VOLUMES: &str = "replicas: 2
        volumeClaimTemplates: [{name: data, spec: {resources: {requests: {storage: 1Gi}}}}]";
const SHARDING: &str = "/spec/shardings/0";

pub async fn start(t: &Test, manifest: &str) -> Result<Target> {
    t.apply(manifest).await?;
    t.wait_running("sharded").await?;
    let password = t.secret("sharded-shard-default", "password").await?;
    Ok(Target::new(t.host("sharded-replicas"), 6379, &password, Route::Cluster))
}

/// Waits until a node sees exactly these shards, each with a fair share of the slots and one replica.
async fn wait_layout(redis: &Target, shards: usize) -> Result<Vec<String>> {
    eventually(&format!("{shards} even shards"), 90, async || {
        let text: String = Target { route: Route::Direct, ..redis.clone() }.ask(&["CLUSTER", "NODES"]).await?;
        let size = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            anyhow::Ok(last.parse::<usize>()? - first.parse::<usize>()? + 1)
        };
        let primaries = text.lines().filter(|line| line.contains("master"));
        let slots: Vec<usize> = primaries.map(|line| line.split(' ').skip(8).map(size).sum()).collect::<Result<_>>()?;
        let is_even = slots.len() == shards && slots.iter().all(|count| count.abs_diff(16384 / shards) <= shards);
        ensure!(is_even && text.lines().count() == 2 * shards && !text.contains("fail"), "the nodes are\n{text}");
        Ok(text.lines().filter_map(|line| Some(line.split([' ', '@']).nth(1)?.to_owned())).collect())
    })
    .await
}

async fn shard_names(t: &Test) -> Result<BTreeSet<String>> {
    Ok(t.list("Component", "").await?.iter().map(|shard| name(shard).to_owned()).collect())
}

/// Returns as soon as the slots are no longer where they were.
async fn wait_slots_moving(t: &Test, redis: &Target) -> Result<()> {
    let pod = t.pods("sharded").await?.remove(0);
    let mut node =
        Target { host: t.pod_ip(name(&pod)).await?, route: Route::Direct, ..redis.clone() }.connect().await?;
    let mut slots = async || {
        let text: String = node.ask(redis::cmd("CLUSTER").arg("NODES")).await?;
        anyhow::Ok(text.lines().flat_map(|line| line.split(' ').skip(8)).map(str::to_owned).collect::<BTreeSet<_>>())
    };
    let before = slots().await?;
    eventually("slots to move", 180, async || {
        ensure!(slots().await? != before, "they have not");
        Ok(())
    })
    .await
}

/// A connection with the mover's name stands for a batch of slots that is under way.
async fn a_deleted_primary_waits_for_the_mover(t: &Test, redis: &Target) -> Result<()> {
    let primary = t.get("Pod", &with_role(t, "sharded", "primary", 3).await?[0]).await?;
    let node = Target { host: t.pod_ip(name(&primary)).await?, route: Route::Direct, ..redis.clone() };
    let mut mover = node.connect().await?;
    mover.ask::<()>(redis::cmd("CLIENT").arg(("SETNAME", "ashlar-mover"))).await?;
    t.delete("Pod", name(&primary)).await?;
    eventually("the primary to ask for a pause", 8, async || {
        let clients: String = node.ask(&["CLIENT", "LIST"]).await?;
        ensure!(clients.matches(" name=ashlar-mover ").count() == 2, "it has not");
        Ok(())
    })
    .await?;
    ensure!(node.ask::<String>(&["INFO", "replication"]).await?.contains("role:master"), "it has not waited");
    drop(mover);
    t.wait_replaced(&primary).await?;
    t.wait_running("sharded").await.map(drop)
}

#[test]
fn a_cluster_with_volumes_keeps_its_keys_through_a_crash_an_update_and_new_addresses() {
    Live::concurrent().run(async |t| {
        let redis = start(t, &EXAMPLE.replace("replicas: 2", VOLUMES)).await?;
        let writes = Writes::default();
        let pods = t.pods("sharded").await?;
        for shard in pods.chunks(2) {
            assert_ne!(shard[0]["spec"]["nodeName"], shard[1]["spec"]["nodeName"], "a shard is on one node");
        }
        writes.write(&redis, 5000).await?;
        writes.check(&redis).await?;

        let primary = with_role(t, "sharded", "primary", 3).await?.remove(0);
        t.kill_container(&primary, "redis-cluster").await?;
        t.wait_restarted(&primary).await?;
        t.wait_running("sharded").await?;
        assert!(with_role(t, "sharded", "secondary", 3).await?.contains(&primary));
        let address = t.pod_ip(&primary).await?;
        eventually("the Service to follow the roles", 30, async || {
            let slices = t.list("EndpointSlice", "kubernetes.io/service-name=sharded-replicas").await?;
            ensure!(Value::from(slices).to_string().contains(&format!("\"{address}\"")), "it lacks {primary}");
            Ok(())
        })
        .await?;

        a_deleted_primary_waits_for_the_mover(t, &redis).await?;

        let started = Instant::now();
        t.set("Cluster", "sharded", &format!("{SHARDING}/template/resources"), json!({"limits": {"memory": "200Mi"}}))
            .await?;
        writes.write_during(&redis, t.wait_running("sharded")).await?;
        println!("the update paused writes for {:.1?} at most", writes.longest_pause(started));
        let updated = t.pods("sharded").await?;
        assert!(updated.iter().zip(&pods).all(|(new, old)| uid(new) != uid(old)), "a pod was not updated");
        writes.check(&redis).await?;

        replace_pods(t, "sharded", &updated).await?;
        wait_layout(&redis, 3).await?;
        writes.check(&redis).await
    });
}

#[test]
fn without_volumes_a_replica_saves_its_shard_and_a_lost_cluster_forms_again_empty() {
    Live::concurrent().run(async |t| {
        let redis = start(t, EXAMPLE).await?;
        let writes = Writes::default();
        let conditions = t.get("Cluster", "sharded").await?["status"]["conditions"].to_string();
        assert!(conditions.contains("Data is not kept"), "{conditions}");
        writes.write(&redis, 3000).await?;
        writes.check(&redis).await?;

        // No handover, no volume, and a new identity.
        let primary = t.get("Pod", &with_role(t, "sharded", "primary", 3).await?[0]).await?;
        t.kill_container(name(&primary), "redis-cluster").await?;
        t.kubectl(&["delete", "pod", name(&primary), "--now"]).await?;
        t.wait_replaced(&primary).await?;
        t.wait_running("sharded").await?;
        wait_layout(&redis, 3).await?;
        writes.check(&redis).await?;

        t.set("Cluster", "sharded", &format!("{SHARDING}/template/stop"), json!(true)).await?;
        t.wait_phase("sharded", "Stopped", 120).await?;
        t.set("Cluster", "sharded", &format!("{SHARDING}/template/stop"), json!(false)).await?;
        t.wait_running("sharded").await?;
        wait_layout(&redis, 3).await?;
        let fresh = Writes::default();
        fresh.write(&redis, 100).await?;
        assert_eq!(redis.ask::<Option<u64>>(&["GET", "key:2999"]).await?, None);
        fresh.check(&redis).await
    });
}

fn advertises(settings: &str, is_outside: impl Fn(&str, u16, &[String]) -> bool + Send + Sync) {
    Live::concurrent().unrestricted().run(async |t| {
        let redis = start(t, &EXAMPLE.replace("replicas: 2", &format!("replicas: 2\n        {settings}"))).await?;
        let pods = t.pods("sharded").await?;
        let hosts: Vec<String> =
            pods.iter().filter_map(|pod| Some(pod["status"]["hostIP"].as_str()?.to_owned())).collect();
        let addresses = wait_layout(&redis, 3).await?;
        for address in &addresses {
            let (host, port) = address.rsplit_once(':').context("no port")?;
            assert!(is_outside(host, port.parse()?, &hosts), "{address} is announced");
        }
        let writes = Writes::default();
        writes.write(&redis, 1000).await?;
        writes.write_during(&redis, replace_pods(t, "sharded", &pods[..1])).await?;
        writes.check(&redis).await
    });
}

#[test]
fn node_ports_are_advertised() {
    advertises("services: [{name: redis-advertised, serviceType: NodePort, podService: true}]", |host, port, nodes| {
        nodes.iter().any(|node| node == host) && (30000..32768).contains(&port)
    });
}

#[test]
fn load_balancers_are_advertised() {
    advertises("services: [{name: redis-lb-advertised, podService: true}]", |host, port, _| {
        host.starts_with("10.97.") && port == 6379
    });
}

#[test]
fn host_ports_are_advertised() {
    advertises("network: {hostNetwork: true}", |host, port, nodes| {
        nodes.iter().any(|node| node == host) && port >= 55000
    });
}

#[test]
fn a_shard_is_removed_only_once_its_keys_fit_and_leaves_its_users_and_functions() {
    Live::concurrent().run(async |t| {
        let settings = r#"{"shard": {"assignments": {"maxmemory": "14mb", "maxmemory-policy": "volatile-lru"}}}"#;
        let annotated =
            format!("  name: sharded\n  annotations: {{config.kubeblocks.io/init-parameters: '{settings}'}}");
        let manifest = EXAMPLE.replace("shards: 3", "shards: 4").replace("replicas: 2", "replicas: 1");
        let redis = start(t, &manifest.replace("  name: sharded", &annotated).replace("secondary", "primary")).await?;
        let for_each_key = async |keys: std::ops::Range<u32>, command: &dyn Fn(u32) -> redis::Cmd| {
            eventually("every key to be changed", 120, async || {
                let connection = redis.connect().await?;
                for batch in Vec::from_iter(keys.clone().map(command)).chunks(100) {
                    let send = async |command| connection.clone().ask::<()>(command).await;
                    futures::future::try_join_all(batch.iter().map(send)).await?;
                }
                Ok(())
            })
            .await
        };
        for_each_key(0..1700, &|key| redis::Cmd::set_ex(key, vec![b'x'; 20_000], 86_400)).await?;
        let node = async |pod: &Value| {
            anyhow::Ok(Target { host: t.pod_ip(name(pod)).await?, route: Route::Direct, ..redis.clone() })
        };
        let count = async || {
            let mut keys = 0;
            for pod in t.pods("sharded").await? {
                keys += node(&pod).await?.ask::<u32>(&["DBSIZE"]).await?;
            }
            anyhow::Ok(keys)
        };
        let leaver = t.pods("sharded").await?.remove(0);
        let library = "#!lua name=own\nredis.register_function('f', function() return 7 end)";
        node(&leaver).await?.ask::<()>(&["FUNCTION", "LOAD", library]).await?;
        node(&leaver).await?.ask::<()>(&["ACL", "SETUSER", "app", "on", ">secret"]).await?;

        let shard = name(&leaver).trim_end_matches("-0");
        let mut sharding = t.get("Cluster", "sharded").await?["spec"]["shardings"][0].take();
        sharding["shards"] = json!(3);
        sharding["offline"] = json!([shard]);
        t.patch("Cluster", "sharded", json!({"spec": {"shardings": [sharding]}})).await?;
        t.wait_reason("sharded", &["do not fit"]).await?;
        assert_eq!(count().await?, 1700);

        for_each_key(1000..1700, &|key| redis::Cmd::del(key)).await?;
        t.wait_gone("Pod", name(&leaver)).await?;
        assert_eq!(count().await?, 1000);
        for pod in t.pods("sharded").await? {
            let node = node(&pod).await?;
            assert_eq!(node.ask::<u32>(&["FCALL", "f", "0"]).await?, 7);
            assert_eq!(node.ask::<[String; 2]>(&["CONFIG", "GET", "maxmemory-policy"]).await?[1], "volatile-lru");
            node.ask::<()>(&["AUTH", "app", "secret"]).await?;
        }
        Ok(())
    });
}

mod exclusive {
    use super::*;

    #[test]
    fn shards_come_and_go_under_load_even_when_the_operator_is_killed() {
        Live::exclusive().run(async |t| {
            let redis = start(t, EXAMPLE).await?;
            let writes = Writes::default();
            let first = shard_names(t).await?;
            writes.write(&redis, 20_000).await?;
            for (shards, action) in [(4, "shardAdd"), (3, "shardRemove")] {
                let started = Instant::now();
                let change = async {
                    t.set("Cluster", "sharded", &format!("{SHARDING}/shards"), json!(shards)).await?;
                    wait_slots_moving(t, &redis).await.context(action)?;
                    t.kill_operator().await?;
                    t.wait_running("sharded").await
                };
                writes.write_during(&redis, change).await?;
                println!(
                    "{action} took {:.0?}, and paused writes for {:.1?} at most",
                    started.elapsed(),
                    writes.longest_pause(started)
                );
                wait_layout(&redis, shards).await?;
                writes.check(&redis).await?;
                assert_eq!(t.pods("sharded").await?.len(), 2 * shards);
            }
            assert!(shard_names(t).await?.intersection(&first).count() >= 2);
            Ok(())
        });
    }
}
