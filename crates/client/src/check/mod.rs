//! `ashlar check`: what would be refused, by the schemas, and what would get stuck, by running the planners on a model.

#[cfg(test)]
mod running_tests;
mod schema;
#[cfg(test)]
mod tests;
mod verdict;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use ashlar_api::{Wait, topology};
use ashlar_manifests::{self as manifest, Manifest};
use ashlar_model::World;
use ashlar_planner::{Key, Kind, declared_by};
use jiff::Timestamp;
use serde::Serialize;

use crate::engines;
use crate::text::count;

/// The model's clock, so that its output is the same each time.
const EPOCH: Timestamp = Timestamp::constant(1_800_000_000, 0);
pub const DEFAULT_DOMAIN: &str = "cluster.local";

/// What [`run`] has found.
pub struct Report {
    /// How many objects of Ashlar's kinds the input has.
    objects: usize,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Fault,
    Note,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    file: String,
    line: usize,
    pub severity: Severity,
    /// The kind and name of the object in the input.
    object: String,
    field: String,
    message: String,
}

pub fn run(files: &[PathBuf]) -> Result<Report> {
    let (manifests, unreadable) = manifest::read_all(files);
    let mut findings: Vec<Finding> = unreadable.into_iter().map(Finding::from).collect();
    if !manifests.is_empty() {
        findings.extend(rehearse(&manifests, DEFAULT_DOMAIN)?.1);
    }
    let is_own = |manifest: &&Manifest| {
        ashlar_model::key_of(&manifest.body).is_some_and(|key| ashlar_planner::is_served(key.kind))
    };
    Ok(Report { objects: manifests.iter().filter(is_own).count(), findings })
}

impl Report {
    pub fn faults(&self) -> usize {
        self.findings.iter().filter(|finding| finding.severity == Severity::Fault).count()
    }

    /// One line for each finding, and the totals.
    pub fn describe(&self) -> String {
        let lines: String = self.findings.iter().map(|finding| format!("{finding}\n")).collect();
        let objects = count(self.objects, "object");
        let faults = count(self.faults(), "fault");
        let notes = count(self.findings.len() - self.faults(), "note");
        format!("{lines}Checked {objects}: {faults}, {notes}.\n")
    }
}

/// Lets the manifests take effect in an empty model that has the built-in engines, but for those that they replace.
pub fn rehearse(manifests: &[Manifest], cluster_domain: &str) -> Result<(World, Vec<Finding>)> {
    let mut world = World::new(EPOCH, cluster_domain)?;
    world.operator.is_hasty = true;
    let mut built_in = engines::definitions()?;
    let left_out = engines::leave_out_namesakes(&mut built_in, manifests);
    built_in.iter().try_for_each(|manifest| world.apply(&manifest.body).map(drop))?;
    // A request is meant for a Cluster that runs.
    let is_request = |manifest: &&Manifest| manifest.kind.kind == Kind::OpsRequest.to_string();
    let (mut applied, mut findings) = apply(&mut world, manifests.iter().filter(|it| !is_request(it)))?;
    world.settle()?;
    let (requests, faults) = apply(&mut world, manifests.iter().filter(is_request))?;
    if !requests.is_empty() {
        world.settle()?;
    }
    applied.extend(requests);
    findings.extend(faults);

    let waiting = world.server.all().filter(|(key, it)| key.kind.is_topology() && it["status"]["waits"].is_array());
    let waiting = waiting.filter_map(|(key, it)| key.kind.parse(it.clone()).ok());
    let held_up = waiting.flat_map(|it| declared_by(&*it)).map(|id| id.to_string()).collect();
    let verdicts: Vec<_> =
        applied.iter().map(|(key, manifest)| (manifest, verdict::examine(&world, key, manifest, &held_up))).collect();
    let is_explained = findings.iter().any(|it| it.severity == Severity::Fault || it.field.is_empty())
        || verdicts.iter().any(|(_, verdict)| verdict.causes > 0);
    for (manifest, verdict) in verdicts {
        findings.extend(verdict.findings);
        let stuck = verdict.first_wait.filter(|_| !is_explained);
        findings.extend(stuck.map(|wait| Finding::of_wait(manifest, Severity::Fault, &wait)));
    }
    findings.extend(left_out.into_iter().map(|(engine, add_on)| {
        let message = format!("the built-in {engine} has this name too: turn it off before you install the add-on");
        Finding::new(add_on, Severity::Note, &[], &message)
    }));
    findings.sort();
    findings.dedup();
    Ok((world, findings))
}

