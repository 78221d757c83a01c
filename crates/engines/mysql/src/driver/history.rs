//! GTID sets, and whether a replica can rejoin the primary with the set that it has.

use anyhow::{Context as _, Result};
use ashlar_engine_replication::driver::Rejoin;
use ashlar_protocol::failover::Position;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct History {
    pub uuid: String,
    /// The GTIDs that are no longer in the primary's binlogs.
    pub purged: Position,
    /// Differs whenever rows or the schema may have changed. None from an older agent, whose replicas may not read.
    #[serde(default)]
    pub changes: Option<String>,
    /// The connections that may be importing a dump which is not logged.
    #[serde(default)]
    pub importers: Vec<String>,
}

/// Reads `UUID:1-5:7,UUID:tag:1`.
pub fn parse(text: &str) -> Result<Position> {
    let mut ranges = Vec::new();
    for set in text.split(',').map(str::trim).filter(|set| !set.is_empty()) {
        let (uuid, parts) = set.split_once(':').with_context(|| format!("{set:?} is no set of transactions"))?;
        let mut server = uuid.to_owned();
        for part in parts.split(':') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.parse(), last.parse()) {
                (Ok(first), Ok(last)) => ranges.push((server.clone(), first, last)),
                _ => server = format!("{uuid}:{part}"),
            }
        }
    }
    Ok(Position::from_ranges(ranges))
}

/// The source, the first number and the last number of each range.
pub fn ranges(position: &Position) -> Vec<(String, u64, u64)> {
    let Position::Transactions(servers) = position else { return Vec::new() };
    servers.iter().flat_map(|(id, ranges)| ranges.iter().map(|range| (id.clone(), range.0, range.1))).collect()
}

pub fn text(position: &Position) -> String {
    Vec::from_iter(ranges(position).iter().map(|(server, first, last)| format!("{server}:{first}-{last}"))).join(",")
}

/// The transactions of `own` that `other` lacks.
pub fn subtract(own: &Position, other: &Position) -> Position {
    let mut left = Vec::new();
    let others = ranges(other);
    for (server, mut first, last) in ranges(own) {
        for (_, start, end) in others.iter().filter(|(id, start, _)| *id == server && *start <= last) {
            if first < *start {
                left.push((server.clone(), first, start - 1));
            }
            first = first.max(end.saturating_add(1));
        }
        if first <= last {
            left.push((server, first, last));
        }
    }
    Position::from_ranges(left)
}

pub fn plan_rejoin(own: &Position, executed: &Position, primary: &History) -> Rejoin {
    let (Position::Transactions(servers), Position::Transactions(known)) = (own, executed) else {
        return Rejoin::Foreign;
    };
    // A replica has a transaction before the primary counts it as executed.
    let mut inherited = servers.clone();
    inherited.retain(|server, _| !server.starts_with(&primary.uuid));
    if !servers.is_empty() && servers.keys().all(|server| !known.contains_key(server)) {
        Rejoin::Foreign
    } else if !executed.contains(&Position::Transactions(inherited)) {
        Rejoin::Clone("it has transactions that the primary lacks")
    } else if !own.contains(&primary.purged) {
        Rejoin::Clone("the primary no longer has the log that it lacks")
    } else {
        Rejoin::Replicate
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_with_an_errant_or_a_purged_transaction_is_cloned() {
        let primary =
            History { uuid: "b".into(), purged: parse("a:1-3").unwrap(), changes: None, importers: Vec::new() };
        let plan_rejoin = |own| plan_rejoin(&parse(own).unwrap(), &parse("a:1-9:x:1,\nb:1-4").unwrap(), &primary);
        assert_eq!(
            ["a:1-3", "a:1-5,a:4-9:x:1", "a:1-9,b:1-5"].map(plan_rejoin),
            [Rejoin::Replicate, Rejoin::Replicate, Rejoin::Replicate]
        );
        for own in ["a:1-10", "a:1-9:x:1-2", "a:1-9,c:1", "a:1-2"] {
            assert!(matches!(plan_rejoin(own), Rejoin::Clone(_)), "{own}");
        }
        assert_eq!(plan_rejoin("c:1-99"), Rejoin::Foreign);
    }

    #[test]
    fn subtracting_leaves_what_only_the_first_set_has() {
        let left = subtract(&parse("a:1-9:x:1-2,b:1-3,c:1").unwrap(), &parse("a:1-2:4-7:20,b:1-5").unwrap());
        assert_eq!(text(&left), "a:3-3,a:8-9,a:x:1-2,c:1-1");
    }
}
