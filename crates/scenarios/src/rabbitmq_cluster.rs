//! The controller of RabbitmqClusters.

use ashlar_planner::Kind;
use serde_json::{Value, json};

use crate::built_in;
use crate::scenario::{Scenario, condition, items, merged, object, parse, text};

const KIND: Kind = Kind::RabbitmqCluster;

fn manifest(patch: Value) -> Value {
    merged(parse(include_str!("../../../examples/rabbitmq-cluster.yaml")).remove(0), patch)
}

fn running(spec: Value) -> Scenario {
    let mut s = built_in::installed();
    s.apply(&manifest(json!({"spec": spec})));
    s.expect_running("events");
    s
}

fn said<'a>(s: &'a Scenario, name: &str, field: &str) -> &'a str {
    text(&condition(s.get(KIND, "events"), name)[field])
}

#[test]
fn its_objects_have_the_names_that_applications_know_and_go_with_it() {
    let mut s = running(json!({"rabbitmq": {"additionalConfig": "default_user = ann\ndefault_pass = hers\n"}}));
    assert_eq!(s.names(Kind::Service), ["events", "events-nodes"]);
    assert_eq!(s.names(Kind::PersistentVolumeClaim)[0], "persistence-events-server-0");
    let pod = s.get(Kind::Pod, "events-server-2");
    assert_eq!(pod["spec"]["subdomain"], "events-nodes");
    assert_eq!(pod["metadata"]["labels"]["app.kubernetes.io/component"], "rabbitmq");
    let ports = Vec::from_iter(items(&s.get(Kind::Service, "events")["spec"]["ports"]).map(|port| text(&port["name"])));
    assert_eq!(ports, ["amqp", "management", "prometheus", "mqtt"]);
    assert_eq!(s.password("events-default-user"), "hers");
    for (kind, name) in [(Kind::ConfigMap, "events-server-conf"), (Kind::Cluster, "events")] {
        assert!(!s.get(kind, name).to_string().contains("hers"), "the password is in the {kind}");
    }
    for name in ["Ready", "AllReplicasReady", "ClusterAvailable", "NoWarnings", "ReconcileSuccess"] {
        assert_eq!(said(&s, name, "status"), "True", "{name}");
    }
    s.delete(KIND, "events");
    s.settle();
    s.assert_nothing_left("events");
}

#[test]
fn deleting_its_cluster_or_its_cookie_restarts_nothing() {
    let mut s = running(json!({}));
    let before = (s.uids(Kind::Pod), s.uids(Kind::Service), s.uids(Kind::PersistentVolumeClaim));
    let cookie = s.get(Kind::Secret, "events-erlang-cookie")["data"].clone();
    s.delete(Kind::Cluster, "events");
    s.delete(Kind::Secret, "events-erlang-cookie");
    s.expect_running("events");
    assert_eq!((s.uids(Kind::Pod), s.uids(Kind::Service), s.uids(Kind::PersistentVolumeClaim)), before);
    assert_eq!(s.get(Kind::Secret, "events-erlang-cookie")["data"], cookie);
}

#[test]
fn a_new_cluster_keeps_the_replicas_and_the_restart_of_the_deleted_one() {
    let mut s = running(json!({}));
    s.change("events", "annotations", json!({"kubeblocks.io/restart": "2026-01-01T00:00:00Z"}));
    s.expect_running("events");
    let pods = s.uids(Kind::Pod);
    s.delete(Kind::Cluster, "events");
    s.expect_running("events");
    assert_eq!(s.uids(Kind::Pod), pods);

    s.patch(KIND, "events", json!({"spec": {"replicas": 0}}));
    s.settle();
    s.delete(Kind::Cluster, "events");
    s.settle();
    s.patch(KIND, "events", json!({"spec": {"replicas": 3, "image": "rabbitmq:4.1.6"}}));
    s.settle();
    assert_eq!(s.names(Kind::PersistentVolumeClaim).len(), 3);
}

#[test]
fn data_is_put_on_no_volume_that_is_lost_or_empty() {
    let mut s = running(json!({"replicas": 1, "persistence": {"storage": "0"}}));
    let pods = s.uids(Kind::Pod);
    s.patch(KIND, "events", json!({"spec": {"persistence": {"storage": "1Gi"}}}));
    s.settle();
    assert!(said(&s, "Ready", "message").contains("from 0") && s.uids(Kind::Pod) == pods);

    let mount = json!({"name": "rabbitmq", "volumeMounts": [{"name": "a", "mountPath": "/var/lib/rabbitmq/mnesia"}]});
    for (spec, words) in [
        (json!({"rabbitmq": {"envConfig": "STREAM_DIR=/var/lib/rabbitmq/streams"}}), "is on no PVC"),
        (json!({"override": {"statefulSet": {"spec": {"template": {"spec": {"containers": [mount]}}}}}}), "volume a"),
    ] {
        let mut s = built_in::installed();
        s.apply(&manifest(json!({"spec": spec})));
        s.settle();
        assert!(said(&s, "Ready", "message").contains(words), "{}", said(&s, "Ready", "message"));
        assert!(s.names(Kind::Pod).is_empty());
    }
}

