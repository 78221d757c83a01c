//! The real controllers under faults, one seed at a time.

mod backups;
mod cases;
mod day_two;
mod desired;
mod failover;
mod known_bugs;
mod last_copy;
mod operations;
mod outcome;
mod resource_use;
mod rollouts;
mod safety;
mod seeds;
mod sidecars;
mod topology;

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result};
use ashlar_api::keys::label;
use ashlar_model::{World, is_ready};
use ashlar_planner::{Family, Key, Kind};
use ashlar_protocol::Outcome;
use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use self::{desired::Desired, outcome::Facts, safety::SafetyChecker};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

static DEFINITIONS: LazyLock<Vec<Value>> =
    LazyLock::new(|| serde_saphyr::from_multiple(include_str!("definitions.yaml")).unwrap());

static KINDS: LazyLock<Vec<Kind>> = LazyLock::new(|| {
    let is_used =
        |kind: &Kind| !matches!(kind, Kind::OpsRequest | Kind::EndpointSlice | Kind::Rollout | Kind::SidecarDefinition);
    Kind::ALL
        .iter()
        .copied()
        .filter(|kind| ashlar_planner::registry().reads(Family::Clusters, *kind))
        .filter(is_used)
        .collect()
});

struct Run {
    world: World,
    rng: Rng,
    desired: Desired,
    safety: SafetyChecker,
    /// The watch that lags for now, and for how many more steps.
    lagging: (Kind, u32),
    narration: Vec<(u64, String)>,
}

fn new_world(desired: Desired) -> Result<World> {
    let mut world = World::new(Timestamp::from_second(1_800_000_000)?, "cluster.local")?;
    world.engines.refused_value = Some("13".into());
    DEFINITIONS.iter().chain(&desired.manifests()).try_for_each(|manifest| world.apply(manifest).map(drop))?;
    Ok(world)
}

fn undisturbed(desired: Desired) -> Result<Facts> {
    static KNOWN: LazyLock<Mutex<HashMap<Desired, Facts>>> = LazyLock::new(Mutex::default);
    if let Some(facts) = KNOWN.lock().unwrap().get(&desired) {
        return Ok(facts.clone());
    }
    let mut world = new_world(desired)?;
    world.settle()?;
    Ok(KNOWN.lock().unwrap().entry(desired).or_insert(outcome::facts(&world)).clone())
}

impl Run {
    fn new(seed: u64) -> Result<Self> {
        let mut rng = Rng::with_seed(seed);
        let desired = Desired::new(&mut rng);
        let mut safety = SafetyChecker::default();
        safety.note(desired);
        Ok(Self {
            world: new_world(desired)?,
            rng,
            desired,
            safety,
            lagging: (Kind::Pod, 0),
            narration: vec![(0, format!("{desired:?}"))],
        })
    }

    fn play(&mut self) -> Result<()> {
        // Half of the runs get their faults while the Cluster is being created, and half once it runs.
        if self.rng.bool() {
            self.settle()?;
        }
        for _ in 0..self.rng.u32(1..=6) {
            self.inject_fault()?;
            for _ in 0..[3, 20, 100, 400][self.rng.usize(..4)] {
                self.step()?;
            }
        }
        self.apply_desired(self.desired.started())?;
        if self.rng.u8(..10) == 0 {
            self.start_over()?;
        }
        (0..self.rng.u32(..600)).try_for_each(|_| self.step())?;
        self.settle()?;
        outcome::check_health(&self.world)?;
        outcome::compare(&outcome::facts(&self.world), &undisturbed(self.desired)?)?;
        outcome::check_fixed_point(&mut self.world)
    }

    fn settle(&mut self) -> Result<()> {
        self.narrate("the faults stop".into());
        self.world.settle_with(|world, write| match write {
            Some(write) => self.safety.before(world, write),
            None => self.safety.after(world),
        })?;
        self.safety.forget_earlier_specs(self.desired);
        Ok(())
    }

    fn narrate(&mut self, what: String) {
        self.narration.push((self.world.server.version(), what));
    }

    fn apply_desired(&mut self, desired: Desired) -> Result<()> {
        self.narrate(format!("the user asks for {desired:?}"));
        self.desired = desired;
        self.safety.note(desired);
        desired.manifests().iter().try_for_each(|manifest| self.world.apply(manifest).map(drop))
    }

    /// The user deletes the Cluster, and creates another of its name as soon as that is possible.
    fn start_over(&mut self) -> Result<()> {
        self.apply_desired(self.desired.unprotected())?;
        self.narrate("the user deletes the Cluster".into());
        let key = Key::new(Kind::Cluster, "default", "db");
        self.safety.is_deleted = true;
        self.world.server.delete(&key);
        for _ in 0..100_000 {
            if self.world.server.get(&key).is_none() {
                return self.apply_desired(self.desired);
            }
            self.step()?;
        }
        anyhow::bail!("the deletion hangs: {}", self.world.server.get(&key).context("no Cluster")?["status"])
    }

