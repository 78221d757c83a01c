//! The workers of backups, and the store that they write to. They move no data, and end at their first step.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::keys::label;
use ashlar_planner::{Key, Kind};
use ashlar_protocol::{
    Report, Waiting,
    backup::{Archive, FoundBackup, Span, WorkerReport, env},
};
use serde_json::{Value, json};

use crate::{Server, is_terminating, items, server::UID_PREFIX, text};

pub struct Workers {
    /// The folders of the backups that the store describes.
    pub folders: BTreeSet<String>,
    /// What a search of the store reports.
    pub found: Vec<FoundBackup>,
    /// Whether the workers of logs archive anything. If so, a window grows whenever time passes.
    pub archives: bool,
    /// The message with which a worker fails.
    pub failure: fn(&Value) -> Option<String>,
    /// Whether a worker runs for ever, and says that it makes no progress.
    pub stalls: fn(&Value) -> bool,
    /// By folder.
    logs: BTreeMap<String, Archive>,
}

impl Default for Workers {
    fn default() -> Self {
        Self {
            folders: BTreeSet::new(),
            found: Vec::new(),
            archives: false,
            failure: |_| None,
            stalls: |_| false,
            logs: BTreeMap::new(),
        }
    }
}

/// The word after `worker` in its command. Empty for any other pod.
pub fn task(pod: &Value) -> &str {
    let words = items(&pod["spec"]["containers"][0]["command"]).map(text);
    let task = words.skip_while(|word| *word != "worker").nth(1);
    task.filter(|_| pod["metadata"]["labels"][label::WORKER_OF].is_string()).unwrap_or_default()
}

pub fn variable<'a>(pod: &'a Value, name: &str) -> &'a str {
    items(&pod["spec"]["containers"][0]["env"]).find(|it| it["name"] == name).map_or("", |it| text(&it["value"]))
}

/// A pod that is meant to end. One that reports through its agent is not, and the operator would make it again.
pub(crate) fn runs_once(pod: &Value) -> bool {
    let is_archiver = items(&pod["spec"]["containers"][0]["command"]).any(|it| it == "archive" || it == "--continuous");
    let reports = is_archiver || ["accounts", "scan"].contains(&task(pod));
    text(&pod["metadata"]["uid"]).starts_with(UID_PREFIX) && pod["spec"]["restartPolicy"] == "Never" && !reports
}

impl Workers {
    /// Lets a pod that runs once come to its end. Returns false for any other.
    pub(crate) fn finish(&mut self, server: &mut Server, key: &Key) -> bool {
        let Some(pod) = server.get(key).filter(|pod| runs_once(pod) && !is_terminating(pod) && !(self.stalls)(pod))
        else {
            return false;
        };
        if ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"])) {
            return true;
        }
        let failure = Some(pod).filter(|pod| !task(pod).is_empty()).and_then(self.failure);
        let now = server.timestamp();
        match (task(pod), variable(pod, env::FOLDER)) {
            _ if failure.is_some() => {}
            ("describe", folder) => _ = self.folders.insert(folder.into()),
            ("remove", folder) => {
                self.folders.remove(folder);
                self.logs.remove(folder);
            }
            _ => {}
        }
        let phase = if failure.is_some() { "Failed" } else { "Succeeded" };
        let end =
            json!({"exitCode": i32::from(failure.is_some()), "startedAt": now, "finishedAt": now, "message": failure});
        let name = &pod["spec"]["containers"][0]["name"];
        let container = json!({"name": name, "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": {"terminated": end}});
        server.edit(key, |pod| pod["status"] = json!({"phase": phase, "containerStatuses": [container]}));
        true
    }

    /// None for a pod that is no worker, or has nothing to say.
    pub(crate) fn report(&mut self, server: &Server, key: &Key, pod: &Value) -> Option<Report> {
        if !task(pod).is_empty() && (self.stalls)(pod) {
            let waiting = Waiting { message: "it makes no progress".into(), remedy: String::new() };
            return Some(Report { waiting: Some(waiting), ..Default::default() });
        }
        if task(pod) == "scan" {
            let findings = WorkerReport::Backups { found: self.found.clone(), unreadable: Vec::new() };
            return Some(Report { worker_report: Some(Box::new(findings)), ..Default::default() });
        }
        if task(pod) != "archive" || !self.archives {
            return None;
        }
        let now = server.now;
        let log = self.logs.entry(variable(pod, env::FOLDER).into()).or_default();
        let source = server.get(&Key::new(Kind::Pod, &key.namespace, variable(pod, "DP_TARGET_POD_NAME")));
        if source.is_some() {
            log.spans = vec![Span { start: log.spans.first().map_or(now, |span| span.start), end: now }];
            log.is_flushed = source.is_some_and(is_terminating);
        }
        Some(Report { worker_report: Some(Box::new(WorkerReport::Archive(log.clone()))), ..Default::default() })
    }
}
