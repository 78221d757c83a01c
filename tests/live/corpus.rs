//! Upstream's example OpsRequests for Redis, Valkey and RabbitMQ.

use ashlar_e2e::{Live, name, shared};
use serde_json::{Value, json};

use crate::operations::{ends, request};

/// Applies upstream's example Cluster of an engine and then its example requests, which succeed unless `refusals` has
/// the words of their failure. The request `back` is ours: it moves Valkey's primary back to the first pod.
fn run_upstream_requests(engine: &str, requests: &[&str], refusals: &[(&str, &str)]) {
    Live::concurrent().in_namespace("demo").run(async |t| {
        let read = |name: &str| std::fs::read_to_string(shared(&format!("corpus/kubeblocks/{engine}/{name}.yaml")));
        t.apply(&read("cluster")?).await?;
        let cluster = name(&t.list("Cluster", "").await?[0]).to_owned();
        t.wait_running(&cluster).await?;
        for file in requests {
            let started = std::time::Instant::now();
            let name = format!("{engine}-{file}");
            if *file == "back" {
                let pods = json!({"instanceName": format!("{cluster}-valkey-1"), "candidateName": format!("{cluster}-valkey-0")});
                request(t, &cluster, &name, "Switchover", json!({"switchover": [pods]})).await?;
            } else {
                let mut manifest: Value = serde_saphyr::from_str(&read(file)?)?;
                manifest["metadata"] = json!({"name": name});
                t.create(manifest).await?;
            }
            match refusals.iter().find(|(refused, _)| refused == file) {
                Some((_, words)) => ends(t, &name, "Failed", words).await?,
                None => ends(t, &name, "Succeed", "").await?,
            };
            println!("{name} ended after {:.0?}", started.elapsed());
        }
        t.delete("Cluster", &cluster).await?;
        t.wait_gone("Cluster", &cluster).await
    });
}

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn upstream_requests_on_redis_succeed() {
    let requests = [
        "switchover",
        "configure",
        "reconfigure-aof",
        "expose-enable",
        "scale-out",
        "verticalscale",
        "restart",
        "start",
    ];
    run_upstream_requests("redis", &requests, &[]);
}

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn upstream_requests_on_valkey_succeed_or_say_why_not() {
    let requests = [
        "switchover",
        "back",
        "switchover-specified-instance",
        "rebuild-instance",
        "expose-enable",
        "expose-disable",
        "volumeexpand",
        "scale-in",
        "stop",
    ];
    run_upstream_requests("valkey", &requests, &[("rebuild-instance", "it does not exist")]);
}

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn upstream_requests_on_rabbitmq_succeed_or_say_why_not() {
    let requests = ["reconfigure", "expose-enable", "scale-in", "verticalscale", "stop", "start"];
    run_upstream_requests("rabbitmq", &requests, &[("reconfigure", "mycluster: it does not exist")]);
}
