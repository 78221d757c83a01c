//! As much of the binary log's format as it takes to cut it between transactions. The official image has no tool for it.

use std::io::{self, Read, Write};

use anyhow::{Context as _, Result, ensure};
use ashlar_protocol::failover::Position;

pub const MAGIC: &[u8; 4] = b"\xFEbin";
pub const HEADER_BYTES: usize = 19;
/// For the events that are read into memory.
const MAX_SMALL_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Says how the events after it are laid out.
    Format,
    /// Follows it, with the transactions of earlier files. A server takes no file without one.
    Earlier,
    Begin,
    TaggedBegin,
    /// About the file, and part of no transaction.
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
    /// On that server, in microseconds.
    pub committed: i64,
}

impl Header {
    pub fn parse(bytes: [u8; HEADER_BYTES]) -> Result<Self> {
        let kind = match bytes[4] {
            15 => Kind::Format,
            33 => Kind::Begin,
            42 => Kind::TaggedBegin,
            35 => Kind::Earlier,
            3 | 4 => Kind::Housekeeping,
            _ => Kind::Content,
        };
        let body_bytes = little(&bytes[9..13]).checked_sub(HEADER_BYTES as u64).context("an event is damaged")?;
        let is_large = matches!(kind, Kind::Content | Kind::Housekeeping);
        ensure!(is_large || body_bytes <= MAX_SMALL_BYTES, "an event is damaged");
        Ok(Self { kind, body_bytes })
    }

    /// Of an event that begins one.
    pub fn transaction(&self, body: &[u8]) -> Result<Transaction> {
        let parsed = if self.kind == Kind::Begin { plain(body) } else { tagged(body) };
        parsed.context("the start of a transaction is damaged")
    }
}

fn little(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

fn uuid(bytes: &[u8]) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
}

fn plain(body: &[u8]) -> Option<Transaction> {
    let here = little(body.get(42..49)?);
    // The top bit says that it was first committed elsewhere, and when follows.
    let committed = if here >> 55 == 1 { little(body.get(49..56)?) } else { here };
    Some(Transaction { source: uuid(&body[1..17]), number: little(&body[17..25]), committed: committed as i64 })
}

/// A number whose first byte ends in a one for each further byte.
fn varying(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.first()?.trailing_ones() as usize + 1;
    let taken = bytes.split_off(..length)?;
    Some(if length == 9 { little(&taken[1..]) } else { little(taken) >> length })
}

/// Three numbers, and then fields that are each led by their own.
fn tagged(mut body: &[u8]) -> Option<Transaction> {
    let bytes = &mut body;
    let mut numbers = |count: usize| (0..count).map(|_| varying(bytes)).collect::<Option<Vec<u64>>>();
    let id = Vec::from_iter(numbers(22)?[6..].iter().map(|byte| *byte as u8));
    let [_, signed, _, length] = numbers(4)?[..] else { return None };
    let tag = str::from_utf8(bytes.split_off(..length as usize)?).ok()?;
    let mut rest = std::iter::from_fn(|| varying(bytes));
    let here = rest.nth(5)?;
    let committed = if rest.next()? == 7 { rest.next()? } else { here };
    Some(Transaction { source: format!("{}:{tag}", uuid(&id)), number: signed >> 1, committed: committed as i64 })
}

impl Transaction {
    pub fn is_in(&self, position: &Position) -> bool {
        let Position::Transactions(servers) = position else { return false };
        servers.get(&self.source).into_iter().flatten().any(|(first, last)| (*first..=*last).contains(&self.number))
    }
}

/// Transactions as they are met, which is mostly in order.
#[derive(Default)]
pub struct Runs(Vec<(String, u64, u64)>);

impl Runs {
    pub fn of(position: &Position) -> Self {
        let Position::Transactions(servers) = position else { return Self::default() };
        Self(servers.iter().flat_map(|(id, runs)| runs.iter().map(|run| (id.clone(), run.0, run.1))).collect())
    }

    pub fn add(&mut self, Transaction { source, number, .. }: Transaction) {
        match self.0.last_mut().filter(|(id, _, last)| *id == source && last + 1 == number) {
            Some((.., last)) => *last = number,
            None => self.0.push((source, number, number)),
        }
    }

    pub fn position(self) -> Position {
        Position::of_runs(self.0)
    }
}

/// Copies events up to the first transaction that was committed after `until`. Returns whether there was one.
pub fn copy_until(source: &mut impl io::BufRead, sink: &mut impl Write, until: i64, copied: &mut Runs) -> Result<bool> {
    while !source.fill_buf()?.is_empty() {
        let (mut bytes, mut body) = ([0; HEADER_BYTES], Vec::new());
        source.read_exact(&mut bytes)?;
        let header = Header::parse(bytes)?;
        let mut rest = source.take(header.body_bytes);
        if matches!(header.kind, Kind::Begin | Kind::TaggedBegin) {
            rest.read_to_end(&mut body)?;
            let transaction = header.transaction(&body)?;
            if transaction.committed > until {
                return Ok(true);
            }
            copied.add(transaction);
        }
        io::copy(&mut bytes.chain(&body[..]).chain(&mut rest), sink)?;
        ensure!(rest.limit() == 0, "an event is cut short");
    }
    Ok(false)
}
