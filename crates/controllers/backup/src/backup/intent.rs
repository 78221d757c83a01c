//! Telling a Backup that someone has deleted from one that goes with something else.
//!
//! A cache cannot tell: the watch of Backups may be ahead of any other. But the API server creates nothing in a namespace
//! that is being deleted, nor of a kind whose CRD is, and that begins before the first Backup goes. So it is asked.

use ashlar_api::{
    Cluster, Reason, TerminationPolicy,
    backup::Backup,
    keys::{finalizer, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, RefusalCause};
use serde_json::json;

use super::{Step, Subject};

/// What the API server says of a CRD that is being deleted. Its answer has no code of its own.
const CRD_ENDING: &str = "custom resource definition is terminating";
/// A quota is checked last.
const QUOTA: &str = "exceeded quota";
/// Argo CD takes the label with the Cluster's name for its own, so it could prune even a Backup that it never made.
const NOT_PRUNED: [(&str, &str); 4] = [
    ("argocd.argoproj.io/sync-options", "Prune=false,Delete=false"),
    ("argocd.argoproj.io/compare-options", "IgnoreExtraneous"),
    ("helm.sh/resource-policy", "keep"),
    ("kustomize.toolkit.fluxcd.io/prune", "disabled"),
];

/// Adds the finalizer, and takes the Backup out of reach of the garbage collector and of pruning. Returns whether it is so.
pub fn protect(ctx: &mut Context, backup: &Backup) -> bool {
    let mut lacking = serde_json::Map::new();
    for (name, value) in NOT_PRUNED.into_iter().filter(|(name, _)| backup.annotation(name).is_none()) {
        lacking.insert(name.into(), value.into());
    }
    let is_held = backup.has_finalizer(finalizer::BACKUP);
    if is_held && lacking.is_empty() && !has_owner(backup) {
        return true;
    }
    let mut finalizers = backup.metadata.finalizers.clone().unwrap_or_default();
    finalizers.extend((!is_held).then(|| finalizer::BACKUP.into()));
    let metadata = json!({"finalizers": finalizers, "annotations": lacking, "ownerReferences": null});
    ctx.patch_if_unchanged(backup, json!({"metadata": metadata}));
    false
}

pub fn has_owner(backup: &Backup) -> bool {
    backup.metadata.owner_references.iter().flatten().next().is_some()
}

/// Whether the Backup goes when this Cluster is deleted.
pub fn is_wiped_with(backup: &Backup, cluster: &Cluster) -> bool {
    cluster.spec.termination_policy == TerminationPolicy::WipeOut
        && !cluster.has_finalizer("orphan")
        && backup.label(label::BACKUP_CLUSTER_UID) == cluster.uid()
        && backup.label(label::BACKUP_PROTECTION) != "Retain"
}

impl Subject<'_, '_> {
    /// Whether its namespace or its CRD is being deleted. If `may_guess`, an answer that says neither counts as no.
    pub(super) fn is_swept_away(&mut self, may_guess: bool) -> Step<bool> {
        let mut twin = Backup::new(self.backup.name(), self.backup.spec.clone());
        twin.metadata.namespace.clone_from(&self.backup.metadata.namespace);
        match self.ctx.dry_run_result(&twin.key()) {
            Some(refusal)
                if refusal.cause == RefusalCause::NamespaceTerminating || refusal.message.contains(CRD_ENDING) =>
            {
                Ok(true)
            }
            Some(refusal) if refusal.is_stale() || refusal.message.contains(QUOTA) || may_guess => Ok(false),
            _ => {
                self.ctx.create_dry_run(&twin);
                let message = "the API server is being asked whether its namespace is being deleted";
                Err(self.backup.key().wait(Reason::Reconciling, message).into())
            }
        }
    }
}
