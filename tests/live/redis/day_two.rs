//! Parameters and TLS on Redis, and the health checks, whose Lua Redis runs for us.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually, name, uid};
use serde_json::{Value, json};

use super::client::{Route, Target, Writes};
use super::{STANDALONE, replication, shards};
use crate::operations::{ends, reconfigure, request};
use crate::tls;

/// Asks each pod that holds data.
async fn assert_setting(t: &Test, service: &Target, key: &str, value: &str) -> Result<()> {
    let pods = t.list("Pod", "kubeblocks.io/role").await?;
    ensure!(!pods.is_empty(), "no pod has a role");
    for pod in &pods {
        let set = pod["metadata"]["labels"]["workloads.kubeblocks.io/instance"].as_str().context("no label")?;
        let own =
            Target { host: t.host(&format!("{}.{set}-headless", name(pod))), route: Route::Direct, ..service.clone() };
        assert_eq!(own.ask::<HashMap<String, String>>(&["CONFIG", "GET", key]).await?[key], value, "in {}", name(pod));
    }
    Ok(())
}

async fn uids(t: &Test) -> Result<Vec<String>> {
    Ok(t.list("Pod", "kubeblocks.io/role").await?.iter().map(|pod| uid(pod).to_owned()).collect())
}

/// Argo CD and Redis both embed Lua 5.1.
async fn health(redis: &Target, object: Value) -> Result<String> {
    let checks: Value = serde_saphyr::from_str(include_str!("../../../contrib/argocd-health.yaml"))?;
    let group = object["apiVersion"].as_str().and_then(|it| it.split('/').next()).context("no group")?;
    let check = &checks["data"]
        [format!("resource.customizations.health.{group}_{}", object["kind"].as_str().context("no kind")?)];
    let script = format!(
        "local obj = cjson.decode(ARGV[1]) return (function() {} end)().status",
        check.as_str().context("no check")?
    );
    redis.ask(&["EVAL", &script, "0", &object.to_string()]).await
}

#[test]
fn replicas_with_tls_take_new_settings_and_a_new_certificate_without_a_restart() {
    Live::concurrent().run(async |t| {
        t.apply(&replication::EXAMPLE.replace("      replicas:", "      tls: true\n      replicas:")).await?;
        t.wait_running("pair").await?;
        let (plain, sentinels) = replication::targets(t, "redis").await?;
        let writes = Writes::default();
        let first = uids(t).await?;
        let authorities = Some(t.secret("pair-redis-tls-certs", "ca.crt").await?);
        let service = Target { authorities: authorities.clone(), ..plain.clone() };
        assert!(plain.ask::<()>(&["PING"]).await.is_err());

        let component = ["pair", "redis"];
        let live = async {
            reconfigure(t, component, &[("maxclients", "10001"), ("notify-keyspace-events", "\"\"")], ["Succeed", ""])
                .await?;
            reconfigure(t, component, &[("notify-keyspace-events", "?!")], ["Failed", "Invalid event class"]).await?;
            tls::renew(t, "pair", &[("pair-redis", 6379), ("pair-redis-sentinel", 26379)]).await?;
            t.wait_running("pair").await
        };
        writes.write_during(&service, live).await?;
        assert_setting(t, &service, "maxclients", "10001").await?;
        assert_eq!(uids(t).await?, first);

        writes.write_during(&service, reconfigure(t, component, &[("tcp-backlog", "400")], ["Succeed", ""])).await?;
        assert_setting(t, &service, "tcp-backlog", "400").await?;
        assert_setting(t, &service, "maxclients", "10001").await?;
        writes.check(&Target { authorities, ..sentinels }).await?;

        let running = t.wait_for("Cluster", "pair", 60, |it| it["status"]["waits"].is_null()).await?;
        assert_eq!(health(&service, running).await?, "Healthy");
        assert_eq!(health(&service, t.get("ComponentParameter", "pair-redis").await?).await?, "Healthy");
        assert_eq!(health(&service, t.get("OpsRequest", "set-1").await?).await?, "Degraded");
        t.set("Cluster", "pair", "/spec/componentSpecs/0/tls", json!(false)).await?;
        assert_eq!(health(&service, t.wait_reason("pair", &["Stop the Cluster"]).await?).await?, "Degraded");
        Ok(())
    });
}

