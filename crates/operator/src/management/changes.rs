//! The requests that declare and delete each kind of entity.

use std::collections::BTreeSet;

use ashlar_api::topology::{EntityId, EntityKind, QUEUE_TYPE, Table};
use ashlar_planner::broker::{Change, Entity, Failure, Guard, SHA512};
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    client::{Client, path},
    guards,
    reads::{location, properties_key},
};

pub async fn make(client: &Client, change: &Change) -> Result<(), Failure> {
    match change {
        Change::Put(id, entity) => put(client, id, entity).await,
        Change::Delete(id, guards) => delete(client, id, guards).await,
    }
}

async fn put(client: &Client, id: &EntityId, entity: &Entity) -> Result<(), Failure> {
    let (method, path) = match id.kind {
        EntityKind::Binding => (Method::POST, location(id)),
        EntityKind::VhostLimit | EntityKind::UserLimit => (Method::PUT, within(id, &id.name)),
        _ => (Method::PUT, location(id)),
    };
    let body = body(id, entity);
    client.send(method, &path, Some(&body)).await.map(drop).map_err(|failure| match failure {
        Failure::Refused(message) => Failure::Refused(without_secrets(message, &body)),
        failure => failure,
    })
}

fn within(id: &EntityId, name: &str) -> String {
    format!("{}/{}", location(id), path(&[name]))
}

fn body(id: &EntityId, entity: &Entity) -> Value {
    let joined = |tags: &BTreeSet<String>| Vec::from_iter(tags.iter().map(String::as_str)).join(",");
    match entity {
        Entity::Vhost { description, tags, tracing, default_queue_type } => {
            let mut body = json!({"description": description, "tags": joined(tags), "tracing": tracing});
            if let Some(name) = default_queue_type {
                body["default_queue_type"] = name.as_str().into();
            }
            body
        }
        Entity::Limit(value) => json!({"value": value}),
        Entity::User { tags, credential } => {
            let [a, b, c, d, ..] = crate::entropy();
            json!({"tags": joined(tags), "password_hash": credential.hash([a, b, c, d]), "hashing_algorithm": SHA512})
        }
        Entity::Rights { write, read, .. } if id.kind == EntityKind::TopicPermission => {
            json!({"exchange": id.exchange, "write": write, "read": read})
        }
        Entity::Rights { configure, write, read } => json!({"configure": configure, "write": write, "read": read}),
        Entity::Policy { pattern, apply_to, priority, definition } => {
            json!({"pattern": pattern, "apply-to": apply_to, "priority": priority, "definition": definition})
        }
        Entity::Exchange { r#type, durable, auto_delete, arguments } => {
            json!({"type": r#type, "durable": durable, "auto_delete": auto_delete, "arguments": arguments})
        }
        Entity::Queue { r#type, durable, auto_delete, arguments } => {
            let mut body = json!({"durable": durable, "auto_delete": auto_delete, "arguments": arguments});
            if let Some(name) = r#type {
                body["arguments"][QUEUE_TYPE] = name.as_str().into();
            }
            body
        }
        Entity::Binding => {
            let arguments: Table = serde_json::from_str(&id.arguments).unwrap_or_default();
            json!({"routing_key": id.routing_key, "arguments": arguments})
        }
        Entity::Parameter(value) => json!({"value": value}),
    }
}

/// The broker quotes what it refuses, in Erlang's notation, where a password need not look like itself.
fn without_secrets(message: String, body: &Value) -> String {
    let has_uri = ["uri", "src-uri"].iter().any(|name| body["value"].get(name).is_some());
    if has_uri && (message.to_lowercase().contains("uri") || message.contains('@') || message.contains("://")) {
        return "it finds fault with a URI, which is not shown since it may hold a password".into();
    }
    let secrets = [&body["value"]["password"], &body["password_hash"]].into_iter().filter_map(Value::as_str);
    secrets.filter(|secret| !secret.is_empty()).fold(message, |message, secret| message.replace(secret, "********"))
}

async fn delete(client: &Client, id: &EntityId, guards: &[Guard]) -> Result<(), Failure> {
    let conditions = guards::check(client, id, guards).await?;
    let path = match id.kind {
        EntityKind::VhostLimit | EntityKind::UserLimit => within(id, &id.name),
        EntityKind::TopicPermission => within(id, &id.exchange),
        EntityKind::Binding => match properties_key(client, id).await? {
            Some(key) => within(id, &key),
            None => return Ok(()),
        },
        _ if conditions.is_empty() => location(id),
        _ => format!("{}?{}", location(id), conditions.join("&")),
    };
    match client.send(Method::DELETE, &path, None).await {
        Err(Failure::Refused(message)) if !conditions.is_empty() && message.starts_with("400") => {
            Err(Failure::Guarded(message))
        }
        result => result.map(drop),
    }
}
