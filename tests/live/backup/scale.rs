//! Backups over time: a stalled restore, and the loss of the whole cluster.

use std::time::{Duration, Instant};

use ashlar_e2e::{Live, size};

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
}
