//! Verifies a backup by restoring it into a temporary Cluster, which must reach `Running` and pass the ActionSet's check.

use ashlar_api::{
    Cluster, Phase, Reason, TerminationPolicy,
    backup::{Backup, ExecStep},
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event};
use ashlar_shared::{
    conditions::{self, Conditions},
    lookup,
    restore_request::RESTORED,
};
use k8s_openapi::api::core::v1::Pod;

use super::BackupContext;
use crate::{
    catalog::{
        action_set,
        health::{VERIFIED, has_failed_verification, is_damaged, is_verification_requested},
        is_continuous,
    },
    cluster_spec::{self, recorded::RecordedCluster},
    step::{Step, Stop},
    worker::targets,
};

const DESCRIBED_AS_BAD: &str = "describe-bad";
const DESCRIBED_AS_GOOD: &str = "describe-good";

fn temporary_name(backup: &Backup) -> String {
    format!("verify-{:.8}", backup.uid())
}

/// The temporary Cluster of a verification that is under way.
pub fn temporary_cluster<'a>(ctx: &Context<'a>, backup: &Backup) -> Option<&'a Cluster> {
    ctx.get::<Cluster>(backup.namespace(), &temporary_name(backup)).filter(|cluster| cluster.is_owned_by(backup))
}

impl BackupContext<'_, '_> {
    pub(super) fn verify(&mut self) -> Step {
        let is_requested = is_verification_requested(self.backup);
        let condition = conditions::find(&self.status.conditions, VERIFIED);
        if !is_requested || is_continuous(self.backup) || condition.is_some() {
            let failure = condition
                .filter(|condition| condition.status == "False" && is_requested)
                .map(|condition| format!("its verification has failed: {}", condition.message));
            // The result lasts as long as the annotation, so removing and adding that repeats the verification.
            self.status.conditions.retain(|condition| condition.type_ != VERIFIED || is_requested);
            if let Some(cluster) = temporary_cluster(self.ctx, self.backup) {
                self.ctx.delete(cluster, None);
            }
            return failure.map_or(Ok(()), |message| Err(self.backup.key().wait(Reason::BackupFailed, message).into()));
        }
        let fault = match self.restore_and_check() {
            Err(Stop::Wait(wait)) => return Err(wait.into()),
            Err(Stop::Fail(fault)) => Some(fault.with_remedy("")),
            Ok(()) => None,
        };
        let mut conditions = Conditions::new(self.ctx, self.backup, &[]);
        conditions.unless(VERIFIED, "Restored", fault.as_ref());
        self.status.conditions.extend(conditions.list);
        Ok(())
    }

    /// Rewrites a full backup's description when it turns out bad, or good again, so that an import knows.
    pub(super) fn describe_health(&mut self) -> Step {
        if is_continuous(self.backup)
            || self.status.is_snapshot()
            || self.backup.annotation(annotation::ORIGIN).is_some()
        {
            return Ok(());
        }
        let is_bad = has_failed_verification(self.backup) || is_damaged(self.backup);
        if is_bad == self.has_done(DESCRIBED_AS_BAD) {
            return Ok(self.workers().delete_except(self.ctx, |_| false)?);
        }
        self.describe(self.status.clone(), if is_bad { DESCRIBED_AS_BAD } else { DESCRIBED_AS_GOOD })?;
        self.status
            .actions
            .retain(|action| is_bad || ![DESCRIBED_AS_BAD, DESCRIBED_AS_GOOD].contains(&action.name.as_str()));
        Err(self.backup.key().wait(Reason::Reconciling, "its description is being recorded").into())
    }

    fn restore_and_check(&mut self) -> Step {
        let backup = self.backup;
        let set = action_set(self.ctx, self.backup)?;
        let Some(cluster) = temporary_cluster(self.ctx, backup) else {
            let mut cluster =
                cluster_spec::new_cluster(&RecordedCluster::of(backup), backup.namespace(), &temporary_name(backup))
                    .map_err(Stop::Fail)?;
            cluster.metadata.owner_references = Some(vec![backup.as_owner()]);
            cluster.spec.termination_policy = TerminationPolicy::Delete;
            cluster.spec.backup = None;
            cluster.spec.services.clear();
            let unwanted = [annotation::HOST_NETWORK, annotation::TOPOLOGY_NAMESPACES, annotation::VERIFY];
            if let Some(annotations) = &mut cluster.metadata.annotations {
                annotations.retain(|key, _| !unwanted.contains(&key.as_str()));
            }
            for (name, component) in cluster_spec::components_mut(&mut cluster) {
                component.services = Vec::new();
                component.settings.network = None;
                component.settings.persistent_volume_claim_retention_policy = None;
                if set.flag(annotation::RESTORES_ONE) && name == lookup::name_of(backup) {
                    component.settings.replicas = 1;
                    component.settings.instances = Vec::new();
                    component.settings.ordinals = None;
                }
            }
            self.ctx.create(&cluster, Some(Event::normal("Verifying", format!("created {}", cluster.key()))));
            return Err(cluster.key().wait(Reason::Reconciling, "it is being created").into());
        };
        let status = cluster.status.clone().unwrap_or_default();
        if cluster.is_terminating()
            || status.phase != Some(Phase::Running)
            || !conditions::holds(&status.conditions, RESTORED)
        {
            let is_fatal = |wait: &&ashlar_api::Wait| {
                wait.overdue && wait.reason.info().depth <= Reason::ActionFailed.info().depth
            };
            return Err(match status.waits.iter().find(is_fatal).filter(|_| !cluster.is_terminating()) {
                Some(fault) if fault.reason != Reason::Paused => Stop::Fail(fault.clone()),
                _ => status
                    .waits
                    .first()
                    .cloned()
                    .unwrap_or(cluster.key().wait(Reason::Reconciling, "it is starting"))
                    .into(),
            });
        }
        let Some(text) = set.annotation(annotation::VERIFY_COMMAND) else { return Ok(()) };
        let invalid = |_| {
            Stop::Fail(set.key().invalid(format!("its annotation {} is no list of words", annotation::VERIFY_COMMAND)))
        };
        let step = ExecStep { command: serde_json::from_str(text).map_err(invalid)?, ..Default::default() };
        let mut pods = self.ctx.list::<Pod>(&lookup::scope(cluster));
        pods.retain(|pod| lookup::name_of(*pod) == lookup::name_of(backup) && !pod.label(label::SET).is_empty());
        let results = pods.into_iter().map(|pod| targets::execute(self.ctx, pod, &step, cluster.uid())).collect();
        targets::combine(self.ctx, results)
    }
}
