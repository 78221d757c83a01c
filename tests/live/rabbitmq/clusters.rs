//! RabbitmqClusters, the manifests of RabbitMQ's cluster operator.

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually, uid};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use super::client::{Client, QUEUE};
use super::protocols;
use crate::backup::{self, Store, condition, put_secret};

const EXAMPLE: &str = include_str!("../../../examples/rabbitmq-cluster.yaml");
const KIND: &str = "RabbitmqCluster";

async fn wait_ready(t: &Test, name: &str) -> Result<Value> {
    let holds = |it: &Value, name: &str| condition(it, name)["status"] == "True";
    t.wait_for(KIND, name, 480, |it| {
        it["status"]["observedGeneration"] == it["metadata"]["generation"]
            && ["Ready", "AllReplicasReady", "ClusterAvailable", "ReconcileSuccess"].iter().all(|name| holds(it, name))
    })
    .await
}

async fn change(t: &Test, name: &str, spec: Value) -> Result<Value> {
    t.patch(KIND, name, json!({"spec": spec})).await?;
    wait_ready(t, name).await
}

async fn create(t: &Test, name: &str, spec: Value) -> Result<()> {
    let mut manifest: Value = serde_saphyr::from_str(EXAMPLE)?;
    json_patch::merge(&mut manifest, &json!({"metadata": {"name": name}, "spec": spec}));
    t.create(manifest).await
}

/// Returns the authority's certificate.
async fn put_certificate(t: &Test, secret: &str, service: &str) -> Result<String> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "A private CA");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let names = [t.host(service), format!("{service}.{}.svc", t.namespace)];
    let certificate = CertificateParams::new(names)?.signed_by(&key, &authority)?;
    let data = json!({"ca.crt": authority.pem(), "tls.crt": certificate.pem(), "tls.key": key.serialize_pem()});
    put_secret(t, secret, data).await.map(|()| authority.pem())
}

async fn control(t: &Test, name: &str, words: &[&str]) -> Result<String> {
    t.exec(&format!("{name}-server-0"), "rabbitmq", &[&["rabbitmqctl", "--quiet"], words].concat()).await
}

async fn declare_queue(t: &Test, broker: &str) -> Result<()> {
    let spec =
        json!({"name": "declared", "durable": true, "type": "quorum", "rabbitmqClusterReference": {"name": broker}});
    t.create(json!({"apiVersion": "rabbitmq.com/v1beta1", "kind": "Queue", "metadata": {"name": "q"}, "spec": spec}))
        .await?;
    t.wait_for("Queue", "q", 90, |it| condition(it, "Ready")["status"] == "True").await.map(drop)
}

async fn pod_uids(t: &Test, name: &str) -> Result<Vec<String>> {
    let pods = t.list("Pod", &format!("app.kubernetes.io/name={name},app.kubernetes.io/component=rabbitmq")).await?;
    Ok(pods.iter().map(|pod| uid(pod).to_owned()).collect())
}

#[test]
fn a_rabbitmq_cluster_keeps_its_messages_through_every_change() {
    Live::concurrent().run(async |t| {
        t.apply(EXAMPLE).await?;
        wait_ready(t, "events").await?;
        let node = control(t, "events", &["eval", "node()."]).await?;
        assert_eq!(node.trim(), format!("'rabbit@events-server-0.events-nodes.{}'", t.namespace));
        let client = Client::with_secret(t, "events", "events-default-user").await?;
        client.publish(200).await?;
        declare_queue(t, "events").await?;

        let pods = pod_uids(t, "events").await?;
        change(t, "events", json!({"rabbitmq": {"additionalPlugins": protocols::PLUGINS}})).await?;
        protocols::try_all(t, "events", "events-default-user", None).await?;
        let cluster = t.get("Cluster", "events").await?;
        t.delete("Cluster", "events").await?;
        t.wait_for("Cluster", "events", 60, |it| uid(it) != uid(&cluster)).await?;
        client.publish_during(t.wait_running("events")).await?;
        assert_eq!((pods.len(), &pods), (3, &pod_uids(t, "events").await?), "a pod was restarted");

        let settings = json!({"rabbitmq": {"additionalConfig": "channel_max = 99 # a comment\r\n"}});
        client.publish_during(change(t, "events", settings)).await?;
        assert_eq!(
            control(t, "events", &["eval", "application:get_env(rabbit, channel_max)."]).await?.trim(),
            "{ok,99}"
        );
        client.publish_during(change(t, "events", json!({"replicas": 2}))).await?;
        t.wait_gone("PersistentVolumeClaim", "persistence-events-server-2").await?;

        t.patch(KIND, "events", json!({"spec": {"replicas": 0}})).await?;
        t.wait_phase("events", "Stopped", 180).await?;
        change(t, "events", json!({"replicas": 2})).await?;
        client.read_all_back().await?;

        t.delete(KIND, "events").await?;
        t.wait_gone(KIND, "events").await?;
        assert_eq!(t.list("PersistentVolumeClaim", "").await?, [] as [Value; 0]);
        Ok(())
    });
}

