//! The state that a replica keeps on its data volume, and the check whether that volume is full.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use ashlar_engine_kit::driver::{disk_space, write_durably};
use ashlar_protocol::failover::{DesiredRole, LastPrimary, Term};
use serde::{Deserialize, Serialize};

use super::cloning::CloneHistory;

const FILE: &str = "ashlar.json";
const VERSION: u32 = 1;
/// Two WAL segments of PostgreSQL.
const LEAST_FREE_BYTES: u64 = 32 << 20;

/// The content of the state file. Agents of other releases read it, so the stored names never change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredState {
    version: u32,
    /// Identifies this data. It changes whenever the data is replaced or rewound.
    #[serde(rename = "copy")]
    pub data_id: String,
    /// False while the files are being created, cloned or rewound.
    #[serde(rename = "isWhole")]
    pub has_data: bool,
    pub term: Term,
    #[serde(rename = "reign")]
    pub last_primary: Option<LastPrimary>,
    /// Identifies the database that all replicas share. A primary generates it, and a replica takes it once it is
    /// connected.
    #[serde(default)]
    pub database: String,
    #[serde(default, rename = "copies")]
    pub clones: CloneHistory,
    #[serde(default, rename = "kept")]
    pub saved: Option<SavedRole>,
}

/// The desired role that a restarted container resumes. A new pod does not resume it, since its volume may be an old
/// snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedRole {
    pub pod_uid: String,
    #[serde(rename = "orders")]
    pub desired: DesiredRole,
}

pub fn random_id() -> Result<String> {
    Ok(format!("{:016x}", getrandom::u64().ok().context("the kernel gives no random bytes")?))
}

pub struct StateFile {
    folder: PathBuf,
    stored: StoredState,
}

impl StateFile {
    pub fn open(folder: PathBuf, has_files: bool) -> Result<Self> {
        let path = folder.join(FILE);
        let stored = match fs::read(&path) {
            // Data without a state file was made by another operator.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                StoredState { version: VERSION, has_data: has_files, ..Default::default() }
            }
            read => serde_json::from_slice(&read?).with_context(|| format!("{} is damaged", path.display()))?,
        };
        anyhow::ensure!(stored.version == VERSION, "{} is from a newer Ashlar", path.display());
        let mut state_file = Self { folder, stored };
        if state_file.stored.data_id.is_empty() || (state_file.stored.has_data && !has_files) {
            state_file.renew_data_id(state_file.stored.has_data && has_files)?;
        }
        Ok(state_file)
    }

    pub fn stored(&self) -> &StoredState {
        &self.stored
    }

    /// Gives the data a new ID. The operator's record does not list that ID, so the data is no standby any more.
    pub fn renew_data_id(&mut self, has_data: bool) -> Result<()> {
        let data_id = random_id()?;
        self.update(|stored| {
            stored.data_id = data_id;
            stored.has_data = has_data;
            stored.database = String::new();
        })
    }

    /// Forgets all that the volume's files have been part of, and marks them as incomplete.
    pub fn reset(&mut self) -> Result<()> {
        let data_id = random_id()?;
        self.update(|stored| *stored = StoredState { version: VERSION, data_id, ..Default::default() })
    }

    /// Stores a desired role, and fails unless its term is on disk. A full volume does not keep an engine from starting
    /// in the term that it already had.
    pub fn accept(&mut self, desired: &DesiredRole, last_primary: Option<LastPrimary>, pod_uid: &str) -> Result<()> {
        let last_primary = last_primary.or(self.stored.last_primary.clone());
        let is_known = desired.term == self.stored.term && last_primary == self.stored.last_primary;
        let saved = desired.survives_restart().then(|| SavedRole {
            pod_uid: pod_uid.into(),
            desired: DesiredRole { challenge: String::new(), ..desired.clone() },
        });
        let written = self.update(|stored| {
            stored.term = desired.term;
            stored.last_primary = last_primary;
            stored.saved = saved;
        });
        if is_known { Ok(()) } else { written }
    }

    pub fn saved_role(&self, pod_uid: &str) -> Option<DesiredRole> {
        self.stored.saved.as_ref().filter(|saved| saved.pod_uid == pod_uid).map(|saved| saved.desired.clone())
    }

    /// The change counts only once it is on disk.
    pub fn update(&mut self, change: impl FnOnce(&mut StoredState)) -> Result<()> {
        let mut changed = self.stored.clone();
        change(&mut changed);
        if changed != self.stored {
            write_durably(&self.folder.join(FILE), &serde_json::to_vec(&changed)?).with_context(|| {
                if is_full(&self.folder) { "the data volume is full" } else { "cannot write to the data volume" }
            })?;
            self.stored = changed;
        }
        Ok(())
    }
}

pub fn is_full(folder: &Path) -> bool {
    disk_space(folder).is_some_and(|(_, free)| free < LEAST_FREE_BYTES)
}

#[cfg(test)]
mod tests {
    use ashlar_protocol::failover::{Commits, Role};

    use super::*;

    #[test]
    fn the_data_id_stays_for_as_long_as_the_files_do() {
        let folder = tempfile::tempdir().unwrap();
        let open = |has_files| StateFile::open(folder.path().into(), has_files).unwrap();
        let term = Term { epoch: 2, revision: 7 };
        let mut first = open(true);
        first.update(|stored| stored.term = term).unwrap();
        assert!(first.stored.has_data && open(true).stored == first.stored);

        let emptied = open(false).stored;
        assert!(!emptied.has_data && emptied.data_id != first.stored.data_id && emptied.term == term);
        assert!(!open(true).stored.has_data, "files that were being copied are no data");
    }

    #[test]
    fn only_the_same_pod_resumes_its_role_and_only_while_that_is_safe() {
        let folder = tempfile::tempdir().unwrap();
        let open = || StateFile::open(folder.path().into(), true).unwrap();
        let primary = |commits| Role::Primary { data_id: "a".into(), commits };
        let replica = Role::Replica { primary: "p".into(), address: "h".into(), standby: None, synchronous: true };
        for (role, is_only_replica, is_kept) in [
            (primary(Commits::Local), true, true),
            (primary(Commits::Local), false, false),
            (primary(Commits::Synchronous(vec!["b".into()])), false, true),
            (Role::SwitchOver { address: "h".into() }, false, false),
            (replica, false, true),
            (Role::Detached { bootstrap: true }, true, false),
        ] {
            let desired = DesiredRole { term: Term::default(), role, challenge: String::new(), is_only_replica };
            open().accept(&desired, None, "one").unwrap();
            assert_eq!([open().saved_role("one"), open().saved_role("two")], [is_kept.then_some(desired), None]);
        }
    }

    #[test]
    fn the_first_format_opens() {
        let folder = tempfile::tempdir().unwrap();
        let text = r#"{"version":1,"copy":"a1","isWhole":true,"term":{"epoch":2,"revision":7},"reign":{"epoch":2,"primary":"p"}}"#;
        fs::write(folder.path().join(FILE), text).unwrap();
        let stored = StateFile::open(folder.path().into(), true).unwrap().stored;
        let written = serde_json::to_value(&stored).unwrap();
        for name in ["copy", "isWhole", "reign", "database", "copies", "kept"] {
            assert!(written.get(name).is_some(), "{name} is not in {written}");
        }
        assert_eq!(
            (&*stored.data_id, stored.has_data, stored.last_primary.unwrap().primary.as_str()),
            ("a1", true, "p")
        );
    }
}