    fn pick(&mut self, is_fit: impl Fn(&Key, &Value) -> bool) -> Option<Key> {
        let keys: Vec<&Key> =
            self.world.server.all().filter(|(key, object)| is_fit(key, object)).map(|(key, _)| key).collect();
        self.rng.choice(keys).cloned()
    }

    fn inject_fault(&mut self) -> Result<()> {
        use Kind::*;
        match self.rng.u8(..10) {
            0..=4 => {
                let desired = self.desired.edited(&mut self.rng);
                self.apply_desired(desired)?;
            }
            5..=8 => {
                let kinds =
                    [Component, InstanceSet, Pod, Service, ConfigMap, Secret, ServiceAccount, RoleBinding, ClusterRole];
                let kind = kinds[self.rng.usize(..kinds.len())];
                if let Some(key) = self.pick(|key, it| {
                    key.kind == kind
                        && it["metadata"]["labels"][label::MANAGED_BY] == label::MANAGER
                        && !key.name.ends_with("-ca")
                }) {
                    self.narrate(format!("someone deletes {key}"));
                    self.world.server.delete(&key);
                }
            }
            _ => {
                if let Some(key) = self.pick(|key, pod| key.kind == Pod && is_ready(pod) && !key.name.contains("proxy"))
                {
                    self.narrate(format!("{key} wins an election"));
                    self.world.engines.elect(&key, self.world.server.get(&key).context("no pod")?);
                }
            }
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        let index = self.rng.usize(..64);
        self.lagging.1 = self.lagging.1.saturating_sub(1);
        match self.rng.u16(..1000) {
            0..250 => _ = self.world.operator.plan(&self.world.server),
            250..600 => {
                if let Some(write) = self.world.operator.next_write(index) {
                    self.safety.before(&self.world, write)?;
                    self.world.write(index, self.rng.u8(..40) == 0);
                    if self.rng.u8(..120) == 0 {
                        self.narrate("the operator crashes".into());
                        self.world.restart_operator();
                    }
                }
            }
            600..720 => {
                for kind in KINDS.iter().filter(|kind| self.lagging.1 == 0 || **kind != self.lagging.0) {
                    self.world.operator.deliver(*kind, self.rng.usize(..8), self.rng.u8(..4) == 0, &self.world.server);
                }
            }
            720..800 => self.world.poll_agents(),
            800..850 => {
                let failures = [Outcome::Failed("no".into()), Outcome::NotYet("later".into())];
                self.world.call(index, failures.get(self.rng.usize(..10)).cloned());
            }
            850..930 => self.pick(|key, _| key.kind == Kind::Pod).iter().for_each(|pod| self.world.step_pod(pod)),
            930..950 => self.world.server.collect_garbage(),
            950..993 => self.world.server.now += SignedDuration::from_millis(self.rng.i64(0..1500)),
            _ => self.lagging = (KINDS[self.rng.usize(..KINDS.len())], self.rng.u32(..200)),
        }
        self.safety.after(&self.world)
    }

    fn print(&self) {
        let mut narration = self.narration.iter().peekable();
        for change in &self.world.server.log {
            while let Some((_, what)) = narration.next_if(|(version, _)| *version < change.version) {
                println!("-- {what}");
            }
            let metadata = &change.object["metadata"];
            let status = &change.object["status"];
            let life = if change.is_gone {
                "gone"
            } else if metadata["deletionTimestamp"].is_null() {
                ""
            } else {
                "terminating"
            };
            let records = status["instanceStatus"].as_array().into_iter().flatten();
            let members: Vec<String> = records.map(|it| format!("{}={}", it["podName"], it["membership"])).collect();
            let facts = [&status["phase"], &status["conditions"][0]["status"], &status["waits"][0]["message"]]
                .map(|it| it.as_str().unwrap_or("-"));
            println!(
                "{:>4} {} {life} {} {}",
                change.version,
                change.key,
                facts.join(" "),
                members.join(" ").replace('"', "")
            );
        }
    }
}

#[test]
fn whatever_the_faults_nothing_is_lost_and_the_end_is_the_same() {
    seeds::play_all(|seed, prints| {
        let mut run = Run::new(seed)?;
        let result = run.play();
        if prints {
            run.print();
        }
        result
    });
}

#[test]
fn seeds_that_once_found_a_rare_fault_pass() {
    [12_659, 18_236, 19_398, 20_110, 20_884, 29_181]
        .into_iter()
        .for_each(|seed| Run::new(seed).unwrap().play().unwrap());
}

#[test]
fn a_seed_replays_exactly() {
    let history = || {
        let mut run = Run::new(7).unwrap();
        let _ = run.play();
        run.world.server.log.iter().map(|change| change.object.to_string()).collect::<Vec<_>>()
    };
    assert!(history().len() > 50 && history() == history());
}
