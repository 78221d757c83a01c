//! Packs files into layers. The same files always give the same digest.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::image::{Descriptor, MediaType};
use tar::{Builder, EntryType, Header};

use super::store::Store;

/// The modification time of every file. It is not zero, which some programs read as "no time".
const MODIFIED: u64 = 1_700_000_000;
const STICKY: u32 = 0o1000;

/// Makes a layer that holds one executable file at `destination`.
pub fn of_program(store: &Store, destination: &Path, mut file: &File) -> Result<Descriptor> {
    file.rewind()?;
    let mut header = header(EntryType::Regular, 0o755, file.metadata()?.len());
    pack(store, |layer| Ok(layer.append_data(&mut header, destination.strip_prefix("/")?, file)?))
}

/// Makes a layer of a folder. Owners are kept, but modes are normalized so that the umask does not matter: everyone
/// may read, and only sticky folders are writable by all.
pub fn of_tree(store: &Store, root: &Path) -> Result<Descriptor> {
    pack(store, |layer| add_folder(layer, root, root))
}

fn pack(store: &Store, fill: impl FnOnce(&mut Builder<&mut dyn Write>) -> Result<()>) -> Result<Descriptor> {
    store.add_blob(MediaType::ImageLayer, |out| {
        let mut layer = Builder::new(out);
        fill(&mut layer)?;
        Ok(layer.finish()?)
    })
}

fn add_folder(layer: &mut Builder<&mut dyn Write>, root: &Path, folder: &Path) -> Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        let relative = path.strip_prefix(root)?;
        let file = path.symlink_metadata()?;
        let owned = |kind, mode, size| {
            let mut header = header(kind, mode, size);
            header.set_uid(file.uid().into());
            header.set_gid(file.gid().into());
            header
        };
        if file.is_symlink() {
            layer.append_link(&mut owned(EntryType::Symlink, 0o777, 0), relative, fs::read_link(&path)?)?;
        } else if file.is_dir() {
            let mode = if file.mode() & STICKY == 0 { 0o755 } else { 0o1777 };
            layer.append_data(&mut owned(EntryType::Directory, mode, 0), relative, io::empty())?;
            add_folder(layer, root, &path)?;
        } else {
            let mode = if file.mode() & 0o111 == 0 { 0o644 } else { 0o755 };
            let content = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            layer.append_data(&mut owned(EntryType::Regular, mode, file.len()), relative, content)?;
        }
    }
    Ok(())
}

pub fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_mtime(MODIFIED);
    header.set_uid(0);
    header.set_gid(0);
    header
}
