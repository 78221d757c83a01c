//! The benchmark of backups, restores and commits. `docs/backup-speed.md` has its figures and its method.
//!
//! At the short size it only shows that every measurement still works.

mod commits;
mod transfers;

use anyhow::Result;
use serde_json::{Value, json};

use super::Database;

/// No CPU limit, so that an engine gets the same cores whoever runs it.
fn resources() -> Value {
    json!({"requests": {"cpu": "250m", "memory": "1Gi"}, "limits": {"cpu": null, "memory": "2Gi"}})
}

fn figure(what: &str, value: impl std::fmt::Display) {
    println!("FIGURE {what}: {value}");
}

impl Database<'_> {
    async fn bash(self, script: &str) -> Result<String> {
        let pod = self.primary().await?;
        self.t.exec(&pod, self.component_name, &["bash", "-euo", "pipefail", "-c", script]).await
    }
}
