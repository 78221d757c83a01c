//! What users make inside a broker, followed through everything that the operator does to it.

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually, name, waits};
use reqwest::Method;
use serde_json::{Value, json};

use super::example;
use crate::backup::{self, Store};
use crate::operations;
use crate::topology::broker::Broker;

/// No declared object needs the second plugin, so only the list of enabled plugins keeps it.
const PLUGINS: [&str; 2] = ["rabbitmq_consistent_hash_exchange", "rabbitmq_top"];
const START_LINKS: &str = "ashlar_links:start().";

struct Item {
    /// In the management API.
    path: String,
    body: Value,
    /// A part of what the broker shows at that path.
    shown: String,
}

fn item(path: &str, body: Value, shown: &str) -> Item {
    Item { path: path.into(), body, shown: shown.into() }
}

/// A queue on the node that gets the request. `Item::make` gives it one message, which is its name.
fn queue(name: &str, kind: &str, mut arguments: Value) -> Item {
    json_patch::merge(&mut arguments, &json!({"x-queue-type": kind, "x-queue-leader-locator": "client-local"}));
    item(
        &format!("queues/shop/{name}"),
        json!({"durable": true, "arguments": arguments}),
        &format!(r#""type":"{kind}""#),
    )
}

fn binding(exchange: &str, queue: &str) -> Item {
    item(&format!("bindings/shop/e/{exchange}/q/{queue}"), json!({"routing_key": "1"}), r#""routing_key":"1""#)
}

fn declarations() -> Vec<Item> {
    let rights = json!({"configure": "^a", "write": "^b", "read": "^c", "exchange": "amq.topic"});
    let policy = |length| json!({"pattern": "^none$", "definition": {"max-length": length}});
    vec![
        item("vhosts/shop", json!({"description": "ours"}), "ours"),
        item("vhost-limits/shop/max-connections", json!({"value": 77}), "77"),
        item("users/ann", json!({"password": "hers", "tags": "monitoring"}), "monitoring"),
        item("user-limits/ann/max-channels", json!({"value": 66}), "66"),
        item("permissions/shop/ann", rights.clone(), "^a"),
        item("topic-permissions/shop/ann", rights, "^b"),
        item("policies/shop/short", policy(900), "900"),
        item("operator-policies/shop/shorter", policy(800), "800"),
        item("global-parameters/motto", json!({"value": "thrift"}), "thrift"),
        item("exchanges/shop/hash", json!({"type": "x-consistent-hash", "durable": true}), "x-consistent-hash"),
        item(
            "exchanges/shop/inner",
            json!({"type": "fanout", "durable": true, "internal": true}),
            r#""internal":true"#,
        ),
        queue("classic", "classic", json!({})),
        queue("quorum", "quorum", json!({})),
        queue("stream", "stream", json!({})),
        binding("hash", "classic"),
        binding("inner", "quorum"),
    ]
}

/// A shovel and a federation upstream. Both lead to the original broker, wherever they are restored.
fn links(broker: &Broker<'_>) -> Vec<Item> {
    let uri = format!("amqp://root:{}@broker-rabbitmq/shop", broker.login[1]);
    let shovel = json!({"src-uri": uri, "src-queue": "in", "dest-uri": "amqp:///shop", "dest-queue": "out"});
    vec![
        item("parameters/shovel/shop/drain", json!({"value": shovel}), "broker-rabbitmq"),
        item("parameters/federation-upstream/shop/origin", json!({"value": {"uri": uri}}), "broker-rabbitmq"),
    ]
}

impl Item {
    fn queue(&self) -> Option<&str> {
        self.path.strip_prefix("queues/shop/")
    }

    async fn make(&self, broker: &Broker<'_>) -> Result<()> {
        let method = if self.path.starts_with("bindings") { Method::POST } else { Method::PUT };
        broker.request(method, &self.path, Some(self.body.clone())).await?.context("a part of its path is missing")?;
        match self.queue() {
            Some(queue) => broker.client("shop").await?.publish("", queue, queue).await,
            None => Ok(()),
        }
    }

    async fn check(&self, broker: &Broker<'_>, has_messages: bool) -> Result<()> {
        // Limits are shown only as a list.
        let path = self.path.split("/max-").next().unwrap_or_default();
        let held = broker.held(path).await?.to_string();
        ensure!(held.contains(&self.shown), "{path} is {held}");
        let Some(queue) = self.queue().filter(|_| has_messages) else { return Ok(()) };
        let first = if self.shown.contains("stream") {
            broker.client("shop").await?.first(queue).await?.into()
        } else {
            let look = json!({"count": 1, "ackmode": "ack_requeue_true", "encoding": "auto"});
            let found = broker.request(Method::POST, &format!("{path}/get"), Some(look)).await?;
            found.unwrap_or_default()[0]["payload"].clone()
        };
        ensure!(first == queue, "the first message of {queue} is {first}");
        Ok(())
    }
}

pub async fn in_pod<'a>(t: &'a Test, cluster: &str, ordinal: usize) -> Result<Broker<'a>> {
    let host = t.pod_ip(&format!("{cluster}-rabbitmq-{ordinal}")).await?;
    let login = ["root".into(), t.secret(&format!("{cluster}-rabbitmq-account-root"), "password").await?];
    let http = reqwest::Client::builder().no_proxy().build()?;
    Ok(Broker { t, reference: json!({"name": cluster}), url: format!("http://{host}:15672"), host, login, http })
}

