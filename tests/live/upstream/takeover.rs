//! `ashlar adopt`, on what the real KubeBlocks has made, and the way back.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ashlar_e2e::{Test, eventually, name, uid};
use serde_json::{Value, json};

use super::{Replicated, VALKEY, ashlar, component, install_add_on, on_a_bare_sandbox, on_the_cluster, path};
use crate::backup::{self, Store};
use crate::redis::{client::Writes, with_role};
use crate::{operations, store};

const ADOPT: &str = "adopt --image ashlar:test";
const OF_DB: &str = "app.kubernetes.io/instance=db";

async fn start_kubeblocks(t: &Test, namespaces: &str) -> Result<()> {
    let values = "image.registry=docker.io,addonController.enabled=false,resources.cpu=1,storageClass.create=false";
    let line = format!(
        "sandbox helm upgrade --install kubeblocks {} -n kb-system --create-namespace --skip-crds --wait \
         --server-side=false --set {values},managedNamespaces={namespaces}",
        path("chart")
    );
    ashlar(t, &line).await.map(drop)
}

async fn start_valkey_under_kubeblocks(t: &Test) -> Result<()> {
    t.kubectl(&["create", "-f", &path("crds")]).await?;
    start_kubeblocks(t, "").await?;
    install_add_on(t, "valkey").await?;
    t.create(VALKEY.cluster("db")).await?;
    t.wait_running("db").await?;
    with_role(t, "db", "secondary", 1).await.map(drop)
}

/// What a takeover must leave as it is.
async fn fixtures(t: &Test) -> Result<Value> {
    let mut found = json!({});
    for (kind, pointers) in [
        ("Pod", &["/spec", "/status/containerStatuses", "/metadata/labels/kubeblocks.io~1role"][..]),
        ("PersistentVolumeClaim", &["/spec"]),
        ("Service", &["/spec/clusterIP", "/spec/type", "/spec/selector"]),
        ("Secret", &["/data"]),
        ("Component", &["/metadata/annotations/kubeblocks.io~1post-provision-done"]),
    ] {
        for object in t.list(kind, &format!("{OF_DB},app.kubernetes.io/managed-by=kubeblocks")).await? {
            let fields = Vec::from_iter(pointers.iter().map(|pointer| object.pointer(pointer)));
            found[format!("{kind} {}", name(&object))] = json!([uid(&object), fields]);
        }
    }
    Ok(found)
}

async fn expect_unchanged(t: &Test, before: &Value) -> Result<()> {
    let changes = json_patch::diff(before, &fixtures(t).await?);
    ensure!(changes.0.is_empty(), "{changes}");
    Ok(())
}

/// Two operators that undid each other's work would never stop writing.
async fn expect_no_writes(t: &Test) -> Result<()> {
    let kinds = "clusters,components,instancesets,cmpd,cmpv,clusterdefinitions,parametersdefinitions,actionsets,\
                 backuppolicytemplates,backuprepos,storageproviders,clusterroles";
    let columns = "custom-columns=KIND:.kind,NAME:.metadata.name,VERSION:.metadata.resourceVersion";
    eventually("both operators to rest", 90, async || {
        let before = t.kubectl(&["get", kinds, "-A", "-o", columns]).await?;
        tokio::time::sleep(Duration::from_secs(10)).await;
        let after = t.kubectl(&["get", kinds, "-A", "-o", columns]).await?;
        let written = Vec::from_iter(after.lines().filter(|line| !before.contains(line)));
        ensure!(written.is_empty(), "{written:?}");
        Ok(())
    })
    .await
}

async fn adopt_one_namespace(t: &Test) -> Result<()> {
    let mut single = component("valkey", VALKEY.version, 1);
    single["componentDef"] = "valkey-9".into();
    t.kubectl(&["create", "namespace", "first"]).await?;
    t.kubectl_with_input(&["create", "-n", "first", "-f", "-"], &store::cluster("one", &[single]).to_string()).await?;
    t.kubectl(&["wait", "-n", "first", "cluster/one", "--for=jsonpath={.status.phase}=Running", "--timeout=300s"])
        .await?;
    let only = format!("{ADOPT} --only first");
    let refusal = on_the_cluster(t, &only).await?;
    assert!(!refusal.status.success() && refusal.stdout.contains("manages the namespace first"), "{refusal:?}");
    start_kubeblocks(t, &t.namespace).await?;
    let report = eventually("its old pods to go", 300, async || on_the_cluster(t, &only).await?.success()).await?;
    assert!(report.contains("Ashlar has taken over 1 Cluster."), "{report}");
    expect_no_writes(t).await
}

mod exclusive {
    use super::*;

