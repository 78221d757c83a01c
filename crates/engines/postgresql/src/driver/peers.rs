//! What the WAL does not carry to a replica: slots and `ALTER SYSTEM`. Each replica fetches them from the primary's
//! agent, and the primary asks its replicas about them before a switchover.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use ashlar_agent::output;
use ashlar_engine_kit::driver::waiting;
use ashlar_engine_replication::driver::{Engine, Upstream, ask};
use ashlar_protocol::Waiting;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{process::Command, time::Instant};

use super::{
    Postgres,
    logical::{self, Files, SlotLoss},
    notices::listed,
    overrides,
    session::as_json,
    slots::{self, Slot},
    unlogged::DATABASES_WITH_ROWS,
};

const MAX_FILE_BYTES: usize = 1 << 20;
/// The agent keeps only so much of a program's output.
const MAX_FILE_BYTES_BY_PSQL: usize = 48 << 10;
const PSQL_TIME: Duration = Duration::from_secs(5);
const CHECKPOINT_ATTEMPTS: usize = 12;
/// A question that fails sooner was refused, as by an older agent, and did not time out.
const REFUSAL_TIME: Duration = Duration::from_secs(4);
/// Each fetch by `psql` starts two processes, so it is rare while the primary has no slot.
const PSQL_PERIOD_AT_REST: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Question {
    /// From a replica, for the primary's [`Unreplicated`]. The primary keeps the address.
    Unreplicated {
        #[serde(rename = "copy")]
        data_id: String,
        address: String,
    },
    /// From the primary, for the slots that a promotion would lose. The replica fetches them first.
    Losses,
    /// From a replica that is about to be backed up, for a checkpoint.
    Checkpoint,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Unreplicated {
    slots: Vec<Slot>,
    files: Files,
    /// The text of `postgresql.auto.conf`, in hexadecimal, since the database may have any encoding.
    overrides: Option<String>,
    /// The databases with unlogged rows. Only a primary with an older agent is asked for them.
    #[serde(skip_serializing)]
    unlogged: Vec<String>,
    #[serde(skip)]
    is_from_older_agent: bool,
}

/// The query for an [`Unreplicated`]. On a replica it returns no row.
fn query(max_bytes: usize, unlogged: &str) -> String {
    format!(
        "SELECT json_build_object('slots', ({}), 'files', ({}), 'unlogged', ({unlogged}), \
         'overrides', encode(pg_read_binary_file('{file}', 0, (pg_stat_file('{file}', true)).size, true), 'hex')) \
         WHERE NOT pg_is_in_recovery()",
        as_json(slots::QUERY),
        logical::files_query(max_bytes),
        file = overrides::FILE,
    )
}

fn parse(text: &str) -> Result<Unreplicated> {
    serde_json::from_str(text).ok().context("the primary has not told its slots")
}

/// A primary with an older agent would switch over and lose these, so its replicas hold up the rolling update.
pub fn unavailable_reason(unlogged: &[String], losses: &[String]) -> Option<Waiting> {
    if !unlogged.is_empty() {
        return Some(waiting(
            format!("the primary has UNLOGGED rows in database {}, which a switchover would empty", listed(unlogged)),
            "Keep them with ALTER TABLE ... SET LOGGED, or give them up with TRUNCATE or by deleting the primary's pod.",
        ));
    }
    (!losses.is_empty()).then(|| {
        waiting(
            format!("a switchover would lose {}", losses.join(", and ")),
            "Let the slot's consumer catch up, or give the slot up by dropping it or by deleting the primary's pod.",
        )
    })
}

impl Unreplicated {
    /// The slot that the primary keeps for this pod. An older agent keeps none.
    pub fn slot_of(&self, pod: &str) -> Option<String> {
        Some(slots::name_for_pod(pod)).filter(|name| self.slots.iter().any(|slot| slot.name == *name && !slot.is_lost))
    }
}

impl Postgres {
    pub async fn answer_peer(&self, question: Value) -> Result<Value> {
        match serde_json::from_value(question)? {
            Question::Unreplicated { data_id, address } => {
                self.replicas.with(|replicas| {
                    replicas.retain(|_, known| *known != address);
                    replicas.insert(data_id, address);
                });
                let [text] = self.session.row(&query(MAX_FILE_BYTES, "json_build_array()")).await?;
                Ok(json!(parse(&text)?))
            }
            Question::Losses => Ok(json!(self.losses().await?)),
            Question::Checkpoint => Ok(json!(self.session.connect().await?.run("CHECKPOINT").await?)),
        }
    }

    /// A checkpoint may take longer than a question, and goes on meanwhile. A failure only makes the backup larger.
    pub async fn request_checkpoint(&self, primary: &str) {
        for _ in 0..CHECKPOINT_ATTEMPTS {
            let began = Instant::now();
            let answer = ask::<()>(&self.context, primary, &Question::Checkpoint).await;
            if answer.is_ok() || began.elapsed() < REFUSAL_TIME {
                return;
            }
        }
    }

    pub async fn fetch(&self, upstream: &Upstream) -> Result<Unreplicated> {
        let question =
            Question::Unreplicated { data_id: upstream.data_id.clone(), address: self.context.pod().ip.clone() };
        let state = match ask(&self.context, &upstream.address, &question).await {
            Err(error) if format!("{error:#}").contains("unknown variant") => self.fetch_by_psql(upstream).await?,
            answer => answer?,
        };
        self.unlogged_on_older_primary.set(state.unlogged.clone());
        Ok(state)
    }

    /// The primary still has an older agent, and the switchover that replaces it must lose nothing.
    async fn fetch_by_psql(&self, upstream: &Upstream) -> Result<Unreplicated> {
        let source = format!("{} application_name=ashlar-slots options='-c search_path='", self.connection(upstream));
        let mut command = Command::new("psql");
        command.args(["-XAtqw", "--dbname", &source, "--command", &query(MAX_FILE_BYTES_BY_PSQL, DATABASES_WITH_ROWS)]);
        let printed = output(command.env("PGPASSWORD", &upstream.password), PSQL_TIME).await;
        let state = printed.and_then(|printed| printed.checked()).and_then(|text| parse(&text));
        let has_slots = state.as_ref().map_or(!self.slot_record().names.is_empty(), |state| !state.slots.is_empty());
        self.next_fetch_at.set((!has_slots).then(|| Instant::now() + PSQL_PERIOD_AT_REST));
        state.map(|state| Unreplicated { is_from_older_agent: true, ..state })
    }

    /// A replica may be promoted as soon as it has connected, so it fetches the primary's slots first.
    pub async fn start_replicating(&self, upstream: &Upstream) -> Result<()> {
        let _guard = self.sync_lock.lock().await;
        self.next_fetch_at.set(None);
        let state = self.fetch(upstream).await.ok();
        let slot = state.as_ref().and_then(|state| state.slot_of(&self.context.pod().name));
        self.reload(|settings| {
            settings.upstream = Some(upstream.clone());
            settings.slot = slot;
        })
        .await?;
        if let Some(state) = state {
            // The next maintenance reports any failure.
            let _ = self.apply_unreplicated(upstream, &state).await;
        }
        Ok(())
    }

    /// Fetches and applies the primary's slots and overrides. A primary that does not answer is no error here, since
    /// the state of the link reports it.
    pub async fn sync_with_primary(&self) -> Result<()> {
        let _guard = self.sync_lock.lock().await;
        let is_due = self.next_fetch_at.get().is_none_or(|time| time <= Instant::now());
        let Some(upstream) = self.settings.get().upstream.filter(|_| is_due) else { return Ok(()) };
        let Ok(state) = self.fetch(&upstream).await else { return Ok(()) };
        self.apply_unreplicated(&upstream, &state).await
    }

    async fn apply_unreplicated(&self, upstream: &Upstream, state: &Unreplicated) -> Result<()> {
        // The replica may have been detached, or have begun a clone, during the fetch.
        let is_current = self.settings.get().upstream.is_some_and(|current| current.address == upstream.address);
        if !is_current || !self.server.has_answered() {
            return Ok(());
        }
        let pod = &self.context.pod().name;
        let existing = self.slots().await?;
        let client_slots = || state.slots.iter().filter(|slot| !slot.is_ashlars());
        let mut names = self.slot_record().names;
        names.retain(|name| existing.iter().any(|slot| slot.name == *name));
        names.extend(client_slots().map(|slot| slot.name.clone()));
        names.sort();
        names.dedup();
        let logical = client_slots().filter(|slot| slot.is_logical && slot.is_usable()).cloned().collect();
        self.record_slots(names.clone(), logical, state.files.clone())?;

        let text = hex::decode(state.overrides.as_deref().unwrap_or_default())?;
        self.reconcile_overrides(overrides::parse(&String::from_utf8_lossy(&text)))?;
        self.reload(|settings| settings.slot = state.slot_of(pod)).await?;
        let losses = if state.is_from_older_agent { self.losses_of(state).await? } else { Vec::new() };
        self.losses_with_older_primary.set(losses);
        self.run_slot_steps(slots::on_replica(&state.slots, &slots::name_for_pod(pod), &names, &existing)).await
    }

    async fn losses(&self) -> Result<Vec<String>> {
        let _guard = self.sync_lock.lock().await;
        let upstream = self.settings.get().upstream.context("it follows no primary")?;
        let state = self.fetch(&upstream).await?;
        self.apply_unreplicated(&upstream, &state).await?;
        self.losses_of(&state).await
    }

    /// The slots that a promotion would lose. They must be in the slot record already.
    async fn losses_of(&self, state: &Unreplicated) -> Result<Vec<String>> {
        let record = self.slot_record();
        // A replica receives the rest of the WAL before it is promoted.
        let capacity = self.slot_capacity(&record, u64::MAX).await?;
        let physical = state.slots.iter().filter(|slot| !slot.is_ashlars() && !slot.is_logical && slot.is_usable());
        let behind = physical.filter(|slot| slot.restart.is_some_and(|restart| !capacity.wal.contains(&restart)));
        let behind = behind.map(|slot| (slot.name.as_str(), SlotLoss::MissingWal));
        let refused = record.states(&capacity).into_iter().filter_map(|(name, state)| Some((name, state.err()?)));
        let pod = &self.context.pod().name;
        Ok(behind
            .chain(refused)
            .map(|(name, cause)| format!("replication slot {name} on {pod}, since {cause}"))
            .collect())
    }

    /// Has the replicas fetch what the WAL does not carry, and fails if one of them would lose a slot.
    pub async fn prepare_replicas(&self) -> Result<()> {
        let addresses = self.replicas.get();
        let question = async |data_id: String| {
            let address = addresses.get(&data_id).context("its agent is older, or has only just started")?;
            ask::<Vec<String>>(&self.context, address, &Question::Losses).await
        };
        let answers = join_all(self.connected_standbys().await?.into_iter().map(question)).await;
        let slots = self.slots().await?;
        let names = Vec::from_iter(
            slots.iter().filter(|slot| !slot.is_ashlars() && slot.is_usable()).map(|slot| slot.name.as_str()),
        );
        if names.is_empty() {
            return Ok(());
        }
        for answer in answers {
            let losses = answer.with_context(|| format!("a replica may lose replication slot {}", names.join(", ")))?;
            if !losses.is_empty() {
                bail!("it would lose {}. Let the slot's consumer catch up, or drop the slot", losses.join(", and "));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_is_unavailable_while_an_older_primary_would_lose_something() {
        let databases = ["shop".to_owned()];
        let losses = ["replication slot feed".to_owned()];
        assert!(unavailable_reason(&databases, &[]).unwrap().message.contains("UNLOGGED rows in database shop"));
        assert!(unavailable_reason(&[], &losses).unwrap().message.contains("would lose replication slot feed"));
        assert!(unavailable_reason(&[], &[]).is_none());
    }
}
