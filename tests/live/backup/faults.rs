//! What can go wrong between a Redis and its store.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use anyhow::Result;
use ashlar_e2e::Live;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;

/// A proxy in front of the store. It passes on `allowance` bytes, and then cuts every connection until it gets more.
struct Proxy {
    endpoint: String,
    allowance: Arc<AtomicI64>,
}

impl Proxy {
    async fn before(store: &Store<'_>) -> Result<Self> {
        let address: std::net::SocketAddr = store.bucket.endpoint.trim_start_matches("http://").parse()?;
        let listener = TcpListener::bind((address.ip(), 0)).await?;
        let allowance = Arc::new(AtomicI64::new(i64::MAX));
        let proxy = Self { endpoint: format!("http://{}", listener.local_addr()?), allowance: allowance.clone() };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, address, allowance.clone()));
            }
        });
        Ok(proxy)
    }

    async fn cut_after(&self, bytes: i64, work: impl Future<Output = Result<()>>) -> Result<()> {
        self.allowance.store(bytes, Relaxed);
        work.await?;
        eventually("the upload", 120, async || {
            ensure!(self.allowance.load(Relaxed) <= 0);
            Ok(())
        })
        .await
    }

    fn open(&self) {
        self.allowance.store(i64::MAX, Relaxed);
    }
}

async fn relay(mut client: TcpStream, address: std::net::SocketAddr, allowance: Arc<AtomicI64>) -> Result<()> {
    let mut server = TcpStream::connect(address).await?;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_store, mut to_store) = server.split();
    let upwards = async {
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = from_client.read(&mut buffer).await? {
            ensure!(allowance.fetch_sub(count as i64, Relaxed) > 0);
            to_store.write_all(&buffer[..count]).await?;
        }
        Ok(())
    };
    tokio::select! {
        result = upwards => result,
        result = tokio::io::copy(&mut from_store, &mut to_client) => Ok(result.map(drop)?),
    }
}

pub async fn redis(t: &Test, cluster: &str, script: &str) -> Result<String> {
    let script = format!("export REDISCLI_AUTH=$REDIS_DEFAULT_PASSWORD; {script}");
    Ok(t.exec(&format!("{cluster}-redis-0"), "redis", &["sh", "-ec", &script]).await?.trim().into())
}

const DIGEST: &str = "redis-cli get noise | sha1sum";

/// Starts a Redis with 40 MB that do not compress, and so need an upload in three parts. Returns their digest.
pub async fn start_cache(t: &Test, store: &Store<'_>, passphrase: Option<&str>) -> Result<String> {
    t.apply(include_str!("../../../examples/redis.yaml")).await?;
    t.wait_running("cache").await?;
    store.serve("cache", json!({"method": "datafile"}), passphrase).await?;
    redis(t, "cache", &format!("head -c 40000000 /dev/urandom | redis-cli -x set noise >/dev/null; {DIGEST}")).await
}

pub async fn restore_cache(t: &Test, backup: &str) -> Result<()> {
    let mut cluster: Value = serde_saphyr::from_str(include_str!("../../../examples/redis.yaml"))?;
    json_patch::merge(&mut cluster, &json!({"metadata": {"name": "copy"}, "spec": {"restore": source(backup, "")}}));
    t.create(cluster).await
}

pub async fn assert_copy_has(t: &Test, digest: &str) -> Result<()> {
    restored(t, "copy").await?;
    assert_eq!(redis(t, "copy", DIGEST).await?, digest);
    remove_cluster(t, "copy").await
}

async fn retry_restore(t: &Test, after: &str) -> Result<()> {
    t.wait_reason("copy", &["RestoreFailed", after]).await?;
    assert!(t.pods("copy").await?.is_empty(), "a Cluster has started without its data");
    t.delete("Restore", name(&t.list("Restore", "app.kubernetes.io/instance=copy").await?[0])).await?;
    t.wait_for("Cluster", "copy", 60, |it| !waits(it).contains("RestoreFailed")).await.map(drop)
}

