//! Metrics, in the OpenMetrics text format. `docs/monitoring.md` lists them.

mod facts;
mod leaders;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use ashlar_planner::{Key, Kind, Plan, Store};
use jiff::Timestamp;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{
        MetricType,
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use self::{
    facts::{Labels, Metric, Sample},
    leaders::{Leaders, Moves},
};

#[derive(Clone)]
pub struct Metrics {
    samples: Samples,
    moves: Moves,
    leading: Gauge,
    reconciles: Family<Labels, Histogram>,
    writes: Family<Labels, Counter>,
    due: Gauge,
    routine: Gauge,
    busy: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let reconciles = Family::<_, _>::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_25, 4.0, 7)));
        Self {
            samples: Samples::default(),
            moves: Moves::default(),
            leading: Gauge::default(),
            reconciles,
            writes: Family::default(),
            due: Gauge::default(),
            routine: Gauge::default(),
            busy: Gauge::default(),
        }
    }
}

impl Metrics {
    pub fn registry(&self) -> Registry {
        let mut all = Registry::default();
        let Self { samples, moves, leading, reconciles, writes, due, routine, busy } = self.clone();
        all.register_collector(Box::new(Process));
        all.register_collector(Box::new(samples));
        all.register("ashlar_leading", "Whether this operator does the work", leading);
        all.register("ashlar_reconcile_duration_seconds", "The time to plan one object", reconciles);
        all.register("ashlar_writes", "Writes to the API server", writes);
        all.register("ashlar_queue_due", "Objects that are in line and may have work to do", due);
        all.register("ashlar_queue_routine", "Objects that are in line for a routine check", routine);
        all.register("ashlar_queue_busy", "Objects whose requests are under way", busy);
        all.register(
            "ashlar_failovers",
            "Moves of the leading role that the operator did not ask for",
            moves.failovers,
        );
        all.register("ashlar_switchovers", "Those that it asked for", moves.switchovers);
        all
    }
}

/// The samples of each object. They are merged when the metrics are scraped.
#[derive(Clone, Debug, Default)]
struct Samples(Arc<Mutex<HashMap<Key, Vec<Sample>>>>);

impl Samples {
    fn lock(&self) -> MutexGuard<'_, HashMap<Key, Vec<Sample>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Collector for Samples {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let samples = self.lock();
        let mut merged = BTreeMap::<Metric, BTreeMap<&Labels, i64>>::new();
        for (metric, labels, value) in samples.values().flatten() {
            let series = merged.entry(*metric).or_default().entry(labels);
            series.and_modify(|held| *held = metric.merge(*held, *value)).or_insert(*value);
        }
        for (metric, series) in merged {
            let (name, help) = metric.description();
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (labels, value) in series {
                ConstGauge::new(value).encode(family.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

#[derive(Debug)]
struct Process;

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let number = |file: &str, start: &str| {
            let text = std::fs::read_to_string(file).unwrap_or_default();
            let found = text.lines().find_map(|line| line.strip_prefix(start)?.split_whitespace().next()?.parse().ok());
            found.unwrap_or(0_i64)
        };
        let memory =
            encoder.encode_descriptor("process_resident_memory_bytes", "Resident memory.", None, MetricType::Gauge)?;
        ConstGauge::new(number("/proc/self/status", "VmRSS:") << 10).encode(memory)?;
        let time =
            encoder.encode_descriptor("process_cpu_seconds", "The main thread's time.", None, MetricType::Counter)?;
        ConstCounter::new(number("/proc/self/schedstat", "") as f64 / 1e9).encode(time)
    }
}

/// Keeps the metrics in step with the objects. Dropping it clears them, so an operator that stands by reports none.
pub struct Recorder {
    metrics: Metrics,
    leaders: Leaders,
}

impl Recorder {
    pub fn new(metrics: Metrics) -> Self {
        metrics.leading.set(1);
        Self { leaders: Leaders::new(metrics.moves.clone()), metrics }
    }

    pub fn update(&mut self, store: &Store, key: &Key, now: Timestamp) {
        match facts::of(store, key) {
            Some(samples) => self.metrics.samples.lock().insert(key.clone(), samples),
            None => self.metrics.samples.lock().remove(key),
        };
        if key.kind == Kind::InstanceSet {
            self.leaders.update(key, store.get(key), now);
        }
    }

    pub fn reconciled(&mut self, key: &Key, plan: &Plan, took: Duration, now: Timestamp) {
        self.metrics.reconciles.get_or_create(&vec![("kind", key.kind.to_string())]).observe(took.as_secs_f64());
        self.leaders.note_switchovers(key, plan, now);
    }

    pub fn wrote(&self, kind: Kind, was_accepted: bool) {
        let result = if was_accepted { "accepted" } else { "refused" };
        self.metrics.writes.get_or_create(&vec![("kind", kind.to_string()), ("result", result.into())]).inc();
    }

    pub fn set_backlog(&self, [due, routine]: [usize; 2], busy: usize) {
        for (gauge, count) in [(&self.metrics.due, due), (&self.metrics.routine, routine), (&self.metrics.busy, busy)] {
            gauge.set(count as i64);
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.set_backlog([0, 0], 0);
        self.metrics.leading.set(0);
        self.metrics.samples.lock().clear();
        self.metrics.moves.failovers.clear();
        self.metrics.moves.switchovers.clear();
    }
}
