//! Logical replication slots. No version can create one at an earlier position, so a replica keeps the files of the
//! primary's, and puts them in place when it is promoted.
//!
//! They are good there too: the primary has kept the catalog rows that they need, and a physical slot has held the log.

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
/// Places in a slot's state file, which are the same in versions 14 to 18.
const CHECKSUM: usize = 4;
const CHECKED_FROM: usize = 8;
const RESTART: usize = 96;
const CONFIRMED: usize = 112;

/// By their path in the data directory, in hexadecimal.
pub type Files = BTreeMap<String, String>;

/// What a member keeps on its volume, since it may be promoted after a restart.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Record {
    version: u32,
    /// The slots of clients that are or were a primary's.
    pub names: Vec<String>,
    /// The primary's logical slots. A primary has none on record.
    pub logical: Vec<Slot>,
    pub files: Files,
}

/// What decides whether a slot can go on in this server.
pub struct Room {
    /// The offsets of the log that it has.
    pub log: std::ops::RangeInclusive<u64>,
    segment_bytes: u64,
    is_logical: bool,
    free_slots: u64,
}

impl Room {
    pub fn without_removed_log(self, data: &Path) -> Result<Self> {
        Ok(Self { log: history::oldest_offset(data, self.segment_bytes)?..=*self.log.end(), ..self })
    }
}

/// Decoding begins with the snapshot at the slot's restart position, and would skip transactions without it. The mappings
/// lead it through catalogs that were rewritten. If all that is too large, there are no files.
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

/// The server writes a slot's file when its restart position moves, but not whenever its consumer confirms. So the file
/// is brought up to date. None if it is not of this slot as it was listed.
fn state_file(slot: &Slot, files: &Files) -> Option<Vec<u8>> {
    let mut state = hex::decode(files.get(&format!("pg_replslot/{}/state", slot.name))?).ok()?;
    let is_sound = state.get(CHECKSUM..CHECKED_FROM)? == crc32c(state.get(CHECKED_FROM..)?).to_ne_bytes();
    if !is_sound || state.get(RESTART..RESTART + 8)? != slot.restart?.to_ne_bytes() {
        return None;
    }
    state.get_mut(CONFIRMED..CONFIRMED + 8)?.copy_from_slice(&slot.confirmed?.to_ne_bytes());
    let checksum = crc32c(&state[CHECKED_FROM..]);
    state[CHECKSUM..CHECKED_FROM].copy_from_slice(&checksum.to_ne_bytes());
    Some(state)
}

impl Record {
    /// The state file for each logical slot, or why it cannot go on.
    pub fn states(&self, room: &Room) -> Vec<(&str, Result<Vec<u8>, &'static str>)> {
        let state = |index: usize, slot: &Slot| match slot {
            _ if !room.is_logical => Err("its wal_level is not logical"),
            _ if index as u64 >= room.free_slots => Err("its max_replication_slots is too low"),
            Slot { restart: Some(restart), .. } if restart < room.log.start() => Err("it lacks older WAL of the slot"),
            // What is written next would be taken for sent.
            Slot { confirmed: Some(confirmed), .. } if confirmed > room.log.end() => {
                Err("the consumer was ahead of it")
            }
            _ => state_file(slot, &self.files).ok_or("it has no copy of the slot's files"),
        };
        self.logical.iter().enumerate().map(|(index, slot)| (slot.name.as_str(), state(index, slot))).collect()
    }
}

impl Postgres {
    fn record_file(&self) -> PathBuf {
        self.context.path(VOLUME).join(FILE)
    }

    /// One that cannot be read is replaced by the next that the primary gives.
    pub fn slot_record(&self) -> Record {
        let record = fs::read(self.record_file()).ok().and_then(|text| serde_json::from_slice::<Record>(&text).ok());
        record.filter(|record| record.version == VERSION).unwrap_or_default()
    }

    pub fn record_slots(&self, names: Vec<String>, logical: Vec<Slot>, files: Files) -> Result<()> {
        let record = Record { version: VERSION, names, logical, files };
        if record.names.is_empty() {
            self.forget_slots()
        } else if record == self.slot_record() {
            Ok(())
        } else {
            write_durably(&self.record_file(), &serde_json::to_vec(&record)?).context("cannot record the slots")
        }
    }

    pub fn forget_slots(&self) -> Result<()> {
        match fs::remove_file(self.record_file()) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error).context("cannot forget the slots"),
            _ => Ok(()),
        }
    }

    /// So that they are dropped when this primary has become a replica.
    pub fn remember_own_slots(&self, held: &[Slot]) -> Result<()> {
        let names = held.iter().filter(|slot| !slot.is_own()).map(|slot| slot.name.clone());
        self.record_slots(names.collect(), Vec::new(), Files::new())
    }

    pub async fn room(&self, record: &Record, end: u64) -> Result<Room> {
        let query = "SELECT current_setting('wal_level'), current_setting('max_replication_slots'), \
                     bytes_per_wal_segment FROM pg_control_init()";
        let [level, most, segment] = self.session.row(query).await?;
        let is_other = |held: &Slot| record.logical.iter().all(|slot| slot.name != held.name);
        let taken = self.slots().await?.into_iter().filter(is_other).count() as u64;
        let segment_bytes = number(&segment)?;
        let free_slots = number(&most)?.saturating_sub(taken);
        Room { log: 0..=end, segment_bytes, is_logical: level == "logical", free_slots }.without_removed_log(&self.data)
    }

    /// The server reads them only at its start, so it must be stopped.
    pub fn install_slots(&self, record: &Record, room: &Room) -> Result<()> {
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
        for (name, state) in record.states(room) {
            let Ok(state) = state else { continue };
            ensure!(name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_'), "{name} is no name of a slot");
            // The server removes a folder with this ending.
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
        let record = Record { logical: vec![slot], files: files(&state), ..Default::default() };
        let goes_on = |log, is_logical, free_slots| {
            record.states(&Room { log, segment_bytes: 1, is_logical, free_slots })[0].1.is_ok()
        };
        assert!(goes_on(restart..=confirmed, true, 1));
        assert!(!goes_on(restart + 1..=confirmed, true, 1) && !goes_on(restart..=confirmed - 1, true, 1));
        assert!(!goes_on(restart..=confirmed, false, 1) && !goes_on(restart..=confirmed, true, 0));
    }

    #[test]
    fn the_first_format_opens() {
        let text = r#"{"version":1,"names":["a"],"logical":[{"name":"a","isLogical":true,"restart":1,"confirmed":2}],"files":{}}"#;
        let record: Record = serde_json::from_str(text).unwrap();
        assert_eq!((record.version, record.logical[0].confirmed), (VERSION, Some(2)));
    }
}
