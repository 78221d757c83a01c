use ashlar_api::keys::finalizer;
use ashlar_planner::{Key, Kind};
use ashlar_protocol::pod::AGENT_PATH;
use kube::api::DynamicObject;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::broker::{Before, Broker, Stage};
use super::cluster_operator::is_cluster_operator;
use super::rehearsal::{self, Surroundings};
use super::{guard, handback, handover, obstacles};
use crate::adopt::effects::Effect;

fn typed<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// The object of a kind in `broker.yaml`. `changes` has a merge patch for each kind.
fn object(kind: &str, changes: &Value) -> Value {
    let all = serde_saphyr::from_multiple::<Value>(include_str!("broker.yaml")).unwrap();
    let mut object = all.into_iter().find(|object| object["kind"] == kind).unwrap();
    json_patch::merge(&mut object, changes.get(kind).unwrap_or(&json!({})));
    object
}

fn broker(changes: &Value) -> Broker {
    Broker {
        stateful_set: Some(typed(object("StatefulSet", changes))),
        pods: vec![typed(object("Pod", changes))],
        claims: vec![typed(object("PersistentVolumeClaim", changes))],
        ..Broker::new(Key::new(Kind::RabbitmqCluster, "shop", "mq"), typed(object("RabbitmqCluster", changes)))
    }
}

fn spec(spec: Value) -> Value {
    json!({"RabbitmqCluster": {"spec": spec}})
}

fn before() -> Option<Before> {
    let unchanged = json!({});
    let stateful_set = typed(object("StatefulSet", &unchanged));
    Some(Before { spec: broker(&unchanged).spec.unwrap(), stateful_set, config: None })
}

/// The broker after a takeover.
fn adopted(changes: &Value, members: &[&str]) -> Broker {
    let record = |(ordinal, membership)| json!({"podName": format!("mq-server-{ordinal}"), "membership": membership});
    let set = json!({
        "metadata": {},
        "spec": {"replicas": 1, "selector": {}, "template": {"spec": object("Pod", &json!({}))["spec"]}},
        "status": {"replicas": 1, "instanceStatus": Vec::from_iter(members.iter().enumerate().map(record))},
    });
    Broker { stateful_set: None, instance_set: Some(typed(set)), before: before(), ..broker(changes) }
}

#[track_caller]
fn assert_only(found: &[String], words: &str) {
    assert!(matches!(found, [only] if only.contains(words)), "expected {words:?}, found {found:?}");
}

#[test]
fn each_obstacle_to_a_takeover_is_named() {
    assert_eq!(obstacles::to_takeover(&broker(&json!({})), true), [""; 0]);
    let metadata = |metadata| json!({"RabbitmqCluster": {"metadata": metadata}});
    let set = |spec| json!({"StatefulSet": {"spec": spec}});
    let variable = json!({"containers": [{"name": "rabbitmq", "env": [{"name": "RABBITMQ_NODENAME", "value": "a"}]}]});
    let failure = json!({"type": "ReconcileSuccess", "status": "False", "reason": "TLSError", "message": "no key"});
    for (changes, words) in [
        (metadata(json!({"labels": {"rabbitmq.com/pauseReconciliation": "true"}})), "it is paused"),
        (metadata(json!({"deletionTimestamp": "2026-01-01T00:00:00Z"})), "it is being deleted"),
        (metadata(json!({"generation": 3})), "has not applied its spec"),
        (metadata(json!({"annotations": {"rabbitmq.com/version": "3.9.29"}})), "RabbitMQ 3.9.29"),
        (
            json!({"RabbitmqCluster": {"metadata": {"annotations": null}, "spec": {"image": "r:5/rabbitmq:3.11-alpine"}}}),
            "RabbitMQ 3.11",
        ),
        (json!({"RabbitmqCluster": {"status": {"conditions": [failure]}}}), "(TLSError no key)"),
        (spec(json!({"replicas": 0})), "it is stopped"),
        (spec(json!({"replicas": "one"})), "cannot read it"),
        (spec(json!({"rabbitmq": {"envConfig": "A=1\n export MNESIA_BASE=/data"}})), "RABBITMQ_MNESIA_BASE"),
        (spec(json!({"override": {"statefulSet": {"spec": {"template": {"spec": variable}}}}})), "RABBITMQ_NODENAME"),
        (
            json!({
                "RabbitmqCluster": {"spec": {"replicas": 3, "persistence": {"storage": "0Gi"}}},
                "StatefulSet": {"spec": {"replicas": 3}},
            }),
            "several nodes and no volumes",
        ),
        (set(json!({"replicas": 3})), "Set replicas to 3"),
        (set(json!({"serviceName": "other"})), "serviceName"),
        (set(json!({"selector": {"matchLabels": {"a": "b"}}})), "selector"),
        (json!({"StatefulSet": {"metadata": {"ownerReferences": null}}}), "it has no StatefulSet"),
        (json!({"StatefulSet": {"metadata": {"generation": 2}}}), "has not reached the pod mq-server-0"),
        (json!({"StatefulSet": {"status": {"updateRevision": "b"}}}), "has not reached the pod mq-server-0"),
        (json!({"Pod": {"status": {"conditions": []}}}), "is not ready"),
    ] {
        assert_only(&obstacles::to_takeover(&broker(&changes), true), words);
    }
    let unchanged = || broker(&json!({}));
    assert_only(&obstacles::to_takeover(&Broker { pods: Vec::new(), ..unchanged() }, true), "0 of its 1 pods");
    let namesake = Broker { cluster: Some(Default::default()), ..unchanged() };
    assert_only(&obstacles::to_takeover(&namesake, true), "that name is taken");
}

