//! Logical replication slots. No version can create a slot at an earlier LSN, so a replica keeps the files of the
//! primary's slots, and installs them when it is promoted.
//!
//! The files are valid on the replica too: the primary has kept the catalog rows that the slots need, and a physical
//! slot has retained their WAL.

use std::{
    collections::BTreeMap,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use ashlar_engine_kit::driver::write_durably;
use serde::{Deserialize, Serialize};

use super::{Postgres, VOLUME, history, number, slots::Slot};

const FILE: &str = "ashlar-slots.json";
const VERSION: u32 = 1;
/// Byte offsets in a slot's state file, which are the same in versions 14 to 18.
const CHECKSUM: usize = 4;
const CHECKED_FROM: usize = 8;
const RESTART: usize = 96;
const CONFIRMED: usize = 112;

/// The content of each file in hexadecimal, by its path in the data directory.
pub type Files = BTreeMap<String, String>;

/// The primary's slots as a replica keeps them on its volume, since it may be promoted after a restart.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SlotRecord {
    version: u32,
    /// The names of the clients' slots that are or were on a primary.
    pub names: Vec<String>,
    /// The primary's logical slots. A primary has none on record.
    pub logical: Vec<Slot>,
    pub files: Files,
}

/// What decides whether a slot can continue on this server.
pub struct SlotCapacity {
    /// The LSNs that the server has WAL for.
    pub wal: std::ops::RangeInclusive<u64>,
    segment_bytes: u64,
    is_logical: bool,
    free_slots: u64,
}

impl SlotCapacity {
    pub fn without_removed_wal(self, data: &Path) -> Result<Self> {
        Ok(Self { wal: history::oldest_offset(data, self.segment_bytes)?..=*self.wal.end(), ..self })
    }
}

/// The query for the files of the logical slots. Decoding begins with the snapshot at the slot's restart LSN, and would
/// skip transactions without it. The mappings lead it through catalogs that were rewritten. If the files exceed
/// `max_bytes`, the query returns none.
pub fn files_query(max_bytes: usize) -> String {
    format!(
        "WITH slots AS (SELECT * FROM pg_replication_slots WHERE slot_type = 'logical' AND NOT temporary), \
         paths AS (SELECT 'pg_replslot/' || slot_name || '/state' AS path FROM slots \
           UNION SELECT 'pg_logical/snapshots/' || replace(restart_lsn::text, '/', '-') || '.snap' FROM slots \
           UNION SELECT 'pg_logical/mappings/' || file FROM pg_ls_dir('pg_logical/mappings', true, false) file \
             WHERE EXISTS (SELECT FROM slots)), \
         files AS (SELECT path, (pg_stat_file(path, true)).size FROM paths) \
         SELECT coalesce(json_strip_nulls(json_object_agg(path, encode(pg_read_binary_file(path, 0, size, true), 'hex'))), '{{}}') \
         FROM files WHERE size IS NOT NULL AND (SELECT sum(size) FROM files) < {max_bytes}"
    )
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ (0x82F6_3B78 * (crc & 1));
    !bytes.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift))
}

/// A slot's state file with its confirmed LSN brought up to date. The server writes the file when the restart LSN
/// moves, but not whenever the consumer confirms. None if the file does not match the slot as it was listed.
fn state_file(slot: &Slot, files: &Files) -> Option<Vec<u8>> {
    let mut state = hex::decode(files.get(&format!("pg_replslot/{}/state", slot.name))?).ok()?;
    let is_intact = state.get(CHECKSUM..CHECKED_FROM)? == crc32c(state.get(CHECKED_FROM..)?).to_ne_bytes();
    if !is_intact || state.get(RESTART..RESTART + 8)? != slot.restart?.to_ne_bytes() {
        return None;
    }
    state.get_mut(CONFIRMED..CONFIRMED + 8)?.copy_from_slice(&slot.confirmed?.to_ne_bytes());
    let checksum = crc32c(&state[CHECKED_FROM..]);
    state[CHECKSUM..CHECKED_FROM].copy_from_slice(&checksum.to_ne_bytes());
    Some(state)
}

