//! Parameters, custom operations and rebuilds on a user's own engine.

use anyhow::Result;
use ashlar_e2e::{Live, Test, uid};
use serde_json::{Value, json};

use crate::operations::{ends, reconfigure, request, succeeds};
use crate::store;

const COMPONENT: [&str; 2] = ["db", "store"];
/// The action reports the value that it is given, and the line that it finds in its file.
const TUNED: &str = r#"configs: [{name: tuned, template: store-tuned, namespace: __NS__, volumeName: config, externalManaged: true,
    reconfigure: {exec: {command: [sh, -ec, '[ $2 != 13 ] || { echo unlucky >&2; exit 1; };
      /scripts/report reload "$(hostname)" $2 "$(grep $1 /etc/store/store.ini)"', --]}}}]"#;

async fn start(t: &Test) -> Result<()> {
    let plain = store::DEFINITION.lines().find(|line| line.contains("configs: [")).unwrap().trim();
    let picky = "trap exit TERM\n    if grep -q mode=bad /etc/store/store.ini; then echo no such mode; exit 1; fi";
    t.apply(include_str!("store/day-two.yaml")).await?;
    store::install_as(t, &store::DEFINITION.replace(plain, TUNED).replace("trap exit TERM", picky)).await?;
    let mut cluster = store::cluster("db", &[store::component(t, "store", 2)]);
    let initial = json!({"store": {"assignments": {"pages": "8kB"}}}).to_string();
    cluster["metadata"]["annotations"] = json!({"config.kubeblocks.io/init-parameters": initial});
    t.create(cluster).await?;
    t.wait_running("db").await.map(drop)
}

async fn file(t: &Test) -> Result<String> {
    let text = t.get("ConfigMap", "db-store-tuned").await?["data"]["store.ini"].take();
    Ok(text.as_str().unwrap_or_default().split_whitespace().skip(1).collect::<Vec<_>>().join(" "))
}

async fn uids(t: &Test) -> Result<Vec<String>> {
    Ok(t.pods("db").await?.iter().map(|pod| uid(pod).to_owned()).collect())
}

#[test]
fn parameters_are_checked_reloaded_or_rolled_and_taken_back_when_the_engine_refuses() {
    Live::concurrent().run(async |t| {
        start(t).await?;
        let first = uids(t).await?;
        assert_eq!(file(t).await?, "speed=1 cache=64 pages=8kB");
        reconfigure(t, COMPONENT, &[("speed", "101")], ["Failed", "100"]).await?;
        reconfigure(t, COMPONENT, &[("speed", "7")], ["Succeed", ""]).await?;
        assert_eq!(
            store::entries(t, &["reload"]).await?,
            ["reload db-store-1 7 speed=7", "reload db-store-0 7 speed=7"]
        );
        reconfigure(t, COMPONENT, &[("speed", "13")], ["Failed", "unlucky"]).await?;
        assert_eq!((file(t).await?, &uids(t).await?), ("speed=7 cache=64 pages=8kB".into(), &first));

        reconfigure(t, COMPONENT, &[("mode", "bad")], ["Failed", "no such mode"]).await?;
        t.wait_running("db").await?;
        assert_eq!(uids(t).await?[0], first[0], "the primary was touched");

        let components = json!([{"componentName": "store", "parameters": {"mode": "good"}}]);
        let spec = json!({"clusterName": "db", "componentParameters": components});
        let api_version = "parameters.kubeblocks.io/v1alpha1";
        t.create(json!({"apiVersion": api_version, "kind": "Parameter", "metadata": {"name": "old"}, "spec": spec}))
            .await?;
        t.set("Cluster", "db", "/spec/componentSpecs/0/resources/limits/memory", json!("80Mi")).await?;
        t.wait_for("Parameter", "old", 240, |it| it["status"]["phase"] == "Finished").await?;
        t.wait_running("db").await?;
        assert_ne!(uids(t).await?[0], first[0]);
        assert_eq!(file(t).await?, "speed=7 cache=80 mode=good pages=8kB");
        Ok(())
    });
}

#[test]
fn custom_actions_run_in_order_and_a_rebuilt_pod_gets_a_new_volume() {
    Live::concurrent().run(async |t| {
        start(t).await?;
        let custom = |parameters: Value| {
            let components = json!([{"componentName": "store", "parameters": parameters}]);
            json!({"custom": {"opsDefinitionName": format!("{}-note", t.namespace), "components": components}})
        };
        let text = |text: &str| custom(json!([{"name": "text", "value": text}]));
        for (name, spec, words) in [("bare", custom(json!([])), "text is required"), ("never", text("never"), "not that text")] {
            request(t, "db", name, "Custom", spec).await?;
            ends(t, name, "Failed", words).await?;
        }
        assert_eq!(succeeds(t, "note", "Custom", text("$(ITS_NAME);$$")).await?["progress"], "2/2");
        let mut entries = store::entries(t, &["each", "once"]).await?;
        assert_eq!(entries.pop().unwrap(), "once db-store-0 db-store-0 8080 80 $(ITS_NAME);$$");
        entries.sort();
        assert_eq!(entries, ["each db-store-0 $(ITS_NAME);$$", "each db-store-1 $(ITS_NAME);$$"]);
        store::refuse(t, "once").await?;
        request(t, "db", "failing", "Custom", text("again")).await?;
        ends(t, "failing", "Failed", "with code 1").await?;
        assert_eq!(t.list("Pod", "operations.kubeblocks.io/ops-name=failing").await?.len(), 2);

        let claim = t.get("PersistentVolumeClaim", "data-db-store-1").await?;
        let node = t.get("Pod", "db-store-0").await?["spec"]["nodeName"].take();
        let rebuild = |in_place: bool, force: bool| {
            let instances = json!([{"name": "db-store-1", "targetNodeName": node}]);
            json!({"force": force, "rebuildFrom": [{"componentName": "store", "inPlace": in_place, "instances": instances}]})
        };
        request(t, "db", "timid", "RebuildInstance", rebuild(true, false)).await?;
        ends(t, "timid", "Failed", "is serving").await?;
        succeeds(t, "in-place", "RebuildInstance", rebuild(true, true)).await?;
        assert_ne!(uid(&t.get("PersistentVolumeClaim", "data-db-store-1").await?), uid(&claim));
        assert_eq!(t.get("Pod", "db-store-1").await?["spec"]["nodeName"], node);
        succeeds(t, "beside", "RebuildInstance", rebuild(false, true)).await?;
        assert_eq!(store::entries(t, &["join", "leave"]).await?, ["join db-store-2", "leave db-store-1"]);
        assert_eq!(t.get("Pod", "db-store-2").await?["spec"]["nodeName"], node);
        Ok(())
    });
}
