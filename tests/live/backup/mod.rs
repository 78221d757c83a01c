//! Backups and restores, on the sandbox's S3 server. Those of each engine are beside its other tests.

mod addon;
mod faults;
mod scale;
pub mod workers;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Test, eventually, name, resource, waits};
use ashlar_repository::{Depth, Repository, Settings};
use ashlar_sandbox::Bucket;
use serde_json::{Value, json};

/// A BackupRepo of the test's own, with the name of its namespace.
pub struct Store<'a> {
    t: &'a Test,
    pub bucket: Bucket,
}

impl<'a> Store<'a> {
    pub async fn start(t: &'a Test) -> Result<Self> {
        Self::start_with(t, json!({})).await
    }

    pub async fn start_with(t: &'a Test, config: Value) -> Result<Self> {
        let sandbox = t.sandbox.clone();
        let store = Self { t, bucket: t.on_host(async move { sandbox.start_object_store(&drop).await }).await? };
        store.set_key(&store.bucket.secret_access_key).await?;
        store.declare(config).await?;
        t.wait_for("BackupRepo", &t.namespace, 180, |it| it["status"]["phase"] == "Ready").await?;
        Ok(store)
    }

    /// Stores the key with the line break that `echo` leaves.
    async fn set_key(&self, key: &str) -> Result<()> {
        let keys = json!({"accessKeyId": self.bucket.access_key_id, "secretAccessKey": format!("{key}\n")});
        put_secret(self.t, "store-keys", keys).await
    }

    async fn declare(&self, config: Value) -> Result<()> {
        let mut spec = json!({
            "storageProviderRef": "minio",
            "accessMethod": "Tool",
            "pvReclaimPolicy": "Retain",
            "pathPrefix": "site",
            "config": {"endpoint": self.bucket.endpoint, "bucket": self.bucket.name},
            "credential": {"name": "store-keys", "namespace": self.t.namespace},
        });
        json_patch::merge(&mut spec["config"], &config);
        self.t.apply(&object("BackupRepo", &self.t.namespace, spec).to_string()).await
    }

    pub fn repository(&self) -> Result<Repository> {
        let Bucket { endpoint, name, access_key_id, secret_access_key, .. } = &self.bucket;
        let text = format!(
            "[storage]\ntype = s3\nendpoint = {endpoint}\nroot = {name}\naccess_key_id = {access_key_id}\nsecret_access_key = {secret_access_key}\n"
        );
        Repository::open(&Settings::parse(&text)?.location()?.0, "", None)
    }

    /// Flips a bit in the middle of a file. Doing so again repairs it.
    pub async fn flip_a_bit(&self, path: &str) -> Result<()> {
        let repository = self.repository()?;
        let read = |file: &mut dyn std::io::Read| {
            let mut bytes = Vec::new();
            Ok(file.read_to_end(&mut bytes).map(|_| bytes)?)
        };
        let mut bytes = repository.read(path, false, read).await?;
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        repository.push(path, std::io::Cursor::new(bytes), None, std::future::pending()).await.map(drop)
    }

    /// Sends the backups over TLS, with a certificate of a private authority.
    pub async fn use_tls(&self) -> Result<()> {
        let checked = self.t.get("BackupRepo", &self.t.namespace).await?["status"]["checked"].take();
        self.declare(json!({"endpoint": self.bucket.tls_endpoint, "caCert": self.bucket.authority})).await?;
        let is_ready = |it: &Value| it["status"]["checked"] != checked && it["status"]["phase"] == "Ready";
        self.t.wait_for("BackupRepo", &self.t.namespace, 120, is_ready).await.map(drop)
    }

    pub async fn files(&self, within: &str) -> Result<Vec<String>> {
        let entries = self.repository()?.list(&format!("site/{}/", self.t.namespace), Depth::All).await?;
        Ok(entries.into_iter().filter(|it| !it.is_folder && it.path.contains(within)).map(|it| it.path).collect())
    }

    /// Sends a Cluster's backups here. `backup` is the rest of its `spec.backup`.
    pub async fn serve(&self, cluster: &str, mut backup: Value, passphrase: Option<&str>) -> Result<()> {
        backup["repoName"] = self.t.namespace.as_str().into();
        if let Some(passphrase) = passphrase {
            put_secret(self.t, "passphrase", json!({"passphrase": passphrase})).await?;
        }
        let annotations = json!({"ashlar.dev/backup-passphrase": passphrase.map(|_| "passphrase")});
        self.t
            .patch("Cluster", cluster, json!({"metadata": {"annotations": annotations}, "spec": {"backup": backup}}))
            .await?;
        self.t.wait_running(cluster).await.map(drop)
    }