#[test]
fn after_an_interruption_the_record_shows_a_spec_that_no_operator_has_applied() {
    let resumed = |changes| obstacles::to_takeover(&Broker { before: before(), ..broker(&changes) }, false);
    assert_eq!(resumed(json!({"RabbitmqCluster": {"status": null}})), [""; 0]);
    assert_only(&resumed(spec(json!({"image": "rabbitmq:4.2"}))), "its spec has changed since");
}

#[test]
fn a_broker_is_between_the_operators_from_the_loss_of_its_statefulset_to_ashlars_first_report() {
    let with = |finalizers: &[&str]| broker(&json!({"RabbitmqCluster": {"metadata": {"finalizers": finalizers}}}));
    let (theirs, ours) = (finalizer::CLUSTER_OPERATOR, finalizer::RABBITMQ_CLUSTER);
    let status = json!({"conditions": [{"type": "Ready"}]});
    let reported = json!({"RabbitmqCluster": {"metadata": {"finalizers": [ours]}, "status": status}});
    for (broker, stage) in [
        (with(&[]), Stage::Theirs),
        (Broker { before: before(), ..with(&[theirs]) }, Stage::Theirs),
        (Broker { stateful_set: None, ..with(&[theirs]) }, Stage::Theirs),
        (Broker { stateful_set: None, before: before(), ..with(&[theirs]) }, Stage::Between),
        (Broker { stateful_set: None, ..with(&[ours, theirs]) }, Stage::Between),
        (Broker { stateful_set: None, before: before(), ..with(&[ours]) }, Stage::Between),
        (Broker { stateful_set: None, ..broker(&reported) }, Stage::Ours),
        (Broker { stateful_set: None, ..with(&[]) }, Stage::New),
    ] {
        assert_eq!(broker.stage(), stage, "{:?}", broker.object.metadata.finalizers);
    }
}

#[test]
fn a_spec_that_ashlar_has_not_applied_is_not_given_to_the_cluster_operator() {
    let unready = json!({"Pod": {"status": null}});
    assert_eq!(obstacles::to_handback(&adopted(&unready, &["Member"])), [""; 0]);
    for (changes, members, words) in [
        (spec(json!({"replicas": 3})), &["Member"][..], "number of nodes is changing"),
        (json!({}), &["Member", "Leaving"], "number of nodes is changing"),
        (spec(json!({"image": "rabbitmq:3.13"})), &["Member"], "its spec names rabbitmq:3.13"),
        (spec(json!({"persistence": {"storage": "0"}})), &["Member"], "its spec asks for none"),
        (json!({"RabbitmqCluster": {"status": {"waits": [{"reason": "InvalidSpec"}]}}}), &["Member"], "has refused"),
    ] {
        assert_only(&obstacles::to_handback(&adopted(&changes, members)), words);
    }
    let ephemeral = Broker { claims: Vec::new(), ..adopted(&spec(json!({"persistence": {"storage": "0"}})), &[]) };
    assert_only(&obstacles::to_handback(&ephemeral), "would restart its pods");
}

