//! MySQL with semi-synchronous replication. `docs/mysql.md` has the user's view.

mod access;
mod archive;
mod backup;
mod binlog;
mod channel;
mod comparison;
mod database_copy;
mod databases;
mod dump;
mod errant;
mod health;
mod history;
mod import;
mod launch;
mod logins;
mod maintenance;
mod metrics;
mod options;
mod passwords;
mod physical;
mod relay;
mod restore;
mod retention;
mod row_check;
mod session;
mod settings;
mod standbys;
mod tables;
mod unreplicated;
mod zones;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context as _, Result};
use ashlar_agent::{Context, Metrics, Signal};
use ashlar_engine_kit::driver::{CertificateWatch, POLL_INTERVAL, Server, Shared};
use ashlar_engine_replication::driver::{Damaged, Engine, Postponed, PrimaryInfo, Progress, Rejoin, Upstream};
use ashlar_protocol::failover::{Commits, Position};
use async_trait::async_trait;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use self::{
    channel::received,
    history::History,
    row_check::RowCheck,
    session::{Row, Session},
};

const VOLUME: &str = "/var/lib/mysql";
/// How long running commits may take when the server is fenced.
const FENCE_TIME: Duration = Duration::from_secs(4);
/// How long a primary that steps down may take to record its unreplicated state.
const RECORD_TIME: Duration = Duration::from_secs(1);
const MAX_LISTED: usize = 5;
/// By then no Service sends new clients to a former primary.
const LAST_DISCONNECT_AFTER: Duration = Duration::from_secs(2);
/// The relay log ends in half an event, as after a crash of the machine.
const UNREADABLE_RELAY_LOG: [&str; 2] = ["1594", "13121"];
/// A statement asks for a storage engine that the server refuses.
const REFUSED_ENGINE: &str = "3161";

pub struct MySql {
    context: Context,
    data: PathBuf,
    logs: PathBuf,
    run: PathBuf,
    /// The password of the agent's own account, which is new for each container.
    password: String,
    server: Server,
    /// Runs every change of the server's role, in order.
    control: Session,
    /// Runs short queries.
    probe: Session,
    /// Runs maintenance, which may be slow.
    maintenance: Session,
    /// Keeps the declared databases and logins.
    declarations: Session,
    /// By declared login: its password, and the stored hash once that is known to match.
    declared_passwords: Shared<BTreeMap<String, (String, Option<String>)>>,
    /// Whether the server can start from its files to run a clone.
    has_usable_files: Shared<bool>,
    /// The replica had to apply the creation of a table whose storage engine it would have refused.
    allows_any_engine: Shared<bool>,
    passwords: passwords::Passwords,
    import: tokio::sync::Mutex<import::Import>,
    archived: Shared<retention::Archived>,
    notices: Shared<maintenance::Notices>,
    /// The primary's [`History::changes`].
    primary_changes: Shared<Option<String>>,
    recorded_for_primary: Shared<Option<Instant>>,
    /// The unreplicated objects of the last primary that this one has not been seen to have.
    inherited: Shared<BTreeSet<String>>,
    /// Notified when a replica is about to clone this server.
    clone_wanted: tokio::sync::Notify,

    // The fields below describe the running process.
    /// Set before writes are enabled, since the statement takes effect even if its caller is cancelled.
    may_be_writable: Shared<bool>,
    is_promoted: Shared<bool>,
    /// An attempt to fence was cancelled, and may still be holding `control`.
    is_fencing: Shared<bool>,
    waits_for_standby: Shared<bool>,
    replication_logins: Shared<Option<logins::ReplicationLogins>>,
    own_login: Shared<logins::OwnLogin>,
    /// The global variables as `my.cnf` has set them.
    settings: Shared<settings::Settings>,
    has_zones: Shared<bool>,
    /// The driver has turned `require_secure_transport` on.
    enforces_tls: Shared<bool>,
    upstream: Shared<Option<Upstream>>,
    stall: Shared<Option<standbys::Stall>>,
    last_executed: Shared<Option<Position>>,
    /// The errant GTIDs of this replica that change no data.
    errant: Shared<Option<Position>>,
    /// The errant GTIDs that were last sent to the primary, and when.
    injected: Shared<Option<(Position, Instant)>>,
    /// Whether the non-InnoDB tables are known to have the primary's rows.
    is_counted: Shared<bool>,
    /// The non-InnoDB tables that were found before they were counted.
    uncounted: Shared<Option<Vec<String>>>,
    compared: Shared<comparison::Compared>,
    stepped_down: Shared<Option<Instant>>,
    certificate: CertificateWatch,
}

