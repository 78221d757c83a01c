//! OpsRequests on a user's own engine. The built-in engines have theirs beside their other tests.

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, Test, eventually, name, resource, uid};
use serde_json::{Value, json};

use crate::store;

/// `spec` is merged over the type and the Cluster.
pub async fn request(t: &Test, cluster: &str, name: &str, kind: &str, spec: Value) -> Result<()> {
    let mut request =
        json!({"apiVersion": resource("OpsRequest").api_version, "kind": "OpsRequest", "metadata": {"name": name}});
    request["spec"] = json!({"clusterName": cluster, "type": kind});
    json_patch::merge(&mut request["spec"], &spec);
    t.create(request).await
}

/// Waits until an OpsRequest ends in `phase` with `words` in its message, and returns its status.
pub async fn ends(t: &Test, name: &str, phase: &str, words: &str) -> Result<Value> {
    let status =
        t.wait_for("OpsRequest", name, 600, |it| it["status"]["completionTimestamp"].is_string()).await?["status"]
            .take();
    ensure!(
        status["phase"] == phase && status["message"].as_str().unwrap_or_default().contains(words),
        "{name} is {status}"
    );
    Ok(status)
}

/// Runs a request that replaces every pod of a component, and kills the operator once the first pod is gone.
pub async fn roll_through_a_crash(t: &Test, cluster: &str, component: &str, kind: &str, spec: Value) -> Result<()> {
    let selector = format!("apps.kubeblocks.io/component-name={component}");
    let own = kind.to_lowercase();
    let before = t.list("Pod", &selector).await?;
    let left = async || {
        anyhow::Ok(
            t.list("Pod", &selector).await?.iter().filter(|pod| before.iter().any(|old| uid(old) == uid(pod))).count(),
        )
    };
    request(t, cluster, &own, kind, spec).await?;
    eventually("the first pod to go", 300, async || {
        ensure!(left().await? < before.len(), "{}", t.get("OpsRequest", &own).await?["status"]);
        Ok(())
    })
    .await?;
    t.kill_operator().await?;
    ends(t, &own, "Succeed", "").await?;
    ensure!(left().await? == 0, "{kind} has succeeded, and a pod is the old one");
    Ok(())
}

/// Runs a Reconfiguring to its end.
pub async fn reconfigure(
    t: &Test,
    [cluster, component]: [&str; 2],
    settings: &[(&str, &str)],
    [phase, words]: [&str; 2],
) -> Result<()> {
    let name = format!("set-{}", t.list("OpsRequest", "").await?.len());
    let parameters: Vec<_> = settings.iter().map(|(key, value)| json!({"key": key, "value": value})).collect();
    let spec = json!({"reconfigures": [{"componentName": component, "parameters": parameters}]});
    request(t, cluster, &name, "Reconfiguring", spec).await?;
    ends(t, &name, phase, words).await.map(drop)
}

pub async fn succeeds(t: &Test, name: &str, kind: &str, spec: Value) -> Result<Value> {
    request(t, "db", name, kind, spec).await?;
    ends(t, name, "Succeed", "").await
}

fn scaling(change: Value) -> Value {
    let mut scaling = json!({"componentName": "store"});
    json_patch::merge(&mut scaling, &change);
    json!({"horizontalScaling": [scaling]})
}

fn sized(storage: &str) -> Value {
    json!({"volumeExpansion": [{"componentName": "store", "volumeClaimTemplates": [{"name": "data", "storage": storage}]}]})
}

