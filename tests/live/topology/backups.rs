//! A broker's definitions, backed up and restored under another name.

use ashlar_e2e::Live;
use serde_json::{Value, json};

use super::broker::Broker;
use crate::backup::{self, Store};

#[test]
fn a_brokers_definitions_are_restored_and_its_messages_are_not() {
    Live::concurrent().run(async |t| {
        let mut manifest: Value = serde_saphyr::from_str(include_str!("../../../examples/rabbitmq.yaml"))?;
        manifest["spec"]["componentSpecs"][0]["replicas"] = 2.into();
        t.create(manifest).await?;
        let (store, _) = tokio::try_join!(Store::start(t), t.wait_running("broker"))?;
        store.serve("broker", json!({"method": "definitions"}), None).await?;
        let broker = Broker::of_cluster(t).await?;
        broker.put("users/ann", json!({"password": "hers", "tags": ""})).await?;
        broker.put("permissions/%2F/ann", json!({"configure": ".*", "write": ".*", "read": ".*"})).await?;
        broker.put("policies/%2F/short", json!({"pattern": "^ord", "definition": {"max-length": 900}})).await?;
        broker.put("queues/%2F/orders", json!({"durable": true, "arguments": {"x-queue-type": "quorum"}})).await?;
        let client = broker.client("/").await?;
        let publishing = async {
            for _ in 0..4000 {
                client.publish("", "orders", "old").await?;
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
            anyhow::bail!("the backup does not end")
        };
        tokio::select! {
            taken = backup::take(t, "declared", "broker-rabbitmq", "definitions") => taken?,
            failure = publishing => return failure,
        };
        backup::remove_cluster(t, "broker").await?;

        crate::operations::request(t, "copy", "back", "Restore", json!({"restore": {"backupName": "declared"}}))
            .await?;
        crate::operations::ends(t, "back", "Succeed", "").await?;
        let host = t.host("copy-rabbitmq");
        let password = t.secret("copy-rabbitmq-account-root", "password").await?;
        let copy = Broker { url: format!("http://{host}:15672"), host, login: ["root".into(), password], ..broker };
        copy.wait_held("queues/%2F/orders", |it| it["policy"] == "short" && it["members"][1].is_string()).await?;
        assert_eq!(copy.client_as("ann", "hers", "/").await?.take("orders").await?, None);
        store.empty().await
    });
}
