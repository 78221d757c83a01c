//! Builds and reads the conditions of a status.

use ashlar_api::{Phase, Reason, Wait};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

/// Lasting facts that hold nothing up.
pub const NOTICE: &str = "Notice";
/// Fields that are stored but not acted on.
pub const FIELDS_IGNORED: &str = "FieldsIgnored";
/// Mistakes in the spec of something that runs all the same.
pub const MISCONFIGURED: &str = "Misconfigured";
pub const AVAILABLE: &str = "Available";

const SEPARATOR: &str = "\n";

/// A new list of conditions. Each keeps its transition time for as long as its status stays the same.
pub struct Conditions<'a> {
    old: &'a [Condition],
    generation: Option<i64>,
    now: Timestamp,
    pub list: Vec<Condition>,
}

impl<'a> Conditions<'a> {
    pub fn new(ctx: &Context, object: &dyn AnyObject, old: &'a [Condition]) -> Self {
        // The API keeps whole seconds.
        let now = Timestamp::from_second(ctx.now().as_second()).unwrap_or_default();
        Self { old, generation: object.metadata().generation, now, list: Vec::new() }
    }

    pub fn set(&mut self, name: &str, holds: bool, reason: impl ToString, message: impl Into<String>) {
        self.put(name, if holds { "True" } else { "False" }, reason, message);
    }

    pub fn set_unknown(&mut self, name: &str, reason: impl ToString) {
        self.put(name, "Unknown", reason, "");
    }

    /// Copies the condition from the old list, if it is there.
    pub fn keep(&mut self, name: &str) {
        self.list.extend(find(self.old, name).cloned());
    }

    fn put(&mut self, name: &str, status: &str, reason: impl ToString, message: impl Into<String>) {
        let unchanged = find(self.old, name).filter(|old| old.status == status);
        self.list.push(Condition {
            type_: name.into(),
            status: status.into(),
            reason: reason.to_string(),
            message: message.into(),
            observed_generation: self.generation,
            last_transition_time: unchanged.map_or(Time(self.now), |old| old.last_transition_time.clone()),
        });
    }

    /// Sets the condition to true with `reason` if there is no wait, and otherwise to false with the wait.
    pub fn unless(&mut self, name: &str, reason: &str, wait: Option<&Wait>) {
        match wait {
            None => self.set(name, true, reason, ""),
            Some(wait) => self.set(name, false, wait.reason, wait.to_string()),
        }
    }

    /// Sets `Ready` and `ProvisioningStarted`, with `Stalled` and `Reconciling` as Flux and kstatus read them.
    pub fn set_readiness(&mut self, phase: Phase, waits: &[Wait], ready_reason: &str) {
        let refusal = waits.first().filter(|wait| wait.reason.is_refusal());
        self.unless("ProvisioningStarted", "PreCheckSucceed", refusal);
        match waits.first() {
            None if phase != Phase::Running => self.set("Ready", false, phase, ""),
            wait => self.unless("Ready", ready_reason, wait),
        }
        if let Some(wait) = waits.first() {
            let is_stalled = matches!(wait.reason, Reason::InvalidSpec | Reason::Unsupported | Reason::ReferenceCycle);
            self.set(if is_stalled { "Stalled" } else { "Reconciling" }, true, wait.reason, "");
        }
    }

    /// Sets a condition that is present only while it has something to list.
    pub fn set_list(&mut self, name: &str, items: impl IntoIterator<Item = String>) {
        let items: std::collections::BTreeSet<String> = items.into_iter().collect();
        if !items.is_empty() {
            self.set(name, true, name, items.into_iter().take(32).collect::<Vec<_>>().join(SEPARATOR));
        }
    }
}

pub fn find<'a>(conditions: &'a [Condition], name: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == name)
}

pub fn holds(conditions: &[Condition], name: &str) -> bool {
    find(conditions, name).is_some_and(|condition| condition.status == "True")
}

/// The items of a condition made by [`Conditions::set_list`].
pub fn listed(conditions: &[Condition], name: &str) -> Vec<String> {
    find(conditions, name).iter().flat_map(|condition| condition.message.split(SEPARATOR)).map(Into::into).collect()
}

/// A wait as an item of a list that is about the wait's own object.
pub fn item(wait: &Wait) -> String {
    format!("{}. {}", wait.message, wait.remedy)
}