#[test]
fn requests_are_refused_at_once_or_queued_and_succeed_only_when_done() {
    Live::concurrent().run(async |t| {
        store::start(t, 2).await?;
        request(t, "db", "bad", "VolumeExpansion", sized("1Mi")).await?;
        ends(t, "bad", "Failed", "cannot shrink").await?;
        ensure!(
            t.patch("OpsRequest", "bad", json!({"spec": {"type": "Stop"}})).await.is_err(),
            "a request was rewritten"
        );

        t.patch("Cluster", "db", json!({"metadata": {"labels": {"kustomize.toolkit.fluxcd.io/name": "apps"}}})).await?;
        store::refuse(t, "join").await?;
        let pods = t.pods("db").await?;
        request(t, "db", "a-grow", "HorizontalScaling", scaling(json!({"scaleOut": {"replicaChanges": 1}}))).await?;
        request(t, "db", "b-restart", "Restart", json!({"restart": [{"componentName": "store"}]})).await?;
        request(t, "db", "c-stop", "Stop", json!({})).await?;
        eventually("`why` to follow the queue", 120, async || {
            let said = t.ashlar(&["why", "ops/b-restart", "-n", &t.namespace]).await?.stdout;
            ensure!(said.contains("a-grow") && said.contains("the journal refused join"), "{said}");
            Ok(())
        })
        .await?;
        // These two types of request have queues of their own.
        let service = json!({"name": "out", "serviceType": "LoadBalancer", "roleSelector": "primary"});
        succeeds(
            t,
            "expose",
            "Expose",
            json!({"expose": [{"componentName": "store", "switch": "Enable", "services": [service]}]}),
        )
        .await?;
        ensure!(
            t.get("Service", "db-store-out").await?["status"]["loadBalancer"]["ingress"][0].is_object(),
            "it has no address"
        );
        succeeds(t, "expand", "VolumeExpansion", sized("2Gi")).await?;
        assert_eq!(t.get("PersistentVolumeClaim", "data-db-store-0").await?["status"]["capacity"]["storage"], "2Gi");

        for name in ["c-stop", "a-grow"] {
            t.patch("OpsRequest", name, json!({"spec": {"cancel": true}})).await?;
            let status = ends(t, name, "Cancelled", "").await?;
            assert_eq!(status["conditions"].to_string().contains("Flux applies this Cluster"), name == "a-grow");
        }
        assert_eq!(ends(t, "b-restart", "Succeed", "").await?["progress"], "2/2");
        let restarted = t.pods("db").await?;
        assert!(restarted.len() == 2 && restarted.iter().zip(&pods).all(|(new, old)| uid(new) != uid(old)));

        let primary = async || anyhow::Ok(name(&t.list("Pod", "kubeblocks.io/role=primary").await?[0]).to_owned());
        let first = primary().await?;
        succeeds(t, "switch", "Switchover", json!({"switchover": [{"componentName": "store", "instanceName": first}]}))
            .await?;
        assert_ne!(primary().await?, first);
        succeeds(
            t,
            "offline",
            "HorizontalScaling",
            scaling(json!({"scaleIn": {"onlineInstancesToOffline": ["db-store-0"]}})),
        )
        .await?;
        assert!(t.pods("db").await?.iter().map(name).eq(["db-store-1"]));

        succeeds(t, "stop", "Stop", json!({})).await?;
        t.patch("OpsRequest", "stop", json!({"spec": {"ttlSecondsAfterSucceed": 1}})).await?;
        assert!(t.pods("db").await?.is_empty());
        request(t, "db", "asleep", "Restart", json!({"restart": [{"componentName": "store"}]})).await?;
        ends(t, "asleep", "Failed", "it is Stopped").await?;
        succeeds(t, "start", "Start", json!({})).await?;
        assert_eq!(t.get("Cluster", "db").await?["status"]["phase"], "Running");
        t.wait_gone("OpsRequest", "stop").await
    });
}

#[test]
fn a_volume_that_cannot_grow_says_why_and_blocks_nothing() {
    Live::concurrent().run(async |t| {
        let class = json!({
            "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": t.namespace},
            "provisioner": "ashlar.dev/sandbox", "volumeBindingMode": "WaitForFirstConsumer", "parameters": {"maxSize": "10Gi"},
        });
        t.apply(&class.to_string()).await?;
        store::install(t).await?;
        let mut component = store::component(t, "store", 1);
        component["volumeClaimTemplates"][0]["spec"]["storageClassName"] = json!(t.namespace);
        t.create(store::cluster("db", &[component])).await?;
        t.wait_running("db").await?;

        request(t, "db", "fixed", "VolumeExpansion", sized("2Gi")).await?;
        ends(t, "fixed", "Failed", "does not allow expansion").await?;
        t.set("Cluster", "db", "/spec/componentSpecs/0/volumeClaimTemplates/0/spec/resources/requests/storage", json!("2Gi")).await?;
        t.wait_reason("db", &["WriteRefused", "it has 1Gi and is to grow to 2Gi"]).await?;
        let pod = t.get("Pod", "db-store-0").await?;
        t.set("Cluster", "db", "/spec/componentSpecs/0/annotations", json!({"kubeblocks.io/restart": "now"})).await?;
        t.wait_replaced(&pod).await?;

        t.patch("StorageClass", &t.namespace, json!({"allowVolumeExpansion": true})).await?;
        t.wait_running("db").await?;
        request(t, "db", "huge", "VolumeExpansion", sized("5Ti")).await?;
        ends(t, "huge", "Failed", "at most 10Gi").await?;
        succeeds(t, "back", "VolumeExpansion", sized("2Gi")).await?;
        t.wait_running("db").await.map(drop)
    });
}
