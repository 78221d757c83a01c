//! Physical replication slots. The primary has one for each replica and one for the archive. Each replica keeps a copy
//! of every slot, so that the WAL is still retained after a promotion. `max_slot_wal_keep_size` caps them all.

use anyhow::{Context as _, Result};
use ashlar_engine_kit::driver::disk_space;
use postgres_protocol::escape::escape_literal;
use serde::{Deserialize, Serialize};

use super::{Postgres, number};

const POD_PREFIX: &str = "ashlar_pod_";
const ARCHIVE: &str = "ashlar_archive";
/// On a replica, this slot retains the WAL for the primary's logical slots.
const LOGICAL: &str = "ashlar_logical";
const MAX_NAME_BYTES: usize = 63;
/// How much WAL may be written until a checkpoint removes segments, and from which LSN it is kept without any slot.
const WAL_SPACE: &str = "SELECT pg_size_bytes(current_setting('max_wal_size')), \
    greatest(0, pg_current_wal_flush_lsn() - '0/0' - pg_size_bytes(current_setting('wal_keep_size')))";

/// Reads newer columns through `to_jsonb`, since not every version has them.
pub const QUERY: &str = "SELECT slot_name AS name, slot_type = 'logical' AS \"isLogical\", active AS \"isActive\", \
    (restart_lsn - '0/0')::bigint AS restart, (confirmed_flush_lsn - '0/0')::bigint AS confirmed, \
    coalesce(wal_status = 'lost', false) OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL AS \"isLost\", \
    coalesce(to_jsonb(s) ->> 'synced' = 'true', false) AS \"isSynced\" \
    FROM pg_replication_slots s WHERE NOT temporary ORDER BY 1";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Slot {
    pub name: String,
    pub is_logical: bool,
    pub is_active: bool,
    /// The LSN from which the slot retains WAL. None for a slot that has not been used yet.
    pub restart: Option<u64>,
    /// The LSN that the consumer of a logical slot has confirmed.
    pub confirmed: Option<u64>,
    pub is_lost: bool,
    /// The server copies it by itself, because of `sync_replication_slots`.
    pub is_synced: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Drop(String),
    /// With whether the slot retains WAL at once, and not only from its first use.
    Create(String, bool),
    Advance(String, u64),
}

/// The name of a pod's slot. A long name loses its beginning, since the end tells pods apart.
pub fn name_for_pod(pod: &str) -> String {
    let name = pod.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    format!("{POD_PREFIX}{}", &name[name.len().saturating_sub(MAX_NAME_BYTES - POD_PREFIX.len())..])
}

impl Slot {
    /// Whether the driver made this slot, and not a client.
    pub fn is_ashlars(&self) -> bool {
        self.name.starts_with(POD_PREFIX) || [ARCHIVE, LOGICAL].contains(&self.name.as_str())
    }

    /// A logical slot has no position while it is being created.
    pub fn is_usable(&self) -> bool {
        !self.is_lost && (!self.is_logical || self.confirmed.is_some())
    }
}

/// `desired` has the names of the slots, each with whether a new slot retains WAL at once.
fn on_primary(desired: &[(String, bool)], existing: &[Slot]) -> Vec<Step> {
    let is_spare = |slot: &&Slot| {
        slot.is_ashlars() && !slot.is_active && (slot.is_lost || desired.iter().all(|(name, _)| *name != slot.name))
    };
    let exists = |name: &str| existing.iter().any(|slot| slot.name == name && !is_spare(&slot));
    let missing = desired.iter().filter(|(name, _)| !exists(name));
    let drops = existing.iter().filter(is_spare).map(|slot| Step::Drop(slot.name.clone()));
    drops.chain(missing.map(|(name, reserves)| Step::Create(name.clone(), *reserves))).collect()
}

/// Advances the slots of replicas that are down, and of an archive whose store is down, to the LSN `horizon`.
fn release_wal(existing: &[Slot], horizon: u64) -> Vec<Step> {
    let is_behind =
        |slot: &&Slot| slot.is_ashlars() && !slot.is_active && slot.restart.is_some_and(|restart| restart < horizon);
    existing.iter().filter(is_behind).map(|slot| Step::Advance(slot.name.clone(), horizon)).collect()
}

