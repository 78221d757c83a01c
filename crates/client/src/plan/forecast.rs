//! What a change would do, as steps and as text.

use std::collections::BTreeSet;

use ashlar_api::{InstanceSet, ObjectName, Reason, Wait, names};
use ashlar_model::{JournalEntry, World};
use ashlar_planner::{Key, Kind, Verb, is_leading};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Create,
    Update,
    Restart,
    Delete,
    /// Runs a lifecycle action in the pod.
    Run,
}

#[derive(Serialize)]
struct Step {
    action: Action,
    object: ObjectName,
    detail: String,
}

/// The steps that a change would cause, in their order.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Forecast {
    steps: Vec<Step>,
    restarted_pods: Vec<ObjectName>,
    pub deleted_volumes: Vec<ObjectName>,
    /// The pause, and the requests that come before the change.
    waits_first: Vec<Wait>,
    /// What the objects would be waiting for in the end.
    pub waits: Vec<Wait>,
}

/// A pod that is deleted and made again is one step. Bookkeeping, such as a role's label, is left out.
///
/// A new primary is sent every declaration again, so only those of `changed_logins` count.
fn steps(world: &World, mut changed_logins: BTreeSet<Key>) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut written = BTreeSet::new();
    for entry in &world.journal {
        let (action, key, detail) = match entry {
            JournalEntry::Declared { id, .. } | JournalEntry::Deleted(id) => {
                let action = match entry {
                    JournalEntry::Declared { is_new: true, .. } => Action::Create,
                    JournalEntry::Declared { .. } => Action::Update,
                    _ => Action::Delete,
                };
                steps.push(Step { action, object: id.object_name(), detail: "in the broker".into() });
                continue;
            }
            JournalEntry::DeclaredLogin { declaration, .. } => {
                let holder = &declaration.holder;
                let key = holder.kind.parse().map(|kind| Key::new(kind, &holder.namespace, &holder.name));
                if key.is_ok_and(|key| changed_logins.remove(&key)) {
                    let action = if declaration.was_applied { Action::Update } else { Action::Create };
                    let database = declaration.database.iter().map(|database| ("database", &database.name));
                    steps.extend([("login", &declaration.login.name)].into_iter().chain(database).map(
                        |(kind, name)| {
                            let object = ObjectName { kind: kind.into(), namespace: String::new(), name: name.clone() };
                            Step { action, object, detail: "in the engine".into() }
                        },
                    ));
                }
                continue;
            }
            JournalEntry::Called { pod, parameters, .. }
                if parameters.get("KB_SWITCHOVER_ROLE").is_some_and(|role| is_secondary(world, pod, role)) =>
            {
                continue;
            }
            JournalEntry::Called { action, pod, parameters } => {
                let subject = parameters.iter().find(|(name, value)| name.ends_with("_NAME") && **value != pod.name);
                (Action::Run, pod, subject.map_or(action.clone(), |(_, subject)| format!("{action} for {subject}")))
            }
            JournalEntry::Wrote { key, verb, is_new, remark } => {
                if key.name == names::CONCURRENT_UPDATES {
                    continue;
                }
                let cause = remark.split_once(", because ").map_or("", |(_, cause)| cause).to_owned();
                let action = match (verb, key.kind) {
                    (Verb::Resize, _) => Action::Update,
                    (Verb::Update, Kind::Pod) => Action::Restart,
                    (Verb::Delete, Kind::Pod) if !cause.is_empty() => Action::Restart,
                    (Verb::Delete, _) => Action::Delete,
                    _ if *is_new => Action::Create,
                    (Verb::Apply | Verb::Edit, _) | (Verb::Patch, Kind::Secret | Kind::PersistentVolumeClaim) => {
                        Action::Update
                    }
                    _ => continue,
                };
                if !written.insert(key) && matches!(action, Action::Create | Action::Update) {
                    continue;
                }
                let detail = match verb {
                    Verb::Update => "its image has changed".into(),
                    Verb::Resize => "it is resized in place".into(),
                    _ => cause,
                };
                (action, key, detail)
            }
        };
        steps.push(Step { action, object: key.object_name(), detail });
    }
    steps
}

