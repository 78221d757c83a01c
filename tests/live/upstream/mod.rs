//! KubeBlocks and its add-ons as upstream publishes them, from the folder `ASHLAR_UPSTREAM`. `docs/migrating.md` says
//! what that holds, and likewise for RabbitMQ's cluster operator. Each test wipes the sandbox before and after.

mod add_ons;
mod cluster_operator;
mod takeover;

use std::{env, fs};

use anyhow::{Context, Result};
use ashlar_e2e::{Live, Test};
use serde_json::{Value, json};

use crate::operations;
use crate::redis::client::{Route, Target};
use crate::redis::with_role;

fn path(relative: &str) -> String {
    format!("{}/{relative}", env::var("ASHLAR_UPSTREAM").expect("ASHLAR_UPSTREAM"))
}

async fn ashlar(t: &Test, line: &str) -> Result<String> {
    t.ashlar(&Vec::from_iter(line.split(' '))).await?.success().with_context(|| line.to_owned())
}

/// `body` gets a Kubernetes with no operator, on whose nodes are upstream's images and `ashlar:test`.
fn on_a_bare_sandbox(body: impl AsyncFnOnce(&Test) -> Result<()> + Send) {
    with_images(&path("images"), body);
}

fn with_images(folder: &str, body: impl AsyncFnOnce(&Test) -> Result<()> + Send) {
    Live::exclusive().run(async |t| {
        t.renew_sandbox(&["--bare"]).await?;
        let own = tempfile::NamedTempFile::new()?;
        ashlar(t, &format!("image {} --name ashlar:test", own.path().display())).await?;
        for archive in fs::read_dir(folder)?.flatten().map(|it| it.path()).chain([own.path().into()]) {
            t.ashlar(&["sandbox", "load", &archive.to_string_lossy()]).await?.success()?;
        }
        body(t).await?;
        t.renew_sandbox(&[]).await
    });
}

/// Runs `install`, `uninstall` or `adopt`.
async fn on_the_cluster(t: &Test, line: &str) -> Result<ashlar_e2e::Output> {
    let mut command = std::process::Command::new(crate::ASHLAR);
    command.args(line.split(' '));
    t.run(command, "").await
}

async fn install_add_on(t: &Test, name: &str) -> Result<()> {
    t.kubectl(&["create", "--namespace=default", "-f", &path(&format!("addons/{name}.yaml"))]).await.map(drop)
}

fn component(name: &str, version: &str, replicas: u32) -> Value {
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    json!({
        "name": name,
        "serviceVersion": version,
        "replicas": replicas,
        "disableExporter": true,
        "resources": {"limits": {"memory": "512Mi"}, "requests": {"memory": "128Mi"}},
        "volumeClaimTemplates": [{"name": "data", "spec": claim}],
    })
}

/// Redis or Valkey with its Sentinels.
#[derive(Clone, Copy)]
struct Replicated {
    engine: &'static str,
    topology: &'static str,
    version: &'static str,
}

const VALKEY: Replicated = Replicated { engine: "valkey", topology: "replication-9", version: "9.0.0" };

impl Replicated {
    fn cluster(self, name: &str) -> Value {
        let components =
            [component(self.engine, self.version, 2), component(&format!("{}-sentinel", self.engine), self.version, 3)];
        let mut cluster = crate::store::cluster(name, &components);
        cluster["spec"]["clusterDef"] = self.engine.into();
        cluster["spec"]["topology"] = self.topology.into();
        cluster
    }

    /// The Service that follows the role label.
    async fn target(self, t: &Test, cluster: &str) -> Result<Target> {
        let password = t.secret(&format!("{cluster}-{}-account-default", self.engine), "password").await?;
        Ok(Target::new(t.host(&format!("{cluster}-{0}-{0}", self.engine)), 6379, &password, Route::Direct))
    }

    async fn wait_primary_other_than(t: &Test, old: &str) -> Result<()> {
        ashlar_e2e::eventually("another primary", 120, async || {
            with_role(t, "db", "primary", 1).await?.pop().filter(|new| new != old).context("it is the old one")
        })
        .await
        .map(drop)
    }

    async fn switch_over(self, t: &Test) -> Result<()> {
        let old = with_role(t, "db", "primary", 1).await?;
        let new = with_role(t, "db", "secondary", 1).await?;
        let desired = json!([{"componentName": self.engine, "instanceName": old[0], "candidateName": new[0]}]);
        operations::succeeds(t, "switch", "Switchover", json!({"switchover": desired})).await?;
        Self::wait_primary_other_than(t, &old[0]).await
    }

    async fn scale(self, t: &Test, replicas: usize) -> Result<()> {
        // KubeBlocks puts the components in another order.
        let is_first = t.get("Cluster", "db").await?["spec"]["componentSpecs"][0]["name"] == self.engine;
        let field = format!("/spec/componentSpecs/{}/replicas", u8::from(!is_first));
        t.set("Cluster", "db", &field, json!(replicas)).await?;
        t.wait_running("db").await?;
        with_role(t, "db", "secondary", replicas - 1).await?;
        let target = self.target(t, "db").await?;
        ashlar_e2e::eventually("the replicas to be connected", 90, async || {
            let info: String = target.ask(&["INFO", "replication"]).await?;
            anyhow::ensure!(info.contains(&format!("connected_slaves:{}", replicas - 1)), "{info}");
            Ok(())
        })
        .await
    }

    async fn reconfigure(self, t: &Test, policy: &str) -> Result<()> {
        operations::reconfigure(t, ["db", self.engine], &[("maxmemory-policy", policy)], ["Succeed", ""]).await?;
        self.expect_policy(t, policy).await
    }

    async fn expect_policy(self, t: &Test, policy: &str) -> Result<()> {
        let setting: Vec<String> = self.target(t, "db").await?.ask(&["CONFIG", "GET", "maxmemory-policy"]).await?;
        assert_eq!(setting[1], policy);
        Ok(())
    }

    /// Into the Cluster `copy`, which has the passwords of the original.
    async fn restore(self, t: &Test, backup: &str, original: &Target) -> Result<Target> {
        let mut cluster = self.cluster("copy");
        cluster["spec"]["restore"] = crate::backup::source(backup, "");
        t.create(cluster).await?;
        crate::backup::restored(t, "copy").await?;
        let target = self.target(t, "copy").await?;
        assert!(target.password == original.password, "the copy has another password");
        Ok(target)
    }
}
