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

/// The object store, and how workers behave. Tests set the public fields to inject faults.
pub struct Workers {
    /// The folders of the backups that the store describes.
    pub folders: BTreeSet<String>,
    /// What a search of the store reports.
    pub found: Vec<FoundBackup>,
    /// Whether the workers archive any WAL or binlog. If so, a recovery window grows whenever time passes.
    pub archives: bool,
    /// The message with which a worker fails.
    pub failure: fn(&Value) -> Option<String>,
    /// Whether a worker runs for ever, and says that it makes no progress.
    pub stalls: fn(&Value) -> bool,
    /// The archived WAL or binlog, by folder.
    archived: BTreeMap<String, Archive>,
}

impl Default for Workers {
    fn default() -> Self {
        Self {
            folders: BTreeSet::new(),
            found: Vec::new(),
            archives: false,
            failure: |_| None,
            stalls: |_| false,
            archived: BTreeMap::new(),
        }
    }
}

/// A worker pod's task, which is the word after `worker` in its command. Empty for any other pod.
pub fn task(pod: &Value) -> &str {
    let words = items(&pod["spec"]["containers"][0]["command"]).map(text);
    let task = words.skip_while(|word| *word != "worker").nth(1);
    task.filter(|_| pod["metadata"]["labels"][label::WORKER_OF].is_string()).unwrap_or_default()
}

/// The value of an environment variable in the pod's first container, or the empty string.
pub fn variable<'a>(pod: &'a Value, name: &str) -> &'a str {
    items(&pod["spec"]["containers"][0]["env"])
        .find(|entry| entry["name"] == name)
        .map_or("", |entry| text(&entry["value"]))
}

/// Whether the pod is meant to end. A worker that reports through its agent is not: the operator would create it again.
pub(crate) fn runs_once(pod: &Value) -> bool {
    let is_archiver =
        items(&pod["spec"]["containers"][0]["command"]).any(|word| word == "archive" || word == "--continuous");
    let reports = is_archiver || ["accounts", "scan"].contains(&task(pod));
    text(&pod["metadata"]["uid"]).starts_with(UID_PREFIX) && pod["spec"]["restartPolicy"] == "Never" && !reports
}

impl Workers {
    /// Ends a pod that runs once. Returns false for any other pod.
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
        let folder = variable(pod, env::FOLDER);
        match (task(pod), &failure) {
            ("describe", None) => _ = self.folders.insert(folder.into()),
            ("remove", None) => {
                self.folders.remove(folder);
                self.archived.remove(folder);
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

    /// What a worker's agent reports. None for a pod that is no worker, or has nothing to report.
    pub(crate) fn report(&mut self, server: &Server, key: &Key, pod: &Value) -> Option<Report> {
        if !task(pod).is_empty() && (self.stalls)(pod) {
            let waiting = Waiting { message: "it makes no progress".into(), remedy: String::new() };
            return Some(Report { waiting: Some(waiting), ..Default::default() });
        }
        if task(pod) == "scan" {
            let report = WorkerReport::Backups { found: self.found.clone(), unreadable: Vec::new() };
            return Some(Report { worker_report: Some(Box::new(report)), ..Default::default() });
        }
        if task(pod) != "archive" || !self.archives {
            return None;
        }
        let now = server.now;
        let archive = self.archived.entry(variable(pod, env::FOLDER).into()).or_default();
        let source = server.get(&Key::new(Kind::Pod, &key.namespace, variable(pod, "DP_TARGET_POD_NAME")));
        if source.is_some() {
            archive.spans = vec![Span { start: archive.spans.first().map_or(now, |span| span.start), end: now }];
            archive.is_flushed = source.is_some_and(is_terminating);
        }
        Some(Report { worker_report: Some(Box::new(WorkerReport::Archive(archive.clone()))), ..Default::default() })
    }
}
