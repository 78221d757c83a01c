//! Checks whether a deletion would lose something. A guard that the broker cannot confirm does not hold.

use ashlar_api::topology::{EntityId, EntityKind};
use ashlar_planner::broker::{Failure, Guard};
use reqwest::Method;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    client::{Client, path},
    reads::location,
};

/// The counts are up to one tick of the broker's statistics old, and absent before the first.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Counts {
    r#type: String,
    state: String,
    arguments: Value,
    messages: Option<u64>,
    consumers: Option<u64>,
}

#[derive(Deserialize)]
struct Route {
    source: String,
}

/// Returns the conditions that the broker can check again in the same step as the deletion.
pub async fn check(client: &Client, deleted: &EntityId, guards: &[Guard]) -> Result<Vec<&'static str>, Failure> {
    let mut conditions = Vec::new();
    for guard in guards {
        let (Guard::Empty(id) | Guard::Unused(id) | Guard::Unbound(id)) = guard;
        let subject = if id == deleted { "it".into() } else { id.to_string() };
        let require = |holds: bool, fault: &str| {
            if holds { Ok(()) } else { Err(Failure::Guarded(format!("{subject} {fault}"))) }
        };
        match (guard, id.kind) {
            (Guard::Unbound(_), kind) => {
                require(!is_bound(client, id).await?, "has bindings")?;
                if kind == EntityKind::Exchange {
                    conditions.push("if-unused=true");
                }
            }
            (_, EntityKind::Vhost) => {
                let queues = format!("queues/{}?disable_stats=true&columns=name", path(&[&id.vhost]));
                require(client.list::<IgnoredAny>(&queues).await?.next().is_none(), "has queues")?;
            }
            _ => {
                let Some(counts) = counts(client, id).await? else { continue };
                // The broker deletes such a classic queue whatever the conditions, with the messages on its disk.
                let is_down = ["stopped", "crashed", "down"].contains(&counts.state.as_str());
                require(!is_down, "does not run, so the broker cannot tell whether it is empty and unused")?;
                let (count, noun, condition) = match guard {
                    Guard::Empty(_) => (counts.messages, "messages", "if-empty=true"),
                    _ => (counts.consumers, "consumers", "if-unused=true"),
                };
                // The count matters even then: `if-empty` ignores messages that await their acknowledgement.
                let is_atomic = id == deleted && counts.r#type == "classic";
                if is_atomic {
                    conditions.push(condition);
                }
                require(count.unwrap_or(0) == 0, &format!("has {noun}"))?;
                require(count.is_some() || is_atomic, &format!("may have {noun}: the broker does not count them"))?;
                let can_peek = counts.r#type != "stream" && counts.arguments["x-single-active-consumer"] != true;
                if matches!(guard, Guard::Empty(_)) && !is_atomic && can_peek {
                    require(!has_fresh_message(client, id).await?, "has messages")?;
                }
            }
        }
    }
    Ok(conditions)
}

async fn counts(client: &Client, queue: &EntityId) -> Result<Option<Counts>, Failure> {
    let Some(counts) = client.get::<Counts>(&location(queue)).await? else { return Ok(None) };
    // These come straight from the queue, also where statistics are turned off.
    let totals =
        client.get::<Counts>(&format!("{}?disable_stats=true&enable_queue_totals=true", location(queue))).await?;
    let Counts { messages, state, .. } = totals.unwrap_or_default();
    let state = if state.is_empty() { counts.state } else { state };
    Ok(Some(Counts { messages: counts.messages.max(messages), state, ..counts }))
}

/// Looks for a message that came after the last count. The message is requeued, and so marked as redelivered.
async fn has_fresh_message(client: &Client, queue: &EntityId) -> Result<bool, Failure> {
    let peek = json!({"count": 1, "ackmode": "ack_requeue_true", "encoding": "base64", "truncate": 1});
    Ok(client.send(Method::POST, &format!("{}/get", location(queue)), Some(&peek)).await?.trim_ascii() != b"[]")
}

async fn is_bound(client: &Client, id: &EntityId) -> Result<bool, Failure> {
    let lists: &[&str] =
        if id.kind == EntityKind::Queue { &["bindings"] } else { &["bindings/source", "bindings/destination"] };
    for list in lists {
        if client.list::<Route>(&format!("{}/{list}", location(id))).await?.any(|route| !route.source.is_empty()) {
            return Ok(true);
        }
    }
    Ok(false)
}