/// The server's error in a log line.
fn log_error(line: &str) -> Option<&str> {
    let text = line.split_once("[ERROR] ")?.1.splitn(3, ' ').nth(2)?;
    Some(text).filter(|text| !text.starts_with("Aborting"))
}

/// The first few names, for a message.
fn list(names: &[String]) -> String {
    let shown = names[..names.len().min(MAX_LISTED)].join(", ");
    if names.len() > MAX_LISTED { shown + " and more" } else { shown }
}

/// Fails if the applier has stopped with an error. It gives only the code, since the server's message would quote the
/// row.
fn ensure_applying(replica: &Row) -> Result<()> {
    let code = &replica["Last_SQL_Errno"];
    anyhow::ensure!(code != REFUSED_ENGINE, "it starts again, to apply a table of an engine that it refuses");
    let is_stuck = &replica["Replica_SQL_Running"] == "No" && code != "0" && !UNREADABLE_RELAY_LOG.contains(&code);
    anyhow::ensure!(
        !is_stuck,
        Damaged(format!("its data is corrupt: applying the primary's log fails with error {code}"))
    );
    Ok(())
}

impl MySql {
    fn reset_role_state(&self) {
        for flag in [&self.may_be_writable, &self.is_promoted, &self.is_fencing, &self.waits_for_standby] {
            flag.set(false);
        }
        self.upstream.set(None);
    }

    fn reset_process_state(&self) {
        self.reset_role_state();
        for flag in [&self.has_zones, &self.is_counted] {
            flag.set(false);
        }
        self.replication_logins.set(None);
        self.settings.set(settings::Settings::new());
        self.last_executed.set(None);
        self.errant.set(None);
        self.uncounted.set(None);
        self.compared.set(comparison::Compared::default());
    }

    async fn executed(&self) -> Result<String> {
        Ok(self.probe.row("SELECT @@gtid_executed AS executed").await?["executed"].into())
    }

    async fn wait_for_standby(&self, waits: bool) -> Result<()> {
        self.waits_for_standby.set(waits);
        self.control.run(&format!("SET GLOBAL rpl_semi_sync_source_enabled = {}", u8::from(waits))).await
    }

    /// Ends writes and disconnects the clients. If a commit still waits after `FENCE_TIME`, the server is killed, since
    /// a shutdown would report success for that commit.
    async fn fence(&self) {
        self.is_fencing.set(true);
        let disconnecting = async {
            loop {
                let _ = self.disconnect_clients().await;
                sleep(POLL_INTERVAL).await;
            }
        };
        let fencing = async {
            let _ = self.stop_user_channels(&self.control, true).await;
            self.control.run("SET GLOBAL super_read_only = ON").await?;
            self.disconnect_clients().await
        };
        let is_fenced = tokio::select! {
            result = timeout(FENCE_TIME, fencing) => matches!(result, Ok(Ok(_))),
            never = disconnecting => never,
        };
        if !is_fenced {
            self.server.kill().await;
        }
        self.reset_role_state();
    }
}

#[async_trait]
impl Engine for MySql {
    type History = History;
    const VOLUME: &str = VOLUME;
    const REPLICATION_PASSWORD: &str = "MYSQL_REPLICATION_PASSWORD";

    fn new(context: &Context) -> Result<Self> {
        let volume = context.path(VOLUME);
        let mut random = [0; 16];
        getrandom::fill(&mut random).ok().context("the kernel gives no random bytes")?;
        // With every class of character, in case the user has passwords validated.
        let password = format!("Aa1-{}", hex::encode(random));
        context.add_secret(&password);
        let control = Session::new(&password);
        Ok(Self {
            context: context.clone(),
            data: volume.join("data"),
            logs: volume.join("binlog"),
            run: context.path(launch::RUN_FOLDER),
            password,
            server: Server::new("mysqld", volume.join("data"), log_error),
            probe: control.another(),
            maintenance: control.another(),
            declarations: control.another(),
            declared_passwords: Shared::default(),
            control,
            has_usable_files: Shared::default(),
            allows_any_engine: Shared::default(),
            passwords: passwords::Passwords::default(),
            import: tokio::sync::Mutex::default(),
            archived: Shared::default(),
            notices: Shared::default(),
            primary_changes: Shared::default(),
            recorded_for_primary: Shared::default(),
            inherited: Shared::default(),
            clone_wanted: tokio::sync::Notify::new(),
            may_be_writable: Shared::default(),
            is_promoted: Shared::default(),
            is_fencing: Shared::default(),
            waits_for_standby: Shared::default(),
            replication_logins: Shared::default(),
            own_login: Shared::default(),
            settings: Shared::default(),
            has_zones: Shared::default(),
            enforces_tls: Shared::default(),
            upstream: Shared::default(),
            stall: Shared::default(),
            last_executed: Shared::default(),
            errant: Shared::default(),
            injected: Shared::default(),
            is_counted: Shared::default(),
            uncounted: Shared::default(),
            compared: Shared::default(),
            stepped_down: Shared::default(),
            certificate: CertificateWatch::default(),
        })
    }

