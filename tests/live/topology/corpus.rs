//! The examples of RabbitMQ's own operator, in any order.

use std::fs;

use anyhow::{Context, Result};
use ashlar_e2e::{Live, name, shared};
use serde_json::{Value, json};

use super::foreign;

/// What keeps an example from becoming Ready: a placeholder, Vault, or something that no example declares.
const WAITING: [(&str, &str, &str, &str); 7] = [
    ("Exchange", "direct", "MissingObject", "/test-vhost"),
    ("Exchange", "fanout", "MissingObject", "/test-vhost"),
    ("Federation", "federation-example", "MissingKey", "uri"),
    ("Permission", "testuser-permission", "MissingObject", "test-user"),
    ("Queue", "non-operator-qq-example", "BrokerUnreachable", "my.rabbit"),
    ("Queue", "queue-a", "VaultUnreachable", "VAULT_ADDR"),
    ("Queue", "queue-c", "VaultUnreachable", "VAULT_ADDR"),
];

/// Some examples use the same names, and are given their own here.
fn examples() -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for folder in fs::read_dir(shared("corpus/rabbitmq/examples"))? {
        for file in fs::read_dir(folder?.path())? {
            let path = file?.path();
            let text = fs::read_to_string(&path)?;
            let text = match path.to_string_lossy() {
                path if path.contains("non-operator") => text.replace("qq-example", "non-operator-qq-example"),
                path if path.contains("passwordless") => {
                    text.replace("import-user-sample", "passwordless").replace("credentials-secret", "passwordless")
                }
                path if path.contains("PreDefined") => text.replace("credentials-secret", "predefined"),
                _ => text,
            };
            objects.extend(serde_saphyr::from_multiple::<Value>(&text)?);
        }
    }
    objects.sort_by_key(Value::to_string);
    Ok(objects)
}

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn topology_examples_become_ready_in_any_order_or_say_why() {
    Live::concurrent().run(async |t| {
        let broker = foreign::start(t).await?;
        let mut objects = examples()?;
        objects.extend(
            ["test", "sample", "example-rabbit"]
                .map(|name| json!({"kind": "RabbitmqCluster", "metadata": {"name": name}, "spec": {}})),
        );
        fastrand::Rng::with_seed(5).shuffle(&mut objects);
        for object in &objects {
            match object["kind"].as_str().context("no kind")? {
                "RabbitmqCluster" => {
                    let vault = json!({"spec": {"secretBackend": object["spec"]["secretBackend"]}});
                    foreign::describe(t, name(object), vault).await?
                }
                _ => t.apply(&object.to_string()).await?,
            }
        }
        let mut ready = 0;
        for (kind, object) in objects
            .iter()
            .filter_map(|it| Some((ashlar_e2e::TOPOLOGY_KINDS.into_iter().find(|kind| it["kind"] == *kind)?, it)))
        {
            match WAITING.iter().find(|waiting| (waiting.0, waiting.1) == (kind, name(object))) {
                Some((_, name, reason, words)) => _ = broker.waiting(kind, name, reason, words).await?,
                None => ready += broker.ready(kind, name(object)).await.map(|_| 1)?,
            }
        }
        println!("{ready} examples are Ready, and {} say why not", WAITING.len());
        assert!(ready >= 20);
        Ok(())
    });
}
