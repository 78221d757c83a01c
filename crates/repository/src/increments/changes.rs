//! The records that an incremental backup consists of.

use std::io::{self, BufRead, Write};

use super::{read_array, read_path, write_path};

/// Every folder and file of the archive has a record, so whatever has none was removed.
pub enum Record {
    Folder {
        path: Vec<u8>,
    },
    File {
        path: Vec<u8>,
        size: u64,
    },
    /// The bytes that follow belong in the last file.
    Block {
        offset: u64,
        length: u32,
    },
}

impl Record {
    pub fn write(&self, sink: &mut impl Write) -> io::Result<()> {
        match self {
            Self::Folder { path } => {
                sink.write_all(b"D")?;
                write_path(sink, path)
            }
            Self::File { path, size } => {
                sink.write_all(b"F")?;
                write_path(sink, path)?;
                sink.write_all(&size.to_be_bytes())
            }
            Self::Block { offset, length } => {
                sink.write_all(&[&b"B"[..], &offset.to_be_bytes(), &length.to_be_bytes()].concat())
            }
        }
    }

    /// Returns None at the end.
    pub fn read(source: &mut impl BufRead) -> io::Result<Option<Self>> {
        if source.fill_buf()?.is_empty() {
            return Ok(None);
        }
        Ok(Some(match &read_array(source)? {
            b"D" => Self::Folder { path: read_path(source)? },
            b"F" => Self::File { path: read_path(source)?, size: u64::from_be_bytes(read_array(source)?) },
            b"B" => Self::Block {
                offset: u64::from_be_bytes(read_array(source)?),
                length: u32::from_be_bytes(read_array(source)?),
            },
            _ => return Err(io::Error::other("it has a record from a newer Ashlar")),
        }))
    }
}