async fn control(t: &Test, pod: &str, words: &[&str]) -> Result<String> {
    t.exec(pod, "rabbitmq", &[&["rabbitmqctl"], words].concat()).await
}

pub async fn wait_notice(t: &Test, cluster: &str, words: &str, is_there: bool) -> Result<()> {
    let is_right = |it: &Value| backup::condition(it, "Notice").to_string().contains(words) == is_there;
    t.wait_for("Cluster", cluster, 120, is_right).await.map(drop).with_context(|| format!("the notice {words:?}"))
}

/// Every node runs the plugins, and the last shows every item.
async fn check(t: &Test, cluster: &str, items: &[Item], after: &str) -> Result<()> {
    t.wait_running(cluster).await?;
    let mut pods = t.pods(cluster).await?;
    pods.retain(|pod| name(pod).starts_with(&format!("{cluster}-rabbitmq-")));
    let broker = in_pod(t, cluster, pods.len() - 1).await?;
    eventually(&format!("the plugins after {after}"), 60, async || {
        let nodes = broker.held("nodes").await?;
        let nodes = nodes.as_array().context("no list of nodes")?;
        let plugins = Vec::from_iter(nodes.iter().map(|node| node["enabled_plugins"].to_string()));
        let has_all = plugins.iter().all(|listed| PLUGINS.iter().all(|plugin| listed.contains(plugin)));
        ensure!(nodes.len() == pods.len() && has_all, "the nodes have {plugins:?}");
        Ok(())
    })
    .await?;
    for item in items {
        item.check(&broker, cluster == "broker").await.with_context(|| format!("after {after}"))?;
    }
    println!("all {} items are there after {after}", items.len());
    Ok(())
}

async fn the_account_is_set_back_and_a_setting_is_named(t: &Test, broker: &Broker<'_>) -> Result<()> {
    broker.delete("permissions/shop/root").await?;
    broker.put("users/root", json!({"password": "mine", "tags": ""})).await?;
    broker.wait_held("permissions/shop/root", |rights| rights["write"] == ".*").await?;
    broker.delete("users/root").await?;
    broker.wait_held("permissions/shop/root", |rights| rights["write"] == ".*").await?;
    control(t, "broker-rabbitmq-0", &["set_vm_memory_high_watermark", "0.7"]).await?;
    wait_notice(t, "broker", "vm_memory_high_watermark was changed by hand", true).await
}