/// `copied` names the slots that are or were the primary's. Any other was made on this replica by a client, and stays.
pub fn on_replica(primary: &[Slot], own: &str, copied: &[String], existing: &[Slot]) -> Vec<Step> {
    let usable = || primary.iter().filter(|slot| slot.is_usable());
    let physical = usable().filter(|slot| !slot.is_logical && slot.name != own && slot.name != LOGICAL);
    let logical = usable().filter(|slot| slot.is_logical).filter_map(|slot| slot.restart).min();
    let desired = physical.map(|slot| (slot.name.as_str(), slot.restart));
    let desired = Vec::from_iter(desired.chain(logical.map(|restart| (LOGICAL, Some(restart)))));

    let is_valid = |slot: &Slot| {
        let matches =
            |(name, restart): &(&str, Option<u64>)| *name == slot.name && restart.is_some() == slot.restart.is_some();
        !slot.is_lost && !slot.is_logical && desired.iter().any(matches)
    };
    let is_managed =
        |slot: &Slot| (slot.is_ashlars() || copied.contains(&slot.name)) && !slot.is_active && !slot.is_synced;
    let spare = existing.iter().filter(|slot| is_managed(slot) && !is_valid(slot));
    let mut steps = Vec::from_iter(spare.map(|slot| Step::Drop(slot.name.clone())));
    for &(name, restart) in &desired {
        match existing.iter().find(|slot| slot.name == name) {
            Some(slot) if !is_managed(slot) => {}
            Some(slot) if is_valid(slot) => {
                if let Some(to) = restart
                    && restart > slot.restart
                {
                    steps.push(Step::Advance(name.into(), to));
                }
            }
            _ => steps.push(Step::Create(name.into(), restart.is_some())),
        }
    }
    steps
}

impl Step {
    fn statement(&self) -> String {
        let (Self::Drop(name) | Self::Create(name, _) | Self::Advance(name, _)) = self;
        let name = escape_literal(name);
        let found = format!("FROM pg_replication_slots WHERE slot_name = {name}");
        match self {
            Self::Drop(_) => format!("SELECT pg_drop_replication_slot(slot_name) {found} AND NOT active"),
            Self::Create(_, reserves) => {
                format!(
                    "SELECT pg_create_physical_replication_slot({name}, {reserves}) WHERE NOT EXISTS (SELECT {found})"
                )
            }
            // A slot moves neither back nor past the end of the WAL.
            Self::Advance(_, to) => format!(
                "SELECT pg_replication_slot_advance(slot_name, goal) FROM (SELECT slot_name, restart_lsn, \
                 least('0/0'::pg_lsn + {to}, CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() END) AS goal \
                 {found} AND NOT active AND wal_status <> 'lost') s WHERE restart_lsn < goal"
            ),
        }
    }
}

impl Postgres {
    pub async fn slots(&self) -> Result<Vec<Slot>> {
        self.session.rows(QUERY).await
    }

    /// Runs every step even if one fails, and returns the first error.
    pub async fn run_slot_steps(&self, steps: Vec<Step>) -> Result<()> {
        let mut result = Ok(());
        for step in steps {
            let (Step::Drop(name) | Step::Create(name, _) | Step::Advance(name, _)) = &step;
            let done = self.session.row::<0>(&step.statement()).await.map(drop);
            result = result.and(done.with_context(|| format!("cannot keep replication slot {name}")));
        }
        result
    }

    /// For a primary. After a promotion new slots retain WAL at once, since the former primary needs it to rejoin. A
    /// new pod needs none before it clones.
    pub async fn reconcile_slots(&self, is_promoted: bool) -> Result<()> {
        let existing = self.slots().await?;
        self.record_client_slots(&existing)?;
        let Some(configuration) = self.context.configuration() else { return Ok(()) };
        let others = configuration.replicas.iter().filter(|replica| replica.name != self.context.pod().name);
        let mut desired = Vec::from_iter(others.map(|replica| (name_for_pod(&replica.name), is_promoted)));
        if configuration.archived {
            desired.push((ARCHIVE.to_owned(), true));
        }
        let mut steps = on_primary(&desired, &existing);
        // The cap is a share of the volume, which the data may have taken. A full volume would stop the primary.
        let [needed, horizon] = self.session.row(WAL_SPACE).await?;
        let needed = number(&needed)?;
        if disk_space(&self.data).is_some_and(|(_, free)| free < needed) {
            steps.extend(release_wal(&existing, number(&horizon)?));
        }
        self.run_slot_steps(steps).await
    }

