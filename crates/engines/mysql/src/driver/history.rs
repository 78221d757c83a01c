//! Sets of global transaction ids, and whether a replica's goes with the primary's.

use anyhow::{Context as _, Result};
use ashlar_engine_replication::driver::Fit;
use ashlar_protocol::failover::Position;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct History {
    pub uuid: String,
    /// What is no longer in its binary logs.
    pub purged: Position,
    /// Differs whenever rows or the schema may have changed. None from an agent that gives replicas no right to read.
    #[serde(default)]
    pub changes: Option<String>,
    /// The connections that may be importing a dump which is not logged.
    #[serde(default)]
    pub importers: Vec<String>,
}

/// Reads `UUID:1-5:7,UUID:tag:1`.
pub fn parse(text: &str) -> Result<Position> {
    let mut runs = Vec::new();
    for set in text.split(',').map(str::trim).filter(|set| !set.is_empty()) {
        let (uuid, parts) = set.split_once(':').with_context(|| format!("{set:?} is no set of transactions"))?;
        let mut server = uuid.to_owned();
        for part in parts.split(':') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.parse(), last.parse()) {
                (Ok(first), Ok(last)) => runs.push((server.clone(), first, last)),
                _ => server = format!("{uuid}:{part}"),
            }
        }
    }
    Ok(Position::from_ranges(runs))
}

/// The server, the first number and the last of each run.
pub fn runs(position: &Position) -> Vec<(String, u64, u64)> {
    let Position::Transactions(servers) = position else { return Vec::new() };
    servers.iter().flat_map(|(id, runs)| runs.iter().map(|run| (id.clone(), run.0, run.1))).collect()
}

pub fn text(position: &Position) -> String {
    Vec::from_iter(runs(position).iter().map(|(server, first, last)| format!("{server}:{first}-{last}"))).join(",")
}

/// The transactions of `own` that `other` lacks.
pub fn surplus(own: &Position, other: &Position) -> Position {
    let mut left = Vec::new();
    let others = runs(other);
    for (server, mut first, last) in runs(own) {
        for (_, start, end) in others.iter().filter(|(id, start, _)| *id == server && *start <= last) {
            left.extend((first < *start).then(|| (server.clone(), first, start - 1)));
            first = first.max(end.saturating_add(1));
        }
        left.extend((first <= last).then_some((server, first, last)));
    }
    Position::from_ranges(left)
}

pub fn fit(own: &Position, executed: &Position, primary: &History) -> Fit {
    let (Position::Transactions(servers), Position::Transactions(known)) = (own, executed) else { return Fit::Foreign };
    // A replica has a transaction before the primary counts it as executed.
    let mut inherited = servers.clone();
    inherited.retain(|server, _| !server.starts_with(&primary.uuid));
    if !servers.is_empty() && servers.keys().all(|server| !known.contains_key(server)) {
        Fit::Foreign
    } else if !executed.contains(&Position::Transactions(inherited)) {
        Fit::Copy("it has transactions that the primary lacks")
    } else if !own.contains(&primary.purged) {
        Fit::Copy("the primary no longer has the log that it lacks")
    } else {
        Fit::Follows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_with_an_errant_or_a_purged_transaction_is_copied() {
        let primary =
            History { uuid: "b".into(), purged: parse("a:1-3").unwrap(), changes: None, importers: Vec::new() };
        let fit = |own| fit(&parse(own).unwrap(), &parse("a:1-9:x:1,\nb:1-4").unwrap(), &primary);
        assert_eq!(["a:1-3", "a:1-5,a:4-9:x:1", "a:1-9,b:1-5"].map(fit), [Fit::Follows, Fit::Follows, Fit::Follows]);
        for own in ["a:1-10", "a:1-9:x:1-2", "a:1-9,c:1", "a:1-2"] {
            assert!(matches!(fit(own), Fit::Copy(_)), "{own}");
        }
        assert_eq!(fit("c:1-99"), Fit::Foreign);
    }

    #[test]
    fn the_surplus_is_what_only_one_side_has() {
        let surplus = surplus(&parse("a:1-9:x:1-2,b:1-3,c:1").unwrap(), &parse("a:1-2:4-7:20,b:1-5").unwrap());
        assert_eq!(text(&surplus), "a:3-3,a:8-9,a:x:1-2,c:1-1");
    }
}
