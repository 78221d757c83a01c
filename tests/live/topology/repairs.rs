//! The repair of drift, the reasons for waits, the operator's log, and the deletion of the namespace.

use std::{collections::BTreeSet, time::Instant};

use anyhow::{Result, ensure};
use ashlar_e2e::{Test, eventually, name};
use serde_json::{Value, json};

use super::broker::{Broker, put_secret};

pub async fn drift_is_repaired(b: &Broker<'_>) -> Result<()> {
    put_secret(b.t, "drift", json!({"username": "drift", "password": "right"})).await?;
    b.declare("Vhost", "drift", json!({"name": "drift"})).await?;
    b.declare("User", "drift", json!({"importCredentialsSecret": {"name": "drift"}})).await?;
    b.declare("Permission", "drift", json!({"vhost": "drift", "user": "drift", "permissions": {"read": ".*"}})).await?;
    b.declare(
        "Policy",
        "drift",
        json!({"name": "p", "vhost": "drift", "pattern": "x", "definition": {"max-length": 1}}),
    )
    .await?;
    for queue in ["gone", "changed", "full"] {
        b.declare("Queue", queue, json!({"name": queue, "vhost": "drift", "type": "classic"})).await?;
    }
    b.declare(
        "Binding",
        "drift",
        json!({"vhost": "drift", "source": "amq.fanout", "destination": "gone", "destinationType": "queue"}),
    )
    .await?;
    b.put("queues/drift/by-hand", json!({"durable": true})).await?;

    // Pausing keeps the operator from finding the two queues half changed.
    let pause = async |value: Value| {
        for queue in ["full", "changed"] {
            b.t.patch("Queue", queue, json!({"metadata": {"annotations": {"ashlar.dev/paused": value}}})).await?;
        }
        anyhow::Ok(())
    };
    pause(json!("true")).await?;
    b.delete("queues/drift/changed").await?;
    b.waiting("Queue", "changed", "Paused", "paused").await?;
    b.delete("queues/drift/full").await?;
    for queue in ["changed", "full"] {
        b.put(&format!("queues/drift/{queue}"), json!({"durable": true, "arguments": {"x-max-length": 9}})).await?;
    }
    let client = b.client("drift").await?;
    client.publish("", "full", "precious").await?;
    pause(Value::Null).await?;

    let started = Instant::now();
    b.delete("queues/drift/gone").await?;
    b.put("users/drift", json!({"password": "wrong", "tags": "administrator"})).await?;
    b.delete("permissions/drift/drift").await?;
    b.put("policies/drift/p", json!({"pattern": "y", "definition": {"max-length": 2}})).await?;
    b.wait_held("bindings/drift/e/amq.fanout/q/gone", |bindings| !bindings[0].is_null()).await?;
    b.wait_held("policies/drift/p", |policy| policy["pattern"] == "x").await?;
    b.wait_held("queues/drift/changed", |queue| queue["arguments"]["x-max-length"].is_null()).await?;
    eventually("the user to log in", 60, async || b.client_as("drift", "right", "drift").await.map(drop)).await?;
    println!("drift was repaired after {:.1?}", started.elapsed());

    assert_eq!(b.held("users/drift").await?["tags"], json!([]));
    b.waiting("Queue", "full", "BrokerDiffers", "x-max-length").await?;
    client.expect("full", "precious").await?;
    b.held("queues/drift/by-hand").await.map(drop)
}

/// `expected` is the reason, the object's kind and its name. Returns the kinds on the way there.
pub async fn expect_root(t: &Test, subject: &str, expected: [&str; 3]) -> Result<Value> {
    eventually(&format!("`why {subject}` to name {expected:?}"), 60, async || {
        let output = t.ashlar(&["why", subject, "-n", &t.namespace, "-o", "json"]).await?;
        let said: Value = output.stdout.parse()?;
        let cause = &said["cause"];
        ensure!(
            !output.status.success()
                && [&cause["reason"], &cause["object"]["kind"], &cause["object"]["name"]] == expected,
            "{said}"
        );
        Ok(said["chain"].as_array().into_iter().flatten().map(|link| link["kind"].clone()).collect())
    })
    .await
}

