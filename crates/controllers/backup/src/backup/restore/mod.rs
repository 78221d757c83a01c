//! Restore: fills volume claims from a backup, and then runs its further steps against pods that are ready.

mod filling;
mod finishing;
pub mod replica;
mod source;
mod variables;

use ashlar_api::{
    Reason, Wait,
    backup::{Backup, PodPairing, Program, Restore, RestoreAction, RestorePhase, RestoreStatus, StepPhase},
    keys::{finalizer, label::RESTORE_TARGET},
};
use ashlar_kinds::{AnyObject, json_of};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{conditions::Conditions, overdue, restore_request::RestoreRequest};
use k8s_openapi::api::core::v1::{Pod, Volume, VolumeMount};

use self::source::Layer;
use super::{
    Step, Stop, dated_waits, definitions, duration,
    repository::Access,
    whole,
    worker::{self, Blueprint, Crew},
};
use crate::scopes;

pub use self::source::Source;

const EXTRAS_DIR: &str = "/dp_downward";

/// A Restore that has not ended.
pub fn reading<'a>(ctx: &Context<'a>, backup: &Backup) -> Option<&'a Restore> {
    let restores = ctx.list::<Restore>(&scopes::restores_of(backup.namespace(), backup.name()));
    restores.into_iter().find(|it| {
        it.phase() == RestorePhase::Running && it.status.as_ref().is_some_and(|it| it.start_timestamp.is_some())
    })
}

struct Subject<'s, 'a> {
    ctx: &'s mut Context<'a>,
    restore: &'a Restore,
    status: &'s mut RestoreStatus,
    source: &'s Source<'a>,
}

pub fn plan<'a>(ctx: &mut Context<'a>, restore: &'a Restore) {
    let mut status = restore.status.clone().unwrap_or_default();
    let crew = Crew::of(restore);
    if restore.is_terminating() {
        // A successor must not meet a worker that is still writing.
        return crew.dismiss(ctx, |_| false).into_iter().for_each(|()| ctx.remove_our_finalizers(restore));
    }
    crew.free_claims(ctx);
    if restore.phase() != RestorePhase::Running {
        let has_log = |pod: &&Pod| {
            worker::has_failed(pod)
                && pod
                    .spec
                    .iter()
                    .flat_map(|it| &it.containers)
                    .flat_map(|it| &it.command)
                    .any(|it| it.get(2).is_some_and(|it| it == "script"))
        };
        let failed = Vec::from_iter(
            crew.pods(ctx).into_iter().filter(has_log).filter(|_| restore.phase() == RestorePhase::Failed),
        );
        return drop(crew.dismiss(ctx, |it| failed.iter().any(|pod| pod.uid() == it.uid())));
    }
    let outcome = match ctx.pause.clone() {
        Some(pause) => Err(pause.into()),
        None if !ctx.add_finalizer(restore, finalizer::BACKUP) => return,
        None => advance(ctx, restore, &mut status),
    };
    let phase = match outcome {
        Ok(()) => RestorePhase::Completed,
        Err(Stop::Wait(wait)) => {
            ctx.wait(wait);
            RestorePhase::Running
        }
        Err(Stop::Fail(fault)) => {
            let wait = restore.key().wait(Reason::RestoreFailed, format!("{}: {}", fault.object, fault.message));
            ctx.wait(wait.with_remedy("Remove the cause, and delete the Restore to try again."));
            RestorePhase::Failed
        }
    };
    if phase != RestorePhase::Running {
        (status.completion_timestamp, status.duration) =
            (whole(ctx.now()), duration(&status.start_timestamp, ctx.now()));
    }
    let old = std::mem::take(&mut status.waits);
    status.phase = Some(phase);
    status.waits = dated_waits(ctx, &old);
    status.message = status.waits.first().map(ToString::to_string).unwrap_or_default();
    let mut conditions = Conditions::new(ctx, restore, &status.conditions);
    conditions.unless("Ready", "Completed", status.waits.first());
    status.conditions = conditions.list;
    let done = (phase == RestorePhase::Completed).then(|| Event::normal(phase, format!("the phase is {phase}")));
    let events = done.into_iter().chain(overdue::warnings(&old, &status.waits)).collect();
    ctx.report(restore, restore.status.as_ref(), &status, events);
}

