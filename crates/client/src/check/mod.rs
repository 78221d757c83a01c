//! `ashlar check`: validates manifests against the schemas, then runs the controllers on a model to see what gets stuck.

#[cfg(test)]
mod batch_tests;
mod batches;
pub mod convert;
mod input;
#[cfg(test)]
mod legacy_tests;
#[cfg(test)]
mod running_tests;
mod schema;
mod simulation;
#[cfg(test)]
mod size_tests;
#[cfg(test)]
mod tests;
mod verdict;

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use ashlar_api::Wait;
use ashlar_manifests::{self as manifest, Manifest};
use ashlar_model::World;
use ashlar_planner::Key;
use serde::Serialize;

use self::simulation::Simulation;
use crate::text::count;

/// The DNS domain of a Kubernetes cluster that was not given another.
pub const DEFAULT_DOMAIN: &str = "cluster.local";

/// What [`run`] has found.
pub struct Report {
    /// How many objects of Ashlar's kinds the input has.
    objects: usize,
    pub findings: Vec<Finding>,
}

/// A fault makes the check fail, and a note does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Fault,
    Note,
}

/// Findings sort by their place in the input.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    file: String,
    /// Zero if the finding is about the whole file.
    line: usize,
    pub severity: Severity,
    /// The kind and name of the object in the input.
    object: String,
    field: String,
    message: String,
}

/// Checks the files together. A file that cannot be read is a finding, and the others are still checked.
pub fn run(files: &[PathBuf]) -> Result<Report> {
    let (manifests, unreadable) = manifest::read_all(files);
    let mut findings: Vec<Finding> = unreadable.into_iter().map(Finding::from).collect();
    if !manifests.is_empty() {
        findings.extend(Simulation::new(&manifests, DEFAULT_DOMAIN)?.run_in_batches(batches::BATCH_WEIGHT, |_| ())?);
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

/// Applies the manifests to an empty model that has the built-in engines. Returns the model once it has settled.
pub fn dry_run(manifests: &[Manifest], cluster_domain: &str) -> Result<(World, Vec<Finding>)> {
    Simulation::new(manifests, cluster_domain)?.run_whole()
}

/// Applies the manifests that the API server would accept. Returns their objects, and the findings about the others.
pub fn apply(world: &mut World, manifests: &[Manifest]) -> Result<(BTreeSet<Key>, Vec<Finding>)> {
    let (objects, findings) = input::validate(manifests, &world.server);
    for manifest in objects.iter().flat_map(input::Object::manifests) {
        world.apply(&manifest.body)?;
    }
    Ok((objects.into_iter().map(|object| object.key).collect(), findings))
}

/// The keys and indices in a path such as `spec.componentSpecs[0]`.
fn steps(field: &str) -> Vec<String> {
    field.split(['.', '[', ']']).filter(|step| !step.is_empty()).map(Into::into).collect()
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

    /// The field and what is wrong with it, for an object that comes from no file.
    pub fn without_place(&self) -> String {
        if self.field.is_empty() { self.message.clone() } else { format!("{}: {}", self.field, self.message) }
    }

    /// The message names the object that is awaited, unless that is the manifest's own.
    fn of_wait(manifest: &Manifest, severity: Severity, wait: &Wait) -> Self {
        let path = steps(&wait.field);
        let text = wait.to_string();
        let is_own = (&wait.object.kind, &wait.object.name) == (&manifest.kind.kind, &manifest.name);
        let prefix = if is_own { format!("{}: ", wait.object) } else { String::new() };
        Self::new(manifest, severity, &path, text.strip_prefix(&prefix).unwrap_or(&text))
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
