//! Databases and DatabaseUsers, and what they ask of a Cluster: images, a pooler and access.

use ashlar_model::JournalEntry;
use ashlar_planner::Kind;
use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::built_in;
use crate::scenario::{Scenario, condition, key, merged, object, text};

fn with_postgresql() -> Scenario {
    let mut s = built_in::installed();
    s.apply_yaml(include_str!("../../../examples/postgresql.yaml"));
    s.expect_running("pg");
    s
}

fn login(kind: Kind, name: &str, spec: Value) -> Value {
    object(kind, name, json!({"spec": merged(json!({"clusterRef": {"name": "pg"}}), spec)}))
}

fn image(s: &Scenario) -> &str {
    text(&s.get(Kind::Pod, "pg-postgresql-0")["spec"]["containers"][0]["image"])
}

#[test]
fn a_database_waits_for_its_cluster_and_only_its_policy_drops_it() {
    let mut s = built_in::installed();
    s.apply(&login(Kind::Database, "kept", json!({"rotation": {}})));
    s.apply(&login(Kind::Database, "dropped", json!({"deletionPolicy": "Delete"})));
    s.settle();
    assert_eq!(condition(s.get(Kind::Database, "kept"), "Ready")["reason"], "MissingObject");
    s.apply_yaml(include_str!("../../../examples/postgresql.yaml"));
    s.expect_running("pg");
    let first = s.password("kept-credentials");
    s.patch(Kind::Database, "kept", json!({"spec": {"rotation": {"revision": 1}}}));
    s.step("The user rotates a password");
    assert_ne!(s.password("kept-credentials"), first);
    s.delete(Kind::Database, "kept");
    s.delete(Kind::Database, "dropped");
    s.step("The user deletes both");
    assert!(s.names(Kind::Database).is_empty());
    assert_snapshot!(s.transcript);
}

#[test]
fn a_mistake_is_named_and_gets_no_secret() {
    let mut s = with_postgresql();
    s.apply(&login(Kind::Database, "shop", json!({})));
    s.apply(&object(Kind::Secret, "mine", json!({"stringData": {"a": "b"}})));
    s.settle();
    for (index, (kind, spec, words)) in [
        (Kind::Database, json!({"name": "shop"}), "belongs to Database"),
        (Kind::Database, json!({"name": "template1"}), "reserved"),
        (Kind::Database, json!({"owner": "kbadmin"}), "reserved"),
        (Kind::Database, json!({"name": "x".repeat(64)}), "longer than 63"),
        (Kind::Database, json!({"pooled": true}), "no pooler"),
        (Kind::Database, json!({"pooled": true, "limits": {"connections": 5}}), "could use up"),
        (Kind::Database, json!({"secretName": "mine"}), "exists already"),
        (Kind::Database, json!({"rotation": {"interval": "soon"}}), "soon"),
        (Kind::Database, json!({"limits": {"queriesPerHour": 5}}), "which has no"),
        (Kind::Database, json!({"passwordSecretRef": {"name": "mine"}}), "password"),
        (Kind::DatabaseUser, json!({"name": "shop__2"}), "reserved"),
        (Kind::DatabaseUser, json!({"acl": {"keys": ["*"]}}), "which has no"),
        (Kind::DatabaseUser, json!({"access": [{"database": "typo", "level": "Owner"}]}), "does not exist"),
        (Kind::DatabaseUser, json!({"clientCertificate": true}), "TLS"),
    ]
    .into_iter()
    .enumerate()
    {
        let name = format!("case-{index}");
        s.apply(&login(kind, &name, spec.clone()));
        s.settle();
        let status = &s.get(kind, &name)["status"];
        assert!(text(&status["waits"][0]["message"]).contains(words), "{spec}: {status:#}");
        assert!(s.find(Kind::Secret, &format!("{name}-credentials")).is_none(), "{spec}");
    }
}

#[test]
fn a_secret_keeps_its_database_and_moves_with_its_name() {
    let mut s = with_postgresql();
    let access = ["staging", "production"].map(|name| {
        s.apply(&login(Kind::Database, name, json!({})));
        json!({"database": name, "level": "ReadWrite"})
    });
    s.apply(&login(Kind::DatabaseUser, "app", json!({"access": access})));
    s.settle();
    s.patch(Kind::DatabaseUser, "app", json!({"spec": {"secretName": "other"}}));
    s.settle();
    assert!(s.find(Kind::Secret, "app-credentials").is_none());
    let before = s.get(Kind::Secret, "other")["data"].clone();
    s.delete(Kind::Database, "staging");
    s.settle();
    assert_eq!(s.get(Kind::Secret, "other")["data"], before);
}

