//! The operator restores the objects that it owns, and names the faults that it cannot repair.

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, Test, eventually, uid};
use k8s_openapi::api::authentication::v1::TokenReview;
use serde_json::json;

use crate::store;

const ACCOUNT: &str = "kb-db-store";

/// Deletes an object, and waits for its successor.
async fn delete_and_await(t: &Test, kind: &str, name: &str) -> Result<()> {
    let old = t.get(kind, name).await?;
    t.delete(kind, name).await?;
    t.wait_for(kind, name, 120, |new| uid(new) != uid(&old)).await.map(drop)
}

/// A token dies with the ServiceAccount that it was issued for, even when one of the same name follows.
async fn wait_valid_tokens(t: &Test, pods: &[&str]) -> Result<()> {
    let reviews = kube::Api::<TokenReview>::all(t.client.clone());
    for pod in pods {
        eventually(&format!("a valid token in {pod}"), 180, async || {
            let token = t.exec(pod, "store", &["cat", "/var/run/secrets/kubernetes.io/serviceaccount/token"]).await?;
            let review = serde_json::from_value(json!({"metadata": {}, "spec": {"token": token}}))?;
            let status = reviews.create(&Default::default(), &review).await?.status.unwrap_or_default();
            ensure!(status.authenticated == Some(true), "{:?}", status.error);
            Ok(())
        })
        .await?;
    }
    t.wait_running("db").await.map(drop)
}

#[test]
fn a_service_account_deleted_during_creation_or_later_comes_back() {
    Live::concurrent().run(async |t| {
        store::install(t).await?;
        store::refuse(t, "start").await?;
        t.create(store::cluster("db", &[store::component(t, "store", 2)])).await?;
        t.wait_for("Pod", "db-store-0", 120, |pod| pod["status"]["phase"] == "Running").await?;
        delete_and_await(t, "ServiceAccount", ACCOUNT).await?;
        store::allow(t, "start").await?;
        t.wait_running("db").await?;
        wait_valid_tokens(t, &["db-store-1", "db-store-0"]).await?;

        delete_and_await(t, "ServiceAccount", ACCOUNT).await?;
        wait_valid_tokens(t, &["db-store-1", "db-store-0"]).await?;

        // The operator takes a field back from another field manager.
        t.set("Service", "db-store-write", "/spec/selector/kubeblocks.io~1role", json!("nobody")).await?;
        t.wait_for("Service", "db-store-write", 60, |s| s["spec"]["selector"]["kubeblocks.io/role"] == "primary")
            .await?;
        for primary in ["db-store-1", "db-store-0"] {
            store::promote(t, primary).await?;
            store::wait_served_by(t, "db-store-write", primary).await?;
        }
        Ok(())
    });
}

#[test]
fn each_obstacle_is_named_until_it_is_removed() {
    Live::concurrent().run(async |t| {
        let mut component = store::component(t, "store", 1);
        component["serviceAccountName"] = "my-account".into();
        component["systemAccounts"] =
            json!([{"name": "admin", "secretRef": {"name": "my-password", "namespace": t.namespace}}]);
        component["volumeClaimTemplates"][0]["spec"]["storageClassName"] = "".into();
        t.create(store::cluster("db", &[component])).await?;

        t.wait_reason("db", &[&format!("{}-store", t.namespace)]).await?;
        store::install(t).await?;
        t.wait_reason("db", &["my-password", "my-account"]).await?;
        t.wait_for("Service", "db-store-write", 60, |_| true).await?;

        t.kubectl(&["create", "quota", "my-quota", "--hard=pods=1"]).await?;
        t.kubectl(&["create", "secret", "generic", "my-password", "--from-literal=password=hunter2"]).await?;
        t.kubectl(&["create", "serviceaccount", "my-account"]).await?;
        t.wait_reason("db", &["my-quota"]).await?;

        store::refuse(t, "provision").await?;
        t.delete("ResourceQuota", "my-quota").await?;
        t.wait_reason("db", &["postProvision", "db-store-0", "the journal refused provision"]).await?;
        store::allow(t, "provision").await?;
        t.wait_running("db").await?;
        assert_eq!(t.secret("db-store-account-admin", "password").await?, "hunter2");
        t.wait_for("Cluster", "db", 90, |cluster| ashlar_e2e::waits(cluster).is_empty()).await?;

        // Deleting a namespace takes the journal and the pods away under preTerminate.
        t.delete("Namespace", &t.namespace).await?;
        t.wait_gone("Namespace", &t.namespace).await
    });
}
