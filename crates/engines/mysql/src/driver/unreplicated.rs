//! What MySQL keeps on one server only: whether an event is enabled, plugins, and components.
//!
//! The primary writes these into a table, which replicas and backups get like any other. Its successor reads it before
//! it takes writes. A replica shows an event that the user has disabled just as one that is enabled.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use ashlar_engine_replication::driver::{Postponed, Upstream};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::{
    MySql, channel, list,
    session::{NO_SUCH_TABLE, Row, Session, error_code, full_name, identifier, literal},
};

const RECORD_TIME: Duration = Duration::from_secs(10);
const TABLE: &str = "mysql.ashlar_state";
const EVENTS: &str = "SELECT event_schema AS db, event_name AS name, status AS status, last_altered AS altered, \
    definer AS definer, character_set_client AS charset, collation_connection AS collation FROM information_schema.events";
const GROUPS: &str = "SELECT resource_group_name AS name FROM information_schema.resource_groups \
    WHERE resource_group_name NOT IN ('USR_default', 'SYS_default', 'SYS_internal')";

/// Databases and backups store this, so fields may only be added.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct State {
    /// The UUID of the server that this describes.
    server: String,
    events: BTreeMap<String, Event>,
    /// The library of each plugin, by its name.
    plugins: BTreeMap<String, String>,
    components: BTreeSet<String>,
    /// The objects that the driver cannot create on another server: resource groups, servers and replication channels.
    bound: BTreeSet<String>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Event {
    is_enabled: bool,
    /// In UTC, in a form that sorts. A replica has the same time for the same statement.
    altered: String,
}

/// None for an event that is disabled because this server is a replica.
fn is_enabled(event: &Row) -> Option<bool> {
    ["DISABLED", "ENABLED"].iter().position(|status| event["status"] == **status).map(|index| index == 1)
}

/// An `ALTER EVENT` that keeps the definer and the character set, which would otherwise become the session's.
fn alter_event(event: &Row, change: &str) -> String {
    let (user, host) = event["definer"].rsplit_once('@').unwrap_or_default();
    format!(
        "SET character_set_client = {}, collation_connection = {}; ALTER DEFINER = {}@{} EVENT {} {change}",
        literal(&event["charset"]),
        literal(&event["collation"]),
        identifier(user),
        identifier(host),
        full_name(event)
    )
}

impl State {
    async fn of(session: &Session) -> Result<Self> {
        let event =
            |row: &Row| Some((full_name(row), Event { is_enabled: is_enabled(row)?, altered: row["altered"].into() }));
        let server = session.row("SELECT @@server_uuid AS id").await?["id"].into();
        let events = session.rows(EVENTS).await?.iter().filter_map(event).collect();
        let plugins = session.rows("SELECT name AS name, dl AS library FROM mysql.plugin").await?;
        let components = session.rows("SELECT component_urn AS name FROM mysql.component").await?;
        let channels =
            session.rows("SELECT channel_name AS name FROM mysql.slave_master_info WHERE host <> ''").await?;
        let mut bound = local_objects(session).await?;
        bound.extend(channels.iter().map(|row| channel_name(&row["name"])));
        Ok(Self {
            server,
            events,
            plugins: plugins.iter().map(|row| (row["name"].into(), row["library"].into())).collect(),
            components: components.iter().map(|row| row["name"].into()).collect(),
            bound,
        })
    }

    async fn stored(session: &Session) -> Result<Option<Self>> {
        match session.row(&format!("SELECT state AS state FROM {TABLE}")).await {
            Err(error) if error_code(&error) == Some(NO_SUCH_TABLE) => Ok(None),
            row => Ok(serde_json::from_str(&row?["state"]).ok()),
        }
    }

    /// An event that was altered after this state was recorded is left as it is, unless it has just been loaded from a
    /// dump.
    fn event_statements(&self, events: &[Row], is_loaded: bool) -> Vec<String> {
        let statement = |row: &Row| {
            let known =
                self.events.get(&full_name(row)).filter(|event| is_loaded || *event.altered >= row["altered"])?;
            let change = if known.is_enabled { "ENABLE" } else { "DISABLE" };
            (is_enabled(row) != Some(known.is_enabled)).then(|| alter_event(row, change))
        };
        events.iter().filter_map(statement).collect()
    }

    fn plugin_statements(&self, own: &Self) -> Vec<String> {
        let plugins = own.plugins.keys().filter(|name| !self.plugins.contains_key(*name));
        let mut all = Vec::from_iter(plugins.map(|name| format!("UNINSTALL PLUGIN {}", identifier(name))));
        all.extend(
            own.components.difference(&self.components).map(|urn| format!("UNINSTALL COMPONENT {}", literal(urn))),
        );
        all.extend(
            self.components.difference(&own.components).map(|urn| format!("INSTALL COMPONENT {}", literal(urn))),
        );
        let plugins = self.plugins.iter().filter(|(name, _)| !own.plugins.contains_key(*name));
        all.extend(plugins.map(|(name, file)| format!("INSTALL PLUGIN {} SONAME {}", identifier(name), literal(file))));
        all
    }