    fn server(&self) -> &Server {
        &self.server
    }

    fn has_files(&self) -> bool {
        self.data.join("mysql.ibd").exists()
    }

    async fn collect_metrics(&self, metrics: &mut Metrics) -> Result<()> {
        metrics::collect(&self.probe.another(), metrics).await
    }

    fn notices(&self) -> Vec<String> {
        [vec!["There is no audit log.".into()], self.notices.with(|notices| notices.all())].concat()
    }

    async fn bootstrap(&self) -> Result<()> {
        self.create_database().await
    }

    async fn detach(&self) -> Result<Position> {
        if self.may_be_writable.get() {
            self.server.kill().await;
        }
        self.start().await?;
        self.has_usable_files.set(true);
        self.is_promoted.set(false);
        let replica = self.stop_receiving().await?;
        received(&replica, &self.executed().await?)
    }

    async fn check_electable(&self) -> Result<()> {
        match self.row_check() {
            Some(RowCheck::Same) => Ok(()),
            Some(_) => Err(Postponed::error("its data differs from that of the last primary", "Bring that pod back.")),
            None => self.ensure_no_unchecked_tables().await,
        }
    }

    async fn become_primary(&self, _: i64, commits: &Commits) -> Result<()> {
        let data_ids = if let Commits::Synchronous(data_ids) = commits { Some(&data_ids[..]) } else { None };
        // With no standby, commits could only hang, and a replica cannot clone a server in which one does.
        if (data_ids == Some(&[]) || self.is_fencing.get()) && self.may_be_writable.get() {
            self.fence().await;
        }
        self.start().await?;
        if !self.is_promoted.get() {
            *self.import.lock().await = import::Import::default();
            self.promote().await?;
            // A full volume must not keep it from becoming the primary.
            let _ = self.set_row_check(&RowCheck::Same);
        }
        let current = self.control.row("SELECT @@super_read_only AS sealed, @@read_only AS closed").await?;
        // A primary that commits without a standby does so until one has logged in, since a waiting GRANT would block
        // that.
        if data_ids.is_none() || &current["closed"] == "1" {
            self.wait_for_standby(data_ids.is_some()).await?;
        }
        self.may_be_writable.set(true);
        if &current["closed"] == "1" && data_ids != Some(&[]) {
            self.inherit().await?;
        } else if &current["sealed"] == "1" {
            self.control.run("SET GLOBAL super_read_only = OFF").await?;
        }
        self.grant_replication(data_ids.unwrap_or_default()).await?;
        if data_ids == Some(&[]) {
            self.fence().await;
            return self.server.ensure_running().await;
        }
        if &current["closed"] == "1" {
            self.control.run("SET GLOBAL read_only = OFF").await?;
        }
        Ok(())
    }

    async fn confirm_standbys(&self, data_ids: &[String]) -> Result<()> {
        self.disconnect_other_standbys(data_ids).await?;
        while self.connected_standbys().await?.is_empty() {
            sleep(5 * POLL_INTERVAL).await;
        }
        self.wait_for_standby(true).await?;
        // This transaction changes nothing. The standby that acknowledges it has every earlier one.
        self.control.another().run("SET sql_log_bin = 1; FLUSH OPTIMIZER_COSTS").await
    }

    async fn connected_standbys(&self) -> Result<Vec<String>> {
        self.standbys().await
    }

    async fn describe_primary(&self) -> Result<(Position, History)> {
        self.handle_gtid_reset(true).await?;
        let changes = comparison::changes(&self.probe).await?;
        self.read_history(Some(changes)).await
    }

    async fn prepare_to_step_down(&self) -> Result<()> {
        self.ensure_no_local_objects().await?;
        self.ensure_replicas_agree().await?;
        let _ = timeout(FENCE_TIME, unreplicated::record(&self.maintenance)).await;
        Ok(())
    }

    async fn step_down(&self, _: Duration) -> Result<Option<Position>> {
        if self.may_be_writable.get() {
            let _ = timeout(RECORD_TIME, unreplicated::record(&self.maintenance)).await;
            self.fence().await;
        }
        self.stepped_down.set(Some(Instant::now()));
        if self.server.is_running() { history::parse(&self.executed().await?).map(Some) } else { Ok(None) }
    }