#[test]
fn the_way_back_restarts_only_for_a_new_spec_or_a_pod_of_ashlars() {
    let with_agent = json!({"Pod": {"spec": {"containers": [{"name": "rabbitmq", "command": [AGENT_PATH, "run"]}]}}});
    let restarts = |changes| obstacles::restarts_on_handback(&adopted(&changes, &[]));
    assert_eq!([json!({}), spec(json!({"replicas": 3})), with_agent].map(restarts), [false, true, true]);
}

fn rehearse(changes: &Value) -> Vec<String> {
    let keyed = |kind| {
        let object = object(kind, changes);
        (ashlar_model::key_of(&object).unwrap(), typed(object))
    };
    let surroundings = Surroundings::from(["PersistentVolumeClaim", "Service", "Secret"].map(keyed));
    let effects = rehearsal::run(&broker(changes), &surroundings, "cluster.local").unwrap();
    effects.into_iter().filter_map(|effect| if let Effect::Harm(line) = effect { Some(line) } else { None }).collect()
}

#[test]
fn the_rehearsal_finds_what_ashlar_would_refuse_or_change() {
    assert_eq!(rehearse(&json!({})), [""; 0]);
    for (changes, words) in [
        (spec(json!({"tls": {"secretName": "absent"}})), "Secret shop/absent"),
        (spec(json!({"unheardOf": true})), "unheardOf"),
        (json!({"Service": {"spec": {"ports": [{"name": "own", "port": 99}]}}}), "it would lose a port"),
        (json!({"Secret": {"data": {"password": "Yw=="}}}), "would change: default_user.conf"),
    ] {
        assert_only(&rehearse(&changes), words);
    }
}

#[test]
fn a_service_passes_to_ashlar_and_back() {
    let broker = broker(&json!({}));
    let [key, _] = broker.services();
    let original: DynamicObject = typed(object("Service", &json!({})));
    let mut service = original.clone();
    handover::edit(&broker, &key, &mut service);
    let once = service.clone();
    handover::edit(&broker, &key, &mut service);
    assert_eq!(service, once);

    let [other, own] = &service.metadata.managed_fields.clone().unwrap()[..] else { panic!("{service:?}") };
    assert_eq!([other, own].map(|entry| entry.manager.as_deref()), [Some("balancer"), Some("ashlar")]);
    let fields = &own.fields_v1.as_ref().unwrap().0;
    assert!(fields["f:spec"]["f:selector"].is_object() && fields["f:metadata"]["f:annotations"].is_null(), "{fields}");

    service.data["spec"]["selector"] = json!({"app.kubernetes.io/instance": "mq"});
    handback::return_part(&broker, &key, &mut service);
    service.metadata.managed_fields = original.metadata.managed_fields.clone();
    assert_eq!(service, original);
}

#[test]
fn the_cluster_operator_is_told_from_its_neighbours() {
    let lease = json!({"metadata": {"namespace": "ops"}, "spec": {"holderIdentity": "mq-operator-5d8f7c-x2b4k_1-2"}});
    for (name, image, is_expected) in [
        ("any", "ghcr.io/rabbitmq/cluster-operator:2", true),
        ("mq-operator", "mirror.example.com/a:1", true),
        ("mq", "mirror.example.com/b:1", false),
        ("any", "example.com/cluster-operator:1", false),
        ("any", "example.com/rabbitmq-cluster-operator/topology-operator:1", false),
    ] {
        let container = json!({"name": "a", "image": image, "env": [{"name": "OPERATOR_NAMESPACE"}]});
        let spec = json!({"selector": {}, "template": {"spec": {"containers": [container]}}});
        let deployment = json!({"metadata": {"name": name, "namespace": "ops"}, "spec": spec});
        assert_eq!(is_cluster_operator(&typed(deployment), &[typed(lease.clone())]), is_expected, "{name} {image}");
    }
}

#[test]
fn the_guard_names_the_cluster_operators_account() {
    let manifests = guard::manifests(&["system:serviceaccount:ops:mq".to_owned()].into()).unwrap();
    let validations = manifests[0].body["spec"]["validations"].to_string();
    assert!(validations.contains(r#"in [\"system:serviceaccount:ops:mq\"]"#), "{validations}");
}
