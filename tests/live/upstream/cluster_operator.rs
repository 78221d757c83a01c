//! `ashlar adopt --from rabbitmq`, on what RabbitMQ's real cluster operator has made, and the way back.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Result, ensure};
use ashlar_e2e::{Test, eventually, is_pod_ready, name, uid};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{on_the_cluster, with_images};
use crate::rabbitmq::client::Client;

const ADOPT: &str = "adopt --from rabbitmq";
const UNDO: &str = "adopt --from rabbitmq --undo";
const KIND: &str = "RabbitmqCluster";
const CRD: &str = "crd/rabbitmqclusters.rabbitmq.com";
const OF_BROKER: &str = "app.kubernetes.io/name=mq";
const BROKER: &str = r#"
apiVersion: rabbitmq.com/v1beta1
kind: RabbitmqCluster
metadata: {name: mq}
spec:
  replicas: 3
  image: rabbitmq:4.2.5-management
  delayStartSeconds: 5
  service: {type: NodePort}
  persistence: {storage: 1Gi}
  resources: {requests: {cpu: 100m, memory: 768Mi}, limits: {cpu: 1, memory: 768Mi}}
  rabbitmq:
    additionalPlugins: [rabbitmq_mqtt]
    additionalConfig: disk_free_limit.absolute = 50MB
    envConfig: SERVER_ADDITIONAL_ERL_ARGS="+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none +Q 4096"
"#;

fn path(relative: &str) -> String {
    format!("{}/{relative}", env::var("ASHLAR_CLUSTER_OPERATOR").expect("ASHLAR_CLUSTER_OPERATOR"))
}

/// The operator's manifests, with a self-signed certificate for its webhooks in place of cert-manager's.
fn manifests() -> Result<String> {
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&fs::read_to_string(path("cluster-operator.yml"))?)?;
    let requests = Vec::from_iter(objects.extract_if(.., |object| object["apiVersion"] == "cert-manager.io/v1"));
    for request in requests.iter().filter(|request| request["kind"] == "Certificate") {
        let names: Vec<String> = serde_json::from_value(request["spec"]["dnsNames"].clone())?;
        let own = rcgen::generate_simple_self_signed(names)?;
        let reference = format!("{}/{}", request["metadata"]["namespace"].as_str().unwrap_or_default(), name(request));
        let is_user =
            |object: &&mut Value| object["metadata"]["annotations"]["cert-manager.io/inject-ca-from"] == reference;
        for webhook in objects.iter_mut().filter(is_user).filter_map(|user| user["webhooks"].as_array_mut()).flatten() {
            webhook["clientConfig"]["caBundle"] = BASE64_STANDARD.encode(own.cert.pem()).into();
        }
        objects.push(json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": request["spec"]["secretName"], "namespace": request["metadata"]["namespace"]},
            "stringData": {"tls.crt": own.cert.pem(), "tls.key": own.signing_key.serialize_pem()},
        }));
    }
    Ok(json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string())
}

async fn install_operator(t: &Test, manifests: &str, flags: &[&str]) -> Result<String> {
    let words = [&["apply", "--server-side", "--namespace=rabbitmq-system", "-f", "-"], flags].concat();
    t.kubectl_with_input(&words, manifests).await
}

/// Waits until the cluster operator has nothing left to do.
async fn wait_under_their_operator(t: &Test) -> Result<()> {
    eventually("the cluster operator to rest", 900, async || {
        let broker = t.get(KIND, "mq").await?;
        let mut conditions = broker["status"]["conditions"].as_array().into_iter().flatten();
        let has_succeeded = conditions.any(|it| it["type"] == "ReconcileSuccess" && it["status"] == "True");
        ensure!(
            has_succeeded && broker["status"]["observedGeneration"] == broker["metadata"]["generation"],
            "{broker}"
        );
        let revision = t.kubectl(&["get", "statefulset/mq-server", "-o", "jsonpath={.status.updateRevision}"]).await?;
        let pods = t.list("Pod", &format!("{OF_BROKER},controller-revision-hash={revision}")).await?;
        ensure!(pods.len() == 3 && pods.iter().all(is_pod_ready), "{} pods are up to date", pods.len());
        Ok(())
    })
    .await
}

/// What neither direction may change.
async fn fixtures(t: &Test) -> Result<Value> {
    let mut found = json!({});
    for (kind, pointers) in [
        ("Pod", &["/spec", "/status/containerStatuses", "/metadata/deletionTimestamp"][..]),
        ("PersistentVolumeClaim", &["/spec", "/metadata/deletionTimestamp"]),
        ("Service", &["/spec/clusterIP", "/spec/type"]),
        ("Secret", &["/data"]),
    ] {
        let is_theirs = |object: &Value| kind != "Secret" || !name(object).starts_with("mq-server-");
        for object in t.list(kind, OF_BROKER).await?.into_iter().filter(is_theirs) {
            let fields = Vec::from_iter(pointers.iter().map(|pointer| object.pointer(pointer)));
            let ports = object["spec"]["ports"].as_array().into_iter().flatten();
            let ports = Value::from_iter(ports.map(|port| (name_of_port(port), port["nodePort"].clone())));
            found[format!("{kind} {}", name(&object))] = json!([uid(&object), fields, ports]);
        }
    }
    Ok(found)
}

fn name_of_port(port: &Value) -> String {
    format!("{} {}", port["name"], port["port"])
}

async fn expect_unchanged(t: &Test, before: &Value) -> Result<()> {
    // A restart that an operator decides on would have begun by then.
    tokio::time::sleep(Duration::from_secs(15)).await;
    let changes = json_patch::diff(before, &fixtures(t).await?);
    ensure!(changes.0.is_empty(), "{changes}");
    Ok(())
}