/// Returns the items, which are on the last of three nodes alone.
async fn a_node_with_the_only_copies_is_not_rebuilt(t: &Test) -> Result<Vec<Item>> {
    let last = in_pod(t, "broker", 2).await?;
    let items = vec![
        queue("lone-quorum", "quorum", json!({"x-quorum-initial-group-size": 1})),
        queue("lone-stream", "stream", json!({"x-initial-cluster-size": 1})),
    ];
    for item in items.iter().chain([&queue("guarded", "classic", json!({}))]) {
        item.make(&last).await?;
    }
    last.put("queues/shop/empty", queue("empty", "classic", json!({})).body).await?;
    let arguments = json!({"x-queue-leader-locator": "client-local"});
    let spec = json!({"name": "guarded", "vhost": "shop", "arguments": arguments, "deleteIfEmpty": true});
    last.declare("Queue", "guarded", spec).await?;

    // RabbitMQ would delete a stopped classic queue whatever it holds.
    control(t, "broker-rabbitmq-2", &["stop_app"]).await?;
    t.wait_reason("broker", &["broker-rabbitmq-2", "start_app"]).await?;
    t.delete("Queue", "guarded").await?;
    last.waiting("Queue", "guarded", "DeletionBlocked", "does not run").await?;
    let rebuild = json!({"componentName": "rabbitmq", "inPlace": true, "instances": [{"name": "broker-rabbitmq-2"}]});
    operations::request(t, "broker", "rebuild", "RebuildInstance", json!({"force": true, "rebuildFrom": [rebuild]}))
        .await?;
    operations::ends(t, "rebuild", "Failed", r#"queue "empty" in virtual host "shop" is on no other pod"#).await?;
    control(t, "broker-rabbitmq-2", &["start_app"]).await?;
    last.client("shop").await?.expect("guarded", "guarded").await?;
    Ok(items)
}

async fn a_damaged_node_is_rebuilt(t: &Test) -> Result<()> {
    let spoil = "cd /var/lib/rabbitmq/mnesia/$RABBITMQ_NODENAME/quorum/* && rm meta.dets && seq 999 > meta.dets";
    t.exec("broker-rabbitmq-1", "rabbitmq", &["sh", "-c", spoil]).await?;
    t.kill_container("broker-rabbitmq-1", "rabbitmq").await?;
    t.wait_restarted("broker-rabbitmq-1").await?;
    t.exec("broker-rabbitmq-1", "rabbitmq", &["test", "-d", "/var/lib/rabbitmq/mnesia.former"]).await.map(drop)
}

async fn a_copy_takes_nothing_until_its_links_are_started(t: &Test, items: &[Item], links: &[Item]) -> Result<()> {
    let original = in_pod(t, "broker", 0).await?;
    // A binding to a client's own queue is in RabbitMQ's export, and the queue is not.
    let client = original.client("shop").await?;
    let exclusive = lapin::options::QueueDeclareOptions { exclusive: true, ..Default::default() };
    client.channel.queue_declare("mine".into(), exclusive, Default::default()).await?;
    client
        .channel
        .queue_bind("mine".into(), "amq.fanout".into(), "".into(), Default::default(), Default::default())
        .await?;
    backup::take(t, "declared", "broker-rabbitmq", "definitions").await?;
    operations::request(t, "copy", "back", "Restore", json!({"restore": {"backupName": "declared"}})).await?;
    operations::ends(t, "back", "Succeed", "").await?;
    check(t, "copy", items, "a restore").await?;

    let copy = in_pod(t, "copy", 0).await?;
    wait_notice(t, "copy", START_LINKS, true).await?;
    for link in links {
        ensure!(copy.get(&link.path).await?.is_none(), "the copy has {}", link.path);
    }
    original.wait_held("queues/shop/in", |queue| queue["consumers"] == 1).await?;
    assert_eq!(control(t, "copy-rabbitmq-0", &["eval", START_LINKS]).await?.trim(), "ok");
    check(t, "copy", links, "starting the links").await?;
    original.wait_held("queues/shop/in", |queue| queue["consumers"] == 2).await?;
    wait_notice(t, "copy", START_LINKS, false).await
}

#[test]
fn what_users_make_in_a_broker_survives_each_action_or_holds_it_up_by_name() {
    Live::concurrent().run(async |t| {
        let (store, ()) = tokio::try_join!(Store::start(t), example(t, "4.2.1", 1))?;
        store.serve("broker", json!({"method": "definitions"}), None).await?;
        let scale = async |replicas: usize| {
            t.set("Cluster", "broker", "/spec/componentSpecs/0/replicas", json!(replicas)).await
        };
        let first = in_pod(t, "broker", 0).await?;
        t.exec("broker-rabbitmq-0", "rabbitmq", &[&["rabbitmq-plugins", "enable"], &PLUGINS[..]].concat()).await?;
        let mut items = declarations();
        let links = links(&first);
        for item in items.iter().chain(&links) {
            item.make(&first).await.with_context(|| format!("cannot make {}", item.path))?;
        }
        the_account_is_set_back_and_a_setting_is_named(t, &first).await?;

        let pod = t.get("Pod", "broker-rabbitmq-0").await?;
        t.delete("Pod", name(&pod)).await?;
        t.wait_replaced(&pod).await?;
        check(t, "broker", &items, "a restart").await?;

        scale(3).await?;
        check(t, "broker", &items, "a scale-out").await?;

        items.extend(a_node_with_the_only_copies_is_not_rebuilt(t).await?);
        t.wait_running("broker").await?;
        a_damaged_node_is_rebuilt(t).await?;
        check(t, "broker", &items, "a rebuild").await?;

        t.wait_gone("Queue", "guarded").await?;
        scale(1).await?;
        t.wait_for("Cluster", "broker", 120, |it| waits(it).contains(r#"classic queue \"empty\""#)).await?;
        in_pod(t, "broker", 0).await?.delete("queues/shop/empty").await?;
        check(t, "broker", &items, "a scale-in").await?;
        check(t, "broker", &links, "all of that").await?;

        a_copy_takes_nothing_until_its_links_are_started(t, &items, &links).await?;
        store.empty().await
    });
}
