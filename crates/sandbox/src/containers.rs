//! Acts on a node's containerd from the host.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};

use crate::home::State;
use crate::machine::{Machine, REGISTRY_HOSTS};
use crate::process::{self, PidLock};

/// Pulls `image` on the node even if the node has an image of that name, which the kubelet would not replace.
pub fn pull(state: &State, node: Machine, image: &str) -> Result<()> {
    ctr(state, node, &["images", "pull", "--hosts-dir", REGISTRY_HOSTS, image])
        .with_context(|| format!("{node} does not accept {image}"))
}

/// Sends a signal to the first process of a container.
pub async fn signal(state: &State, client: Client, [namespace, pod, container]: [&str; 3], signal: &str) -> Result<()> {
    let found = Api::<Pod>::namespaced(client, namespace).get(pod).await?;
    let node = found.spec.and_then(|spec| Machine::named(&spec.node_name?));
    let statuses = found.status.and_then(|status| status.container_statuses).unwrap_or_default();
    let id = statuses.into_iter().find(|status| status.name == container).and_then(|status| status.container_id);
    let (Some(node), Some(id)) = (node, id) else { anyhow::bail!("the pod {pod} runs no container {container}") };
    ctr(state, node, &["tasks", "kill", "--signal", signal, id.trim_start_matches("containerd://")])
}

fn ctr(state: &State, node: Machine, arguments: &[&str]) -> Result<()> {
    let init = PidLock::holder(&node.pid_lock(state)).with_context(|| format!("{node} is not running"))?;
    let namespaces = vec![process::namespace(init, "net")?, process::namespace(init, "mnt")?];
    process::run(process::program("ctr", namespaces).args(["--namespace", "k8s.io"]).args(arguments))
}
