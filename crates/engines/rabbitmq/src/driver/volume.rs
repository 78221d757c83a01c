//! The record on the data volume of this node's cluster membership.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::Context as _;
use ashlar_engine_kit::driver::write_durably;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{Layout, quorum::NodeName};

/// The record is inside the data folder, so that one rename moves both.
pub const RECORD_FILE: &str = "ashlar.json";
const RECORD_VERSION: u32 = 1;
/// The least free space with which the broker accepts messages.
const SPARE_BYTES: u64 = 64 << 20;

/// How far the node is in joining or leaving its cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    Empty,
    /// The one node that may bootstrap a cluster.
    #[serde(rename = "founding")]
    Bootstrapping,
    /// Admitted by the member `seed`, through which peer discovery joins the cluster.
    Joining {
        #[serde(rename = "through")]
        seed: NodeName,
    },
    /// A member that has yet to add its queue replicas.
    Growing,
    Member,
    /// The node has no replicas left, and has been or is about to be removed from the cluster.
    Left,
}

impl Stage {
    pub fn is_member(&self) -> bool {
        matches!(self, Self::Growing | Self::Member)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    version: u32,
    pub stage: Stage,
    /// The cluster and its other members, as last seen.
    pub cluster_id: String,
    #[serde(rename = "mates")]
    pub peers: Vec<NodeName>,
    /// A digest of the version and the settings with which the broker last started.
    #[serde(default)]
    pub started_with: String,
    /// A digest of a RabbitmqCluster's default user, as last seen.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub login: String,
    /// The variables that named other folders for queue data when the broker last ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folders: Option<String>,
}

impl Record {
    fn new(stage: Stage) -> Self {
        Self {
            version: RECORD_VERSION,
            stage,
            cluster_id: String::new(),
            peers: Vec::new(),
            started_with: String::new(),
            login: String::new(),
            folders: None,
        }
    }

    /// Whether the node's queues are elsewhere than in `folders`, so that it would start with empty ones.
    pub fn has_data_outside(&self, folders: &str) -> bool {
        self.stage.is_member() && self.folders.as_ref().is_some_and(|known| known != folders)
    }

    /// Whether a node that had peers now runs a new cluster of its own, as after `rabbitmqctl reset`. A new cluster ID
    /// alone does not show that, because imported definitions can set one.
    pub fn is_reset(&self, cluster_id: &str, members: &[NodeName]) -> bool {
        self.stage.is_member() && !self.peers.is_empty() && members.len() == 1 && cluster_id != self.cluster_id
    }
}

pub struct Volume {
    folder: PathBuf,
    node: NodeName,
    layout: Layout,
    record: Mutex<Record>,
}

impl Volume {
    pub fn open(folder: PathBuf, node: &NodeName, layout: Layout) -> anyhow::Result<Self> {
        let path = folder.join(RECORD_FILE);
        let has_data =
            unless_absent(fs::read_dir(folder.join(&node.0)))?.is_some_and(|mut files| files.next().is_some());
        let read = |bytes: Vec<u8>| match serde_json::from_slice::<IgnoredAny>(&bytes) {
            Ok(_) => Some(serde_json::from_slice(&bytes).with_context(|| format!("cannot read {}", path.display()))),
            Err(error) => {
                tracing::warn!("{} is damaged, and is made again: {error}", path.display());
                None
            }
        };
        let record = unless_absent(fs::read(&path))?.and_then(read).transpose()?;
        // Data without a record was written under another operator.
        let record = record.unwrap_or_else(|| Record::new(Stage::Member));
        anyhow::ensure!(record.version == RECORD_VERSION, "{} is from a newer Ashlar", path.display());
        // Started without its data, a member would become a second cluster.
        let record = if record.stage.is_member() && !has_data { Record::new(Stage::Empty) } else { record };
        Ok(Self { folder, node: node.clone(), layout, record: Mutex::new(record) })
    }

    pub fn record(&self) -> Record {
        self.lock().clone()
    }

    pub fn stage(&self) -> Stage {
        self.lock().stage.clone()
    }

    /// Changes the record. The change takes effect only once it is on disk.
    pub fn update(&self, change: impl FnOnce(&mut Record)) -> anyhow::Result<()> {
        let mut current = self.lock();
        let mut changed = current.clone();
        change(&mut changed);
        if changed != *current {
            self.write(&changed).with_context(|| format!("cannot write to {}", self.folder.display()))?;
            if changed.stage != current.stage {
                tracing::info!("this node's stage is now {:?}", changed.stage);
            }
            *current = changed;
        }
        Ok(())
    }

    pub fn enter(&self, stage: Stage) -> anyhow::Result<()> {
        self.update(|record| record.stage = stage)
    }

    /// Makes the node empty, and keeps its data in `mnesia.former` at the top of the volume, replacing any older copy.
    pub fn move_aside(&self) -> anyhow::Result<()> {
        self.move_to("former").map(|path| tracing::warn!("this node is no member; its data is now {}", path.display()))
    }

    /// Makes the node empty. Only for data that no client has ever used.
    pub fn erase(&self) -> anyhow::Result<()> {
        unless_absent(fs::remove_dir_all(self.move_to("erased")?)).map(drop)
    }

