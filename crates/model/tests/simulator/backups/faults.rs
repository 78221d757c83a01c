//! Random deletions, crashes and stale caches. The last good backup is never removed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use ashlar_api::keys::{annotation, label};
use ashlar_model::{World, is_terminating, task, variable};
use ashlar_planner::{Key, Kind};
use ashlar_protocol::backup::env;
use fastrand::Rng;
use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{POLICY, SCHEDULE, backup, cluster, condition, is_log, new_world, repo, with_log};
use crate::{KINDS, cases::key, seeds};

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// A full backup that was completed and not in doubt, or a log that had a recovery window.
struct Good {
    uid: String,
    cluster: String,
    is_log: bool,
    /// How new its data is.
    end: String,
}

#[derive(Default)]
struct Checker {
    read: usize,
    /// By folder. A backup that is removed stays here until the operator must have noticed.
    good: BTreeMap<String, Good>,
    /// The UIDs of the Backups that the user has deleted, and of the Clusters that were wiped out.
    deleted: BTreeSet<String>,
    stored: BTreeSet<String>,
}

impl Checker {
    fn check(&mut self, world: &World) -> Result<()> {
        crate::safety::check_permissions(world)?;
        for change in world.server.log[self.read..].iter().filter(|change| change.key.kind == Kind::Backup) {
            let backup = &change.object;
            let status = &change.object["status"];
            let is_trusted = backup["metadata"]["annotations"][annotation::VERIFY].is_null()
                || condition(backup, "Verified")["status"] == "True";
            let end = match is_log(backup) {
                true => &status["recoveryWindows"][0]["end"],
                false if status["phase"] == "Completed" && is_trusted => &status["completionTimestamp"],
                false => &Value::Null,
            };
            if end.is_string() {
                let [uid, cluster] =
                    [&backup["metadata"]["uid"], &backup["metadata"]["labels"][label::BACKUP_CLUSTER_UID]].map(text);
                self.good.insert(text(&status["path"]), Good { uid, cluster, is_log: is_log(backup), end: text(end) });
            }
        }
        self.read = world.server.log.len();
        for folder in self.stored.difference(&world.workers.folders) {
            let Some(gone) = self.good.get(folder) else { continue };
            let replaces =
                |it: &Good| it.uid != gone.uid && it.cluster == gone.cluster && !it.is_log && it.end >= gone.end;
            let is_asked = self.deleted.contains(&gone.uid) || self.deleted.contains(&gone.cluster);
            // A log restores nothing once the user has deleted its full backups, whose removal is checked by itself.
            let is_base = |(folder, it): (&String, &Good)| {
                let is_kept = world.workers.folders.contains(folder) && !self.deleted.contains(&it.uid);
                is_kept && it.cluster == gone.cluster && !it.is_log
            };
            let is_useless = gone.is_log && !self.good.iter().any(is_base);
            let is_replaced = self.good.values().any(replaces);
            ensure!(is_asked || is_useless || is_replaced, "the last good backup, {folder}, has been removed");
        }
        if self.stored != world.workers.folders {
            self.stored.clone_from(&world.workers.folders);
        }
        Ok(())
    }

    /// Nothing hangs, nothing that was deleted on purpose stays, and nothing else stays in silence.
    fn check_settled(&mut self, world: &World, has_lost_namespace: bool) -> Result<()> {
        let server = &world.server;
        for (key, object) in server.all().filter(|(key, object)| is_terminating(object) && **key != repo()) {
            let is_read = object["status"]["waits"][0]["reason"] == "StillNeeded";
            ensure!(is_read, "the deletion of {key} hangs: {}", object["status"]);
        }
        let known = BTreeSet::from_iter(server.list(Kind::Backup).map(|(_, it)| text(&it["status"]["path"])));
        if let Some(folder) = world.workers.folders.difference(&known).find(|it| self.good.contains_key(*it)) {
            let record = server.get(&repo()).map(|repo| condition(repo, "LeftBehind")["message"].to_string());
            ensure!(has_lost_namespace, "{folder} has outlived its Backup");
            ensure!(record.is_none_or(|it| it.contains("import=/default")), "{folder} is left in silence");
        }
        self.good.retain(|folder, _| world.workers.folders.contains(folder));
        Ok(())
    }
}

/// What a run gets wrong on purpose, to show that the check can fail.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    /// The policy lets the last backup expire.
    NoLatest,
    /// The API server does not say that a namespace is being deleted.
    SilentNamespace,
}

struct Run {
    world: World,
    rng: Rng,
    flaw: Flaw,
    checker: Checker,
    /// The watch that lags for now, and for how many more steps.
    lagging: (Kind, u32),
    has_lost_namespace: bool,
    prints: bool,
}

/// No backup passes its verification, and some cannot be taken.
fn failure(pod: &Value) -> Option<String> {
    let is_bad = task(pod) == "take" && variable(pod, env::FOLDER).contains("/failing-");
    (is_bad || task(pod) == "restore").then(|| "it goes wrong".into())
}

impl Run {
    fn play(seed: u64, flaw: Flaw, prints: bool) -> Result<()> {
        let mut world = new_world()?;
        let lagging = (Kind::Pod, 0);
        world.workers.failure = failure;
        if flaw == Flaw::NoLatest {
            let template = Key::new(Kind::BackupPolicyTemplate, "", "ledger");
            world.server.edit(&template, |it| it["spec"]["retentionPolicy"] = "none".into());
        }
        let rng = Rng::with_seed(seed);
        let checker = Checker::default();
        let mut run = Self { world, rng, flaw, checker, lagging, has_lost_namespace: false, prints };
        run.create_cluster();
        run.world.apply(&backup("first"))?;
        run.settle()?;
        for _ in 0..run.rng.u32(3..=8) {
            run.inject_fault();
            match run.rng.usize(..5) {
                4 => run.settle()?,
                length => (0..[3, 30, 150, 400][length]).try_for_each(|_| run.step())?,
            }
        }
        run.settle()?;
        run.world.server.now += SignedDuration::from_hours(50);
        run.settle()
    }

