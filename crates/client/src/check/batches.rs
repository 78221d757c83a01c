//! Divides a large input into batches that are simulated apart, on several cores, with the result of one simulation.
//!
//! An object *needs* another if its controllers read something that the other's controllers write. A batch is *complete* if it
//! holds every object that its members need. The needs are first guessed from the names in each manifest. Each
//! simulation then reports what was really read and written, and the members of a batch that proves incomplete are
//! packed and simulated again. So no kind of reference has to be known here, and a wrong guess costs only time.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;
use ashlar_api::names;
use ashlar_model::{Address, Trace};
use ashlar_planner::Key;
use rayon::prelude::*;
use serde_json::Value;

use super::input::Object;

/// About 100 Clusters of two pods. Each batch pays for the built-in definitions again, and is held in memory whole.
pub const BATCH_WEIGHT: u64 = 1300;
/// Bounds the memory on a machine with many cores.
const MAX_THREADS: usize = 4;
/// As much as the main thread has. Templates and manifests are walked by recursion.
const STACK_BYTES: usize = 8 << 20;
/// No object has a longer name.
const MAX_NAME_BYTES: usize = 253;

/// The positions of objects in the input.
pub type Batch = BTreeSet<usize>;

/// Returns the results of complete batches that together hold every object. An object may be in several.
pub fn simulate_all<T: Send>(
    objects: &[Object],
    mut batch_weight: u64,
    simulate: impl Fn(&Batch) -> Result<(T, Trace)> + Sync,
) -> Result<Vec<T>> {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK_BYTES).build()?;
    let mut needs = Needs::guess(objects);
    let mut complete: Vec<(Batch, T)> = Vec::new();
    for round in 1.. {
        let done = complete.iter().flat_map(|(batch, _)| batch).copied().collect();
        let batches = needs.pack(done, batch_weight);
        if batches.is_empty() {
            break;
        }
        let results: Vec<_> = pool.install(|| batches.par_iter().with_max_len(1).map(&simulate).collect());
        for (batch, result) in batches.into_iter().zip(results) {
            let (result, trace) = result?;
            needs.learn(trace);
            complete.push((batch, result));
        }
        complete.retain(|(batch, _)| needs.is_complete(batch));
        // A chain of needs may show only one batch's links in each round. Larger batches keep the rounds few.
        if round > 1 {
            batch_weight = batch_weight.saturating_mul(2);
        }
    }
    Ok(complete.into_iter().map(|(_, result)| result).collect())
}

/// What is known so far about which object needs which. It only grows.
struct Needs<'a> {
    objects: &'a [Object<'a>],
    positions: HashMap<&'a Key, usize>,
    /// By the reader's position.
    reads: Vec<Vec<Address>>,
    /// With the writer's position.
    writes: BTreeSet<(Address, usize)>,
    /// The objects that are in every batch: the cluster-wide ones, and the Secrets and ConfigMaps that those read.
    shared: BTreeSet<usize>,
}

/// A batch that is being filled.
#[derive(Default)]
struct Packing {
    batch: Batch,
    /// The addresses whose writers are in the batch.
    resolved: HashSet<Address>,
}

