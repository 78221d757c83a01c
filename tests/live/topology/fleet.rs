//! The operator as a whole: which controllers it runs, and what a restart costs.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, SYSTEM_NAMESPACE, Test, eventually, is_full_size, name, resource, size};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    broker::{Broker, is_ready, manifest},
    repairs, start_cluster,
};

const OPERATOR: [&str; 3] = ["--namespace", SYSTEM_NAMESPACE, "deployment/ashlar-operator"];

async fn restart_with(t: &Test, args: &Value) -> Result<()> {
    t.scale_operator(0).await?;
    let patch = json!([{"op": "replace", "path": "/spec/template/spec/containers/0/args", "value": args}]).to_string();
    t.kubectl(&[&["patch", "--field-manager=ashlar-up", "--type=json", "-p", &patch], &OPERATOR[..]].concat()).await?;
    t.scale_operator(1).await
}

mod exclusive {
    use super::*;

    #[test]
    fn each_family_of_controllers_runs_without_the_other() {
        Live::exclusive().run(async |t| {
            let deployment = t.list_in(SYSTEM_NAMESPACE, "Deployment", "").await?.remove(0);
            let args = &deployment["spec"]["template"]["spec"]["containers"][0]["args"];
            let apart = async {
                for (family, served, ignored) in [("topology", "Queue", "Cluster"), ("clusters", "Cluster", "Queue")] {
                    let mut own = vec!["--leader-elect", "--health-address=0.0.0.0:8081", "--controllers", family];
                    if family == "clusters" {
                        own.push("--agent-image=none");
                    }
                    let own = json!(own);
                    restart_with(t, &own).await?;
                    t.create(manifest(
                        "Queue",
                        family,
                        json!({"name": "q", "rabbitmqClusterReference": {"name": "none"}}),
                    ))
                    .await?;
                    t.create(crate::store::cluster(family, &[json!({"name": "m", "componentDef": "none"})])).await?;
                    t.wait_for(served, family, 60, |it| it["status"]["waits"][0].is_object()).await?;
                    if family == "topology" {
                        repairs::expect_root(t, "queue/topology", ["MissingObject", "Cluster", "none"]).await?;
                    }
                    sleep(Duration::from_secs(1)).await;
                    ensure!(
                        t.get(ignored, family).await?["status"].is_null(),
                        "the {family} controllers touched a {ignored}"
                    );
                }
                Ok(())
            };
            let apart = apart.await;
            restart_with(t, args).await.and(apart)
        });
    }

    /// The full size is meant for a release build. `ASHLAR_TEST_OBJECTS` sets the number of objects.
    #[test]
    fn a_restart_with_many_objects_writes_nothing_and_keeps_no_one_waiting() {
        Live::exclusive().run(async |t| {
        let count: usize = std::env::var("ASHLAR_TEST_OBJECTS").map_or(Ok(size(500, 10_000)), |count| count.parse())?;
        start_cluster(t, "4.2.1", "2Gi").await?;
        t.wait_running("broker").await?;
        let b = &Broker::of_cluster(t).await?;
        let started = Instant::now();
        let idle = t.operator_mebibytes().await?;
        let object = |number: usize| {
            let queue = format!("q{}", number / 5);
            let exchange = format!("e{}", number / 5);
            match number % 5 {
                0 => b.manifest("Exchange", &exchange, json!({"name": exchange, "durable": true})),
                1 => b.manifest("Queue", &queue, json!({"name": queue, "durable": true})),
                _ => {
                    let spec = json!({"source": exchange, "destination": queue, "destinationType": "queue", "routingKey": number.to_string()});
                    b.manifest("Binding", &format!("b{number}"), spec)
                }
            }
        };
        // The broker gets them in one import, which spares the API server most of its work.
        let mut definitions = json!({"exchanges": [], "queues": [], "bindings": []});
        let mut objects: Vec<Value> = (0..count).map(object).collect();
        for object in &mut objects {
            let spec = &object["spec"];
            let plural = resource(object["kind"].as_str().unwrap_or_default()).plural;
            let definition = json!({
                "vhost": "/", "name": spec["name"], "type": "direct", "durable": true, "auto_delete": false, "arguments": {},
                "source": spec["source"], "destination": spec["destination"], "destination_type": "queue", "routing_key": spec["routingKey"],
            });
            definitions[&plural].as_array_mut().context("no list")?.push(definition);
            object["metadata"]["finalizers"] = json!([format!("deletion.finalizers.{plural}.rabbitmq.com")]);
        }
        b.request(reqwest::Method::POST, "definitions", Some(definitions)).await?;
        stream::iter(objects).map(|object| t.create(object)).buffered(8).try_collect::<()>().await?;
        let versions = async || {
            let mut versions = Vec::new();
            for kind in ["Exchange", "Queue", "Binding"] {
                for object in t.list(kind, "").await?.iter().filter(|it| !name(it).starts_with("new")) {
                    ensure!(is_ready(object), "{kind} {} is {}", name(object), object["status"]);
                    versions.push(object["metadata"]["resourceVersion"].clone());
                }
            }
            Ok(versions)
        };
        t.wait_for("Binding", &format!("b{}", count - 1), 1800, is_ready).await?;
        let before = eventually("all to be Ready", 1800, async || {
            sleep(Duration::from_secs(5)).await;
            versions().await
        })
        .await?;
        println!("{} objects were Ready after {:.0?}", before.len(), started.elapsed());

        t.scale_operator(0).await?;
        b.create("Queue", "new", json!({"name": "new"})).await?;
        t.scale_operator(1).await?;
        let mut times = Vec::new();
        for number in 0..25 {
            let name = format!("new-{number}");
            let started = Instant::now();
            b.create("Queue", &name, json!({"name": name})).await?;
            while !is_ready(&t.get("Queue", &name).await?) {
                ensure!(started.elapsed() < Duration::from_secs(120), "{name} is not Ready");
                sleep(Duration::from_millis(50)).await;
            }
            times.push(started.elapsed());
            sleep(Duration::from_secs(1)).await;
        }
        println!("after the restart, new Queues were Ready after {times:.2?}");
        let log: Vec<Value> = t.operator_log().await?.lines().map(str::parse).collect::<Result<_, _>>()?;
        let time = |line: Option<&Value>| anyhow::Ok(line.and_then(|it| it["timestamp"].as_str()).context("no such line")?.parse::<jiff::Timestamp>()?);
        let first_ready = time(log.iter().find(|line| line["name"] == "new" && line["message"] == "status: in order"))?;
        println!("one that was there at the start was Ready {:#} after it", first_ready.duration_since(time(log.first())?));
        println!("the operator had {idle} MiB without the objects, and has {}", t.operator_mebibytes().await?);

        // Every change to a broker is logged.
        let touched = log.iter().find(|line| line["namespace"] == *t.namespace && !line["name"].as_str().unwrap_or_default().starts_with("new"));
        ensure!(touched.is_none() && versions().await? == before, "something was written: {touched:?}");

        let started = Instant::now();
        b.delete("queues/%2F/q0").await?;
        b.wait_held("bindings/%2F/e/e0/q/q0", |bindings| !bindings[2].is_null()).await?;
        println!("a deleted queue was back with its bindings after {:.1?}", started.elapsed());
        if is_full_size() {
            ensure!(started.elapsed() < Duration::from_secs(30), "the repair took more than 30 s");
            ensure!(times.iter().all(|time| *time < Duration::from_secs(2)), "a new Queue took more than 2 s");
        }
        Ok(())
    });
    }
}