#[test]
fn a_store_that_goes_away_or_refuses_a_key_ends_in_a_clear_status_or_a_good_backup() {
    Live::concurrent().run(async |t| {
        let store = Store::start(t).await?;
        let digest = start_cache(t, &store, None).await?;
        let proxy = Proxy::before(&store).await?;
        request(t, "odd", "cache-redis", "wal-g").await?;
        ends(t, "odd", "Failed", "there are datafile").await?;

        store.set_key("wrong-key").await?;
        let repo = t.wait_for("BackupRepo", &t.namespace, 120, |it| it["status"]["phase"] == "Failed").await?;
        assert!(waits(&repo).contains("403") && !repo.to_string().contains(&store.bucket.access_key_id), "{repo}");
        request(t, "patient", "cache-redis", "datafile").await?;
        t.wait_for("Backup", "patient", 30, |it| waits(it).contains("RepositoryUnusable")).await?;
        assert!(t.ashlar(&["why", "backup/patient", "-n", &t.namespace]).await?.stdout.contains("403"));

        store.declare(json!({"endpoint": proxy.endpoint})).await?;
        proxy.cut_after(20 << 20, store.set_key(&store.bucket.secret_access_key)).await?;
        assert_eq!(t.get("Backup", "patient").await?["status"]["phase"], "Running");
        let secrets = t.list("Secret", "ashlar.dev/worker-of").await?;
        let settings = t.secret(name(&secrets[0]), "datasafed.conf").await?;
        assert!(settings.contains("ashlar-gateway") && !settings.contains(&store.bucket.secret_access_key));
        proxy.open();
        ends(t, "patient", "Completed", "").await?;

        t.patch("BackupPolicy", "cache-redis-backup-policy", json!({"spec": {"backoffLimit": 0}})).await?;
        let checked = t.get("BackupRepo", &t.namespace).await?["status"]["checked"].take();
        store.declare(json!({"endpoint": proxy.endpoint, "retries": "1"})).await?;
        t.wait_for("BackupRepo", &t.namespace, 60, |it| {
            it["status"]["checked"] != checked && it["status"]["phase"] == "Ready"
        })
        .await?;
        proxy.cut_after(20 << 20, request(t, "cut", "cache-redis", "datafile")).await?;
        let status = ends(t, "cut", "Failed", "").await?;
        assert!(status["failureReason"].as_str().unwrap_or_default().contains("cannot store"), "{status}");
        store.declare(json!({})).await?;
        t.wait_for("Backup", "cut", 120, |it| it["status"]["waits"].is_null() && it["status"]["actions"].is_array())
            .await?;
        assert_eq!(store.files("/cut/").await?, [""; 0]);

        let data = store.files("/patient/data").await?.concat();
        store.flip_a_bit(&data).await?;
        restore_cache(t, "patient").await?;
        t.wait_reason("copy", &["RestoreFailed"]).await?;
        t.wait_for("Backup", "patient", 30, |it| condition(it, "Intact")["status"] == "False").await?;
        store.flip_a_bit(&data).await?;
        retry_restore(t, "damaged").await?;
        assert_copy_has(t, &digest).await?;
        t.wait_for("Backup", "patient", 30, |it| condition(it, "Intact")["status"] == "True").await?;

        // The store's keys go with the namespace, which must not wait for them.
        t.delete("Namespace", &t.namespace).await?;
        t.wait_gone("Namespace", &t.namespace).await?;
        let repo = t.get("BackupRepo", &t.namespace).await?;
        assert!(condition(&repo, "LeftBehind")["message"].to_string().contains(&t.namespace), "{repo}");
        let warnings = t.list_in("default", "Event", "").await?;
        assert!(warnings.iter().any(|it| it["reason"] == "LeftBehind" && it["involvedObject"]["name"] == t.namespace));
        t.kubectl(&["create", "namespace", &t.namespace]).await?;
        store.set_key(&store.bucket.secret_access_key).await?;
        let import = json!({"metadata": {"annotations": {"ashlar.dev/import": format!("/{}", t.namespace)}}});
        t.patch("BackupRepo", &t.namespace, import).await?;
        t.wait_for("Backup", "patient", 180, |it| it["status"]["phase"] == "Completed").await?;
        t.wait_for("BackupRepo", &t.namespace, 30, |it| condition(it, "LeftBehind").is_null()).await?;
        t.patch("Backup", "patient", json!({"spec": {"deletionPolicy": "Delete"}})).await?;
        store.empty().await
    });
}

