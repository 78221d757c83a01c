//! What the status that an object got in the model says about its manifest.

use std::collections::BTreeSet;

use ashlar_api::{Reason, Wait};
use ashlar_manifests::Manifest;
use ashlar_model::World;
use ashlar_planner::{Key, Kind};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Deserialize;

use super::{Finding, Severity};

#[derive(Default)]
pub struct Verdict {
    pub findings: Vec<Finding>,
    /// How many of them hold the object up.
    pub causes: usize,
    pub first_wait: Option<Wait>,
}

/// `held_up` is what the input declares in brokers, and has a finding of its own.
pub fn examine(world: &World, key: &Key, manifest: &Manifest, held_up: &BTreeSet<String>) -> Verdict {
    let mut verdict = Verdict::default();
    let Some(status) =
        world.server.get(key).map(|object| &object["status"]).filter(|_| ashlar_planner::is_served(key.kind))
    else {
        return verdict;
    };
    if key.kind == Kind::OpsRequest {
        let cluster =
            Key::new(Kind::Cluster, &key.namespace, manifest.body["spec"]["clusterName"].as_str().unwrap_or_default());
        let is_certain = world.server.get(&cluster).is_some_and(|it| it["status"]["waits"].is_null())
            || status["conditions"][0]["reason"] == Reason::Unsupported.to_string();
        let (severity, field, message) = match status["message"].as_str().filter(|_| status["phase"] == "Failed") {
            None => return verdict,
            Some(message) if is_certain => (Severity::Fault, "type", message.into()),
            Some(_) => (
                Severity::Note,
                "clusterName",
                format!("the input has no {cluster} that runs, so the request was not tried"),
            ),
        };
        return Verdict {
            findings: vec![Finding::new(manifest, severity, &["spec".into(), field.into()], &message)],
            ..verdict
        };
    }
    if let Some(cause) = status["failureReason"].as_str().filter(|_| key.kind == Kind::Backup) {
        let findings = vec![Finding::new(manifest, Severity::Fault, &["spec".into()], cause)];
        return Verdict { findings, causes: 1, first_wait: None };
    }
    if status["phase"] == "Unavailable" || status["phase"] == "MergeFailed" {
        let finding =
            Finding::new(manifest, Severity::Fault, &["spec".into()], status["message"].as_str().unwrap_or_default());
        return Verdict { findings: vec![finding], causes: 1, first_wait: None };
    }
    let waits = Vec::<Wait>::deserialize(&status["waits"]).unwrap_or_default();
    let conditions = Vec::<Condition>::deserialize(&status["conditions"]).unwrap_or_default();
    for wait in &waits {
        let awaited =
            wait.object.kind.parse().ok().map(|kind| Key::new(kind, &wait.object.namespace, &wait.object.name));
        // What is no Kubernetes object is in a broker, which may hold more than the input declares.
        let meant = awaited.as_ref().and_then(|key| meant_engine(world, key));
        let is_outside = awaited.is_none_or(|key| world.server.get(&key).is_none());
        let finding = match wait.reason {
            Reason::MissingObject if is_outside && meant.is_some() => {
                let message = format!("it does not exist; did you mean {}?", meant.unwrap_or_default());
                Finding::of_wait(manifest, Severity::Fault, &Wait { message, remedy: String::new(), ..wait.clone() })
            }
            Reason::MissingObject if held_up.contains(&wait.object.to_string()) => continue,
            Reason::MissingObject | Reason::NotAllowed if is_outside && !wait.remedy.is_empty() => {
                let message =
                    format!("it is not in the input, so the {} waits unless it exists ({})", key.kind, wait.message);
                Finding::of_wait(manifest, Severity::Note, &Wait { message, remedy: String::new(), ..wait.clone() })
            }
            Reason::MissingValue if wait.object.kind == Kind::RabbitmqCluster.to_string() => {
                let message = "RabbitMQ's cluster operator must run it first".into();
                Finding::of_wait(manifest, Severity::Note, &Wait { message, remedy: String::new(), ..wait.clone() })
            }
            Reason::Paused | Reason::BrokerStopped => Finding::of_wait(manifest, Severity::Note, wait),
            Reason::MissingObject if is_outside => continue,
            reason if reason.info().depth <= Reason::MissingObject.info().depth => {
                Finding::of_wait(manifest, Severity::Fault, wait)
            }
            _ => continue,
        };
        verdict.findings.push(finding);
        verdict.causes += 1;
    }
    let unscheduled =
        conditions.iter().filter(|it| it.type_ == "Backup" && ["Unsupported", "InvalidSpec"].contains(&&*it.reason));
    let place = ["spec".into(), "backup".into()];
    verdict.findings.extend(unscheduled.map(|it| Finding::new(manifest, Severity::Fault, &place, &it.message)));
    for condition in &conditions {
        let severity = match condition.type_.as_str() {
            "FieldsIgnored" | "Notice" => Severity::Note,
            // The mistakes of what is refused are among its waits.
            "Misconfigured" if verdict.causes == 0 => Severity::Fault,
            _ => continue,
        };
        let lines = condition.message.lines();
        verdict.findings.extend(lines.map(|line| Finding::new(manifest, severity, &["spec".into()], line)));
    }
    // The model's workers move no data, so a log never begins and a store is never searched.
    let is_for_workers = matches!(key.kind, Kind::Backup | Kind::BackupRepo | Kind::BackupSchedule | Kind::Restore);
    Verdict { first_wait: waits.into_iter().next().filter(|_| !is_for_workers), ..verdict }
}

/// The engine whose name a missing definition nearly has. Any other may be an add-on that the real cluster has.
fn meant_engine(world: &World, missing: &Key) -> Option<String> {
    if !matches!(missing.kind, Kind::ClusterDefinition | Kind::ComponentDefinition | Kind::ShardingDefinition) {
        return None;
    }
    let engine =
        |name: &str| name.split(|c: char| c.is_ascii_digit()).next().unwrap_or_default().trim_matches('-').to_owned();
    let typed = engine(&missing.name);
    let known = BTreeSet::from_iter(world.server.list(missing.kind).map(|(key, _)| engine(&key.name)));
    let is_near = |it: &&String| {
        let typed = typed.to_lowercase();
        (typed.len() >= 5 && it.starts_with(&typed)) || strsim::damerau_levenshtein(&typed, it) <= 1
    };
    known.iter().filter(|_| typed.len() <= 64 && !known.contains(&typed)).find(is_near).cloned()
}
