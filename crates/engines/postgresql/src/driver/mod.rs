//! PostgreSQL with streaming replication. `docs/postgresql.md` has the user's view.

mod backup;
mod base_backup;
mod database_copy;
mod databases;
mod health;
mod history;
mod image;
mod launch;
mod logical;
mod maintenance;
mod metrics;
mod notices;
mod overrides;
mod peers;
mod pooler_login;
mod promotion;
mod restore;
mod roles;
mod session;
mod settings;
mod slots;
mod tablespaces;
mod unlogged;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context as _, Result};
use ashlar_agent::{Context, Metrics, Signal};
use ashlar_engine_kit::driver::{CertificateWatch, POLL_INTERVAL, Server, Shared};
use ashlar_engine_replication::REPLICATOR;
use ashlar_engine_replication::driver::{Engine, PrimaryInfo, Progress, Rejoin, Upstream};
use ashlar_protocol::{
    Waiting,
    failover::{Commits, Position},
    image::Needs,
};
use async_trait::async_trait;
use postgres_protocol::{
    escape::{escape_identifier, escape_literal},
    password::scram_sha_256,
};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use self::{
    history::History,
    launch::Limits,
    notices::Notices,
    roles::Passwords,
    session::Session,
    settings::{RUN_FOLDER, Settings, application_name, standby_names},
};
pub use self::{
    image::check_image,
    pooler_login::{LOOKUP_FUNCTION, LOOKUP_ROLE},
    session::with_server_message,
};

const VOLUME: &str = "/home/postgres/pgdata";
const STOP_TIME: Duration = Duration::from_secs(60);
/// How long a primary that steps down waits for its replicas to fetch its slots a last time.
const LAST_FETCH_TIME: Duration = Duration::from_secs(1);
const DISCONNECT_TIME: Duration = Duration::from_secs(1);
/// A new database is promoted once, and has no former primary to retain WAL for.
const FIRST_TIMELINE_IN_SERVICE: u32 = 2;
/// Upstream's image would hand these to Patroni.
const PATRONI_PREFIXES: [&str; 5] = ["ETCD", "DCS_", "PATRONI_", "SPILO_", "STANDBY_"];

/// How the errors begin that clients cause.
const CLIENT_ERRORS: [&str; 5] =
    ["the database system is", "terminating ", "password authentication", "role \"", "sorry, too many clients"];
/// The errors of a standby that can never stream from its primary.
const UNRECOVERABLE_ERRORS: [&str; 2] = ["forked off current database system timeline", "has already been removed"];
/// Replay waits for a conflicting query, or is paused, perhaps for ever.
const REPLAY_IS_BLOCKED: &str = "EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'startup' \
    AND (wait_event_type IN ('Lock', 'BufferPin') OR wait_event LIKE 'RecoveryConflict%' OR wait_event = 'RecoveryPause'))";
/// A shutdown would wait until each WAL consumer has confirmed all of it, which many never do.
const DISCONNECT_CONSUMERS: &str = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_get_activity(NULL) \
    WHERE backend_type = 'walsender' AND application_name NOT LIKE 'ashlar%'";
const RECEIVED: &str = "greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) - '0/0'";
/// This runs in a new database only, so that an administrator may drop the extension.
const CREATE_STATISTICS: &str = "DO $$ BEGIN IF current_setting('shared_preload_libraries') ~ 'pg_stat_statements' THEN \
    CREATE EXTENSION IF NOT EXISTS pg_stat_statements SCHEMA public; END IF; END $$";
/// After a restart, only replay can tell how far the WAL on disk reaches.
const KNOWS_WAL_END: &str = "(pg_last_wal_receive_lsn() IS NOT NULL OR EXISTS (SELECT FROM pg_stat_activity \
    WHERE backend_type = 'startup' AND wait_event IN ('RecoveryRetrieveRetryInterval', 'RecoveryWalStream')))";

pub struct Postgres {
    context: Context,
    data: PathBuf,
    run: PathBuf,
    server: Server,
    session: Session,
    settings: Shared<Settings>,
    /// The settings that were last written and signalled to the server.
    published: Shared<Option<Settings>>,
    /// The limits that this standby runs with above the user's values, because the WAL requires them.
    raised: Shared<Limits>,
    /// Set before a promotion is requested, since the promotion may happen after its caller was cancelled.
    may_be_primary: Shared<bool>,
    /// Backends learn from the checkpointer that commits must wait for a standby. Only a checkpoint shows that it has
    /// read the setting.
    needs_checkpoint: Shared<bool>,
    passwords: Shared<Passwords>,
    memory: Shared<databases::Memory>,
    certificate: CertificateWatch,
    notices: Shared<Notices>,
    /// The address of each replica that has fetched this primary's slots, by data ID.
    replicas: Shared<BTreeMap<String, String>>,
    /// Held while a replica fetches and applies the primary's slots, so that an older answer never replaces a newer
    /// one.
    sync_lock: tokio::sync::Mutex<()>,
    /// A replica does not fetch the slots before this time.
    next_fetch_at: Shared<Option<Instant>>,
    /// The databases in which a primary with an older agent has unlogged rows.
    unlogged_on_older_primary: Shared<Vec<String>>,
    /// The slots of such a primary that this replica could not take over.
    losses_with_older_primary: Shared<Vec<String>>,
}

