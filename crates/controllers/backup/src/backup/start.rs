//! Starts a backup: chooses its repository, targets, parent and path.
//!
//! The choices are stored in the Backup, because a Backup must outlive its BackupPolicy.

use ashlar_api::{
    Cluster, Component, Reason,
    backup::{
        ActionSet, Backup, BackupMethod, BackupPhase, BackupPolicy, BackupStatus, BackupType, Encryption,
        SelectedTarget,
    },
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, labels};
use ashlar_protocol::backup::FORMAT_VERSION;
use ashlar_shared::{lookup, period, truncate::truncate};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::BackupContext;
use crate::{
    catalog::{health::Confidence, is_available, of_policy, paths, window},
    cluster_spec, definitions,
    step::{Step, Stop},
    storage::Access,
    time::floor_to_second,
    worker::targets,
};

/// One worker reads a whole chain of backups, so they must agree in this.
fn location(status: &BackupStatus) -> (&str, &str, &Option<Encryption>) {
    (&status.backup_repo_name, paths::root(status), &status.encryption_config)
}

impl<'a> BackupContext<'_, 'a> {
    /// Records either all choices or none. A path in the status means that there may be files.
    pub(super) fn start(&mut self) -> Step {
        let before = self.status.clone();
        self.choose().inspect_err(|_| self.status = before)
    }

    fn choose(&mut self) -> Step {
        let backup = self.backup;
        let spec = &self.backup.spec;
        let invalid = |fault: String| Stop::Fail(backup.key().invalid(fault).with_remedy("Make another Backup."));
        if !["Delete", "Retain"].contains(&spec.deletion_policy.as_str()) {
            return Err(invalid(format!(
                "its deletionPolicy is {:?}, and must be Delete or Retain",
                spec.deletion_policy
            )));
        }
        period::parse(&spec.retention_period).map_err(|error| invalid(error.to_string()))?;
        self.check_cluster_unchanged()?;
        let policy = self.ctx.require::<BackupPolicy>(backup.namespace(), &spec.backup_policy_name)?;
        definitions::check_policy(policy).map_err(|fault| Stop::Fail(policy.key().invalid(fault)))?;
        let method = definitions::find_method(policy, &spec.backup_method).map_err(Stop::Fail)?;
        let set = definitions::method_action_set(self.ctx, method)?;
        let steps = set.spec.backup.clone().unwrap_or_default();
        if steps.backup_data.is_none() && !method.basics.snapshot_volumes {
            return Err(Stop::Fail(set.key().invalid("it has no backupData")));
        }
        definitions::check_parameters(set, &steps.with_parameters, &spec.parameters)
            .map_err(|error| invalid(error.into()))?;

        if !method.basics.snapshot_volumes {
            self.choose_location(policy)?;
        }
        let (mut selected, pod) = self.select_targets(policy, method)?;
        let cluster = self.ctx.require::<Cluster>(backup.namespace(), pod.label(label::INSTANCE))?;
        self.require_stable_shards(cluster)?;
        let parent = self.find_parent(method, set, cluster)?;
        let parent_targets = parent.iter().flat_map(|parent| &parent.status).flat_map(|status| status.all_targets());
        for (own, earlier) in selected.iter_mut().zip(parent_targets) {
            if own.target.pod_selector.as_ref().is_some_and(|selector| selector.use_parent_selected_pods) {
                own.selected_target_pods.clone_from(&earlier.selected_target_pods);
            }
        }
        self.ensure_labels(policy, set, cluster, pod)?;

        let status = &mut self.status;
        if policy.spec.targets.is_empty() && method.targets.is_empty() || method.target.is_some() {
            status.target = selected.pop();
        } else {
            status.targets = selected;
        }
        if let Some((parent, earlier)) = parent.and_then(|parent| Some((parent, parent.status.as_ref()?))) {
            status.parent_backup_name = parent.name().into();
            status.base_backup_name =
                if earlier.base_backup_name.is_empty() { parent.name() } else { &earlier.base_backup_name }.into();
        }
        status.backup_method = Some(method.clone());
        status.retention_policy = policy.spec.retention_policy;
        status.phase = Some(BackupPhase::Running);
        status.start_timestamp = floor_to_second(self.ctx.now());
        status.format_version = FORMAT_VERSION.to_string();
        Ok(())
    }

    fn choose_location(&mut self, policy: &BackupPolicy) -> Step {
        let backup = self.backup;
        let named = Some(backup.label(label::BACKUP_REPO)).filter(|name| !name.is_empty());
        let access = Access::ready(self.ctx, named.map_or_else(|| Access::name_for(self.ctx, policy), Ok)?)?;
        if access.repo.is_terminating() {
            return Err(ashlar_shared::deletion::terminating(access.repo).into());
        }
        let parts = [&access.repo.spec.path_prefix, backup.namespace(), &policy.spec.path_prefix, backup.name()];
        let parts = parts.into_iter().flat_map(|part| part.split('/')).filter(|part| !part.is_empty());
        self.status.path = parts.flat_map(|part| ["/", part]).collect();
        self.status.encryption_config.clone_from(&policy.spec.encryption_config);
        self.status.backup_repo_name = access.repo.name().into();
        self.status.persistent_volume_claim_name = access.claim_name();
        Ok(())
    }

    /// Fails the Backup of an OpsRequest if its Cluster was deleted, or replaced by a later Cluster of the same name.
    fn check_cluster_unchanged(&self) -> Step {
        let backup = self.backup;
        if backup.annotation(annotation::REQUEST).is_none() {
            return Ok(());
        }
        let policy = self.ctx.get::<BackupPolicy>(backup.namespace(), &backup.spec.backup_policy_name);
        let cluster =
            policy.and_then(|policy| self.ctx.get::<Cluster>(backup.namespace(), policy.label(label::INSTANCE)));
        let is_later = |cluster: &Cluster| cluster.metadata.creation_timestamp > backup.metadata.creation_timestamp;
        if policy.is_some() && !cluster.is_some_and(is_later) {
            return Ok(());
        }
        let wait = backup.key().wait(Reason::Overtaken, "its Cluster or its BackupPolicy was deleted before it began");
        Err(Stop::Fail(wait))
    }

    /// Returns the selected targets and the first of their pods.
    fn select_targets(&self, policy: &BackupPolicy, method: &BackupMethod) -> Step<(Vec<SelectedTarget>, &'a Pod)> {
        let mut selected = Vec::new();
        let mut first = None;
        for target in targets::of_method(policy, method) {
            let pods = targets::select(self.ctx, &policy.key(), &target.pod_selector.clone().unwrap_or_default())?;
            first = first.or(pods.first().copied());
            let selected_target_pods = pods.iter().map(|pod| pod.name().into()).collect();
            selected.push(SelectedTarget { target: target.clone(), selected_target_pods });
        }
        Ok((selected, first.ok_or_else(|| Stop::Fail(policy.key().invalid("it has no target")))?))
    }

    /// Waits while a shard joins or leaves. Data that moves between shards could be missing from every shard's backup.
    pub(super) fn require_stable_shards(&self, cluster: &Cluster) -> Step {
        let components = self.ctx.list::<Component>(&lookup::scope(cluster));
        match components.into_iter().find(|component| component.annotation(annotation::SHARD_STATE).is_some()) {
            Some(shard) => Err(shard.key().wait(Reason::Predecessor, "it is joining or leaving its sharding").into()),
            None => Ok(()),
        }
    }

    /// Finds the newest Backup that an incremental or differential backup can build on. A built-in engine's worker
    /// stores all of the data if there is none.
    fn find_parent(&self, method: &BackupMethod, set: &ActionSet, cluster: &Cluster) -> Step<Option<&'a Backup>> {
        let backup = self.backup;
        let spec = &self.backup.spec;
        if !matches!(set.spec.backup_type, BackupType::Incremental | BackupType::Differential) {
            return Ok(None);
        }
        let fits = |candidate: &&Backup| {
            let taken_with = definitions::method_name(candidate);
            let is_increment = set.spec.backup_type == BackupType::Incremental && taken_with == method.basics.name;
            (is_increment || taken_with == method.basics.compatible_method)
                && (spec.parent_backup_name.is_empty() || candidate.name() == spec.parent_backup_name)
                && candidate.label(label::BACKUP_CLUSTER_UID) == cluster.uid()
                && candidate.status.as_ref().is_some_and(|status| location(status) == location(&self.status))
                && is_available(candidate)
                && Confidence::of(candidate) > Confidence::VerificationFailed
        };
        let candidates = of_policy(self.ctx, backup.namespace(), &spec.backup_policy_name).into_iter().filter(fits);
        let parent = candidates.max_by_key(|candidate| window::span_of(candidate).map(|span| span.end));
        if definitions::is_built_in(set) && spec.parent_backup_name.is_empty() {
            return Ok(parent);
        }
        let message = format!(
            "it needs a completed, undamaged parent of the method {} with the same BackupRepo and passphrase",
            method.basics.compatible_method
        );
        parent.map(Some).ok_or_else(|| Stop::Fail(backup.key().wait(Reason::MissingObject, message)))
    }

    /// Succeeds once the Backup has its labels and the copy of its Cluster's spec.
    fn ensure_labels(&mut self, policy: &BackupPolicy, set: &ActionSet, cluster: &Cluster, pod: &Pod) -> Step {
        let component_label = if pod.label(label::SHARDING).is_empty() { label::COMPONENT } else { label::SHARDING };
        let mut own = labels([
            (label::INSTANCE, cluster.name()),
            (component_label, pod.label(component_label)),
            (label::BACKUP_CLUSTER_UID, cluster.uid()),
            (label::BACKUP_POLICY, truncate(policy.name(), 63)),
            (label::BACKUP_REPO, &self.status.backup_repo_name),
            (label::BACKUP_TYPE, &set.spec.backup_type.to_string()),
        ]);
        own.retain(|_, value| !value.is_empty());
        if own.iter().all(|(name, value)| self.backup.label(name) == value)
            && self.backup.annotation(annotation::CLUSTER_SNAPSHOT).is_some()
        {
            return Ok(());
        }
        let definition = ashlar_shared::lookup::definition(self.ctx, cluster, ashlar_shared::lookup::name_of(pod));
        let kind = definition.map(|definition| &definition.spec.service_kind);
        let annotations = json!({
            annotation::CLUSTER_SNAPSHOT: cluster_spec::serialize(cluster),
            annotation::SERVICE_KIND: kind,
        });
        self.ctx.patch(self.backup, json!({"metadata": {"labels": own, "annotations": annotations}}), None);
        Err(self.backup.key().wait(Reason::Reconciling, "it is being labelled").into())
    }
}
