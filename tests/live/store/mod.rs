//! A user-written engine on busybox, and the journal in which its actions record themselves.

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Test, eventually, is_pod_ready};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub const DEFINITION: &str = include_str!("definition.yaml");

/// Starts the journal and applies the definition.
pub async fn install(t: &Test) -> Result<()> {
    install_as(t, DEFINITION).await
}

pub async fn install_as(t: &Test, definition: &str) -> Result<()> {
    t.apply(&format!("{}---\n{definition}", include_str!("journal.yaml"))).await?;
    t.wait_for("Pod", "journal", 180, is_pod_ready).await.map(drop)
}

pub fn component(t: &Test, name: &str, replicas: u32) -> Value {
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    json!({
        "name": name,
        "componentDef": format!("{}-store", t.namespace),
        "replicas": replicas,
        "resources": {"limits": {"memory": "64Mi"}},
        "volumeClaimTemplates": [{"name": "data", "spec": claim}],
    })
}

pub fn cluster(name: &str, components: &[Value]) -> Value {
    json!({
        "apiVersion": "apps.kubeblocks.io/v1",
        "kind": "Cluster",
        "metadata": {"name": name},
        "spec": {"terminationPolicy": "Delete", "componentSpecs": components},
    })
}

/// Runs the Cluster `db`, whose pods are `db-store-N`, until its first actions are done.
pub async fn start(t: &Test, replicas: u32) -> Result<()> {
    install(t).await?;
    t.create(cluster("db", &[component(t, "store", replicas)])).await?;
    t.wait_running("db").await?;
    wait_entry(t, "provision db-store").await?;
    wait_entry(t, "account reader").await
}

/// The journal's entries that begin with one of `verbs`, oldest first.
pub async fn entries(t: &Test, verbs: &[&str]) -> Result<Vec<String>> {
    let journal = fetch(t, "journal", "journal").await?;
    Ok(journal.lines().filter(|line| verbs.iter().any(|verb| line.starts_with(verb))).map(str::to_owned).collect())
}

pub async fn wait_entry(t: &Test, start: &str) -> Result<()> {
    eventually(&format!("`{start}` in the journal"), 120, async || {
        ensure!(!entries(t, &[start]).await?.is_empty(), "it holds {:?}", entries(t, &[""]).await?);
        Ok(())
    })
    .await
}

pub async fn clear_journal(t: &Test) -> Result<()> {
    in_journal(t, ": >journal").await
}

/// Makes the action that reports `verb` fail, until [`allow`].
pub async fn refuse(t: &Test, verb: &str) -> Result<()> {
    in_journal(t, &format!("touch refuse-{verb}")).await
}

pub async fn allow(t: &Test, verb: &str) -> Result<()> {
    in_journal(t, &format!("rm refuse-{verb}")).await
}

/// Changes what the role probes report, as an election would.
pub async fn promote(t: &Test, pod: &str) -> Result<()> {
    in_journal(t, &format!("echo {pod} >next && mv next primary")).await
}

async fn in_journal(t: &Test, script: &str) -> Result<()> {
    t.exec("journal", "journal", &["sh", "-ec", script]).await.map(drop)
}

/// Waits until the Service leads to this pod, several times in a row.
pub async fn wait_served_by(t: &Test, service: &str, pod: &str) -> Result<()> {
    eventually(&format!("{service} to lead to {pod}"), 90, async || {
        for _ in 0..8 {
            let answer = fetch(t, service, "").await?;
            ensure!(answer.trim() == pod, "it leads to {answer}");
        }
        Ok(())
    })
    .await
}

async fn fetch(t: &Test, service: &str, path: &str) -> Result<String> {
    let connect = TcpStream::connect((t.host(service), 80));
    let mut stream = tokio::time::timeout(std::time::Duration::from_secs(10), connect).await??;
    stream.write_all(format!("GET /{path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    Ok(answer.split_once("\r\n\r\n").context("the answer is not HTTP")?.1.to_owned())
}
