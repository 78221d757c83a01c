//! The Restore controller. It fills PVCs from a backup, and then runs the remaining steps against ready pods.

mod database;
mod post_ready;
mod prepare_data;
pub mod replica;
mod search;
mod source;
mod variables;

use ashlar_api::{
    Reason, Wait,
    backup::{Backup, PodPairing, Program, Restore, RestoreAction, RestorePhase, RestoreStatus, StepPhase},
    keys::finalizer,
};
use ashlar_kinds::{AnyObject, json_of};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{conditions::Conditions, overdue};
use k8s_openapi::api::core::v1::{Pod, Volume, VolumeMount};

use self::source::Layer;
use crate::{
    catalog::{chain_folders, is_snapshot},
    definitions,
    step::{Step, Stop, dated_waits},
    storage::Access,
    time::{duration, floor_to_second},
    worker::{self, WorkerSpec, Workers, reports},
};

pub use self::source::Source;

const EXTRAS_DIR: &str = "/dp_downward";

/// Which of an ActionSet's two lists a restore step is from.
#[derive(Clone, Copy)]
enum Stage {
    PrepareData,
    PostReady,
}

/// One reconcile of a Restore, with the status that it will write.
struct RestoreContext<'s, 'a> {
    ctx: &'s mut Context<'a>,
    restore: &'a Restore,
    status: &'s mut RestoreStatus,
    source: &'s Source<'a>,
}

pub fn reconcile<'a>(ctx: &mut Context<'a>, restore: &'a Restore) {
    let mut status = restore.status.clone().unwrap_or_default();
    let workers = Workers::of(restore);
    if restore.is_terminating() {
        // The finalizer stays until the workers are gone, so that the next Restore finds none still writing.
        if workers.delete_except(ctx, |_| false).is_ok() {
            ctx.remove_our_finalizers(restore);
        }
        return;
    }
    workers.free_claims(ctx);
    if restore.phase() != RestorePhase::Running {
        // The pods of failed scripts are kept, so that their logs can be read.
        let mut kept = workers.pods(ctx);
        kept.retain(|pod| restore.phase() == RestorePhase::Failed && worker::has_failed(pod) && runs_script(pod));
        let _ = workers.delete_except(ctx, |object| kept.iter().any(|pod| pod.uid() == object.uid()));
        return;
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
        status.completion_timestamp = floor_to_second(ctx.now());
        status.duration = duration(&status.start_timestamp, ctx.now());
    }
    let old = std::mem::take(&mut status.waits);
    status.phase = Some(phase);
    status.progress = reports::progress(ctx, &workers.pods(ctx)).filter(|_| phase == RestorePhase::Running);
    status.waits = dated_waits(ctx, &old);
    status.message = status.waits.first().map(ToString::to_string).unwrap_or_default();
    let mut conditions = Conditions::new(ctx, restore, &status.conditions);
    conditions.unless("Ready", "Completed", status.waits.first());
    status.conditions = conditions.list;
    let done = (phase == RestorePhase::Completed).then(|| Event::normal(phase, format!("the phase is {phase}")));
    let events = done.into_iter().chain(overdue::warnings(&old, &status.waits)).collect();
    ctx.report(restore, restore.status.as_ref(), &status, events);
}

fn runs_script(pod: &Pod) -> bool {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let mut commands = containers.flat_map(|container| &container.command);
    commands.any(|command| command.get(2).is_some_and(|word| word == "script"))
}

/// A PVC's `dataSource` cannot change, so the base of an archive must be the one that the PVCs were made for.
fn find_source<'a>(ctx: &Context<'a>, restore: &Restore) -> Step<Source<'a>> {
    let spec = &restore.spec;
    let claims = spec.prepare_data_config.iter().flat_map(|config| &config.volume_claims);
    let snapshot = claims.flat_map(|claim| &claim.volume_claim_spec.data_source).next();
    let fits = |base: &Backup| {
        let mut own = base.status.iter().flat_map(|status| &status.volume_snapshots);
        match snapshot.filter(|_| restore.controller().is_some()) {
            _ if spec.prepare_data_config.is_none() && spec.database.is_none() => true,
            Some(snapshot) => own.any(|own| own.name == snapshot.name),
            None => !is_snapshot(base) || spec.database.is_some(),
        }
    };
    Source::find_on(ctx, restore.namespace(), (&spec.backup.namespace, &spec.backup.name), &spec.restore_time, fits)
}

fn advance<'a>(ctx: &mut Context<'a>, restore: &'a Restore, status: &mut RestoreStatus) -> Step {
    let spec = &restore.spec;
    let key = restore.key();
    if spec.resources.is_some()
        || spec.prepare_data_config.as_ref().is_some_and(|config| config.data_source_ref.is_some())
    {
        return Err(Stop::Fail(key.wait(Reason::Unsupported, "resources and dataSourceRef are not supported")));
    }
    if let Some(wanted) = &spec.search {
        status.start_timestamp = status.start_timestamp.take().or(floor_to_second(ctx.now()));
        status.found = search::run(ctx, restore, wanted)?;
        return Ok(());
    }
    let source = find_source(ctx, restore)?;
    let allowed = Vec::from_iter(
        source.layers.iter().flat_map(|layer| &layer.set.spec.restore).flat_map(|steps| steps.with_parameters.clone()),
    );
    definitions::check_parameters(source.top.set, &allowed, &spec.parameters)
        .map_err(|fault| Stop::Fail(key.invalid(fault)))?;
    if status.start_timestamp.is_none() {
        status.start_timestamp = floor_to_second(ctx.now());
        return Err(key.wait(Reason::Reconciling, "its start is being recorded").into());
    }
    let mut context = RestoreContext { ctx, restore, status, source: &source };
    if let Some(database) = &spec.database {
        return context.copy_database(database);
    }
    if let Some(config) = &spec.prepare_data_config {
        context.prepare(config)?;
    }
    if let Some(config) = &spec.ready_config {
        context.finish(config)?;
    }
    match &status.actions {
        Some(_) => Ok(()),
        None => {
            Err(Stop::Fail(key.invalid("its prepareDataConfig and readyConfig fit no step of the backup's ActionSet")))
        }
    }
}

