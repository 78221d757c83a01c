//! Everything that a client can make, through every action and through administrators' commands.

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually, is_pod_ready, name};
use redis::Value as Reply;
use serde_json::json;

use super::client::{Route, Target};
use super::{replace_pods, replication, with_role};
use crate::backup::{self, Store};
use crate::operations::{ends, reconfigure, request};

type Commands<'a> = &'a [&'a [&'a str]];

const LIBRARY: &str = "#!lua name=own\nredis.register_function{function_name='f', callback=function() return 'called' end, flags={'no-writes'}}";

/// What it is, how it is made, how it is read, and what the last reply must hold.
const ITEMS: [(&str, Commands, Commands, &str); 9] = [
    ("a key", &[&["SETRANGE", "large", "3000000", "end"]], &[&["GETRANGE", "large", "-3", "-1"]], "end"),
    ("a time to live", &[&["SET", "brief", "1", "EXAT", "4000000000"]], &[&["EXPIRETIME", "brief"]], "4000000000"),
    (
        "another database",
        &[&["SELECT", "7"], &["HSET", "far", "field", "away"]],
        &[&["SELECT", "7"], &["HGET", "far", "field"]],
        "away",
    ),
    (
        "a stream's group, with a pending entry",
        &[
            &["XGROUP", "CREATE", "jobs", "workers", "0", "MKSTREAM"],
            &["XADD", "jobs", "*", "job", "1"],
            &["XREADGROUP", "GROUP", "workers", "ann", "STREAMS", "jobs", ">"],
        ],
        &[&["XPENDING", "jobs", "workers"]],
        "ann",
    ),
    ("a function", &[&["FUNCTION", "LOAD", LIBRARY]], &[&["FCALL_RO", "f", "0"]], "called"),
    (
        "a user",
        &[&["ACL", "SETUSER", "app", "on", ">secret", "+ping", "(~large +strlen)"]],
        &[&["AUTH", "app", "secret"], &["STRLEN", "large"]],
        "3000003",
    ),
    (
        "the rights of default",
        &[&["ACL", "SETUSER", "default", "-flushall"]],
        &[&["ACL", "DRYRUN", "default", "FLUSHALL"]],
        "no permissions",
    ),
    ("a deleted user", &[&["ACL", "SETUSER", "former"]], &[&["ACL", "GETUSER", "former"]], "nil"),
    ("the policy that evicts nothing", &[], &[&["CONFIG", "GET", "maxmemory-policy"]], "noeviction"),
];

/// The last reply, as text.
async fn run(target: &Target, commands: &[&[&str]]) -> Result<String> {
    let mut connection = target.connect().await?;
    let mut reply = Reply::Nil;
    for words in commands {
        reply = connection.ask(redis::Cmd::new().arg(*words)).await.with_context(|| words.join(" "))?;
    }
    Ok(format!("{reply:?}"))
}

async fn wait_reply(target: &Target, commands: &[&[&str]], expected: &str) -> Result<()> {
    eventually(&format!("{commands:?} to give {expected:?}"), 90, async || {
        let reply = run(target, commands).await.unwrap_or_else(|error| format!("{error:#}"));
        ensure!(reply.contains(expected), "it gives {reply}");
        Ok(())
    })
    .await
}

async fn pod(t: &Test, cluster: &str, pod: &str) -> Result<Target> {
    let password = t.secret(&format!("{cluster}-redis-account-default"), "password").await?;
    Ok(Target::new(t.pod_ip(pod).await?, 6379, &password, Route::Direct))
}

/// Every pod that holds data has every item.
async fn check(t: &Test, cluster: &str, after: &str) -> Result<()> {
    t.wait_running(cluster).await?;
    let selector = format!("app.kubernetes.io/instance={cluster},apps.kubeblocks.io/component-name=redis");
    let pods = t.list("Pod", &selector).await?;
    ensure!(!pods.is_empty(), "there is no pod");
    for own in &pods {
        let target = pod(t, cluster, name(own)).await?;
        for (item, _, reading, expected) in ITEMS {
            let found = wait_reply(&target, reading, expected).await;
            found.with_context(|| format!("{item} in {} after {after}", name(own)))?;
        }
    }
    println!("{} pods have everything after {after}", pods.len());
    Ok(())
}

