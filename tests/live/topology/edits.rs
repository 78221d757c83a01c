//! What follows when a spec or a Secret changes.

use anyhow::{Result, ensure};
use ashlar_e2e::eventually;
use serde_json::{Value, json};

use super::broker::{Broker, put_secret};

pub async fn credentials_follow_their_secret(b: &Broker<'_>) -> Result<()> {
    let logs_in = async |user: &str, password: &str| {
        eventually(&format!("{user} to log in"), 60, async || b.client_as(user, password, "/").await.map(drop)).await
    };
    b.create(
        "Permission",
        "staff",
        json!({"vhost": "/", "userReference": {"name": "staff"}, "permissions": {"read": ".*"}}),
    )
    .await?;
    b.create("User", "staff", json!({"importCredentialsSecret": {"name": "staff"}})).await?;
    b.waiting("Permission", "staff", "MissingObject", "Secret").await?;
    put_secret(b.t, "staff", json!({"username": "ann", "password": "one"})).await?;
    logs_in("ann", "one").await?;
    put_secret(b.t, "staff", json!({"password": "two"})).await?;
    logs_in("ann", "two").await?;
    ensure!(b.client_as("ann", "one", "/").await.is_err(), "the old password still works");

    put_secret(b.t, "nameless", json!({"username": "bea\n"})).await?;
    b.edit("User", "staff", json!({"importCredentialsSecret": {"name": "nameless"}})).await?;
    logs_in("bea", &b.t.secret("staff-user-credentials", "password").await?).await?;
    ensure!(b.get("users/ann").await?.is_none(), "the old user is still there");

    put_secret(b.t, "nameless", json!({"passwordHash": ""})).await?;
    b.wait_held("users/bea", |user| user["password_hash"] == "").await?;
    b.t.delete("Secret", "nameless").await?;
    b.remove("User", "staff").await?;
    ensure!(b.get("users/bea").await?.is_none(), "the user has outlived its object");
    b.t.wait_gone("Permission", "staff").await?;

    b.create("User", "nobody", json!({"importCredentialsSecret": {"name": "never"}})).await?;
    let waiting = b.waiting("User", "nobody", "MissingObject", "never").await?;
    ensure!(waiting["metadata"]["finalizers"].is_null(), "a User that never was could not be deleted at once");
    b.remove("User", "nobody").await
}

pub async fn bindings_and_permissions_move(b: &Broker<'_>) -> Result<()> {
    b.declare("Queue", "target", json!({"name": "target"})).await?;
    b.declare(
        "Binding",
        "moving",
        json!({"source": "amq.direct", "destination": "target", "destinationType": "queue", "routingKey": "a+b"}),
    )
    .await?;
    b.edit("Binding", "moving", json!({"routingKey": "c"})).await?;
    let bindings = b.held("bindings/%2F/e/amq.direct/q/target").await?;
    ensure!(bindings[0]["routing_key"] == "c" && bindings[1].is_null(), "{bindings}");

    for user in ["cat", "dog"] {
        b.put(&format!("users/{user}"), json!({"password": "x", "tags": ""})).await?;
    }
    b.declare("Permission", "moving", json!({"vhost": "/", "user": "cat", "permissions": {"read": "x"}})).await?;
    b.edit("Permission", "moving", json!({"user": "dog"})).await?;
    assert_eq!(
        [b.get("permissions/%2F/cat").await?.is_some(), b.get("permissions/%2F/dog").await?.is_some()],
        [false, true]
    );

    b.t.patch("Permission", "moving", json!({"spec": {"user": null, "userReference": {"name": "absent"}}})).await?;
    b.waiting("Permission", "moving", "MissingObject", "absent").await?;
    ensure!(b.get("permissions/%2F/dog").await?.is_none(), "the old right is still in force");

    // The broker answers yes to an argument that it does not know, and keeps the old ones.
    b.declare("Exchange", "tuned", json!({"name": "tuned", "arguments": {"x-own": 1}})).await?;
    b.edit("Exchange", "tuned", json!({"arguments": {"x-own": 2}})).await?;
    assert_eq!(b.held("exchanges/%2F/tuned").await?["arguments"], json!({"x-own": 2}));
    b.declare("Binding", "tuned", json!({"source": "tuned", "destination": "target", "destinationType": "queue"}))
        .await?;
    b.t.patch("Exchange", "tuned", json!({"spec": {"arguments": {"x-own": 3}}})).await?;
    b.waiting("Exchange", "tuned", "BrokerDiffers", "x-own 2, not 3").await.map(drop)
}

pub async fn the_api_server_refuses_what_cannot_change(b: &Broker<'_>) -> Result<()> {
    let refused = |result: Result<()>, words: &str| {
        let error = result.err().map(|error| format!("{error:#}")).unwrap_or_default();
        ensure!(error.contains(words), "expected {words:?}, and got {error:?}");
        Ok(())
    };
    b.declare("Queue", "fixed", json!({"name": "fixed", "durable": true, "arguments": {"x-max-length": 5}})).await?;
    for (field, value) in [
        ("name", json!("other")),
        ("vhost", json!("other")),
        ("type", json!("quorum")),
        ("durable", json!(false)),
        ("autoDelete", json!(true)),
        ("arguments", json!({"x-max-length": 6})),
        ("arguments", json!({"x-expires": 6000})),
        ("arguments", Value::Null),
        ("rabbitmqClusterReference", json!({"name": "other"})),
        ("rabbitmqClusterReference", json!({"namespace": "other"})),
    ] {
        refused(b.t.patch("Queue", "fixed", json!({"spec": {field: value}})).await, "cannot be changed")?;
    }
    b.edit("Queue", "fixed", json!({"autoDelete": false, "deleteIfUnused": true})).await?;
    b.edit("Queue", "fixed", json!({"deleteIfUnused": null})).await?;
    let both = json!({"name": "a", "connectionSecret": {"name": "a"}});
    for (kind, spec, words) in [
        ("Queue", json!({"name": "q", "type": "quorum", "durable": false}), "must be durable"),
        ("Queue", json!({"name": "q", "rabbitmqClusterReference": both}), "exactly one"),
        ("Permission", json!({"vhost": "/", "permissions": {}}), "exactly one"),
        ("Shovel", json!({"name": "s", "uriSecret": {"name": "s"}, "srcProtocol": "amqp10"}), "srcAddress"),
    ] {
        refused(b.create(kind, "refused", spec).await, words)?;
    }
    Ok(())
}
