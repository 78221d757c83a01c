//! The server's data files: detecting damage, and moving them aside before a full sync.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result};
use ashlar_agent::Context;
use ashlar_engine_kit::driver::remove_folder;
use ashlar_protocol::Waiting;

use super::{
    Flavor,
    cluster::{NODES_FILE, saved_view},
    config,
    server::Server,
    waiting,
};

pub const SNAPSHOT: &str = "/data/dump.rdb";
pub const AOF_FOLDER: &str = "/data/appendonlydir";
pub const MANIFEST: &str = "/data/appendonlydir/appendonly.aof.manifest";
/// Holds files that did not load, until the full sync that replaces them is complete.
pub const DAMAGED_FOLDER: &str = "/data/damaged";
/// Holds data that the primary never had. Only the user removes it.
pub const SUPERSEDED_FOLDER: &str = "/data/superseded";

/// An AOF up to this size is empty. A server that crashes in its first start leaves one without a manifest.
const EMPTY_AOF_BYTES: u64 = 256;
const CHECK_TIMEOUT: Duration = Duration::from_secs(3600);

/// Whether the volume holds an append-only file (AOF), which lacks at most the server's last second of writes.
pub fn has_aof(context: &Context) -> bool {
    fs::read_dir(context.path(AOF_FOLDER)).is_ok_and(|mut files| files.next().is_some())
}

pub fn has_data(context: &Context) -> bool {
    has_aof(context) || context.path(SNAPSHOT).exists()
}

pub fn uses_aof(context: &Context, flavor: Flavor) -> std::io::Result<bool> {
    let settings = fs::read_to_string(context.path(&format!("/etc/conf/{}.conf", flavor.name())))?;
    Ok(config::read(&settings).get("appendonly").is_some_and(|value| value.eq_ignore_ascii_case("yes")))
}

/// Whether the server would start with data. With `appendonly yes` it ignores the snapshot, even if the AOF is gone.
pub fn starts_with_data(context: &Context, flavor: Flavor) -> bool {
    has_aof(context) || (has_data(context) && !uses_aof(context, flavor).unwrap_or(false))
}

/// A missing file without which the server would still start, but drop its keys.
pub fn missing_file(context: &Context, is_shard: bool) -> Option<&'static str> {
    let files = fs::read_dir(context.path(AOF_FOLDER)).into_iter().flatten().flatten();
    let bytes: u64 = files.filter_map(|file| Some(file.metadata().ok()?.len())).sum();
    let is_missing = |path: &&str| !fs::metadata(context.path(path)).is_ok_and(|file| file.len() > 0);
    let needed = [(bytes > EMPTY_AOF_BYTES).then_some(MANIFEST), (is_shard && has_data(context)).then_some(NODES_FILE)];
    needed.into_iter().flatten().find(is_missing)
}

/// Moves the data into `folder`, replacing its contents. `nodes.conf` moves last, so the data is never left without it.
pub async fn move_aside(context: &Context, folder: &str) -> Result<()> {
    let target = context.path(folder);
    remove_folder(&target).await?;
    let moving = || {
        fs::create_dir(&target)?;
        let files: Vec<PathBuf> = [AOF_FOLDER, SNAPSHOT, NODES_FILE].map(|path| context.path(path)).into();
        for file in files.iter().filter(|file| file.exists()) {
            fs::rename(file, target.join(file.file_name().unwrap_or_default()))?;
        }
        fs::File::open(target.parent().unwrap_or(Path::new("/")))?.sync_all()
    };
    tracing::warn!("moving the data to {folder}, to copy it from the primary");
    moving().with_context(|| format!("cannot move the data to {folder}"))
}

/// The AOF files that a server loads. None if the manifest is damaged.
fn aof_files(manifest: &Path) -> Option<Vec<PathBuf>> {
    let mut files = Vec::new();
    for line in fs::read_to_string(manifest).ok()?.lines().filter(|line| !line.starts_with('#')) {
        match Vec::from_iter(line.split(' ')).as_slice() {
            ["file", name, "seq", _, "type", "b" | "i", ..] => files.push(manifest.with_file_name(name)),
            // A history file, which a rewrite has replaced.
            ["file", _, "seq", _, "type", "h", ..] => {}
            _ => return None,
        }
    }
    Some(files).filter(|files| !files.is_empty())
}

