//! Backups by an add-on's own ActionSets, into a repository that is a volume.

use ashlar_e2e::Live;

use super::*;
use crate::store;

pub async fn start(t: &Test) -> Result<()> {
    t.apply(include_str!("addon.yaml")).await?;
    store::start(t, 1).await?;
    t.exec("db-store-0", "store", &["sh", "-c", "echo hello >/data/letter"]).await.map(drop)
}

pub async fn request_files(t: &Test, name: &str, note: &str) -> Result<()> {
    let spec = json!({"backupPolicyName": "db-store-backup-policy", "backupMethod": "files", "parameters": [{"name": "note", "value": note}]});
    t.create(object("Backup", name, spec)).await
}

pub async fn use_volume(t: &Test) -> Result<()> {
    let spec = json!({"storageProviderRef": "pvc", "pvReclaimPolicy": "Delete", "volumeCapacity": "1Gi"});
    t.apply(&object("BackupRepo", &t.namespace, spec).to_string()).await?;
    t.patch("BackupPolicy", "db-store-backup-policy", json!({"spec": {"backupRepoName": t.namespace}})).await
}

#[test]
fn an_add_ons_scripts_make_and_restore_full_incremental_and_continuous_backups() {
    Live::concurrent().run(async |t| {
        start(t).await?;
        use_volume(t).await?;
        // This backup also puts the repository's volume on the node that has the database's volume.
        request_files(t, "broken", "fail").await?;
        ends(t, "broken", "Failed", "").await?;
        request(t, "log", "db-store", "log").await?;
        t.wait_for("Backup", "log", 120, |it| waits(it).contains("NoBaseBackup")).await?;
        request_files(t, "full", "costs $(PORT)").await?;
        let status = ends(t, "full", "Completed", "").await?;
        assert!(status["extras"] == json!([{"note": "costs $(PORT)"}]) && status["totalSize"] != "0", "{status}");
        take(t, "first", "db-store", "increment").await?;
        let end = take(t, "second", "db-store", "increment").await?["completionTimestamp"].take();

        let time = end.as_str().context("no time")?;
        let desired = json!({"store": {"name": "log", "namespace": t.namespace, "restoreTime": time}}).to_string();
        let copy = copy_of(
            t,
            "db",
            "copy",
            json!({"metadata": {"annotations": {"kubeblocks.io/restore-from-backup": desired}}}),
        )
        .await?;
        let password = t.secret("db-store-account-admin", "password").await?;
        t.wait_for("Backup", "log", 60, |it| it["status"]["timeRange"]["end"].as_str() >= Some(time)).await?;
        remove_cluster(t, "db").await?;
        t.create(copy).await?;
        t.exec(
            "journal",
            "journal",
            &["wget", "-qO-", "--post-data=promote copy-store-0", "http://127.0.0.1:8080/cgi-bin/report"],
        )
        .await?;
        restored(t, "copy").await?;
        assert_eq!(t.secret("copy-store-account-admin", "password").await?, password);
        let read = async |file| t.exec("copy-store-0", "store", &["cat", file]).await;
        let until = time.replace('T', " ").replace('Z', " UTC");
        assert_eq!(read("/data/letter").await?, format!("hello\nafter full\nafter first\nuntil {until} on second\n"));
        // Once for the broken backup, however often it was tried, and once for this one.
        assert_eq!(read("/data/hooks").await?, "prepared\nprepared\nrestored\n");
        assert!(read("/data/extras").await?.contains("costs"));

        t.delete("Backup", "full").await?;
        t.wait_for("Backup", "full", 30, |it| waits(it).contains("Backup first builds on it")).await?;
        t.kubectl(&["delete", "backups", "--all", "--timeout=180s"]).await?;
        no_workers(t).await
    });
}

#[test]
fn a_restore_takes_no_existing_volume_and_no_second_source() {
    Live::concurrent().run(async |t| {
        start(t).await?;
        use_volume(t).await?;
        for name in ["full", "other"] {
            request_files(t, name, "").await?;
            ends(t, name, "Completed", "").await?;
        }
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let metadata = json!({"name": "data-taken-store-0"});
        t.create(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}))
            .await?;
        let desired = |name| json!({"spec": {"restore": source(name, "")}});
        t.create(copy_of(t, "db", "taken", desired("full")).await?).await?;
        t.wait_reason("taken", &["NameTaken", "data-taken-store-0"]).await?;
        assert!(t.get("Pod", "taken-store-0").await.is_err());

        // The pod of `copy` never gets a role, so its restore does not end.
        remove_cluster(t, "taken").await?;
        t.create(copy_of(t, "db", "copy", desired("full")).await?).await?;
        t.wait_for("Pod", "copy-store-0", 120, |it| it["metadata"].is_object()).await?;
        t.patch("Cluster", "copy", desired("other")).await?;
        t.wait_reason("copy", &["already been filled from", "/full"]).await?;
        t.kubectl(&["delete", "backups", "--all", "--timeout=180s"]).await.map(drop)
    });
}
