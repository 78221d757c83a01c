//! What applications get from each kind.

use anyhow::{Context, Result, ensure};
use ashlar_e2e::eventually;
use serde_json::{Value, json};

use super::broker::{Broker, encode, put_secret};

pub async fn a_user_publishes_where_it_may(b: &Broker<'_>) -> Result<()> {
    b.t.up(super::EXAMPLE.replace("metadata:", "metadata:\n  namespace: __NS__").as_str(), "120").await?.success()?;
    let (user, password) = (
        b.t.secret("shop-user-credentials", "username").await?,
        b.t.secret("shop-user-credentials", "password").await?,
    );
    let client = async |vhost| b.client_as(&user, &password, vhost).await;
    client("shop").await?.publish("events", "order.new", "one").await?;
    client("shop").await?.expect("orders", "one").await?;
    ensure!(client("/").await.is_err(), "the user got into another vhost");
    ensure!(client("shop").await?.publish("amq.topic", "order.new", "two").await.is_err(), "it used another exchange");

    let rights = json!({"exchange": "events", "write": r"^order\.", "read": ".*"});
    b.declare(
        "TopicPermission",
        "shop",
        json!({"vhost": "shop", "userReference": {"name": "shop"}, "permissions": rights}),
    )
    .await?;
    client("shop").await?.publish("events", "order.paid", "three").await?;
    ensure!(client("shop").await?.publish("events", "refund", "four").await.is_err(), "it used another routing key");
    client("shop").await?.expect("orders", "three").await?;
    b.remove("TopicPermission", "shop").await?;
    client("shop").await?.publish("events", "refund", "five").await
}

pub async fn links_move_messages(b: &Broker<'_>) -> Result<()> {
    let uri = |vhost: &str| format!("amqp://root:{}@localhost/{vhost}", b.login[1]);
    // Each comes before what it needs.
    b.create(
        "Shovel",
        "mover",
        json!({"name": "mover", "vhost": "up", "srcQueue": "out", "destQueue": "in", "uriSecret": {"name": "uris"}}),
    )
    .await?;
    let settings = json!({"name": "origin", "vhost": "down", "uriSecret": {"name": "uris"}, "ackMode": "on-confirm", "messageTTL": 60_000, "prefetch-count": 5, "reconnectDelay": 1});
    b.create("Federation", "origin", settings).await?;
    let definition = json!({"federation-upstream": "origin"});
    b.create("Policy", "federate", json!({"name": "federate", "vhost": "down", "pattern": "^news$", "applyTo": "exchanges", "definition": definition})).await?;
    b.create(
        "Binding",
        "news",
        json!({"vhost": "down", "source": "news", "destination": "news", "destinationType": "queue"}),
    )
    .await?;
    for (vhost, queue) in [("up", "out"), ("up", "batch"), ("down", "in"), ("down", "news")] {
        b.create("Queue", queue, json!({"name": queue, "vhost": vhost})).await?;
    }
    for vhost in ["up", "down"] {
        b.create("Exchange", vhost, json!({"name": "news", "vhost": vhost, "type": "fanout", "durable": true})).await?;
        b.declare("Vhost", vhost, json!({"name": vhost})).await?;
    }
    b.waiting("Shovel", "mover", "MissingObject", "uris").await?;
    for queue in ["out", "batch", "in"] {
        b.ready("Queue", queue).await?;
    }
    put_secret(b.t, "uris", json!({"uri": uri("up"), "srcUri": uri("up"), "destUri": "http://root:hunter2@localhost"}))
        .await?;
    let refused = b.waiting("Shovel", "mover", "BrokerRefused", "URI").await?;
    ensure!(!refused.to_string().contains("hunter2") && !b.t.operator_log().await?.contains("hunter2"), "{refused}");
    put_secret(b.t, "uris", json!({"destUri": format!("{}\n", uri("down"))})).await?;
    for (kind, name) in
        [("Shovel", "mover"), ("Federation", "origin"), ("Policy", "federate"), ("Binding", "news"), ("Exchange", "up")]
    {
        b.ready(kind, name).await?;
    }
    let upstream = b.held("parameters/federation-upstream/down/origin").await?;
    ensure!(upstream["value"]["message-ttl"] == 60_000 && upstream["value"]["prefetch-count"] == 5, "{upstream}");

    let up = b.client("up").await?;
    let down = b.client("down").await?;
    up.publish("", "out", "shovelled").await?;
    down.expect("in", "shovelled").await?;
    eventually("the federation to pass a message on", 90, async || {
        up.publish("news", "", "federated").await?;
        down.take("news").await?.context("none has come")
    })
    .await?;

    up.publish("", "batch", "first").await?;
    let once = json!({"name": "once", "vhost": "up", "srcQueue": "batch", "destQueue": "in", "srcDeleteAfter": "1", "uriSecret": {"name": "uris"}});
    b.declare("Shovel", "once", once).await?;
    down.expect("in", "first").await?;
    b.t.wait_for("Shovel", "once", 90, |it| it["status"]["conditions"].to_string().contains("Finished")).await?;
    ensure!(b.get("parameters/shovel/up/once").await?.is_none(), "the shovel that had finished is back");

    b.t.delete("Secret", "uris").await?;
    b.remove("Shovel", "mover").await?;
    ensure!(b.get("parameters/shovel/up/mover").await?.is_none(), "the shovel has outlived its object");
    Ok(())
}