#[test]
fn a_schedule_verifies_its_backups_and_keeps_the_latest() {
    Live::concurrent().run(async |t| {
        let store = Store::start(t).await?;
        t.apply(include_str!("../../../examples/redis.yaml")).await?;
        t.patch("Cluster", "cache", json!({"metadata": {"annotations": {"ashlar.dev/verify": "true"}}})).await?;
        store.serve("cache", json!({"enabled": true, "method": "aof"}), None).await?;
        t.wait_for("Cluster", "cache", 30, |it| condition(it, "Backup")["message"].to_string().contains("datafile"))
            .await?;

        store.serve("cache", json!({"method": "datafile", "cronExpression": "* * * * *"}), None).await?;
        let first = eventually("a verified backup", 300, async || {
            let backups = t.list("Backup", "").await?;
            let first = backups.first().context("there is none")?;
            ensure!(condition(first, "Verified")["status"] == "True", "{}", first["status"]);
            Ok(name(first).to_owned())
        })
        .await?;
        assert_eq!(condition(&t.get("Cluster", "cache").await?, "Backup")["status"], "True");
        store.serve("cache", json!({"enabled": false}), None).await?;
        for backup in t.list("Backup", "").await?.iter().skip(1) {
            t.delete("Backup", name(backup)).await?;
        }
        t.patch("Backup", &first, json!({"spec": {"retentionPeriod": "1s"}})).await?;
        t.wait_for("Backup", &first, 60, |it| waits(it).contains("the latest of its method")).await?;

        crate::operations::request(t, "cache", "again", "Backup", json!({"backup": {"backupName": "second"}})).await?;
        crate::operations::ends(t, "again", "Succeed", "").await?;
        t.wait_gone("Backup", &first).await?;
        assert_eq!(store.files(&first).await?, [""; 0]);
        eventually("the scratch Clusters to go", 120, async || {
            ensure!(t.list("Cluster", "").await?.len() == 1);
            Ok(())
        })
        .await?;

        t.patch("Cluster", "cache", json!({"spec": {"terminationPolicy": "WipeOut"}})).await?;
        remove_cluster(t, "cache").await?;
        t.wait_gone("Backup", "second").await?;
        store.empty().await
    });
}

mod exclusive {
    use super::*;

    #[test]
    fn a_backup_outlasts_its_operator_and_opens_only_with_its_passphrase() {
        Live::exclusive().run(async |t| {
            let store = Store::start(t).await?;
            let digest = start_cache(t, &store, Some("open sesame\n")).await?;
            request(t, "sealed", "cache-redis", "datafile").await?;
            eventually("a worker", 60, async || {
                ensure!(!t.list("Pod", "ashlar.dev/worker-of").await?.is_empty());
                Ok(())
            })
            .await?;
            t.kill_operator().await?;
            ends(t, "sealed", "Completed", "").await?;
            assert_eq!(store.files("data.zst.sealed").await?.len(), 1);

            put_secret(t, "passphrase", json!({"passphrase": "open barley"})).await?;
            restore_cache(t, "sealed").await?;
            t.wait_reason("copy", &["RestoreFailed"]).await?;
            put_secret(t, "passphrase", json!({"passphrase": "open sesame"})).await?;
            retry_restore(t, "the passphrase is not the one").await?;
            assert_copy_has(t, &digest).await?;
            no_workers(t).await?;

            // No pod can start in a namespace that is being deleted, and the store's keys must outlive it.
            t.patch("Cluster", "cache", json!({"spec": {"terminationPolicy": "WipeOut"}})).await?;
            let keys =
                json!({"accessKeyId": store.bucket.access_key_id, "secretAccessKey": store.bucket.secret_access_key});
            let secret =
                json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": t.namespace}, "stringData": keys});
            t.kubectl_with_input(&["apply", "--namespace=ashlar-system", "--filename=-"], &secret.to_string()).await?;
            let credential = json!({"name": t.namespace, "namespace": "ashlar-system"});
            t.patch("BackupRepo", &t.namespace, json!({"spec": {"credential": credential}})).await?;
            t.delete("Namespace", &t.namespace).await?;
            t.wait_gone("Backup", "sealed").await?;
            assert_eq!(store.files("").await?, [""; 0]);
            t.kubectl(&["delete", "secret", "--namespace=ashlar-system", &t.namespace]).await.map(drop)
        });
    }
}
