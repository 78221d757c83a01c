//! Incremental backups of any tar archive: the blocks whose checksums differ from those of an earlier archive.
//!
//! No engine's format is involved, so a chain gives back exactly the files of its last archive, whichever replica each
//! archive came from. `docs/repositories.md` has the formats.

mod changes;
mod checksums;
mod folder;

#[cfg(test)]
mod tests;

use std::io::{self, Read, Write};

use anyhow::{Result, bail};

use self::changes::Record;
pub use self::{
    checksums::{BlockChecksums, Scheme},
    folder::{apply, unpack},
};

/// The size of a tar header.
pub const HEADER_BYTES: usize = 512;
/// A multiple of every block size.
const BUFFER_BYTES: usize = 256 << 10;

/// Whether a stream that begins with these bytes is a tar archive.
pub fn is_archive(start: &[u8]) -> bool {
    start.get(257..262) == Some(b"ustar")
}

/// Copies `archive` to `data`, and writes the checksums of its blocks to `checksums`.
pub fn copy(archive: impl Read, data: impl Write, scheme: Scheme, checksums: impl Write) -> Result<()> {
    scan(Tee { source: archive, copy: data }, io::sink(), scheme, None, checksums)
}

/// Writes to `changes` what [`apply`] needs to turn the files of `parent` into those of `archive`, and to
/// `checksums` what [`BlockChecksums::advance`] needs.
pub fn compare(archive: impl Read, changes: impl Write, parent: BlockChecksums, checksums: impl Write) -> Result<()> {
    scan(archive, changes, parent.scheme, Some(parent), checksums)
}

fn scan(
    archive: impl Read,
    mut changes: impl Write,
    scheme: Scheme,
    mut parent: Option<BlockChecksums>,
    mut checksums: impl Write,
) -> Result<()> {
    let mut archive = tar::Archive::new(archive);
    let mut buffer = vec![0; BUFFER_BYTES];
    scheme.write(&mut checksums)?;
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path_bytes().into_owned();
        let size = entry.size();
        match entry.header().entry_type() {
            tar::EntryType::Regular => Record::File { path: path.clone(), size }.write(&mut changes)?,
            tar::EntryType::Directory => {
                Record::Folder { path }.write(&mut changes)?;
                continue;
            }
            _ => bail!("{} is neither a file nor a folder", String::from_utf8_lossy(&path)),
        }
        checksums::write_file_header(&mut checksums, &path, size.div_ceil(scheme.block_bytes.into()))?;
        let mut earlier = parent.as_mut().map(|parent| parent.take(&path)).transpose()?;
        for start in (0..size).step_by(BUFFER_BYTES) {
            let bytes = &mut buffer[..(size - start).min(BUFFER_BYTES as u64) as usize];
            entry.read_exact(bytes)?;
            let mut offset = start;
            for block in bytes.chunks(scheme.block_bytes as usize) {
                let checksum = scheme.checksum(block);
                let before = earlier.as_mut().map(|earlier| earlier.next()).transpose()?.flatten();
                checksums.write_all(&(checksum ^ before.unwrap_or(0)).to_be_bytes())?;
                if earlier.is_some() && before != Some(checksum) {
                    Record::Block { offset, length: block.len() as u32 }.write(&mut changes)?;
                    changes.write_all(block)?;
                }
                offset += block.len() as u64;
            }
        }
    }
    // The source fails at its end if it is incomplete.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    changes.flush()?;
    Ok(checksums.flush()?)
}

struct Tee<R, W> {
    source: R,
    copy: W,
}

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.copy.write_all(&buffer[..count])?;
        Ok(count)
    }
}

fn read_array<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).map(|()| bytes)
}

fn write_path(sink: &mut impl Write, path: &[u8]) -> io::Result<()> {
    sink.write_all(&u16::try_from(path.len()).map_err(io::Error::other)?.to_be_bytes())?;
    sink.write_all(path)
}

fn read_path(source: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut path = vec![0; u16::from_be_bytes(read_array(source)?).into()];
    source.read_exact(&mut path).map(|()| path)
}