    async fn plan_rejoin(&self, source: &PrimaryInfo<History>) -> Result<Rejoin> {
        // Reading in this order ensures that all that was applied from the primary is among what was received.
        let row = self.probe.row("SELECT @@gtid_executed AS executed, @@server_uuid AS id").await?;
        let replica = self.replica_status().await?;
        if UNREADABLE_RELAY_LOG.contains(&&replica["Last_SQL_Errno"]) {
            return Ok(Rejoin::Clone("its relay log is damaged"));
        }
        self.primary_changes.set(source.history.changes.clone());
        self.handle_gtid_reset(false).await?;
        let own = received(&replica, &row["executed"])?;
        let on_primary = channel::known_to_primary(&source.position, &source.history.uuid, &replica)?;
        let mut errant = history::ranges(&history::subtract(&own, &on_primary));
        errant.retain(|(server, ..)| server.starts_with(&row["id"]));
        let errant = (!errant.is_empty()).then(|| Position::from_ranges(errant));
        let errant = match errant {
            Some(errant) if self.are_harmless(&errant).await? => Some(errant),
            _ => None,
        };
        let own = errant.as_ref().map_or(own.clone(), |errant| history::subtract(&own, errant));
        self.errant.set(errant);
        Ok(match (history::plan_rejoin(&own, &on_primary, &source.history), self.row_check()) {
            (Rejoin::Foreign, _) => Rejoin::Foreign,
            (_, Some(RowCheck::HasExtraRows(tables))) => return Err(tables::extra_rows_error(&tables)),
            (_, Some(RowCheck::Differs)) => Rejoin::Clone("its data differs from the primary's"),
            (Rejoin::Replicate, _) if self.is_reconfigured(&replica)? => {
                Rejoin::Clone("its replication has been reconfigured")
            }
            (rejoin, _) => rejoin,
        })
    }

    async fn check_clone(&self, upstream: &Upstream, source: &PrimaryInfo<History>) -> Result<()> {
        self.primary_changes.set(source.history.changes.clone());
        if let Some(RowCheck::HasExtraRows(tables)) = self.row_check() {
            return Err(tables::extra_rows_error(&tables));
        }
        if !source.history.importers.is_empty() {
            let import = import::in_progress_message(&source.history.importers);
            return Err(Postponed::error(
                format!("it needs a copy of the primary, where {import}"),
                "It is copied once that connection ends or has been idle for a minute.",
            ));
        }
        self.ensure_clonable(upstream).await
    }

    async fn clone_or_rewind(&self, upstream: &Upstream, _: bool) -> Result<()> {
        self.clone_from(upstream).await
    }

    async fn replicate_from(&self, upstream: &Upstream) -> Result<()> {
        self.attach_and_count(upstream).await?;
        if let Some(errant) = self.errant.get() {
            self.inject_empty_transactions(&errant, upstream).await?;
        }
        if self.primary_changes.get().is_none() {
            self.record_for(upstream).await?;
        }
        Ok(())
    }

    async fn replication_progress(&self) -> Result<Progress> {
        let replica = self.replica_status().await?;
        let executed = self.executed().await?;
        ensure_applying(&replica)?;
        if self.stepped_down.with(|time| time.take_if(|time| time.elapsed() > LAST_DISCONNECT_AFTER)).is_some() {
            self.disconnect_clients().await?;
        }
        Ok(Progress {
            is_connected: &replica["Replica_IO_Running"] == "Yes" && &replica["Replica_SQL_Running"] == "Yes",
            received: received(&replica, &executed)?,
            applied: history::parse(&executed)?,
        })
    }

    fn is_damage(log_error: &str) -> bool {
        health::is_damage(log_error)
    }

    async fn handshake(&self) {
        let _ = health::handshake().await;
    }

    async fn ping(&self) {
        let _ = self.probe.another().run("DO 0").await;
    }

    async fn maintain(&self, is_primary: bool) -> Result<()> {
        self.run_maintenance(is_primary).await
    }

    async fn answer(&self, question: Value) -> Result<Value> {
        self.reply(serde_json::from_value(question)?).await
    }

    async fn reconfigure(&self, name: &str, value: &str) -> Result<()> {
        self.set_parameter(name, value).await
    }

    async fn apply_access(&self) -> Result<()> {
        self.reconcile_access().await
    }

    async fn provision_account(&self, statement: &str, name: &str, password: &str) -> Result<()> {
        self.run_account_statement(statement, name, password).await
    }

    async fn stop(&self, time_limit: Duration) {
        if self.may_be_writable.get() {
            self.fence().await;
        }
        self.server.stop(Signal::SIGTERM, time_limit).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_that_a_replica_refuses_is_no_damage() {
        let error =
            |code| ensure_applying(&Row::of([("Replica_SQL_Running", "No"), ("Last_SQL_Errno", code)])).unwrap_err();
        assert_eq!(["1032", REFUSED_ENGINE].map(|code| error(code).is::<Damaged>()), [true, false]);
    }
}
