//! Receives and applies the primary's binlog. The driver owns the default channel, and named channels are the user's.

use std::time::Duration;

use anyhow::Result;
use ashlar_engine_kit::driver::POLL_INTERVAL;
use ashlar_engine_replication::driver::Upstream;
use ashlar_protocol::failover::Position;
use tokio::time::{sleep, timeout};

use super::{
    MySql, history, logins,
    session::{Row, Session, literal},
};

/// A parallel applier waits a minute for the rest of a transaction that will never come.
const APPLIER_STOP_TIME: Duration = Duration::from_secs(2);
const FILTERS: [&str; 7] = [
    "Replicate_Do_DB",
    "Replicate_Ignore_DB",
    "Replicate_Do_Table",
    "Replicate_Ignore_Table",
    "Replicate_Wild_Do_Table",
    "Replicate_Wild_Ignore_Table",
    "Replicate_Rewrite_DB",
];

/// The GTIDs that are executed or in the relay log.
pub fn received(replica: &Row, executed: &str) -> Result<Position> {
    history::parse(&format!("{executed},{}", &replica["Retrieved_Gtid_Set"]))
}

/// The GTIDs that the primary is known to have: its position, and all that this replica has received from it. The
/// position alone is too old, since the primary reports it before the replica reads its own, and counts a transaction
/// only after sending it. A GTID that the primary has from another server does not show that it came that way.
pub fn known_to_primary(position: &Position, uuid: &str, replica: &Row) -> Result<Position> {
    if &replica["Source_UUID"] == uuid { received(replica, &history::text(position)) } else { Ok(position.clone()) }
}

pub fn is_running(channel: &Row) -> bool {
    &channel["Replica_IO_Running"] != "No" || &channel["Replica_SQL_Running"] != "No"
}

impl MySql {
    /// The status of the default channel. Empty for a server that has no source.
    pub async fn replica_status(&self) -> Result<Row> {
        self.probe.row("SHOW REPLICA STATUS FOR CHANNEL ''").await
    }

    pub async fn channels(&self) -> Result<Vec<Row>> {
        self.probe.rows("SHOW REPLICA STATUS").await
    }

    /// Whether somebody has told the channel to filter or to delay transactions, or to work without GTIDs.
    pub fn is_reconfigured(&self, replica: &Row) -> Result<bool> {
        let is_filtered = FILTERS.iter().any(|column| !replica[column].is_empty()) && !self.options()?.has_filters();
        Ok(is_filtered || &replica["Auto_Position"] == "0" || !["", "0"].contains(&&replica["SQL_Delay"]))
    }

    /// Stops the named channels, or every channel of a primary, since an applier writes to a read-only server too.
    pub async fn stop_user_channels(&self, session: &Session, is_primary: bool) -> Result<()> {
        let is_user_channel = |channel: &&Row| is_primary || !channel["Channel_Name"].is_empty();
        for channel in self.channels().await?.iter().filter(is_user_channel).filter(|channel| is_running(channel)) {
            session.run(&format!("STOP REPLICA FOR CHANNEL {}", literal(&channel["Channel_Name"]))).await?;
        }
        Ok(())
    }

    /// Stops the I/O thread. The applier runs on: with both stopped, a change of the source would discard the relay
    /// log.
    pub async fn stop_receiving(&self) -> Result<Row> {
        self.upstream.set(None);
        self.control.run("STOP REPLICA IO_THREAD FOR CHANNEL ''").await?;
        let replica = self.replica_status().await?;
        if &replica["Replica_SQL_Running"] == "No" {
            self.control.run("START REPLICA SQL_THREAD FOR CHANNEL ''").await?;
        }
        Ok(replica)
    }

    /// Applies the whole relay log, and removes the default channel.
    pub async fn promote(&self) -> Result<()> {
        if !self.stop_receiving().await?["Source_Host"].is_empty() {
            loop {
                let replica = self.replica_status().await?;
                let executed = self.executed().await?;
                if history::parse(&executed)?.contains(&received(&replica, &executed)?) {
                    break;
                }
                anyhow::ensure!(&replica["Replica_SQL_Running"] == "Yes", "it cannot apply all that it has received");
                sleep(POLL_INTERVAL).await;
            }
            if timeout(APPLIER_STOP_TIME, self.control.run("STOP REPLICA FOR CHANNEL ''")).await.is_err() {
                self.server.kill().await;
                self.start().await?;
            }
            self.control.run("RESET REPLICA ALL FOR CHANNEL ''").await?;
        }
        self.is_promoted.set(true);
        Ok(())
    }

