//! Notices about objects and settings that clients have made, and that a failover or a backup does not protect.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::Postgres;

/// The search for unlogged relations is rare, because it lists the files of every database.
const UNLOGGED_PERIOD: Duration = Duration::from_secs(60);
const MAX_NAMES: usize = 5;

const TABLESPACES: &str = "SELECT spcname AS name FROM pg_tablespace WHERE spcname NOT LIKE 'pg\\_%' ORDER BY 1";
const DETACHED_SUBSCRIPTIONS: &str = "SELECT subname AS name FROM pg_subscription WHERE subslotname IS NULL ORDER BY 1";
/// Such a subscription confirms a change to its publisher before any standby has it.
const ASYNCHRONOUS_SUBSCRIPTIONS: &str = "SELECT subname AS name FROM pg_subscription WHERE subenabled \
    AND subsynccommit IN ('off', 'local', 'false', 'no', '0') AND current_setting('synchronous_standby_names') <> '' ORDER BY 1";

#[derive(Default)]
pub struct Notices {
    /// The notices of the last maintenance.
    pub current: Vec<String>,
    /// The name and the notice of each slot that the last promotion lost.
    pub lost_slots: Vec<(String, String)>,
    unlogged: Option<(Instant, Vec<String>)>,
}

#[derive(serde::Deserialize)]
struct Named {
    name: String,
}

/// The first few names, for a message.
pub fn listed(names: &[String]) -> String {
    let more = if names.len() > MAX_NAMES { " and more" } else { "" };
    format!("{}{more}", names[..names.len().min(MAX_NAMES)].join(", "))
}

/// `text` with the names in place of `NAMES`, or None if there are no names.
fn notice_for(names: &[String], text: &str) -> Option<String> {
    (!names.is_empty()).then(|| text.replace("NAMES", &listed(names)))
}

impl Postgres {
    async fn names(&self, query: &str) -> Result<Vec<String>> {
        Ok(self.session.rows::<Named>(query).await?.into_iter().map(|row| row.name).collect())
    }

    pub async fn primary_notices(&self) -> Result<Vec<String>> {
        let known =
            self.notices.with(|notices| notices.unlogged.clone()).filter(|(time, _)| time.elapsed() < UNLOGGED_PERIOD);
        let (time, unlogged) = match known {
            Some(known) => known,
            None => (Instant::now(), self.unlogged(false).await?),
        };
        self.notices.with(|notices| notices.unlogged = Some((time, unlogged.clone())));
        let mut lost = self.notices.with(|notices| notices.lost_slots.clone());
        let existing = self.slots().await?;
        if !lost.is_empty() {
            lost.retain(|(name, _)| existing.iter().all(|slot| slot.name != *name));
            self.notices.with(|notices| notices.lost_slots.clone_from(&lost));
        }
        let invalid = existing.iter().filter(|slot| slot.is_lost && !slot.is_ashlars()).map(|slot| slot.name.clone());
        let notices = [
            notice_for(
                &Vec::from_iter(invalid),
                "Replication slot NAMES can no longer be read, as when it falls behind by more than max_slot_wal_keep_size. \
                 Drop the slot, and give its consumer a new copy of the data.",
            ),
            notice_for(
                &Vec::from_iter(self.overrides().into_keys()),
                "ALTER SYSTEM has set NAMES on every pod. To keep a setting in the manifest, use `ashlar configure`.",
            ),
            notice_for(
                &unlogged,
                "UNLOGGED data is in no replica or backup, a failover empties it, and a switchover waits for it: NAMES. \
                 ALTER TABLE ... SET LOGGED protects it.",
            ),
            notice_for(
                &self.names(TABLESPACES).await?,
                "Backups fail while tablespace NAMES exists. Move its tables with ALTER TABLE ALL IN TABLESPACE, and drop it.",
            ),
            notice_for(
                &self.names(DETACHED_SUBSCRIPTIONS).await?,
                "Subscription NAMES is off and has no slot, as after a restore. Once no other database reads its slot, run \
                 ALTER SUBSCRIPTION ... SET (slot_name = ...) and ALTER SUBSCRIPTION ... ENABLE.",
            ),
            notice_for(
                &self.names(ASYNCHRONOUS_SUBSCRIPTIONS).await?,
                "A failover can lose the last rows of subscription NAMES. ALTER SUBSCRIPTION ... SET (synchronous_commit = on) \
                 protects them.",
            ),
        ];
        Ok(notices.into_iter().flatten().chain(lost.into_iter().map(|(_, notice)| notice)).collect())
    }

    /// Whoever has paused replay may be reading from the replica, so only an election resumes it.
    pub async fn replica_notices(&self) -> Result<Vec<String>> {
        let is_paused = self.session.is_true("pg_is_wal_replay_paused()").await?;
        let pod = &self.context.pod().name;
        Ok(Vec::from_iter(
            is_paused.then(|| format!("Replay is paused on {pod}. Run SELECT pg_wal_replay_resume() there.")),
        ))
    }
}
