//! A broker that someone else runs, reached as a RabbitmqCluster and through connection Secrets.

use std::time::Instant;

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, Test, eventually, uid};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use super::broker::{Broker, manifest, put_secret};

const POD: &str = include_str!("foreign.yaml");
const CERTIFIED_NAME: &str = "mq.example.test";

pub async fn start(t: &Test) -> Result<Broker<'_>> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "A private CA");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let certificate = CertificateParams::new([CERTIFIED_NAME.to_owned()])?.signed_by(&key, &authority)?;
    put_secret(
        t,
        "tls",
        json!({"ca.crt": authority.pem(), "tls.crt": certificate.pem(), "tls.key": key.serialize_pem()}),
    )
    .await?;
    t.apply(POD).await?;
    let host = t.host("foreign");
    let http = reqwest::Client::builder().no_proxy().build()?;
    let url = format!("http://{host}:15672/mq");
    let login = ["admin".into(), "s3cret".into()];
    let broker = Broker { t, reference: json!({"name": "foreign"}), host, url, login, http };
    eventually("the broker to start", 420, async || broker.held("vhosts/%2F").await).await?;
    Ok(broker)
}

/// With the status that RabbitMQ's cluster operator would give it. The label keeps Ashlar from running it.
pub async fn describe(t: &Test, name: &str, changes: Value) -> Result<()> {
    let mut cluster =
        manifest("RabbitmqCluster", name, json!({"rabbitmq": {"additionalConfig": "management.path_prefix = /mq\n"}}));
    cluster["metadata"]["labels"] = json!({"rabbitmq.com/pauseReconciliation": "true"});
    cluster["status"] = json!({"binding": {"name": "login"}, "defaultUser": {"serviceReference": {"name": "foreign"}}});
    json_patch::merge(&mut cluster, &changes);
    let status = json!({"status": cluster["status"].take()}).to_string();
    t.create(cluster).await?;
    t.kubectl(&["patch", "rabbitmqcluster", name, "--subresource=status", "--type=merge", "-p", &status])
        .await
        .map(drop)
}

fn by_secret(name: &str, queue: &str) -> Value {
    json!({"name": queue, "rabbitmqClusterReference": {"connectionSecret": {"name": name}}})
}

async fn tls_is_verified(b: &Broker<'_>) -> Result<()> {
    let t = b.t;
    let annotations = json!({"metadata": {"annotations": {"ashlar.dev/tls-server-name": CERTIFIED_NAME}}});
    describe(t, "secure", json!({"spec": {"tls": {"secretName": "tls"}}})).await?;
    b.create("Queue", "secure", json!({"name": "secure", "rabbitmqClusterReference": {"name": "secure"}})).await?;
    b.waiting("Queue", "secure", "BrokerUnreachable", "not valid for name").await?;
    t.patch("RabbitmqCluster", "secure", annotations.clone()).await?;
    b.ready("Queue", "secure").await?;

    let stranger = rcgen::generate_simple_self_signed([CERTIFIED_NAME.to_owned()])?.cert.pem();
    put_secret(t, "way", json!({"uri": format!("https://{}:15671/mq", b.host), "username": "admin", "password": "s3cret\n", "ca.crt": stranger})).await?;
    t.patch("Secret", "way", annotations).await?;
    b.create("Queue", "private", by_secret("way", "private")).await?;
    b.waiting("Queue", "private", "BrokerUnreachable", "UnknownIssuer").await?;
    put_secret(t, "way", json!({"ca.crt": t.secret("tls", "ca.crt").await?})).await?;
    b.waiting("Queue", "private", "BrokerUnreachable", "ends with a line break").await?;
    put_secret(t, "way", json!({"password": "s3cret"})).await?;
    b.ready("Queue", "private").await?;

    put_secret(t, "way", json!({"uri": format!("https://{}:15671", b.host)})).await?;
    b.waiting("Queue", "private", "BrokerUnreachable", "no management API").await?;
    t.delete("Secret", "way").await?;
    b.remove("Queue", "private").await?;
    b.held("queues/%2F/private").await.map(drop)
}

