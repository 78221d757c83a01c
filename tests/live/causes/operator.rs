//! Causes in the operator: it is absent, lacks a permission, is paused, or cannot reach a pod or a node.

use std::time::Duration;

use anyhow::Result;
use ashlar_e2e::{Live, SYSTEM_NAMESPACE, Test, name, uid};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Case;
use crate::store;

/// Long enough for the operator to have acted, if it were going to.
const QUIET: Duration = Duration::from_secs(3);

/// Runs `work` while the operator's role lacks some verbs on Services, and gives them back whatever happens.
async fn without_verbs(t: &Test, verbs: &[&str], work: impl Future<Output = Result<Value>>) -> Result<()> {
    let rules = t.get("ClusterRole", "ashlar-operator").await?["rules"].clone();
    let mut fewer = Vec::new();
    for rule in rules.as_array().into_iter().flatten() {
        let keep = |field: &str, unwanted: &[&str]| {
            Value::from_iter(
                rule[field]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter(|it| !unwanted.iter().any(|word| *it == word))
                    .cloned(),
            )
        };
        if keep("resources", &["services"]) != rule["resources"] {
            fewer.push(json!({"apiGroups": [""], "resources": ["services"], "verbs": keep("verbs", verbs)}));
        }
        fewer.push(json!({"apiGroups": rule["apiGroups"], "resources": keep("resources", &["services"]), "verbs": rule["verbs"]}));
    }
    let set = async |rules: Value| {
        let patch = json!({"rules": rules}).to_string();
        t.kubectl(&["patch", "clusterrole/ashlar-operator", "--field-manager=ashlar-up", "--type=merge", "-p", &patch])
            .await
    };
    set(fewer.into()).await?;
    let result = work.await;
    set(rules).await?;
    result.map(drop)
}

mod exclusive {
    use super::*;

    #[test]
    fn an_operator_that_is_absent_lacks_a_permission_or_is_paused() {
        Live::exclusive().run(async |t| {
            let case = Case { t, name: "verb" };
            case.define(json!({}), json!({})).await?;
            let refused = async {
                case.create(json!({})).await?;
                case.expect(["Forbidden", "Service", "verb-m-headless"], "cannot patch").await
            };
            without_verbs(t, &["create", "patch"], refused).await?;
            case.finish().await?;

            t.scale_operator(0).await?;
            let absent = case.expect_root(["NoOperator", "Deployment", "ashlar-operator"]).await;
            let blind = async {
                t.scale_operator(1).await?;
                case.expect(["Forbidden", "ClusterRole", "ashlar-operator"], "cannot watch services").await
            };
            without_verbs(t, &["list"], blind).await?;
            assert_eq!(absent?["operatorRunning"], false);
            case.finish().await?;

            for (pause, holder) in
                [(&["verb", "-n", &t.namespace][..], ["Cluster", "verb"]), (&["--all"], ["ConfigMap", "ashlar-brake"])]
            {
                t.ashlar(&[&["pause"], pause].concat()).await?.success()?;
                let paused = async {
                    case.expect(["Paused", holder[0], holder[1]], "paused").await?;
                    t.delete("Service", "verb-m-headless").await?;
                    t.delete("Pod", "verb-m-0").await?;
                    case.change("env", json!([{"name": "BY", "value": holder[0]}])).await?;
                    t.wait_gone("Pod", "verb-m-0").await?;
                    sleep(QUIET).await;
                    anyhow::Ok((t.pods("verb").await?, t.list("Service", "").await?))
                };
                let made = paused.await;
                t.ashlar(&[&["resume"], pause].concat()).await?.success()?;
                assert_eq!(made?, (vec![], vec![]), "something was repaired");
                case.finish().await?;
                assert_eq!(t.exec("verb-m-0", "main", &["sh", "-c", "echo $BY"]).await?.trim(), holder[0]);
            }
            Ok(())
        });
    }

    #[test]
    fn a_silent_agent_keeps_its_role_and_a_lost_node_gives_it_up() {
        Live::exclusive().run(async |t| {
            store::install(t).await?;
            let journal = t.get("Pod", "journal").await?["spec"]["nodeName"].clone();
            let operator = t.list_in(SYSTEM_NAMESPACE, "Pod", "app.kubernetes.io/name=ashlar-operator").await?;
            let operator = operator[0]["spec"]["nodeName"].clone();
            let nodes = t.list("Node", "").await?;
            let node = nodes.iter().map(name).find(|node| journal != *node && operator != *node).unwrap_or_default();
            let mut component = store::component(t, "store", 2);
            let on = |node| json!({"nodeSelector": {"kubernetes.io/hostname": node}});
            component["schedulingPolicy"] = on(json!(node));
            component["instances"] = json!([{"name": "safe", "schedulingPolicy": on(journal)}]);
            t.create(store::cluster("db", &[component])).await?;
            t.wait_running("db").await?;
            store::wait_served_by(t, "db-store-write", "db-store-0").await?;
            let case = Case { t, name: "db" };
            let primary = t.get("Pod", "db-store-0").await?;

            // Only the agent stops answering.
            let signal = async |name| t.signal_container("db-store-0", "ashlar-agent", name).await;
            signal("SIGSTOP").await?;
            let silent = case.expect(["AgentUnreachable", "Pod", "db-store-0"], "does not answer").await;
            store::wait_served_by(t, "db-store-write", "db-store-0").await?;
            signal("SIGCONT").await?;
            silent?;
            case.finish().await?;

            t.connect_node(node, false).await?;
            let lost = async {
                store::promote(t, "db-store-safe-0").await?;
                let labelled = |pod: &Value| pod["metadata"]["labels"]["kubeblocks.io/role"] == "primary";
                t.wait_for("Pod", "db-store-safe-0", 60, labelled).await?;
                t.wait_for("Pod", "db-store-0", 10, |pod| !labelled(pod)).await?;
                case.expect(["NodeLost", "Node", node], "db-store-0").await
            };
            let lost = lost.await;
            t.connect_node(node, true).await?;
            lost?;
            case.finish().await?;
            assert_eq!(uid(&t.get("Pod", "db-store-0").await?), uid(&primary), "the pod was forced off its node");
            store::wait_served_by(t, "db-store-write", "db-store-safe-0").await
        });
    }
}
