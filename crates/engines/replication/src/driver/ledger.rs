//! What a member remembers on its volume, and how much room is left there.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use ashlar_engine_kit::driver::{disk_space, write_durably};
use ashlar_protocol::failover::{DesiredRole, LastPrimary, Term};
use serde::{Deserialize, Serialize};

use super::copying::Copies;

const FILE: &str = "ashlar.json";
const VERSION: u32 = 1;
/// Two of PostgreSQL's log segments.
const LEAST_FREE_BYTES: u64 = 32 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    version: u32,
    pub copy: String,
    /// False while the files are being created, copied or rewound.
    pub is_whole: bool,
    pub term: Term,
    pub reign: Option<LastPrimary>,
    /// Names the database that this is a copy of. A primary makes it up, and a replica takes it once it is attached.
    #[serde(default)]
    pub database: String,
    #[serde(default)]
    pub copies: Copies,
    #[serde(default)]
    pub kept: Option<KeptOrders>,
}

/// What a container goes on with after a restart. Another pod does not, since the volume may be an old snapshot by then.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeptOrders {
    pub pod_uid: String,
    pub orders: DesiredRole,
}

pub fn random_name() -> Result<String> {
    Ok(format!("{:016x}", getrandom::u64().ok().context("the kernel gives no random bytes")?))
}

pub struct Ledger {
    folder: PathBuf,
    entry: Entry,
}

impl Ledger {
    pub fn open(folder: PathBuf, has_files: bool) -> Result<Self> {
        let path = folder.join(FILE);
        let entry = match fs::read(&path) {
            // Files without a ledger are another operator's.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Entry { version: VERSION, is_whole: has_files, ..Default::default() }
            }
            read => serde_json::from_slice(&read?).with_context(|| format!("{} is damaged", path.display()))?,
        };
        anyhow::ensure!(entry.version == VERSION, "{} is from a newer Ashlar", path.display());
        let mut ledger = Self { folder, entry };
        if ledger.entry.copy.is_empty() || (ledger.entry.is_whole && !has_files) {
            ledger.rename(ledger.entry.is_whole && has_files)?;
        }
        Ok(ledger)
    }

    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    /// From now on the data is another copy, which holds no seat.
    pub fn rename(&mut self, is_whole: bool) -> Result<()> {
        let copy = random_name()?;
        self.update(|entry| (entry.copy, entry.is_whole, entry.database) = (copy, is_whole, String::new()))
    }

    /// Fails unless the term is on disk. A full volume does not keep an engine from starting in the term that it had.
    pub fn accept(&mut self, orders: &DesiredRole, reign: Option<LastPrimary>, pod_uid: &str) -> Result<()> {
        let reign = reign.or(self.entry.reign.clone());
        let is_known = orders.term == self.entry.term && reign == self.entry.reign;
        let kept = orders.survives_restart().then(|| KeptOrders {
            pod_uid: pod_uid.into(),
            orders: DesiredRole { challenge: String::new(), ..orders.clone() },
        });
        let written = self.update(|entry| (entry.term, entry.reign, entry.kept) = (orders.term, reign, kept));
        if is_known { Ok(()) } else { written }
    }

    pub fn kept_orders(&self, pod_uid: &str) -> Option<DesiredRole> {
        self.entry.kept.as_ref().filter(|kept| kept.pod_uid == pod_uid).map(|kept| kept.orders.clone())
    }

    /// The change counts only once it is on disk.
    pub fn update(&mut self, change: impl FnOnce(&mut Entry)) -> Result<()> {
        let mut changed = self.entry.clone();
        change(&mut changed);
        if changed != self.entry {
            write_durably(&self.folder.join(FILE), &serde_json::to_vec(&changed)?).with_context(|| {
                match is_full(&self.folder) {
                    true => "the data volume is full",
                    false => "cannot write to the data volume",
                }
            })?;
            self.entry = changed;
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
    fn a_copy_keeps_its_name_for_as_long_as_it_has_its_files() {
        let folder = tempfile::tempdir().unwrap();
        let open = |has_files| Ledger::open(folder.path().into(), has_files).unwrap();
        let term = Term { epoch: 2, revision: 7 };
        let mut first = open(true);
        first.update(|entry| entry.term = term).unwrap();
        assert!(first.entry.is_whole && open(true).entry == first.entry);

        let emptied = open(false).entry;
        assert!(!emptied.is_whole && emptied.copy != first.entry.copy && emptied.term == term);
        assert!(!open(true).entry.is_whole, "files that were being copied are no data");
    }

    #[test]
    fn only_the_same_pod_goes_on_with_its_orders_and_only_while_that_is_safe() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Ledger::open(folder.path().into(), true).unwrap();
        let lead = |commits| Role::Primary { data_id: "a".into(), commits };
        let follow = Role::Replica { primary: "p".into(), address: "h".into(), standby: None, synchronous: true };
        for (part, is_sole, is_kept) in [
            (lead(Commits::Local), true, true),
            (lead(Commits::Local), false, false),
            (lead(Commits::Synchronous(vec!["b".into()])), false, true),
            (Role::SwitchOver { address: "h".into() }, false, false),
            (follow, false, true),
            (Role::Detached { bootstrap: true }, true, false),
        ] {
            let orders =
                DesiredRole { term: Term::default(), role: part, challenge: String::new(), is_only_replica: is_sole };
            open().accept(&orders, None, "one").unwrap();
            assert_eq!([open().kept_orders("one"), open().kept_orders("two")], [is_kept.then_some(orders), None]);
        }
    }

    #[test]
    fn the_first_format_opens() {
        let folder = tempfile::tempdir().unwrap();
        let text = r#"{"version":1,"copy":"a1","isWhole":true,"term":{"epoch":2,"revision":7},"reign":{"epoch":2,"primary":"p"}}"#;
        fs::write(folder.path().join(FILE), text).unwrap();
        let entry = Ledger::open(folder.path().into(), true).unwrap().entry;
        assert_eq!((&*entry.copy, entry.is_whole, entry.reign.unwrap().primary.as_str()), ("a1", true, "p"));
    }
}
