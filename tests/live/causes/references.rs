//! Causes in what a Cluster refers to.

use ashlar_e2e::Live;
use serde_json::{Value, json};

use super::Case;

fn borrowing(secret: &str) -> Value {
    json!({"systemAccounts": [{"name": "admin", "secretRef": {"name": secret}}]})
}

#[test]
fn faults_of_other_clusters() {
    Live::concurrent().run(async |t| {
        let spec = json!({
            "serviceRefDeclarations": [{"name": "back", "serviceRefDeclarationSpecs": [{"serviceKind": "a", "serviceVersion": ".*"}]}],
            "vars": [{"name": "BACK", "valueFrom": {"serviceRefVarRef": {"name": "back", "endpoint": "Required"}}}],
        });
        let mut component = borrowing("back-m-account-admin");
        component["serviceRefs"] = json!([{"name": "back", "clusterServiceSelector": {"cluster": "back", "service": {"service": "any"}}}]);
        let front = Case::start_with(t, "front", spec, json!({}), component).await?;
        front.expect(["MissingObject", "Secret", "back-m-account-admin"], "does not exist").await?;

        // The root is in the other Cluster now.
        let back = Case::start(t, "back", borrowing("root")).await?;
        let said = front.expect_root(["MissingObject", "Secret", "root"]).await?;
        let chain: Vec<&Value> = said["chain"].as_array().into_iter().flatten().map(|link| &link["name"]).collect();
        assert_eq!(chain, ["front", "front-m", "back-m-account-admin", "back", "back-m", "root"]);
        let text = t.ashlar(&["why", "front", "-n", &t.namespace]).await?.stdout;
        assert!(text.contains(&format!("└─ Secret {}/root", t.namespace)) && text.contains("What to do: Create it"), "{text}");

        back.change("systemAccounts/0/secretRef/name", json!("front-m-account-admin")).await?;
        front.expect(["ReferenceCycle", "Secret", "back-m-account-admin"], "back-m waits for").await?;
        back.change("systemAccounts", json!([])).await?;
        back.finish().await?;

        front.expect(["MissingObject", "Cluster", "back"], "no service \"any\"").await?;
        let service = json!([{"name": "any", "componentSelector": "m", "spec": {"ports": [{"port": 1}]}}]);
        t.set("Cluster", "back", "/spec/services", service).await?;
        front.finish().await?;

        let spec = json!({
            "services": [{"name": "out", "spec": {"type": "LoadBalancer", "loadBalancerClass": "example.test/none", "ports": [{"port": 1}]}}],
            "vars": [{"name": "OUT", "valueFrom": {"serviceVarRef": {"name": "out", "loadBalancer": "Required"}}}],
        });
        let case = Case::start_with(t, "balancer", spec, json!({}), json!({})).await?;
        case.expect(["MissingValue", "Service", "balancer-m"], "load balancer").await?;
        let address = json!({"status": {"loadBalancer": {"ingress": [{"hostname": "example.test"}]}}}).to_string();
        t.kubectl(&["patch", "service", "balancer-m", "--subresource=status", "--type=merge", "--patch", &address]).await?;
        case.finish().await
    });
}