/// The backed-up pod whose files a replica is restored from.
#[derive(Clone, Copy)]
enum SourcePod<'a> {
    Named(&'a str),
    /// The position among the target's pods.
    Index(usize),
}

fn source_pod(pairing: &Option<PodPairing>, index: usize) -> SourcePod<'_> {
    match pairing.as_ref().and_then(|pairing| pairing.source_of_one_to_many.as_ref()) {
        Some(source) => SourcePod::Named(&source.target_pod_name),
        None => SourcePod::Index(index),
    }
}

impl<'a> RestoreContext<'_, 'a> {
    fn steps(&mut self, stage: Stage) -> &mut Vec<RestoreAction> {
        let actions = self.status.actions.get_or_insert_default();
        match stage {
            Stage::PrepareData => &mut actions.prepare_data,
            Stage::PostReady => &mut actions.post_ready,
        }
    }

    /// Runs `work` unless the status records that the step has ended. `work` returns its pod and any tolerated failure.
    fn run_once(
        &mut self,
        layer: &Layer,
        name: &str,
        stage: Stage,
        work: impl FnOnce(&mut Self) -> Step<(String, Option<Wait>)>,
    ) -> Step {
        let backup_name = layer.backup.name().to_owned();
        if !self.steps(stage).iter().any(|step| step.name == name && step.backup_name == backup_name) {
            let (pod, fault) = work(self)?;
            let status = Some(if fault.is_some() { StepPhase::Failed } else { StepPhase::Completed });
            let message = fault.map(|fault| fault.to_string()).unwrap_or_default();
            let end_time = floor_to_second(self.ctx.now());
            let step = RestoreAction {
                name: name.into(),
                backup_name,
                object_key: format!("Pod/{pod}"),
                status,
                message,
                end_time,
                start_time: None,
            };
            self.steps(stage).push(step);
        }
        Ok(())
    }
}

fn worker_spec<'a>(restore: &Restore, layer: &Layer<'a>, program: &Program) -> WorkerSpec<'a> {
    let encryption = layer.status.encryption_config.as_ref().map(|encryption| (layer.backup.namespace(), encryption));
    let mut worker = WorkerSpec { program: program.clone(), encryption, ..Default::default() };
    let default_resources = layer
        .status
        .backup_method
        .as_ref()
        .and_then(|method| method.basics.runtime_settings.as_ref()?.resources.clone());
    worker.container().resources = restore.spec.container_resources.clone().or(default_resources);
    worker.spec.service_account_name = Some(restore.spec.service_account_name.clone());
    worker
}

fn prepare_worker<'a>(
    ctx: &mut Context<'a>,
    restore: &Restore,
    layer: &Layer<'a>,
    mut worker: WorkerSpec,
    name: &str,
) -> Step<worker::PreparedWorker> {
    worker.container().env_from.get_or_insert_default().extend(layer.set.spec.env_from.clone());
    worker.files.insert("status_extras".into(), json_of(&layer.status.extras).to_string());
    let mount = VolumeMount { name: "ashlar-files".into(), mount_path: EXTRAS_DIR.into(), ..Default::default() };
    worker.attach(Volume { name: mount.name.clone(), ..Default::default() }, [mount]);
    if layer.status.is_snapshot() {
        return worker.build_for_snapshot(ctx, layer.backup, name);
    }
    let access = Access::ready(ctx, &layer.status.backup_repo_name)?;
    if access.claim.is_some() && layer.backup.namespace() != restore.namespace() {
        let message = "it is on a volume, which only its own namespace can mount";
        return Err(Stop::Fail(layer.backup.key().wait(Reason::Unsupported, message)));
    }
    if layer.backup.namespace() != restore.namespace() {
        for backup in [layer.backup].into_iter().chain(layer.base) {
            for path in backup.status.iter().flat_map(|status| chain_folders(ctx, backup.namespace(), status)) {
                access.tenants.check(backup, &path).map_err(Stop::Fail)?;
                worker.shared_folders.push(path);
            }
        }
    }
    if definitions::is_built_in(layer.set) {
        worker.wait_for_store(&access);
    }
    worker.build(ctx, &access, restore.namespace(), name)
}

/// Gives a worker that starts a built-in engine the environment and volumes of the engine's pods.
fn imitate_engine(worker: &mut WorkerSpec, restore: &Restore) -> Step {
    let unsupported =
        || Stop::Fail(restore.key().invalid("a built-in engine is restored through a Cluster's spec.restore"));
    let pod = worker.database_pod;
    let (pod, engine) = pod.zip(pod.and_then(ashlar_shared::pods::agent_container)).ok_or_else(unsupported)?;
    let own = worker.container();
    own.env = engine.env.clone();
    own.env_from = engine.env_from.clone();
    own.volume_mounts = engine.volume_mounts.clone();
    own.resources = own.resources.take().or(engine.resources.clone());
    worker.spec.volumes.clone_from(&pod.volumes);
    Ok(())
}
