//! Topology objects whose logins are in Vault.

use ashlar_api::topology::{EntityId, EntityKind};
use ashlar_planner::{
    Kind,
    broker::Entity,
    external::{Failure, Observation},
    vault::{Vault, VaultSecret},
};
use serde_json::{Value, json};

use crate::scenario::{Scenario, condition, merged, object, text};

const PATH: &str = "secret/data/mq";
const URL: &str = "http://mq.default.svc:15672";

/// The RabbitmqCluster `mq` has its login in Vault. The Secret `way` leads to the same broker.
fn with_broker() -> Scenario {
    let mut s = Scenario::new();
    let metadata = json!({"labels": {"rabbitmq.com/pauseReconciliation": "true"}});
    let spec = json!({"secretBackend": {"vault": {"role": "rabbitmq", "defaultUserPath": PATH}}});
    s.apply(&object(Kind::RabbitmqCluster, "mq", json!({"metadata": metadata, "spec": spec})));
    s.apply(&object(Kind::Service, "mq", json!({"spec": {"ports": [{"name": "management", "port": 15672}]}})));
    let encode = |text: &str| base64::Engine::encode(&base64::prelude::BASE64_STANDARD, text);
    let data = json!({"uri": encode(URL), "username": encode("other"), "password": encode("other")});
    s.apply(&object(Kind::Secret, "way", json!({"data": data})));
    s
}

fn declare(s: &mut Scenario, kind: Kind, name: &str, spec: Value) {
    let spec = merged(json!({"rabbitmqClusterReference": {"name": "mq"}}), spec);
    s.apply(&object(kind, name, json!({"spec": spec})));
    s.settle();
}

fn secret(password: Option<&str>, namespace: &str) -> Observation<Vault> {
    let password = password.map(Into::into);
    Ok(Some(VaultSecret { username: Some("keeper".into()), password, allowed_namespaces: vec![namespace.into()] }))
}

fn sealed() -> Observation<Vault> {
    Err(Failure::Unreachable("it is sealed".into()))
}

/// Lets enough time pass for the next poll.
fn answer(s: &mut Scenario, path: &str, observation: Observation<Vault>) {
    s.world.vault.answers.insert(path.into(), observation);
    s.settle();
}

/// The reason of the first wait, or `Ready`.
#[track_caller]
fn state<'a>(s: &'a Scenario, kind: Kind, name: &str) -> &'a str {
    let object = s.get(kind, name);
    if condition(object, "Ready")["status"] == "True" {
        return "Ready";
    }
    let wait = &object["status"]["waits"][0];
    assert!(!text(&wait["remedy"]).is_empty(), "{object}");
    text(&wait["reason"])
}

fn has_vhost(s: &mut Scenario, name: &str) -> bool {
    s.world.brokers.at(URL).entities.contains_key(&EntityId::vhost(name))
}

#[test]
fn each_fault_in_vault_is_a_wait_that_ends_by_itself() {
    let mut s = with_broker();
    declare(&mut s, Kind::Queue, "q", json!({"name": "q"}));
    for (observation, reason) in [
        (sealed(), "VaultUnreachable"),
        (Err(Failure::Refused("permission denied".into())), "VaultRefused"),
        (Ok(None), "MissingObject"),
        (secret(None, "default"), "MissingKey"),
        (secret(Some("s3cret"), "other"), "NotAllowed"),
    ] {
        assert_eq!(state(&s, Kind::Queue, "q"), "Ready");
        answer(&mut s, PATH, observation);
        assert_eq!(state(&s, Kind::Queue, "q"), reason);
        answer(&mut s, PATH, secret(Some("s3cret"), "default"));
    }
    assert!(s.world.server.log.iter().all(|change| !change.object.to_string().contains("s3cret")));
}

#[test]
fn a_schema_replication_gets_only_a_secret_that_allows_its_namespace_and_follows_it() {
    let mut s = with_broker();
    let path = "secret/data/upstream";
    let held = |s: &mut Scenario| {
        let id = EntityId::new(EntityKind::GlobalParameter, "", "schema_definition_sync_upstream");
        match s.world.brokers.at(URL).entities.get(&id) {
            Some(Entity::Parameter(value)) => value.clone(),
            _ => Value::Null,
        }
    };
    answer(&mut s, path, secret(Some("first"), "other"));
    let spec = json!({"endpoints": "a:5672,b:5672", "secretBackend": {"vault": {"secretPath": path}}});
    declare(&mut s, Kind::SchemaReplication, "copy", spec);
    assert_eq!(state(&s, Kind::SchemaReplication, "copy"), "NotAllowed");
    assert_eq!(held(&mut s), Value::Null);
    for password in ["first", "second"] {
        answer(&mut s, path, secret(Some(password), "default"));
        assert_eq!(
            held(&mut s),
            json!({"username": "keeper", "password": password, "endpoints": ["a:5672", "b:5672"]})
        );
    }
}

#[test]
fn a_deletion_waits_for_vault_unless_the_broker_or_its_secret_is_gone() {
    let mut s = with_broker();
    for name in ["first", "second", "third"] {
        declare(&mut s, Kind::Vhost, name, json!({"name": name}));
    }
    answer(&mut s, PATH, sealed());
    s.delete(Kind::Vhost, "first");
    s.world.restart_operator();
    s.settle();
    assert_eq!(state(&s, Kind::Vhost, "first"), "VaultUnreachable");
    assert!(text(&s.get(Kind::Vhost, "first")["status"]["waits"][0]["remedy"]).contains("remove the finalizer"));
    answer(&mut s, PATH, secret(Some("s3cret"), "*"));
    assert!(s.find(Kind::Vhost, "first").is_none() && !has_vhost(&mut s, "first"));

    answer(&mut s, PATH, Ok(None));
    s.delete(Kind::Vhost, "second");
    s.settle();
    assert!(s.find(Kind::Vhost, "second").is_none() && has_vhost(&mut s, "second"));

    answer(&mut s, PATH, sealed());
    s.delete(Kind::Vhost, "third");
    s.delete(Kind::RabbitmqCluster, "mq");
    s.settle();
    assert!(s.find(Kind::Vhost, "third").is_none() && has_vhost(&mut s, "third"));
}

#[test]
fn an_object_keeps_its_claim_on_a_vhost_while_vault_is_sealed() {
    let mut s = with_broker();
    declare(&mut s, Kind::Vhost, "by-vault", json!({"name": "shared"}));
    answer(&mut s, PATH, sealed());
    let reference = json!({"name": null, "connectionSecret": {"name": "way"}});
    declare(&mut s, Kind::Vhost, "by-secret", json!({"name": "shared", "rabbitmqClusterReference": reference}));
    assert_eq!(state(&s, Kind::Vhost, "by-secret"), "Ready");
    s.delete(Kind::Vhost, "by-secret");
    s.settle();
    assert!(s.find(Kind::Vhost, "by-secret").is_none() && has_vhost(&mut s, "shared"));
}
