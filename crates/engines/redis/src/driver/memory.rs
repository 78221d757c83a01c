//! Whether the data fits in `maxmemory`. A server evicts nothing until that is known.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use ashlar_agent::Context;
use ashlar_engine_kit::driver::write_durably;
use serde::{Deserialize, Serialize};

use super::info::Info;

const FILE: &str = "/data/ashlar-memory-v1.json";

#[derive(Serialize, Deserialize)]
struct Record {
    maxmemory: u64,
}

/// Whether the data fits in `maxmemory`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fit {
    /// The data has not been loaded or synced yet.
    #[default]
    Unknown,
    TooLarge,
    /// From here on only clients' writes fill the server, so `maxmemory-policy` applies.
    Fits,
}

pub struct Memory {
    pub fit: Fit,
    path: PathBuf,
    /// The last `maxmemory` in which the data on this volume has fitted.
    former: Option<u64>,
}

impl Memory {
    pub fn read(context: &Context) -> Self {
        let path = context.path(FILE);
        let record = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice::<Record>(&bytes).ok());
        Self { fit: Fit::Unknown, path, former: record.map(|record| record.maxmemory) }
    }

    /// Updates `fit`, and stores the limit once the data fits. The server must have all of its data.
    pub fn observe(&mut self, info: &Info) -> Result<()> {
        if self.fit != Fit::Fits {
            self.fit = if is_too_large(info, self.former) { Fit::TooLarge } else { Fit::Fits };
        }
        if self.fit == Fit::Fits && self.former.replace(info.maxmemory) != Some(info.maxmemory) {
            let record = serde_json::to_vec(&Record { maxmemory: info.maxmemory })?;
            write_durably(&self.path, &record).with_context(|| format!("cannot write {FILE}"))?;
        }
        Ok(())
    }
}

/// A full cache may slightly exceed an unchanged limit after it is reloaded. It must keep evicting, so it gets a
/// margin.
fn is_too_large(info: &Info, former: Option<u64>) -> bool {
    let has_shrunk = former.is_some_and(|former| former == 0 || former > info.maxmemory);
    exceeds(info, info.maxmemory.saturating_add(if has_shrunk { 0 } else { info.maxmemory / 10 }))
}

pub fn exceeds(info: &Info, limit: u64) -> bool {
    limit > 0 && info.keys > 0 && info.used_memory > limit
}

/// Parses a memory size with the server's units.
pub fn bytes(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let factor = match &*unit.to_ascii_lowercase() {
        "" | "b" => 1,
        "k" => 1000,
        "kb" => 1 << 10,
        "m" => 1_000_000,
        "mb" => 1 << 20,
        "g" => 1_000_000_000,
        "gb" => 1 << 30,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(factor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_too_large_for_a_smaller_limit_but_a_full_cache_is_not() {
        for (used_memory, maxmemory, former, expected) in [
            (99, 100, Some(200), false),
            (101, 100, Some(200), true),
            (101, 100, Some(0), true),
            (101, 100, Some(100), false),
            (101, 100, None, false),
            (120, 100, None, true),
            (120, 0, Some(200), false),
        ] {
            let info = Info { used_memory, maxmemory, keys: 1, ..Info::default() };
            assert_eq!(is_too_large(&info, former), expected, "{used_memory} in {maxmemory} after {former:?}");
        }
    }

    #[test]
    fn amounts_have_the_servers_units() {
        let read = ["20mb", "2G", "7", "1.5gb", "", "99999999999999999999"].map(bytes);
        assert_eq!(read, [Some(20 << 20), Some(2_000_000_000), Some(7), None, None, None]);
    }
}