/// The server's error in a log line. Errors that clients cause are left out: they say nothing of the server, and may
/// quote data.
fn log_error(line: &str) -> Option<&str> {
    let text = ["FATAL:  ", "PANIC:  "].iter().find_map(|level| Some(line.split_once(level)?.1));
    let text = text.or(line.split_once("LOG:  ").map(|(_, text)| text).filter(|text| {
        text.starts_with("invalid value") || text.starts_with("unrecognized") || text.contains(UNRECOVERABLE_ERRORS[0])
    }));
    // Settings that contradict each other are refused before there is a log.
    let text = text.or(line.strip_prefix("postgres: ").filter(|text| text.contains(" must be less than ")));
    text.or(health::control_file_fault(line)).filter(|text| !CLIENT_ERRORS.iter().any(|start| text.starts_with(start)))
}

fn number(text: &str) -> Result<u64> {
    text.parse().with_context(|| format!("the server gave {text:?} for a number"))
}

impl Postgres {
    /// Waits for an SQL condition. Meanwhile it resumes replay, and ends the clients whose queries block it.
    async fn wait_for_recovery(&self, condition: &str) -> Result<()> {
        while !self.session.is_true(&format!("{condition} AND NOT {REPLAY_IS_BLOCKED}")).await? {
            let release = format!(
                "SELECT pg_terminate_backend(pid), pg_wal_replay_resume() FROM pg_stat_activity \
                 WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() AND {REPLAY_IS_BLOCKED}"
            );
            self.session.row::<1>(&release).await?;
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// `offset` is the SQL expression for the LSN.
    async fn history(&self, offset: &str) -> Result<History> {
        let query = format!(
            "SELECT system_identifier, {offset}, timeline_id, bytes_per_wal_segment \
             FROM pg_control_system(), pg_control_checkpoint(), pg_control_init()"
        );
        let [system, offset, checkpointed, segment] = self.session.row(&query).await?;
        let timeline = history::newest_timeline(&self.data)?;
        Ok(History {
            system,
            timeline,
            text: history::read(&self.data, timeline),
            offset: number(&offset)?,
            oldest: history::oldest_offset(&self.data, number(&segment)?)?,
            has_checkpoint: number(&checkpointed)? == u64::from(timeline),
        })
    }

    async fn checkpoint(&self) -> Result<()> {
        self.session.connect().await?.run("CHECKPOINT").await
    }
}

#[async_trait]
impl Engine for Postgres {
    type History = History;
    const VOLUME: &str = VOLUME;
    const REPLICATION_PASSWORD: &str = "REPLICATION_PASSWORD";

    fn new(context: &Context) -> Result<Self> {
        let data = context.path(VOLUME).join("pgroot/data");
        let run = context.path(RUN_FOLDER);
        let postgres = Self {
            context: context.clone(),
            server: Server::new("postgres", data.clone(), log_error),
            session: Session::new(run.clone(), data.clone()),
            data,
            run,
            settings: Shared::default(),
            published: Shared::default(),
            raised: Shared::default(),
            may_be_primary: Shared::default(),
            needs_checkpoint: Shared::default(),
            passwords: Shared::default(),
            memory: Shared::default(),
            certificate: CertificateWatch::default(),
            notices: Shared::default(),
            replicas: Shared::default(),
            sync_lock: Default::default(),
            next_fetch_at: Shared::default(),
            unlogged_on_older_primary: Shared::default(),
            losses_with_older_primary: Shared::default(),
        };
        let users = postgres.read_users_settings()?;
        postgres.settings.with(|settings| settings.users = users);
        Ok(postgres)
    }

    fn server(&self) -> &Server {
        &self.server
    }

    fn has_files(&self) -> bool {
        self.data.join("PG_VERSION").exists()
    }

    async fn collect_metrics(&self, metrics: &mut Metrics) -> Result<()> {
        metrics::collect(&self.session, metrics).await
    }

    fn notices(&self) -> Vec<String> {
        let names = self.context.container_environment().keys();
        let unused = names.filter(|name| PATRONI_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
        let unused = unused
            .map(|name| format!("The variable {name} has no effect: there is no Patroni, and no etcd is needed."));
        unused.chain(self.notices.with(|notices| notices.current.clone())).collect()
    }

    async fn bootstrap(&self) -> Result<()> {
        self.initialize().await
    }

    async fn detach(&self) -> Result<Position> {
        if self.may_be_primary.get() {
            self.server.kill().await;
        }
        if let Some(position) = self.position_after_clean_shutdown().await? {
            return Ok(position);
        }
        let detach = |settings: &mut Settings| {
            settings.upstream = None;
            settings.standby_names = standby_names(&[]);
        };
        if !self.server.is_running() {
            self.settings.with(detach);
        }
        self.start(true).await?;
        self.reload(detach).await?;
        self.wait_for_recovery(&format!(
            "NOT EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'walreceiver') AND {KNOWS_WAL_END}"
        ))
        .await?;
        Ok(self.history(RECEIVED).await?.position())
    }

    async fn become_primary(&self, epoch: i64, commits: &Commits) -> Result<()> {
        let names = if let Commits::Synchronous(data_ids) = commits { standby_names(data_ids) } else { String::new() };
        if self.settings.get().standby_names.is_empty() && !names.is_empty() {
            self.needs_checkpoint.set(true);
        }
        let choose = |settings: &mut Settings| {
            settings.upstream = None;
            settings.standby_names = names.clone();
        };
        if !self.server.is_running() {
            self.settings.with(choose);
        }
        // A primary that starts again stays on its timeline.
        self.start(self.is_standby()).await?;
        self.reload(choose).await?;
        let is_unfinished = !self.raised.get().is_empty() || !self.slot_record().logical.is_empty();
        let promotes = is_unfinished || self.session.is_true("pg_is_in_recovery()").await?;
        if promotes {
            self.promote(epoch).await?;
        }
        history::mark_with_epoch(&self.data, history::newest_timeline(&self.data)?, epoch)?;
        self.refuse_tablespaces(true)?;
        // Clients can be served without the roles and the slots, and `maintain` reports any failure.
        if !self.has_own_roles().await? {
            let _ = self.reconcile_roles().await;
            let _ = self.session.repair(CREATE_STATISTICS).await;
        }
        let _ = self
            .reconcile_slots(promotes && self.describe_primary().await?.1.timeline > FIRST_TIMELINE_IN_SERVICE)
            .await;
        if !self.settings.get().accepts_clients {
            self.checkpoint().await?;
            self.needs_checkpoint.set(false);
            self.reload(|settings| settings.accepts_clients = true).await?;
        }
        Ok(())
    }

    async fn confirm_standbys(&self, data_ids: &[String]) -> Result<()> {
        let names: Vec<String> = data_ids.iter().map(|data_id| escape_literal(&application_name(data_id))).collect();
        let names = names.join(", ");
        let connection = self.session.connect().await?;
        if self.needs_checkpoint.get() {
            connection.run("CHECKPOINT").await?;
            self.needs_checkpoint.set(false);
        }
        // A WAL sender that has not read the new settings yet could still release commits.
        let stale = format!("FROM pg_stat_replication WHERE sync_priority > 0 AND application_name NOT IN ({names})");
        while connection.row(&format!("SELECT count(pg_terminate_backend(pid)) {stale}")).await? != ["0"] {
            sleep(POLL_INTERVAL).await;
        }
        let [end] = connection.row("SELECT pg_current_wal_flush_lsn()").await?;
        let reached = format!(
            "SELECT count(*) FROM pg_stat_replication WHERE application_name IN ({names}) AND flush_lsn >= '{end}'"
        );
        while connection.row(&reached).await? == ["0"] {
            sleep(5 * POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn connected_standbys(&self) -> Result<Vec<String>> {
        let [names] = self.session.row("SELECT string_agg(application_name, ' ') FROM pg_stat_replication").await?;
        Ok(names.split(' ').filter_map(|name| name.strip_prefix(&application_name(""))).map(Into::into).collect())
    }

    async fn describe_primary(&self) -> Result<(Position, History)> {
        let history = self.history("pg_current_wal_flush_lsn() - '0/0'").await?;
        Ok((Position::Log { timeline: history.timeline, offset: history.offset }, history))
    }

    async fn prepare_to_step_down(&self) -> Result<()> {
        self.ensure_tablespaces_are_persistent()?;
        self.ensure_nothing_is_unlogged().await?;
        self.prepare_replicas().await?;
        self.checkpoint().await
    }

    /// A fast shutdown disconnects the clients that wait for a commit, and ends once the standbys have all WAL.
    async fn step_down(&self, time_limit: Duration) -> Result<Option<Position>> {
        // The slots' consumers have advanced since the last fetch, and would get those changes twice.
        if !self.slot_record().names.is_empty() {
            let _ = timeout(LAST_FETCH_TIME, self.prepare_replicas()).await;
        }
        self.stop(time_limit).await;
        Ok(None)
    }

    /// A standby lets nobody in while a transaction with very many savepoints is open at the end of its WAL.
    async fn stream_during_recovery(&self, upstream: &Upstream) -> Result<bool> {
        if self.server.has_answered() || !self.server.is_running() {
            return Ok(true);
        }
        let settings = Settings { upstream: Some(upstream.clone()), slot: None, ..self.settings.get() };
        self.publish(&settings)?;
        Ok(!UNRECOVERABLE_ERRORS.iter().any(|words| self.server.recent_errors().contains(words)))
    }

    async fn plan_rejoin(&self, source: &PrimaryInfo<History>) -> Result<Rejoin> {
        Ok(match self.history(RECEIVED).await?.plan_rejoin(&source.history) {
            Rejoin::Replicate if self.lacks_a_tablespace() => Rejoin::Clone("the folder of a tablespace is gone"),
            rejoin => rejoin,
        })
    }

    async fn clone_or_rewind(&self, upstream: &Upstream, rewind: bool) -> Result<()> {
        self.clone_or_rewind_from(upstream, rewind).await
    }

    async fn replicate_from(&self, upstream: &Upstream) -> Result<()> {
        // The primary alone decides who is synchronous, by `synchronous_standby_names`.
        let upstream = Upstream { acknowledges: false, ..upstream.clone() };
        match self.settings.get().upstream {
            Some(_) => self.reload(|settings| settings.upstream = Some(upstream)).await,
            None => self.start_replicating(&upstream).await,
        }
    }

    async fn replication_progress(&self) -> Result<Progress> {
        let query = format!(
            "SELECT {RECEIVED}, pg_last_wal_replay_lsn() - '0/0', pg_is_in_recovery(), \
             (SELECT received_tli FROM pg_stat_wal_receiver WHERE status = 'streaming')"
        );
        let [received, applied, is_in_recovery, timeline] = self.session.row(&query).await?;
        if is_in_recovery != "t" {
            self.may_be_primary.set(true);
            anyhow::bail!("somebody has promoted it");
        }
        let at = |offset: &str| {
            anyhow::Ok(Position::Log { timeline: timeline.parse().unwrap_or(0), offset: number(offset)? })
        };
        Ok(Progress { is_connected: !timeline.is_empty(), received: at(&received)?, applied: at(&applied)? })
    }

    fn is_damage(log_error: &str) -> bool {
        health::is_damage(log_error)
    }

    async fn disconnect_waiting_commits(&self) -> Result<()> {
        self.session.row::<1>(health::DISCONNECT_WAITING_COMMITS).await.map(drop)
    }

    async fn handshake(&self) {
        let _ = health::handshake(&self.run).await;
    }

    fn unavailable_reason(&self) -> Option<Waiting> {
        peers::unavailable_reason(&self.unlogged_on_older_primary.get(), &self.losses_with_older_primary.get())
    }

    async fn answer(&self, question: Value) -> Result<Value> {
        self.answer_peer(question).await
    }

    async fn ping(&self) {
        let _ = self.session.connect().await;
    }

    async fn maintain(&self, is_primary: bool) -> Result<()> {
        self.run_maintenance(is_primary).await
    }

    async fn reconfigure(&self, name: &str, value: &str) -> Result<()> {
        self.set_parameter(name, value).await
    }

    async fn apply_access(&self) -> Result<()> {
        if !self.server.is_running() {
            return Ok(());
        }
        // A signal would end a server that has not set up its handlers yet.
        anyhow::ensure!(self.server.has_answered(), "the server is starting");
        self.publish(&self.settings.get())
    }

    async fn needs(&self) -> Result<Needs> {
        self.read_needs().await
    }

    async fn provision_account(&self, statement: &str, name: &str, password: &str) -> Result<()> {
        self.expect_password(name, password);
        // Hashed here, so that the password cannot reach the server's log.
        let secret = escape_literal(&scram_sha_256(password.as_bytes()));
        let statement = statement.replace("$NAME", &escape_identifier(name)).replace("$PASSWORD", &secret);
        self.session.connect().await?.run(&statement).await
    }

    async fn stop(&self, time_limit: Duration) {
        let disconnect_consumers = async {
            // A WAL sender whose consumer has stopped reading survives the first signal.
            while self.server.has_answered()
                && self.session.row(DISCONNECT_CONSUMERS).await.is_ok_and(|count| count != ["0"])
            {
                sleep(POLL_INTERVAL).await;
            }
        };
        let _ = timeout(DISCONNECT_TIME, disconnect_consumers).await;
        self.server.stop(Signal::SIGINT, time_limit).await;
    }
}