async fn only_allowed_namespaces_get_in(b: &Broker<'_>) -> Result<()> {
    let t = b.t;
    let guest = format!("{}-guest", b.t.namespace);
    let allow = async |list: Value| {
        t.patch(
            "RabbitmqCluster",
            "foreign",
            json!({"metadata": {"annotations": {"rabbitmq.com/topology-allowed-namespaces": list}}}),
        )
        .await
    };
    let wait = async |condition: &str| {
        t.kubectl(&["-n", &guest, "wait", "queue/guest", "--timeout=60s", &format!("--for={condition}")]).await
    };
    t.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": guest}})).await?;
    let mut queue = manifest(
        "Queue",
        "guest",
        json!({"name": "guest", "rabbitmqClusterReference": {"name": "foreign", "namespace": t.namespace}}),
    );
    queue["metadata"]["namespace"] = guest.as_str().into();
    let visit = async {
        let mut create = std::process::Command::new(t.sandbox.kubectl()?);
        create.args(["create", "-f", "-"]);
        t.run(create, &queue.to_string()).await?.success()?;
        wait("jsonpath={.status.waits[0].reason}=NotAllowed").await?;
        ensure!(b.get("queues/%2F/guest").await?.is_none(), "a stranger got in");
        allow(json!(format!("other, {guest}"))).await?;
        wait("condition=Ready").await?;
        allow(json!("other")).await?;
        wait("jsonpath={.status.waits[0].reason}=NotAllowed").await
    };
    let visited = visit.await;
    t.delete("Namespace", &guest).await?;
    visited?;
    t.wait_gone("Namespace", &guest).await?;
    b.held("queues/%2F/guest").await.map(drop)
}

/// One address swallows connections, and one refuses them.
async fn dead_brokers_delay_no_other(b: &Broker<'_>) -> Result<()> {
    let own = std::net::TcpStream::connect((b.host.as_str(), 15672))?.local_addr()?.ip();
    let mute = std::net::TcpListener::bind((own, 0))?;
    for (name, port) in [("mute", mute.local_addr()?.port()), ("closed", 1)] {
        put_secret(b.t, name, json!({"uri": format!("http://{own}:{port}"), "username": "a", "password": "b"})).await?;
        for number in 0..20 {
            b.create("Queue", &format!("{name}-{number}"), by_secret(name, &number.to_string())).await?;
        }
    }
    let started = Instant::now();
    b.declare("Queue", "lively", json!({"name": "lively"})).await?;
    println!("beside two dead brokers, a Queue was Ready after {:.1?}", started.elapsed());
    b.waiting("Queue", "mute-19", "BrokerUnreachable", "no answer in time").await?;
    b.waiting("Queue", "closed-19", "BrokerUnreachable", "refused").await.map(drop)
}