#[test]
fn a_retention_that_comes_with_the_deletion_keeps_the_volumes() {
    let mut s = running(json!({}));
    let policy = json!({"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain"}});
    s.patch(KIND, "events", json!({"spec": {"override": {"statefulSet": {"spec": policy}}}}));
    s.delete(KIND, "events");
    s.settle();
    assert_eq!((s.names(KIND).len(), s.names(Kind::PersistentVolumeClaim).len()), (0, 3));
}

#[test]
fn a_spec_that_cannot_work_is_named_and_changes_no_pod() {
    let pod = |spec: Value| json!({"override": {"statefulSet": {"spec": {"template": {"spec": spec}}}}});
    let mount = |mount: Value| pod(json!({"containers": [{"name": "rabbitmq", "volumeMounts": [mount]}]}));
    let data = "/var/lib/rabbitmq/mnesia";
    let refused = "InvalidConfiguration";
    for (spec, reason, words) in [
        (mount(json!({"name": "persistence", "mountPath": data, "subPath": "data"})), refused, "the data is there"),
        (mount(json!({"name": "other", "mountPath": format!("{data}/a")})), refused, "the data is there"),
        (json!({"rabbitmq": {"envConfig": format!("RABBITMQ_QUORUM_DIR={data}/q")}}), refused, "would start empty"),
        (json!({"rabbitmq": {"advancedConfig": "[{ra, [{wal_data_dir, \"/w\"}]}]."}}), refused, "wal_data_dir"),
        (json!({"rabbitmq": {"additionalConfig": "a = 1\nsecret\n"}}), refused, "line 2"),
        (json!({"rabbitmq": {"envConfig": "A=$(id)"}}), refused, "substitution"),
        (json!({"rabbitmq": {"envConfig": "export RABBITMQ_MNESIA_DIR=/a"}}), refused, "MNESIA_DIR"),
        (json!({"rabbitmq": {"additionalPlugins": ["a, b"]}}), refused, "not the name of a plugin"),
        (json!({"image": "rabbitmq:3.9.7"}), refused, "3.9.7"),
        (json!({"image": "rabbitmq:3.13.7"}), refused, "cannot go from version 4.2.5"),
        (json!({"persistence": {"storage": "0"}}), refused, "to 0"),
        (json!({"tls": {"secretName": "absent"}}), "TLSError", "absent"),
        (pod(json!({"hostPID": true})), refused, "may not"),
    ] {
        let mut s = running(json!({}));
        let pods = s.uids(Kind::Pod);
        s.patch(KIND, "events", json!({"spec": spec}));
        s.settle();
        assert_eq!(said(&s, "ReconcileSuccess", "reason"), reason, "{spec}");
        assert!(said(&s, "Ready", "message").contains(words), "{}", said(&s, "Ready", "message"));
        assert_eq!(s.uids(Kind::Pod), pods, "{spec}");
    }
}

#[test]
fn fields_without_an_effect_are_named() {
    let set = json!({"serviceName": "other", "template": {"spec": {"initContainers": [{"name": "setup-container"}]}}});
    let config = json!({"additionalConfig": "cluster_formation.node_cleanup.only_log_warning = false"});
    let s = running(json!({"delayStartSeconds": 5, "rabbitmq": config, "override": {"statefulSet": {"spec": set}}}));
    for field in ["delayStartSeconds", "node_cleanup", "serviceName", "setup-container"] {
        assert!(said(&s, "FieldsIgnored", "message").contains(field), "{field}");
    }
    assert!(!s.get(Kind::ConfigMap, "events-server-conf").to_string().contains("node_cleanup"));
}

#[test]
fn a_broker_of_the_other_operator_and_a_cluster_of_the_same_name_are_left_alone() {
    let mut s = built_in::installed();
    s.apply(&manifest(json!({"metadata": {"finalizers": ["deletion.finalizers.rabbitmqclusters.rabbitmq.com"]}})));
    s.apply_yaml(include_str!("../../../examples/rabbitmq.yaml"));
    s.expect_running("broker");
    let pods = s.uids(Kind::Pod);
    s.apply(&object(KIND, "broker", json!({})));
    s.settle();
    let reason = |s: &Scenario, name| s.get(KIND, name)["status"]["waits"][0]["reason"].clone();
    assert_eq!([reason(&s, "events"), reason(&s, "broker")], ["NotAdopted", "NameTaken"]);
    s.delete(KIND, "broker");
    s.expect_running("broker");
    assert_eq!((s.names(Kind::Cluster), s.uids(Kind::Pod)), (vec!["broker"], pods));
}
