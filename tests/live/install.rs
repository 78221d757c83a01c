//! `ashlar install`, the Helm chart and the image archive, on a Kubernetes that starts out with nothing of Ashlar.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, PrivateSandbox, eventually};
use serde_json::{Value, json};

const IMAGES: [&str; 2] = ["local/shipped:1", "local/shipped:2"];
const POD: &str = "cache-redis-0";
const WATCHING: &str = "watchNamespaces: [default]\nimagePullSecrets: [key]\n";

/// Splits a command line that has no quotes.
fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

/// A private sandbox in which a test installs the operator as a user would.
struct Installation<'a>(PrivateSandbox<'a>);

impl<'a> Deref for Installation<'a> {
    type Target = PrivateSandbox<'a>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Installation<'_> {
    async fn ashlar(&self, line: &str) -> Result<String> {
        self.run(&words(line)).await?.success().with_context(|| line.to_owned())
    }

    async fn get(&self, what: &str) -> Result<Value> {
        Ok(self.ashlar(&format!("sandbox kubectl get {what} -o json")).await?.parse()?)
    }

    async fn names(&self, what: &str) -> Result<String> {
        self.ashlar(&format!("sandbox kubectl get {what} --ignore-not-found -o name")).await
    }

    async fn install(&self, values: &str) -> Result<ashlar_e2e::Output> {
        self.write("values.yaml", values)?;
        self.run(&["install", "-n", "data", "--image", IMAGES[0], "-f", "values.yaml"]).await
    }

    async fn expect_why(&self, namespace: &str, text: &str) -> Result<()> {
        eventually(text, 120, async || {
            let said = self.run(&["why", "cache", "-n", namespace, "--operator-namespace", "data"]).await?;
            ensure!(said.stdout.contains(text), "{said:?}");
            Ok(())
        })
        .await
    }

    /// A value that changes if the pod is replaced or its container restarts.
    async fn pod_identity(&self) -> Result<Value> {
        let pod = self.get(&format!("pod {POD}")).await?;
        Ok(json!([pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["containerID"]]))
    }

    /// Shows that an operator is at work.
    async fn expect_repair(&self) -> Result<()> {
        self.ashlar("sandbox kubectl delete service cache-redis-redis --wait=false").await?;
        eventually("the Service to return", 60, async || {
            let service = self.get("service cache-redis-redis").await?;
            ensure!(service["metadata"]["deletionTimestamp"].is_null(), "it is still the old one");
            Ok(())
        })
        .await
    }

    async fn leader(&self) -> Result<String> {
        let lease = self.get("lease -n data").await?;
        Ok(lease["items"][0]["spec"]["holderIdentity"].as_str().context("nobody leads")?.into())
    }
}

async fn start_bare<'a>(t: &'a ashlar_e2e::Test, nodes: u8) -> Result<Installation<'a>> {
    let private = Installation(PrivateSandbox::new(t)?);
    private.write("redis.yaml", include_str!("../../examples/redis.yaml"))?;
    private.ashlar(&format!("up --bare --nodes {nodes}")).await?;
    assert_eq!(private.names("crds").await?, "");
    for image in IMAGES {
        private.ashlar(&format!("image ashlar.tar --name {image}")).await?;
        private.ashlar("sandbox load ashlar.tar").await?;
    }
    Ok(private)
}