/// The names of the primary and of its replica, and the ways to them.
async fn pair(t: &Test) -> Result<([String; 2], [Target; 2])> {
    let names =
        [with_role(t, "pair", "primary", 1).await?.remove(0), with_role(t, "pair", "secondary", 1).await?.remove(0)];
    let targets = [pod(t, "pair", &names[0]).await?, pod(t, "pair", &names[1]).await?];
    Ok((names, targets))
}

async fn commands_are_undone(t: &Test) -> Result<()> {
    let (names, [primary, replica]) = pair(t).await?;
    let login = format!("ashlar-{}", t.get("Cluster", "pair").await?["metadata"]["uid"].as_str().unwrap_or_default());
    let stray: &[&[&str]] = &[&["EXISTS", "stray"]];
    let cases: [(&Target, Commands, Commands, &str); 5] = [
        (&primary, &[&["CONFIG", "SET", "appendonly", "no"]], &[&["CONFIG", "GET", "appendonly"]], "yes"),
        (
            &primary,
            &[&["ACL", "DELUSER", &login], &["CONFIG", "SET", "requirepass", "other"]],
            &[&["ACL", "USERS"]],
            &login,
        ),
        (&primary, &[&["REPLICAOF", &replica.host, "6379"]], &[&["ROLE"]], "master"),
        (&replica, &[&["REPLICAOF", "NO", "ONE"], &["SET", "stray", "1"]], stray, "int(0)"),
        (&replica, &[&["CONFIG", "SET", "replica-read-only", "no"], &["SET", "stray", "1"]], stray, "int(0)"),
    ];
    for (target, commands, reading, expected) in cases {
        let mut connection = target.connect().await?;
        for (index, words) in commands.iter().enumerate() {
            // The agent may undo the first command before the second arrives.
            let result = connection.ask::<()>(redis::Cmd::new().arg(*words)).await;
            ensure!(result.is_ok() || index > 0, "{words:?}: {result:?}");
        }
        wait_reply(target, reading, expected).await?;
        wait_reply(&replica, &[&["INFO", "replication"]], "master_link_status:up").await?;
        wait_reply(&replica, &[&["INFO", "replication"]], "slave_priority:100").await?;
    }
    run(&primary, &[&["CONFIG", "SET", "hz", "11"]]).await?;
    t.wait_for("Cluster", "pair", 60, |it| it["status"].to_string().contains("CONFIG SET has changed hz")).await?;
    check(t, "pair", "administrators' commands").await?;
    ensure!(pair(t).await?.0 == names, "the primary has changed");
    reconfigure(t, ["pair", "redis"], &[("maxmemory", "2mb")], ["Failed", "does not fit"]).await
}

