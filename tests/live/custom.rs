//! The life of a Cluster whose ComponentDefinition a user wrote, with plain exec actions.

use std::process::Command;

use anyhow::{Result, ensure};
use ashlar_e2e::{Live, Test, eventually, name, uid};
use serde_json::{Value, json};

use crate::ASHLAR;
use crate::store;

const COMPONENT: &str = "/spec/componentSpecs/0";
const OWNED: [&str; 9] = [
    "Component",
    "InstanceSet",
    "Pod",
    "PersistentVolumeClaim",
    "Service",
    "ConfigMap",
    "Secret",
    "ServiceAccount",
    "RoleBinding",
];

async fn change(t: &Test, field: &str, value: Value) -> Result<()> {
    t.set("Cluster", "db", &format!("{COMPONENT}/{field}"), value).await
}

async fn in_store(t: &Test, pod: &str, script: &str) -> Result<String> {
    Ok(t.exec(pod, "store", &["sh", "-ec", script]).await?.trim_end().to_owned())
}

async fn wait_nothing_left(t: &Test, cluster: &str) -> Result<()> {
    t.wait_gone("Cluster", cluster).await?;
    eventually("everything that the Cluster owned to go", 90, async || {
        for kind in OWNED {
            for object in t.list(kind, "").await? {
                ensure!(!name(&object).contains(&format!("{cluster}-")), "the {kind} {} remains", name(&object));
            }
        }
        Ok(())
    })
    .await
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
        Ok(())
    });
}

#[test]
fn replicas_join_and_leave_and_a_failed_leave_keeps_its_pod() {
    Live::concurrent().run(async |t| {
        store::start(t, 1).await?;
        let first = t.get("Pod", "db-store-0").await?;

        change(t, "replicas", json!(3)).await?;
        t.wait_running("db").await?;
        let mut joined = store::entries(t, &["join"]).await?;
        joined.sort();
        assert_eq!(joined, ["join db-store-1", "join db-store-2"]);

        store::promote(t, "db-store-2").await?;
        store::wait_served_by(t, "db-store-write", "db-store-2").await?;
        store::refuse(t, "leave").await?;
        change(t, "replicas", json!(1)).await?;
        t.wait_reason("db", &["memberLeave", "db-store-2", "the journal refused leave"]).await?;
        let pods = t.pods("db").await?;
        assert_eq!(pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).count(), 3);

        store::allow(t, "leave").await?;
        t.wait_running("db").await?;
        let steps = store::entries(t, &["promote", "leave"]).await?;
        assert_eq!(steps, ["promote db-store-0", "leave db-store-2", "leave db-store-1"]);
        for pod in ["db-store-2", "db-store-1"] {
            t.wait_gone("Pod", pod).await?;
            t.wait_gone("PersistentVolumeClaim", &format!("data-{pod}")).await?;
        }
        assert_eq!(uid(&t.get("Pod", "db-store-0").await?), uid(&first), "scaling restarted the first pod");
        Ok(())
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
fn stop_keeps_the_data_and_a_stopped_cluster_can_be_deleted() {
    Live::concurrent().run(async |t| {
        store::start(t, 1).await?;
        in_store(t, "db-store-0", "echo kept >/data/mark").await?;
        store::clear_journal(t).await?;

        change(t, "stop", json!(true)).await?;
        t.wait_phase("db", "Stopped", 120).await?;
        assert!(t.pods("db").await?.is_empty());
        t.get("Service", "db-store-write").await?;

        change(t, "stop", json!(false)).await?;
        t.wait_running("db").await?;
        assert_eq!(in_store(t, "db-store-0", "cat /data/mark").await?, "kept");
        assert_eq!(store::entries(t, &[""]).await?, ["start db-store-0"]);

        // preTerminate now has nowhere to run.
        change(t, "stop", json!(true)).await?;
        t.wait_phase("db", "Stopped", 120).await?;
        t.delete("Cluster", "db").await?;
        wait_nothing_left(t, "db").await
    });
}

#[test]
fn deletion_follows_the_termination_policy() {
    Live::concurrent().run(async |t| {
        store::install(t).await?;
        for (name, policy) in [("guarded", "DoNotTerminate"), ("wiped", "WipeOut")] {
            let mut cluster = store::cluster(name, &[store::component(t, "store", 1)]);
            cluster["spec"]["terminationPolicy"] = policy.into();
            t.create(cluster).await?;
        }
        for name in ["guarded", "wiped"] {
            t.wait_running(name).await?;
            store::wait_entry(t, &format!("provision {name}-store")).await?;
            t.delete("Cluster", name).await?;
        }

        t.wait_reason("guarded", &["DoNotTerminate"]).await?;
        wait_nothing_left(t, "wiped").await?;
        store::wait_served_by(t, "guarded-store-read", "guarded-store-0").await?;
        assert_eq!(store::entries(t, &["terminate"]).await?, ["terminate wiped-store"]);

        store::refuse(t, "terminate").await?;
        t.set("Cluster", "guarded", "/spec/terminationPolicy", json!("Delete")).await?;
        t.wait_reason("guarded", &["preTerminate", "the journal refused terminate"]).await?;
        store::allow(t, "terminate").await?;
        wait_nothing_left(t, "guarded").await?;
        assert_eq!(store::entries(t, &["terminate g"]).await?, ["terminate guarded-store"]);
        Ok(())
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

#[test]
fn components_start_and_end_in_the_order_of_their_topology() {
    const TOPOLOGY: &str = "
apiVersion: apps.kubeblocks.io/v1
kind: ClusterDefinition
metadata: {name: __NS__}
spec:
  topologies:
    - name: tiers
      default: true
      components: [{name: app, compDef: __NS__-store}, {name: base, compDef: __NS__-store}]
      orders: {provision: [base, app], terminate: [app, base]}
";
    Live::concurrent().run(async |t| {
        store::install(t).await?;
        t.apply(TOPOLOGY).await?;
        store::refuse(t, "start").await?;
        let mut components = ["app", "base"].map(|name| store::component(t, name, 1));
        components.iter_mut().for_each(|component| component["componentDef"] = Value::Null);
        let mut cluster = store::cluster("db", &components);
        cluster["spec"]["clusterDef"] = t.namespace.as_str().into();
        t.create(cluster).await?;

        t.wait_for("Pod", "db-base-0", 120, |pod| pod["status"]["phase"] == "Running").await?;
        t.wait_reason("db", &["db-base-0"]).await?;
        assert!(t.find("Component", "db-app").await?.is_none(), "app did not wait for base");
        store::allow(t, "start").await?;
        t.wait_running("db").await?;
        store::wait_entry(t, "provision db-app").await?;

        t.delete("Cluster", "db").await?;
        store::wait_entry(t, "terminate db-base").await?;
        assert!(t.find("Pod", "db-app-0").await?.is_none(), "base did not wait for app");
        wait_nothing_left(t, "db").await?;
        let steps = store::entries(t, &["start", "terminate"]).await?;
        assert_eq!(steps, ["start db-base-0", "start db-app-0", "terminate db-app", "terminate db-base"]);
        Ok(())
    });
}
