//! Which standbys can acknowledge, and what the primary asks their agents.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use ashlar_engine_replication::driver::{self as replication, Postponed};
use futures::future::join_all;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::{MySql, list, logins};

/// After so long without an acknowledgement or a byte received, a standby that is connected counts as missing.
const STALLED_AFTER: Duration = Duration::from_secs(3);
const COMPARING_TIME: Duration = Duration::from_secs(20);
const COMPARISONS: u32 = 5;
const ANSWER_TIME: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Question {
    /// For the position in the primary's binlog up to which the replica has written its relay log.
    #[serde(rename = "place")]
    ReadPosition,
    /// For the names of the objects in which the replica differs from the primary.
    Differences,
    /// From a replica that is about to clone the primary, which ends any physical backup there.
    AllowClone,
}

/// Commits that wait, with no change in the number of those that were acknowledged.
pub struct Stall {
    acknowledged: String,
    since: Instant,
    /// By the standby's address.
    read_positions: BTreeMap<String, String>,
}

impl Stall {
    pub fn is_long(&self) -> bool {
        self.since.elapsed() > STALLED_AFTER
    }

    /// A standby acknowledges a large transaction only at its end, so a read position that moves counts as progress.
    fn record(&mut self, read_positions: Vec<(String, String)>) {
        for (address, position) in read_positions {
            if self.read_positions.insert(address, position.clone()).is_some_and(|old| old != position) {
                self.since = Instant::now();
            }
        }
    }
}

pub struct Sender {
    pub login: String,
    pub address: String,
}

impl MySql {
    /// The binlog dump connections of this primary's replicas.
    pub async fn senders(&self) -> Result<Vec<Sender>> {
        let query =
            "SELECT user AS login, host AS peer FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
        let rows = self.probe.rows(query).await?;
        let own = rows
            .iter()
            .filter(|row| logins::data_id_of(&row["login"]).is_some() || &row["login"] == logins::REPLICA_LOGIN);
        let address = |peer: &str| peer.rsplit_once(':').map_or(peer, |(address, _)| address).to_owned();
        Ok(own.map(|row| Sender { login: row["login"].into(), address: address(&row["peer"]) }).collect())
    }

    /// The answers that come in time, each with the address that it is from.
    pub async fn ask<A: DeserializeOwned>(
        &self,
        senders: &[Sender],
        question: &Question,
        time: Duration,
    ) -> Vec<(String, A)> {
        let asking =
            senders.iter().map(|sender| timeout(time, replication::ask::<A>(&self.context, &sender.address, question)));
        let answers = senders.iter().zip(join_all(asking).await);
        answers.filter_map(|(sender, answer)| Some((sender.address.clone(), answer.ok()?.ok()?))).collect()
    }

    pub async fn reply(&self, question: Question) -> Result<Value> {
        Ok(match question {
            Question::ReadPosition => {
                let replica = self.replica_status().await?;
                json!(format!("{} {}", &replica["Source_Log_File"], &replica["Read_Source_Log_Pos"]))
            }
            Question::Differences => json!(self.compare_now().await?),
            Question::AllowClone => json!(self.clone_wanted.notify_waiters()),
        })
    }

    /// Delays a switchover while a replica differs. That replica is cloned again, which ends the wait.
    pub async fn ensure_replicas_agree(&self) -> Result<()> {
        let mut silent = self.senders().await?;
        let deadline = Instant::now() + COMPARING_TIME;
        // A change of the schema or of an account, even the agent's own, leaves a comparison without a result.
        for _ in 0..COMPARISONS {
            let time = deadline.saturating_duration_since(Instant::now());
            let answers = self.ask::<Vec<String>>(&silent, &Question::Differences, time).await;
            if let Some((_, names)) = answers.iter().find(|(_, names)| !names.is_empty()) {
                let message = format!("a replica differs from the primary in {}, and is copied again", list(names));
                return Err(Postponed::error(message, ""));
            }
            silent.retain(|sender| answers.iter().all(|(address, _)| *address != sender.address));
            if silent.is_empty() {
                return Ok(());
            }
        }
        tracing::warn!("not every replica could be compared with the primary; the switchover goes ahead");
        Ok(())
    }

    /// The data IDs of the connected standbys, or none while commits have stalled.
    pub async fn standbys(&self) -> Result<Vec<String>> {
        let counters = self.probe.rows("SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_source_%'").await?;
        let counter = |name: &str| {
            counters.iter().find(|row| row["Variable_name"].ends_with(name)).map_or("0", |row| &row["Value"])
        };
        let count = counter("_yes_tx");
        let is_waiting = counter("_wait_sessions") != "0";
        let mut senders = self.senders().await?;
        senders.retain(|sender| logins::data_id_of(&sender.login).is_some());
        let is_lasting = self.stall.with(|stall| {
            stall.take_if(|stall| stall.acknowledged != count || !is_waiting);
            let is_lasting = stall.is_some();
            if is_waiting && !is_lasting {
                *stall =
                    Some(Stall { acknowledged: count.into(), since: Instant::now(), read_positions: BTreeMap::new() });
            }
            is_lasting
        });
        let read_positions =
            if is_lasting { self.ask(&senders, &Question::ReadPosition, ANSWER_TIME).await } else { Vec::new() };
        let is_stalled = self.stall.with(|stall| {
            stall.as_mut().is_some_and(|stall| {
                stall.record(read_positions);
                stall.is_long()
            })
        });
        Ok(senders
            .iter()
            .filter_map(|sender| logins::data_id_of(&sender.login))
            .filter(|_| !is_stalled)
            .map(Into::into)
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standby_that_is_still_receiving_has_not_stalled() {
        let mut stall = Stall { acknowledged: "1".into(), since: Instant::now(), read_positions: BTreeMap::new() };
        let is_stalled = [Some("10"), Some("10"), None, Some("10"), Some("20"), Some("20")].map(|position| {
            stall.since = Instant::now() - 2 * STALLED_AFTER;
            stall.record(Vec::from_iter(position.map(|position| ("a".to_owned(), position.to_owned()))));
            stall.is_long()
        });
        assert_eq!(is_stalled, [true, true, true, true, false, true]);
    }
}
