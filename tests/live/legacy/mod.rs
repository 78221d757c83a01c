//! The manifests of KubeBlocks 0.8 and 0.9, through kubectl and the real API server.

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, Test, uid};
use serde_json::json;

use crate::operations::ends;

const CLUSTER: &str = include_str!("cluster.yaml");

async fn apply(t: &Test, manifest: &str) -> Result<()> {
    t.kubectl_with_input(&["apply", "-f", "-"], manifest).await.map(drop)
}

/// Logs in with nothing but the Secret, through the Service that it names.
async fn log_in(t: &Test) -> Result<()> {
    let secret = async |key| t.secret("old-conn-credential", key).await;
    let [user, password, endpoint] = [secret("username").await?, secret("password").await?, secret("endpoint").await?];
    let url = format!("postgresql://{user}:{password}@{endpoint}/postgres");
    let answer =
        t.exec("old-postgresql-0", "postgresql", &["psql", &url, "-Atc", "select pg_is_in_recovery()"]).await?;
    ensure!(answer.trim() == "f", "{answer}");
    Ok(())
}

async fn request(t: &Test, name: &str, spec: serde_json::Value) -> Result<()> {
    let request = json!({"apiVersion": "apps.kubeblocks.io/v1alpha1", "kind": "OpsRequest", "metadata": {"name": name}, "spec": spec});
    apply(t, &request.to_string()).await?;
    let old = format!("legacyopsrequest/{name}");
    t.kubectl(&["wait", &old, "--for=jsonpath={.status.phase}=Succeed", "--timeout=300s"]).await?;
    ends(t, name, "Succeed", "").await.map(drop)
}

#[test]
fn an_old_cluster_takes_old_requests_and_is_converted_without_a_restart() {
    Live::concurrent().run(async |t| {
        apply(t, CLUSTER).await?;
        t.wait_running("old").await?;
        log_in(t).await?;

        let scaling = json!([{"componentName": "postgresql", "replicas": 2}]);
        request(t, "grow", json!({"clusterRef": "old", "type": "HorizontalScaling", "horizontalScaling": scaling}))
            .await?;
        let switchover = json!([{"componentName": "postgresql", "instanceName": "old-postgresql-1"}]);
        request(t, "move", json!({"clusterRef": "old", "type": "Switchover", "switchover": switchover})).await?;
        let listed = t.kubectl(&["get", "opsrequests,clusters", "-o", "jsonpath={.items[*].apiVersion}"]).await?;
        ensure!(!listed.contains("apps.kubeblocks.io/v1alpha1"), "{listed}");

        t.wait_running("old").await?;
        let pods = t.pods("old").await?;
        let mut convert = std::process::Command::new(crate::ASHLAR);
        convert.args(["convert", "-f", "-"]);
        let converted = t.run(convert, &CLUSTER.replace("replicas: 1", "replicas: 2")).await?;
        apply(t, &converted.success()?).await?;
        let cluster = t.wait_running("old").await?;
        ensure!(cluster["spec"]["clusterDefinitionRef"].is_null(), "{cluster}");
        ensure!(t.pods("old").await?.iter().map(uid).eq(pods.iter().map(uid)), "a pod was replaced");
        log_in(t).await?;

        t.patch("Cluster", "old", json!({"spec": {"terminationPolicy": "Delete"}})).await?;
        t.delete("Cluster", "old").await?;
        t.wait_gone("Cluster", "old").await?;
        t.wait_gone("OpsRequest", "move").await?;
        t.wait_gone("ServiceAccount", "kb-old").await
    });
}
