//! Resharding: moving hash slots between shards while clients keep writing.
//!
//! A call works for a few seconds and stops between two batches, so nothing is left running when the operator dies
//! or the spec changes again.

use std::{collections::BTreeMap, time::Duration};

use ashlar_protocol::Outcome;
use tokio::time::Instant;

use super::{
    balance::{self, Transfer},
    capacity,
    migration::{Migration, RESPONSE_TIMEOUT},
    poll::{Answer, Poll, expected_pods},
    view::{Node, SLOTS},
};
use crate::driver::{
    awaiting_answers,
    connection::Connection,
    server::{POLL_INTERVAL, Server},
};

/// The client name that serves as the resharding lock. Agents of every release must use the same.
const LOCK_NAME: &str = "ashlar-mover";
/// How long one call keeps starting new batches.
const WORK_TIME: Duration = Duration::from_secs(8);
/// Enough for a call and its last batch. A pod that is stopping then still has time to switch over.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(11);

/// Each change of slots makes every node write `nodes.conf` to disk, so they are changed many at a time.
const SLOTS_PER_BATCH: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Add,
    Remove,
}

/// Does the next part of adding or removing a shard. Succeeds once no slot is left to move.
pub async fn reshard(server: &Server, shard: &str, change: Change) -> anyhow::Result<Outcome> {
    let Some(_lock) = lock(server).await? else { return Ok(Outcome::NotYet("another pod is moving slots".into())) };
    let poll = Poll::take(server, expected_pods(&server.context)).await;
    let primaries = match settled_primaries(&poll) {
        Ok(primaries) => primaries,
        Err(reason) => return Ok(Outcome::NotYet(reason.to_string())),
    };
    let nodes: Vec<_> = primaries.iter().map(|answer| answer.node()).collect();
    let Some((subject, node)) = nodes.iter().enumerate().find(|(_, node)| node.shard() == shard) else {
        return Ok(Outcome::NotYet(format!("shard {shard} is not yet among this pod's vars")));
    };
    let remembered = || poll.answers.iter().flat_map(|answer| answer.view.nodes());
    let mut transfers = balance::unfinished(&nodes, |id| remembered().find(|node| node.id == id).map(Node::shard));
    let is_resumed = !transfers.is_empty();
    if !is_resumed {
        clear_open_slots(server, &primaries).await?;
        transfers = match change {
            Change::Add => balance::fill(&nodes, subject),
            Change::Remove => balance::drain(&nodes, subject),
        };
    }
    if transfers.is_empty() {
        anyhow::ensure!(change == Change::Add || !node.serves_slots(), "no other shard can take the slots of {shard}");
        // If both sides fail over during a migration, keys can remain in a slot that the shard does not own.
        anyhow::ensure!(
            change == Change::Add || primaries[subject].info.keys == 0,
            "shard {shard} has no slots, but still has keys; `redis-cli --cluster fix` moves them to their owners"
        );
        return Ok(Outcome::Succeeded(String::new()));
    }
    // A new migration starts only if all of it fits. An interrupted one continues for as long as its keys fit.
    if !is_resumed && let Some(reason) = find_capacity_shortage(server, &primaries, &transfers).await? {
        return Ok(Outcome::NotYet(reason));
    }
    let began = Instant::now();
    let mut left = transfers.iter().map(|transfer| transfer.slots.len()).sum::<usize>();
    for Transfer { from, to, slots } in transfers {
        let migration = Migration::new(server, primaries[from], primaries[to]);
        migration.copy_functions().await?;
        for batch in slots.chunks(SLOTS_PER_BATCH) {
            if began.elapsed() >= WORK_TIME || server.context.is_stopping() {
                return Ok(Outcome::NotYet(format!("moving slots: {left} to go")));
            }
            if !migration.move_slots(batch).await? {
                return Ok(Outcome::NotYet(capacity::shortage_message(nodes[from].shard(), nodes[to].shard())));
            }
            left -= batch.len();
        }
    }
    Ok(Outcome::NotYet("waiting for every node to learn where the slots are".into()))
}