    pub async fn release_archived_wal(&self, until: u64) -> Result<()> {
        self.run_slot_steps(vec![Step::Advance(ARCHIVE.into(), until)]).await
    }
}

#[cfg(test)]
mod tests {
    use super::{Step::*, *};

    fn physical(name: &str, restart: u64) -> Slot {
        Slot { name: name.into(), restart: Some(restart).filter(|restart| *restart > 0), ..Default::default() }
    }

    fn logical(name: &str, restart: u64) -> Slot {
        Slot { is_logical: true, confirmed: Some(restart + 1), ..physical(name, restart) }
    }

    #[test]
    fn pods_with_long_names_get_slots_of_their_own() {
        assert_eq!(name_for_pod("a.b-postgresql-0"), "ashlar_pod_a_b_postgresql_0");
        let [first, second] = [0, 1].map(|ordinal| name_for_pod(&format!("{}-{ordinal}", "x".repeat(61))));
        assert!(first != second && first.len() == MAX_NAME_BYTES);
    }

    #[test]
    fn a_primary_keeps_no_slot_for_a_removed_replica_or_an_archive_that_is_off() {
        let existing = [
            physical(ARCHIVE, 1),
            physical(LOGICAL, 1),
            physical("ashlar_pod_away", 1),
            physical("ashlar_pod_removed", 1),
            Slot { is_active: true, ..physical("ashlar_pod_leaving", 1) },
            Slot { is_lost: true, ..physical("ashlar_pod_lost", 0) },
            Slot { is_lost: true, ..physical("users", 0) },
        ];
        let desired = ["away", "lost", "new"].map(|pod| (name_for_pod(pod), false));
        let drops = [ARCHIVE, LOGICAL, "ashlar_pod_removed", "ashlar_pod_lost"].map(|name| Drop(name.into()));
        let creations = ["lost", "new"].map(|pod| Create(name_for_pod(pod), false));
        assert_eq!(on_primary(&desired, &existing), Vec::from_iter(drops.into_iter().chain(creations)));
    }

    #[test]
    fn only_our_own_idle_slots_give_way_on_a_volume_that_is_nearly_full() {
        let existing = [
            physical(ARCHIVE, 1),
            physical("ashlar_pod_away", 4),
            physical("ashlar_pod_restarting", 5),
            physical("ashlar_pod_new", 0),
            Slot { is_active: true, ..physical("ashlar_pod_slow", 1) },
            physical("users", 1),
            logical("feed", 1),
        ];
        assert_eq!(release_wal(&existing, 5), [ARCHIVE, "ashlar_pod_away"].map(|name| Advance(name.into(), 5)));
    }

    #[test]
    fn a_replica_holds_what_the_primary_holds() {
        let primary = [
            physical("ashlar_pod_self", 5),
            physical(ARCHIVE, 7),
            physical("unused", 0),
            physical("begun", 4),
            logical("first", 3),
            logical("second", 2),
            Slot { is_lost: true, ..logical("lost", 1) },
        ];
        let names = Vec::from_iter(primary.iter().map(|slot| slot.name.clone()));
        let steps = |existing: &[Slot]| on_replica(&primary, "ashlar_pod_self", &names, existing);
        let expected = [
            Drop("begun".into()),
            Advance(ARCHIVE.into(), 7),
            Create("unused".into(), false),
            Create("begun".into(), true),
            Advance(LOGICAL.into(), 2),
        ];
        assert_eq!(steps(&[physical(ARCHIVE, 6), physical("begun", 0), physical(LOGICAL, 1)]), expected);
        assert_eq!(
            steps(&[physical(ARCHIVE, 7), physical("unused", 0), physical("begun", 9), physical(LOGICAL, 2)]),
            []
        );
    }

    #[test]
    fn a_former_primary_drops_its_slots_and_a_replica_keeps_those_made_on_it() {
        let existing = [
            physical("ashlar_pod_self", 1),
            logical("feed", 1),
            physical("dropped", 1),
            logical("local", 1),
            Slot { is_synced: true, ..logical("synced", 1) },
        ];
        let copied = ["feed", "dropped", "synced"].map(String::from);
        let dropped = ["ashlar_pod_self", "feed", "dropped"].map(|name| Drop(name.into()));
        assert_eq!(on_replica(&[], "ashlar_pod_self", &copied, &existing), dropped);
    }
}
