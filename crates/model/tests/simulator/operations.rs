//! Random sequences of OpsRequests, with the operator crashing and its watches lagging.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ashlar_api::keys::annotation;
use ashlar_model::Change;
use ashlar_planner::{Key, Kind};
use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{
    Run,
    desired::{Desired, Shape},
    outcome,
};

fn cluster() -> Key {
    Key::new(Kind::Cluster, "default", "db")
}

impl Run {
    fn component(&self) -> &'static str {
        if self.desired.shape == Shape::Sharded { "shard" } else { "store" }
    }

    fn request(&mut self, number: usize) -> Result<Key> {
        let component = self.component();
        let rng = &mut self.rng;
        let direction = ["scaleIn", "scaleOut"][rng.usize(..2)];
        let version = ["1.0.0", "2.0.0", "2.0"][rng.usize(..3)];
        let memory = ["1Gi", "2Gi"][rng.usize(..2)];
        let mut spec = match rng.u8(..14) {
            0 => json!({"type": "Restart", "restart": [{"componentName": component}]}),
            1 => json!({"type": "Stop"}),
            2 => json!({"type": "Start"}),
            3 => {
                json!({"type": "Upgrade", "upgrade": {"components": [{"componentName": component, "serviceVersion": version}]}})
            }
            4 => {
                json!({"type": "VerticalScaling", "verticalScaling": [{"componentName": component, "limits": {"cpu": rng.u8(1..4).to_string(), "memory": memory}}]})
            }
            9..=12 => {
                let choices = [
                    ("speed", "2"),
                    ("speed", "3"),
                    ("speed", "13"),
                    ("speed", "200"),
                    ("mode", "a"),
                    ("mode", "13"),
                    ("size", "5"),
                ];
                let chosen: BTreeMap<_, _> = (0..rng.u8(1..=2)).map(|_| choices[rng.usize(..choices.len())]).collect();
                let parameters =
                    Value::from_iter(chosen.into_iter().map(|(key, value)| json!({"key": key, "value": value})));
                json!({"type": "Reconfiguring", "reconfigures": [{"componentName": component, "parameters": parameters}]})
            }
            13 => {
                json!({"type": "Custom", "custom": {"opsDefinitionName": "chore", "components": [{"componentName": component}]}})
            }
            5 => json!({"type": "Switchover", "switchover": [{"instanceName": format!("db-store-{}", rng.u8(..2))}]}),
            6 if component == "shard" => {
                json!({"type": "HorizontalScaling", "horizontalScaling": [{"componentName": component, "shards": rng.u8(..4)}]})
            }
            _ => {
                json!({"type": "HorizontalScaling", "horizontalScaling": [{"componentName": component, direction: {"replicaChanges": 1}}]})
            }
        };
        json_patch::merge(
            &mut spec,
            &json!({"clusterName": "db", "force": rng.u8(..8) == 0, "preConditionDeadlineSeconds": rng.u8(..2) * 60}),
        );
        self.narrate(format!("the user requests {spec}"));
        let metadata = json!({"name": format!("{}-{number}", self.rng.clone().lowercase())});
        let request = json!({"apiVersion": "operations.kubeblocks.io/v1alpha1", "kind": "OpsRequest", "metadata": metadata, "spec": spec});
        self.world.apply(&request)?.context("no key")
    }

    /// The safety checker learns what is asked for from the Cluster's spec.
    fn follow_spec(&mut self, read: &mut usize) -> Result<()> {
        let log = &self.world.server.log;
        for change in &log[std::mem::replace(read, log.len())..] {
            let spec = &change.object["spec"];
            let status = &change.object["status"];
            if change.key == cluster() {
                self.desired = self.desired.with_spec(spec);
                self.safety.note(self.desired);
            } else if change.key.kind == Kind::OpsRequest && status["phase"] == "Pending" {
                ensure!(status["waits"][0].is_object(), "{} is Pending for no reason", change.key);
            }
        }
        Ok(())
    }

    /// Every file has what the last request that succeeded asked for, and every engine what its file has.
    fn check_settings(&self, requests: &[Key]) -> Result<()> {
        let mut ended: Vec<&Change> = self.world.server.log.iter().filter(|it| requests.contains(&it.key)).collect();
        ended.retain(|change| change.object["status"]["phase"] == "Succeed");
        let mut wanted = BTreeMap::from([("speed", "1")]);
        for parameter in
            ended.iter().flat_map(|it| it.object["spec"]["reconfigures"][0]["parameters"].as_array()).flatten()
        {
            wanted.insert(parameter["key"].as_str().unwrap(), parameter["value"].as_str().unwrap());
        }
        let engines = super::day_two::engine_settings(&self.world);
        for (key, pod) in self.world.server.list(Kind::Pod).filter(|(key, _)| key.name.starts_with("db-s")) {
            let mut held = engines[pod["metadata"]["uid"].as_str().unwrap()].clone();
            held.remove("memory");
            ensure!(
                held.iter().map(|(key, value)| (&**key, &**value)).eq(wanted.clone()),
                "{key} has {held:?}, and not {wanted:?}"
            );
        }
        Ok(())
    }

    fn operate(&mut self) -> Result<()> {
        self.settle()?;
        let first_replicas = self.desired.replicas as i64;
        let mut requests = Vec::new();
        let mut read = self.world.server.log.len();
        for number in 0..self.rng.usize(1..=5) {
            requests.push(self.request(number)?);
            for _ in 0..[0, 30, 300, 1500][self.rng.usize(..4)] {
                if self.rng.u8(..10) == 0 {
                    self.world.operator.deliver(
                        Kind::OpsRequest,
                        self.rng.usize(..4),
                        self.rng.bool(),
                        &self.world.server,
                    );
                }
                self.step()?;
                self.follow_spec(&mut read)?;
                if self.rng.u16(..1500) == 0 {
                    let key = &requests[self.rng.usize(..requests.len())];
                    self.world.server.edit(key, |request| request["spec"]["cancel"] = true.into());
                    self.narrate(format!("the user cancels {key}"));
                }
            }
        }
        // The second round comes after every deadline.
        for _ in 0..2 {
            self.world.settle_with(|world, write| {
                let log = &world.server.log;
                for change in
                    log[std::mem::replace(&mut read, log.len())..].iter().filter(|change| change.key == cluster())
                {
                    self.desired = self.desired.with_spec(&change.object["spec"]);
                    self.safety.note(self.desired);
                }
                write.map_or(Ok(()), |write| self.safety.before(world, write)).and_then(|()| self.safety.after(world))
            })?;
            self.world.server.now += SignedDuration::from_secs(400);
        }

        let mut replicas = first_replicas;
        let is_forced = self.world.server.list(Kind::OpsRequest).any(|(_, request)| request["spec"]["force"] == true);
        for key in &requests {
            let request = self.world.server.get(key).context("no request")?;
            let spec = &request["spec"];
            let status = &request["status"];
            ensure!(!status["completionTimestamp"].is_null(), "{key} never ends: {status}");
            ensure!(
                status["phase"] == "Succeed" || status["message"].is_string() || spec["cancel"] == true,
                "{key} gives no reason: {status}"
            );
            ensure!(is_forced || status["phase"] != "Aborted", "{key} was disturbed: {status}");
            let change =
                |direction: &str| spec["horizontalScaling"][0][direction]["replicaChanges"].as_i64().unwrap_or(0);
            let has_changed = !status["clusterGeneration"].is_null() && status["phase"] != "Cancelled";
            replicas += i64::from(has_changed) * (change("scaleOut") - change("scaleIn"));
        }
        ensure!(
            is_forced || self.desired.replicas as i64 == replicas,
            "it should have {replicas} replicas: {:?}",
            self.desired
        );
        let queue =
            self.world.server.get(&cluster()).map(|it| &it["metadata"]["annotations"][annotation::OPS_REQUESTS]);
        ensure!(queue.is_some_and(Value::is_null), "the queue is not empty: {queue:?}");
        if !self.desired.is_stopped {
            if !is_forced {
                self.check_settings(&requests)?;
            }
            // A request that is overtaken leaves its settings, and the status says if they are refused.
            if self
                .world
                .server
                .list(Kind::ComponentParameter)
                .all(|(_, it)| !is_forced || it["status"]["phase"] == "Finished")
            {
                outcome::check_health(&self.world)?;
            }
        }
        outcome::check_fixed_point(&mut self.world)
    }
}

