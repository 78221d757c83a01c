//! The checksum of each block of an archive's files.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
};

use anyhow::{Result, anyhow, ensure};
use ring::rand::{SystemRandom, generate};
use twox_hash::XxHash3_64;

use super::{read_array, read_path, write_path};

/// Blocks are smaller than an engine's pages, because a changed row leaves most of its page as it was.
const MIN_BLOCK_BYTES: u64 = 1 << 10;
const MAX_BLOCK_BYTES: u64 = 64 << 10;
const DEFAULT_BLOCK_BYTES: u64 = 8 << 10;
/// Blocks grow with the data, so that their checksums take at most 512 MiB, of which a worker has two on its disk.
const MAX_BLOCKS: u64 = 64 << 20;
const SCHEME_BYTES: usize = 12;

/// How the backups of one chain are cut into blocks and checksummed.
#[derive(Clone, Copy)]
pub struct Scheme {
    pub(super) block_bytes: u32,
    /// Random, so that nobody who writes rows can give two blocks the same checksum.
    seed: u64,
}

impl Scheme {
    /// For a new chain whose data has about this size.
    pub fn new(bytes: Option<u64>) -> Result<Self> {
        let block_bytes = bytes.map_or(DEFAULT_BLOCK_BYTES, |bytes| (bytes / MAX_BLOCKS + 1).next_power_of_two());
        let seed = generate(&SystemRandom::new()).map_err(|_| anyhow!("the kernel gives no random bytes"))?;
        Ok(Self {
            block_bytes: block_bytes.clamp(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES) as u32,
            seed: u64::from_be_bytes(seed.expose()),
        })
    }

    pub(super) fn checksum(self, block: &[u8]) -> u64 {
        XxHash3_64::oneshot_with_seed(self.seed, block)
    }

    pub(super) fn write(self, sink: &mut impl Write) -> io::Result<()> {
        sink.write_all(&self.block_bytes.to_be_bytes())?;
        sink.write_all(&self.seed.to_be_bytes())
    }
}

pub(super) fn write_file_header(sink: &mut impl Write, path: &[u8], blocks: u64) -> io::Result<()> {
    write_path(sink, path)?;
    sink.write_all(&blocks.to_be_bytes())
}

/// The checksums of an earlier backup, in a local file. Memory holds only where those of each file begin.
pub struct BlockChecksums {
    pub(super) scheme: Scheme,
    file: BufReader<File>,
    /// The position and the number of each path's checksums.
    files: HashMap<Vec<u8>, (u64, u64)>,
}

impl BlockChecksums {
    pub fn open(file: File) -> Result<Self> {
        let mut file = BufReader::new(file);
        file.rewind()?;
        let block_bytes = u32::from_be_bytes(read_array(&mut file)?);
        let is_valid =
            block_bytes.is_power_of_two() && (MIN_BLOCK_BYTES..=MAX_BLOCK_BYTES).contains(&block_bytes.into());
        ensure!(is_valid, "its blocks have {block_bytes} bytes");
        let scheme = Scheme { block_bytes, seed: u64::from_be_bytes(read_array(&mut file)?) };
        let mut files = HashMap::new();
        while !file.fill_buf()?.is_empty() {
            let path = read_path(&mut file)?;
            let count = u64::from_be_bytes(read_array(&mut file)?);
            files.insert(path, (file.stream_position()?, count));
            file.seek_relative(count.saturating_mul(8).try_into()?)?;
        }
        Ok(Self { scheme, file, files })
    }

    /// The checksums of the increment that follows, in the empty `file`. An increment stores each checksum XORed with
    /// its parent's, so that those of unchanged blocks take no room.
    pub fn advance(mut self, differences: impl Read, file: File) -> Result<Self> {
        let mut differences = BufReader::new(differences);
        let mut sink = BufWriter::new(file);
        sink.write_all(&read_array::<SCHEME_BYTES>(&mut differences)?)?;
        while !differences.fill_buf()?.is_empty() {
            let path = read_path(&mut differences)?;
            let count = u64::from_be_bytes(read_array(&mut differences)?);
            write_file_header(&mut sink, &path, count)?;
            let mut earlier = self.take(&path)?;
            for _ in 0..count {
                let checksum = u64::from_be_bytes(read_array(&mut differences)?) ^ earlier.next()?.unwrap_or(0);
                sink.write_all(&checksum.to_be_bytes())?;
            }
        }
        Self::open(sink.into_inner()?)
    }

    /// A path's checksums are given out once. If an archive has the path twice, its first entry changes the file, so
    /// the second must be stored whole.
    pub(super) fn take(&mut self, path: &[u8]) -> io::Result<FileChecksums<'_>> {
        let (position, left) = self.files.remove(path).unwrap_or_default();
        self.file.seek(SeekFrom::Start(position))?;
        Ok(FileChecksums { file: &mut self.file, left })
    }
}

pub(super) struct FileChecksums<'a> {
    file: &'a mut BufReader<File>,
    left: u64,
}

impl FileChecksums<'_> {
    /// The checksum of the next block, or None beyond the end of the file.
    pub fn next(&mut self) -> io::Result<Option<u64>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        Ok(Some(u64::from_be_bytes(read_array(self.file)?)))
    }
}