#[test]
fn a_database_outlasts_an_upgrade_and_an_uninstall() {
    Live::concurrent().run(async |t| {
        let private = start_bare(t, 2).await?;
        private.install("watchNamespaces: [absent]").await?.assert_failure(&["absent", "does not exist"]);
        private.install("tolerations: [{keys: a}]").await?.assert_failure(&["keys", "Nothing was applied"]);
        assert_eq!(private.names("crds").await?, "");

        // The sandbox has no image under this name.
        private.install(&format!("{WATCHING}registryMirrors: {{docker.io: ashlar.local/hub}}")).await?.success()?;
        let operators = private.get("pods -n data").await?;
        let nodes = operators["items"].as_array().into_iter().flatten().map(|pod| pod["spec"]["nodeName"].as_str());
        assert_eq!(BTreeSet::from_iter(nodes), [Some("node1"), Some("node2")].into());
        private.ashlar("sandbox kubectl create namespace other").await?;
        for namespace in ["default", "other"] {
            private.ashlar(&format!("sandbox kubectl apply -n {namespace} -f redis.yaml")).await?;
        }
        private.expect_why("other", "does not watch the namespace other").await?;
        let right = "sandbox kubectl auth can-i list secrets -n other --as system:serviceaccount:data:ashlar-operator";
        assert_eq!(private.run(&words(right)).await?.stdout, "no\n");
        private.expect_why("default", "image ashlar.local/hub/library/redis:").await?;
        private.install(WATCHING).await?.success()?;
        private.expect_why("default", "is Running, and waits for nothing").await?;
        assert_eq!(private.get(&format!("pod {POD}")).await?["spec"]["imagePullSecrets"], json!([{"name": "key"}]));
        let pod_identity = private.pod_identity().await?;

        private.ashlar(&format!("install -n data --image {}", IMAGES[1])).await?;
        assert_eq!(private.run(&words(right)).await?.stdout, "no\n", "the values are remembered");
        private.expect_repair().await?;
        private.run(&["install", "--image", IMAGES[1]]).await?.assert_failure(&["give --namespace data"]);
        private
            .install("engines: [mysql]")
            .await?
            .assert_failure(&["Cluster default/cache runs on the built-in redis"]);

        private.ashlar("sandbox kubectl delete cluster cache -n other").await?;
        private.ashlar("sandbox kubectl annotate clusterdefinition valkey kubeblocks.io/crd-api-version=v1").await?;
        private.ashlar("sandbox kubectl label clusterdefinition valkey ashlar.dev/part-").await?;
        let output = private.install("engines: [redis, valkey]").await?;
        assert!(output.status.success() && output.stderr.contains("the built-in valkey is left out"), "{output:?}");
        assert_eq!(private.names("rolebinding ashlar-operator").await?, "");
        eventually("the other engines to go", 60, async || {
            let left = private.names("clusterdefinitions,componentdefinitions").await?;
            let others = Vec::from_iter(left.lines().filter(|name| !name.contains("/redis")));
            ensure!(others == ["clusterdefinition.apps.kubeblocks.io/valkey"], "{left}");
            Ok(())
        })
        .await?;
        private.expect_repair().await?;

        private.ashlar("uninstall -n data").await?;
        let kinds = "deployments,clusterroles,clusterrolebindings,rolebindings,serviceaccounts,pdb,configmaps";
        assert_eq!(private.names(&format!("{kinds} -A -l ashlar.dev/part=operator")).await?, "");
        private.expect_why("default", "no operator is running").await?;
        assert_eq!(private.pod_identity().await?, pod_identity);
        assert!(private.ashlar("uninstall -n data").await?.contains("not installed"));

        private
            .ashlar("sandbox kubectl annotate crd queues.rabbitmq.com controller-gen.kubebuilder.io/version=v1")
            .await?;
        private.install("").await?.assert_failure(&["queues.rabbitmq.com is another operator's"]);
        private.install("{controllers: [clusters], engines: [redis], replicas: 1}").await?.success()?;
        private.expect_repair().await?;
        private.expect_why("default", "is Running, and waits for nothing").await?;
        assert_eq!(private.pod_identity().await?, pod_identity);
        Ok(())
    });
}