#[test]
fn a_rabbitmq_cluster_has_tls_a_floating_tag_a_new_password_and_backups() {
    Live::concurrent().run(async |t| {
        let spec = json!({
            "replicas": 1,
            "image": "rabbitmq:3.13-management",
            "tls": {"secretName": "certificate", "disableNonTLSListeners": true},
            "rabbitmq": {"additionalPlugins": protocols::PLUGINS, "envConfig": "SERVER_ADDITIONAL_ERL_ARGS='-mark here'"},
        });
        create(t, "secure", spec).await?;
        t.wait_for(KIND, "secure", 30, |it| condition(it, "ReconcileSuccess")["reason"] == "TLSError").await?;
        let why = t.ashlar(&["why", "secure", "-n", &t.namespace]).await?;
        assert!(why.stdout.contains("certificate"), "{why:?}");
        let authority = put_certificate(t, "certificate", "secure").await?;
        let (store, _) = tokio::try_join!(Store::start(t), wait_ready(t, "secure"))?;
        declare_queue(t, "secure").await?;
        let listeners = t.exec("secure-server-0", "rabbitmq", &["rabbitmq-diagnostics", "listeners"]).await?;
        let is_plain = |port: &&str| listeners.contains(&format!("port: {port},"));
        assert_eq!(["5672", "15672", "15692", "1883", "61613", "5552"].into_iter().find(is_plain), None);
        assert!(control(t, "secure", &["eval", "init:get_argument(mark)."]).await?.contains("here"));

        t.patch("Secret", "secure-default-user", json!({"stringData": {"password": "a#new one"}})).await?;
        // A change to the pod makes the kubelet bring the Secret at once.
        eventually("the file to follow", 30, async || {
            ensure!(t.secret("secure-default-user", "default_user.conf").await?.contains("a#new one"));
            t.patch("Pod", "secure-server-0", json!({"metadata": {"annotations": {"seen": "1"}}})).await
        })
        .await?;
        protocols::try_all(t, "secure", "secure-default-user", Some(&authority)).await?;

        store.serve("secure", json!({"method": "definitions"}), None).await?;
        backup::take(t, "declared", "secure-server", "definitions").await?;
        t.delete(KIND, "secure").await?;
        t.wait_gone(KIND, "secure").await?;
        let source = json!({"apiGroup": "dataprotection.kubeblocks.io", "kind": "Backup", "name": "declared"});
        create(t, "copy", json!({"replicas": 1, "image": "rabbitmq:3.13-management", "restore": {"source": source}})).await?;
        wait_ready(t, "copy").await?;
        assert!(control(t, "copy", &["list_queues", "name"]).await?.contains("declared"));
        Client::with_secret(t, "copy", "copy-default-user").await?.publish(1).await?;
        store.empty().await
    });
}

/// Each example with a question to its broker, and a part of the answer.
const UPSTREAM: [(&str, &str, &str); 9] = [
    ("hello-world", "rabbit_nodes:cluster_name().", "hello-world"),
    ("additionalPorts", "rabbit:is_running().", "true"),
    ("external-admin-secret-credentials", "rabbit_auth_backend_internal:list_users().", "outside"),
    ("import-definitions", "rabbit_vhost:list_names().", "imported"),
    ("json-log", "application:get_env(rabbit, log).", "rabbit_logger_json_fmt"),
    ("multiple-disks", "filelib:wildcard(\"/var/lib/rabbitmq/quorum-wal/*.wal\").", ".wal"),
    ("plugins", "rabbit_plugins:active().", "rabbitmq_federation_management"),
    ("set-login-password-username", "rabbit_auth_backend_internal:list_users().", "guest"),
    ("tls", "application:get_env(rabbit, ssl_options).", "verify_peer"),
];

/// `ASHLAR_RABBITMQ_EXAMPLES` is the folder `docs/examples` of RabbitMQ's cluster operator.
#[test]
#[ignore = "needs ASHLAR_RABBITMQ_EXAMPLES"]
fn the_examples_of_the_cluster_operator_run() {
    Live::concurrent().run(async |t| {
        let folder = std::path::PathBuf::from(std::env::var("ASHLAR_RABBITMQ_EXAMPLES")?);
        put_certificate(t, "tls-secret", "tls").await?;
        let file = "default_user = outside\ndefault_pass = theirs\n";
        put_secret(t, "my-secret", json!({"username": "outside", "password": "theirs", "default_user.conf": file}))
            .await?;
        let data = json!({"definitions.json": json!({"vhosts": [{"name": "/"}, {"name": "imported"}]}).to_string()});
        t.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "definitions"}, "data": data}))
            .await?;
        for (example, question, answer) in UPSTREAM {
            let manifest = std::fs::read_to_string(folder.join(example).join("rabbitmq.yaml"))?;
            let parsed: Value = serde_saphyr::from_str(&manifest)?;
            let name = ashlar_e2e::name(&parsed);
            t.apply(&manifest).await?;
            let ready = wait_ready(t, name).await?;
            let found = control(t, name, &["eval", question]).await?;
            ensure!(found.contains(answer), "{example} answers {found}");
            if example != "tls" {
                let secret = ready["status"]["binding"]["name"].as_str().context("there is no binding")?;
                let client = Client::with_secret(t, name, secret).await?;
                client.publish(10).await.with_context(|| format!("{example} takes no message for {QUEUE}"))?;
                client.read_all_back().await?;
            }
            t.delete(KIND, name).await?;
        }
        Ok(())
    });
}
