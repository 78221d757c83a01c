//! Removes the operator, and leaves databases, CRDs and definitions as they are.

use std::time::Duration;

use anyhow::Result;
use ashlar_client::apply::Applier;
use ashlar_client::screen::Screen;
use kube::Client;
use kube::api::DeleteParams;
use kube::runtime::wait::await_condition;

use crate::existing::{self, OPERATOR_PART};

/// Pods on a lost node never end, and must not hold up an uninstall.
const STOP_TIMEOUT: Duration = Duration::from_secs(45);

/// Returns whether there was anything to remove.
pub async fn uninstall(client: Client, namespace: &str, screen: &Screen) -> Result<bool> {
    let installed = existing::installed_objects(&mut Applier::new(client), namespace).await?;
    let (operators, others): (Vec<_>, Vec<_>) =
        installed.iter().filter(|object| object.part == OPERATOR_PART).partition(|object| object.is_deployment());
    // The operator goes first, because it needs its RBAC rules until it has given up the lease.
    for operator in &operators {
        operator.delete(&DeleteParams::foreground()).await?;
        let is_gone = |deployment: Option<&_>| deployment.is_none();
        let gone = await_condition(operator.object.api.clone(), &operator.object.name, is_gone);
        if tokio::time::timeout(STOP_TIMEOUT, gone).await.is_err() {
            screen.notice("a pod of the operator has not ended yet; it loses its rights now");
        }
    }
    for object in &others {
        object.delete(&DeleteParams::default()).await?;
    }
    Ok(!operators.is_empty() || !others.is_empty())
}