    fn object_names(&self) -> BTreeSet<String> {
        let plugins = self.plugins.keys().map(|name| format!("plugin {name}"));
        plugins.chain(self.components.iter().map(|urn| format!("component {urn}"))).chain(self.bound.clone()).collect()
    }
}

fn channel_name(name: &str) -> String {
    format!("replication channel '{name}'")
}

async fn local_objects(session: &Session) -> Result<BTreeSet<String>> {
    let mut all =
        BTreeSet::from_iter(session.rows(GROUPS).await?.iter().map(|row| format!("resource group {}", &row["name"])));
    let servers = session.rows("SELECT server_name AS name FROM mysql.servers").await?;
    all.extend(servers.iter().map(|row| format!("server {}", &row["name"])));
    Ok(all)
}

/// Writes a primary's state into the table. A database that has none of these objects gets no table.
pub async fn record(session: &Session) -> Result<()> {
    let state = State::of(session).await?;
    let stored = State::stored(session).await?;
    if state == stored.unwrap_or(State { server: state.server.clone(), ..State::default() }) {
        return Ok(());
    }
    let writer = session.another();
    let statements = format!(
        "SET sql_log_bin = 1, lock_wait_timeout = 2; CREATE TABLE IF NOT EXISTS {TABLE} (id int PRIMARY KEY, \
         state longtext NOT NULL) ENGINE = InnoDB CHARSET = utf8mb4"
    );
    let exists = session.run(&format!("DO (SELECT 1 FROM {TABLE} LIMIT 1)")).await.is_ok();
    let first = if exists { "SET sql_log_bin = 1" } else { &statements };
    let text = literal(&serde_json::to_string(&state)?);
    let result = writer.run(&format!("{first}; REPLACE INTO {TABLE} VALUES (1, {text})")).await;
    writer.close_later();
    result
}

impl MySql {
    /// What fails is named by [`Self::unreplicated_notices`], and must not keep a database from having a primary.
    async fn try_each(&self, statements: Vec<String>) {
        for statement in statements {
            let session = self.control.another();
            if let Err(error) = session.run(&format!("SET lock_wait_timeout = 5; {statement}")).await {
                tracing::warn!("{statement} has failed: {error:#}");
            }
            session.close_later();
        }
    }

    /// Records on behalf of a primary with an older agent, which records nothing and will switch over to this replica
    /// in a rolling update.
    pub async fn record_for(&self, upstream: &Upstream) -> Result<()> {
        if self.recorded_for_primary.get().is_none_or(|time| time.elapsed() > RECORD_TIME) {
            let primary = self.connect_to(upstream)?;
            if let Ok(Err(error)) = timeout(RECORD_TIME, record(&primary)).await {
                tracing::warn!("cannot record the events and plugins of the primary: {error:#}");
            }
            primary.close_later();
            self.recorded_for_primary.set(Some(Instant::now()));
        }
        Ok(())
    }

    /// Takes over the last primary's plugins and events, and ends `super_read_only`. No event runs before it has the
    /// status that it had there.
    pub async fn inherit(&self) -> Result<()> {
        let reading = async {
            let own = State::of(&self.maintenance).await?;
            let last = State::stored(&self.maintenance).await?;
            let events = self.maintenance.rows(EVENTS).await?;
            anyhow::Ok(last.filter(|last| last.server != own.server).map(|last| (own, last, events)))
        };
        let read = reading.await.inspect_err(|error| tracing::warn!("cannot read {TABLE}: {error:#}"));
        let Ok(Some((own, last, events))) = read else {
            return self.control.run("SET GLOBAL super_read_only = OFF").await;
        };
        let has_scheduler =
            self.settings.with(|settings| settings.get("event_scheduler").is_some_and(|value| value == "ON"));
        if has_scheduler {
            self.control.run("SET GLOBAL event_scheduler = OFF").await?;
        }
        self.control.run("SET GLOBAL super_read_only = OFF").await?;
        self.try_each(last.plugin_statements(&own)).await;
        self.try_each(last.event_statements(&events, false)).await;
        self.inherited.set(last.object_names());
        if has_scheduler {
            self.control.run("SET GLOBAL event_scheduler = ON").await?;
        }
        Ok(())
    }

    /// Gives the events of a loaded dump their recorded status. A dump is mostly a replica's, and loading it changes
    /// their times.
    pub async fn set_loaded_events(&self) -> Result<()> {
        if let Some(state) = State::stored(&self.maintenance).await? {
            self.try_each(state.event_statements(&self.maintenance.rows(EVENTS).await?, true)).await;
        }
        Ok(())
    }

