//! Runs that take too long for every change: `cargo test --test live -- --ignored --nocapture long_`.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::client::{Ledger, Target};
use super::{replication, shards, with_role};
use crate::harness::{Live, Test, name, shared};

const ROUNDS: usize = 10;
const GOAL: Duration = Duration::from_secs(10);

/// Kills a primary again and again under a client that writes to every shard, and measures each pause.
async fn measure_failover(t: &Test, cluster: &str, container: &str, primaries: usize, target: &Target) -> Result<()> {
    let ledger = Ledger::default();
    let mut pauses = Vec::new();
    for round in 0..ROUNDS {
        let primary = t.get("Pod", &with_role(t, cluster, "primary", primaries).await?[round % primaries]).await?;
        let started = Instant::now();
        let crash = async {
            t.kill_container(name(&primary), container).await?;
            t.wait_restarted(name(&primary)).await?;
            t.wait_running(cluster).await?;
            tokio::time::sleep(GOAL / 2).await;
            Ok(())
        };
        ledger.write_during(target, crash).await?;
        ledger.write(target, 100).await?;
        pauses.push(ledger.longest_pause(started));
        // A new pod has no restarts, so the kubelet's back-off does not grow from round to round.
        super::replace_pods(t, cluster, &[primary]).await?;
    }
    println!("pauses: {pauses:.1?}");
    pauses.sort();
    let median = (pauses[ROUNDS / 2 - 1] + pauses[ROUNDS / 2]) / 2;
    println!(
        "median {median:.1?}, longest {:.1?}; {:?}",
        pauses[ROUNDS - 1],
        ledger.check(target).await.map_err(|it| it.to_string())
    );
    assert!(median <= GOAL);
    Ok(())
}

#[test]
#[ignore = "a benchmark"]
fn long_failover_with_sentinels() {
    Live::exclusive().run(async |t| {
        t.apply(replication::EXAMPLE).await?;
        t.wait_running("pair").await?;
        measure_failover(t, "pair", "redis", 1, &replication::targets(t, "redis").await?.0).await
    });
}

#[test]
#[ignore = "a benchmark"]
fn long_failover_with_shards() {
    Live::exclusive().run(async |t| {
        let redis = shards::start(t, &shards::EXAMPLE.replace("replicas: 2", shards::VOLUMES)).await?;
        measure_failover(t, "sharded", "redis-cluster", 3, &redis).await
    });
}

#[test]
#[ignore = "needs ASHLAR_SHARED"]
fn long_upstream_examples_run_or_say_what_they_lack() {
    Live::heavy().in_namespace("demo").run(async |t| {
        let folders = ["redis", "valkey"].map(|engine| shared("corpus/kubeblocks").join(engine));
        let mut count = 0;
        for file in folders.iter().flat_map(|folder| fs::read_dir(folder).unwrap()) {
            let (path, text) =
                file.map(|file| file.path()).and_then(|path| Ok((path.clone(), fs::read_to_string(path)?)))?;
            if !text.lines().any(|line| line == "kind: Cluster") {
                continue;
            }
            t.apply(&text).await?;
            let cluster = name(&t.list("Cluster", "").await?[0]).to_owned();
            let started = Instant::now();
            if text.contains("valkey-custom-account") && t.find("Secret", "valkey-custom-account").await?.is_none() {
                t.wait_reason(&cluster, &["valkey-custom-account"]).await?;
                t.kubectl(&["create", "secret", "generic", "valkey-custom-account", "--from-literal=password=example"])
                    .await?;
            }
            let lack = [("twemproxy", "no definition matches"), ("\n  restore:", "it does not exist")];
            match lack.iter().find(|(sign, _)| text.contains(sign)) {
                Some((_, words)) => t.wait_reason(&cluster, &[words]).await?,
                None => t.wait_running(&cluster).await?,
            };
            println!("{}: {:.0?}", path.display(), started.elapsed());
            t.delete("Cluster", &cluster).await?;
            t.wait_gone("Cluster", &cluster).await?;
            count += 1;
        }
        assert!(count >= 10, "only {count} examples were found");
        Ok(())
    });
}
