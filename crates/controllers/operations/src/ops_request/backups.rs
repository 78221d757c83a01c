//! Backup and Restore requests. Each creates one object and follows its progress, and never waits in the queue.

use std::collections::BTreeSet;

use ashlar_api::{
    Cluster, Component, ComponentDefinition, Phase, Reason,
    backup::{Backup, BackupPhase, BackupPolicy, BackupSpec, BackupType},
    keys::{annotation, label},
    operations::{OpsPhase, OpsRequest, OpsStatus, OpsType, RestoreOps},
};
use ashlar_backup::{Source, Stop, find_method, is_method_supported, method_action_set, restored_cluster};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{conditions, lookup, restore_request::RESTORED};

use super::{ARRIVAL_SECONDS, Halt, Operation, Step, arrival_seconds, created, exceeded_timeout, now};

/// The annotation that holds the request's UID on the object that the request created.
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
    if let Some(seconds) = exceeded_timeout(ctx, request, status) {
        let wait = request.key().wait(Reason::Overtaken, format!("it took more than {seconds} s"));
        return Err(Halt::End(OpsPhase::Aborted, wait.with_remedy("What it has made goes on.")));
    }
    let outcome = if request.spec.r#type == OpsType::Backup {
        back_up(ctx, request, status)
    } else {
        restore(ctx, request, status)
    };
    let timeout = ARRIVAL_SECONDS.max(request.spec.pre_condition_deadline_seconds.into());
    match outcome {
        Err(Halt::Wait(wait))
            if status.start_timestamp.is_none()
                && wait.reason.info().depth <= 3
                && wait.reason != Reason::OutsideWindow
                && ctx.has_elapsed(created(request), timeout) =>
        {
            Err(wait.into())
        }
        outcome => outcome,
    }
}

/// The object that the request created. None if it has yet to be created.
fn created_object<'a>(
    ctx: &Context<'a>,
    request: &OpsRequest,
    status: &OpsStatus,
    key: &Key,
) -> Step<Option<&'a dyn AnyObject>> {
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
    let requested = request.spec.backup.clone().unwrap_or_default();
    let namespace = request.namespace();
    let cluster = &request.spec.cluster_name;
    let dated = format!("backup-{namespace}-{cluster}-{}", created(request).strftime("%Y%m%d%H%M%S"));
    let named = |name: &str| Key::new(Kind::Backup, namespace, name);
    let unique = named(&format!("{dated}-{:.6}", ashlar_runtime::digest::digest(&request.uid())));
    let is_taken = |key: &Key| ctx.get_any(key).is_some_and(|object| object.annotation(MADE_BY) != Some(request.uid()));
    let key = if !requested.backup_name.is_empty() {
        named(&requested.backup_name)
    } else if ctx.exists(&unique) || is_taken(&named(&dated)) {
        // Another request was created in the same second.
        unique
    } else {
        named(&dated)
    };
    if let Some(backup) =
        created_object(ctx, request, status, &key)?.and_then(|_| ctx.get::<Backup>(namespace, &key.name))
    {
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
    policies.retain(|policy| policy.flag(annotation::DEFAULT_POLICY));
    let policy = match policies[..] {
        _ if !requested.backup_policy_name.is_empty() => {
            ctx.require(namespace, &requested.backup_policy_name).map_err(Halt::Wait)?
        }
        [only] => only,
        _ => {
            let message = format!(
                "it has {} default BackupPolicies: {:?}",
                policies.len(),
                Vec::from_iter(policies.iter().map(|policy| policy.name()))
            );
            return Err(Halt::Wait(
                cluster.key().wait(Reason::MissingObject, message).with_remedy("Set backupPolicyName."),
            ));
        }
    };
    if !ashlar_shared::deletion::lives_on(cluster) {
        return Err(Halt::End(OpsPhase::Aborted, ashlar_shared::deletion::terminating(cluster)));
    }
    let is_stopped = cluster.status.as_ref().is_some_and(|status| status.phase == Some(Phase::Stopped));
    if lookup::spec(cluster, lookup::name_of(policy)).map_or(is_stopped, |component| component.settings.is_stopped())
        && !lookup::keeps_last_copy(cluster)
    {
        let wait = cluster.key().wait(Reason::WrongPhase, "it is stopped, and a backup is read from a pod that runs");
        return Err(wait.with_remedy("Start it first.").into());
    }
    let methods = policy.spec.backup_methods.iter();
    let methods = methods.filter(|method| is_method_supported(&method.basics) && !method.basics.snapshot_volumes);
    let mut full = methods
        .filter(|method| method_action_set(ctx, method).is_ok_and(|set| set.spec.backup_type == BackupType::Full));
    let choices = [
        Some(&requested.backup_method),
        cluster.spec.backup.as_ref().map(|settings| &settings.method),
        full.next().map(|method| &method.basics.name),
    ];
    let method = choices.into_iter().flatten().find(|name| !name.is_empty()).map_or("", String::as_str);
    find_method(policy, method)?;
    let spec = BackupSpec {
        backup_method: method.into(),
        backup_policy_name: policy.name().into(),
        deletion_policy: if requested.deletion_policy.is_empty() { "Delete".into() } else { requested.deletion_policy },
        parameters: requested.parameters,
        parent_backup_name: requested.parent_backup_name,
        retention_period: requested.retention_period,
    };
    let mut backup = Backup::new(&key.name, spec);
    backup.metadata.namespace = Some(namespace.into());
    backup.metadata.annotations = Some(labels([(MADE_BY, request.uid())]));
    // The label lists the Backup with its Cluster even before it has started.
    backup.metadata.labels.get_or_insert_default().insert(label::INSTANCE.into(), cluster.name().into());
    ctx.create(&backup, Some(Event::normal("Created", format!("created {key}"))));
    Err(Halt::Acting)
}

