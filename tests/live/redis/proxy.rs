//! The Camellia proxy, in front of each kind of Redis.

use anyhow::{Context, ensure};
use ashlar_e2e::{Live, Test, eventually, is_pod_ready, name, scenario, uid};
use serde_json::{Value, json};

use super::client::{Route, Target, Writes};
use super::{AWKWARD_PASSWORD, STANDALONE, assert_not_leaked, replication, set_password, with_role};

fn proxy(t: &Test, cluster: &str, password: &str) -> Target {
    Target::new(t.host(&format!("{cluster}-camellia-proxy-proxy")), 6380, password, Route::Direct)
}

/// The Cluster `front`, with one proxy.
fn front(secret: &str, mut reference: Value) -> Value {
    reference["name"] = "redis".into();
    let accounts = json!([{"name": "redis-default", "secretRef": {"name": secret}}]);
    let component = json!({"name": "camellia-proxy", "systemAccounts": accounts, "serviceRefs": [reference]});
    let spec =
        json!({"clusterDef": "camellia-redis-proxy", "terminationPolicy": "Delete", "componentSpecs": [component]});
    json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "Cluster", "metadata": {"name": "front"}, "spec": spec})
}

#[test]
fn a_proxy_waits_for_its_shards_writes_to_them_and_follows_their_password() {
    Live::concurrent().in_namespace("default").run(async |t| {
        t.apply(&scenario("camellia.yaml")?).await?;
        let cluster = t.list("Cluster", "").await?.remove(0);
        let front = name(&cluster);
        let spec = &cluster["spec"]["componentSpecs"][0];
        let text = |pointer| spec.pointer(pointer).and_then(Value::as_str).context(pointer);
        let back = text("/serviceRefs/0/clusterServiceSelector/cluster")?;
        let secret = text("/systemAccounts/0/secretRef/name")?;
        t.wait_reason(front, &[&format!(r#""name":"{back}""#), secret, "does not exist"]).await?;

        t.apply(&scenario("redis-shards.yaml")?).await?;
        t.wait_running(back).await?;
        t.wait_running(front).await?;
        let password = t.secret(secret, "password").await?;
        let seed = t.host(&format!("{back}-{}", text("/serviceRefs/0/clusterServiceSelector/service/service")?));
        let proxy = proxy(t, front, &password);
        let redis = Target::new(seed, 6379, &password, Route::Cluster);
        let writes = Writes::default();
        writes.write(&proxy, 10_000).await?;
        writes.check(&redis).await?;
        assert!(Target { password: String::new(), ..proxy.clone() }.ask::<()>(&["GET", "key:1"]).await.is_err());
        assert_not_leaked(t, &password).await?;

        let primary = with_role(t, back, "primary", 3).await?.remove(0);
        t.kill_container(&primary, "redis-cluster").await?;
        writes.write(&proxy, 1000).await?;
        t.wait_restarted(&primary).await?;

        let servers = t.pods(back).await?;
        let proxies = t.pods(front).await?;
        t.patch("Secret", secret, json!({"stringData": {"password": AWKWARD_PASSWORD}})).await?;
        for pod in &proxies {
            t.wait_replaced(pod).await?;
        }
        t.wait_running(back).await?;
        t.wait_running(front).await?;
        writes.write(&Target { password: AWKWARD_PASSWORD.into(), ..proxy }, 1000).await?;
        writes.check(&Target { password: AWKWARD_PASSWORD.into(), ..redis }).await?;
        assert!(t.pods(back).await?.iter().map(uid).eq(servers.iter().map(uid)), "the new password restarted Redis");
        assert_not_leaked(t, AWKWARD_PASSWORD).await
    });
}

#[test]
fn a_proxy_is_ready_only_while_its_described_backend_answers() {
    Live::concurrent().run(async |t| {
        set_password(t, AWKWARD_PASSWORD).await?;
        t.apply(&STANDALONE.replace("replicas: 1", "systemAccounts: [{name: default, secretRef: {name: mine}}]")).await?;
        let spec = json!({"serviceKind": "Redis", "serviceVersion": "8", "host": {"value": "cache-redis-redis"}});
        t.create(json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "ServiceDescriptor", "metadata": {"name": "outside"}, "spec": spec})).await?;
        t.create(front("mine", json!({"serviceDescriptor": "outside"}))).await?;
        t.wait_running("front").await?;
        let proxy = proxy(t, "front", AWKWARD_PASSWORD);
        let writes = Writes::default();
        writes.write(&proxy, 500).await?;

        t.set("Cluster", "cache", "/spec/componentSpecs/0/stop", json!(true)).await?;
        t.wait_for("Pod", "front-camellia-proxy-0", 60, |pod| !is_pod_ready(pod)).await?;
        t.wait_reason("front", &["cache-redis-redis:6379", "cannot be reached"]).await?;
        t.set("Cluster", "cache", "/spec/componentSpecs/0/stop", json!(false)).await?;
        t.wait_running("front").await?;
        writes.check(&proxy).await?;
        writes.check(&Target::new(t.host("cache-redis-redis"), 6379, AWKWARD_PASSWORD, Route::Direct)).await?;
        assert_not_leaked(t, AWKWARD_PASSWORD).await
    });
}

#[test]
fn a_proxy_follows_the_primary_that_sentinels_name() {
    Live::concurrent().run(async |t| {
        t.apply(replication::EXAMPLE).await?;
        let selector = json!({
            "cluster": "pair",
            "service": {"component": "redis-sentinel", "service": "redis-sentinel", "port": "redis-sentinel"},
            "credential": {"component": "redis-sentinel", "name": "default"},
        });
        t.create(front("pair-redis-account-default", json!({"clusterServiceSelector": selector}))).await?;
        t.wait_running("pair").await?;
        t.wait_running("front").await?;
        let (redis, _) = replication::targets(t, "redis").await?;
        let proxy = proxy(t, "front", &redis.password);
        let writes = Writes::default();

        let primary = t.get("Pod", &with_role(t, "pair", "primary", 1).await?[0]).await?;
        writes.write_during(&proxy, super::replace_pods(t, "pair", &[primary])).await?;
        eventually("writes after the switchover", 60, async || {
            ensure!(proxy.ask::<String>(&["SET", "after", "1"]).await? == "OK");
            Ok(())
        })
        .await?;
        writes.check(&redis).await
    });
}
