//! Enough of the binlog format to cut a binlog between transactions. The official image has no tool for that.

use std::io::{self, BufRead, Read, Write};

use anyhow::{Context as _, Result, ensure};
use ashlar_protocol::failover::Position;

pub const MAGIC: &[u8; 4] = b"\xFEbin";
pub const HEADER_BYTES: usize = 19;
/// The largest event that is read into memory.
const MAX_SMALL_BYTES: u64 = 16 << 20;
const QUERY: u8 = 2;
const ROTATE: u8 = 4;
/// The flag of an event that no server has written to its own log.
const ARTIFICIAL: u16 = 0x20;
const CHECKSUM_BYTES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Says how the events after it are laid out.
    FormatDescription,
    /// Follows the format description, with the GTIDs of earlier files. A server accepts no file without it.
    PreviousGtids,
    /// Begins a transaction.
    Gtid,
    TaggedGtid,
    /// A stop or a rotation, which is part of no transaction.
    Housekeeping,
    Content,
}

pub struct Header {
    pub kind: Kind,
    pub body_bytes: u64,
}

#[derive(Debug, PartialEq)]
pub struct Transaction {
    /// The UUID of the server that it comes from, and its tag if it has one.
    pub source: String,
    pub number: u64,
    /// The commit time on that server, in microseconds.
    pub committed: i64,
}

impl Header {
    pub fn parse(bytes: [u8; HEADER_BYTES]) -> Result<Self> {
        let kind = match bytes[4] {
            15 => Kind::FormatDescription,
            33 => Kind::Gtid,
            42 => Kind::TaggedGtid,
            35 => Kind::PreviousGtids,
            3 | ROTATE => Kind::Housekeeping,
            _ => Kind::Content,
        };
        let body_bytes =
            little_endian(&bytes[9..13]).checked_sub(HEADER_BYTES as u64).context("an event is damaged")?;
        let is_large = matches!(kind, Kind::Content | Kind::Housekeeping);
        ensure!(is_large || body_bytes <= MAX_SMALL_BYTES, "an event is damaged");
        Ok(Self { kind, body_bytes })
    }

    /// The transaction that this GTID event begins.
    pub fn transaction(&self, body: &[u8]) -> Result<Transaction> {
        let parsed = if self.kind == Kind::Gtid { parse_gtid(body) } else { parse_tagged_gtid(body) };
        parsed.context("the start of a transaction is damaged")
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

fn uuid(bytes: &[u8]) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
}

fn parse_gtid(body: &[u8]) -> Option<Transaction> {
    let immediate = little_endian(body.get(42..49)?);
    // The top bit says that the transaction was first committed on another server. That time then follows.
    let committed = if immediate >> 55 == 1 { little_endian(body.get(49..56)?) } else { immediate };
    Some(Transaction { source: uuid(&body[1..17]), number: little_endian(&body[17..25]), committed: committed as i64 })
}

/// Reads a number whose first byte has a trailing one bit for each further byte.
fn read_varint(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.first()?.trailing_ones() as usize + 1;
    let taken = bytes.split_off(..length)?;
    Some(if length == 9 { little_endian(&taken[1..]) } else { little_endian(taken) >> length })
}

/// The event has three numbers, and then fields that each begin with their field number.
fn parse_tagged_gtid(mut body: &[u8]) -> Option<Transaction> {
    let bytes = &mut body;
    let mut numbers = |count: usize| (0..count).map(|_| read_varint(bytes)).collect::<Option<Vec<u64>>>();
    let id = Vec::from_iter(numbers(22)?[6..].iter().map(|byte| *byte as u8));
    let [_, signed, _, length] = numbers(4)?[..] else { return None };
    let tag = str::from_utf8(bytes.split_off(..length as usize)?).ok()?;
    let mut rest = std::iter::from_fn(|| read_varint(bytes));
    let immediate = rest.nth(5)?;
    let committed = if rest.next()? == 7 { rest.next()? } else { immediate };
    Some(Transaction { source: format!("{}:{tag}", uuid(&id)), number: signed >> 1, committed: committed as i64 })
}

impl Transaction {
    pub fn is_in(&self, position: &Position) -> bool {
        let Position::Transactions(servers) = position else { return false };
        servers.get(&self.source).into_iter().flatten().any(|(first, last)| (*first..=*last).contains(&self.number))
    }
}

/// Collects GTIDs in the order of a binlog, which is mostly ascending.
#[derive(Default)]
pub struct GtidRanges(Vec<(String, u64, u64)>);

impl GtidRanges {
    pub fn of(position: &Position) -> Self {
        Self(super::history::ranges(position))
    }

    pub fn add(&mut self, Transaction { source, number, .. }: Transaction) {
        match self.0.last_mut().filter(|(id, _, last)| *id == source && last + 1 == number) {
            Some((.., last)) => *last = number,
            None => self.0.push((source, number, number)),
        }
    }