pub async fn waits_are_explained(b: &Broker<'_>) -> Result<()> {
    b.create(
        "Binding",
        "late",
        json!({"vhost": "late", "source": "amq.topic", "destination": "late", "destinationType": "queue"}),
    )
    .await?;
    expect_root(b.t, "binding/late", ["MissingObject", "vhost", "\"late\""]).await?;
    b.create("Queue", "late", json!({"name": "late", "vhost": "late", "arguments": {"x-max-length": "many"}})).await?;
    b.declare("Vhost", "late", json!({"name": "late"})).await?;
    let chain = expect_root(b.t, "bindings/late", ["BrokerRefused", "queue", r#""late" in vhost "late""#]).await?;
    assert_eq!(chain, json!(["Binding", "Queue", "queue"]));
    let series =
        format!(r#"ashlar_topology_waits{{namespace="{}",kind="Binding",reason="MissingObject"}}"#, b.t.namespace);
    ensure!(b.t.operator_metrics().await?.contains(&series), "there is no {series}");
    b.remove("Queue", "late").await?;
    b.declare("Queue", "late", json!({"name": "late", "vhost": "late"})).await?;
    b.ready("Binding", "late").await?;
    let said = b.t.ashlar(&["why", "Binding/late", "-n", &b.t.namespace]).await?.success()?;
    ensure!(said.ends_with("is Ready, and waits for nothing.\n"), "{said}");

    b.create("User", "root", json!({"importCredentialsSecret": {"name": "broker-rabbitmq-account-root"}})).await?;
    b.waiting("User", "root", "Conflict", "lock itself out").await?;
    b.remove("User", "root").await?;
    b.create("Permission", "root", json!({"vhost": "/", "user": "root", "permissions": {"read": ".*"}})).await?;
    b.waiting("Permission", "root", "Conflict", "lock itself out").await?;
    let vault = json!({"endpoints": "a:5672", "secretBackend": {"vault": {"secretPath": "secret/data/a"}}});
    b.create("SchemaReplication", "vault", vault).await?;
    b.waiting("SchemaReplication", "vault", "VaultUnreachable", "VAULT_ADDR").await.map(drop)
}

pub async fn log_lines_name_their_kind(t: &Test) -> Result<()> {
    let log = t.operator_log().await?;
    let mut kinds = BTreeSet::new();
    for line in log.lines().filter(|line| line.contains(&t.namespace) && line.contains(r#""rabbitmq.com""#)) {
        let line: Value = line.parse()?;
        let [kind, message] =
            ["controllerKind", "message"].map(|field| line[field].as_str().unwrap_or_default().to_owned());
        ensure!(line["controller"] == kind.to_lowercase() && line["level"] != "ERROR", "{line}");
        // The lines about changes in the broker say what was changed.
        let noun =
            message.strip_prefix("declare ").and_then(|rest| rest.split(' ').next()).map(|noun| noun.replace('-', ""));
        let own = if kind == "SchemaReplication" { "globalparameter".into() } else { kind.to_lowercase() };
        ensure!(noun.is_none_or(|noun| noun.starts_with(&own)), "{line}");
        kinds.insert(kind);
    }
    ensure!(kinds.iter().eq(ashlar_e2e::TOPOLOGY_KINDS), "only {kinds:?} have logged");
    let password = t.secret("broker-rabbitmq-account-root", "password").await?;
    let events = t.list("Event", "").await?;
    ensure!(!log.contains(&password) && !json!(events).to_string().contains(&password), "the password is in the open");
    Ok(())
}

pub async fn the_namespace_goes_although_the_login_went_first(t: &Test) -> Result<()> {
    t.delete("Secret", "broker-rabbitmq-account-root").await?;
    t.delete("Namespace", &t.namespace).await?;
    eventually("the topology objects to go", 120, async || {
        for kind in ashlar_e2e::TOPOLOGY_KINDS {
            let left = t.list(kind, "").await?;
            ensure!(left.is_empty(), "{kind} {} is {}", name(&left[0]), left[0]["status"]);
        }
        Ok(())
    })
    .await?;
    t.wait_gone("Namespace", &t.namespace).await
}
