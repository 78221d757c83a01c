//! How long a failover pauses writes.

use std::time::{Duration, Instant};

use anyhow::Result;
use ashlar_e2e::{Live, Test, name, size};

use super::client::{Target, Writes};
use super::{replication, shards, with_role};

const GOAL: Duration = Duration::from_secs(10);

/// Kills a primary again and again under a client that writes to every shard, and measures each pause.
async fn measure_failover(t: &Test, cluster: &str, container: &str, primaries: usize, target: &Target) -> Result<()> {
    let rounds = size(3, 10);
    let writes = Writes::default();
    let mut pauses = Vec::new();
    for round in 0..rounds {
        let primary = t.get("Pod", &with_role(t, cluster, "primary", primaries).await?[round % primaries]).await?;
        let started = Instant::now();
        let crash = async {
            t.kill_container(name(&primary), container).await?;
            t.wait_restarted(name(&primary)).await?;
            t.wait_running(cluster).await?;
            tokio::time::sleep(GOAL / 2).await;
            Ok(())
        };
        writes.write_during(target, crash).await?;
        writes.write(target, 100).await?;
        pauses.push(writes.longest_pause(started));
        // A new pod has no restarts, so the kubelet's back-off does not grow from round to round.
        super::replace_pods(t, cluster, &[primary]).await?;
    }
    println!("pauses: {pauses:.1?}");
    pauses.sort();
    let median = (pauses[(rounds - 1) / 2] + pauses[rounds / 2]) / 2;
    println!(
        "median {median:.1?}, longest {:.1?}; {:?}",
        pauses[rounds - 1],
        writes.check(target).await.map_err(|it| it.to_string())
    );
    assert!(median <= GOAL);
    Ok(())
}

mod exclusive {
    use super::*;

    #[test]
    fn writes_resume_soon_after_a_failover_with_sentinels() {
        Live::exclusive().run(async |t| {
            t.apply(replication::EXAMPLE).await?;
            t.wait_running("pair").await?;
            measure_failover(t, "pair", "redis", 1, &replication::targets(t, "redis").await?.0).await
        });
    }

    #[test]
    fn writes_resume_soon_after_a_failover_with_shards() {
        Live::exclusive().run(async |t| {
            let redis = shards::start(t, &shards::EXAMPLE.replace("replicas: 2", shards::VOLUMES)).await?;
            measure_failover(t, "sharded", "redis-cluster", 3, &redis).await
        });
    }
}
