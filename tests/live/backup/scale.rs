//! Backups over time and at size: a stalled restore, the loss of the whole cluster, and throughput.

use std::time::{Duration, Instant};

use ashlar_e2e::{Live, is_full_size, size};

use super::{faults::*, *};

#[test]
fn a_stalled_restore_causes_few_writes() {
    Live::concurrent().run(async |t| {
        addon::start(t).await?;
        addon::use_volume(t).await?;
        addon::request_files(t, "full", "").await?;
        ends(t, "full", "Completed", "").await?;
        let mut restore = source("full", "");
        restore["parameters"] =
            json!({"dataprotection.kubeblocks.io/restore-env": r#"[{"name": "HOLD", "value": "900"}]"#});
        t.create(copy_of(t, "db", "copy", json!({"spec": {"restore": restore}})).await?).await?;
        t.wait_for("Cluster", "copy", 180, |it| waits(it).contains("Stalled")).await?;
        tokio::time::sleep(Duration::from_secs(10)).await;
        let traces = async || {
            let versions = t
                .kubectl(&[
                    "get",
                    "clusters,components,instancesets,restores,events",
                    "-o=jsonpath={..resourceVersion}",
                ])
                .await?;
            let lines = t.operator_log().await?.lines().filter(|line| line.contains(&t.namespace)).count();
            anyhow::Ok((versions, lines))
        };
        let before = traces().await?;
        let start = Instant::now();
        tokio::time::sleep(Duration::from_secs(size(60, 600))).await;
        let after = traces().await?;
        let changes = after.0.split(' ').filter(|version| !before.0.split(' ').any(|old| old == *version)).count();
        println!("{:.0?}: {changes} objects changed, {} lines logged", start.elapsed(), after.1 - before.1);
        assert!(changes <= 5 && after.1 - before.1 <= 5);
        assert_eq!(condition(&t.get("Cluster", "copy").await?, "Ready")["reason"], "Stalled");
        Ok(())
    });
}

/// The peak memory, in MiB, of the workers that run this task.
fn peak_mebibytes(task: &str) -> Option<u64> {
    let processes = std::fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    let read = |path: std::path::PathBuf| std::fs::read_to_string(path).unwrap_or_default();
    let workers = processes.filter(|it| read(it.join("cmdline")).contains(&format!("ashlar-agent\0worker\0{task}\0")));
    let peak = |status: String| status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok();
    workers.filter_map(|it| peak(read(it.join("status")))).max().map(|kibibytes| kibibytes >> 10)
}

/// Returns how long a worker ran this task during `work`, and its peak memory in MiB.
async fn watch_worker<T>(task: &str, work: impl Future<Output = Result<T>>) -> Result<(Duration, u64)> {
    let mut seen = Vec::new();
    let watching = async {
        loop {
            seen.extend(peak_mebibytes(task).map(|peak| (Instant::now(), peak)));
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    tokio::select! {
        result = work => result?,
        never = watching => never,
    };
    let ((first, _), (last, _)) = seen.first().zip(seen.last()).context("no worker was seen")?;
    Ok((*last - *first, seen.iter().map(|(_, peak)| *peak).max().unwrap_or_default()))
}

mod exclusive {
    use super::*;

    #[test]
    fn a_new_sandbox_restores_from_the_bucket_alone() {
        Live::exclusive().run(async |t| {
            let store = Store::start(t).await?;
            let digest = start_cache(t, &store, Some("open sesame")).await?;
            take(t, "last", "cache-redis", "datafile").await?;
            addon::start(t).await?;
            store.serve("db", json!({"method": "files"}), Some("open sesame")).await?;
            addon::request_files(t, "files", "").await?;
            ends(t, "files", "Completed", "").await?;
            let password = t.secret("db-store-account-admin", "password").await?;
            let database = crate::sql::backups::archive_some_rows(t, &store).await?;

            t.renew_sandbox(&[]).await?;
            let store = Store::start(t).await?;
            put_secret(t, "passphrase", json!({"passphrase": "open sesame"})).await?;
            t.apply(include_str!("addon.yaml")).await?;
            let folder = format!("/{}", t.namespace);
            t.patch("BackupRepo", &t.namespace, json!({"metadata": {"annotations": {"ashlar.dev/import": folder}}}))
                .await?;
            t.wait_for("BackupRepo", &t.namespace, 120, |it| condition(it, "Imported")["message"] == "4 of 4 backups")
                .await?;

            crate::operations::request(t, "copy", "back", "Restore", json!({"restore": {"backupName": "last"}}))
                .await?;
            crate::operations::ends(t, "back", "Succeed", "").await?;
            assert_copy_has(t, &digest).await?;
            crate::sql::backups::find_the_rows(t, &database).await?;
            assert_eq!(
                eventually("the passwords", 60, async || t.secret("files-accounts", ".admin").await).await?,
                password
            );
            t.kubectl(&["delete", "backups", "--all", "--timeout=60s"]).await?;
            assert!(!store.files("/last/").await?.is_empty(), "an imported backup has taken its files along");
            Ok(())
        });
    }

    #[test]
    fn a_backup_keeps_up_with_the_engines_own_tool_in_bounded_memory() {
        Live::exclusive().run(async |t| {
        let store = Store::start(t).await?;
        // The pipe has the store's keys too, and here a gateway would share the two cores with both ends.
        t.patch("BackupRepo", &t.namespace, json!({"spec": {"directAccessNamespaces": [t.namespace]}})).await?;
        t.apply(&include_str!("../../../examples/postgresql.yaml").replace("replicas: 3", "replicas: 1").replace("cpu: \"1\"", "cpu: \"2\"")).await?;
        store.serve("pg", json!({"method": "pg-basebackup"}), None).await?;
        let shell = async |script: &str| t.exec("pg-postgresql-0", "postgresql", &["bash", "-euo", "pipefail", "-c", script]).await;
        let fill = "SELECT n, (SELECT string_agg(md5(n || '-' || i), ' ') FROM generate_series(1, 30) i) FROM generate_series(1, 300000) n";
        shell(&format!("psql -U postgres -c \"CREATE TABLE t0 AS {fill}\"")).await?;
        for copy in 1..size(2, 5) {
            shell(&format!("psql -U postgres -c 'CREATE TABLE t{copy} AS TABLE t0' -c CHECKPOINT")).await?;
        }
        let Bucket { endpoint, name, access_key_id, secret_access_key } = &store.bucket;
        let keys = format!("access_key_id = {access_key_id}\nsecret_access_key = {secret_access_key}");
        shell(&format!("echo '[storage]\ntype = s3\nendpoint = {endpoint}\nroot = {name}\n{keys}' >/tmp/conf")).await?;
        println!("the database has {}", shell("du -sh $PGDATA/base").await?);
        let mut ratios = Vec::new();
        for round in 0..size(1, 3) {
            let start = Instant::now();
            let push = "/ashlar/bin/datasafed -c /tmp/conf";
            shell(&format!("pg_basebackup -U postgres -D - -Ft -X fetch -c fast --no-manifest | zstd -1 | {push} push - piped")).await?;
            let piped = start.elapsed();
            shell(&format!("{push} rm piped")).await?;
            let (own, peak) = watch_worker("take", take(t, &format!("round-{round}"), "pg-postgresql", "pg-basebackup")).await?;
            println!("piped {piped:.1?}, worker {own:.1?} with {peak} MiB");
            ensure!(peak < 100);
            ratios.push(piped.as_secs_f64() / own.as_secs_f64());
        }
        t.create(copy_of(t, "pg", "copy", json!({"spec": {"restore": source("round-0", "")}})).await?).await?;
        let (time, peak) = watch_worker("restore", restored(t, "copy")).await?;
        ratios.sort_by(f64::total_cmp);
        let median = ratios[ratios.len() / 2];
        println!("median throughput {:.0}% of the pipe's; restored in {time:.1?} with {peak} MiB", 100.0 * median);
        store.empty().await?;
        ensure!(peak < 100, "the restore took {peak} MiB");
        ensure!(median >= 0.8 || !is_full_size(), "the worker is too slow");
        Ok(())
    });
    }
}