async fn versions(t: &Test) -> Result<String> {
    let columns = "custom-columns=KIND:.kind,NAME:.metadata.name,VERSION:.metadata.resourceVersion";
    let parts = t.kubectl(&["get", "statefulsets,pods,pvc,services,configmaps,secrets", "-o", columns]).await?;
    Ok(parts + &t.kubectl(&["get", CRD, "rabbitmqcluster/mq", "-o", columns]).await?)
}

async fn succeeds(t: &Test, line: &str) -> Result<String> {
    let began = Instant::now();
    let report = on_the_cluster(t, line).await?.success()?;
    println!("`ashlar {line}` took {:.1?}:\n{report}", began.elapsed());
    Ok(report)
}

/// Kills a takeover once the broker has lost its StatefulSet.
async fn interrupt_takeover(t: &Test) -> Result<()> {
    let deleted = format!("kubectl wait --for=delete statefulset/mq-server -n {} --timeout=300s", t.namespace);
    let mut command = Command::new("sh");
    command.args(["-c", &format!("\"$0\" {ADOPT} & {deleted}; kill -KILL $!"), crate::ASHLAR]);
    t.run(command, "").await?.success().map(drop)
}

async fn expect_guard(t: &Test, manifests: &str) -> Result<()> {
    let is_refused =
        |result: Result<String>| result.is_err_and(|error| format!("{error:#}").contains("ashlar-rabbitmq"));
    assert!(is_refused(t.kubectl(&["delete", CRD, "--dry-run=server"]).await));
    assert!(is_refused(install_operator(t, manifests, &["--force-conflicts"]).await));
    t.kubectl(&["rollout", "status", "deployments", "-n", "rabbitmq-system", "--timeout=120s"]).await.map(drop)
}

async fn pods_with_agent(t: &Test) -> Result<usize> {
    Ok(t.list("Pod", OF_BROKER).await?.iter().filter(|pod| pod["spec"].to_string().contains("ashlar-agent")).count())
}

mod exclusive {
    use super::*;

    #[test]
    #[ignore = "needs ASHLAR_CLUSTER_OPERATOR"]
    fn a_broker_is_taken_over_under_a_publisher_and_given_back() {
        with_images(&path("images"), async |t| {
            let manifests = manifests()?;
            install_operator(t, &manifests, &[]).await?;
            eventually("the webhooks to answer", 180, async || t.apply(BROKER).await).await?;
            wait_under_their_operator(t).await?;
            let client = Client::with_secret(t, "mq", "mq-default-user").await?;
            client.publish(1000).await?;
            let before = fixtures(t).await?;

            let untouched = versions(t).await?;
            let installed = on_the_cluster(t, "install --image ashlar:test").await?;
            assert!(installed.status.success() && installed.stderr.contains("are left to"), "{installed:?}");
            succeeds(t, "install --image ashlar:test").await?;
            succeeds(t, &format!("{ADOPT} --dry-run")).await?;
            expect_unchanged(t, &before).await?;
            assert_eq!(versions(t).await?, untouched);

            t.kubectl(&["label", "rabbitmqcluster/mq", "rabbitmq.com/pauseReconciliation=true"]).await?;
            let refusal = on_the_cluster(t, ADOPT).await?;
            assert!(!refusal.status.success() && refusal.stdout.contains("it is paused"), "{refusal:?}");
            t.kubectl(&["label", "rabbitmqcluster/mq", "rabbitmq.com/pauseReconciliation-"]).await?;

            let there_and_back = async {
                assert!(succeeds(t, ADOPT).await?.contains("taken over 1 RabbitmqCluster"));
                expect_guard(t, &manifests).await?;
                expect_unchanged(t, &before).await?;
                succeeds(t, UNDO).await?;
                wait_under_their_operator(t).await?;
                install_operator(t, &manifests, &[]).await?;
                expect_unchanged(t, &before).await?;

                interrupt_takeover(t).await?;
                succeeds(t, ADOPT).await?;
                expect_unchanged(t, &before).await
            };
            client.publish_during(there_and_back).await?;
            assert_eq!(client.failures.get(), 0, "the publisher was disturbed");

            let restarts = async {
                // The cluster operator's pod must also start from the files that Ashlar has written.
                t.kill_container("mq-server-0", "rabbitmq").await?;
                t.wait_restarted("mq-server-0").await?;
                t.wait_running("mq").await?;
                let replaced = t.get("Pod", "mq-server-1").await?;
                t.delete("Pod", "mq-server-1").await?;
                t.wait_replaced(&replaced).await?;
                t.wait_running("mq").await?;
                assert_eq!(pods_with_agent(t).await?, 1);
                succeeds(t, &format!("restart mq -n {}", t.namespace)).await?;
                assert_eq!(pods_with_agent(t).await?, 3);

                assert!(succeeds(t, UNDO).await?.contains("are restarted one by one"));
                wait_under_their_operator(t).await
            };
            client.publish_during(restarts).await?;
            assert_eq!(pods_with_agent(t).await?, 0);
            eventually("all of Ashlar's objects to go", 60, async || {
                let kinds = "clusters,components,instancesets,pods,pvc,services,secrets,configmaps,pdb,backuppolicies";
                let left = t.kubectl(&["get", kinds, "-l", "app.kubernetes.io/instance=mq", "-o", "name"]).await?;
                ensure!(left.is_empty(), "{left}");
                Ok(())
            })
            .await?;
            client.read_all_back().await
        });
    }
}
