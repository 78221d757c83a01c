//! Moving slots and their keys between shards while clients go on writing.
//!
//! A call works for a few seconds and stops between two batches, so nothing is left running when the operator dies
//! or changes its mind.

use std::{collections::BTreeMap, time::Duration};

use ashlar_protocol::Outcome;
use tokio::time::Instant;

use super::{
    balance::{self, Transfer},
    mover::{ANSWER_TIME, Mover},
    room,
    survey::{Answer, Survey, roster},
    view::{Node, SLOTS},
};
use crate::driver::{
    link::Link,
    server::{MOMENT, Server},
    unanswered,
};

const LOCK_NAME: &str = "ashlar-mover";
const WORK_TIME: Duration = Duration::from_secs(8);
/// Enough for a call and its last batch. A pod that is stopping then still has time to hand over.
const PAUSE_TIME: Duration = Duration::from_secs(11);

/// Each change of slots makes every node write `nodes.conf` to disk, so they are changed many at a time.
const SLOTS_PER_BATCH: usize = 64;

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
    let is_resumed = !transfers.is_empty();
    if !is_resumed {
        clear_marks(server, &primaries).await?;
        transfers = match change {
            Change::Add => balance::fill(&nodes, subject),
            Change::Remove => balance::drain(&nodes, subject),
        };
    }
    if transfers.is_empty() {
        anyhow::ensure!(change == Change::Add || !node.serves(), "no other shard can take the slots of {shard}");
        // A move that failovers on both sides have cut short leaves keys in a slot that the shard does not own.
        anyhow::ensure!(
            change == Change::Add || primaries[subject].info.keys == 0,
            "shard {shard} has no slots, but still has keys; `redis-cli --cluster fix` moves them to their owners"
        );
        return Ok(Outcome::Succeeded(String::new()));
    }
    // Nothing moves unless all of it fits. Slots that are half moved are finished as far as each key fits.
    if !is_resumed && let Some(reason) = find_lack_of_room(server, &primaries, &transfers).await? {
        return Ok(Outcome::NotYet(reason));
    }
    let began = Instant::now();
    let mut left = transfers.iter().map(|transfer| transfer.slots.len()).sum::<usize>();
    for Transfer { from, to, slots } in transfers {
        let mover = Mover::new(server, primaries[from], primaries[to]);
        mover.copy_functions().await?;
        for batch in slots.chunks(SLOTS_PER_BATCH) {
            if began.elapsed() >= WORK_TIME || server.context.is_stopping() {
                return Ok(Outcome::NotYet(format!("moving slots: {left} to go")));
            }
            if !mover.move_slots(batch).await? {
                return Ok(Outcome::NotYet(room::lack_of_room(nodes[from].shard(), nodes[to].shard())));
            }
            left -= batch.len();
        }
    }
    Ok(Outcome::NotYet("waiting for every node to learn where the slots are".into()))
}

async fn find_lack_of_room(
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
        let counts: Vec<u64> = source.link(&server.account).send(&counting, ANSWER_TIME).await?;
        let bytes = incoming.entry(*to).or_default();
        *bytes += room::estimate(&source.info, counts.iter().sum());
        if !room::has_room(&target.info, *bytes) {
            return Ok(Some(room::lack_of_room(source.node().shard(), target.node().shard())));
        }
    }
    Ok(None)
}

/// The operator may ask another pod while an earlier call still runs. So a mover holds a named connection to every
/// node, and gives way to any older one. The lock ends with the connections, however the call ends.
async fn lock(server: &Server) -> anyhow::Result<Option<Vec<Link>>> {
    let mut links = Vec::new();
    for answer in Survey::take(server, roster(&server.context)).await.answers {
        let link = answer.link(&server.account);
        if !claim(&link).await? {
            return Ok(None);
        }
        links.push(link);
    }
    Ok(Some(links))
}

/// Names the connection. False if another to that node has the name too.
async fn claim(link: &Link) -> anyhow::Result<bool> {
    let mut commands = redis::pipe();
    commands.cmd("CLIENT").arg(("SETNAME", LOCK_NAME)).ignore().cmd("CLIENT").arg(("LIST", "TYPE", "normal"));
    let (clients,): (String,) = link.send(&commands, ANSWER_TIME).await?;
    Ok(clients.matches(&format!(" name={LOCK_NAME} ")).count() <= 1)
}

/// Waits for a running call to end, and keeps the next from starting for as long as the result is held.
pub async fn pause(server: &Server) -> Link {
    let link = Link::new(&server.context.pod().ip, server.listening.client, &server.account);
    let ended = async {
        while claim(&link).await.is_ok_and(|is_alone| !is_alone) {
            tokio::time::sleep(5 * MOMENT).await;
        }
    };
    let _ = tokio::time::timeout(PAUSE_TIME, ended).await;
    link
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
        let node = primary.node();
        let link = primary.link(&server.account);
        for slot in node.migrating.iter().map(|(slot, _)| slot).chain(&node.importing) {
            link.run(("CLUSTER", "SETSLOT", slot, "STABLE")).await?;
        }
    }
    Ok(())
}