    #[test]
    #[ignore = "needs ASHLAR_UPSTREAM"]
    fn a_valkey_is_taken_over_under_a_writer_and_its_backup_restores() {
        on_a_bare_sandbox(async |t| {
            start_valkey_under_kubeblocks(t).await?;
            let store = Store::start_with(t, json!({"noCheckBucket": "true"})).await?;
            let target = VALKEY.target(t, "db").await?;
            let writes = Writes::default();
            writes.write(&target, 2000).await?;
            VALKEY.reconfigure(t, "allkeys-lru").await?;
            t.kubectl(&["annotate", "backuprepo", &t.namespace, "dataprotection.kubeblocks.io/is-default-repo=true"])
                .await?;
            let backed_up = writes.clone();
            backup::take(t, "old", "db-valkey", "datafile").await?;
            on_the_cluster(t, "install --image ashlar:test").await?.assert_failure(&["ashlar adopt"]);
            adopt_one_namespace(t).await?;

            let before = fixtures(t).await?;
            println!("{}", on_the_cluster(t, "adopt --dry-run").await?.success()?);
            let mistaken = on_the_cluster(t, "adopt --image ashlar.local/absent:1 --timeout 10").await?;
            mistaken.assert_failure(&["image does not run"]);
            let began = Instant::now();
            let takeover = async {
                println!("{}", on_the_cluster(t, ADOPT).await?.success()?);
                println!("the takeover took {:.0?}", began.elapsed());
                ashlar(t, "sandbox helm uninstall kubeblocks -n kb-system").await?;
                expect_no_writes(t).await
            };
            writes.write_during(&target, takeover).await?;
            println!("the longest time between two writes was {:.0?}", writes.longest_pause(began));
            assert_eq!(writes.failures.get(), 0);
            expect_unchanged(t, &before).await?;
            writes.check(&target).await?;
            t.get("ClusterRole", "kubeblocks-kbagent-pod-role").await?;
            let deletion = t.kubectl(&["delete", "crd", "clusters.apps.kubeblocks.io", "--dry-run=server"]).await;
            assert!(deletion.is_err_and(|error| format!("{error:#}").contains("ashlar-crds")));
            assert!(on_the_cluster(t, ADOPT).await?.success()?.contains("0 Clusters"));

            // These go through KubeBlocks' agent.
            let pods = t.pods("db").await?;
            VALKEY.expect_policy(t, "allkeys-lru").await?;
            VALKEY.reconfigure(t, "volatile-ttl").await?;
            VALKEY.switch_over(t).await?;
            assert!(t.pods("db").await?.iter().map(uid).eq(pods.iter().map(uid)), "a pod was replaced");

            let primary = with_role(t, "db", "primary", 1).await?.remove(0);
            let began = Instant::now();
            t.signal_container(&primary, "valkey", "SIGSTOP").await?;
            Replicated::wait_primary_other_than(t, &primary).await?;
            println!("the role label followed {:.0?} after the primary froze", began.elapsed());
            t.kill_container(&primary, "valkey").await?;
            VALKEY.scale(t, 3).await?;
            VALKEY.scale(t, 2).await?;
            operations::succeeds(t, "restart", "Restart", json!({"restart": [{"componentName": "valkey"}]})).await?;
            assert!(!t.get("Pod", "db-valkey-0").await?["spec"].to_string().contains("kbagent"));
            writes.check(&target).await?;

            backup::remove_cluster(t, "db").await?;
            eventually("all of the Cluster to go", 120, async || {
            let kinds =
                "pods,pvc,services,secrets,configmaps,serviceaccounts,rolebindings,componentparameters,backuppolicies";
            let left = t.kubectl(&["get", kinds, "-l", OF_DB, "-o", "name"]).await?;
            ensure!(left.is_empty(), "{left}");
            Ok(())
        })
        .await?;
            backed_up.check(&VALKEY.restore(t, "old", &target).await?).await?;
            store.empty().await
        });
    }

    #[test]
    #[ignore = "needs ASHLAR_UPSTREAM"]
    fn kubeblocks_takes_a_valkey_back() {
        on_a_bare_sandbox(async |t| {
            start_valkey_under_kubeblocks(t).await?;
            let target = VALKEY.target(t, "db").await?;
            let writes = Writes::default();
            writes.write(&target, 2000).await?;
            on_the_cluster(t, ADOPT).await?.success()?;
            VALKEY.scale(t, 3).await?;
            let pods = t.pods("db").await?;

            on_the_cluster(t, "uninstall").await?.success()?;
            t.patch("ConfigMap", "db-valkey-valkey-replication-config", json!({"metadata": {"ownerReferences": null}}))
                .await?;
            t.kubectl(&[
                "delete",
                "validatingadmissionpolicies,validatingadmissionpolicybindings",
                "-l",
                "ashlar.dev/part=adoption",
            ])
            .await?;
            t.kubectl(&["replace", "-f", &path("crds")]).await?;
            t.kubectl(&["scale", "deployments", "-n", "kb-system", "--all", "--replicas=1"]).await?;
            eventually("KubeBlocks to run every pod", 600, async || {
                let now = t.pods("db").await?;
                let is_back = |pod: &Value| !pod["spec"].to_string().contains("ashlar-agent");
                ensure!(now.len() == pods.len() && now.iter().all(is_back), "some have Ashlar's agent");
                Ok(())
            })
            .await?;
            t.wait_running("db").await?;
            VALKEY.scale(t, 2).await?;
            let kept = t.pods("db").await?.iter().filter(|pod| pods.iter().any(|old| uid(old) == uid(pod))).count();
            println!("{kept} of 5 pods were not restarted");
            writes.check(&target).await
        });
    }
}