fn advance<'a>(ctx: &mut Context<'a>, restore: &'a Restore, status: &mut RestoreStatus) -> Step {
    let spec = &restore.spec;
    let key = restore.key();
    if spec.resources.is_some() || spec.prepare_data_config.as_ref().is_some_and(|it| it.data_source_ref.is_some()) {
        return Err(Stop::Fail(key.wait(Reason::Unsupported, "resources and dataSourceRef are not supported")));
    }
    let source = Source::find(ctx, restore.namespace(), &spec.backup.namespace, &spec.backup.name, &spec.restore_time)?;
    let allowed = Vec::from_iter(
        source.layers.iter().flat_map(|it| &it.set.spec.restore).flat_map(|it| it.with_parameters.clone()),
    );
    definitions::check_parameters(source.top.set, &allowed, &spec.parameters)
        .map_err(|fault| Stop::Fail(key.invalid(fault)))?;
    if status.start_timestamp.is_none() {
        status.start_timestamp = whole(ctx.now());
        return Err(key.wait(Reason::Reconciling, "its start is being recorded").into());
    }
    let mut subject = Subject { ctx, restore, status, source: &source };
    spec.prepare_data_config.iter().try_for_each(|config| subject.prepare(config))?;
    spec.ready_config.iter().try_for_each(|config| subject.finish(config))?;
    match &status.actions {
        Some(_) => Ok(()),
        None => {
            Err(Stop::Fail(key.invalid("its prepareDataConfig and readyConfig fit no step of the backup's ActionSet")))
        }
    }
}

/// The pod of the backup whose files to take, or the replica's place among them.
fn paired(pairing: &Option<PodPairing>, index: usize) -> Result<&str, usize> {
    pairing.as_ref().and_then(|it| it.source_of_one_to_many.as_ref()).map(|it| it.target_pod_name.as_str()).ok_or(index)
}

impl<'a> Subject<'_, 'a> {
    fn steps(&mut self, is_late: bool) -> &mut Vec<RestoreAction> {
        let actions = self.status.actions.get_or_insert_default();
        if is_late { &mut actions.post_ready } else { &mut actions.prepare_data }
    }

    /// Runs `work` unless its end is on record.
    fn once(
        &mut self,
        layer: &Layer,
        name: &str,
        is_late: bool,
        work: impl FnOnce(&mut Self) -> Step<(String, Option<Wait>)>,
    ) -> Step {
        let backup_name = layer.backup.name().to_owned();
        if !self.steps(is_late).iter().any(|step| step.name == name && step.backup_name == backup_name) {
            let (pod, fault) = work(self)?;
            let status = Some(if fault.is_some() { StepPhase::Failed } else { StepPhase::Completed });
            let message = fault.map(|it| it.to_string()).unwrap_or_default();
            let end_time = whole(self.ctx.now());
            let step = RestoreAction {
                name: name.into(),
                backup_name,
                object_key: format!("Pod/{pod}"),
                status,
                message,
                end_time,
                start_time: None,
            };
            self.steps(is_late).push(step);
        }
        Ok(())
    }
}

fn blueprint<'a>(restore: &Restore, layer: &Layer<'a>, program: &Program) -> Blueprint<'a> {
    let encryption = layer.status.encryption_config.as_ref().map(|it| (layer.backup.namespace(), it));
    let mut worker = Blueprint { program: program.clone(), encryption, ..Default::default() };
    let usual =
        layer.status.backup_method.as_ref().and_then(|it| it.basics.runtime_settings.as_ref()?.resources.clone());
    worker.container().resources = restore.spec.container_resources.clone().or(usual);
    worker.spec.service_account_name = Some(restore.spec.service_account_name.clone());
    worker
}

fn build_job<'a>(
    ctx: &mut Context<'a>,
    restore: &Restore,
    layer: &Layer<'a>,
    mut worker: Blueprint,
    name: &str,
) -> Step<worker::Job> {
    let access = Access::ready(ctx, &layer.status.backup_repo_name)?;
    if access.claim.is_some() && layer.backup.namespace() != restore.namespace() {
        let message = "it is on a volume, which only its own namespace can mount";
        return Err(Stop::Fail(layer.backup.key().wait(Reason::Unsupported, message)));
    }
    if layer.backup.namespace() != restore.namespace() {
        let ancestors = layer.ancestors(ctx)?.into_iter();
        let ancestors = ancestors.filter_map(|name| ctx.get::<Backup>(layer.backup.namespace(), name));
        for backup in [layer.backup].into_iter().chain(layer.base).chain(ancestors) {
            let path = backup.status.as_ref().map_or("", |status| &status.path);
            access.tenants.check(backup, path).map_err(Stop::Fail)?;
            worker.lent.push(path.into());
        }
    }
    worker.container().env_from.get_or_insert_default().extend(layer.set.spec.env_from.clone());
    worker.files.insert("status_extras".into(), json_of(&layer.status.extras).to_string());
    let mount = VolumeMount { name: "ashlar-files".into(), mount_path: EXTRAS_DIR.into(), ..Default::default() };
    worker.attach(Volume { name: mount.name.clone(), ..Default::default() }, [mount]);
    worker.build(ctx, &access, restore.namespace(), name)
}