#[test]
fn whatever_the_faults_each_request_takes_effect_once_and_ends() {
    super::seeds::play_some(300, |seed, prints| {
        let mut run = Run::new(seed)?;
        let result = run.operate();
        if prints {
            run.print();
        }
        result
    });
}

/// Returns the request's status, and the Cluster's spec afterwards.
fn ending(shape: Shape, change: impl Fn(&mut Value), spec: Value) -> (Value, Value) {
    let mut world = super::new_world(Desired::plain(shape)).unwrap();
    world.server.edit(&cluster(), |cluster| change(&mut cluster["spec"]));
    world.settle().unwrap();
    let mut request = json!({"apiVersion": "operations.kubeblocks.io/v1alpha1", "kind": "OpsRequest", "metadata": {"name": "r"}, "spec": spec});
    request["spec"]["clusterName"] = "db".into();
    let key = world.apply(&request).unwrap().unwrap();
    world.settle().unwrap();
    (world.server.get(&key).unwrap()["status"].clone(), world.server.get(&cluster()).unwrap()["spec"].clone())
}

#[test]
fn a_request_that_would_remove_other_pods_or_miss_some_shards_is_refused() {
    let offline = |component: &str, pod: &str| json!({"type": "HorizontalScaling", "horizontalScaling": [{"componentName": component, "scaleIn": {"onlineInstancesToOffline": [pod]}}]});
    let flat = |spec: &mut Value| {
        let instances = json!([{"name": "big", "ordinals": {"discrete": [10, 11]}}]);
        json_patch::merge(
            &mut spec["componentSpecs"][0],
            &json!({"flatInstanceOrdinal": true, "instances": instances}),
        );
    };
    let varied = |spec: &mut Value| {
        spec["shardings"][0]["shardTemplates"] =
            json!([{"name": "own", "shards": 2, "serviceVersion": "1.0.0", "annotations": {"a": "b"}}]);
    };
    let upgrade =
        json!({"type": "Upgrade", "upgrade": {"components": [{"componentName": "shard", "serviceVersion": "2.0.0"}]}});
    let fewer = json!({"type": "HorizontalScaling", "horizontalScaling": [{"componentName": "shard", "shards": 1}]});
    for ((status, spec), words) in [
        (ending(Shape::Single, flat, offline("store", "db-store-10")), "and add other pods"),
        (ending(Shape::Sharded, varied, offline("shard", "db-shard-abc-0")), "cannot name single pods"),
        (ending(Shape::Sharded, varied, upgrade), "has its own version"),
        (ending(Shape::Sharded, varied, fewer), "it has only 1"),
    ] {
        assert!(status["phase"] == "Failed" && status["message"].to_string().contains(words), "{status}");
        assert!(status["startTimestamp"].is_null() && !spec.to_string().contains("offlineInstances"), "{spec}");
    }
    let restart = json!({"type": "Restart", "restart": [{"componentName": "shard"}]});
    assert_eq!(ending(Shape::Sharded, varied, restart).0["progress"], "9/9");
}
