//! MySQL with semi-synchronous replication. `docs/mysql.md` has the user's view.

mod archive;
mod backup;
mod binlog;
mod channel;
mod comparison;
mod errant;
mod history;
mod import;
mod launch;
mod logins;
mod options;
mod passwords;
mod relay;
mod restore;
mod retention;
mod session;
mod settings;
mod standbys;
mod symptoms;
mod tables;
mod unreplicated;
mod upkeep;
mod verdict;
mod vitals;
mod zones;

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use anyhow::{Context as _, Result};
use ashlar_agent::{Context, Metrics, Signal};
use ashlar_engine_kit::driver::{CertificateWatch, POLL_INTERVAL, Server, Shared};
use ashlar_engine_replication::driver::{Damaged, Engine, Fit, Held, Progress, Source, Upstream};
use ashlar_protocol::failover::{Commits, Position};
use async_trait::async_trait;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use self::{
    channel::received,
    history::History,
    session::{Row, Session},
    verdict::Verdict,
};

const VOLUME: &str = "/var/lib/mysql";
/// How long the commits that are under way may take when writing is to end.
const SEAL_TIME: Duration = Duration::from_secs(4);
/// For the last record of a primary that is about to end writing.
const RECORD_TIME: Duration = Duration::from_secs(1);
const MAX_LISTED: usize = 5;
/// By then no Service leads new clients to a former primary.
const LAST_CUT_AFTER: Duration = Duration::from_secs(2);
/// The relay log ends in half an event, as after a crash of the machine.
const UNREADABLE_RELAY_LOG: [&str; 2] = ["1594", "13121"];
/// A statement asks for a storage engine that the server refuses.
const REFUSED_ENGINE: &str = "3161";

pub struct MySql {
    context: Context,
    data: PathBuf,
    logs: PathBuf,
    run: PathBuf,
    /// The agent's own, new for each container.
    password: String,
    server: Server,
    /// For every change of the server's part, in order.
    control: Session,
    probe: Session,
    chores: Session,
    /// Whether a clone can start from the files that are there.
    is_sound: Shared<bool>,
    /// It had to apply the creation of a table that it would have refused.
    takes_any_engine: Shared<bool>,
    passwords: passwords::Passwords,
    import: tokio::sync::Mutex<import::Import>,
    archived: Shared<retention::Archived>,
    notices: Shared<upkeep::Notices>,
    /// [`History::changes`] of the primary that it follows.
    primarys_changes: Shared<Option<String>>,
    recorded_for_primary: Shared<Option<Instant>>,
    /// What the last primary had for itself alone, and this one has not been seen to have.
    inherited: Shared<BTreeSet<String>>,
    /// The rest is true of the running process.
    may_be_writable: Shared<bool>,
    is_promoted: Shared<bool>,
    /// An attempt to end writing was given up, and may be holding `control`.
    is_sealing: Shared<bool>,
    waits_for_standby: Shared<bool>,
    admitted: Shared<Option<logins::Admitted>>,
    own_login: Shared<logins::OwnLogin>,
    /// The global variables as `my.cnf` has set them.
    settings: Shared<settings::Settings>,
    has_zones: Shared<bool>,
    upstream: Shared<Option<Upstream>>,
    stall: Shared<Option<standbys::Stall>>,
    last_executed: Shared<Option<Position>>,
    /// Transactions of its own that the primary lacks and that change no data, and the last that it was sent.
    errant: Shared<Option<Position>>,
    excused: Shared<Option<(Position, Instant)>>,
    /// Whether its tables of other engines have the primary's rows, and until that is known, which they are.
    is_counted: Shared<bool>,
    uncounted: Shared<Option<Vec<String>>>,
    compared: Shared<comparison::Compared>,
    stepped_down: Shared<Option<Instant>>,
    certificate: CertificateWatch,
}

fn complaint(line: &str) -> Option<&str> {
    let text = line.split_once("[ERROR] ")?.1.splitn(3, ' ').nth(2)?;
    Some(text).filter(|text| !text.starts_with("Aborting"))
}

/// For a message.
fn list(names: &[String]) -> String {
    let shown = names[..names.len().min(MAX_LISTED)].join(", ");
    if names.len() > MAX_LISTED { shown + " and more" } else { shown }
}

