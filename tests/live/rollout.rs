//! A Rollout and a SidecarDefinition, on a user's own engine.

use ashlar_e2e::{Live, name, resource};
use serde_json::json;

use crate::store;

const DEFINITIONS: &str = "
apiVersion: apps.kubeblocks.io/v1
kind: SidecarDefinition
metadata: {name: __NS__-watcher}
spec:
  name: watcher
  owner: __NS__-monitor
  selectors: [__NS__-store]
  vars: [{name: GREETING, value: hello}]
  containers:
    - name: watcher
      image: local/busybox:1
      command: [sh, -c, 'trap exit TERM; sleep 9999 & wait']
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata: {name: __NS__-monitor}
spec:
  serviceVersion: 1.0.0
  runtime:
    securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
    containers:
      - name: monitor
        image: local/busybox:1
        command: [sh, -c, 'trap exit TERM; sleep 9999 & wait']
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentVersion
metadata: {name: __NS__-store}
spec:
  compatibilityRules: [{compDefs: [__NS__-store], releases: [old, new]}]
  releases:
    - {name: old, serviceVersion: 1.0.0, images: {store: 'local/busybox:1'}}
    - {name: new, serviceVersion: 2.0.0, images: {store: 'local/busybox:2'}}
";

#[test]
fn pods_with_a_sidecar_are_replaced_by_those_of_a_new_version() {
    Live::concurrent().run(async |t| {
        store::install(t).await?;
        t.apply(DEFINITIONS).await?;
        let mut component = store::component(t, "store", 1);
        component["serviceVersion"] = "1.0.0".into();
        let monitor = json!({"name": "monitor", "componentDef": format!("{}-monitor", t.namespace), "replicas": 1});
        t.create(store::cluster("db", &[component, monitor])).await?;
        t.wait_running("db").await?;
        assert_eq!(t.exec("db-store-0", "watcher", &["sh", "-c", "echo $GREETING"]).await?.trim(), "hello");

        let desired = json!({"name": "store", "serviceVersion": "2.0.0", "strategy": {"replace": {}}});
        let spec = json!({"clusterName": "db", "components": [desired]});
        let api_version = resource("Rollout").api_version;
        let rollout = json!({"apiVersion": api_version, "kind": "Rollout", "metadata": {"name": "two", "namespace": t.namespace}, "spec": spec});
        t.up(&rollout.to_string(), "420").await?.success()?;
        assert!(t.ashlar(&["why", "rollout/two", "-n", &t.namespace]).await?.success()?.contains("Succeed"));
        let pods = t.list("Pod", "apps.kubeblocks.io/component-name=store").await?;
        assert_eq!(Vec::from_iter(pods.iter().map(name)), ["db-store-1"]);
        assert_eq!(pods[0]["spec"]["containers"][0]["image"], "local/busybox:2");
        assert_eq!(store::entries(t, &["join", "leave"]).await?, ["join db-store-1", "leave db-store-0"]);
        Ok(())
    });
}
