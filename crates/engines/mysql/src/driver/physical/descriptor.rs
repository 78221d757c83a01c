//! The descriptors by which InnoDB says what a clone sends next. Their numbers are big-endian.

use anyhow::{Context as _, Result, bail, ensure};

const VERSION: u32 = 100;
const STAGE_BEGINS: u16 = 1;
/// From the server, it marks a descriptor that only keeps the connection alive.
const ACKNOWLEDGES: u16 = 2;
const IS_ENCRYPTED: u16 = 1 << 2;
const IS_DROPPED: u16 = 1 << 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Start,
    Files,
    Pages,
    RedoLog,
    Done,
}

pub enum Descriptor {
    Ignored,
    StageBegins(Stage),
    StageEnds { acknowledgement: Vec<u8> },
    File(File),
    Data(Data),
}

pub struct File {
    /// The stage that the server is in. Changes to files come just before their stage begins.
    pub stage: Stage,
    pub index: u32,
    /// Empty for a file of the redo log.
    pub path: String,
    pub size: u64,
    pub space_id: u32,
    pub space_flags: u32,
    pub is_dropped: bool,
}

/// Announces the bytes that come next.
pub struct Data {
    pub index: u32,
    pub offset: u64,
    pub length: u32,
    /// The size that the file has by now.
    pub file_size: u64,
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn bytes<const N: usize>(&self, at: usize) -> Result<[u8; N]> {
        self.0.get(at..).and_then(<[u8]>::first_chunk).copied().context("a descriptor of the clone is cut short")
    }

    fn u32(&self, at: usize) -> Result<u32> {
        self.bytes(at).map(u32::from_be_bytes)
    }

    fn u64(&self, at: usize) -> Result<u64> {
        self.bytes(at).map(u64::from_be_bytes)
    }

    fn stage(&self) -> Result<Stage> {
        Ok(match self.u32(12)? {
            1 => Stage::Start,
            2 => Stage::Files,
            3 => Stage::Pages,
            4 => Stage::RedoLog,
            5 => Stage::Done,
            other => bail!("the clone has a stage {other}, which is not known"),
        })
    }
}

impl Descriptor {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let fields = Fields(bytes);
        ensure!(
            fields.u32(0)? == VERSION,
            "the clone has descriptors of version {}, which is not known",
            fields.u32(0)?
        );
        Ok(match fields.u32(8)? {
            2 => Self::Ignored,
            3 => match u16::from_be_bytes(fields.bytes(44)?) {
                flags if flags & ACKNOWLEDGES != 0 => Self::Ignored,
                flags if flags & STAGE_BEGINS != 0 => Self::StageBegins(fields.stage()?),
                flags => {
                    Self::StageEnds { acknowledgement: [&bytes[..44], &(flags | ACKNOWLEDGES).to_be_bytes()].concat() }
                }
            },
            4 => {
                let flags = u16::from_be_bytes(fields.bytes(40)?);
                let name = bytes.get(62..62 + fields.u32(58)? as usize).context("a file's name is cut short")?;
                let path = str::from_utf8(name)?.trim_end_matches('\0').trim_start_matches("./").to_owned();
                ensure!(flags & IS_ENCRYPTED == 0, "it has encrypted files, and a restore would lack their key");
                Self::File(File {
                    stage: fields.stage()?,
                    index: fields.u32(46)?,
                    path,
                    size: fields.u64(16)?,
                    space_id: fields.u32(42)?,
                    space_flags: fields.u32(32)?,
                    is_dropped: flags & IS_DROPPED != 0,
                })
            }
            5 => Self::Data(Data {
                index: fields.u32(28)?,
                length: fields.u32(32)?,
                offset: fields.u64(36)?,
                file_size: fields.u64(44)?,
            }),
            other => bail!("the clone has a descriptor of type {other}, which is not known"),
        })
    }
}
