//! Plugins: those that the Component lists, and those that are enabled or disabled by hand.
//!
//! `rabbitmq-plugins` edits a file that is lost with the pod. The driver detects each edit, stores it on the volume,
//! and shares it as a global parameter, which every node applies and every backup holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use ashlar_engine_kit::driver::{Shared, write_durably};
use serde::{Deserialize, Serialize};

use super::{
    RabbitMq,
    backup::SHOVEL_PLUGIN,
    bridge::{Change, Status},
    volume::unless_absent,
};

pub type Names = BTreeSet<String>;
/// The plugins whose state differs from the template's, and whether each is enabled.
pub type Choices = BTreeMap<String, bool>;

/// Never disabled, because the operator declares topology through the management API.
const MANAGEMENT: &str = "rabbitmq_management";
/// `rabbitmq-plugins` starts a plugin after it has edited the list, and fails if the driver starts it at the same time.
const SHORTEST_EDIT: Duration = Duration::from_secs(2);
const LONGEST_EDIT: Duration = Duration::from_secs(60);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Record {
    /// The cluster's choices, as last seen.
    shared: Choices,
    /// Edits on this node. An edit is shared only once it has worked, or it could keep every node from starting.
    pending: Choices,
    /// The list as the driver last saw or wrote it.
    listed: Option<Names>,
    /// Whether the driver has looked for plugins that were enabled before this record existed.
    has_adopted: bool,
}

#[derive(Default)]
struct State {
    record: Record,
    template: Names,
    /// The Component's `plugins`, which cannot be disabled by hand.
    declared: Names,
    /// The list that the broker runs with. None after an edit, until the list is applied again.
    applied: Option<Names>,
    edited_at: Option<Instant>,
}

pub struct Plugins {
    list: PathBuf,
    record: PathBuf,
    state: Shared<State>,
}

/// The names in a list such as `[a, 'b']. % comment`.
pub fn parse(list: &str) -> Names {
    let lines = list.lines().filter_map(|line| line.split('%').next());
    let words = lines.flat_map(|line| line.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)));
    words.filter(|word| !word.is_empty()).map(Into::into).collect()
}

pub fn for_exchange_type(name: &str) -> Option<&'static str> {
    Some(match name {
        "x-consistent-hash" => "rabbitmq_consistent_hash_exchange",
        "x-delayed-message" => "rabbitmq_delayed_message_exchange",
        "x-jms-topic" => "rabbitmq_jms_topic_exchange",
        "x-modulus-hash" => "rabbitmq_sharding",
        "x-random" => "rabbitmq_random_exchange",
        "x-recent-history" => "rabbitmq_recent_history_exchange",
        _ => return None,
    })
}

impl State {
    /// The template's list with `choices` applied. Names are validated: users can set them, and they go into an Erlang
    /// file.
    fn list_for(&self, choices: &Choices) -> Names {
        let is_name = |name: &str| name.len() < 256 && parse(name).contains(name);
        let added = choices.iter().filter(|(name, is_on)| **is_on && is_name(name)).map(|(name, _)| name);
        let kept = self.template.iter().filter(|name| *name == MANAGEMENT || choices.get(*name) != Some(&false));
        kept.chain(added).chain(&self.declared).cloned().collect()
    }
}

impl Plugins {
    /// Ignores a damaged record. That loses only the last seconds' edits, since the cluster has the earlier ones.
    pub fn open(list: PathBuf, record: PathBuf) -> anyhow::Result<Self> {
        let found = unless_absent(fs::read(&record))?.and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Ok(Self { list, record, state: Shared::new(State { record: found.unwrap_or_default(), ..Default::default() }) })
    }

    pub fn declare(&self, names: Names) {
        self.state.with(|state| state.declared = names);
    }

    /// Adds choices that the cluster does not have yet.
    pub fn choose(&self, choices: Choices) -> anyhow::Result<()> {
        self.update(|record| {
            record.shared.extend(choices.clone());
            record.pending.extend(choices);
        })
    }

    /// Writes the list that the broker starts with.
    pub fn prepare(&self, template: Names) -> anyhow::Result<()> {
        self.state.with(|state| state.template = template);
        self.note_edits()?;
        let list = self.state.with(|state| state.list_for(&state.record.shared));
        self.write_list(&list)?;
        self.state.with(|state| {
            state.applied = Some(list);
            state.edited_at = None;
        });
        Ok(())
    }