/// Every pod that is about to be deleted is asked to switch over, but only a leader does anything then.
fn is_secondary(world: &World, pod: &Key, role: &str) -> bool {
    let mut sets = names::prefixes(&pod.name).map(|name| Key::new(Kind::InstanceSet, &pod.namespace, name));
    let set = sets.find_map(|key| InstanceSet::deserialize(world.server.get(&key)?).ok());
    set.is_some_and(|set| !is_leading(&set, role) && set.spec.roles.iter().any(|other| is_leading(&set, &other.name)))
}

impl Forecast {
    /// Takes the steps from the world's journal.
    pub(super) fn new(world: &World, changed_logins: BTreeSet<Key>, waits_first: Vec<Wait>, waits: Vec<Wait>) -> Self {
        let steps = steps(world, changed_logins);
        let objects = |action, kind: &str| {
            steps
                .iter()
                .filter(|step| step.action == action && step.object.kind == kind)
                .map(|step| step.object.clone())
                .collect()
        };
        Self {
            restarted_pods: objects(Action::Restart, "Pod"),
            deleted_volumes: objects(Action::Delete, "PersistentVolumeClaim"),
            steps,
            waits_first,
            waits,
        }
    }

    /// Keeps the steps that matter to whoever asks for an operation. The other objects only pass the change on.
    pub(super) fn keep_pods_and_data(&mut self) {
        let kinds = ["Cluster", "Pod", "PersistentVolumeClaim", "Backup"];
        self.steps.retain(|step| kinds.contains(&step.object.kind.as_str()));
        // The model's workers move no data, so the model cannot tell how a backup goes on.
        if self.steps.iter().any(|step| step.object.kind == "Backup") {
            self.waits.retain(|wait| wait.reason.info().depth <= Reason::MissingObject.info().depth);
        }
    }

    /// Whether the change would be refused, or would get stuck until someone acts.
    pub fn is_refused(&self) -> bool {
        self.waits.iter().any(|wait| match wait.reason {
            Reason::Paused | Reason::DeletionBlocked => false,
            Reason::LastCopy | Reason::ParameterRejected | Reason::Unschedulable => true,
            Reason::MissingObject => wait.object.kind.ends_with("Definition"),
            reason => reason.info().depth <= Reason::WriteRefused.info().depth,
        })
    }

    /// One line for each thing that comes before the change.
    pub fn delays(&self) -> impl Iterator<Item = String> {
        self.waits_first.iter().map(|wait| format!("It would first wait for {wait}"))
    }

    /// One line for each step.
    pub fn steps(&self) -> impl Iterator<Item = String> {
        self.steps.iter().map(|Step { action, object, detail }| {
            let verb = match action {
                Action::Create => "create",
                Action::Update => "update",
                Action::Restart => "restart",
                Action::Delete if object.kind == "PersistentVolumeClaim" => "DELETE THE DATA of",
                Action::Delete => "delete",
                Action::Run => return format!("run {detail} in {object}"),
            };
            format!("{verb} {object}{}{detail}", if detail.is_empty() { "" } else { ": " })
        })
    }

    /// A line that sums up the steps, and one for each wait that would remain.
    pub fn totals(&self) -> impl Iterator<Item = String> {
        let pods = crate::text::count(self.restarted_pods.len(), "pod");
        let volumes = crate::text::count(self.deleted_volumes.len(), "volume");
        let total = if !self.steps.is_empty() {
            format!("This would restart {pods} and delete {volumes}.")
        } else if self.waits_first.is_empty() {
            "Nothing would change.".into()
        } else {
            "After that, nothing would be left to change.".into()
        };
        [total].into_iter().chain(self.waits.iter().map(|wait| format!("It would wait for {wait}")))
    }

    /// The whole plan, with numbered steps.
    pub fn describe(&self) -> String {
        let steps = self.steps().enumerate().map(|(index, step)| format!("{:>3}. {step}", index + 1));
        crate::screen::printable(
            &self.delays().chain(steps).chain(self.totals()).map(|line| line + "\n").collect::<String>(),
        )
    }
}