    /// The events stay disabled until the user enables them, and a notice names them.
    pub async fn suspend_events(&self) -> Result<()> {
        self.control.run(&format!("DROP TABLE IF EXISTS {TABLE}")).await?;
        for event in self.maintenance.rows(EVENTS).await?.iter().filter(|event| is_enabled(event) == Some(true)) {
            self.control.another().run(&alter_event(event, "DISABLE ON SLAVE")).await?;
        }
        Ok(())
    }

    pub async fn ensure_no_local_objects(&self) -> Result<()> {
        let mut bound = local_objects(&self.maintenance).await?;
        let channels = self.channels().await?;
        bound.extend(
            channels
                .iter()
                .filter(|channel| channel::is_running(channel))
                .map(|channel| channel_name(&channel["Channel_Name"])),
        );
        if bound.is_empty() {
            return Ok(());
        }
        let message = format!("no other pod would have {}", list(&Vec::from_iter(bound)));
        Err(Postponed::error(
            message,
            "Stop each channel and drop the rest, and create them again on the next primary.",
        ))
    }

    /// For a primary.
    pub async fn unreplicated_notices(&self) -> Result<Vec<String>> {
        let own = State::of(&self.maintenance).await?;
        let events = self.maintenance.rows(EVENTS).await?;
        let object_names = own.object_names();
        let lacking = self.inherited.with(|all| {
            all.retain(|name| !object_names.contains(name));
            Vec::from_iter(all.clone())
        });
        let suspended = Vec::from_iter(events.iter().filter(|event| is_enabled(event).is_none()).map(full_name));
        let notices = [
            (
                suspended,
                "Events do not run, since it is not known whether they should",
                "Run ALTER EVENT with ENABLE or DISABLE for each.",
            ),
            (lacking, "The primary lacks what the last one had", "Create it again if you need it."),
            (
                Vec::from_iter(own.bound),
                "Only the primary has these, so a failover or a restore leaves them behind, and a restart stops a channel",
                "A switchover waits until they are stopped or dropped.",
            ),
        ];
        let notices = notices.iter().filter(|(names, ..)| !names.is_empty());
        Ok(notices.map(|(names, cause, remedy)| format!("{cause}: {}. {remedy}", list(names))).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST_FORMAT: &str = r#"{"server":"a","plugins":{"p":"p.so"},"components":["file://c"],"bound":[],"events":{
        "`d`.`on`":{"isEnabled":true,"altered":"2026-01-02 00:00:00"},
        "`d`.`off`":{"isEnabled":false,"altered":"2026-01-02 00:00:00"}}}"#;

    #[test]
    fn an_event_becomes_what_it_was_on_the_primary_unless_it_has_been_altered_since() {
        let state: State = serde_json::from_str(FIRST_FORMAT).unwrap();
        let change = |(name, status, day, is_loaded): (&str, &str, u8, bool)| {
            let altered = format!("2026-01-0{day} 00:00:00");
            let row =
                Row::of([("db", "d"), ("name", name), ("status", status), ("altered", &altered), ("definer", "a@b@%")]);
            let statement = state.event_statements(&[row], is_loaded).concat();
            statement.split_once("ALTER DEFINER = `a@b`@`%` EVENT ").map_or(statement.clone(), |parts| parts.1.into())
        };
        let cases = [
            (("on", "SLAVESIDE_DISABLED", 2, false), "`d`.`on` ENABLE"),
            (("off", "REPLICA_SIDE_DISABLED", 2, false), "`d`.`off` DISABLE"),
            (("off", "ENABLED", 1, false), "`d`.`off` DISABLE"),
            (("on", "ENABLED", 2, false), ""),
            (("on", "REPLICA_SIDE_DISABLED", 3, false), ""),
            (("on", "REPLICA_SIDE_DISABLED", 3, true), "`d`.`on` ENABLE"),
            (("new", "REPLICA_SIDE_DISABLED", 1, true), ""),
        ];
        assert_eq!(cases.map(|(case, _)| change(case)), cases.map(|(_, wanted)| wanted));
    }

    #[test]
    fn a_successor_gets_the_plugins_of_the_primary_and_no_others() {
        let state: State = serde_json::from_str(FIRST_FORMAT).unwrap();
        let own = State { plugins: [("old".into(), "old.so".into())].into(), ..State::default() };
        let wanted = ["UNINSTALL PLUGIN `old`", "INSTALL COMPONENT 'file://c'", "INSTALL PLUGIN `p` SONAME 'p.so'"];
        assert_eq!(state.plugin_statements(&own), wanted);
        assert!(state.plugin_statements(&state).is_empty());
    }
}
