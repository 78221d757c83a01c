//! Migrating hash slots, with their keys, from one primary to another.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context as _;
use redis::{FromRedisValue, Value};

use super::{capacity, poll::Answer};
use crate::driver::{
    connection::Connection,
    info::{self, Info},
    server::Server,
};

pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);

const KEYS_PER_COMMAND: usize = 100;
/// The source blocks during a `MIGRATE`, and buffers all of the command's keys.
const BYTES_PER_COMMAND: u64 = 4 << 20;

/// A key's name, and its size in memory.
type Key = (Vec<u8>, u64);

/// Connections to the two primaries of one transfer.
pub struct Migration<'a> {
    server: &'a Server,
    source: &'a Answer,
    target: &'a Answer,
    source_connection: Connection,
    target_connection: Connection,
}

impl<'a> Migration<'a> {
    pub fn new(server: &'a Server, source: &'a Answer, target: &'a Answer) -> Self {
        let source_connection = source.connection(&server.account);
        let target_connection = target.connection(&server.account);
        Self { server, source, target, source_connection, target_connection }
    }

    /// Copies the function libraries that the target lacks. They belong to no slot, and may exist on one shard only.
    pub async fn copy_functions(&self) -> anyhow::Result<()> {
        let present = libraries(&self.target_connection).await?;
        for (name, code) in libraries(&self.source_connection).await? {
            if !present.contains_key(&name) {
                let loading = self.target_connection.run(("FUNCTION", "LOAD", code)).await;
                loading
                    .with_context(|| format!("cannot copy library {name} to shard {}", self.target.node().shard()))?;
            }
        }
        Ok(())
    }

    /// Migrates the slots and assigns them to the target. Returns false if their keys do not fit in its `maxmemory`.
    pub async fn move_slots(&self, slots: &[u16]) -> anyhow::Result<bool> {
        let source = self.source.node();
        let target = self.target.node();
        let owned: Vec<_> = slots.iter().copied().filter(|slot| source.owns(*slot)).collect();
        // A half-migrated slot blocks switchovers, so a migration that is known not to fit is not started.
        if !self.has_capacity(&self.list_keys(&owned).await?).await? {
            return Ok(false);
        }
        set_slots(&self.target_connection, &owned, "IMPORTING", &source.id).await?;
        set_slots(&self.source_connection, &owned, "MIGRATING", &target.id).await?;
        // From here on new keys are created on the target, so a slot that is empty on the source stays empty.
        loop {
            let keys = self.list_keys(&owned).await?;
            if keys.is_empty() {
                break;
            }
            if !self.has_capacity(&keys).await? {
                return Ok(false);
            }
            self.move_keys(&keys).await?;
        }
        anyhow::ensure!(
            self.source_connection.ask::<String>(("INFO", "replication")).await?.contains("role:master"),
            "shard {} failed over while its slots were moving",
            source.shard()
        );
        // The target is told first: if the source gave the slots up and the target then died, no node would own them.
        set_slots(&self.target_connection, &owned, "NODE", &target.id).await?;
        set_slots(&self.source_connection, slots, "NODE", &target.id).await?;
        Ok(true)
    }

    /// Up to `KEYS_PER_COMMAND` keys of each slot that is not empty.
    async fn list_keys(&self, slots: &[u16]) -> anyhow::Result<Vec<Vec<Key>>> {
        let mut listing = redis::pipe();
        let mut measuring = redis::pipe();
        for slot in slots {
            listing.cmd("CLUSTER").arg(("GETKEYSINSLOT", slot, KEYS_PER_COMMAND));
        }
        let mut keys: Vec<Vec<Vec<u8>>> =
            if slots.is_empty() { Vec::new() } else { self.source_connection.send(&listing, RESPONSE_TIMEOUT).await? };
        keys.retain(|keys| !keys.is_empty());
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        for key in keys.iter().flatten() {
            measuring.cmd("MEMORY").arg(("USAGE", key));
        }
        // For a key that a client has deleted meanwhile, the reply is a redirection error.
        let sizes: Vec<redis::RedisResult<Option<u64>>> =
            self.source_connection.send(measuring.ignore_errors(), RESPONSE_TIMEOUT).await?;
        let mut sizes = sizes.into_iter().map(|size| size.ok().flatten().unwrap_or(0));
        Ok(keys.into_iter().map(|keys| keys.into_iter().zip(&mut sizes).collect()).collect())
    }

