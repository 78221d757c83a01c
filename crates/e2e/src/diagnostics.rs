//! What a failed test prints, so that the failure can be understood from the log alone.

use anyhow::Result;

use super::{Test, name, waits};

const TAIL: usize = 40;

impl Test {
    pub async fn print_diagnostics(&self) {
        print_section("status", self.statuses().await);
        print_section(
            "pods",
            self.kubectl(&["get", "pods", "--output=wide", "--label-columns=kubeblocks.io/role"]).await,
        );
        print_section("events", self.kubectl(&["events"]).await.map(|events| tail(events.lines())));
        for pod in self.list("Pod", "").await.unwrap_or_default() {
            let statuses = ["initContainerStatuses", "containerStatuses"].map(|key| pod["status"][key].as_array());
            for status in statuses.into_iter().flatten().flatten() {
                let container = status["name"].as_str().unwrap_or_default();
                let logs = async |flag| self.kubectl(&["logs", name(&pod), "-c", container, flag]).await;
                let title = format!("{}/{container}", name(&pod));
                if status["restartCount"] != 0 {
                    print_section(&format!("{title}, previous"), logs("--previous").await.map(|log| tail(log.lines())));
                }
                print_section(&title, logs("--previous=false").await.map(|log| tail(log.lines())));
            }
        }
        let own_lines = |log: String| tail(log.lines().filter(|line| line.contains(&self.namespace)));
        print_section("operator", self.operator_log().await.map(own_lines));
    }

    async fn statuses(&self) -> Result<String> {
        let mut text = String::new();
        for kind in ["Cluster", "Component", "InstanceSet", "OpsRequest", "Backup", "Restore"] {
            for object in self.list(kind, "").await? {
                let status = &object["status"];
                let generation = &object["metadata"]["generation"];
                let phase = status["phase"].as_str().unwrap_or("-");
                let observed = &status["observedGeneration"];
                text += &format!("{kind} {}: {phase}, generation {observed} of {generation}\n", name(&object));
                text += &waits(&object);
            }
        }
        Ok(text)
    }
}

fn tail<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    let lines: Vec<_> = lines.collect();
    lines[lines.len().saturating_sub(TAIL)..].join("\n")
}

fn print_section(title: &str, text: Result<String>) {
    let text = text.unwrap_or_else(|error| format!("{error:#}"));
    if !text.trim().is_empty() {
        println!("--- {title}\n{}", text.trim_end());
    }
}