/// The objects are as RabbitMQ's own operator leaves them, and so is the broker.
async fn what_upstream_made_is_taken_over_untouched(b: &Broker<'_>) -> Result<()> {
    b.put("vhosts/old", json!({"description": "by hand", "tags": "t"})).await?;
    b.put("users/old", json!({"password": "pw", "tags": "management"})).await?;
    b.put("permissions/old/old", json!({"configure": "", "write": ".*", "read": ".*"})).await?;
    b.put("queues/old/old", json!({"durable": true, "arguments": {"x-queue-type": "quorum", "x-max-length": 5}}))
        .await?;
    b.client("old").await?.publish("", "old", "precious").await?;
    let state = async || {
        let mut all = b.held("definitions").await?;
        let lists = ["vhosts", "users", "permissions", "queues"].map(|list| all[list].take());
        anyhow::Ok(
            lists
                .iter()
                .flat_map(Value::as_array)
                .flatten()
                .filter(|it| it.to_string().contains("\"old\""))
                .cloned()
                .collect::<Vec<_>>(),
        )
    };
    let before = state().await?;
    let paused = json!({"ashlar.dev/paused": "true"});
    let objects = [
        ("Vhost", json!({"name": "old", "tags": ["t"]})),
        ("User", json!({"tags": ["management"]})),
        (
            "Permission",
            json!({"vhost": "old", "userReference": {"name": "old"}, "permissions": {"write": ".*", "read": ".*"}}),
        ),
        (
            "Queue",
            json!({"name": "old", "vhost": "old", "type": "quorum", "durable": true, "arguments": {"x-max-length": 5}}),
        ),
    ];
    let mut owner = Value::Null;
    for (kind, spec) in &objects {
        let mut object = b.manifest(kind, "old", spec.clone());
        let finalizer = format!("deletion.finalizers.{}s.rabbitmq.com", kind.to_lowercase());
        let owners = if *kind == "Permission" { owner.clone() } else { Value::Null };
        object["metadata"] =
            json!({"name": "old", "finalizers": [finalizer], "annotations": paused, "ownerReferences": owners});
        b.t.create(object).await?;
        if *kind == "User" {
            let user = b.t.get("User", "old").await?;
            owner = json!([{"apiVersion": "rabbitmq.com/v1beta1", "kind": "User", "name": "old", "uid": uid(&user), "controller": true, "blockOwnerDeletion": false}]);
        }
    }
    let metadata = json!({"name": "old-user-credentials", "ownerReferences": owner, "labels": {"rabbitmq.com/topology-operator": "true"}});
    b.t.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"username": "old", "password": "pw"}})).await?;
    let secret = b.t.get("Secret", "old-user-credentials").await?;
    for (kind, _) in &objects {
        b.t.patch(kind, "old", json!({"metadata": {"annotations": null}})).await?;
        b.ready(kind, "old").await?;
    }
    assert!(before.len() == 5 && before == state().await?, "{before:?}");
    assert_eq!(secret, b.t.get("Secret", "old-user-credentials").await?);
    let log = b.t.operator_log().await?;
    let change = log
        .lines()
        .find(|line| line.contains(&b.t.namespace) && line.contains(r#""name":"old""#) && !line.contains("status: "));
    ensure!(change.is_none(), "{change:?}");
    b.client_as("old", "pw", "old").await?.expect("old", "precious").await
}

async fn a_wiped_broker_gets_everything_back(b: &Broker<'_>) -> Result<()> {
    b.declare(
        "Binding",
        "old",
        json!({"vhost": "old", "source": "amq.fanout", "destination": "old", "destinationType": "queue"}),
    )
    .await?;
    b.t.patch("RabbitmqCluster", "foreign", json!({"spec": {"replicas": 0}})).await?;
    b.waiting("Queue", "old", "BrokerStopped", "no replicas").await?;
    b.remove("Pod", "foreign").await?;
    b.t.patch("RabbitmqCluster", "foreign", json!({"spec": {"replicas": 1}})).await?;
    b.waiting("Queue", "old", "BrokerUnreachable", "foreign").await?;
    b.t.apply(POD).await?;
    eventually("the broker to start", 420, async || b.held("vhosts/%2F").await).await?;
    let started = Instant::now();
    for kind in ["Binding", "Permission"] {
        b.ready(kind, "old").await?;
    }
    println!("the wiped broker had everything again {:.1?} after it answered", started.elapsed());
    let client = b.client_as("old", "pw", "old").await?;
    client.publish("amq.fanout", "", "again").await?;
    client.expect("old", "again").await?;
    // Nothing about this one's reference has changed.
    b.wait_held("queues/%2F/secure", |_| true).await
}

#[test]
fn a_foreign_broker_is_reached_safely_taken_over_and_filled_again() {
    Live::concurrent().run(async |t| {
        let broker = &start(t).await?;
        describe(t, "foreign", json!({})).await?;
        tokio::try_join!(
            tls_is_verified(broker),
            only_allowed_namespaces_get_in(broker),
            dead_brokers_delay_no_other(broker),
            what_upstream_made_is_taken_over_untouched(broker),
        )?;
        a_wiped_broker_gets_everything_back(broker).await
    });
}
