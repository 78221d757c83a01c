//! What the status that an object got in the model says about its manifest.

use std::collections::BTreeSet;

use ashlar_api::{Reason, Wait};
use ashlar_model::World;
use ashlar_planner::{Key, Kind, declared_by};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Deserialize;
use serde_json::Value;

use super::input::Object;
use super::{Finding, Severity};
use crate::stored::cluster_of;

/// A longer name is not compared with the engines' names, since that takes quadratic time.
const MAX_TYPO_BYTES: usize = 64;

#[derive(Default)]
pub struct Verdict {
    pub findings: Vec<Finding>,
    /// Whether one of the findings keeps the object from becoming ready.
    pub is_blocked: bool,
    /// What the object waits for in the end, whether or not a finding says so.
    pub first_wait: Option<Wait>,
}

impl Verdict {
    pub fn is_empty(&self) -> bool {
        self.findings.is_empty() && self.first_wait.is_none()
    }

    pub fn merge(&mut self, other: Self) {
        self.findings.extend(other.findings);
        self.is_blocked |= other.is_blocked;
        self.first_wait = self.first_wait.take().or(other.first_wait);
    }
}

/// The queues, exchanges and so on whose own objects wait. Those objects get the findings, and their dependents none.
pub fn blocked_entities(world: &World) -> BTreeSet<String> {
    let waiting =
        world.server.all().filter(|(key, object)| key.kind.is_topology() && object["status"]["waits"].is_array());
    let waiting = waiting.filter_map(|(key, object)| key.kind.parse(object.clone()).ok());
    waiting.flat_map(|object| declared_by(&*object)).map(|id| id.to_string()).collect()
}

pub fn examine(world: &World, object: &Object, blocked_entities: &BTreeSet<String>) -> Verdict {
    let Object { key, manifest, .. } = object;
    let Some(stored) = world.server.get(key).filter(|_| ashlar_planner::is_served(key.kind)) else {
        return Verdict::default();
    };
    let status = &stored["status"];
    if key.kind.is_request() {
        return Verdict { findings: Vec::from_iter(failed_request(world, object, status)), ..Default::default() };
    }
    if let Some(cause) = failure(key.kind, status) {
        let findings = vec![Finding::new(manifest, Severity::Fault, &["spec".into()], cause)];
        return Verdict { findings, is_blocked: true, first_wait: None };
    }
    let waits = Vec::<Wait>::deserialize(&status["waits"]).unwrap_or_default();
    let mut findings = Vec::from_iter(waits.iter().filter_map(|wait| explain(world, object, wait, blocked_entities)));
    let is_blocked = !findings.is_empty();
    for condition in Vec::<Condition>::deserialize(&status["conditions"]).unwrap_or_default() {
        let severity = match condition.type_.as_str() {
            "Backup" if ["Unsupported", "InvalidSpec"].contains(&&*condition.reason) => {
                let path = ["spec".into(), "backup".into()];
                findings.push(Finding::new(manifest, Severity::Fault, &path, &condition.message));
                continue;
            }
            "FieldsIgnored" | "Notice" => Severity::Note,
            // A refused object has its mistakes among its waits already.
            "Misconfigured" if !is_blocked => Severity::Fault,
            _ => continue,
        };
        findings.extend(condition.message.lines().map(|line| Finding::new(manifest, severity, &["spec".into()], line)));
    }
    // The model's workers move no data, so these kinds may wait for an archive or a search that never begins.
    let needs_workers = matches!(key.kind, Kind::Backup | Kind::BackupRepo | Kind::BackupSchedule | Kind::Restore);
    let first_wait = if needs_workers { None } else { waits.into_iter().next() };
    Verdict { findings, is_blocked, first_wait }
}

/// A failure is a fault only if the request was tried on a Cluster that runs, or would fail on any.
fn failed_request(world: &World, Object { key, manifest, .. }: &Object, status: &Value) -> Option<Finding> {
    let message = status["message"].as_str().filter(|_| status["phase"] == "Failed")?;
    let cluster = Key::new(Kind::Cluster, &key.namespace, cluster_of(&manifest.body).unwrap_or_default());
    let is_running = world.server.get(&cluster).is_some_and(|cluster| cluster["status"]["waits"].is_null());
    if is_running || status["conditions"][0]["reason"] == Reason::Unsupported.to_string() {
        return Some(Finding::new(manifest, Severity::Fault, &["spec".into(), "type".into()], message));
    }
    let message = format!("the input has no {cluster} that runs, so the request was not tried");
    Some(Finding::new(manifest, Severity::Note, &["spec".into(), "clusterName".into()], &message))
}

/// The message of a kind that reports a failure in its status, and not as a wait.
fn failure(kind: Kind, status: &Value) -> Option<&str> {
    if kind == Kind::Backup && status["failureReason"].is_string() {
        status["failureReason"].as_str()
    } else if status["phase"] == "Unavailable" || status["phase"] == "MergeFailed" {
        Some(status["message"].as_str().unwrap_or_default())
    } else {
        None
    }
}

/// None for a wait that is only the effect of another cause.
fn explain(world: &World, object: &Object, wait: &Wait, blocked_entities: &BTreeSet<String>) -> Option<Finding> {
    let reworded = |severity, message| {
        Finding::of_wait(object.manifest, severity, &Wait { message, remedy: String::new(), ..wait.clone() })
    };
    let awaited = wait.object.kind.parse().ok().map(|kind| Key::new(kind, &wait.object.namespace, &wait.object.name));
    // Whatever has no Kubernetes kind is in a broker, which may hold more than the input declares.
    let is_outside = awaited.as_ref().is_none_or(|key| world.server.get(key).is_none());
    if wait.reason == Reason::MissingObject
        && is_outside
        && let Some(engine) = awaited.and_then(|key| similar_engine(world, &key))
    {
        return Some(reworded(Severity::Fault, format!("it does not exist; did you mean {engine}?")));
    }
    match wait.reason {
        Reason::MissingObject if blocked_entities.contains(&wait.object.to_string()) => None,
        Reason::MissingObject | Reason::NotAllowed if is_outside && !wait.remedy.is_empty() => {
            let kind = object.key.kind;
            let message = format!("it is not in the input, so the {kind} waits unless it exists ({})", wait.message);
            Some(reworded(Severity::Note, message))
        }
        Reason::Paused | Reason::BrokerStopped | Reason::ClusterStopped => {
            Some(Finding::of_wait(object.manifest, Severity::Note, wait))
        }
        Reason::MissingObject if is_outside => None,
        reason if reason.info().depth <= Reason::MissingObject.info().depth => {
            Some(Finding::of_wait(object.manifest, Severity::Fault, wait))
        }
        _ => None,
    }
}

/// The engine whose name a missing definition nearly has. Any other name may be an add-on that the real cluster has.
fn similar_engine(world: &World, missing: &Key) -> Option<String> {
    if !matches!(missing.kind, Kind::ClusterDefinition | Kind::ComponentDefinition | Kind::ShardingDefinition) {
        return None;
    }
    let engine =
        |name: &str| name.split(|c: char| c.is_ascii_digit()).next().unwrap_or_default().trim_matches('-').to_owned();
    let given = engine(&missing.name);
    let known = BTreeSet::from_iter(world.server.list(missing.kind).map(|(key, _)| engine(&key.name)));
    if given.len() > MAX_TYPO_BYTES || known.contains(&given) {
        return None;
    }
    let given = given.to_lowercase();
    known
        .into_iter()
        .find(|name| (given.len() >= 5 && name.starts_with(&given)) || strsim::damerau_levenshtein(&given, name) <= 1)
}