async fn an_unsynced_replica_is_never_promoted(t: &Test) -> Result<()> {
    let (names, [primary, _]) = pair(t).await?;
    // The delay stands for much data.
    reconfigure(t, ["pair", "redis"], &[("repl-diskless-sync-delay", "600")], ["Succeed", ""]).await?;
    t.exec(&names[1], "redis", &["sh", "-c", "rm -rf /data/*"]).await?;
    t.kill_container(&names[1], "redis").await?;
    wait_reply(&pod(t, "pair", &names[1]).await?, &[&["GET", "brief"]], "replica-serve-stale-data").await?;
    let sentinel = replication::targets(t, "redis").await?.1;
    let Route::Sentinel { password, .. } = &sentinel.route else { anyhow::bail!("it is no Sentinel") };
    let sentinel = Target::new(sentinel.host.clone(), sentinel.port, password, Route::Direct);
    let replicas: &[&[&str]] = &[&["SENTINEL", "REPLICAS", "pair-redis"]];
    wait_reply(&sentinel, replicas, r#""slave-priority"'), bulk-string('"0""#).await?;
    run(&primary, &[&["CLIENT", "PAUSE", "9000", "ALL"]]).await?;
    wait_reply(&sentinel, &[&["SENTINEL", "MASTER", "pair-redis"]], "o_down").await?;
    ensure!(!is_pod_ready(&t.get("Pod", &names[1]).await?), "the replica is ready");
    wait_reply(&primary, &[&["ROLE"]], "master").await?;
    // The primary stops waiting for more replicas once it has this many.
    run(&primary, &[&["CONFIG", "SET", "repl-diskless-sync-max-replicas", "1"]]).await?;
    t.wait_restarted(&names[1]).await?;
    t.wait_running("pair").await?;
    reconfigure(t, ["pair", "redis"], &[("repl-diskless-sync-delay", "0")], ["Succeed", ""]).await?;
    check(t, "pair", "a stall during the first synchronisation").await?;
    ensure!(pair(t).await?.0 == names, "the primary has changed");
    Ok(())
}

async fn a_damaged_primary_is_replaced_and_rebuilt(t: &Test) -> Result<()> {
    let ([primary, replica], _) = pair(t).await?;
    let damage = "for file in /data/appendonlydir/*.base.rdb /data/ashlar-replication-v1.json; do echo x > $file; done";
    t.exec(&primary, "redis", &["sh", "-c", damage]).await?;
    t.kill_container(&primary, "redis").await?;
    t.wait_restarted(&primary).await?;
    check(t, "pair", "a failover, and damage to the former primary").await?;
    ensure!(pair(t).await?.0 == [replica, primary], "the replica has not taken over");
    Ok(())
}

#[test]
fn what_clients_make_survives_every_action() {
    Live::concurrent().run(async |t| {
        t.apply(&replication::EXAMPLE.replace("replicas: 3", "replicas: 1")).await?;
        let (store, _) = tokio::try_join!(Store::start(t), t.wait_running("pair"))?;
        store.serve("pair", json!({"method": "datafile"}), None).await?;
        let (_, [primary, replica]) = pair(t).await?;
        for (_, making, ..) in ITEMS {
            run(&primary, making).await?;
        }
        wait_reply(&replica, &[&["ACL", "USERS"]], "former").await?;
        run(&replica, &[&["ACL", "DELUSER", "former"]]).await?;
        check(t, "pair", "they were made").await?;

        commands_are_undone(t).await?;
        an_unsynced_replica_is_never_promoted(t).await?;
        a_damaged_primary_is_replaced_and_rebuilt(t).await?;

        // A restart includes a switchover.
        request(t, "pair", "restart", "Restart", json!({"restart": [{"componentName": "redis"}]})).await?;
        ends(t, "restart", "Succeed", "").await?;
        check(t, "pair", "a restart").await?;

        // The primary's pod is scaled in, and the only pod that stays is a new one.
        let (names, _) = pair(t).await?;
        let mut components = t.get("Cluster", "pair").await?["spec"]["componentSpecs"].take();
        components[0]["replicas"] = json!(1);
        components[0]["offlineInstances"] = json!(names);
        t.set("Cluster", "pair", "/spec/componentSpecs", components).await?;
        for name in &names {
            t.wait_gone("Pod", name).await?;
        }
        check(t, "pair", "scaling out and in").await?;
        replace_pods(t, "pair", &t.list("Pod", "kubeblocks.io/role").await?).await?;
        check(t, "pair", "the restart of a lone pod").await?;

        backup::take(t, "snapshot", "pair-redis", "datafile").await?;
        let annotations = json!({"kubeblocks.io/restore-from-backup": r#"{"redis": {"name": "snapshot"}}"#});
        let mut copy = backup::copy_of(t, "pair", "copy", json!({"metadata": {"annotations": annotations}})).await?;
        copy["spec"]["componentSpecs"][0]["offlineInstances"] = json!([]);
        backup::remove_cluster(t, "pair").await?;
        t.create(copy).await?;
        backup::restored(t, "copy").await?;
        check(t, "copy", "a backup and a restore").await?;
        store.empty().await
    });
}