    fn settle(&mut self) -> Result<()> {
        self.narrate("the faults stop");
        self.world.settle_with(|world, _| self.checker.check(world))?;
        self.checker.check_settled(&self.world, self.has_lost_namespace)
    }

    fn narrate(&self, what: &str) {
        if self.prints {
            println!("{:>5} {} {what}", self.world.server.version(), self.world.server.now);
        }
    }

    fn create_cluster(&mut self) {
        let choices = [Value::Null, json!({"enabled": true, "method": "full"}), with_log(), with_log()];
        if self.world.server.get(&key(Kind::Cluster, "db")).is_none() {
            self.narrate("the user creates the Cluster");
            // A namespace that is being deleted refuses it.
            let _ = self.world.apply(&cluster(choices[self.rng.usize(..choices.len())].clone()));
        }
    }

    fn delete(&mut self, key: &Key) -> Option<Value> {
        self.narrate(&format!("someone deletes {key}"));
        self.world.server.delete(key)
    }

    fn inject_fault(&mut self) {
        let db = key(Kind::Cluster, "db");
        let number = self.world.server.version();
        match self.rng.u8(..20) {
            0..=4 => self.world.server.now += SignedDuration::from_hours(self.rng.i64(1..40)),
            5..=8 => {
                let prefix = ["plain", "plain", "failing", "verified"][self.rng.usize(..4)];
                let mut backup = backup(&format!("{prefix}-{number}"));
                if prefix == "verified" {
                    backup["metadata"]["annotations"] = json!({annotation::VERIFY: "true"});
                }
                if let Some(cluster) = self.world.server.get(&db).filter(|_| self.rng.bool()) {
                    let version = &cluster["apiVersion"];
                    let uid = &cluster["metadata"]["uid"];
                    let owner = json!({"apiVersion": version, "kind": "Cluster", "name": "db", "uid": uid});
                    backup["metadata"]["ownerReferences"] = json!([owner]);
                }
                self.narrate(&format!("the user asks for {prefix}-{number}"));
                let _ = self.world.apply(&backup);
            }
            9..=10 => {
                let chosen = self.rng.choice(self.world.server.keys(Kind::Backup));
                let backup = chosen.and_then(|key| self.delete(&key));
                self.checker.deleted.extend(backup.map(|it| text(&it["metadata"]["uid"])));
            }
            11 => _ = self.delete(&key(Kind::BackupPolicy, POLICY)),
            12 => _ = self.delete(&key(Kind::BackupSchedule, SCHEDULE)),
            13..=14 => _ = self.delete(&db),
            15 => {
                let wiped = self.world.server.edit(&db, |it| it["spec"]["terminationPolicy"] = "WipeOut".into());
                self.checker.deleted.extend(wiped.map(|it| text(&it["metadata"]["uid"])));
                self.delete(&db);
            }
            16 => self.create_cluster(),
            17 if self.rng.bool() => _ = self.delete(&repo()),
            17 => self.create_cluster(),
            _ if self.flaw == Flaw::SilentNamespace => {
                self.world.server.keys(Kind::Backup).iter().for_each(|key| _ = self.world.server.delete(key));
            }
            _ => {
                self.narrate("someone deletes the namespace");
                self.has_lost_namespace = true;
                self.world.server.delete_namespace("default");
            }
        }
    }

    fn step(&mut self) -> Result<()> {
        let world = &mut self.world;
        let rng = &mut self.rng;
        self.lagging.1 = self.lagging.1.saturating_sub(1);
        match rng.u16(..1000) {
            0..280 => _ = world.operator.plan(&world.server),
            280..620 => {
                if world.write(rng.usize(..64), rng.u8(..40) == 0) && rng.u8(..80) == 0 {
                    world.restart_operator();
                }
            }
            620..740 => {
                for kind in KINDS.iter().filter(|kind| self.lagging.1 == 0 || **kind != self.lagging.0) {
                    world.operator.deliver(*kind, rng.usize(..8), rng.u8(..4) == 0, &world.server);
                }
            }
            740..790 => world.poll_agents(),
            790..900 => rng.choice(world.server.keys(Kind::Pod)).iter().for_each(|pod| world.step_pod(pod)),
            900..930 => world.server.collect_garbage(),
            930..990 => world.server.now += SignedDuration::from_millis(rng.i64(0..1500)),
            _ => {
                let kinds = [Kind::Backup, Kind::Cluster, Kind::BackupPolicy, Kind::BackupRepo, Kind::Pod];
                self.lagging = (kinds[rng.usize(..kinds.len())], rng.u32(..300));
            }
        }
        self.checker.check(&self.world)
    }
}

#[test]
fn the_last_good_backup_is_never_removed() {
    seeds::play_some(150, |seed, prints| Run::play(seed, Flaw::None, prints));
}

#[test]
fn the_check_finds_a_last_good_backup_that_is_removed() {
    for flaw in [Flaw::NoLatest, Flaw::SilentNamespace] {
        let error = (0..40).find_map(|seed| Run::play(seed, flaw, false).err()).map(|error| error.to_string());
        assert!(error.as_ref().is_some_and(|it| it.contains("the last good backup")), "{error:?}");
    }
}
