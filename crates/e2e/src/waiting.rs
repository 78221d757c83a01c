//! Waits with a deadline, and says what was last seen when it passes.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Test, uid};

/// Repeats `attempt` until it succeeds. After `seconds`, fails with its last error.
pub async fn eventually<T>(what: &str, seconds: u64, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    let mut last = anyhow!("the first attempt never returned");
    while Instant::now() < deadline {
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => last = error,
            Err(_) => break,
        }
        sleep(Duration::from_millis(400)).await;
    }
    Err(last.context(format!("waited {seconds} s for {what}")))
}

/// Everything that an object's status says it awaits, as text to search.
pub fn waits(object: &Value) -> String {
    object["status"]["waits"].as_array().into_iter().flatten().map(|wait| format!("{wait}\n")).collect()
}

pub fn is_pod_ready(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    pod["metadata"]["deletionTimestamp"].is_null() && conditions.any(|c| c["type"] == "Ready" && c["status"] == "True")
}

impl Test {
    /// Waits until the object exists and satisfies `is_done`, and returns it.
    pub async fn wait_for(
        &self,
        kind: &str,
        name: &str,
        seconds: u64,
        is_done: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        eventually(&format!("{kind} {name}"), seconds, async || {
            let object = self.get(kind, name).await?;
            ensure!(is_done(&object), "its status is {}", object["status"]);
            Ok(object)
        })
        .await
    }

    /// Waits until a Cluster is `Running` at its current generation. The deadline allows for building an image.
    ///
    /// Status lags behind a fault, so after deleting a pod call [`Self::wait_replaced`] first.
    pub async fn wait_running(&self, cluster: &str) -> Result<Value> {
        self.wait_phase(cluster, "Running", 420).await
    }

    pub async fn wait_phase(&self, cluster: &str, phase: &str, seconds: u64) -> Result<Value> {
        self.wait_for("Cluster", cluster, seconds, |cluster| {
            cluster["status"]["phase"] == phase
                && cluster["status"]["observedGeneration"] == cluster["metadata"]["generation"]
        })
        .await
    }

    /// Waits until a Cluster's `status.waits` mentions each of `words`.
    pub async fn wait_reason(&self, cluster: &str, words: &[&str]) -> Result<Value> {
        let mentions_all = |cluster: &Value| words.iter().all(|word| waits(cluster).contains(word));
        let found = self.wait_for("Cluster", cluster, 120, mentions_all).await;
        found.map_err(|error| error.context(format!("no wait mentions {words:?}")))
    }

    /// Waits until another pod of the same name is ready, and returns it.
    pub async fn wait_replaced(&self, pod: &Value) -> Result<Value> {
        self.wait_for("Pod", super::name(pod), 300, |now| uid(now) != uid(pod) && is_pod_ready(now)).await
    }

    /// Waits until a pod whose first container has been killed once is ready again.
    pub async fn wait_restarted(&self, pod: &str) -> Result<Value> {
        let has_restarted = |pod: &Value| pod["status"]["containerStatuses"][0]["restartCount"] != 0;
        self.wait_for("Pod", pod, 300, |pod| has_restarted(pod) && is_pod_ready(pod)).await
    }

    pub async fn wait_gone(&self, kind: &str, name: &str) -> Result<()> {
        eventually(&format!("{kind} {name} to go"), 180, async || match self.find(kind, name).await? {
            Some(object) => Err(anyhow!("its status is {}", object["status"])),
            None => Ok(()),
        })
        .await
    }
}