#[test]
fn mysql_gets_no_database_that_its_backups_would_fail_on() {
    let mut s = built_in::installed();
    s.apply_yaml(include_str!("../../../examples/mysql.yaml"));
    s.apply(&login(Kind::Database, "shop", json!({"name": "ada's", "clusterRef": {"name": "my"}})));
    s.settle();
    assert!(text(&s.get(Kind::Database, "shop")["status"]["waits"][0]["message"]).contains("cannot hold '"));
}

#[test]
fn another_namespace_gets_a_database_only_while_the_cluster_allows_it() {
    let mut s = with_postgresql();
    let mut manifest =
        login(Kind::Database, "shop", json!({"clusterRef": {"namespace": "default"}, "deletionPolicy": "Delete"}));
    manifest["metadata"]["namespace"] = "web".into();
    s.apply(&manifest);
    let own = ashlar_planner::Key { namespace: "web".into(), ..key(Kind::Database, "shop") };
    let reason = |s: &mut Scenario| {
        s.settle();
        condition(s.world.server.get(&own).unwrap(), "Ready")["reason"].clone()
    };
    assert_eq!(reason(&mut s), "NotAllowed");
    s.patch(Kind::Cluster, "pg", json!({"spec": {"databaseNamespaces": ["web"]}}));
    assert_eq!(reason(&mut s), "Applied");
    s.patch(Kind::Cluster, "pg", json!({"spec": {"databaseNamespaces": null}}));
    assert_eq!(reason(&mut s), "NotAllowed");
    s.world.server.delete(&own).unwrap();
    s.step("The object of a namespace that is no longer allowed is deleted");
    assert!(s.transcript.contains("declare shop (Lock)") && !s.transcript.contains("(Drop)"), "{}", s.transcript);
}

#[test]
fn an_extension_changes_the_image_for_good_and_the_primary_gets_it_last() {
    let mut s = with_postgresql();
    s.apply(&login(Kind::Database, "shop", json!({"extensions": ["vector", "hstore"]})));
    s.step("A Database asks for pgvector");
    assert_eq!(image(&s), "ghcr.io/cloudnative-pg/postgresql:18.4-standard-bookworm");
    assert_snapshot!(s.transcript);
    let pods = s.uids(Kind::Pod);
    s.delete(Kind::Database, "shop");
    s.expect_running("pg");
    assert_eq!(s.uids(Kind::Pod), pods);
}

#[test]
fn any_patch_release_of_a_series_runs() {
    let mut s = with_postgresql();
    s.change("pg", "serviceVersion", json!("18.9"));
    s.expect_running("pg");
    assert_eq!(image(&s), "docker.io/library/postgres:18.9-bookworm");
}

#[test]
fn the_poolers_are_drained_before_a_switchover() {
    let mut s = built_in::installed();
    s.apply_yaml(include_str!("../../../examples/application.yaml"));
    s.expect_running("apps");
    s.change("apps", "env", json!([{"name": "A", "value": "b"}]));
    s.world.journal.clear();
    s.expect_running("apps");
    let calls = Vec::from_iter(s.world.journal.iter().filter_map(|entry| match entry {
        JournalEntry::Called { action, pod, .. } if action == "drain" => Some(pod.name.as_str()),
        _ => None,
    }));
    assert_eq!(calls, ["apps-pooler-0", "apps-pooler-1"]);
}

#[test]
fn only_a_cluster_of_the_newer_revision_requires_tls_by_default() {
    for (definition, expected) in [("postgresql-18-1.0.0", Value::Null), ("postgresql-18-1.1.0", json!(true))] {
        let mut s = built_in::installed();
        s.apply_yaml(include_str!("../../../examples/postgresql.yaml"));
        for (field, value) in
            [("componentDef", json!(definition)), ("tls", json!(true)), ("issuer", json!({"name": "KubeBlocks"}))]
        {
            s.change("pg", field, value);
        }
        s.expect_running("pg");
        assert_eq!(s.get(Kind::InstanceSet, "pg-postgresql")["spec"]["agent"]["access"]["requireTLS"], expected);
    }
}