pub async fn a_super_stream_routes_by_key(b: &Broker<'_>) -> Result<()> {
    b.declare("SuperStream", "sales", json!({"name": "sales", "partitions": 2, "routingKeys": ["eu", "us"]})).await?;
    let grown = b.edit("SuperStream", "sales", json!({"partitions": 3, "routingKeys": ["eu", "us", "asia"]})).await?;
    assert_eq!(grown["status"]["partitions"], json!(["sales-eu", "sales-us", "sales-asia"]));
    for key in ["eu", "us", "asia"] {
        b.client("/").await?.publish("sales", key, &format!("for {key}")).await?;
    }
    for key in ["eu", "us", "asia"] {
        assert_eq!(b.client("/").await?.first(&format!("sales-{key}")).await?, format!("for {key}"));
    }
    assert_eq!(b.held("bindings/%2F/e/sales/q/sales-asia").await?[0]["arguments"]["x-stream-partition-order"], 2);
    for spec in [json!({"partitions": 2}), json!({"routingKeys": ["us", "eu", "asia"]})] {
        ensure!(b.t.patch("SuperStream", "sales", json!({"spec": spec})).await.is_err(), "{spec} was accepted");
    }
    Ok(())
}

/// Only a commercial RabbitMQ acts on the schema replication parameter, so this shows no more than that it is set.
pub async fn settings_arrive(b: &Broker<'_>) -> Result<()> {
    put_secret(b.t, "upstream", json!({"username": "sync", "password": "one", "endpoints": "a:5672, b:5672"})).await?;
    b.declare("SchemaReplication", "sync", json!({"upstreamSecret": {"name": "upstream"}})).await?;
    let parameter = "global-parameters/schema_definition_sync_upstream";
    assert_eq!(
        b.held(parameter).await?["value"],
        json!({"username": "sync", "password": "one", "endpoints": ["a:5672", "b:5672"]})
    );
    put_secret(b.t, "upstream", json!({"password": "two"})).await?;
    b.wait_held(parameter, |it| it["value"]["password"] == "two").await?;

    let vhost = json!({"name": "tight", "tags": ["a", "b"], "defaultQueueType": "quorum", "limits": {"queues": 1, "connections": 5}});
    b.declare("Vhost", "tight", vhost).await?;
    b.declare(
        "OperatorPolicy",
        "cap",
        json!({"name": "cap", "vhost": "tight", "pattern": ".*", "definition": {"max-length": 7}}),
    )
    .await?;
    b.declare("Queue", "only", json!({"name": "only", "vhost": "tight"})).await?;
    b.wait_held("queues/tight/only", |it| {
        it["type"] == "quorum" && it["effective_policy_definition"]["max-length"] == 7
    })
    .await?;
    b.create("Queue", "extra", json!({"name": "extra", "vhost": "tight"})).await?;
    b.waiting("Queue", "extra", "BrokerRefused", "limit").await?;
    b.edit("Vhost", "tight", json!({"limits": {"queues": null}, "tags": []})).await?;
    assert_eq!(b.held("vhost-limits/tight").await?[0]["value"], json!({"max-connections": 5}));
    b.ready("Queue", "extra").await.map(drop)
}

pub async fn odd_names_come_and_go(b: &Broker<'_>) -> Result<()> {
    let odd = "a/b+c%41 ü?#~";
    put_secret(b.t, "odd", json!({"username": odd, "password": "p@ss &$'\" ö"})).await?;
    let name = encode(odd);
    let all = json!({"configure": ".*", "write": ".*", "read": ".*"});
    let binding = |arguments: Value| json!({"vhost": odd, "source": odd, "destination": odd, "destinationType": "queue", "routingKey": odd, "arguments": arguments});
    let bindings = format!("bindings/{name}/e/{name}/q/{name}");
    let things = [
        ("Vhost", json!({"name": odd}), format!("vhosts/{name}")),
        (
            "User",
            json!({"importCredentialsSecret": {"name": "odd"}, "limits": {"channels": 9}}),
            format!("users/{name}"),
        ),
        ("Permission", json!({"vhost": odd, "user": odd, "permissions": all}), format!("permissions/{name}/{name}")),
        (
            "Policy",
            json!({"name": odd, "vhost": odd, "pattern": "x", "definition": {"expires": 9000}}),
            format!("policies/{name}/{name}"),
        ),
        ("Exchange", json!({"name": odd, "vhost": odd}), format!("exchanges/{name}/{name}")),
        ("Queue", json!({"name": odd, "vhost": odd}), format!("queues/{name}/{name}")),
    ];
    for (kind, spec, path) in &things {
        b.declare(kind, "odd", spec.clone()).await?;
        b.held(path).await?;
    }
    b.declare("Binding", "odd", binding(json!({}))).await?;
    b.declare("Binding", "odder", binding(json!({"z": [1, true], "a": {"b": "ü", "c": {}}}))).await?;
    let client = b.client_as(odd, "p@ss &$'\" ö", odd).await?;
    client.publish(odd, odd, "found").await?;
    client.expect(odd, "found").await?;

    b.remove("Binding", "odd").await?;
    let left = b.held(&bindings).await?;
    ensure!(left[0]["arguments"]["a"]["b"] == "ü" && left[1].is_null(), "{left}");
    b.remove("Binding", "odder").await?;
    assert_eq!(b.held(&bindings).await?, json!([]));
    for (kind, _, path) in things.iter().rev() {
        b.remove(kind, "odd").await?;
        ensure!(b.get(path).await?.is_none(), "{path} is still there");
    }
    Ok(())
}