impl<'a> Needs<'a> {
    /// Takes each object to need those whose names occur in its spec.
    fn guess(objects: &'a [Object<'a>]) -> Self {
        let name_of = |object: &Object| Address::of((&object.key.namespace, &object.key.name));
        let names = HashSet::<Address>::from_iter(objects.iter().map(name_of));
        let mentioned = |object: &Object| {
            let mut found = Vec::new();
            mentions(&object.manifest.body["spec"], object.manifest.namespace_or_default(), &mut found);
            found.retain(|name| names.contains(name) && *name != name_of(object));
            found
        };
        let numbered = || objects.iter().enumerate();
        Self {
            objects,
            positions: numbered().map(|(position, object)| (&object.key, position)).collect(),
            reads: objects.iter().map(mentioned).collect(),
            writes: numbered().map(|(position, object)| (name_of(object), position)).collect(),
            shared: numbered().filter(|(_, object)| object.is_shared()).map(|(position, _)| position).collect(),
        }
    }

    fn learn(&mut self, trace: Trace) {
        for (position, accesses) in trace.accesses {
            self.writes.extend(accesses.writes.into_iter().map(|address| (address, position)));
            let reads = &mut self.reads[position];
            reads.extend(accesses.reads);
            reads.sort_unstable();
            reads.dedup();
        }
        // A BackupRepo also reads Backups, but only to serve them, so each batch may show it its own.
        let read = trace.other_reads.iter().filter(|key| !ashlar_planner::is_served(key.kind));
        self.shared.extend(read.filter_map(|key| self.positions.get(key)));
    }

    /// Adds the objects with all that they need. Returns those that the batch did not have.
    fn add(&self, packing: &mut Packing, objects: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut added = Vec::new();
        let mut pending = Vec::from_iter(objects);
        while let Some(position) = pending.pop() {
            if !packing.batch.insert(position) {
                continue;
            }
            added.push(position);
            for &address in &self.reads[position] {
                if packing.resolved.insert(address) {
                    pending.extend(self.writes.range((address, 0)..=(address, usize::MAX)).map(|(_, writer)| writer));
                }
            }
        }
        added
    }

    fn is_complete(&self, batch: &Batch) -> bool {
        self.add(&mut Packing::default(), self.shared.iter().chain(batch).copied()).len() == batch.len()
    }

    /// Batches for the objects that are not `done`. Each but the last has more new objects, by weight, than objects
    /// that an earlier batch has too. So an object that all others need at most doubles the work.
    fn pack(&self, mut done: HashSet<usize>, batch_weight: u64) -> Vec<Batch> {
        let mut order = Vec::from_iter((0..self.objects.len()).filter(|position| !done.contains(position)));
        // An object that names another goes first and takes it along, so that the other needs no batch of its own.
        order.sort_by_key(|position| self.reads[*position].is_empty());
        let mut order = order.into_iter();
        let mut batches = Vec::new();
        loop {
            let mut packing = Packing::default();
            let mut new_weight = 0;
            let mut repeated_weight = 0;
            while new_weight < batch_weight.max(repeated_weight) {
                let Some(next) = order.find(|position| !done.contains(position)) else { break };
                let shared = if packing.batch.is_empty() { &self.shared } else { &BTreeSet::new() };
                for position in self.add(&mut packing, shared.iter().copied().chain([next])) {
                    let total = if done.insert(position) { &mut new_weight } else { &mut repeated_weight };
                    *total += self.objects[position].weight();
                }
            }
            if packing.batch.is_empty() {
                return batches;
            }
            batches.push(packing.batch);
        }
    }
}

impl Object<'_> {
    /// Whether every batch has it, whatever the others need.
    pub fn is_shared(&self) -> bool {
        !self.key.kind.is_namespaced()
    }

    /// Roughly its cost in time and memory, where a Secret or a Queue has 1.
    fn weight(&self) -> u64 {
        1 + 6 * self.pods.min(BATCH_WEIGHT)
    }
}

/// Adds each name that a string in `value` could refer to. The names of a Cluster's objects begin with the Cluster's.
fn mentions(value: &Value, namespace: &str, found: &mut Vec<Address>) {
    match value {
        Value::String(text) if text.len() <= MAX_NAME_BYTES => {
            found.extend(names::prefixes(text).map(|name| Address::of((namespace, name))));
        }
        Value::Array(items) => items.iter().for_each(|item| mentions(item, namespace, found)),
        Value::Object(fields) => {
            let namespace = fields.get("namespace").and_then(Value::as_str).unwrap_or(namespace);
            fields.values().for_each(|field| mentions(field, namespace, found));
        }
        _ => {}
    }
}
