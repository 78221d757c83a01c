//! Checks whether this boot of the sandbox can run pods. The error of a failed check says what is still missing.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, ServiceAccount};
use kube::{Api, Client};
use tokio::time::timeout;

use crate::home::{Boot, State};
use crate::machine::Machine;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn api_server(client: &Client) -> Result<()> {
    let request = hyper::Request::get("/readyz").body(Vec::new())?;
    timeout(REQUEST_TIMEOUT, client.request_text(request)).await??;
    Ok(())
}

pub async fn control_plane(client: &Client, state: &State) -> Result<()> {
    ensure!(state.prepared().exists(), "the API server has not started");
    api_server(client).await.context("the API server does not answer")?;
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), "default");
    timeout(REQUEST_TIMEOUT, accounts.get_opt("default")).await??.context("the controller manager has not started")?;
    Ok(())
}

pub async fn nodes(client: &Client, state: &State, boot: &Boot) -> Result<()> {
    let nodes = timeout(REQUEST_TIMEOUT, Api::<Node>::all(client.clone()).list(&Default::default())).await??;
    Machine::nodes(boot.nodes).try_for_each(|machine| {
        ensure!(crate::process::PidLock::holder(&machine.pid_lock(state)).is_some(), "{machine} is not running");
        let node = nodes.iter().find(|node| node.metadata.name == Some(machine.to_string()));
        check(node.with_context(|| format!("{machine} has not registered"))?, &boot.id)
            .with_context(|| format!("{machine} is not ready"))
    })
}

fn check(node: &Node, boot_id: &str) -> Result<()> {
    let status =
        node.status.as_ref().filter(|status| status.node_info.as_ref().is_some_and(|info| info.boot_id == boot_id));
    let conditions = &status.context("its kubelet has not reported since the start")?.conditions;
    let ready = conditions
        .iter()
        .flatten()
        .find(|condition| condition.type_ == "Ready")
        .context("it has no Ready condition")?;
    ensure!(ready.status == "True", "{}", ready.message.as_deref().unwrap_or("no reason is given"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{NodeCondition, NodeStatus, NodeSystemInfo};

    use super::*;

    #[test]
    fn a_node_that_was_ready_in_an_earlier_boot_is_not_ready() {
        let status = NodeStatus {
            node_info: Some(NodeSystemInfo { boot_id: "earlier".into(), ..Default::default() }),
            conditions: Some(vec![NodeCondition {
                type_: "Ready".into(),
                status: "True".into(),
                ..Default::default()
            }]),
            ..Default::default()
        };
        let node = Node { status: Some(status), ..Default::default() };
        assert!(check(&node, "earlier").is_ok());
        assert!(check(&node, "current").is_err());
    }
}
