//! Turns an unpacked physical backup into the data directory that a clone's recipient would have.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};

use super::archive::{IS_REDO_LOG, MANIFEST_FILE, Manifest, OWN_FOLDER};

/// With these the server creates the schemas' folders and the tables of other engines at its first start.
const CLONE_STATUS_FILES: [&str; 2] = ["#clone/#status_fix", "#clone/#status_recovery"];
const NEW_TABLESPACE_PAGES: u64 = 7;
const DEFAULT_PAGE_BYTES: u64 = 16 << 10;

fn within(data: &Path, path: &str) -> Result<PathBuf> {
    let is_inside = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_inside, "{path} leads out of the data directory");
    Ok(data.join(path))
}

fn create_parent(path: &Path) -> Result<()> {
    Ok(path.parent().map_or(Ok(()), fs::create_dir_all)?)
}

fn open(path: &Path) -> Result<File> {
    create_parent(path)?;
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
        .with_context(|| format!("cannot write {path:?}"))
}

/// The sizes of a tablespace's pages, in memory and in its file.
fn page_bytes(flags: u32) -> (u64, u64) {
    let size = |shift: u32| Some((flags >> shift) & 15).filter(|code| *code > 0).map(|code| 512_u64 << code);
    let logical = size(6).unwrap_or(DEFAULT_PAGE_BYTES);
    (logical, size(1).unwrap_or(logical))
}

/// The first page of an empty tablespace, by which recovery knows the file that its redo log is for.
fn first_page(space_id: u32, flags: u32) -> Vec<u8> {
    let is_compressed = (flags >> 1) & 15 != 0;
    let size = page_bytes(flags).1 as usize;
    let mut page = vec![0; size];
    for (offset, value) in [(34, space_id), (38, space_id), (54, flags)] {
        page[offset..offset + 4].copy_from_slice(&value.to_be_bytes());
    }
    let crc = |range: std::ops::Range<usize>| crc_fast::crc32_iscsi(&page[range]);
    let checksum =
        if is_compressed { crc(4..16) ^ crc(24..26) ^ crc(34..size) } else { crc(4..26) ^ crc(38..size - 8) };
    page[..4].copy_from_slice(&checksum.to_be_bytes());
    if !is_compressed {
        page[size - 8..size - 4].copy_from_slice(&checksum.to_be_bytes());
    }
    page
}

pub fn assemble(data: &Path) -> Result<()> {
    let own = data.join(OWN_FOLDER);
    let manifest: Manifest = serde_json::from_slice(&fs::read(own.join(MANIFEST_FILE))?)?;
    // Two files may have swapped their names, so all that move are first put aside.
    let aside = |index: &u32| own.join(format!("moved-{index}"));
    let moved = || manifest.files.iter().filter(|(_, entry)| entry.stored_as != entry.path);
    for (index, stored) in moved().filter_map(|(index, entry)| Some((index, entry.stored_as.as_ref()?))) {
        let stored = within(data, stored)?;
        fs::rename(&stored, aside(index))?;
        // The folder of a dropped schema would keep one of that name from being created.
        let _ = stored.parent().map(fs::remove_dir);
    }
    for (index, entry) in moved() {
        let Some(path) = entry.path.as_ref().map(|path| within(data, path)).transpose()? else { continue };
        if entry.stored_as.is_some() {
            create_parent(&path)?;
            fs::rename(aside(index), path)?;
        } else if let Some((space_id, flags)) = entry.created {
            let file = open(&path)?;
            file.write_all_at(&first_page(space_id, flags), 0)?;
            file.set_len(NEW_TABLESPACE_PAGES * page_bytes(flags).0)?;
        }
    }
    for number in 0..manifest.writes {
        let path = own.join(number.to_string());
        apply_writes(data, &manifest, &fs::read(&path)?)?;
        fs::remove_file(path)?;
    }
    for (index, entry) in &manifest.files {
        let Some(path) = &entry.path else { continue };
        let file = open(&within(data, path)?)?;
        let length = file.metadata()?.len();
        let is_tablespace = index & IS_REDO_LOG == 0 && path != "ib_buffer_pool";
        let wanted = if is_tablespace && length >= entry.size {
            aligned_size(&within(data, path)?, length)?
        } else {
            entry.size
        };
        file.set_len(wanted.max(length))?;
    }
    // The server needs this folder before it creates those of the other schemas.
    fs::create_dir_all(data.join("mysql"))?;
    CLONE_STATUS_FILES.iter().try_for_each(|name| open(&data.join(name)).map(drop))?;
    Ok(fs::remove_dir_all(own)?)
}

