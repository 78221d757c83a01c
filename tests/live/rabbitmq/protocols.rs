//! MQTT, STOMP and streams, with Python's clients.

use std::process::Command;

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, Test, eventually, repository, uid};
use serde_json::json;

pub const PLUGINS: [&str; 3] = ["rabbitmq_mqtt", "rabbitmq_stomp", "rabbitmq_stream"];
const CLIENTS: [&str; 3] = ["paho-mqtt==2.2.0", "stomp.py==9.0.0", "rstream==1.1.1"];

/// Sends a message through the Service with each protocol. With the authority's certificate, it does so over TLS.
pub async fn try_all(t: &Test, service: &str, secret: &str, authority: Option<&str>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut install = Command::new("python3");
    install.args(["-m", "pip", "install", "--quiet", "--target"]).arg(folder.path()).args(CLIENTS);
    t.run(install, "").await?.success()?;
    let file = folder.path().join("ca.crt");
    std::fs::write(&file, authority.unwrap_or_default())?;
    let arguments = [t.host(service), t.secret(secret, "username").await?, t.secret(secret, "password").await?];
    eventually("each protocol to carry a message", 120, async || {
        // A child of the test's thread is in the sandbox's network.
        let mut python = tokio::process::Command::new("python3");
        python.arg(repository("tests/live/rabbitmq/protocols.py")).args(&arguments).args(authority.map(|_| &file));
        let output = python.env("PYTHONPATH", folder.path()).kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    })
    .await
}

#[test]
fn a_cluster_gets_plugins_and_their_tls_ports_without_a_restart() {
    Live::concurrent().run(async |t| {
        super::example(t, "4.2.5\n      tls: true", 1).await?;
        let pod = t.get("Pod", "broker-rabbitmq-0").await?;
        t.set("Cluster", "broker", "/spec/componentSpecs/0/plugins", json!(PLUGINS)).await?;
        let authority = t.secret("broker-rabbitmq-tls-certs", "ca.crt").await?;
        try_all(t, "broker-rabbitmq", "broker-rabbitmq-account-root", Some(&authority)).await?;
        assert_eq!(uid(&t.get("Pod", "broker-rabbitmq-0").await?), uid(&pod));
        Ok(())
    });
}
