//! Writes the files of a full backup, and the changes of incremental ones, into a local folder.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs::{self, DirBuilder, File},
    io::{BufReader, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    },
    path::{Component, Path, PathBuf},
    sync::mpsc::{SyncSender, sync_channel},
};

use anyhow::{Context, Result, bail, ensure};

use super::{BUFFER_BYTES, changes::Record};

/// How much of a file is written before the disk is asked to take it.
const FLUSH_BYTES: u64 = 32 << 20;

fn local_path(folder: &Path, path: &[u8]) -> Result<PathBuf> {
    let path = Path::new(OsStr::from_bytes(path));
    let parts = path.components().filter(|part| *part != Component::CurDir);
    ensure!(parts.clone().all(|part| matches!(part, Component::Normal(_))), "{path:?} leads out of its folder");
    Ok(folder.components().chain(parts).collect())
}

fn create_folder(path: &Path) -> Result<()> {
    if path.is_file() {
        fs::remove_file(path)?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(|| format!("cannot create {path:?}"))
}

fn open_file(path: &Path) -> Result<File> {
    if path.is_dir() {
        fs::remove_dir_all(path)?;
    }
    path.parent().map_or(Ok(()), create_folder)?;
    let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path);
    file.with_context(|| format!("cannot write {path:?}"))
}

/// A thread that writes files to the disk while others are still being unpacked. It only saves time: the caller must
/// still sync the file system. Written pages leave the cache, so that a restore does not push out those of the node's
/// other pods, and can use the same memory again.
fn flusher() -> SyncSender<File> {
    let (sender, receiver) = sync_channel::<File>(1);
    std::thread::spawn(move || {
        for file in receiver {
            let _ = file.sync_data();
            #[cfg(target_os = "linux")]
            let _ = nix::fcntl::posix_fadvise(&file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        }
    });
    sender
}

/// Unpacks a tar archive of files and folders, which only their owner may read.
pub fn unpack(archive: &mut dyn Read, folder: &Path) -> Result<()> {
    let flusher = flusher();
    let mut buffer = vec![0; BUFFER_BYTES];
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let path = local_path(folder, &entry.path_bytes())?;
        let size = entry.size();
        match entry.header().entry_type() {
            tar::EntryType::Directory => create_folder(&path)?,
            tar::EntryType::Regular => {
                let mut file = open_file(&path)?;
                for start in (0..size).step_by(BUFFER_BYTES) {
                    let bytes = &mut buffer[..(size - start).min(BUFFER_BYTES as u64) as usize];
                    entry.read_exact(bytes)?;
                    file.write_all(bytes).with_context(|| format!("cannot write {path:?}"))?;
                    if start > 0 && start.is_multiple_of(FLUSH_BYTES) {
                        let _ = flusher.try_send(file.try_clone()?);
                    }
                }
                file.set_len(size)?;
            }
            // A backup of the first release may have the links of tablespaces.
            _ => _ = entry.unpack_in(folder)?,
        }
    }
    Ok(())
}

/// Applies an incremental backup in place, to a folder that holds exactly the files of its parent.
pub fn apply(changes: &mut dyn Read, folder: &Path) -> Result<()> {
    let mut changes = BufReader::with_capacity(BUFFER_BYTES, changes);
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut listed = HashSet::new();
    let mut file = None;
    while let Some(record) = Record::read(&mut changes)? {
        match record {
            Record::Folder { path } => {
                let path = local_path(folder, &path)?;
                create_folder(&path)?;
                listed.insert(path);
            }
            Record::File { path, size } => {
                let path = local_path(folder, &path)?;
                file.insert(open_file(&path)?).set_len(size)?;
                listed.insert(path);
            }
            Record::Block { offset, length } => {
                let (Some(file), Some(bytes)) = (&file, buffer.get_mut(..length as usize)) else {
                    bail!("it has a block that fits no file");
                };
                changes.read_exact(bytes)?;
                file.write_all_at(bytes, offset)?;
            }
        }
    }
    remove_unlisted(folder, &listed).map(drop)
}

/// Returns whether anything is left in the folder. An archive need not list the folders that its files are in.
fn remove_unlisted(folder: &Path, listed: &HashSet<PathBuf>) -> Result<bool> {
    let mut has_contents = false;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        let is_folder = entry.file_type()?.is_dir();
        if (is_folder && remove_unlisted(&path, listed)?) || listed.contains(&path) {
            has_contents = true;
        } else if is_folder {
            fs::remove_dir(path)?;
        } else {
            fs::remove_file(path)?;
        }
    }
    Ok(has_contents)
}
