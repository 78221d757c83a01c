//! Why a Cluster waits. Each test provokes a cause, checks that `ashlar why` names it, removes it, and checks that the
//! Cluster then becomes ready by itself.

mod operator;
mod outside;
mod references;
mod specs;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ashlar_e2e::{Test, eventually};
use serde_json::{Value, json};

/// A definition whose pod is ready at once. `changes` is merged into its spec, and `container` into its container.
fn definition(t: &Test, name: &str, changes: Value, container: Value) -> Value {
    let mut main = json!({
        "name": "main",
        "image": "local/busybox:1",
        "command": ["sh", "-c", "trap exit TERM; sleep inf & wait"],
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    json_patch::merge(&mut main, &container);
    let context = json!({"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}});
    let mut spec = json!({
        "serviceVersion": "1.0.0",
        "systemAccounts": [{"name": "admin", "initAccount": true}],
        "runtime": {"terminationGracePeriodSeconds": 2, "securityContext": context, "containers": [main]},
    });
    json_patch::merge(&mut spec, &changes);
    let metadata = json!({"name": format!("{}-{name}", t.namespace)});
    json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "ComponentDefinition", "metadata": metadata, "spec": spec})
}

/// A Cluster and a definition of the same name, with one component, `m`. Its pod is `NAME-m-0`.
pub struct Case<'a> {
    t: &'a Test,
    name: &'a str,
}

impl<'a> Case<'a> {
    pub async fn start(t: &'a Test, name: &'a str, component: Value) -> Result<Self> {
        Self::start_with(t, name, json!({}), json!({}), component).await
    }

    pub async fn start_with(
        t: &'a Test,
        name: &'a str,
        spec: Value,
        container: Value,
        component: Value,
    ) -> Result<Self> {
        let case = Self { t, name };
        case.define(spec, container).await?;
        case.create(component).await?;
        Ok(case)
    }

    async fn define(&self, spec: Value, container: Value) -> Result<()> {
        let mut definition = definition(self.t, self.name, spec, container);
        definition["metadata"]["annotations"] = json!({"apps.kubeblocks.io/skip-immutable-check": "true"});
        self.t.apply(&definition.to_string()).await
    }

    async fn create(&self, changes: Value) -> Result<()> {
        let mut component = json!({"name": "m", "componentDef": format!("{}-{}", self.t.namespace, self.name)});
        json_patch::merge(&mut component, &changes);
        self.t.create(crate::store::cluster(self.name, &[component])).await
    }

    pub async fn change(&self, field: &str, value: Value) -> Result<()> {
        self.t.set("Cluster", self.name, &format!("/spec/componentSpecs/0/{field}"), value).await
    }

    async fn why(&self) -> Result<(bool, Value)> {
        let output = self.t.ashlar(&["why", self.name, "-n", &self.t.namespace, "-o", "json"]).await?;
        Ok((output.status.success(), output.stdout.parse().map_err(|_| anyhow::anyhow!("{output:?}"))?))
    }

    /// `expected` is the reason, the object's kind and its name. Returns all that `why` says.
    async fn expect(&self, expected: [&str; 3], words: &str) -> Result<Value> {
        let is_it = |wait: &Value| {
            [&wait["reason"], &wait["object"]["kind"], &wait["object"]["name"]] == expected
                && wait["message"].as_str().is_some_and(|it| it.contains(words))
        };
        let context = format!("{} to wait for {expected:?} with {words:?}", self.name);
        let started = Instant::now();
        self.t
            .wait_for("Cluster", self.name, 120, |cluster| {
                let ready = cluster["status"]["conditions"]
                    .as_array()
                    .and_then(|all| all.iter().find(|it| it["type"] == "Ready"));
                is_it(&cluster["status"]["waits"][0])
                    && ready.is_some_and(|it| it["status"] == "False" && it["reason"] == expected[0])
            })
            .await
            .map_err(|error| error.context(context.clone()))?;
        println!("cause {}: {} shown after {:.1?}", self.name, expected[0], started.elapsed());
        self.expect_root(expected).await
    }

    async fn expect_root(&self, expected: [&str; 3]) -> Result<Value> {
        eventually(&format!("`why {}` to name {expected:?}", self.name), 60, async || {
            let (is_good, said) = self.why().await?;
            let cause = &said["cause"];
            ensure!(
                !is_good && [&cause["reason"], &cause["object"]["kind"], &cause["object"]["name"]] == expected,
                "it says {said}"
            );
            Ok(said)
        })
        .await
    }

    /// Waits until the Cluster is ready, after the cause has been removed.
    async fn finish(&self) -> Result<()> {
        let started = Instant::now();
        let first = self.t.get("Cluster", self.name).await?["status"]["waitingFor"].clone();
        while !first.is_null()
            && started.elapsed() < Duration::from_secs(120)
            && self.t.get("Cluster", self.name).await?["status"]["waitingFor"] == first
        {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        println!("cause {}: gone after {:.1?}", self.name, started.elapsed());
        self.t
            .wait_for("Cluster", self.name, 180, |it| {
                it["status"]["phase"] == "Running" && it["status"]["waits"].is_null()
            })
            .await?;
        eventually(&format!("`why {}` to succeed", self.name), 60, async || {
            let (is_good, said) = self.why().await?;
            ensure!(is_good && said["waiting"] == false && said["operatorRunning"] == true, "it says {said}");
            Ok(())
        })
        .await
    }
}
