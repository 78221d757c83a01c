//! The life of a Cluster whose ComponentDefinition a user wrote, with plain exec actions.

use std::process::Command;

use anyhow::Result;
use ashlar_e2e::{Live, Test};
use serde_json::{Value, json};

use crate::ASHLAR;
use crate::store;

const COMPONENT: &str = "/spec/componentSpecs/0";

async fn change(t: &Test, field: &str, value: Value) -> Result<()> {
    t.set("Cluster", "db", &format!("{COMPONENT}/{field}"), value).await
}

async fn in_store(t: &Test, pod: &str, script: &str) -> Result<String> {
    Ok(t.exec(pod, "store", &["sh", "-ec", script]).await?.trim_end().to_owned())
}

#[test]
fn vars_templates_accounts_and_role_services_reach_the_pods() {
    Live::concurrent().run(async |t| {
        store::start(t, 2).await?;

        let config = in_store(t, "db-store-1", "cat /etc/store/store.conf").await?;
        assert_eq!(config, "peers db-store-0 db-store-1\ncache 33554432");
        let admin = t.secret("db-store-account-admin", "password").await?;
        assert!(admin.len() >= 16, "an account with no policy still gets a password");
        let vars = in_store(t, "db-store-1", r#"echo "$LAST_POD $URL""#).await?;
        assert_eq!(vars, format!("db-store-1 store://admin:{admin}@db-store-write"));

        store::wait_served_by(t, "db-store-write", "db-store-0").await?;
        store::wait_served_by(t, "db-store-read", "db-store-1").await?;
        store::promote(t, "db-store-1").await?;
        store::wait_served_by(t, "db-store-write", "db-store-1").await?;
        store::wait_served_by(t, "db-store-read", "db-store-0").await?;

        let reader = t.secret("db-store-account-reader", "password").await?;
        assert_eq!(reader.len(), 20);
        assert_eq!(store::entries(t, &["account"]).await?, [format!("account reader grant-read {reader}")]);
        assert_eq!(store::entries(t, &["provision", "join"]).await?, ["provision db-store"]);

        let visible = t.kubectl(&["get", "clusters,components,instancesets,pods,configmaps,events", "-o=json"]).await?
            + &t.kubectl(&["logs", "--selector=app.kubernetes.io/instance=db", "--all-containers", "--tail=-1"])
                .await?
            + &t.operator_log().await?;
        assert!(!visible.contains(&admin) && !visible.contains(&reader), "a password is in the open");

        t.delete("Cluster", "db").await?;
        store::wait_entry(t, "terminate db-store").await?;
        t.wait_gone("Cluster", "db").await
    });
}

#[test]
fn a_rolling_update_takes_secondaries_first_and_moves_the_primary() {
    Live::concurrent().run(async |t| {
        store::start(t, 3).await?;
        store::promote(t, "db-store-1").await?;
        store::wait_served_by(t, "db-store-write", "db-store-1").await?;
        in_store(t, "db-store-1", "echo kept >/data/mark").await?;
        store::clear_journal(t).await?;

        let mut component = store::component(t, "store", 3);
        component["resources"]["limits"]["memory"] = "96Mi".into();
        let mut cluster = store::cluster("db", &[component]);
        cluster["metadata"]["namespace"] = t.namespace.as_str().into();
        let mut plan = Command::new(ASHLAR);
        plan.args(["plan", "--live", "-o", "json", "-f", "-", "--kubeconfig"]).arg(t.sandbox.kubeconfig()?);
        let forecast: Value = t.run(plan, &cluster.to_string()).await?.success()?.parse()?;
        let restarted: Vec<&Value> =
            forecast["restartedPods"].as_array().into_iter().flatten().map(|pod| &pod["name"]).collect();
        assert!(
            restarted == ["db-store-2", "db-store-0", "db-store-1"] && forecast["deletedVolumes"] == json!([]),
            "{forecast}"
        );
        assert_eq!(t.get("Cluster", "db").await?["metadata"]["generation"], 1, "planning has changed the Cluster");

        change(t, "resources/limits/memory", json!("96Mi")).await?;
        t.wait_running("db").await?;

        let expected = [
            "switchover db-store-2 secondary",
            "start db-store-2",
            "switchover db-store-0 secondary",
            "start db-store-0",
            "switchover db-store-1 primary",
            "promote db-store-0",
            "start db-store-1",
        ];
        assert_eq!(store::entries(t, &[""]).await?, expected);
        let files = in_store(t, "db-store-1", "cat /data/mark; tail -n 1 /etc/store/store.conf").await?;
        assert_eq!(files, "kept\ncache 50331648");
        store::wait_served_by(t, "db-store-write", "db-store-0").await
    });
}

#[test]
fn retained_volumes_keep_their_accounts_and_nothing_holds_up_the_namespace() {
    Live::concurrent().run(async |t| {
        store::install(t).await?;
        let mut component = store::component(t, "store", 1);
        component["persistentVolumeClaimRetentionPolicy"] = json!({"whenDeleted": "Retain"});
        let cluster = store::cluster("db", &[component]);
        t.create(cluster.clone()).await?;
        t.wait_running("db").await?;
        in_store(t, "db-store-0", "echo kept >/data/mark").await?;
        let password = t.secret("db-store-account-admin", "password").await?;

        t.kubectl(&["delete", "cluster", "db", "--cascade=foreground", "--timeout=120s"]).await?;
        t.create(cluster).await?;
        t.wait_running("db").await?;
        assert_eq!(in_store(t, "db-store-0", "cat /data/mark").await?, "kept");
        assert!(t.secret("db-store-account-admin", "password").await? == password, "the data has another password");

        t.kubectl(&["delete", "cluster", "db", "--cascade=orphan", "--timeout=120s"]).await?;
        store::wait_served_by(t, "db-store-write", "db-store-0").await?;
        t.delete("Namespace", &t.namespace).await?;
        t.wait_gone("Namespace", &t.namespace).await
    });
}
