//! Causes in Kubernetes, and in other people's objects.

use anyhow::ensure;
use ashlar_e2e::{Live, eventually, uid};
use serde_json::{Value, json};

use super::Case;

fn with_volume(class: &str, size: &str) -> Value {
    let spec = json!({"storageClassName": class, "resources": {"requests": {"storage": size}}});
    json!({"volumeClaimTemplates": [{"name": "data", "spec": spec}]})
}

#[test]
fn refusals_and_other_peoples_objects() {
    Live::concurrent().run(async |t| {
        t.kubectl(&["create", "quota", "tight", "--hard=pods=0"]).await?;
        let case = Case::start(t, "quota", json!({})).await?;
        case.expect(["WriteRefused", "Pod", "quota-m-0"], "tight").await?;
        t.delete("ResourceQuota", "tight").await?;
        case.finish().await?;

        let case = Case::start_with(t, "security", json!({}), json!({"securityContext": null}), json!({})).await?;
        case.expect(["WriteRefused", "Pod", "security-m-0"], "PodSecurity").await?;
        case.define(json!({}), json!({})).await?;
        case.finish().await?;

        let case = Case::start(t, "large", json!({"resources": {"requests": {"memory": "900Ti"}}})).await?;
        case.expect(["Unschedulable", "Pod", "large-m-0"], "Insufficient memory").await?;
        case.change("resources/requests/memory", json!("16Mi")).await?;
        case.finish().await?;

        t.kubectl(&["create", "service", "clusterip", "taken-m-headless", "--tcp=1"]).await?;
        let case = Case::start(t, "taken", json!({})).await?;
        case.expect(["NameTaken", "Service", "taken-m-headless"], "exists already").await?;
        t.delete("Service", "taken-m-headless").await?;
        case.finish().await?;

        let case = Case::start(t, "finalizer", json!({})).await?;
        t.wait_running("finalizer").await?;
        t.patch("Pod", "finalizer-m-0", json!({"metadata": {"finalizers": ["example.test/keep"]}})).await?;
        t.delete("Pod", "finalizer-m-0").await?;
        case.expect(["ForeignFinalizer", "Pod", "finalizer-m-0"], "example.test/keep").await?;
        t.patch("Pod", "finalizer-m-0", json!({"metadata": {"finalizers": null}})).await?;
        case.finish().await?;

        t.set("Cluster", "finalizer", "/spec/terminationPolicy", json!("DoNotTerminate")).await?;
        t.set("Cluster", "finalizer", "/metadata/finalizers/-", json!("example.test/keep")).await?;
        t.delete("Cluster", "finalizer").await?;
        case.expect(["DeletionBlocked", "Cluster", "finalizer"], "DoNotTerminate").await?;
        t.set("Cluster", "finalizer", "/spec/terminationPolicy", json!("Delete")).await?;
        t.wait_gone("Component", "finalizer-m").await?;
        case.expect(["ForeignFinalizer", "Cluster", "finalizer"], "example.test/keep").await?;
        t.patch("Cluster", "finalizer", json!({"metadata": {"finalizers": null}})).await?;
        t.wait_gone("Cluster", "finalizer").await
    });
}

#[test]
fn a_service_whose_endpoints_kubernetes_neglects() {
    Live::concurrent().run(async |t| {
        let case = Case::start(t, "stale", json!({})).await?;
        case.finish().await?;
        let rule = json!({"apiGroups": ["discovery.k8s.io"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["*"]});
        let here = json!({"matchLabels": {"kubernetes.io/metadata.name": t.namespace}});
        let policy = json!({
            "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
            "validations": [{"expression": "false", "message": "frozen"}],
        });
        let binding = json!({"policyName": t.namespace, "validationActions": ["Deny"]});
        let kinds = ["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"];
        for (kind, spec) in kinds.into_iter().zip([policy, binding]) {
            let version = "admissionregistration.k8s.io/v1";
            let metadata = json!({"name": t.namespace});
            t.apply(&json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}).to_string()).await?;
        }
        eventually("the policy to hold", 60, async || {
            let attempt = t.kubectl(&["annotate", "endpointslices", "--all", "--dry-run=server", "a=b"]).await;
            ensure!(attempt.is_err_and(|error| format!("{error:#}").contains("frozen")));
            Ok(())
        })
        .await?;

        t.delete("Pod", "stale-m-0").await?;
        case.expect(["EndpointsStale", "Service", "stale-m-headless"], "stale-m-0").await?;
        let reminder = |service: &Value| service["metadata"]["annotations"]["ashlar.dev/resync"].clone();
        let first = reminder(&t.get("Service", "stale-m-headless").await?);
        assert!(first.is_string());
        t.wait_for("Service", "stale-m-headless", 60, |service| reminder(service) != first).await?;
        t.kubectl(&["delete", &kinds.join(","), &t.namespace]).await?;
        case.finish().await
    });
}

#[test]
fn faults_of_storage() {
    Live::concurrent().run(async |t| {
        let class = &t.namespace;
        let case = Case::start(t, "class", with_volume(class, "1Gi")).await?;
        case.expect(["VolumeNotBound", "StorageClass", class], "does not exist").await?;
        let create = async |provisioner: &str| {
            let settings =
                format!("provisioner: {provisioner}\nreclaimPolicy: Retain\nvolumeBindingMode: WaitForFirstConsumer");
            t.delete("StorageClass", class).await?;
            t.apply(&format!(
                "apiVersion: storage.k8s.io/v1\nkind: StorageClass\nmetadata: {{name: {class}}}\n{settings}"
            ))
            .await
        };
        create("example.test/asleep").await?;
        case.expect(["VolumePending", "PersistentVolumeClaim", "data-class-m-0"], "example.test/asleep").await?;
        let volume = format!(
            "apiVersion: v1\nkind: PersistentVolume\nmetadata: {{name: {class}}}\nspec: {}",
            json!({
                "storageClassName": class, "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"],
                "persistentVolumeReclaimPolicy": "Retain", "hostPath": {"path": "/tmp"},
                "claimRef": {"namespace": t.namespace, "name": "data-class-m-0"},
            })
        );
        t.apply(&volume).await?;
        case.finish().await?;

        // A class that cannot expand holds up nothing else.
        case.change("volumeClaimTemplates/0/spec/resources/requests/storage", json!("2Gi")).await?;
        case.expect(["WriteRefused", "PersistentVolumeClaim", "data-class-m-0"], "resize").await?;
        t.wait_reason("class", &["it has 1Gi and is to grow to 2Gi"]).await?;
        let pod = t.get("Pod", "class-m-0").await?;
        case.change("env", json!([{"name": "A", "value": "b"}])).await?;
        assert_ne!(uid(&t.wait_replaced(&pod).await?), uid(&pod));
        case.change("volumeClaimTemplates/0/spec/resources/requests/storage", json!("1Gi")).await?;
        case.finish().await?;

        t.delete("Cluster", "class").await?;
        t.wait_gone("Cluster", "class").await?;
        assert_eq!(t.get("PersistentVolume", class).await?["spec"]["persistentVolumeReclaimPolicy"], "Retain");
        t.delete("PersistentVolume", class).await?;
        t.delete("StorageClass", class).await
    });
}
