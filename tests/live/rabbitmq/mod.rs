//! RabbitMQ, with a real client.

pub mod client;
mod clusters;
mod protocols;
mod state;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually, name, scenario, uid};
use serde_json::{Value, json};

use self::client::{Client, QUEUE};
use crate::operations::{self, roll_through_a_crash};

const EXAMPLE: &str = include_str!("../../../examples/rabbitmq.yaml");
const COMPONENT: &str = "/spec/componentSpecs/0";

pub async fn management(t: &Test, cluster: &str, path: &str) -> Result<Value> {
    let password = t.secret(&format!("{cluster}-rabbitmq-account-root"), "password").await?;
    let url = format!("http://{}:15672/api/{path}", t.host(&format!("{cluster}-rabbitmq")));
    let request = reqwest::Client::builder().no_proxy().build()?.get(url).basic_auth("root", Some(password));
    Ok(request.send().await?.error_for_status()?.json().await?)
}

/// Waits until the cluster has exactly so many nodes, each with a live replica of the queue.
async fn wait_nodes(t: &Test, cluster: &str, count: usize) -> Result<()> {
    eventually(&format!("{count} members"), 90, async || {
        let nodes = management(t, cluster, "nodes").await?;
        let nodes = nodes.as_array().context("no list of nodes")?;
        ensure!(nodes.len() == count && nodes.iter().all(|node| node["running"] == true), "the nodes are {nodes:?}");
        let queue = management(t, cluster, &format!("queues/%2F/{QUEUE}")).await?;
        let has_all = |field: &str| queue[field].as_array().is_some_and(|members| members.len() == count);
        ensure!(has_all("members") && has_all("online"), "the queue is {queue}");
        Ok(())
    })
    .await
}

async fn example(t: &Test, version: &str, replicas: u32) -> Result<()> {
    t.apply(&EXAMPLE.replace("replicas: 3", &format!("replicas: {replicas}\n      serviceVersion: {version}"))).await?;
    t.wait_running("broker").await.map(drop)
}

#[test]
fn queues_follow_the_members_and_return_after_all_pods_are_deleted() {
    Live::concurrent().run(async |t| {
        example(t, "4.2.1\n      tls: true", 1).await?;
        let client = Client::new(t, "broker").await?;
        let scale = async |replicas: usize| {
            t.set("Cluster", "broker", &format!("{COMPONENT}/replicas"), json!(replicas)).await?;
            t.wait_running("broker").await?;
            wait_nodes(t, "broker", replicas).await
        };
        client.publish_during(scale(3)).await?;
        let renewal = crate::tls::renew(t, "broker", &[("broker-rabbitmq", 5671), ("broker-rabbitmq", 15671)]);
        client.publish_during(renewal).await?;
        let reference = json!({"name": "over-tls", "rabbitmqClusterReference": {"name": "broker"}});
        t.create(json!({"apiVersion": "rabbitmq.com/v1beta1", "kind": "Vhost", "metadata": {"name": "v"}, "spec": reference})).await?;
        t.wait_for("Vhost", "v", 90, |it| it["status"]["conditions"][0]["status"] == "True").await?;
        let peers = t.exec("broker-rabbitmq-0", "rabbitmq", &["rabbitmqctl", "eval", "init:get_argument(proto_dist)."]).await?;
        assert!(peers.contains("inet_tls"), "{peers}");

        let pods = t.pods("broker").await?;
        t.kubectl(&["delete", "pods", "--all", "--wait=false"]).await?;
        for pod in &pods {
            t.wait_replaced(pod).await?;
        }
        t.wait_running("broker").await?;
        client.publish_during(scale(2)).await?;
        t.wait_gone("PersistentVolumeClaim", "data-broker-rabbitmq-2").await?;
        client.read_all_back().await
    });
}

#[test]
fn an_update_waits_for_the_quorum_and_a_node_that_lost_its_volume_joins_again() {
    Live::concurrent().run(async |t| {
        example(t, "3.13.7", 3).await?;
        let client = Client::new(t, "broker").await?;
        client.publish(500).await?;
        let pods = t.pods("broker").await?;

        // Every pod stays ready, so only the engine knows that the queue cannot spare another member.
        let replica = async |verb: &str| {
            let command = format!("ra:{verb}_server(quorum_queues, {{'%2F_{QUEUE}', node()}}).");
            t.exec("broker-rabbitmq-0", "rabbitmq", &["rabbitmqctl", "eval", &command]).await
        };
        replica("stop").await?;
        t.set("Cluster", "broker", &format!("{COMPONENT}/resources/limits/memory"), json!("600Mi")).await?;
        t.wait_reason("broker", &[QUEUE, "no majority without broker-rabbitmq-2"]).await?;
        assert!(t.pods("broker").await?.iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_null()));
        replica("restart").await?;
        client.publish_during(t.wait_running("broker")).await?;
        let updated = t.pods("broker").await?;
        assert!(updated.iter().zip(&pods).all(|(new, old)| uid(new) != uid(old)), "a pod was not updated");

        let first = state::in_pod(t, "broker", 0).await?;
        let local = json!({"durable": true, "arguments": {"x-queue-master-locator": "client-local"}});
        first.put("queues/%2F/classic", local).await?;
        first.request(reqwest::Method::POST, "bindings/%2F/e/amq.fanout/q/classic", Some(json!({}))).await?;
        t.delete("PersistentVolumeClaim", "data-broker-rabbitmq-0").await?;
        t.delete("Pod", "broker-rabbitmq-0").await?;
        client.publish_during(t.wait_replaced(&updated[0])).await?;
        t.wait_running("broker").await?;
        wait_nodes(t, "broker", 3).await?;
        state::wait_notice(t, "broker", "were lost with the data of broker-rabbitmq-0", true).await?;
        let later = state::in_pod(t, "broker", 0).await?.client("/").await?;
        later.publish("amq.fanout", "", "later").await?;
        later.expect("classic", "later").await?;
        client.read_all_back().await
    });
}