#[test]
fn a_users_certificate_is_followed_and_a_faulty_one_never_reaches_the_server() {
    Live::concurrent().run(async |t| {
        let provide = async |is_matching: bool| {
            let names = vec![t.host("*.cache-redis-headless")];
            let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(names.clone()).unwrap());
            let key = if is_matching { own.signing_key } else { other.signing_key }.serialize_pem();
            let data =
                json!({"ca.crt": own.cert.pem(), "tls.crt": own.cert.pem().replace('\n', "\r\n"), "tls.key": key});
            t.apply(
                &json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"}, "stringData": data})
                    .to_string(),
            )
            .await?;
            anyhow::Ok(own.cert.pem())
        };
        let issuer = "{name: UserProvided, secretRef: {name: mine, ca: ca.crt, cert: tls.crt, key: tls.key}}";
        let first = provide(true).await?;
        t.apply(&STANDALONE.replace("replicas: 1", &format!("tls: true\n      issuer: {issuer}"))).await?;
        t.wait_running("cache").await?;
        let pod = uids(t).await?;
        provide(false).await?;
        t.wait_reason("cache", &["is not the key of"]).await?;
        assert_eq!(tls::wait_shown(t, "cache-redis", 6379).await?, first);
        let second = provide(true).await?;
        t.wait_for("Cluster", "cache", 60, |it| it["status"]["waits"].is_null()).await?;
        assert_eq!((tls::wait_shown(t, "cache-redis", 6379).await?, uids(t).await?), (second, pod));
        Ok(())
    });
}

#[test]
fn shards_with_tls_share_an_authority_and_their_settings() {
    Live::concurrent().run(async |t| {
        let plain = shards::start(
            t,
            &shards::EXAMPLE.replace("replicas: 2", &format!("tls: true\n        {}", shards::VOLUMES)),
        )
        .await?;
        let node = Target { authorities: Some(t.secret("sharded-shard-tls", "ca.crt").await?), ..plain };
        let pod = name(&t.pods("sharded").await?[0]).to_owned();
        let each_key = async |command: &str, answer: &str| {
            let client = "REDISCLI_AUTH=$REDIS_DEFAULT_PASSWORD redis-cli -c --tls --cacert /etc/pki/tls/ca.crt";
            let script =
                format!("seq 300 | sed 's/.*/{command}/' | {client} 2>&1 | grep -v Redirected | sort | uniq -c");
            // A pod's name takes a moment to reach every node and every cache.
            eventually("300 answers", 60, async || {
                let answers = t.exec(&pod, "redis-cluster", &["sh", "-c", &script]).await?;
                println!("{command}: {answers}");
                ensure!(answers.trim() == format!("300 {answer}"), "they are {answers}");
                Ok(())
            })
            .await
        };
        each_key("SET key& value", "OK").await?;
        reconfigure(t, ["sharded", "shard"], &[("maxclients", "777")], ["Succeed", ""]).await?;
        request(
            t,
            "sharded",
            "grow",
            "HorizontalScaling",
            json!({"horizontalScaling": [{"componentName": "shard", "shards": 4}]}),
        )
        .await?;
        ends(t, "grow", "Succeed", "").await?;
        let components: Vec<String> = t.list("Component", "").await?.iter().map(|it| name(it).into()).collect();
        tls::renew(t, "sharded", &Vec::from_iter(components.iter().map(|name| (name.as_str(), 6379)))).await?;
        super::replace_pods(t, "sharded", &t.pods("sharded").await?).await?;
        assert_setting(t, &node, "maxclients", "777").await?;
        each_key("GET key&", "value").await
    });
}