/// Applies the manifests that the API server would accept. Of two for one object, the later counts.
pub fn apply<'a>(
    world: &mut World,
    manifests: impl IntoIterator<Item = &'a Manifest>,
) -> Result<(BTreeMap<Key, &'a Manifest>, Vec<Finding>)> {
    let mut applied = BTreeMap::new();
    let mut findings = Vec::new();
    for manifest in manifests {
        let mut faults = schema::validate(manifest);
        faults.extend(schema::key_faults(manifest));
        findings
            .extend(faults.iter().map(|fault| Finding::new(manifest, Severity::Fault, &fault.path, &fault.message)));
        let Some(key) = ashlar_model::key_of(&manifest.body).filter(|_| faults.is_empty()) else { continue };
        if key.kind == Kind::RabbitmqCluster {
            let message = "Ashlar does not run this kind, so it was not checked; it needs RabbitMQ's cluster operator";
            findings.push(Finding::new(manifest, Severity::Note, &["kind".into()], message));
        }
        if let Err(error) = key.kind.parse(manifest.body.clone()) {
            // Whether other kinds are valid is not ours to say.
            let severity = if ashlar_planner::is_served(key.kind) { Severity::Fault } else { Severity::Note };
            findings.push(Finding::new(manifest, severity, &[], &format!("it cannot be read: {error}")));
        } else if let Some(field) = world
            .server
            .get(&key)
            .filter(|_| key.kind.is_topology())
            .and_then(|old| topology::immutable_change(&manifest.kind.kind, &old["spec"], &manifest.body["spec"]))
        {
            let path: Vec<String> = ["spec"].into_iter().chain(field.split('.')).map(Into::into).collect();
            findings.push(Finding::new(manifest, Severity::Fault, &path, "it cannot be changed"));
        } else if key.kind != Kind::Pod {
            world.apply(&manifest.body)?;
            let earlier = applied.insert(key, manifest).filter(|earlier| earlier.body != manifest.body);
            findings.extend(
                earlier.map(|it| Finding::new(it, Severity::Note, &[], &format!("{} replaces it", manifest.origin))),
            );
        }
    }
    Ok((applied, findings))
}

impl Finding {
    fn new(manifest: &Manifest, severity: Severity, path: &[String], message: &str) -> Self {
        let step = |step: &String| if step.parse::<usize>().is_ok() { format!("[{step}]") } else { format!(".{step}") };
        Self {
            file: manifest.place.file.to_string(),
            line: manifest.place.line_of(path),
            severity,
            object: format!("{} {}", manifest.kind.kind, manifest.name),
            field: path.iter().map(step).collect::<String>().trim_start_matches('.').into(),
            message: message.into(),
        }
    }

    fn of_wait(manifest: &Manifest, severity: Severity, wait: &Wait) -> Self {
        let path: Vec<String> =
            wait.field.split(['.', '[', ']']).filter(|step| !step.is_empty()).map(Into::into).collect();
        let text = wait.to_string();
        let is_own = (&wait.object.kind, &wait.object.name) == (&manifest.kind.kind, &manifest.name);
        Self::new(
            manifest,
            severity,
            &path,
            text.strip_prefix(&format!("{}: ", wait.object)).filter(|_| is_own).unwrap_or(&text),
        )
    }
}

impl From<manifest::Unreadable> for Finding {
    fn from(manifest::Unreadable { file, line, message }: manifest::Unreadable) -> Self {
        Self { file, line, severity: Severity::Fault, object: String::new(), field: String::new(), message }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if self.line == 0 { self.file.clone() } else { format!("{}:{}", self.file, self.line) };
        let severity = if self.severity == Severity::Fault { "fault" } else { "note" };
        let parts = [&place, severity, &self.object, &self.field, &self.message];
        f.write_str(&crate::screen::printable(
            &parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": "),
        ))
    }
}
