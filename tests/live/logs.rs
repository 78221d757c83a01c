//! Each line of the operator's log names the reconcile that wrote it.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::{Live, Test, eventually};
use serde_json::Value;

use crate::store;

/// Each kind, and how the names of its objects end in this test. No two kinds share an ending, except that an
/// InstanceSet has its Component's name.
const KINDS: [(&str, &str); 8] = [
    ("Cluster", "-cluster"),
    ("ClusterDefinition", "-topologies"),
    ("Component", "-cluster-part"),
    ("ComponentDefinition", "-store"),
    ("ComponentVersion", "-versions"),
    ("InstanceSet", "-cluster-part"),
    ("ServiceDescriptor", "-outside"),
    ("ShardingDefinition", "-shards"),
];

const DEFINITIONS: &str = "
apiVersion: apps.kubeblocks.io/v1
kind: ClusterDefinition
metadata: {name: __NS__-__N__-topologies}
spec: {topologies: [{name: one, components: [{name: part, compDef: __NS__-store}]}]}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentVersion
metadata: {name: __NS__-__N__-versions}
spec:
  compatibilityRules: [{compDefs: [__NS__-store], releases: [one]}]
  releases: [{name: one, serviceVersion: 1.0.0, images: {store: 'local/busybox:1'}}]
---
apiVersion: apps.kubeblocks.io/v1
kind: ShardingDefinition
metadata: {name: __NS__-__N__-shards}
spec: {template: {compDef: __NS__-store}}
---
apiVersion: apps.kubeblocks.io/v1
kind: ServiceDescriptor
metadata: {name: n__N__-outside}
spec: {serviceKind: store, serviceVersion: 1.0.0, host: {value: example.test}}
---
";

#[test]
fn lines_carry_their_own_identity_while_all_controllers_are_busy() {
    Live::concurrent().run(async |t| {
        // The definition that all the others await comes last, and wakes every controller at once.
        let mut manifests = String::new();
        for n in 0..4 {
            let mut component = store::component(t, "part", 1);
            component["schedulingPolicy"] = serde_json::json!({"nodeSelector": {"example.test/nowhere": "true"}});
            manifests += &DEFINITIONS.replace("__N__", &n.to_string());
            manifests += &format!("{}\n---\n", store::cluster(&format!("n{n}-cluster"), &[component]));
        }
        t.apply(&(manifests + store::DEFINITION)).await?;
        for n in 0..4 {
            t.wait_for("Pod", &format!("n{n}-cluster-part-0"), 120, |_| true).await?;
        }
        let lines = eventually("a line from each controller", 60, async || {
            let lines = own_lines(t).await?;
            let kinds: BTreeSet<_> = lines.iter().map(|line| text(line, "controllerKind")).collect();
            ensure!(KINDS.iter().all(|(kind, _)| kinds.contains(kind)), "only {kinds:?} have logged");
            Ok(lines)
        })
        .await?;

        let mut reconciles = HashMap::new();
        for line in &lines {
            let [kind, name, id] = ["controllerKind", "name", "reconcileID"].map(|key| text(line, key));
            let (_, ending) = KINDS.iter().find(|(known, _)| *known == kind).with_context(|| line.to_string())?;
            let group = if kind == "InstanceSet" { "workloads.kubeblocks.io" } else { "apps.kubeblocks.io" };
            let namespace = if name.starts_with(&t.namespace) { "" } else { &t.namespace };
            assert!(name.ends_with(ending) && !id.is_empty(), "{line}");
            assert_eq!(line["controller"], kind.to_lowercase(), "{line}");
            assert_eq!(line["controllerGroup"], group, "{line}");
            assert_eq!(line["namespace"], namespace, "{line}");
            assert_eq!(*reconciles.entry(id).or_insert((kind, name)), (kind, name), "two objects share a reconcileID");
            assert!(!text(line, "level").eq_ignore_ascii_case("error"), "a wait is logged as an error: {line}");
            // A line about one Cluster's objects was written by that Cluster's reconciles.
            for other in (0..4).map(|n| format!("n{n}-cluster")) {
                assert!(name.starts_with(&other) || !line.to_string().contains(&other), "{line}");
            }
        }
        Ok(())
    });
}

/// The lines of reconciles that mention this test's namespace or definitions.
async fn own_lines(t: &Test) -> Result<Vec<Value>> {
    let mut lines = Vec::new();
    for line in t.operator_log().await?.lines() {
        let parsed: Value = serde_json::from_str(line).with_context(|| format!("not JSON: {line}"))?;
        if line.contains(&t.namespace) && ["controller", "reconcileID"].iter().any(|key| parsed.get(key).is_some()) {
            lines.push(parsed);
        }
    }
    Ok(lines)
}

fn text<'a>(line: &'a Value, key: &str) -> &'a str {
    line[key].as_str().unwrap_or_default()
}