impl Server {
    /// The file that kept the server from starting, according to the engine's own checker.
    pub async fn find_damage(&self) -> Option<&'static str> {
        if self.context.path(NODES_FILE).exists() && saved_view(&self.context).is_none() {
            return Some(NODES_FILE);
        }
        let file = if has_aof(&self.context) { MANIFEST } else { SNAPSHOT };
        let path = Some(self.context.path(file)).filter(|path| path.exists())?;
        let parts = match (self.flavor, file) {
            // Given the manifest, Valkey 9's checker reports every base file as damaged.
            (Flavor::Valkey, MANIFEST) => aof_files(&path),
            _ => Some(vec![path]),
        };
        let Some(parts) = parts else { return Some(file) };
        for part in parts {
            let checker = if part.extension().is_some_and(|extension| extension == "rdb") { "rdb" } else { "aof" };
            let mut command = self.command();
            // The server binary acts as the checker when it is run under the checker's name.
            command.arg0(format!("{}-check-{checker}", self.flavor.name())).arg(part);
            if !ashlar_agent::output(&mut command, CHECK_TIMEOUT).await.ok()?.status.success() {
                return Some(file);
            }
        }
        None
    }

    /// The wait reason of a server that has a damaged file and no peer to sync from.
    pub fn damaged_file_reason(&self, file: &str) -> Waiting {
        let repair = match (self.flavor, file) {
            (Flavor::Redis, MANIFEST) => format!("Repair it with `redis-check-aof --fix {MANIFEST}`"),
            (Flavor::Valkey, MANIFEST) => "Repair its last .incr.aof file with `valkey-check-aof --fix FILE`".into(),
            _ => "Put back a good copy of the file".into(),
        };
        let what = if file == MANIFEST { AOF_FOLDER } else { file };
        waiting(
            format!("{what} is damaged, and no other pod is known to have all of its data"),
            &format!("{repair} and delete the pod, or restore a backup. To give this data up, delete the pod's claim."),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn volume(files: &[(&str, usize)]) -> (tempfile::TempDir, Context) {
        let root = tempfile::tempdir().unwrap();
        let context = Context::new([("ASHLAR_ROOT".into(), root.path().display().to_string())].into());
        fs::create_dir_all(context.path(AOF_FOLDER)).unwrap();
        for (path, bytes) in files {
            fs::write(context.path(path), vec![b'x'; *bytes]).unwrap();
        }
        (root, context)
    }

    #[test]
    fn an_aof_without_its_manifest_or_nodes_conf_is_damaged() {
        const BASE: &str = "/data/appendonlydir/appendonly.aof.1.base.rdb";
        for (files, is_shard, expected) in [
            (&[][..], true, None),
            (&[(BASE, 88)], false, None),
            (&[(BASE, 5000)], false, Some(MANIFEST)),
            (&[(BASE, 5000), (MANIFEST, 40)], false, None),
            (&[(BASE, 5000), (MANIFEST, 40), (NODES_FILE, 0)], true, Some(NODES_FILE)),
            (&[(BASE, 5000), (MANIFEST, 40), (NODES_FILE, 90)], true, None),
        ] {
            assert_eq!(missing_file(&volume(files).1, is_shard), expected, "{files:?}");
        }
    }

    #[test]
    fn a_server_with_appendonly_ignores_its_snapshot() {
        for (file, appendonly, expected) in [(SNAPSHOT, "yes", false), (SNAPSHOT, "no", true), (MANIFEST, "yes", true)]
        {
            let (_root, context) = volume(&[(file, 40)]);
            fs::create_dir_all(context.path("/etc/conf")).unwrap();
            fs::write(context.path("/etc/conf/redis.conf"), format!("appendonly {appendonly}\n")).unwrap();
            assert_eq!(starts_with_data(&context, Flavor::Redis), expected, "{file} {appendonly}");
        }
    }

    #[test]
    fn a_manifest_names_the_files_to_check() {
        let (_root, context) = volume(&[]);
        let listed = |text: &str| {
            fs::write(context.path(MANIFEST), text).unwrap();
            aof_files(&context.path(MANIFEST))
        };
        let expected = ["2.rdb", "2.aof"].map(|name| context.path(AOF_FOLDER).join(name)).to_vec();
        let whole = "file 2.rdb seq 2 type b\nfile 1.aof seq 1 type h\nfile 2.aof seq 2 type i startoffset 9\n";
        assert_eq!(listed(whole), Some(expected));
        assert_eq!([listed(""), listed("file 2.rdb seq 2 type b\nfile 2.aof se")], [None, None]);
    }

    #[tokio::test]
    async fn data_that_is_moved_aside_is_kept() {
        let (_root, context) = volume(&[(MANIFEST, 40), (SNAPSHOT, 7)]);
        move_aside(&context, DAMAGED_FOLDER).await.unwrap();
        assert!(!has_data(&context));
        assert_eq!(fs::read(context.path("/data/damaged/dump.rdb")).unwrap().len(), 7);
        assert!(context.path("/data/damaged/appendonlydir/appendonly.aof.manifest").exists());
    }
}
