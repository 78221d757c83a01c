//! The Restore that searches a BackupRepo for a Cluster whose `spec.restore` names one.

use ashlar_api::{
    Cluster, Reason, Wait,
    backup::{BackupSearch, FoundSource, Restore, RestorePhase, RestoreSpec},
    keys::label,
};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_runtime::{Context, digest::digest};

pub fn repo_name(cluster: &Cluster) -> Option<&str> {
    let source = &cluster.spec.restore.as_ref()?.source;
    (source.kind == Kind::BackupRepo.name()).then_some(&source.name)
}

/// The name has the Cluster's UID, so the result for an earlier Cluster is never used.
fn key(cluster: &Cluster, repo: &str) -> Key {
    let name = format!("{}-search-{:.8}", cluster.name(), digest(&(cluster.uid(), repo)));
    Key::new(Kind::Restore, cluster.namespace(), &name)
}

pub fn start(ctx: &mut Context, cluster: &Cluster, repo: &str) {
    let key = key(cluster, repo);
    if !ctx.exists(&key) {
        let search = Some(BackupSearch { cluster_name: cluster.name().into(), repo_name: repo.into() });
        let own = labels([(label::MANAGED_BY, label::MANAGER), (label::INSTANCE, cluster.name())]);
        let spec = RestoreSpec { search, ..Default::default() };
        ctx.create(&Restore { metadata: cluster.child(&key.name, own), spec, status: None }, None);
    }
}

/// What the search has found, once it has completed.
pub fn found<'a>(ctx: &Context<'a>, cluster: &Cluster, repo: &str) -> Result<&'a [FoundSource], Wait> {
    let key = key(cluster, repo);
    let status = ctx.get::<Restore>(&key.namespace, &key.name).and_then(|restore| restore.status.as_ref());
    match status {
        Some(status) if status.phase == Some(RestorePhase::Completed) => Ok(&status.found),
        _ => {
            let wait = status.and_then(|status| status.waits.first().cloned());
            Err(wait.unwrap_or(key.wait(Reason::Reconciling, "it is starting")))
        }
    }
}
