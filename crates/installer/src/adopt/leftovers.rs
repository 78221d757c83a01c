//! Cleans up the objects that KubeBlocks made of kinds that Ashlar does not use.

use anyhow::{Context, Result};
use ashlar_api::keys::label;
use ashlar_client::api_error::explain;
use ashlar_client::apply::Applier;
use kube::Client;
use kube::api::{DeleteParams, GroupVersionKind, Patch};
use serde_json::json;

const BACKUP_MANAGER: &str = "kubeblocks-dataprotection";

/// Deletes KubeBlocks' backup schedules and log archivers, which would run beside Ashlar's. Its Roles only lose their
/// owners and finalizers, because adopted pods may share them.
pub async fn clear(client: &Client, only: &[String]) -> Result<()> {
    let mut applier = Applier::new(client.clone());
    for (group, kind, manager) in [
        ("batch", "CronJob", BACKUP_MANAGER),
        ("batch", "Job", BACKUP_MANAGER),
        ("apps", "StatefulSet", BACKUP_MANAGER),
        ("rbac.authorization.k8s.io", "Role", label::MANAGER),
    ] {
        let found = applier
            .find(&GroupVersionKind::gvk(group, "v1", kind), &format!("{}={manager}", label::MANAGED_BY))
            .await?;
        for (object, metadata) in found {
            if !only.is_empty() && !only.contains(&metadata.namespace.unwrap_or_default()) {
                continue;
            }
            let finalizers = metadata.finalizers.iter().flatten().filter(|name| !name.contains(".kubeblocks.io/"));
            let patch = json!({"metadata": {"finalizers": Vec::from_iter(finalizers), "ownerReferences": null}});
            let mut result =
                object.api.patch_metadata(&object.name, &Default::default(), &Patch::Merge(patch)).await.map(drop);
            if result.is_ok() && manager == BACKUP_MANAGER {
                result = object.api.delete(&object.name, &DeleteParams::background()).await.map(drop);
            }
            match result {
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                result => result.map_err(explain).with_context(|| format!("cannot release {object}"))?,
            }
        }
    }
    Ok(())
}