    /// Records edits to the list as pending, and returns whether there were any since the last call.
    pub fn note_edits(&self) -> anyhow::Result<bool> {
        let Some(bytes) = unless_absent(fs::read(&self.list))? else { return Ok(false) };
        let now = parse(&String::from_utf8_lossy(&bytes));
        let before = self.state.with(|state| state.record.listed.clone().unwrap_or_else(|| state.template.clone()));
        if now == before {
            return Ok(false);
        }
        self.update(|record| {
            record.pending.extend(now.symmetric_difference(&before).map(|name| (name.clone(), now.contains(name))));
            record.listed = Some(now);
        })?;
        self.state.with(|state| {
            state.applied = None;
            state.edited_at = Some(Instant::now());
        });
        Ok(true)
    }

    pub fn shared(&self) -> Choices {
        self.state.with(|state| state.record.shared.clone())
    }

    /// Takes over the cluster's choices. A joining node must start with them, since it routes for their exchanges at
    /// once.
    pub fn set_shared(&self, shared: Choices) -> anyhow::Result<()> {
        self.update(|record| record.shared = shared)
    }

    pub fn with_pending(&self, shared: &Choices) -> Choices {
        shared.clone().into_iter().chain(self.state.with(|state| state.record.pending.clone())).collect()
    }

    pub fn listed(&self) -> Names {
        self.state.with(|state| state.record.listed.clone().unwrap_or_default())
    }

    fn write_list(&self, list: &Names) -> anyhow::Result<()> {
        let atoms = Vec::from_iter(list.iter().map(|name| format!("'{name}'")));
        write_durably(&self.list, format!("[{}].\n", atoms.join(", ")).as_bytes())?;
        self.update(|record| record.listed = Some(list.clone()))
    }

    fn update(&self, change: impl FnOnce(&mut Record)) -> anyhow::Result<()> {
        self.state.with(|state| {
            let mut changed = state.record.clone();
            change(&mut changed);
            // A full volume must not keep the broker from starting, or from being drained.
            if changed != state.record
                && let Err(error) = write_durably(&self.record, &serde_json::to_vec(&changed)?)
            {
                tracing::warn!("cannot write {}: {error}", self.record.display());
            }
            state.record = changed;
            Ok(())
        })
    }
}

impl RabbitMq {
    /// The Component's `plugins`.
    pub(super) fn listed_plugins(&self) -> Names {
        parse(&self.context.var(ashlar_protocol::pod::env::PLUGINS).unwrap_or_default())
    }

    /// The listed plugins that are to run. In a restored broker, static shovels could take the original's messages, so
    /// their plugin stays off until it is enabled by hand.
    pub(super) fn declared_plugins(&self) -> Names {
        let mut names = self.listed_plugins();
        if self.plugins.with_pending(&self.plugins.shared()).get(SHOVEL_PLUGIN) == Some(&false)
            && self.has_static_shovels()
        {
            names.retain(|name| !name.starts_with(SHOVEL_PLUGIN));
        }
        names
    }

    /// Shares this node's edits, and applies those of the others. Returns whether the broker's plugins may have
    /// changed.
    pub(super) async fn sync_plugins(&self, status: &Status) -> anyhow::Result<bool> {
        let plugins = &self.plugins;
        plugins.declare(self.declared_plugins());
        if !plugins.state.with(|state| state.record.has_adopted) {
            self.adopt_plugins(status).await?;
        }
        if self.is_editing_plugins().await? || plugins.note_edits()? {
            return Ok(false);
        }
        let choices = plugins.with_pending(&status.plugins);
        let (list, pending, template, is_applied) = plugins.state.with(|state| {
            let list = state.list_for(&choices);
            let is_applied = state.applied.as_ref() == Some(&list);
            (list, state.record.pending.clone(), &state.template | &self.listed_plugins(), is_applied)
        });
        // An edit that is made during the calls below stays pending.
        let settle = |record: &mut Record| record.pending.retain(|name, is_on| pending.get(name) != Some(is_on));
        if !is_applied {
            plugins.write_list(&list)?;
            plugins.state.with(|state| {
                state.applied = None;
                state.edited_at = None;
            });
            if let Err(error) = self.bridge.change(Change::ApplyPlugins).await {
                plugins.update(settle)?;
                return Err(error).context("cannot start the plugins");
            }
            plugins.state.with(|state| state.applied = Some(list.clone()));
        }
        for name in pending.keys() {
            let enabled = Some(list.contains(name)).filter(|is_on| *is_on != template.contains(name));
            self.bridge.change(Change::SharePlugin { name, enabled }).await.context("cannot share a plugin")?;
        }
        plugins.update(|record| {
            settle(record);
            record.shared = choices;
        })?;
        Ok(!is_applied)
    }