    /// Deletes every Backup, and waits until neither a file nor a worker is left.
    pub async fn empty(&self) -> Result<()> {
        self.t.kubectl(&["delete", "backups", "--all", "--timeout=180s"]).await?;
        ensure!(self.files("").await?.is_empty(), "{:?} remain", self.files("").await?);
        no_workers(self.t).await
    }
}

pub async fn enable_snapshots(t: &Test) -> Result<()> {
    t.ashlar(&["sandbox", "snapshots"]).await?.success().map(drop)
}

/// Runs `ashlar restore` in the test's namespace, and returns all that it printed.
pub async fn run_restore(t: &Test, args: &[&str]) -> Result<String> {
    let output = t.ashlar(&[&["restore", "-n", &t.namespace, "--timeout", "420"], args].concat()).await?;
    let notices = output.stderr.clone();
    Ok(output.success()? + &notices)
}

pub async fn put_secret(t: &Test, name: &str, data: Value) -> Result<()> {
    t.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}).to_string())
        .await
}

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": resource(kind).api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

async fn no_workers(t: &Test) -> Result<()> {
    eventually("the workers to go", 60, async || {
        let left = t.kubectl(&["get", "pods,secrets", "--selector=ashlar.dev/worker-of", "--output=name"]).await?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
    .await
}

/// `component` is the full name of the Component, such as `db-store`.
pub async fn request(t: &Test, name: &str, component: &str, method: &str) -> Result<()> {
    let spec = json!({"backupPolicyName": format!("{component}-backup-policy"), "backupMethod": method});
    t.create(object("Backup", name, spec)).await
}

/// Waits until a Backup ends in `phase` with `words` in its message, and returns its status.
pub async fn ends(t: &Test, name: &str, phase: &str, words: &str) -> Result<Value> {
    let status =
        t.wait_for("Backup", name, 400, |it| it["status"]["completionTimestamp"].is_string()).await?["status"].take();
    ensure!(
        status["phase"] == phase && status["message"].as_str().unwrap_or_default().contains(words),
        "{name} is {status}"
    );
    Ok(status)
}

pub async fn take(t: &Test, name: &str, component: &str, method: &str) -> Result<Value> {
    request(t, name, component, method).await?;
    ends(t, name, "Completed", "").await
}

pub fn source(backup: &str, time: &str) -> Value {
    json!({"source": {"apiGroup": "dataprotection.kubeblocks.io", "kind": "Backup", "name": backup}, "pitr": time})
}

/// The manifest of a Cluster like `original`, with `changes` merged in.
pub async fn copy_of(t: &Test, original: &str, name: &str, changes: Value) -> Result<Value> {
    let mut cluster = object("Cluster", name, t.get("Cluster", original).await?["spec"].take());
    json_patch::merge(&mut cluster, &json!({"spec": {"backup": null}}));
    json_patch::merge(&mut cluster, &changes);
    Ok(cluster)
}

pub fn condition<'v>(object: &'v Value, kind: &str) -> &'v Value {
    object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|it| it["type"] == kind)
        .unwrap_or(&Value::Null)
}

pub async fn restored(t: &Test, cluster: &str) -> Result<()> {
    let is_over = |it: &Value| condition(it, "Restore")["status"] == "True" || waits(it).contains("RestoreFailed");
    let found = t.wait_for("Cluster", cluster, 420, is_over).await?;
    ensure!(condition(&found, "Restore")["status"] == "True", "{}", waits(&found));
    t.wait_running(cluster).await.map(drop)
}

pub async fn remove_cluster(t: &Test, cluster: &str) -> Result<()> {
    t.delete("Cluster", cluster).await?;
    t.wait_gone("Cluster", cluster).await
}

/// Waits until a continuous Backup has a recovery window, and returns its name.
pub async fn archive_with_window(t: &Test) -> Result<String> {
    eventually("a recovery window", 300, async || {
        let logs = t.list("Backup", "dataprotection.kubeblocks.io/backup-type=Continuous").await?;
        let log = logs.first().context("no log is archived")?;
        ensure!(log["status"]["recoveryWindows"].is_array(), "{}", log["status"]);
        Ok(name(log).into())
    })
    .await
}