#[test]
fn helm_renders_what_install_applies() {
    Live::concurrent().run(async |t| {
        let folder = tempfile::tempdir()?;
        let path = |name| folder.path().join(name).display().to_string();
        let chart = path("chart");
        let values = path("values.yaml");
        t.ashlar(&["chart", &chart]).await?.success()?;
        t.ashlar(&["chart", &chart]).await?.assert_failure(&["is not empty"]);
        let objects = |text: String| -> Result<Vec<Value>> {
            let mut objects: Vec<Value> = serde_saphyr::from_multiple(&text)?;
            objects.retain(|it| !matches!(it["kind"].as_str(), None | Some("Namespace" | "CustomResourceDefinition")));
            objects.sort_by_key(|it| format!("{} {} {}", it["kind"], it["metadata"]["namespace"], it["metadata"]["name"]));
            Ok(objects)
        };
        let helm = ["sandbox", "helm", "template", &chart, "-n", "data", "-f", &values];
        let every_value = "watchNamespaces: [a, data], imagePullSecrets: [key], registryMirrors: {a.io: b.io, c.io: d.io}, \
            clusterDomain: 'x: {{y}}', engines: [redis], replicas: 3, addOnRoles: true, resources: {requests: null, limits: {cpu: 1}}, \
            nodeSelector: {zone: 'on'}, tolerations: [{operator: Exists}]";
        for given in ["", "controllers: [topology], replicas: 1, watchNamespaces: null", every_value] {
            std::fs::write(&values, format!("---\n{{image: 'a:1', {given}}}"))?;
            let ours = objects(t.ashlar(&["install", "--dry-run", "-n", "data", "-f", &values]).await?.success()?)?;
            let helms = objects(t.ashlar(&helm).await?.success()?)?;
            assert!(ours.len() > 5 && ours.len() == helms.len(), "{} and {} for {given}", ours.len(), helms.len());
            ours.iter().zip(&helms).for_each(|(ours, helms)| assert_eq!(ours, helms));
        }
        for (given, error) in [("replicas: 1", "set image"), ("image: a\nengine: [redis]", "engine")] {
            std::fs::write(&values, given)?;
            let output = t.ashlar(&helm).await?;
            assert!(!output.status.success() && output.stderr.contains(error), "{output:?}");
        }
        Ok(())
    });
}

#[test]
fn helm_installs_upgrades_and_uninstalls() {
    Live::concurrent().run(async |t| {
        let private = start_bare(t, 2).await?;
        private.ashlar("chart chart").await?;
        let helm = |image| {
            format!(
                "sandbox helm upgrade --install ashlar ./chart -n data --create-namespace --wait --set image={image}"
            )
        };
        private.ashlar(&helm(IMAGES[0])).await?;
        let release = private.get("secret -n data -l owner=helm").await?;
        let stored = release["items"][0]["data"]["release"].as_str().context("no release")?.len() * 3 / 4;
        println!("Helm's release takes {} of 1024 KiB", stored >> 10);
        private.ashlar("sandbox kubectl apply -f redis.yaml").await?;
        private.expect_why("default", "is Running, and waits for nothing").await?;
        let pod_identity = private.pod_identity().await?;
        private.install("").await?.assert_failure(&["use helm"]);

        let leader = private.leader().await?;
        let began = Instant::now();
        private.ashlar(&format!("sandbox kubectl delete pod -n data {leader} --wait=false")).await?;
        eventually("another to lead", 20, async || {
            private.leader().await.ok().filter(|it| *it != leader).context("none does")
        })
        .await?;
        println!("another operator led {:.1?} after the leader's pod was deleted", began.elapsed());

        private.ashlar(&helm(IMAGES[1])).await?;
        private.expect_repair().await?;
        private.ashlar("sandbox helm uninstall ashlar -n data --wait").await?;
        assert_eq!(private.names("deployments -n data").await?, "");
        assert!(private.names("configmaps -n data").await?.contains("redis-config-template"));
        private.ashlar(&helm(IMAGES[0])).await?;
        private.expect_repair().await?;
        private.expect_why("default", "is Running, and waits for nothing").await?;
        assert_eq!(private.pod_identity().await?, pod_identity);

        private
            .ashlar("sandbox kubectl annotate crd queues.rabbitmq.com controller-gen.kubebuilder.io/version=v1")
            .await?;
        assert!(
            private.run(&words(&helm(IMAGES[0]))).await?.stderr.contains("queues.rabbitmq.com is another operator's")
        );
        Ok(())
    });
}
