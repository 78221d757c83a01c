//! Moving slots, with their keys, from one primary to another.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context as _;
use redis::{FromRedisValue, Value};

use super::{room, survey::Answer};
use crate::driver::{
    info::{self, Info},
    link::Link,
    server::Server,
};

pub const ANSWER_TIME: Duration = Duration::from_secs(60);

const KEYS_PER_COMMAND: usize = 100;
/// The source serves nobody during a command, and buffers all of it.
const BYTES_PER_COMMAND: u64 = 4 << 20;

/// A key, and the memory that it takes.
type Key = (Vec<u8>, u64);

pub struct Mover<'a> {
    server: &'a Server,
    source: &'a Answer,
    target: &'a Answer,
    source_link: Link,
    target_link: Link,
}

impl<'a> Mover<'a> {
    pub fn new(server: &'a Server, source: &'a Answer, target: &'a Answer) -> Self {
        let source_link = source.link(&server.account);
        let target_link = target.link(&server.account);
        Self { server, source, target, source_link, target_link }
    }

    /// Functions belong to no slot, and may have been loaded on one shard only. The target keeps those that it has.
    pub async fn copy_functions(&self) -> anyhow::Result<()> {
        let present = libraries(&self.target_link).await?;
        for (name, code) in libraries(&self.source_link).await? {
            if !present.contains_key(&name) {
                let loading = self.target_link.run(("FUNCTION", "LOAD", code)).await;
                loading
                    .with_context(|| format!("cannot copy library {name} to shard {}", self.target.node().shard()))?;
            }
        }
        Ok(())
    }

    /// False if the target has no room for their keys.
    pub async fn move_slots(&self, slots: &[u16]) -> anyhow::Result<bool> {
        let source = self.source.node();
        let target = self.target.node();
        let owned: Vec<_> = slots.iter().copied().filter(|slot| source.owns(*slot)).collect();
        // A slot that is half moved holds up switchovers, so none is begun that is known not to fit.
        if !self.has_room(&self.list_keys(&owned).await?).await? {
            return Ok(false);
        }
        set_slots(&self.target_link, &owned, "IMPORTING", &source.id).await?;
        set_slots(&self.source_link, &owned, "MIGRATING", &target.id).await?;
        // From here on new keys are made on the target, so a slot that is empty on the source stays so.
        while let Some(keys) = Some(self.list_keys(&owned).await?).filter(|keys| !keys.is_empty()) {
            if !self.has_room(&keys).await? {
                return Ok(false);
            }
            self.move_keys(&keys).await?;
        }
        anyhow::ensure!(
            self.source_link.ask::<String>(("INFO", "replication")).await?.contains("role:master"),
            "shard {} failed over while its slots were moving",
            source.shard()
        );
        // The target first: if the source let go and the target then died, nobody would own the slots.
        set_slots(&self.target_link, &owned, "NODE", &target.id).await?;
        set_slots(&self.source_link, slots, "NODE", &target.id).await?;
        Ok(true)
    }

    /// Some keys of each slot that has any.
    async fn list_keys(&self, slots: &[u16]) -> anyhow::Result<Vec<Vec<Key>>> {
        let mut listing = redis::pipe();
        let mut measuring = redis::pipe();
        for slot in slots {
            listing.cmd("CLUSTER").arg(("GETKEYSINSLOT", slot, KEYS_PER_COMMAND));
        }
        let mut keys: Vec<Vec<Vec<u8>>> =
            if slots.is_empty() { Vec::new() } else { self.source_link.send(&listing, ANSWER_TIME).await? };
        keys.retain(|keys| !keys.is_empty());
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        for key in keys.iter().flatten() {
            measuring.cmd("MEMORY").arg(("USAGE", key));
        }
        // A key that a client has deleted meanwhile is answered with a redirection.
        let sizes: Vec<redis::RedisResult<Option<u64>>> =
            self.source_link.send(measuring.ignore_errors(), ANSWER_TIME).await?;
        let mut sizes = sizes.into_iter().map(|size| size.ok().flatten().unwrap_or(0));
        Ok(keys.into_iter().map(|keys| keys.into_iter().zip(&mut sizes).collect()).collect())
    }

    async fn has_room(&self, keys: &[Vec<Key>]) -> anyhow::Result<bool> {
        let bytes = keys.iter().flatten().map(|(_, bytes)| bytes).sum();
        Ok(bytes == 0 || room::has_room(&Info::parse(&self.target_link.ask::<String>(&info::COMMAND).await?), bytes))
    }

    async fn move_keys(&self, keys: &[Vec<Key>]) -> anyhow::Result<()> {
        let account = &self.server.account;
        let password = account.established().context("the server has not started")?;
        let ip = self.target.direct.ip().to_string();
        let port = self.target.direct.port();
        // The source answers no node while it waits for a silent target, and must not be taken for dead.
        let (_, node_timeout): (String, u64) = self.source_link.ask(("CONFIG", "GET", "cluster-node-timeout")).await?;
        // One command at a time, so that the source serves its clients in between.
        for keys in Vec::from_iter(keys.iter().flat_map(|keys| commands(keys))) {
            let mut command = redis::pipe();
            // While a key is on the source, that copy is the one that clients use.
            command.cmd("MIGRATE").arg((&ip, port, "", 0, node_timeout / 4 * 3, "REPLACE"));
            command.arg(("AUTH2", &account.user, &password, "KEYS", keys));
            let moving = self.source_link.send::<()>(&command, ANSWER_TIME).await;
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

/// The code of each library of functions, by its name.
async fn libraries(link: &Link) -> anyhow::Result<BTreeMap<String, Vec<u8>>> {
    let listed: Vec<BTreeMap<String, Value>> = link.ask(("FUNCTION", "LIST", "WITHCODE")).await?;
    let read = |mut fields: BTreeMap<String, Value>| {
        let name = String::from_redis_value(fields.remove("library_name")?).ok()?;
        Some((name, Vec::from_redis_value(fields.remove("library_code")?).ok()?))
    };
    listed.into_iter().map(read).collect::<Option<_>>().context("cannot understand the list of functions")
}

async fn set_slots(link: &Link, slots: &[u16], state: &str, id: &str) -> anyhow::Result<()> {
    if slots.is_empty() {
        return Ok(());
    }
    let mut commands = redis::pipe();
    for slot in slots {
        commands.cmd("CLUSTER").arg(("SETSLOT", slot, state, id));
    }
    link.send(&commands, ANSWER_TIME).await.with_context(|| format!("cannot set slots to {state}"))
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