/// The server's own message would quote the row.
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
    fn forget(&self) {
        for flag in [&self.may_be_writable, &self.is_promoted, &self.is_sealing, &self.waits_for_standby] {
            flag.set(false);
        }
        self.upstream.set(None);
    }

    fn forget_process(&self) {
        self.forget();
        for flag in [&self.has_zones, &self.is_counted] {
            flag.set(false);
        }
        self.admitted.set(None);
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

    /// Ends writing. If a commit still waits by then, the server is killed: shutting down would report its success.
    async fn seal(&self) {
        self.is_sealing.set(true);
        let cutting = async {
            loop {
                let _ = self.cut_clients().await;
                sleep(POLL_INTERVAL).await;
            }
        };
        let sealing = async {
            let _ = self.stop_users_channels(&self.control, true).await;
            self.control.run("SET GLOBAL super_read_only = ON").await?;
            self.cut_clients().await
        };
        let is_sealed = tokio::select! {
            result = timeout(SEAL_TIME, sealing) => matches!(result, Ok(Ok(_))),
            never = cutting => never,
        };
        if !is_sealed {
            self.server.kill().await;
        }
        self.forget();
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
            server: Server::new("mysqld", volume.join("data"), complaint),
            probe: control.another(),
            chores: control.another(),
            control,
            is_sound: Shared::default(),
            takes_any_engine: Shared::default(),
            passwords: passwords::Passwords::default(),
            import: tokio::sync::Mutex::default(),
            archived: Shared::default(),
            notices: Shared::default(),
            primarys_changes: Shared::default(),
            recorded_for_primary: Shared::default(),
            inherited: Shared::default(),
            may_be_writable: Shared::default(),
            is_promoted: Shared::default(),
            is_sealing: Shared::default(),
            waits_for_standby: Shared::default(),
            admitted: Shared::default(),
            own_login: Shared::default(),
            settings: Shared::default(),
            has_zones: Shared::default(),
            upstream: Shared::default(),
            stall: Shared::default(),
            last_executed: Shared::default(),
            errant: Shared::default(),
            excused: Shared::default(),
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

    async fn collect_metrics(&self, vitals: &mut Metrics) -> Result<()> {
        vitals::measure(&self.probe.another(), vitals).await
    }

    fn notices(&self) -> Vec<String> {
        [vec!["There is no audit log.".into()], self.notices.with(|notices| notices.all())].concat()
    }

    async fn found(&self) -> Result<()> {
        self.create_database().await
    }

    async fn detach(&self) -> Result<Position> {
        if self.may_be_writable.get() {
            self.server.kill().await;
        }
        self.start().await?;
        self.is_sound.set(true);
        self.is_promoted.set(false);
        let replica = self.stop_receiving().await?;
        received(&replica, &self.executed().await?)
    }

    async fn allow_election(&self) -> Result<()> {
        match self.verdict() {
            Some(Verdict::Same) => Ok(()),
            Some(_) => Err(Held::error("its data differs from that of the last primary", "Bring that pod back.")),
            None => self.ensure_no_doubt().await,
        }
    }

    async fn lead(&self, _: i64, commits: &Commits) -> Result<()> {
        let copies = if let Commits::Synchronous(copies) = commits { Some(&copies[..]) } else { None };
        // With no standby commits could only hang, and a replica cannot clone a server in which one does.
        if (copies == Some(&[]) || self.is_sealing.get()) && self.may_be_writable.get() {
            self.seal().await;
        }
        self.start().await?;
        if !self.is_promoted.get() {
            *self.import.lock().await = import::Import::default();
            self.promote().await?;
            // A volume that is full must not keep it from leading.
            let _ = self.set_verdict(&Verdict::Same);
        }
        let held = self.control.row("SELECT @@super_read_only AS sealed, @@read_only AS closed").await?;
        // One that commits alone does so until a standby has logged in, since a waiting GRANT would block that.
        if copies.is_none() || &held["closed"] == "1" {
            self.wait_for_standby(copies.is_some()).await?;
        }
        self.may_be_writable.set(true);
        if &held["closed"] == "1" && copies != Some(&[]) {
            self.inherit().await?;
        } else if &held["sealed"] == "1" {
            self.control.run("SET GLOBAL super_read_only = OFF").await?;
        }
        self.admit(copies.unwrap_or_default()).await?;
        if copies == Some(&[]) {
            self.seal().await;
            return self.server.ensure_running().await;
        }
        if &held["closed"] == "1" {
            self.control.run("SET GLOBAL read_only = OFF").await?;
        }
        Ok(())
    }

    async fn confirm(&self, copies: &[String]) -> Result<()> {
        self.shut_out_others(copies).await?;
        while self.attached().await?.is_empty() {
            sleep(5 * POLL_INTERVAL).await;
        }
        self.wait_for_standby(true).await?;
        // A transaction that changes nothing. Whoever acknowledges it has all that came before.
        self.control.another().run("SET sql_log_bin = 1; FLUSH OPTIMIZER_COSTS").await
    }

    async fn attached(&self) -> Result<Vec<String>> {
        self.standbys().await
    }

    async fn describe(&self) -> Result<(Position, History)> {
        self.notice_reset(true).await?;
        let changes = comparison::changes(&self.probe).await?;
        self.read_history(Some(changes)).await
    }

    async fn prepare_to_step_down(&self) -> Result<()> {
        self.ensure_nothing_is_bound().await?;
        self.ensure_replicas_agree().await?;
        let _ = timeout(SEAL_TIME, unreplicated::record(&self.chores)).await;
        Ok(())
    }

    async fn step_down(&self, _: Duration) -> Result<Option<Position>> {
        if self.may_be_writable.get() {
            let _ = timeout(RECORD_TIME, unreplicated::record(&self.chores)).await;
            self.seal().await;
        }
        self.stepped_down.set(Some(Instant::now()));
        if self.server.is_running() { history::parse(&self.executed().await?).map(Some) } else { Ok(None) }
    }

    async fn fit(&self, source: &Source<History>) -> Result<Fit> {
        // In this order, all that it has applied from the primary is among what it has received.
        let row = self.probe.row("SELECT @@gtid_executed AS executed, @@server_uuid AS id").await?;
        let replica = self.replica().await?;
        if UNREADABLE_RELAY_LOG.contains(&&replica["Last_SQL_Errno"]) {
            return Ok(Fit::Copy("its relay log is damaged"));
        }
        self.primarys_changes.set(source.history.changes.clone());
        self.notice_reset(false).await?;
        let own = received(&replica, &row["executed"])?;
        let primarys = channel::of_primary(&source.position, &source.history.uuid, &replica)?;
        let mut errant = history::runs(&history::surplus(&own, &primarys));
        errant.retain(|(server, ..)| server.starts_with(&row["id"]));
        let errant = (!errant.is_empty()).then(|| Position::from_ranges(errant));
        let errant = match errant {
            Some(errant) if self.are_harmless(&errant).await? => Some(errant),
            _ => None,
        };
        let own = errant.as_ref().map_or(own.clone(), |errant| history::surplus(&own, errant));
        self.errant.set(errant);
        Ok(match (history::fit(&own, &primarys, &source.history), self.verdict()) {
            (Fit::Foreign, _) => Fit::Foreign,
            (_, Some(Verdict::HasMore(tables))) => return Err(tables::has_more(&tables)),
            (_, Some(Verdict::Differs)) => Fit::Copy("its data differs from the primary's"),
            (Fit::Follows, _) if self.is_tampered_with(&replica)? => Fit::Copy("its replication has been reconfigured"),
            (fit, _) => fit,
        })
    }

    async fn allow_copy(&self, upstream: &Upstream, source: &Source<History>) -> Result<()> {
        self.primarys_changes.set(source.history.changes.clone());
        match self.verdict() {
            Some(Verdict::HasMore(tables)) => Err(tables::has_more(&tables)),
            _ if !source.history.importers.is_empty() => Err(Held::error(
                format!("it needs a copy of the primary, where {}", import::under_way(&source.history.importers)),
                "It is copied once that connection ends or has been idle for a minute.",
            )),
            _ => self.ensure_clonable(upstream).await,
        }
    }

    async fn copy(&self, upstream: &Upstream, _: bool) -> Result<()> {
        self.clone_from(upstream).await
    }

    async fn attach(&self, upstream: &Upstream) -> Result<()> {
        self.attach_and_count(upstream).await?;
        if let Some(errant) = self.errant.get() {
            self.excuse(&errant, upstream).await?;
        }
        if self.primarys_changes.get().is_none() {
            self.record_for(upstream).await?;
        }
        Ok(())
    }

    async fn progress(&self) -> Result<Progress> {
        let replica = self.replica().await?;
        let executed = self.executed().await?;
        ensure_applying(&replica)?;
        if self.stepped_down.with(|time| time.take_if(|time| time.elapsed() > LAST_CUT_AFTER)).is_some() {
            self.cut_clients().await?;
        }
        Ok(Progress {
            is_linked: &replica["Replica_IO_Running"] == "Yes" && &replica["Replica_SQL_Running"] == "Yes",
            received: received(&replica, &executed)?,
            applied: history::parse(&executed)?,
        })
    }

    fn is_damage(complaint: &str) -> bool {
        symptoms::is_damage(complaint)
    }

    async fn greet(&self) {
        let _ = symptoms::greet().await;
    }

    async fn knock(&self) {
        let _ = self.probe.another().run("DO 0").await;
    }

    async fn tend(&self, is_leading: bool) -> Result<()> {
        self.keep_up(is_leading).await
    }

    async fn answer(&self, question: Value) -> Result<Value> {
        self.reply(serde_json::from_value(question)?).await
    }

    async fn reconfigure(&self, name: &str, value: &str) -> Result<()> {
        self.set_parameter(name, value).await
    }

    async fn provision(&self, statement: &str, name: &str, password: &str) -> Result<()> {
        self.run_account_statement(statement, name, password).await
    }

    async fn stop(&self, patience: Duration) {
        if self.may_be_writable.get() {
            self.seal().await;
        }
        self.server.stop(Signal::SIGTERM, patience).await;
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
