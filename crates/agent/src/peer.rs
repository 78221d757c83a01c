//! Requests between the agents of one Component.
pub async fn ask(_: &crate::Context, _: &str, _: serde_json::Value) -> anyhow::Result<serde_json::Value> {
    anyhow::bail!("not connected")
}