    /// Whether `rabbitmq-plugins` may still be applying an edit. `--offline` applies nothing, so the wait is limited.
    async fn is_editing_plugins(&self) -> anyhow::Result<bool> {
        let (age, pending) =
            self.plugins.state.with(|state| (state.edited_at.map(|time| time.elapsed()), state.record.pending.clone()));
        let Some(age) = age.filter(|age| *age < LONGEST_EDIT) else { return Ok(false) };
        let running = self.bridge.applications().await?;
        Ok(age < SHORTEST_EDIT || pending.iter().any(|(name, is_on)| running.contains(name) != *is_on))
    }

    /// Finds plugins that were enabled before the record existed, from the other nodes and from the exchange types in
    /// use.
    async fn adopt_plugins(&self, status: &Status) -> anyhow::Result<()> {
        let mut found = self.bridge.unshared_plugins().await?;
        let types = self.bridge.unknown_exchange_types().await?;
        found.extend(types.iter().filter_map(|name| for_exchange_type(name)).map(String::from));
        let known = self.plugins.with_pending(&status.plugins);
        let listed = self.plugins.state.with(|state| &state.template | &state.declared);
        found.retain(|name| !listed.contains(name) && !known.contains_key(name));
        self.plugins.update(|record| {
            record.pending.extend(found.into_iter().map(|name| (name, true)));
            record.has_adopted = true;
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choices<const N: usize>(all: [(&str, bool); N]) -> Choices {
        all.into_iter().map(|(name, is_on)| (name.into(), is_on)).collect()
    }

    #[test]
    fn an_edit_outlives_the_pod_and_a_change_of_the_template_is_no_edit() {
        let root = tempfile::tempdir().unwrap();
        let list = root.path().join("enabled_plugins");
        let start = |template| {
            let plugins = Plugins::open(list.clone(), root.path().join("record")).unwrap();
            plugins.prepare(parse(template)).unwrap();
            plugins
        };
        let plugins = start("% Ours, with c.\n[a, 'b'].");
        assert_eq!(fs::read_to_string(&list).unwrap(), "['a', 'b'].\n");
        assert!(!plugins.note_edits().unwrap());

        fs::write(&list, "[a,c].").unwrap();
        assert!(plugins.note_edits().unwrap());
        fs::remove_file(&list).unwrap();
        let edits = choices([("b", false), ("c", true)]);
        let plugins = start("[a, b].");
        assert_eq!(plugins.with_pending(&Choices::new()), edits);
        assert_eq!(plugins.listed(), parse("a b"), "an edit that has not worked yet could stop the boot");

        plugins.set_shared(edits.clone()).unwrap();
        let plugins = start("[b, d].");
        assert_eq!((plugins.listed(), plugins.with_pending(&Choices::new())), (parse("c d"), edits));
    }

    #[test]
    fn a_listed_plugin_cannot_be_disabled_by_hand() {
        let state = State { template: parse("a b"), declared: parse("b c"), ..Default::default() };
        assert_eq!(state.list_for(&choices([("a", false), ("b", false), ("c", false)])), parse("b c"));
    }

    #[test]
    fn no_choice_takes_management_away_or_breaks_the_list() {
        let state = State { template: parse("[rabbitmq_management, b]."), ..Default::default() };
        let odd = choices([(MANAGEMENT, false), ("b", false), ("c'], [d", true), ("", true), ("e", true)]);
        assert_eq!(state.list_for(&odd), parse("rabbitmq_management e"));
    }
}
