//! Sends the transactions that were committed between two marks, out of the server's binlogs.

use std::io::SeekFrom;

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::Sink;
use ashlar_protocol::failover::Position;
use serde::{Deserialize, Serialize};
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt, BufReader},
};

use super::{
    MySql,
    binlog::{GtidRanges, HEADER_BYTES, Header, Kind, MAGIC},
};

const BUFFER_BYTES: usize = 256 << 10;

/// A mark in the archive: the GTIDs that were committed by then.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cursor {
    pub executed: Position,
    /// Only a hint that shortens the search. Each server has its own binlog files.
    pub place: Option<BinlogPosition>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BinlogPosition {
    server: String,
    file: String,
    offset: u64,
}

/// A piece of the archive: a line of JSON with the GTIDs that came before it, and then binlog events.
struct Piece<'a, 's> {
    sink: &'a mut Sink<'s>,
    buffer: Vec<u8>,
    from: &'a Position,
    to: &'a Position,
    sent: GtidRanges,
}

impl Piece<'_, '_> {
    /// Returns the offset to resume from, and whether it stopped at a transaction that was not committed at the mark.
    /// Such a transaction may still be waiting for a standby, and be lost in a failover.
    async fn add_file(&mut self, file: File, size: u64, start: u64) -> Result<(u64, bool)> {
        let mut file = BufReader::with_capacity(BUFFER_BYTES, file);
        let mut magic = [0; 4];
        file.read_exact(&mut magic).await?;
        ensure!(magic == *MAGIC, "it is encrypted, which is not supported");
        let mut offset = MAGIC.len() as u64;
        let mut format = Vec::new();
        let mut is_wanted = false;
        // The end of the last whole transaction is not known, so the next search starts at its beginning.
        let mut resume = start;
        while offset + HEADER_BYTES as u64 <= size {
            let mut bytes = [0; HEADER_BYTES];
            file.read_exact(&mut bytes).await?;
            let header = Header::parse(bytes)?;
            let end = offset + HEADER_BYTES as u64 + header.body_bytes;
            if end > size {
                break;
            }
            let mut rest = (&mut file).take(header.body_bytes);
            match header.kind {
                Kind::FormatDescription | Kind::PreviousGtids => {
                    format.extend(bytes);
                    rest.read_to_end(&mut format).await?;
                }
                Kind::Gtid | Kind::TaggedGtid => {
                    let mut body = Vec::new();
                    rest.read_to_end(&mut body).await?;
                    let transaction = header.transaction(&body)?;
                    is_wanted = !transaction.is_in(self.from);
                    resume = offset;
                    if is_wanted && !transaction.is_in(self.to) {
                        return Ok((offset, true));
                    } else if is_wanted {
                        self.buffer.extend([&std::mem::take(&mut format), &bytes[..], &body].concat());
                        self.sent.add(transaction);
                    }
                }
                Kind::Content if is_wanted => {
                    self.buffer.extend(bytes);
                    while (&mut rest).take(BUFFER_BYTES as u64).read_to_end(&mut self.buffer).await? > 0 {
                        if self.buffer.len() >= BUFFER_BYTES {
                            self.flush().await?;
                        }
                    }
                }
                _ => drop(tokio::io::copy_buf(&mut rest, &mut tokio::io::sink()).await?),
            }
            offset = if end < start && header.kind != Kind::FormatDescription {
                file.seek(SeekFrom::Start(start)).await?
            } else {
                end
            };
        }
        Ok((resume, false))
    }

    async fn flush(&mut self) -> Result<()> {
        self.sink.send(&self.buffer).await?;
        self.buffer.clear();
        Ok(())
    }
}

impl MySql {
    pub async fn send_transactions(&self, from: Cursor, to: &Position, sink: &mut Sink<'_>) -> Result<Cursor> {
        let server = self.maintenance.row("SELECT @@server_uuid AS id").await?["id"].to_owned();
        let logs = self.maintenance.rows("SHOW BINARY LOGS").await?;
        let hint =
            from.place.filter(|hint| hint.server == server && logs.iter().any(|log| log["Log_name"] == hint.file));
        let buffer = format!("{}\n", serde_json::to_string(&from.executed)?).into();
        let mut piece = Piece { sink, buffer, from: &from.executed, to, sent: GtidRanges::of(&from.executed) };
        let mut place = None;
        let mut has_stopped = false;
        for log in logs.iter().skip_while(|log| hint.as_ref().is_some_and(|hint| log["Log_name"] != hint.file)) {
            let name = &log["Log_name"];
            let start = hint.as_ref().filter(|hint| hint.file == name).map_or(0, |hint| hint.offset);
            let added = async {
                piece.add_file(File::open(self.logs.join(name)).await?, log["File_size"].parse()?, start).await
            };
            let offset;
            (offset, has_stopped) = added.await.with_context(|| format!("cannot read {name}"))?;
            place = Some(BinlogPosition { server: server.clone(), file: name.into(), offset });
            if has_stopped {
                break;
            }
        }
        piece.flush().await?;
        let executed = piece.sent.position();
        ensure!(has_stopped || executed.contains(to), "the binary logs lack transactions that were committed");
        Ok(Cursor { executed, place })
    }
}
