//! What holds for all examples, in any order and with any part missing. The seeds are fixed.
//!
//! [`Scenario::settle`] checks two more properties, here as everywhere: that each write is permitted, and that no
//! Cluster or Component is ever unready without a wait.

use std::collections::BTreeMap;

use ashlar_api::names;
use ashlar_model::JournalEntry;
use ashlar_planner::{Key, Kind};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::built_in::{self, DEFINITIONS, EXAMPLES};
use crate::scenario::{Scenario, condition, items, text};

/// Gives a Cluster the same UID in every world, since the names of its shards derive from that.
fn apply(s: &mut Scenario, manifest: &Value) {
    if let Some(key) = s.world.apply(manifest).unwrap().filter(|key| key.kind == Kind::Cluster) {
        s.world.server.edit(&key, |cluster| cluster["metadata"]["uid"] = format!("uid-of-{}", key.name).into());
    }
}

fn with_examples() -> Scenario {
    let mut s = built_in::installed();
    for manifest in EXAMPLES.iter() {
        apply(&mut s, manifest);
    }
    s
}

/// Every object, without what is random or depends on time.
fn outcome(s: &Scenario) -> BTreeMap<Key, Value> {
    let essence = |(key, object): (&Key, &Value)| {
        let content = match key.kind {
            Kind::Secret => json!(object["data"].as_object().map(|data| Vec::from_iter(data.keys()))),
            // The operator creates a RabbitmqCluster's Cluster, so that UID cannot be set beforehand.
            Kind::BackupPolicy => json!(object["spec"].to_string().replace(&s.uid(Kind::Cluster, "events"), "")),
            _ => json!([object["spec"], object["data"], object["rules"], object["subjects"]]),
        };
        let status = &object["status"];
        let reasons = Vec::from_iter(items(&status["waits"]).map(|wait| &wait["reason"]));
        let owner = &object["metadata"]["ownerReferences"][0]["name"];
        (key.clone(), json!([content, owner, status["phase"], condition(object, "Ready")["status"], reasons]))
    };
    s.world.server.all().filter(|(key, _)| key.name != names::CONCURRENT_UPDATES).map(essence).collect()
}

#[test]
fn a_new_operator_changes_nothing_in_a_settled_world() {
    let mut s = with_examples();
    s.apply_yaml(built_in::DEFAULT_REPOSITORY);
    s.settle();
    for (key, cluster) in s.world.server.list(Kind::Cluster) {
        assert_eq!(cluster["status"]["phase"], "Running", "{key}: {:#}", cluster["status"]);
    }
    let changes = s.world.server.log.len();
    let steps = s.world.journal.len();
    let before = outcome(&s);

    s.world.restart_operator();
    s.settle();
    // A running archive is reported as waiting until the new operator has heard from its worker.
    let changed = s.world.server.log[changes..].iter().map(|change| &change.key);
    let changed = Vec::from_iter(changed.filter(|key| key.kind != Kind::Backup));
    assert!(outcome(&s) == before);
    // A declaration ends with its connection, so each operator sends it again.
    let mut new_steps =
        s.world.journal[steps..].iter().filter(|step| !matches!(step, JournalEntry::DeclaredLogin { .. }));
    assert!(changed.is_empty() && new_steps.next().is_none(), "{changed:?} {:?}", &s.world.journal[steps..]);
}

#[test]
fn the_order_of_the_manifests_does_not_matter() {
    let mut s = with_examples();
    s.settle();
    let expected = outcome(&s);
    for seed in 0..4 {
        let mut rng = Rng::with_seed(seed);
        // The definitions arrive together, because a Cluster keeps the versions that it has once chosen among them.
        let mut definitions = DEFINITIONS.clone();
        rng.shuffle(&mut definitions);
        let mut batches = Vec::from_iter(EXAMPLES.chunks(1).chain([&definitions[..]]));
        rng.shuffle(&mut batches);

        let mut s = Scenario::new();
        for batch in batches {
            for manifest in batch {
                apply(&mut s, manifest);
            }
            if rng.bool() {
                s.settle();
            }
        }
        s.settle();
        let actual = outcome(&s);
        for key in expected.keys().chain(actual.keys()) {
            assert_eq!(json!(actual.get(key)).to_string(), json!(expected.get(key)).to_string(), "seed {seed}: {key}");
        }
    }
}

#[test]
fn whatever_is_not_ready_has_a_wait() {
    let mut unready = 0;
    for seed in 0..8 {
        let mut rng = Rng::with_seed(seed);
        let mut s = Scenario::new();
        for manifest in DEFINITIONS.iter().chain(EXAMPLES.iter()) {
            if rng.u8(..8) != 0 {
                s.apply(manifest);
            }
        }
        match seed % 4 {
            0 => s.world.crashes = |_, pod| text(&pod["metadata"]["name"]).ends_with("-1"),
            1 => _ = s.world.server.full_namespaces.insert("default".into()),
            2 => s.refuse("accountProvision"),
            _ => {}
        }
        s.settle();
        for (key, object) in s.world.server.all() {
            let status = &object["status"];
            let is_ready = match key.kind {
                Kind::Cluster | Kind::Component => status["phase"] == "Running",
                Kind::InstanceSet => status["readyReplicas"] == object["spec"]["replicas"],
                kind if kind.is_topology() => condition(object, "Ready")["status"] == "True",
                _ => continue,
            };
            if !is_ready {
                unready += 1;
                assert!(!text(&status["waits"][0]["message"]).is_empty(), "seed {seed}: {key} has no wait: {status:#}");
            }
        }
    }
    assert!(unready > 40, "only {unready} objects were not ready");
}

#[test]
fn deleting_the_examples_leaves_nothing_behind() {
    let mut s = with_examples();
    s.settle();
    let mut keys = Vec::from_iter(EXAMPLES.iter().filter_map(ashlar_model::key_of));
    for key in keys.iter().filter(|key| key.kind == Kind::Cluster) {
        s.set(Kind::Cluster, &key.name, "/spec/terminationPolicy", json!("WipeOut"));
    }
    let mut rng = Rng::with_seed(0);
    rng.shuffle(&mut keys);
    for key in keys {
        // A Permission goes with its User.
        if s.find(key.kind, &key.name).is_some() {
            s.delete(key.kind, &key.name);
        }
        if rng.bool() {
            s.settle();
        }
    }
    s.settle();
    let left = Vec::from_iter(s.world.server.all().map(|(key, _)| key).filter(|key| key.namespace == "default"));
    assert!(left.is_empty(), "{left:?}");
}
