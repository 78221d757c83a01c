//! Writes pieces of the archive as relay logs, for the server to apply.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, BufWriter, Read, Write},
    path::PathBuf,
};

use anyhow::{Context as _, Result};
use ashlar_protocol::failover::Position;

use super::binlog::{self, Copied, MAGIC};

pub const FIRST_FILE: &str = "relay-bin.000001";
const FILE_BYTES: u64 = 256 << 20;

pub struct Relay {
    folder: PathBuf,
    files: Vec<PathBuf>,
    copied: Copied,
}

impl Relay {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, files: Vec::new(), copied: Copied::default() }
    }

    fn begin_file(&mut self, content: &[u8]) -> Result<()> {
        let path = self.folder.join(format!("relay-bin.{:06}", self.files.len() + 1));
        fs::write(&path, [MAGIC, content].concat())?;
        self.files.push(path);
        Ok(())
    }

    /// Returns the transactions that came before the piece, and whether it has one that was committed after `until`.
    pub fn add(&mut self, piece: &mut dyn Read, until: i64) -> Result<(Position, bool)> {
        if self.files.last().is_none_or(|last| fs::metadata(last).is_ok_and(|metadata| metadata.len() > FILE_BYTES)) {
            self.begin_file(&[])?;
        }
        let mut file = BufWriter::new(File::options().append(true).open(self.files.last().context("no file")?)?);
        let mut piece = BufReader::new(piece);
        let mut line = String::new();
        piece.read_line(&mut line)?;
        let before = serde_json::from_str(&line)?;
        let is_over = binlog::copy_until(&mut piece, &mut file, until, &mut self.copied)?;
        file.flush()?;
        Ok((before, is_over))
    }

    /// Returns the transactions that were written, if there is any event.
    ///
    /// MySQL 8.4 checks the last relay log that has a complete transaction or a rotation, and cuts it off where an XID
    /// comes again. Every server counts XIDs from its start, so they do after a failover or a restart. A last file
    /// with nothing but a rotation keeps the server from checking any other.
    pub fn finish(mut self) -> Result<Option<Position>> {
        let Some(rotation) = binlog::rotation(&self.copied.format) else { return Ok(None) };
        self.begin_file(&[&self.copied.format[..], &self.copied.previous_gtids, &rotation].concat())?;
        let index = String::from_iter(self.files.iter().map(|path| format!("{}\n", path.display())));
        fs::write(self.folder.join("relay-bin.index"), index)?;
        Ok(Some(self.copied.transactions.position()))
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{
            binlog::examples::{begin, event, head, types},
            history::parse,
        },
        *,
    };

    const XID: u8 = 16;

    fn piece(server: u8, transactions: &[(u64, i64)]) -> Vec<u8> {
        let commit = |(number, time): &(u64, i64)| [begin(server, *number, *time), event(XID, &[7; 12])].concat();
        [b"{\"transactions\":{}}\n".to_vec(), head(), transactions.iter().flat_map(commit).collect()].concat()
    }

    #[test]
    fn transactions_of_two_primaries_with_the_same_xid_are_not_in_the_file_that_the_server_would_cut() {
        let folder = tempfile::tempdir().unwrap();
        let mut relay = Relay::new(folder.path().into());
        assert!(!relay.add(&mut &piece(0xaa, &[(1, 10)])[..], 25).unwrap().1);
        assert!(relay.add(&mut &piece(0xbb, &[(1, 20), (2, 30)])[..], 25).unwrap().1);
        let written = "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa:1,bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb:1";
        assert_eq!(relay.finish().unwrap(), parse(written).ok());

        let index = fs::read_to_string(folder.path().join("relay-bin.index")).unwrap();
        let files = Vec::from_iter(index.lines().map(|path| types(&fs::read(path).unwrap()[MAGIC.len()..])));
        assert_eq!(files, [vec![15, 35, 33, XID, 15, 35, 33, XID], vec![15, 35, 4]]);
        assert!(index.lines().next().unwrap().ends_with(FIRST_FILE));
    }
}