    /// Whether the volume could hold the data twice, since data that is moved aside still takes space.
    pub fn has_space_for_a_copy(&self) -> bool {
        let Ok(space) = nix::sys::statvfs::statvfs(&self.folder) else { return false };
        let free = u128::from(space.blocks_available()) * u128::from(space.fragment_size());
        free > u128::from(size_of_folder(&self.folder) + SPARE_BYTES)
    }

    fn move_to(&self, extension: &str) -> anyhow::Result<PathBuf> {
        let target = match self.layout {
            Layout::Cluster => self.folder.with_extension(extension),
            Layout::RabbitmqCluster => self.folder.join("mnesia").with_extension(extension),
        };
        if self.layout == Layout::Cluster {
            unless_absent(fs::remove_dir_all(&target))?;
            unless_absent(fs::rename(&self.folder, &target))?;
        } else {
            self.move_entries(&target)?;
        }
        *self.lock() = Record::new(Stage::Empty);
        Ok(target)
    }

    /// Moves the node's files out of a folder that cannot be renamed. Its data goes first, since a member without data
    /// counts as empty. A repeat after a crash keeps what has been moved.
    fn move_entries(&self, target: &Path) -> anyhow::Result<()> {
        let node = &self.node.0;
        if self.folder.join(node).exists() {
            unless_absent(fs::remove_dir_all(target))?;
        }
        fs::create_dir_all(target)?;
        for name in [node, &format!("{node}-feature_flags"), RECORD_FILE] {
            unless_absent(fs::rename(self.folder.join(name), target.join(name)))?;
        }
        Ok(File::open(&self.folder)?.sync_all()?)
    }

    fn write(&self, record: &Record) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        write_durably(&self.folder.join(RECORD_FILE), &serde_json::to_vec(record)?)?;
        self.folder.parent().map_or(Ok(()), |volume| File::open(volume)?.sync_all())
    }

    fn lock(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Replaces a file that only its owner may read.
pub fn write_privately(path: &Path, text: &str) -> io::Result<()> {
    let partial = path.with_extension("partial");
    fs::write(&partial, text)?;
    fs::set_permissions(&partial, Permissions::from_mode(0o600))?;
    fs::rename(partial, path)
}

fn size_of_folder(folder: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => size_of_folder(&entry.path()),
        metadata => metadata.map_or(0, |metadata| metadata.len()),
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(size).sum()
}

/// Turns "not found" into None.
pub fn unless_absent<T>(result: io::Result<T>) -> anyhow::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).context("cannot use the data volume"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_node_with_data_comes_back_as_a_member() {
        comes_back(Layout::Cluster, "mnesia.former");
        comes_back(Layout::RabbitmqCluster, "mnesia/mnesia.former");
    }

    fn comes_back(layout: Layout, former: &str) {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("mnesia");
        let node = NodeName("rabbit@a.b.c".into());
        let open = || Volume::open(folder.clone(), &node, layout).unwrap();
        assert_eq!(open().stage(), Stage::Empty);
        open().enter(Stage::Bootstrapping).unwrap();
        assert_eq!(open().stage(), Stage::Bootstrapping);
        open().enter(Stage::Member).unwrap();
        assert_eq!(open().stage(), Stage::Empty);

        fs::create_dir_all(folder.join("rabbit@a.b.c/quorum")).unwrap();
        assert_eq!(open().stage(), Stage::Member);
        fs::remove_file(folder.join(RECORD_FILE)).unwrap();
        assert_eq!(open().stage(), Stage::Member);

        fs::write(folder.join(RECORD_FILE), "\0\0").unwrap();
        assert_eq!(open().stage(), Stage::Member);
        fs::write(folder.join(RECORD_FILE), r#"{"version":1,"stage":"left","clusterId":"c","mates":[]}"#).unwrap();
        assert_eq!(open().stage(), Stage::Left);

        open().move_aside().unwrap();
        assert_eq!(open().stage(), Stage::Empty);
        open().erase().unwrap();
        assert!(root.path().join(former).join("rabbit@a.b.c/quorum").exists());
    }

    #[test]
    fn only_a_member_whose_folders_are_known_is_tied_to_them() {
        let record = Record { folders: Some(String::new()), ..Record::new(Stage::Member) };
        assert!(record.has_data_outside("RABBITMQ_QUORUM_DIR=/a") && !record.has_data_outside(""));
        assert!(!Record { stage: Stage::Left, ..record }.has_data_outside("RABBITMQ_QUORUM_DIR=/a"));
        assert!(!Record::new(Stage::Member).has_data_outside("RABBITMQ_QUORUM_DIR=/a"));
    }

    #[test]
    fn a_node_was_reset_if_it_has_lost_its_peers_and_has_another_id() {
        let nodes = ["a", "b"].map(|name| NodeName(name.into()));
        let record = Record { cluster_id: "old".into(), peers: nodes[1..].into(), ..Record::new(Stage::Member) };
        assert!(record.is_reset("new", &nodes[..1]));
        assert!(!record.is_reset("new", &nodes) && !record.is_reset("old", &nodes[..1]));
        assert!(!Record { peers: Vec::new(), ..record }.is_reset("new", &nodes[..1]));
    }
}