/// Why a slot cannot continue on a replica that is promoted. In the messages, "it" is that replica.
#[derive(Debug, thiserror::Error)]
pub enum SlotLoss {
    #[error("its wal_level is not logical")]
    WalLevel,
    #[error("its max_replication_slots is too low")]
    NoFreeSlot,
    #[error("it lacks older WAL of the slot")]
    MissingWal,
    #[error("the consumer was ahead of it")]
    ConsumerAhead,
    #[error("it has no copy of the slot's files")]
    MissingFiles,
}

impl SlotRecord {
    /// The state file for each logical slot, or why the slot cannot continue.
    pub fn states(&self, capacity: &SlotCapacity) -> Vec<(&str, Result<Vec<u8>, SlotLoss>)> {
        let state = |index: usize, slot: &Slot| {
            if !capacity.is_logical {
                Err(SlotLoss::WalLevel)
            } else if index as u64 >= capacity.free_slots {
                Err(SlotLoss::NoFreeSlot)
            } else if slot.restart.is_some_and(|restart| restart < *capacity.wal.start()) {
                Err(SlotLoss::MissingWal)
            } else if slot.confirmed.is_some_and(|confirmed| confirmed > *capacity.wal.end()) {
                // The next commits would count as sent, and the consumer would miss them.
                Err(SlotLoss::ConsumerAhead)
            } else {
                state_file(slot, &self.files).ok_or(SlotLoss::MissingFiles)
            }
        };
        self.logical.iter().enumerate().map(|(index, slot)| (slot.name.as_str(), state(index, slot))).collect()
    }
}

impl Postgres {
    fn record_file(&self) -> PathBuf {
        self.context.path(VOLUME).join(FILE)
    }

    /// A record that cannot be read counts as empty, and the next fetch from the primary replaces it.
    pub fn slot_record(&self) -> SlotRecord {
        let record =
            fs::read(self.record_file()).ok().and_then(|text| serde_json::from_slice::<SlotRecord>(&text).ok());
        record.filter(|record| record.version == VERSION).unwrap_or_default()
    }

    pub fn record_slots(&self, names: Vec<String>, logical: Vec<Slot>, files: Files) -> Result<()> {
        let record = SlotRecord { version: VERSION, names, logical, files };
        if record.names.is_empty() {
            self.remove_slot_record()
        } else if record == self.slot_record() {
            Ok(())
        } else {
            write_durably(&self.record_file(), &serde_json::to_vec(&record)?).context("cannot record the slots")
        }
    }

