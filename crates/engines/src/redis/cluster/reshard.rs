//! Moving slots and their keys between shards while clients go on writing.
//!
//! A call works for a few seconds and stops between two batches, so nothing is left running when the operator dies
//! or changes its mind.

use std::time::Duration;

use anyhow::Context as _;
use ashlar_protocol::Outcome;
use tokio::time::Instant;

use super::{
    balance::{self, Transfer},
    survey::{Answer, Survey, roster},
    view::{Node, SLOTS},
};
use crate::redis::{link::Link, server::Server, unanswered};

const LOCK_NAME: &str = "ashlar-mover";
const WORK_TIME: Duration = Duration::from_secs(8);

/// Each change of slots makes every node write `nodes.conf` to disk, so they are changed many at a time.
const SLOTS_PER_BATCH: usize = 64;
const KEYS_PER_COMMAND: usize = 100;

/// How long the source, which serves nobody meanwhile, waits for a silent target.
const MIGRATE_MILLIS: u32 = 10_000;
const ANSWER_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Add,
    Remove,
}

pub async fn reshard(server: &Server, shard: &str, change: Change) -> anyhow::Result<Outcome> {
    let Some(_lock) = lock(server).await? else { return Ok(Outcome::NotYet("another pod is moving slots".into())) };
    let survey = Survey::take(server, roster(&server.context)).await;
    let primaries = match settled_primaries(&survey) {
        Ok(primaries) => primaries,
        Err(reason) => return Ok(Outcome::NotYet(reason)),
    };
    let nodes: Vec<_> = primaries.iter().map(|answer| answer.node()).collect();
    let Some((subject, node)) = nodes.iter().enumerate().find(|(_, node)| node.shard() == shard) else {
        return Ok(Outcome::NotYet(format!("shard {shard} is not yet among this pod's vars")));
    };
    let remembered = || survey.answers.iter().flat_map(|answer| answer.view.nodes());
    let mut transfers = balance::unfinished(&nodes, |id| remembered().find(|node| node.id == id).map(Node::shard));
    if transfers.is_empty() {
        clear_marks(server, &primaries).await?;
        transfers = match change {
            Change::Add => balance::fill(&nodes, subject),
            Change::Remove => balance::drain(&nodes, subject),
        };
    }
    if transfers.is_empty() {
        anyhow::ensure!(change == Change::Add || !node.serves(), "no other shard can take the slots of {shard}");
        return Ok(Outcome::Succeeded(String::new()));
    }
    let (began, mut left) = (Instant::now(), transfers.iter().map(|transfer| transfer.slots.len()).sum::<usize>());
    for Transfer { from, to, slots } in transfers {
        let mover = Mover::new(server, primaries[from], primaries[to]);
        if change == Change::Add && !node.serves() {
            mover.copy_functions().await?;
        }
        for batch in slots.chunks(SLOTS_PER_BATCH) {
            if began.elapsed() >= WORK_TIME || server.context.is_stopping() {
                return Ok(Outcome::NotYet(format!("moving slots: {left} to go")));
            }
            mover.move_slots(batch).await?;
            left -= batch.len();
        }
    }
    Ok(Outcome::NotYet("waiting for every node to learn where the slots are".into()))
}

/// The operator may ask another pod while an earlier call still runs. So a mover holds a named connection to every
/// node, and gives way to any older one. The lock ends with the connections, however the call ends.
async fn lock(server: &Server) -> anyhow::Result<Option<Vec<Link>>> {
    let mut links = Vec::new();
    for answer in Survey::take(server, roster(&server.context)).await.answers {
        let (link, mut commands) = (answer.link(&server.account), redis::pipe());
        commands.cmd("CLIENT").arg(("SETNAME", LOCK_NAME)).ignore().cmd("CLIENT").arg(("LIST", "TYPE", "normal"));
        let (clients,): (String,) = link.send(&commands, ANSWER_TIME).await?;
        if clients.matches(&format!(" name={LOCK_NAME} ")).count() > 1 {
            return Ok(None);
        }
        links.push(link);
    }
    Ok(Some(links))
}