    /// Starts replication, and corrects whatever an administrator has stopped, reset or pointed elsewhere.
    pub async fn receive_from(&self, upstream: &Upstream) -> Result<()> {
        let replica = self.replica_status().await?;
        let is_receiving = ["Yes", "Connecting"].contains(&&replica["Replica_IO_Running"]);
        if self.upstream.get().as_ref() == Some(upstream) && is_receiving && replica["Source_Host"] == upstream.address
        {
            if &replica["Replica_SQL_Running"] == "No" && &replica["Last_SQL_Errno"] == "0" {
                self.control.run("START REPLICA SQL_THREAD FOR CHANNEL ''").await?;
            }
            return Ok(());
        }
        let is_new = self.stop_receiving().await?["Source_Host"].is_empty();
        if !is_new {
            anyhow::ensure!(
                &self.replica_status().await?["Replica_SQL_Running"] == "Yes",
                "it cannot apply what it has received"
            );
        }
        let login =
            if upstream.acknowledges { logins::standby_login(&upstream.data_id) } else { logins::REPLICA_LOGIN.into() };
        // The I/O thread tries once. The agent restarts it when the primary answers, so `detach` seldom waits for an
        // attempt.
        let statements = format!(
            "SET GLOBAL rpl_semi_sync_source_enabled = OFF, GLOBAL rpl_semi_sync_replica_enabled = {}; \
             CHANGE REPLICATION SOURCE TO SOURCE_HOST = {}, SOURCE_PORT = 3306, \
             SOURCE_SSL = 1, SOURCE_SSL_CA = {}, SOURCE_HEARTBEAT_PERIOD = 1, SOURCE_CONNECT_RETRY = 1, SOURCE_RETRY_COUNT = 1{} \
             FOR CHANNEL ''; START REPLICA USER = {} PASSWORD = {} FOR CHANNEL ''",
            u8::from(upstream.acknowledges),
            literal(&upstream.address),
            literal(&self.authorities(upstream).unwrap_or_default()),
            if is_new { ", SOURCE_AUTO_POSITION = 1" } else { "" },
            literal(&login),
            literal(&logins::derive_password(&upstream.password)),
        );
        self.control.run(&statements).await?;
        self.upstream.set(Some(upstream.clone()));
        Ok(())
    }

    /// Returns once this server has applied all that the primary has committed by now.
    pub async fn catch_up_with(&self, primary: &Session) -> Result<()> {
        let goal = history::parse(&primary.row("SELECT @@gtid_executed AS executed").await?["executed"])?;
        while !history::parse(&self.executed().await?)?.contains(&goal) {
            let replica = self.replica_status().await?;
            super::ensure_applying(&replica)?;
            let is_connected = &replica["Replica_IO_Running"] != "No" && &replica["Replica_SQL_Running"] == "Yes";
            anyhow::ensure!(is_connected, "it has lost the primary");
            sleep(5 * POLL_INTERVAL).await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{
        history::{History, parse, plan_rejoin},
        *,
    };
    use ashlar_engine_replication::driver::Rejoin;

    #[test]
    fn what_the_primary_has_passed_on_from_another_server_is_not_errant() {
        let primary = History { uuid: "b".into(), purged: parse("").unwrap(), changes: None, importers: Vec::new() };
        let follows = |(source, executed): (&str, &str)| {
            let replica = Row::of([("Source_UUID", source), ("Retrieved_Gtid_Set", "outside:3-9")]);
            let known = known_to_primary(&parse("b:1-4,b:tag:1,outside:1-7").unwrap(), "b", &replica).unwrap();
            plan_rejoin(&received(&replica, executed).unwrap(), &known, &primary) == Rejoin::Replicate
        };
        let cases = [("b", "b:1-4,outside:1-8"), ("a", "b:1-4,outside:1-8"), ("b", "b:1-4,outside:1-10")];
        assert_eq!(cases.map(follows), [true, false, false]);
    }
}
