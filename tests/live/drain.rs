//! Nodes that are drained.

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, Test, name, uid};
use serde_json::json;

use crate::store;

/// Drains one node of the test's pods. Volumes here are local, so the pods can return only once it is open again.
pub async fn drain(t: &Test, node: &str, cluster: &str) -> Result<()> {
    let selector = format!("--pod-selector=app.kubernetes.io/instance={cluster}");
    let drained = t.kubectl(&["drain", node, &selector, "--delete-emptydir-data", "--timeout=240s"]).await;
    t.kubectl(&["uncordon", node]).await?;
    drained?;
    t.wait_for("Cluster", cluster, 30, |it| it["status"]["phase"] != "Running").await.ok();
    t.wait_running(cluster).await.map(drop)
}

/// Only for [`Live::exclusive`] tests.
pub async fn drain_each_node(t: &Test, cluster: &str) -> Result<()> {
    let before = t.pods(cluster).await?;
    for node in t.list("Node", "").await? {
        drain(t, name(&node), cluster).await?;
    }
    let after = t.pods(cluster).await?;
    ensure!(
        after.len() == before.len() && after.iter().zip(&before).all(|(new, old)| uid(new) != uid(old)),
        "a pod stayed"
    );
    Ok(())
}

mod exclusive {
    use super::*;

    #[test]
    fn a_leader_hands_over_before_it_is_evicted_and_a_lone_pod_blocks_nothing() {
        Live::exclusive().run(async |t| {
            store::install(t).await?;
            let mut component = store::component(t, "store", 2);
            component["podUpdatePolicy"] = "PreferInPlace".into();
            component["resources"]["limits"]["cpu"] = "500m".into();
            t.create(store::cluster("db", &[component, store::component(t, "lone", 1)])).await?;
            t.wait_running("db").await?;
            let budgets = t.list("PodDisruptionBudget", "").await?;
            assert!(budgets.iter().map(name).eq(["db-store-leader", "db-store-members"]));
            let pods = t.list("Pod", "apps.kubeblocks.io/component-name=store").await?;
            assert_ne!(pods[0]["spec"]["nodeName"], pods[1]["spec"]["nodeName"]);

            let grow =
                json!({"verticalScaling": [{"componentName": "store", "limits": {"cpu": "600m", "memory": "64Mi"}}]});
            crate::operations::succeeds(t, "grow", "VerticalScaling", grow).await?;
            for old in &pods {
                let new = t.get("Pod", name(old)).await?;
                let status = new["status"]["containerStatuses"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .find(|it| it["name"] == "store")
                    .unwrap();
                assert_eq!(
                    (uid(&new), &status["resources"]["limits"]["cpu"], &status["restartCount"]),
                    (uid(old), &json!("600m"), &json!(0))
                );
            }

            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "db-store-0"}});
            let path = format!("/api/v1/namespaces/{}/pods/db-store-0/eviction", t.namespace);
            let refusal =
                t.kubectl_with_input(&["create", "--raw", &path, "-f", "-"], &eviction.to_string()).await.unwrap_err();
            assert!(format!("{refusal:#}").contains("disruption budget"), "{refusal:#}");

            store::clear_journal(t).await?;
            drain(t, pods[0]["spec"]["nodeName"].as_str().unwrap(), "db").await?;
            let order = store::entries(t, &["promote", "start db-store"]).await?;
            assert_eq!(order, ["promote db-store-1", "start db-store-0"]);

            let own = json!({"minAvailable": 1, "selector": {"matchLabels": {"app.kubernetes.io/instance": "db"}}});
            t.create(
            json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "own"}, "spec": own}),
        )
        .await?;
            t.wait_gone("PodDisruptionBudget", "db-store-leader").await
        });
    }
}