/// The primary of each shard, once all nodes agree on them and on their slots.
fn settled_primaries(survey: &Survey) -> Result<Vec<&Answer>, String> {
    let leader = |shard| {
        survey.leader(shard).ok_or_else(|| match survey.is_whole(shard) {
            true => format!("shard {shard} has no primary"),
            false => unanswered(&survey.silent).message,
        })
    };
    let primaries: Vec<_> = survey.shards().into_iter().map(leader).collect::<Result<_, _>>()?;
    let agrees = |answer: &Answer, primary: &Node| {
        let seen = answer.view.node(&primary.id);
        seen.is_some_and(|seen| seen.follows.is_none() && !seen.failing && seen.slots == primary.slots)
    };
    let served: usize = primaries.iter().map(|primary| primary.node().slot_count()).sum();
    let agreed = survey.answers.iter().all(|answer| primaries.iter().all(|primary| agrees(answer, primary.node())));
    if served != usize::from(SLOTS) || !agreed {
        return Err("waiting for every node to learn where the slots are".into());
    }
    Ok(primaries)
}

/// Marks that belong to no move, because the other side is gone, would hold up every switchover.
async fn clear_marks(server: &Server, primaries: &[&Answer]) -> anyhow::Result<()> {
    for primary in primaries {
        let (node, link) = (primary.node(), primary.link(&server.account));
        for slot in node.migrating.iter().map(|(slot, _)| slot).chain(&node.importing) {
            link.run(("CLUSTER", "SETSLOT", slot, "STABLE")).await?;
        }
    }
    Ok(())
}

struct Mover<'a> {
    server: &'a Server,
    source: &'a Answer,
    target: &'a Answer,
    source_link: Link,
    target_link: Link,
}

impl<'a> Mover<'a> {
    fn new(server: &'a Server, source: &'a Answer, target: &'a Answer) -> Self {
        let (source_link, target_link) = (source.link(&server.account), target.link(&server.account));
        Self { server, source, target, source_link, target_link }
    }

    /// Functions belong to no slot, and clients expect them on every shard.
    async fn copy_functions(&self) -> anyhow::Result<()> {
        let functions: Vec<u8> = self.source_link.ask(("FUNCTION", "DUMP")).await?;
        self.target_link.run(("FUNCTION", "RESTORE", functions, "REPLACE")).await
    }

    async fn move_slots(&self, slots: &[u16]) -> anyhow::Result<()> {
        let (source, target) = (self.source.node(), self.target.node());
        let owned: Vec<_> = slots.iter().copied().filter(|slot| source.owns(*slot)).collect();
        set_slots(&self.target_link, &owned, "IMPORTING", &source.id).await?;
        set_slots(&self.source_link, &owned, "MIGRATING", &target.id).await?;
        // From here on new keys are made on the target, so a slot that is empty on the source stays so.
        while self.move_some_keys(&owned).await? {}
        anyhow::ensure!(
            self.source_link.ask::<String>(("INFO", "replication")).await?.contains("role:master"),
            "shard {} failed over while its slots were moving",
            source.shard()
        );
        // The target first: if the source let go and the target then died, nobody would own the slots.
        set_slots(&self.target_link, &owned, "NODE", &target.id).await?;
        set_slots(&self.source_link, slots, "NODE", &target.id).await
    }

    /// False once the slots are empty on the source.
    async fn move_some_keys(&self, slots: &[u16]) -> anyhow::Result<bool> {
        if slots.is_empty() {
            return Ok(false);
        }
        let mut listing = redis::pipe();
        for slot in slots {
            listing.cmd("CLUSTER").arg(("GETKEYSINSLOT", slot, KEYS_PER_COMMAND));
        }
        let mut keys: Vec<Vec<Vec<u8>>> = self.source_link.send(&listing, ANSWER_TIME).await?;
        keys.retain(|keys| !keys.is_empty());
        let account = &self.server.account;
        let password = account.established().context("the server has not started")?;
        let (ip, port) = (self.target.direct.ip().to_string(), self.target.direct.port());
        // One command at a time, so that the source serves its clients in between.
        for keys in &keys {
            let mut command = redis::pipe();
            // While a key is on the source, that copy is the one that clients use.
            command.cmd("MIGRATE").arg((&ip, port, "", 0, MIGRATE_MILLIS, "REPLACE"));
            command.arg(("AUTH2", &account.user, &password, "KEYS", keys));
            self.source_link.send::<()>(&command, ANSWER_TIME).await.context("cannot move keys")?;
        }
        Ok(!keys.is_empty())
    }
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
