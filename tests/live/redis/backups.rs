//! Backups that are taken under a writing client, and restored as a new Cluster and in place.

use anyhow::Result;
use ashlar_e2e::{Live, Test};
use serde_json::{Value, json};

use super::client::{Route, Target, Writes};
use crate::backup::{self, Store};

async fn restores_what_was_written_before(
    t: &Test,
    manifest: Value,
    component: &str,
    reach: impl AsyncFn(&str) -> Result<Target>,
) -> Result<()> {
    let cluster = manifest["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    t.create(manifest).await?;
    let (store, _) = tokio::try_join!(Store::start(t), t.wait_running(&cluster))?;
    store.serve(&cluster, json!({"method": "datafile"}), None).await?;
    let original = reach(&cluster).await?;
    let writes = Writes::default();
    writes.write(&original, 3000).await?;
    let earlier = writes.clone();
    writes.write_during(&original, backup::take(t, "snapshot", &format!("{cluster}-{component}"), "datafile")).await?;

    let desired = json!({component: {"name": "snapshot"}}).to_string();
    let annotations = json!({"kubeblocks.io/restore-from-backup": desired});
    let copy = backup::copy_of(t, &cluster, "copy", json!({"metadata": {"annotations": annotations}})).await?;
    backup::remove_cluster(t, &cluster).await?;
    t.create(copy).await?;
    backup::restored(t, "copy").await?;
    earlier.check(&reach("copy").await?).await?;
    earlier.write(&reach("copy").await?, 100).await?;

    backup::enable_snapshots(t).await?;
    let method = if component == "shard" { "datafile" } else { "volume-snapshot" };
    store.serve("copy", json!({"method": method}), None).await?;
    let copy = reach("copy").await?;
    let before = earlier.clone();
    earlier.write_during(&copy, backup::take(t, "second", &format!("copy-{component}"), method)).await?;
    copy.ask::<()>(&["SET", "later", "1"]).await?;
    backup::run_restore(t, &["copy", "--in-place", "--backup", "second"]).await?;
    let copy = reach("copy").await?;
    before.check(&copy).await?;
    assert!(!copy.ask::<bool>(&["EXISTS", "later"]).await?);
    before.write(&copy, 100).await?;
    store.empty().await
}

fn a_pair_is_restored(engine: &str) {
    Live::concurrent().run(async |t| {
        let manifest =
            serde_saphyr::from_str(&include_str!("../../../examples/redis-sentinel.yaml").replace("redis", engine))?;
        let reach = async |cluster: &str| {
            let password = t.secret(&format!("{cluster}-{engine}-account-default"), "password").await?;
            Ok(Target::new(t.host(&format!("{cluster}-{engine}-{engine}")), 6379, &password, Route::Direct))
        };
        restores_what_was_written_before(t, manifest, engine, reach).await
    });
}

#[test]
fn redis_is_restored_with_its_sentinels() {
    a_pair_is_restored("redis");
}

#[test]
fn valkey_is_restored_with_its_sentinels() {
    a_pair_is_restored("valkey");
}

#[test]
fn shards_are_restored_with_their_slots() {
    Live::concurrent().run(async |t| {
        let mut manifest: Value = serde_saphyr::from_str(include_str!("../../../examples/redis-shards.yaml"))?;
        let claim = json!({"name": "data", "spec": {"resources": {"requests": {"storage": "1Gi"}}}});
        manifest["spec"]["shardings"][0]["template"]["volumeClaimTemplates"] = json!([claim]);
        let reach = async |cluster: &str| {
            let password = t.secret(&format!("{cluster}-shard-default"), "password").await?;
            Ok(Target::new(t.host(&format!("{cluster}-replicas")), 6379, &password, Route::Cluster))
        };
        restores_what_was_written_before(t, manifest, "shard", reach).await
    });
}