    pub fn remove_slot_record(&self) -> Result<()> {
        match fs::remove_file(self.record_file()) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error).context("cannot forget the slots"),
            _ => Ok(()),
        }
    }

    /// Records the names of the clients' slots, so that they are dropped when this primary has become a replica.
    pub fn record_client_slots(&self, existing: &[Slot]) -> Result<()> {
        let names = existing.iter().filter(|slot| !slot.is_ashlars()).map(|slot| slot.name.clone());
        self.record_slots(names.collect(), Vec::new(), Files::new())
    }

    pub async fn slot_capacity(&self, record: &SlotRecord, end: u64) -> Result<SlotCapacity> {
        let query = "SELECT current_setting('wal_level'), current_setting('max_replication_slots'), \
                     bytes_per_wal_segment FROM pg_control_init()";
        let [level, most, segment] = self.session.row(query).await?;
        let is_other = |existing: &Slot| record.logical.iter().all(|slot| slot.name != existing.name);
        let taken = self.slots().await?.into_iter().filter(is_other).count() as u64;
        let segment_bytes = number(&segment)?;
        let free_slots = number(&most)?.saturating_sub(taken);
        SlotCapacity { wal: 0..=end, segment_bytes, is_logical: level == "logical", free_slots }
            .without_removed_wal(&self.data)
    }

    /// The server must be stopped, since it reads slot files only at its start.
    pub fn install_slots(&self, record: &SlotRecord, capacity: &SlotCapacity) -> Result<()> {
        for (path, content) in record.files.iter().filter(|(path, _)| path.starts_with("pg_logical/")) {
            ensure!(!path.contains(".."), "{path} is no file of a slot");
            let path = self.data.join(path);
            let partial = self.data.join("pg_logical/partial");
            // The server would take a half-written file among the mappings for one of its own.
            write_durably(&partial, &hex::decode(content)?)?;
            fs::rename(partial, &path)?;
            fs::File::open(path.parent().unwrap_or(&self.data))?.sync_all()?;
        }
        let slots = self.data.join("pg_replslot");
        for (name, state) in record.states(capacity) {
            let Ok(state) = state else { continue };
            ensure!(
                name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'),
                "{name} is no name of a slot"
            );
            // The server removes a folder that ends in `.tmp`, so a crash leaves no half-written slot.
            let folder = slots.join(name);
            let partial = slots.join(format!("{name}.tmp"));
            let target = if folder.exists() { &folder } else { &partial };
            fs::create_dir_all(target)?;
            write_durably(&target.join("state"), &state)?;
            fs::rename(target, &folder)?;
        }
        Ok(fs::File::open(slots)?.sync_all()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The slot `feed` as a server of version 14 and one of 18 wrote it, without the zeros at the end.
    fn written() -> [(String, Slot); 2] {
        let file =
            |header: &str, rest: &str| format!("{:0<400}", format!("{header}b8000000{:0<128}{rest}", "66656564"));
        let slot = |restart, confirmed| Slot {
            name: "feed".into(),
            is_logical: true,
            restart: Some(restart),
            confirmed: Some(confirmed),
            ..Default::default()
        };
        let old = "ac3200000000000000000000e0020000302a0203000000000000000000000000e02a020300000000202902030000000000\
                   70676f7574707574";
        let new = "050000000000000000000000f302000040e10203000000000000000000000000f0e1020300000000000000000000000000\
                   70676f7574707574";
        [
            (file("a11c0501ea1710b202000000", old), slot(50_473_520, 50_473_696)),
            (file("a11c0501c6cae87105000000", new), slot(50_520_384, 50_520_560)),
        ]
    }

    fn files(state: &str) -> Files {
        [("pg_replslot/feed/state".into(), state.into())].into()
    }

    #[test]
    fn a_state_file_gets_the_consumers_position_and_stays_sound() {
        for (state, slot) in written() {
            let later = Slot { confirmed: Some(1 << 40), ..slot.clone() };
            let advanced = hex::encode(state_file(&later, &files(&state)).unwrap());
            assert_ne!(advanced, state);
            assert_eq!(hex::encode(state_file(&slot, &files(&advanced)).unwrap()), state);

            assert_eq!(state_file(&Slot { restart: Some(1), ..slot.clone() }, &files(&state)), None);
            assert_eq!(state_file(&slot, &files(&state.replace("70676f", "70676e"))), None);
            assert_eq!(state_file(&slot, &files("a11c")), None);
        }
    }

    #[test]
    fn a_slot_goes_on_only_where_it_would_miss_no_change() {
        let [_, (state, slot)] = written();
        let restart = slot.restart.unwrap();
        let confirmed = slot.confirmed.unwrap();
        let record = SlotRecord { logical: vec![slot], files: files(&state), ..Default::default() };
        let survives = |wal, is_logical, free_slots| {
            record.states(&SlotCapacity { wal, segment_bytes: 1, is_logical, free_slots })[0].1.is_ok()
        };
        assert!(survives(restart..=confirmed, true, 1));
        assert!(!survives(restart + 1..=confirmed, true, 1) && !survives(restart..=confirmed - 1, true, 1));
        assert!(!survives(restart..=confirmed, false, 1) && !survives(restart..=confirmed, true, 0));
    }

    #[test]
    fn the_first_format_opens() {
        let text = r#"{"version":1,"names":["a"],"logical":[{"name":"a","isLogical":true,"restart":1,"confirmed":2}],"files":{}}"#;
        let record: SlotRecord = serde_json::from_str(text).unwrap();
        assert_eq!((record.version, record.logical[0].confirmed), (VERSION, Some(2)));
    }
}
