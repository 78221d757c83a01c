//! Upstream's add-ons under Ashlar, with their own scripts.

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Test, eventually};
use serde_json::json;

use super::{Replicated, VALKEY, component, install_add_on, on_a_bare_sandbox, on_the_cluster};
use crate::backup::{self, Store};
use crate::rabbitmq::{client::Client, management};
use crate::redis::client::Writes;
use crate::{operations, store};

async fn install(t: &Test, add_on: &str) -> Result<()> {
    let values = tempfile::NamedTempFile::new()?;
    std::fs::write(&values, "{image: 'ashlar:test', replicas: 1, engines: [], addOnRoles: true}")?;
    on_the_cluster(t, &format!("install -f {}", values.path().display())).await?.success()?;
    install_add_on(t, add_on).await
}

fn goes_through_its_life(engine: Replicated) {
    on_a_bare_sandbox(async |t| {
        install(t, engine.engine).await?;
        let store = Store::start(t).await?;
        t.create(engine.cluster("db")).await?;
        t.wait_running("db").await?;
        let target = engine.target(t, "db").await?;
        let writes = Writes::default();
        writes.write(&target, 2000).await?;
        engine.switch_over(t).await?;
        engine.scale(t, 3).await?;
        engine.scale(t, 2).await?;
        engine.reconfigure(t, "allkeys-lru").await?;
        writes.check(&target).await?;
        store.serve("db", json!({"method": "datafile"}), None).await?;
        backup::take(t, "full", &format!("db-{}", engine.engine), "datafile").await?;
        backup::remove_cluster(t, "db").await?;
        writes.check(&engine.restore(t, "full", &target).await?).await
    });
}

mod exclusive {
    use super::*;

    #[test]
    #[ignore = "needs ASHLAR_UPSTREAM"]
    fn valkey_is_switched_scaled_reconfigured_and_restored() {
        goes_through_its_life(VALKEY);
    }

    #[test]
    #[ignore = "needs ASHLAR_UPSTREAM"]
    fn redis_is_switched_scaled_reconfigured_and_restored() {
        goes_through_its_life(Replicated { engine: "redis", topology: "replication", version: "8.2.2" });
    }

    #[test]
    #[ignore = "needs ASHLAR_UPSTREAM"]
    fn rabbitmq_finds_its_peers_although_its_account_is_deleted_as_it_boots() {
        on_a_bare_sandbox(async |t| {
            install(t, "rabbitmq").await?;
            let mut brokers = component("rabbitmq", "4.2.1", 3);
            brokers["componentDef"] = "rabbitmq".into();
            brokers["resources"]["limits"]["memory"] = "1Gi".into();
            t.create(store::cluster("db", &[brokers])).await?;
            eventually("a pod", 120, async || t.get("Pod", "db-rabbitmq-0").await).await?;
            let is_booting =
                |pod: &serde_json::Value| pod["status"]["containerStatuses"][0]["state"]["running"].is_object();
            let pod = t.wait_for("Pod", "db-rabbitmq-0", 420, is_booting).await?;
            t.delete("ServiceAccount", pod["spec"]["serviceAccountName"].as_str().context("it has no account")?)
                .await?;
            let wait_nodes = async |count: usize| {
                t.wait_running("db").await?;
                eventually(&format!("{count} nodes"), 120, async || {
                    let nodes = management(t, "db", "nodes").await?;
                    let running =
                        Vec::from_iter(nodes.as_array().into_iter().flatten().map(|node| node["running"] == true));
                    ensure!(running == vec![true; count], "{running:?}");
                    Ok(())
                })
                .await
            };
            wait_nodes(3).await?;
            let client = Client::new(t, "db").await?;
            client.publish(500).await?;
            for replicas in [4, 3] {
                t.set("Cluster", "db", "/spec/componentSpecs/0/replicas", json!(replicas)).await?;
                wait_nodes(replicas).await?;
            }
            operations::reconfigure(t, ["db", "rabbitmq"], &[("channel_max", "4096")], ["Succeed", ""]).await?;
            let setting = ["rabbitmqctl", "eval", "application:get_all_env(rabbit)."];
            assert!(t.exec("db-rabbitmq-0", "rabbitmq", &setting).await?.contains(",4096}"));
            client.read_all_back().await
        });
    }
}
