//! Tells a Backup that a user deleted from one that is deleted with its namespace or CRD.
//!
//! The cache cannot tell, because the watch of Backups may be ahead of any other. But the API server refuses to create
//! anything in a terminating namespace or of a terminating CRD, and starts refusing before the first Backup is deleted.
//! So a dry-run create gives the answer.

use ashlar_api::{
    Cluster, Reason, TerminationPolicy,
    backup::Backup,
    keys::{finalizer, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, RefusalCause};
use serde_json::json;

use super::BackupContext;
use crate::step::Step;

/// How the API server refuses a create while the CRD is being deleted. That answer has no code of its own.
const CRD_TERMINATING_MESSAGE: &str = "custom resource definition is terminating";
/// The API server checks quotas last, so this refusal means that nothing is terminating.
const QUOTA_MESSAGE: &str = "exceeded quota";
/// Annotations that turn off pruning. Argo CD tracks objects by the label that holds the Cluster's name, so it could
/// prune a Backup that it never created.
const NOT_PRUNED: [(&str, &str); 4] = [
    ("argocd.argoproj.io/sync-options", "Prune=false,Delete=false"),
    ("argocd.argoproj.io/compare-options", "IgnoreExtraneous"),
    ("helm.sh/resource-policy", "keep"),
    ("kustomize.toolkit.fluxcd.io/prune", "disabled"),
];

/// Adds the finalizer, and shields the Backup from garbage collection and pruning. Returns whether that was done already.
pub fn protect(ctx: &mut Context, backup: &Backup) -> bool {
    let mut missing = serde_json::Map::new();
    for (name, value) in NOT_PRUNED.into_iter().filter(|(name, _)| backup.annotation(name).is_none()) {
        missing.insert(name.into(), value.into());
    }
    let has_finalizer = backup.has_finalizer(finalizer::BACKUP);
    if has_finalizer && missing.is_empty() && !has_owner(backup) {
        return true;
    }
    let mut finalizers = backup.metadata.finalizers.clone().unwrap_or_default();
    if !has_finalizer {
        finalizers.push(finalizer::BACKUP.into());
    }
    let metadata = json!({"finalizers": finalizers, "annotations": missing, "ownerReferences": null});
    ctx.patch_if_unchanged(backup, json!({"metadata": metadata}));
    false
}

pub fn has_owner(backup: &Backup) -> bool {
    backup.metadata.owner_references.iter().flatten().next().is_some()
}

/// Whether deleting this Cluster also deletes the Backup.
pub fn is_wiped_with(backup: &Backup, cluster: &Cluster) -> bool {
    cluster.spec.termination_policy == TerminationPolicy::WipeOut
        && !cluster.has_finalizer("orphan")
        && backup.label(label::BACKUP_CLUSTER_UID) == cluster.uid()
        && backup.label(label::BACKUP_PROTECTION) != "Retain"
}

impl BackupContext<'_, '_> {
    /// Whether the Backup's namespace or CRD is being deleted. With `may_guess`, any other refusal counts as no.
    pub(super) fn is_namespace_or_crd_terminating(&mut self, may_guess: bool) -> Step<bool> {
        let mut probe = Backup::new(self.backup.name(), self.backup.spec.clone());
        probe.metadata.namespace.clone_from(&self.backup.metadata.namespace);
        match self.ctx.dry_run_result(&probe.key()) {
            Some(refusal)
                if refusal.cause == RefusalCause::NamespaceTerminating
                    || refusal.message.contains(CRD_TERMINATING_MESSAGE) =>
            {
                Ok(true)
            }
            Some(refusal) if refusal.is_stale() || refusal.message.contains(QUOTA_MESSAGE) || may_guess => Ok(false),
            _ => {
                self.ctx.create_dry_run(&probe);
                let message = "the API server is being asked whether its namespace is being deleted";
                Err(self.backup.key().wait(Reason::Reconciling, message).into())
            }
        }
    }
}
