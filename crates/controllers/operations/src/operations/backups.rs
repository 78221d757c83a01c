//! Requests that concern backups. Backup and Restore make one object and follow it, and wait for no other request.

use ashlar_api::{
    Cluster, Phase, Reason,
    backup::{Backup, BackupPhase, BackupPolicy, BackupSpec, BackupType},
    keys::{annotation, label},
    operations::{OpsPhase, OpsRequest, OpsStatus, OpsType, RestoreOps},
};
use ashlar_backup::backup::{Stop, definitions, restore::Source, snapshot};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{conditions, lookup, restore_request::RESTORED};

use super::{ARRIVAL_SECONDS, Halt, Step, created, now, time};

/// On what a request has made: the request's UID.
const MADE_BY: &str = annotation::REQUEST;

impl From<Stop> for Halt {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Wait(wait) => Self::Wait(wait),
            Stop::Fail(fault) => fault.into(),
        }
    }
}

pub fn advance(ctx: &mut Context, request: &OpsRequest, status: &mut OpsStatus) -> Step<OpsPhase> {
    let limit = request.spec.timeout_seconds.filter(|seconds| *seconds > 0 && status.start_timestamp.is_some());
    if let Some(seconds) = limit.filter(|it| ctx.has_elapsed(time(&status.start_timestamp), (*it).into())) {
        let wait = request.key().wait(Reason::Overtaken, format!("it took more than {seconds} s"));
        return Err(Halt::End(OpsPhase::Aborted, wait.with_remedy("What it has made goes on.")));
    }
    let outcome = if request.spec.r#type == OpsType::Backup {
        back_up(ctx, request, status)
    } else {
        restore(ctx, request, status)
    };
    let patience = ARRIVAL_SECONDS.max(request.spec.pre_condition_deadline_seconds.into());
    match outcome {
        Err(Halt::Wait(wait))
            if status.start_timestamp.is_none()
                && wait.reason.info().depth <= 3
                && wait.reason != Reason::OutsideWindow
                && ctx.has_elapsed(created(request), patience) =>
        {
            Err(wait.into())
        }
        outcome => outcome,
    }
}

/// What the request has made. None if that is still to do.
fn made<'a>(ctx: &Context<'a>, request: &OpsRequest, status: &OpsStatus, key: &Key) -> Step<Option<&'a dyn AnyObject>> {
    match ctx.get_any(key) {
        Some(object) if object.annotation(MADE_BY) == Some(request.uid()) => Ok(Some(object)),
        Some(_) => Err(key.wait(Reason::NameTaken, "it exists already").with_remedy("Choose another name.").into()),
        None if status.start_timestamp.is_some() => {
            Err(Halt::End(OpsPhase::Aborted, key.wait(Reason::Overtaken, "it was deleted")))
        }
        None if request.spec.cancel => Err(Halt::End(
            OpsPhase::Cancelled,
            request.key().wait(Reason::Overtaken, "it was cancelled before it began"),
        )),
        None => Ok(None),
    }
}