pub fn find_source<'a>(ctx: &Context<'a>, request: &OpsRequest, restore: &RestoreOps) -> Step<Source<'a>> {
    let RestoreOps { backup_namespace, backup_name, restore_point_in_time, .. } = restore;
    Ok(Source::find(ctx, request.namespace(), backup_namespace, backup_name, restore_point_in_time)?)
}

impl<'a> Operation<'_, 'a> {
    /// The source of a restore into the existing Cluster. A Backup that does not come fails the request.
    pub(super) fn source(&mut self, restore: &RestoreOps) -> Step<Source<'a>> {
        if restore.replicas.is_some() || restore.without_schedule || (restore.in_place && restore.database.is_some()) {
            let message = "inPlace and database exclude each other, and also replicas and withoutSchedule";
            return Err(self.request.key().invalid(message).at("spec.restore").into());
        }
        match find_source(self.ctx, self.request, restore) {
            Err(Halt::Wait(wait))
                if matches!(wait.reason, Reason::MissingObject | Reason::NotAllowed)
                    && self.ctx.has_elapsed(created(self.request), arrival_seconds(self.request)) =>
            {
                Err(wait.into())
            }
            found => found,
        }
    }

    /// The component or sharding that takes the backup's data: one of its engine, by preference the namesake.
    pub(super) fn receiving_component(&self, source: &Source) -> Step<&'a str> {
        let backup = source.top.backup;
        let wanted = backup.annotation(annotation::SERVICE_KIND).unwrap_or_default();
        let fits = |component: &&Component| {
            let definition = self.ctx.get::<ComponentDefinition>("", &component.spec.comp_def);
            definition.is_some_and(|definition| definition.spec.service_kind.eq_ignore_ascii_case(wanted))
        };
        let components = self.ctx.list::<Component>(&lookup::scope(self.cluster)).into_iter().filter(fits);
        let names = BTreeSet::from_iter(components.map(|component| lookup::name_of(component)));
        let chosen = names.get(lookup::name_of(backup)).or(names.first().filter(|_| names.len() == 1));
        let message =
            format!("{} is of {wanted}, and the Cluster has not exactly one component of that engine", backup.key());
        Ok(chosen.copied().ok_or_else(|| self.cluster.key().invalid(message))?)
    }
}

fn restore(ctx: &mut Context, request: &OpsRequest, status: &mut OpsStatus) -> Step<OpsPhase> {
    let key = Key::new(Kind::Cluster, request.namespace(), &request.spec.cluster_name);
    if let Some(cluster) =
        created_object(ctx, request, status, &key)?.and_then(|_| ctx.get::<Cluster>(&key.namespace, &key.name))
    {
        if status.start_timestamp.is_none() {
            status.start_timestamp = now(ctx);
            return Ok(OpsPhase::Running);
        }
        let progress = cluster.status.clone().unwrap_or_default();
        if progress.phase == Some(Phase::Running) && conditions::holds(&progress.conditions, RESTORED) {
            return Ok(OpsPhase::Succeed);
        }
        return match progress.waits.first() {
            Some(wait) if wait.reason == Reason::RestoreFailed || wait.reason.is_refusal() => Err(wait.clone().into()),
            wait => Err(Halt::Wait(wait.cloned().unwrap_or(key.wait(Reason::Reconciling, "it is starting")))),
        };
    }
    let requested = request
        .spec
        .restore
        .as_ref()
        .ok_or_else(|| request.key().invalid("it has no spec.restore").at("spec.restore"))?;
    let source = find_source(ctx, request, requested)?;
    let requested = RestoreOps { restore_point_in_time: source.time_text(), ..requested.clone() };
    let mut cluster = restored_cluster(&source.recorded_cluster(), &requested, &key.namespace, &key.name)?;
    cluster.metadata.annotations.get_or_insert_default().insert(MADE_BY.into(), request.uid().into());
    ctx.create(&cluster, Some(Event::normal("Created", format!("created {key}"))));
    Err(Halt::Acting)
}
