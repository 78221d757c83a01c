//! The built-in engines and the examples.

use std::sync::LazyLock;

use serde_json::Value;

use crate::scenario::{Scenario, parse};

pub static DEFINITIONS: LazyLock<Vec<Value>> =
    LazyLock::new(|| ashlar_engines::all().into_iter().flat_map(|engine| engine.objects().unwrap()).collect());

/// The manifests of every example of every engine.
pub static EXAMPLES: LazyLock<Vec<Value>> = LazyLock::new(|| {
    let examples = ashlar_engines::all().into_iter().flat_map(|engine| engine.examples);
    examples.flat_map(|example| parse(example.manifest)).collect()
});

pub const DEFAULT_REPOSITORY: &str = r#"
apiVersion: dataprotection.kubeblocks.io/v1alpha1
kind: StorageProvider
metadata: {name: bucket}
spec:
  datasafedConfigTemplate: "[storage]\ntype = s3\nroot = backups\nendpoint = http://store\n"
---
apiVersion: dataprotection.kubeblocks.io/v1alpha1
kind: BackupRepo
metadata: {name: main, annotations: {dataprotection.kubeblocks.io/is-default-repo: "true"}}
spec: {storageProviderRef: bucket, pvReclaimPolicy: Retain}
"#;

/// A world with the definitions of all built-in engines.
pub fn installed() -> Scenario {
    let mut s = Scenario::new();
    for manifest in DEFINITIONS.iter() {
        s.apply(manifest);
    }
    s
}