/// Recovery expects a tablespace of more than one extent to end with a whole one.
fn aligned_size(path: &Path, length: u64) -> Result<u64> {
    let mut flags = [0; 4];
    if length <= DEFAULT_PAGE_BYTES || File::open(path)?.read_exact_at(&mut flags, 54).is_err() {
        return Ok(length);
    }
    let (logical, physical) = page_bytes(u32::from_be_bytes(flags));
    let extent = physical * ((1 << 20) / logical).max(64);
    Ok(if length > extent { length.next_multiple_of(extent) } else { length })
}

fn apply_writes(data: &Path, manifest: &Manifest, mut writes: &[u8]) -> Result<()> {
    let mut current: Option<(u32, File)> = None;
    while !writes.is_empty() {
        let (index, offset, bytes) = next_write(&mut writes).context("its changed pages are cut short")?;
        let entry = manifest.files.get(&index).context("it has pages of a file that it does not list")?;
        let Some(path) = &entry.path else { continue };
        let file = match current.take() {
            Some((last, file)) if last == index => file,
            _ => open(&within(data, path)?)?,
        };
        file.write_all_at(bytes, offset)?;
        current = Some((index, file));
    }
    Ok(())
}

fn next_write<'a>(writes: &mut &'a [u8]) -> Option<(u32, u64, &'a [u8])> {
    let index = u32::from_be_bytes(writes.split_off(..4)?.try_into().ok()?);
    let offset = u64::from_be_bytes(writes.split_off(..8)?.try_into().ok()?);
    let length = u32::from_be_bytes(writes.split_off(..4)?.try_into().ok()?);
    Some((index, offset, writes.split_off(..length as usize)?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn files_end_up_under_their_last_names_with_their_changed_pages() {
        let folder = tempfile::tempdir().unwrap();
        let data = folder.path();
        let entry = |stored: Option<&str>, path: Option<&str>| json!({"storedAs": stored, "path": path, "size": 4});
        let files = json!({
            "1": entry(Some("d/a.ibd"), Some("d/b.ibd")),
            "2": entry(Some("d/b.ibd"), Some("d/a.ibd")),
            "3": entry(Some("gone/c.ibd"), None),
            "4": {"path": "new/c.ibd", "size": 0, "created": [9, 0x4021]},
        });
        let write = |index: u32| [&index.to_be_bytes()[..], &1_u64.to_be_bytes(), &1_u32.to_be_bytes(), b"!"].concat();
        for (path, content) in [
            ("d/a.ibd", b"aaaa".to_vec()),
            ("d/b.ibd", b"bb".to_vec()),
            ("gone/c.ibd", b"cccc".to_vec()),
            ("#ashlar/0", [write(1), write(3)].concat()),
            ("#ashlar/files.json", json!({"files": files, "writes": 1}).to_string().into()),
        ] {
            open(&data.join(path)).unwrap().write_all_at(&content, 0).unwrap();
        }
        assemble(data).unwrap();
        assert_eq!(["d/a.ibd", "d/b.ibd"].map(|path| fs::read(data.join(path)).unwrap()), [b"bb\0\0", b"a!aa"]);
        let created = fs::read(data.join("new/c.ibd")).unwrap();
        assert_eq!((created.len(), &created[34..42]), (7 << 14, &[0, 0, 0, 9, 0, 0, 0, 9][..]));
        assert!(!data.join("gone").exists() && !data.join(OWN_FOLDER).exists());
    }
}