async fn find_capacity_shortage(
    server: &Server,
    primaries: &[&Answer],
    transfers: &[Transfer],
) -> anyhow::Result<Option<String>> {
    let mut incoming = BTreeMap::<usize, u64>::new();
    for Transfer { from, to, slots } in transfers {
        let source = primaries[*from];
        let target = primaries[*to];
        let mut counting = redis::pipe();
        for slot in slots {
            counting.cmd("CLUSTER").arg(("COUNTKEYSINSLOT", slot));
        }
        let counts: Vec<u64> = source.connection(&server.account).send(&counting, RESPONSE_TIMEOUT).await?;
        let bytes = incoming.entry(*to).or_default();
        *bytes += capacity::estimate(&source.info, counts.iter().sum());
        if !capacity::has_capacity(&target.info, *bytes) {
            return Ok(Some(capacity::shortage_message(source.node().shard(), target.node().shard())));
        }
    }
    Ok(None)
}

/// Takes the resharding lock, because the operator may call another pod while an earlier call still runs.
///
/// The lock is a named connection to every node, and cannot be taken if a node already has one. It is released with
/// the connections, however the call ends.
async fn lock(server: &Server) -> anyhow::Result<Option<Vec<Connection>>> {
    let mut connections = Vec::new();
    for answer in Poll::take(server, expected_pods(&server.context)).await.answers {
        let connection = answer.connection(&server.account);
        if !try_lock(&connection).await? {
            return Ok(None);
        }
        connections.push(connection);
    }
    Ok(Some(connections))
}

/// Names the connection. Returns false if another connection to that node has the name too.
async fn try_lock(connection: &Connection) -> anyhow::Result<bool> {
    let mut commands = redis::pipe();
    commands.cmd("CLIENT").arg(("SETNAME", LOCK_NAME)).ignore().cmd("CLIENT").arg(("LIST", "TYPE", "normal"));
    let (clients,): (String,) = connection.send(&commands, RESPONSE_TIMEOUT).await?;
    Ok(clients.matches(&format!(" name={LOCK_NAME} ")).count() <= 1)
}

/// Waits for a running resharding call to end, and blocks the next while the returned connection is open.
pub async fn pause(server: &Server) -> Connection {
    let connection = Connection::new(&server.context.pod().ip, server.listening.client, &server.account);
    let ended = async {
        while try_lock(&connection).await.is_ok_and(|is_alone| !is_alone) {
            tokio::time::sleep(5 * POLL_INTERVAL).await;
        }
    };
    let _ = tokio::time::timeout(PAUSE_TIMEOUT, ended).await;
    connection
}

/// The primary of each shard, once all nodes agree on them and on their slots.
fn settled_primaries(poll: &Poll) -> anyhow::Result<Vec<&Answer>> {
    let mut primaries = Vec::new();
    for shard in poll.shards() {
        match poll.shard_primary(shard) {
            Some(primary) => primaries.push(primary),
            None if poll.all_pods_answered(shard) => anyhow::bail!("shard {shard} has no primary"),
            None => anyhow::bail!(awaiting_answers(&poll.unresponsive).message),
        }
    }
    let agrees = |answer: &Answer, primary: &Node| {
        let seen = answer.view.node(&primary.id);
        seen.is_some_and(|seen| seen.replica_of.is_none() && !seen.failing && seen.slots == primary.slots)
    };
    let served: usize = primaries.iter().map(|primary| primary.node().slot_count()).sum();
    let agreed = poll.answers.iter().all(|answer| primaries.iter().all(|primary| agrees(answer, primary.node())));
    if served != usize::from(SLOTS) || !agreed {
        anyhow::bail!("waiting for every node to learn where the slots are");
    }
    Ok(primaries)
}

/// Clears `MIGRATING` and `IMPORTING` marks whose other side is gone, since they would block every switchover.
async fn clear_open_slots(server: &Server, primaries: &[&Answer]) -> anyhow::Result<()> {
    for primary in primaries {
        let node = primary.node();
        let connection = primary.connection(&server.account);
        for slot in node.migrating.iter().map(|(slot, _)| slot).chain(&node.importing) {
            connection.run(("CLUSTER", "SETSLOT", slot, "STABLE")).await?;
        }
    }
    Ok(())
}
