//! Proving a backup: it is restored into a scratch Cluster, which must come to run and pass its ActionSet's check.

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
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Condition};

use super::{Step, Stop, Subject, action_set, damage, is_log, moment::Moment, snapshot, targets};

pub const VERIFIED: &str = "Verified";
const DESCRIBED_AS_BAD: &str = "describe-bad";
const DESCRIBED_AS_GOOD: &str = "describe-good";

fn scratch_name(backup: &Backup) -> String {
    format!("verify-{:.8}", backup.uid())
}

pub fn scratch<'a>(ctx: &Context<'a>, backup: &Backup) -> Option<&'a Cluster> {
    ctx.get::<Cluster>(backup.namespace(), &scratch_name(backup)).filter(|cluster| cluster.is_owned_by(backup))
}

fn is_wanted(backup: &Backup) -> bool {
    backup.flag(annotation::VERIFY)
}

pub fn is_refuted(backup: &Backup) -> bool {
    let conditions = backup.status.as_ref().map_or(&[][..], |status| &status.conditions);
    ashlar_shared::conditions::find(conditions, VERIFIED).is_some_and(|it| it.status == "False")
}

/// The conditions that say that a backup is bad. Its description keeps them.
pub fn objections(conditions: &[Condition]) -> Vec<Condition> {
    let is_objection = |it: &&Condition| [VERIFIED, damage::INTACT].contains(&&*it.type_) && it.status == "False";
    conditions.iter().filter(is_objection).cloned().collect()
}

/// Whether a proof has been asked for, and has not succeeded.
pub fn is_in_doubt(backup: &Backup) -> bool {
    let is_proven = backup.status.as_ref().is_some_and(|it| ashlar_shared::conditions::holds(&it.conditions, VERIFIED));
    is_wanted(backup) && !is_proven
}

impl Subject<'_, '_> {
    pub(super) fn prove(&mut self) -> Step {
        let is_wanted = is_wanted(self.backup);
        let verdict = conditions::find(&self.status.conditions, VERIFIED);
        if !is_wanted || is_log(self.backup) || verdict.is_some() {
            let failure = verdict
                .filter(|it| it.status == "False" && is_wanted)
                .map(|it| format!("its proof has failed: {}", it.message));
            // The verdict stays for as long as the wish does, so taking that away and giving it again repeats the proof.
            self.status.conditions.retain(|it| it.type_ != VERIFIED || is_wanted);
            scratch(self.ctx, self.backup).into_iter().for_each(|cluster| self.ctx.delete(cluster, None));
            return failure.map_or(Ok(()), |message| Err(self.backup.key().wait(Reason::BackupFailed, message).into()));
        }
        let fault = match self.try_out() {
            Err(Stop::Wait(wait)) => return Err(wait.into()),
            Err(Stop::Fail(fault)) => Some(fault.with_remedy("")),
            Ok(()) => None,
        };
        let mut conditions = Conditions::new(self.ctx, self.backup, &[]);
        conditions.unless(VERIFIED, "Restored", fault.as_ref());
        self.status.conditions.extend(conditions.list);
        Ok(())
    }

    /// Describes a full backup again when it turns out to be bad, or good after all, so that an import knows.
    pub(super) fn describe_verdict(&mut self) -> Step {
        if is_log(self.backup) || self.backup.annotation(annotation::ORIGIN).is_some() {
            return Ok(());
        }
        let is_bad = is_refuted(self.backup) || damage::is_damaged(self.backup);
        if is_bad == self.has_done(DESCRIBED_AS_BAD) {
            return Ok(self.crew().dismiss(self.ctx, |_| false)?);
        }
        self.describe(self.status.clone(), if is_bad { DESCRIBED_AS_BAD } else { DESCRIBED_AS_GOOD })?;
        self.status.actions.retain(|it| is_bad || ![DESCRIBED_AS_BAD, DESCRIBED_AS_GOOD].contains(&it.name.as_str()));
        Err(self.backup.key().wait(Reason::Reconciling, "its description is being recorded").into())
    }

    fn try_out(&mut self) -> Step {
        let backup = self.backup;
        let set = action_set(self.ctx, self.backup)?;
        let Some(cluster) = scratch(self.ctx, backup) else {
            let mut cluster =
                snapshot::revive(&Moment::of(backup), backup.namespace(), &scratch_name(backup)).map_err(Stop::Fail)?;
            cluster.metadata.owner_references = Some(vec![backup.as_owner()]);
            cluster.spec.termination_policy = TerminationPolicy::Delete;
            cluster.spec.backup = None;
            cluster.spec.services.clear();
            let unwanted = [annotation::HOST_NETWORK, annotation::TOPOLOGY_NAMESPACES, annotation::VERIFY];
            cluster.metadata.annotations.iter_mut().for_each(|all| all.retain(|key, _| !unwanted.contains(&&**key)));
            for (name, member) in snapshot::all_members(&mut cluster) {
                member.services = Vec::new();
                member.settings.network = None;
                member.settings.persistent_volume_claim_retention_policy = None;
                if set.flag(annotation::RESTORES_ONE) && name == lookup::name_of(backup) {
                    member.settings.replicas = 1;
                    member.settings.instances = Vec::new();
                    member.settings.ordinals = None;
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
            let is_hopeless = |wait: &&ashlar_api::Wait| {
                wait.overdue && wait.reason.info().depth <= Reason::ActionFailed.info().depth
            };
            return Err(match status.waits.iter().find(is_hopeless).filter(|_| !cluster.is_terminating()) {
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