mod exclusive {
    use super::*;

    #[test]
    fn confirmed_messages_outlive_a_killed_node_and_a_restart_of_the_sandbox() {
        Live::exclusive().in_namespace("default").run(async |t| {
            let manifest = scenario("rabbitmq.yaml")?;
            let account = async {
                let first =
                    eventually("a pod", 120, async || t.list("Pod", "").await?.pop().context("there is none")).await?;
                let account =
                    first["spec"]["serviceAccountName"].as_str().context("the pod has no account")?.to_owned();
                t.delete("ServiceAccount", &account).await.map(|()| account)
            };
            let (_, account) = tokio::try_join!(async { t.up(&manifest, "420").await?.success() }, account)?;
            let cluster = &name(&t.list("Cluster", "").await?[0]).to_owned();
            let client = Client::new(t, cluster).await?;
            wait_nodes(t, cluster, 3).await?;

            let old = t.get("ServiceAccount", &account).await?;
            let pods = t.pods(cluster).await?;
            t.delete("ServiceAccount", &account).await?;
            t.wait_for("ServiceAccount", &account, 30, |new| uid(new) != uid(&old)).await?;
            for pod in &pods {
                assert_eq!(pod["spec"]["automountServiceAccountToken"], false, "RabbitMQ needs no API access");
            }

            let leader = management(t, cluster, &format!("queues/%2F/{QUEUE}")).await?["leader"].clone();
            let leader =
                leader.as_str().and_then(|node| node.split(['@', '.']).nth(1)).context("the queue has no leader")?;
            let crash = async {
                t.kill_container(leader, "rabbitmq").await?;
                t.wait_restarted(leader).await?;
                t.wait_running(cluster).await
            };
            client.publish_during(crash).await?;
            client.read_all_back().await?;

            client.publish(1000).await?;
            t.restart_sandbox(&[]).await?;
            t.up(&manifest, "420").await?.success()?;
            client.read_all_back().await?;
            wait_nodes(t, cluster, 3).await?;
            assert!(t.pods(cluster).await?.iter().map(uid).eq(pods.iter().map(uid)), "a pod was replaced without need");
            Ok(())
        });
    }

    #[test]
    fn requests_on_rabbitmq_lose_no_message_although_the_operator_is_killed() {
        Live::exclusive().run(async |t| {
        example(t, "3.13.7", 3).await?;
        let client = Client::new(t, "broker").await?;
        let jump = json!({"upgrade": {"components": [{"componentName": "rabbitmq", "serviceVersion": "4.3.1"}]}});
        operations::request(t, "broker", "jump", "Upgrade", jump).await?;
        operations::ends(t, "jump", "Failed", "it can go to 4.0, 4.1, 4.2").await?;
        let parameters = json!([{"key": "channel_max", "value": "4096"}]);
        for (kind, spec) in [
            ("Reconfiguring", json!({"reconfigures": [{"componentName": "rabbitmq", "parameters": parameters}]})),
            ("Restart", json!({"restart": [{"componentName": "rabbitmq"}]})),
            ("VerticalScaling", json!({"verticalScaling": [{"componentName": "rabbitmq", "limits": {"cpu": "1", "memory": "600Mi"}, "requests": {"cpu": "200m"}}]})),
            ("Upgrade", json!({"upgrade": {"components": [{"componentName": "rabbitmq", "serviceVersion": "4.2.1"}]}})),
        ] {
            client.publish_during(roll_through_a_crash(t, "broker", "rabbitmq", kind, spec)).await?;
            client.read_all_back().await?;
        }
        let version = management(t, "broker", "overview").await?["rabbitmq_version"].to_string();
        ensure!(version.starts_with("\"4.2."), "it runs {version}");
        let flags = management(t, "broker", "feature-flags").await?;
        let is_off = |flag: &&Value| flag["stability"] == "stable" && flag["state"] != "enabled";
        assert_eq!(flags.as_array().context("no flags")?.iter().find(is_off), None);
        for pod in t.pods("broker").await? {
            let asked = ["rabbitmqctl", "eval", "application:get_env(rabbit, channel_max)."];
            assert_eq!(t.exec(name(&pod), "rabbitmq", &asked).await?.trim(), "{ok,4096}");
        }
        client.publish_during(crate::drain::drain_each_node(t, "broker")).await?;
        client.read_all_back().await
    });
    }
}