    pub fn position(self) -> Position {
        Position::from_ranges(self.0)
    }
}

/// What [`copy_until`] has passed on.
#[derive(Default)]
pub struct Copied {
    pub transactions: GtidRanges,
    /// The last event of each of these kinds.
    pub format: Vec<u8>,
    pub previous_gtids: Vec<u8>,
}

/// Copies events up to the first transaction that was committed after `until`. Returns whether there was one.
pub fn copy_until(source: &mut impl BufRead, sink: &mut impl Write, until: i64, copied: &mut Copied) -> Result<bool> {
    while !source.fill_buf()?.is_empty() {
        let mut bytes = [0; HEADER_BYTES];
        let mut body = Vec::new();
        source.read_exact(&mut bytes)?;
        let header = Header::parse(bytes)?;
        let mut rest = source.take(header.body_bytes);
        if !matches!(header.kind, Kind::Content | Kind::Housekeeping) {
            rest.read_to_end(&mut body)?;
        }
        match header.kind {
            Kind::Gtid | Kind::TaggedGtid => {
                let transaction = header.transaction(&body)?;
                if transaction.committed > until {
                    return Ok(true);
                }
                copied.transactions.add(transaction);
            }
            Kind::FormatDescription => copied.format = [&bytes[..], &body].concat(),
            Kind::PreviousGtids => copied.previous_gtids = [&bytes[..], &body].concat(),
            Kind::Content | Kind::Housekeeping => {}
        }
        io::copy(&mut bytes.chain(&body[..]).chain(&mut rest), sink)?;
        ensure!(rest.limit() == 0, "an event is cut short");
    }
    Ok(false)
}

fn crc32(bytes: &[u8]) -> u32 {
    let step = |sum: u32, _| (sum >> 1) ^ (0xEDB8_8320 * (sum & 1));
    !bytes.iter().fold(!0, |sum, byte| (0..8).fold(sum ^ u32::from(*byte), step))
}

/// A rotate event from the server that wrote this format description.
pub fn rotation(format: &[u8]) -> Option<Vec<u8>> {
    let has_checksum = *format.iter().nth_back(CHECKSUM_BYTES)? == 1;
    let body = [&4u64.to_le_bytes()[..], b"end"].concat();
    let size = (HEADER_BYTES + body.len() + if has_checksum { CHECKSUM_BYTES } else { 0 }) as u32;
    let server = format.get(5..9)?;
    let no_time = &[0; 4][..];
    let mut event =
        [no_time, &[ROTATE], server, &size.to_le_bytes(), &[0; 4], &ARTIFICIAL.to_le_bytes(), &body].concat();
    if has_checksum {
        event.extend(crc32(&event).to_le_bytes());
    }
    Some(event)
}

/// The first statement of each of the wanted transactions in a file. Bytes of a checksum may follow it.
pub fn first_statements(file: &mut impl BufRead, wanted: &Position) -> Result<Vec<(Transaction, String)>> {
    let mut found = Vec::new();
    let mut current = None;
    let mut bytes = [0; HEADER_BYTES];
    file.read_exact(&mut [0; MAGIC.len()])?;
    while file.read_exact(&mut bytes).is_ok() {
        let header = Header::parse(bytes)?;
        let mut body = Vec::new();
        let mut rest = file.take(header.body_bytes);
        if matches!(header.kind, Kind::Gtid | Kind::TaggedGtid) {
            rest.read_to_end(&mut body)?;
            current = header.transaction(&body).ok().filter(|transaction| transaction.is_in(wanted));
        } else if let Some(transaction) = current.take().filter(|_| bytes[4] == QUERY) {
            (&mut rest).take(MAX_SMALL_BYTES).read_to_end(&mut body)?;
            found.extend(statement(&body).map(|text| (transaction, text)));
        }
        io::copy(&mut rest, &mut io::sink())?;
    }
    Ok(found)
}

/// The statement of a query event, which follows the session's settings and the name of its database.
fn statement(body: &[u8]) -> Option<String> {
    let start = 13 + little_endian(body.get(11..13)?) as usize + usize::from(body[8]) + 1;
    Some(String::from_utf8_lossy(body.get(start..)?).into_owned())
}

#[cfg(test)]
pub mod examples {
    use super::*;

    pub fn event(kind: u8, body: &[u8]) -> Vec<u8> {
        let size = (HEADER_BYTES + body.len()) as u32;
        [&[0; 4][..], &[kind], &[9, 0, 0, 0], &size.to_le_bytes(), &[0; 6], body].concat()
    }

    /// The two events that a file begins with.
    pub fn head() -> Vec<u8> {
        [event(15, &[1, 0, 0, 0, 0]), event(35, &[0; 12])].concat()
    }

    /// Every byte of the server's UUID is the same.
    pub fn begin(server: u8, number: u64, time: i64) -> Vec<u8> {
        event(33, &[&[0][..], &[server; 16], &number.to_le_bytes(), &[0; 17], &time.to_le_bytes()].concat())
    }

    pub fn query(text: &str) -> Vec<u8> {
        event(QUERY, &[&[0; 8][..], &[1, 0, 0, 2, 0], b"..d\0", text.as_bytes()].concat())
    }

    pub fn types(mut events: &[u8]) -> Vec<u8> {
        let next = || {
            let size = little_endian(events.get(9..13)?) as usize;
            Some(events.split_off(..size)?[4])
        };
        std::iter::from_fn(next).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotation_has_a_checksum_if_its_file_has_them() {
        assert_eq!(crc32(b"123456789"), 0xCBF4_3926);
        let size = |algorithm| rotation(&examples::event(15, &[algorithm, 0, 0, 0, 0])).unwrap().len();
        assert_eq!(size(1), size(0) + CHECKSUM_BYTES);
    }
}
