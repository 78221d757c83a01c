//! Applies accepted objects to a model that has the built-in engines, and turns what becomes of them into findings.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::Result;
use ashlar_manifests::Manifest;
use ashlar_model::{Server, Trace, World};
use jiff::Timestamp;

use super::batches::{self, Batch};
use super::input::{self, Object};
use super::verdict::{self, Verdict};
use super::{Finding, Severity};
use crate::engines;

/// The model's clock starts here, so that its output is the same each time.
const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// By the object's position. An object with nothing to report has none.
type Verdicts = BTreeMap<usize, Verdict>;

pub struct Simulation<'a> {
    cluster_domain: &'a str,
    /// Without the engines that an add-on in the input replaces.
    built_in: Vec<Manifest>,
    objects: Vec<Object<'a>>,
    /// What is known without the model.
    findings: Vec<Finding>,
    /// Whether a manifest was refused or replaced, which may be why an object waits.
    has_dropped_manifests: bool,
}

impl<'a> Simulation<'a> {
    pub fn new(manifests: &'a [Manifest], cluster_domain: &'a str) -> Result<Self> {
        let mut built_in = engines::definitions()?;
        let left_out = engines::leave_out_namesakes(&mut built_in, manifests);
        let (objects, mut findings) = input::validate(manifests, &Server::new(START));
        let has_dropped_manifests =
            findings.iter().any(|finding| finding.severity == Severity::Fault || finding.field.is_empty());
        findings.extend(left_out.into_iter().map(|(engine, add_on)| {
            let message = format!("the built-in {engine} has this name too: turn it off before you install the add-on");
            Finding::new(add_on, Severity::Note, &[], &message)
        }));
        Ok(Self { cluster_domain, built_in, objects, findings, has_dropped_manifests })
    }

    /// Simulates all objects in one world, and returns that too.
    pub fn run_whole(self) -> Result<(World, Vec<Finding>)> {
        let (world, verdicts) = self.settle(&(0..self.objects.len()).collect(), None)?;
        Ok((world, self.findings(verdicts)))
    }

    /// Finds the same as [`Self::run_whole`], in little memory. `inspect` is shown each world once it has settled.
    pub fn run_in_batches(self, batch_weight: u64, inspect: impl Fn(&World) + Sync) -> Result<Vec<Finding>> {
        let results = batches::simulate_all(&self.objects, batch_weight, |batch| {
            let (mut world, verdicts) = self.settle(batch, Some(Trace::default()))?;
            inspect(&world);
            Ok((verdicts, world.operator.trace.take().unwrap_or_default()))
        })?;
        let mut verdicts = Verdicts::new();
        for (position, verdict) in results.into_iter().flatten() {
            match verdicts.entry(position) {
                Entry::Vacant(entry) => _ = entry.insert(verdict),
                // Each batch has shown a shared object other users.
                Entry::Occupied(entry) if self.objects[position].is_shared() => entry.into_mut().merge(verdict),
                Entry::Occupied(_) => {}
            }
        }
        Ok(self.findings(verdicts))
    }

    fn settle(&self, batch: &Batch, trace: Option<Trace>) -> Result<(World, Verdicts)> {
        let mut world = World::fast(START, self.cluster_domain)?;
        world.operator.trace = trace;
        for manifest in &self.built_in {
            world.apply(&manifest.body)?;
        }
        let members = batch.iter().map(|position| (*position, &self.objects[*position]));
        let (requests, others): (Vec<_>, Vec<_>) =
            members.clone().partition(|(_, object)| object.key.kind.is_request());
        self.apply(&mut world, &others)?;
        // A request is meant for a Cluster that runs.
        if !requests.is_empty() {
            self.apply(&mut world, &requests)?;
        }
        let blocked = verdict::blocked_entities(&world);
        let verdicts = members.map(|(position, object)| (position, verdict::examine(&world, object, &blocked)));
        let verdicts = verdicts.filter(|(_, verdict)| !verdict.is_empty()).collect();
        Ok((world, verdicts))
    }

    fn apply(&self, world: &mut World, objects: &[(usize, &Object)]) -> Result<()> {
        for (position, object) in objects {
            if let Some(trace) = world.operator.trace.as_mut().filter(|_| !object.is_shared()) {
                trace.follow(&object.key, *position);
            }
            // An object has the same UID in every batch, and so a Cluster has the same shards.
            world.server.skip_uids(self.built_in.len() + position);
            for manifest in object.manifests() {
                world.apply(&manifest.body)?;
            }
        }
        world.settle()
    }

    fn findings(self, verdicts: Verdicts) -> Vec<Finding> {
        let mut findings = self.findings;
        // A wait with no known cause is a fault, unless something else in the input may explain it.
        let is_explained = self.has_dropped_manifests || verdicts.values().any(|verdict| verdict.is_blocked);
        for (position, verdict) in verdicts {
            findings.extend(verdict.findings);
            if let Some(wait) = verdict.first_wait.filter(|_| !is_explained) {
                findings.push(Finding::of_wait(self.objects[position].manifest, Severity::Fault, &wait));
            }
        }
        findings.sort();
        findings.dedup();
        findings
    }
}
