//! Redis, Valkey and the Camellia proxy, with real clients.

mod backups;
pub mod client;
mod corpus;
mod day_two;
mod declared_users;
mod failover;
mod proxy;
mod replication;
mod shards;
mod state;

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually, name, uid};
use serde_json::{Value, json};

use self::client::{Route, Target, Writes};

const STANDALONE: &str = include_str!("../../../examples/redis.yaml");
const AWKWARD_PASSWORD: &str = r#"p@ss: $(HOME) "x" 'y' \n#?/%41"#;

async fn set_password(t: &Test, password: &str) -> Result<()> {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"}, "stringData": {"password": password}});
    t.apply(&secret.to_string()).await
}

/// The pods of a Cluster that carry a role's label, once there are `count`.
pub async fn with_role(t: &Test, cluster: &str, role: &str, count: usize) -> Result<Vec<String>> {
    eventually(&format!("{count} pods to be {role}"), 60, async || {
        let pods = t.list("Pod", &format!("app.kubernetes.io/instance={cluster},kubeblocks.io/role={role}")).await?;
        let names: Vec<String> = pods.iter().map(|pod| name(pod).to_owned()).collect();
        ensure!(names.len() == count, "they are {names:?}");
        Ok(names)
    })
    .await
}

/// Deletes the pods at once, and waits until the Cluster runs on their successors.
async fn replace_pods(t: &Test, cluster: &str, pods: &[Value]) -> Result<()> {
    futures::future::try_join_all(pods.iter().map(|pod| t.delete("Pod", name(pod)))).await?;
    for pod in pods {
        t.wait_replaced(pod).await?;
    }
    t.wait_running(cluster).await.map(drop)
}

/// Searches for the password in the namespace's objects other than Secrets, and in the logs of its pods and the operator.
pub async fn assert_not_leaked(t: &Test, password: &str) -> Result<()> {
    let mut text = t.kubectl(&["get", "clusters,components,instancesets,pods,configmaps,events", "-o=json"]).await?;
    text += &t.kubectl(&["logs", "--selector=app.kubernetes.io/instance", "--all-containers", "--tail=-1"]).await?;
    text += &t.operator_log().await?;
    let quoted = json!(password).to_string();
    ensure!(!text.contains(password) && !text.contains(quoted.trim_matches('"')), "a password is in the open");
    Ok(())
}

fn standalone_keeps_its_keys(version: &str) {
    Live::concurrent().run(async |t| {
        t.apply(&STANDALONE.replace("replicas: 1", &format!("replicas: 1\n      serviceVersion: {version}"))).await?;
        t.wait_running("cache").await?;
        let password = t.secret("cache-redis-account-default", "password").await?;
        let redis = Target::new(t.host("cache-redis-redis"), 6379, &password, Route::Direct);
        let writes = Writes::default();
        let max_memory = async || {
            let settings: HashMap<String, u64> = redis.ask(&["CONFIG", "GET", "maxmemory"]).await?;
            settings.get("maxmemory").map(|bytes| bytes >> 20).context("no maxmemory")
        };
        writes.write(&redis, 2000).await?;
        assert!(redis.ask::<String>(&["INFO", "server"]).await?.contains(&format!("redis_version:{}.", &version[..1])));
        assert!(Target { password: String::new(), ..redis.clone() }.ask::<()>(&["GET", "key:1"]).await.is_err());
        assert_eq!(max_memory().await?, 192);

        writes.write_during(&redis, replace_pods(t, "cache", &t.pods("cache").await?)).await?;
        let before = t.get("Pod", "cache-redis-0").await?;
        let resources = json!({"limits": {"memory": "512Mi"}, "requests": {"memory": "300Mi"}});
        t.set("Cluster", "cache", "/spec/componentSpecs/0/resources", resources).await?;
        writes.write_during(&redis, t.wait_running("cache")).await?;
        assert_ne!(uid(&t.get("Pod", "cache-redis-0").await?), uid(&before));
        writes.check(&redis).await?;
        assert_eq!(max_memory().await?, 384);
        assert_not_leaked(t, &password).await
    });
}

#[test]
fn redis_7_keeps_its_keys_over_a_deletion_and_new_resources() {
    standalone_keeps_its_keys("7.2.11");
}

#[test]
fn redis_8_keeps_its_keys_over_a_deletion_and_new_resources() {
    standalone_keeps_its_keys("8.4.0");
}