fn back_up(ctx: &mut Context, request: &OpsRequest, status: &mut OpsStatus) -> Step<OpsPhase> {
    let wish = request.spec.backup.clone().unwrap_or_default();
    let namespace = request.namespace();
    let cluster = &request.spec.cluster_name;
    let dated = format!("backup-{namespace}-{cluster}-{}", created(request).strftime("%Y%m%d%H%M%S"));
    let named = |name: &str| Key::new(Kind::Backup, namespace, name);
    let unique = named(&format!("{dated}-{:.6}", ashlar_runtime::digest::digest(&request.uid())));
    let is_taken = |key: &Key| ctx.get_any(key).is_some_and(|it| it.annotation(MADE_BY) != Some(request.uid()));
    let key = match named(&dated) {
        _ if !wish.backup_name.is_empty() => named(&wish.backup_name),
        // Another request was made in the same second.
        dated if ctx.exists(&unique) || is_taken(&dated) => unique,
        dated => dated,
    };
    if let Some(backup) = made(ctx, request, status, &key)?.and_then(|_| ctx.get::<Backup>(namespace, &key.name)) {
        let progress = backup.status.clone().unwrap_or_default();
        if status.start_timestamp.is_none() {
            status.start_timestamp = now(ctx);
            return Ok(OpsPhase::Running);
        }
        return match backup.phase() {
            BackupPhase::Completed => Ok(OpsPhase::Succeed),
            BackupPhase::Failed => Err(key.wait(Reason::BackupFailed, progress.failure_reason).into()),
            _ if conditions::holds(&progress.conditions, "Ready") => Ok(OpsPhase::Succeed),
            _ => Err(Halt::Wait(
                progress.waits.first().cloned().unwrap_or(key.wait(Reason::Reconciling, "it is starting")),
            )),
        };
    }
    let cluster = ctx.require::<Cluster>(namespace, cluster).map_err(Halt::Wait)?;
    let mut policies = ctx.list::<BackupPolicy>(&lookup::scope(cluster));
    policies.retain(|it| it.flag(annotation::DEFAULT_POLICY));
    let policy = match policies[..] {
        _ if !wish.backup_policy_name.is_empty() => {
            ctx.require(namespace, &wish.backup_policy_name).map_err(Halt::Wait)?
        }
        [only] => only,
        _ => {
            let message = format!(
                "it has {} default BackupPolicies: {:?}",
                policies.len(),
                Vec::from_iter(policies.iter().map(|it| it.name()))
            );
            return Err(Halt::Wait(
                cluster.key().wait(Reason::MissingObject, message).with_remedy("Set backupPolicyName."),
            ));
        }
    };
    if !ashlar_shared::deletion::lives_on(cluster) {
        return Err(Halt::End(OpsPhase::Aborted, ashlar_shared::deletion::terminating(cluster)));
    }
    let is_stopped = cluster.status.as_ref().is_some_and(|it| it.phase == Some(Phase::Stopped));
    if lookup::spec(cluster, lookup::name_of(policy)).map_or(is_stopped, |it| it.settings.is_stopped())
        && !lookup::keeps_last_copy(cluster)
    {
        let wait = cluster.key().wait(Reason::WrongPhase, "it is stopped, and a backup is read from a pod that runs");
        return Err(wait.with_remedy("Start it first.").into());
    }
    let methods = policy.spec.backup_methods.iter().filter(|it| definitions::is_supported(&it.basics));
    let mut full =
        methods.filter(|it| definitions::actions_of(ctx, it).is_ok_and(|set| set.spec.backup_type == BackupType::Full));
    let choices = [
        Some(&wish.backup_method),
        cluster.spec.backup.as_ref().map(|it| &it.method),
        full.next().map(|it| &it.basics.name),
    ];
    let method = choices.into_iter().flatten().find(|name| !name.is_empty()).map_or("", String::as_str);
    let spec = BackupSpec {
        backup_method: definitions::method(policy, method)?.basics.name.clone(),
        backup_policy_name: policy.name().into(),
        deletion_policy: if wish.deletion_policy.is_empty() { "Delete".into() } else { wish.deletion_policy },
        parameters: wish.parameters,
        parent_backup_name: wish.parent_backup_name,
        retention_period: wish.retention_period,
    };
    let mut backup = Backup::new(&key.name, spec);
    backup.metadata.namespace = Some(namespace.into());
    backup.metadata.annotations = Some(labels([(MADE_BY, request.uid())]));
    // So that it is listed with its Cluster before it has begun.
    backup.metadata.labels.get_or_insert_default().insert(label::INSTANCE.into(), cluster.name().into());
    ctx.create(&backup, Some(Event::normal("Created", format!("created {key}"))));
    Err(Halt::Acting)
}

fn restore(ctx: &mut Context, request: &OpsRequest, status: &mut OpsStatus) -> Step<OpsPhase> {
    let key = Key::new(Kind::Cluster, request.namespace(), &request.spec.cluster_name);
    if let Some(cluster) = made(ctx, request, status, &key)?.and_then(|_| ctx.get::<Cluster>(&key.namespace, &key.name))
    {
        if status.start_timestamp.is_none() {
            status.start_timestamp = now(ctx);
            return Ok(OpsPhase::Running);
        }
        let progress = cluster.status.clone().unwrap_or_default();
        return match progress.waits.first() {
            _ if progress.phase == Some(Phase::Running) && conditions::holds(&progress.conditions, RESTORED) => {
                Ok(OpsPhase::Succeed)
            }
            Some(wait) if wait.reason == Reason::RestoreFailed || wait.reason.is_refusal() => Err(wait.clone().into()),
            wait => Err(Halt::Wait(wait.cloned().unwrap_or(key.wait(Reason::Reconciling, "it is starting")))),
        };
    }
    let wish = request
        .spec
        .restore
        .as_ref()
        .ok_or_else(|| request.key().invalid("it has no spec.restore").at("spec.restore"))?;
    let source =
        Source::find(ctx, &key.namespace, &wish.backup_namespace, &wish.backup_name, &wish.restore_point_in_time)?;
    let wish = RestoreOps { restore_point_in_time: source.time_text(), ..wish.clone() };
    let mut cluster = snapshot::restored_cluster(&source.moment(), &wish, &key.namespace, &key.name)?;
    cluster.metadata.annotations.get_or_insert_default().insert(MADE_BY.into(), request.uid().into());
    ctx.create(&cluster, Some(Event::normal("Created", format!("created {key}"))));
    Err(Halt::Acting)
}