    async fn has_capacity(&self, keys: &[Vec<Key>]) -> anyhow::Result<bool> {
        let bytes = keys.iter().flatten().map(|(_, bytes)| bytes).sum();
        Ok(bytes == 0
            || capacity::has_capacity(
                &Info::parse(&self.target_connection.ask::<String>(&info::COMMAND).await?),
                bytes,
            ))
    }

    async fn move_keys(&self, keys: &[Vec<Key>]) -> anyhow::Result<()> {
        let account = &self.server.account;
        let password = account.established().context("the server has not started")?;
        let ip = self.target.direct.ip().to_string();
        let port = self.target.direct.port();
        // The source blocks while it waits for the target, so `MIGRATE` must time out before the source is marked as
        // failing.
        let (_, node_timeout): (String, u64) =
            self.source_connection.ask(("CONFIG", "GET", "cluster-node-timeout")).await?;
        // One command at a time, so that the source serves its clients in between.
        for keys in Vec::from_iter(keys.iter().flat_map(|keys| commands(keys))) {
            let mut command = redis::pipe();
            // `REPLACE` is safe: while a key is on the source, clients use that copy.
            command.cmd("MIGRATE").arg((&ip, port, "", 0, node_timeout / 4 * 3, "REPLACE"));
            command.arg(("AUTH2", &account.user, &password, "KEYS", keys));
            let moving = self.source_connection.send::<()>(&command, RESPONSE_TIMEOUT).await;
            moving.context("cannot move keys; a very large one may need a higher cluster-node-timeout")?;
        }
        Ok(())
    }
}

/// Splits the keys of one slot into commands of a bounded size.
fn commands(keys: &[Key]) -> Vec<Vec<&[u8]>> {
    let mut commands = Vec::<Vec<&[u8]>>::new();
    let mut total = 0;
    for (key, bytes) in keys {
        total += bytes;
        match commands.last_mut().filter(|_| total <= BYTES_PER_COMMAND) {
            Some(command) => command.push(key),
            None => {
                commands.push(vec![key]);
                total = *bytes;
            }
        }
    }
    commands
}

/// The code of each function library, by name.
async fn libraries(connection: &Connection) -> anyhow::Result<BTreeMap<String, Vec<u8>>> {
    let listed: Vec<BTreeMap<String, Value>> = connection.ask(("FUNCTION", "LIST", "WITHCODE")).await?;
    let read = |mut fields: BTreeMap<String, Value>| {
        let name = String::from_redis_value(fields.remove("library_name")?).ok()?;
        Some((name, Vec::from_redis_value(fields.remove("library_code")?).ok()?))
    };
    listed.into_iter().map(read).collect::<Option<_>>().context("cannot understand the list of functions")
}

async fn set_slots(connection: &Connection, slots: &[u16], state: &str, id: &str) -> anyhow::Result<()> {
    if slots.is_empty() {
        return Ok(());
    }
    let mut commands = redis::pipe();
    for slot in slots {
        commands.cmd("CLUSTER").arg(("SETSLOT", slot, state, id));
    }
    connection.send(&commands, RESPONSE_TIMEOUT).await.with_context(|| format!("cannot set slots to {state}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_keys_move_in_commands_of_their_own() {
        let keys = [1, 2, 9, 1, 3, 1].map(|mebibytes: u64| (vec![b'k'], mebibytes << 20));
        assert_eq!(Vec::from_iter(commands(&keys).iter().map(Vec::len)), [2, 1, 2, 1]);
    }
}
