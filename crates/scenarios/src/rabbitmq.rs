//! The controllers of what is declared in a RabbitMQ broker.

use insta::assert_snapshot;

use crate::built_in;
use crate::scenario::{condition, parse};

#[test]
fn a_topology_waits_for_its_broker_and_is_removed_from_it() {
    let topology = parse(include_str!("../../../examples/rabbitmq-topology.yaml"));
    let keys = Vec::from_iter(topology.iter().filter_map(ashlar_model::key_of).filter(|key| key.kind.is_topology()));
    let mut s = built_in::installed();
    for manifest in &topology {
        s.apply(manifest);
    }
    s.settle();
    for key in &keys {
        assert_eq!(condition(s.get(key.kind, &key.name), "Ready")["status"], "False", "{key}");
    }

    s.apply_yaml(include_str!("../../../examples/rabbitmq.yaml"));
    s.step("The user creates the broker after its topology");
    for key in &keys {
        assert_eq!(condition(s.get(key.kind, &key.name), "Ready")["status"], "True", "{key}");
        s.delete(key.kind, &key.name);
    }
    s.step("The user deletes the topology");
    assert!(keys.iter().all(|key| s.find(key.kind, &key.name).is_none()));
    assert_snapshot!(s.transcript);
}
