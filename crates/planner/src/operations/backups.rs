//! Requests that concern backups. Backup and Restore make one object and follow it, and wait for no other request.

use ashlar_api::{
    Cluster, InstanceSet, Phase, Reason, Wait,
    backup::{Backup, BackupPhase, BackupPolicy, BackupSpec, BackupType},
    keys::{annotation, label},
    operations::{OpsPhase, OpsRequest, OpsStatus, OpsType, RestoreOps},
};
use ashlar_protocol::backup::env;

use super::{ARRIVAL_SECONDS, Halt, Step, created, members, now, time};
use crate::{
    AnyObject, Event, Key, Kind, Scope,
    backup::{
        Stop, definitions,
        restore::{Order, Source},
        snapshot,
    },
    cluster::RESTORED,
    conditions,
    kind::labels,
    pass::Pass,
    pods::literal,
};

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

pub fn advance(pass: &mut Pass, request: &OpsRequest, status: &mut OpsStatus) -> Step<OpsPhase> {
    let limit = request.spec.timeout_seconds.filter(|seconds| *seconds > 0 && status.start_timestamp.is_some());
    if let Some(seconds) = limit.filter(|it| pass.has_elapsed(time(&status.start_timestamp), (*it).into())) {
        let wait = request.key().wait(Reason::Overtaken, format!("it took more than {seconds} s"));
        return Err(Halt::End(OpsPhase::Aborted, wait.with_remedy("What it has made goes on.")));
    }
    let outcome = if request.spec.r#type == OpsType::Backup {
        back_up(pass, request, status)
    } else {
        restore(pass, request, status)
    };
    let patience = ARRIVAL_SECONDS.max(request.spec.pre_condition_deadline_seconds.into());
    match outcome {
        Err(Halt::Wait(wait))
            if status.start_timestamp.is_none()
                && wait.reason.info().depth <= 3
                && wait.reason != Reason::OutsideWindow
                && pass.has_elapsed(created(request), patience) =>
        {
            Err(wait.into())
        }
        outcome => outcome,
    }
}

/// What the request has made. None if that is still to do.
fn made<'a>(pass: &Pass<'a>, request: &OpsRequest, status: &OpsStatus, key: &Key) -> Step<Option<&'a dyn AnyObject>> {
    match pass.get_any(key) {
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

fn back_up(pass: &mut Pass, request: &OpsRequest, status: &mut OpsStatus) -> Step<OpsPhase> {
    let wish = request.spec.backup.clone().unwrap_or_default();
    let namespace = request.namespace();
    let cluster = &request.spec.cluster_name;
    let dated = format!("backup-{namespace}-{cluster}-{}", created(request).strftime("%Y%m%d%H%M%S"));
    let named = |name: &str| Key::new(Kind::Backup, namespace, name);
    let unique = named(&format!("{dated}-{:.6}", crate::digest::digest(&request.uid())));
    let is_taken = |key: &Key| pass.get_any(key).is_some_and(|it| it.annotation(MADE_BY) != Some(request.uid()));
    let key = match named(&dated) {
        _ if !wish.backup_name.is_empty() => named(&wish.backup_name),
        // Another request was made in the same second.
        dated if pass.exists(&unique) || is_taken(&dated) => unique,
        dated => dated,
    };
    if let Some(backup) = made(pass, request, status, &key)?.and_then(|_| pass.get::<Backup>(namespace, &key.name)) {
        let progress = backup.status.clone().unwrap_or_default();
        if status.start_timestamp.is_none() {
            status.start_timestamp = now(pass);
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
    let cluster = pass.require::<Cluster>(namespace, cluster).map_err(Halt::Wait)?;
    let mut policies = pass.list::<BackupPolicy>(&members::scope(cluster));
    policies.retain(|it| it.flag(annotation::DEFAULT_POLICY));
    let policy = match policies[..] {
        _ if !wish.backup_policy_name.is_empty() => {
            pass.require(namespace, &wish.backup_policy_name).map_err(Halt::Wait)?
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
    if !crate::deletion::lives_on(cluster) {
        return Err(Halt::End(OpsPhase::Aborted, crate::deletion::terminating(cluster)));
    }
    let is_stopped = cluster.status.as_ref().is_some_and(|it| it.phase == Some(Phase::Stopped));
    if members::spec(cluster, members::name_of(policy)).map_or(is_stopped, |it| it.settings.is_stopped())
        && !members::keeps_last_copy(cluster)
    {
        let wait = cluster.key().wait(Reason::WrongPhase, "it is stopped, and a backup is read from a pod that runs");
        return Err(wait.with_remedy("Start it first.").into());
    }
    let methods = policy.spec.backup_methods.iter().filter(|it| definitions::is_supported(&it.basics));
    let mut full = methods
        .filter(|it| definitions::actions_of(pass, it).is_ok_and(|set| set.spec.backup_type == BackupType::Full));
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
    pass.create(&backup, Some(Event::normal("Created", format!("created {key}"))));
    Err(Halt::Acting)
}

fn restore(pass: &mut Pass, request: &OpsRequest, status: &mut OpsStatus) -> Step<OpsPhase> {
    let key = Key::new(Kind::Cluster, request.namespace(), &request.spec.cluster_name);
    if let Some(cluster) =
        made(pass, request, status, &key)?.and_then(|_| pass.get::<Cluster>(&key.namespace, &key.name))
    {
        if status.start_timestamp.is_none() {
            status.start_timestamp = now(pass);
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
        Source::find(pass, &key.namespace, &wish.backup_namespace, &wish.backup_name, &wish.restore_point_in_time)?;
    let wish = RestoreOps { restore_point_in_time: source.time_text(), ..wish.clone() };
    let mut cluster = snapshot::restored_cluster(&source.moment(), &wish, &key.namespace, &key.name)?;
    cluster.metadata.annotations.get_or_insert_default().insert(MADE_BY.into(), request.uid().into());
    pass.create(&cluster, Some(Event::normal("Created", format!("created {key}"))));
    Err(Halt::Acting)
}

/// The backup that a request gives the new pods of a member, by the member's name.
fn wishes(request: &OpsRequest) -> Vec<(&str, Order)> {
    let rebuilds = request.spec.rebuild_from.iter().filter(|it| !it.backup_name.is_empty()).map(|it| {
        let name = it.backup_name.clone();
        let target = it.source_backup_target_name.clone();
        let env = it.restore_env.clone();
        (it.component_name.as_str(), Order { name, target, env, ..Default::default() })
    });
    let scalings = request.spec.horizontal_scaling.iter().filter_map(|it| {
        let from = it.scale_out.as_ref()?.from_backup.clone()?;
        let order = Order {
            namespace: from.namespace,
            name: from.name,
            time: from.restore_point_in_time,
            env: from.restore_env,
            ..Default::default()
        };
        Some((it.component_name.as_str(), order))
    });
    match request.spec.r#type {
        OpsType::RebuildInstance => rebuilds.collect(),
        OpsType::HorizontalScaling => scalings.collect(),
        _ => Vec::new(),
    }
}

fn replica_order(pass: &Pass, set: &InstanceSet, mut wish: Order) -> Result<Order, Stop> {
    let source = Source::find(pass, set.namespace(), &wish.namespace, &wish.name, &wish.time)?;
    let target = source.top.target(if wish.target.is_empty() { set.label(label::COMPONENT) } else { &wish.target })?;
    wish.env.push(literal(env::AS_REPLICA, "true"));
    let mut order = source.order(target, &wish);
    order.pods.truncate(1);
    let backup = source.top.backup;
    let cluster = set.annotation(annotation::CLUSTER_UID);
    let is_foreign =
        cluster != Some(backup.label(label::BACKUP_CLUSTER_UID)) || members::name_of(backup) != members::name_of(set);
    let fault = match () {
        () if order.volumes.is_empty() => "its method does not restore onto volumes",
        () if is_foreign && definitions::is_built_in(source.top.set) => {
            "it is of another database, whose data could not follow this one"
        }
        () => return Ok(order),
    };
    Err(Stop::Fail(backup.key().invalid(fault).with_remedy("Name another backup, or none.")))
}

/// Before a request changes anything.
pub fn check_seeds(pass: &Pass, request: &OpsRequest, cluster: &Cluster) -> Result<(), Wait> {
    for (member, wish) in wishes(request) {
        for set in pass
            .list::<InstanceSet>(&members::scope(cluster))
            .into_iter()
            .filter(|set| members::name_of(*set) == member)
        {
            replica_order(pass, set, wish.clone()).map_err(Stop::into_wait)?;
        }
    }
    Ok(())
}

/// What a request wants the claims of a pod filled from, when they are about to be made.
pub fn seed(pass: &Pass, set: &InstanceSet, pod: &str) -> Result<Option<Order>, Wait> {
    let requests = pass.list::<OpsRequest>(&Scope::Cluster(set.namespace().into(), set.label(label::INSTANCE).into()));
    let is_about_pod = |request: &&OpsRequest| {
        let mut details =
            request.status.iter().flat_map(|it| it.components.values()).flat_map(|it| &it.progress_details);
        matches!(request.phase(), OpsPhase::Creating | OpsPhase::Running)
            && details.any(|it| it.object_key.strip_prefix("Pod/") == Some(pod))
    };
    let wish =
        requests.into_iter().filter(is_about_pod).flat_map(wishes).find(|(member, _)| *member == members::name_of(set));
    wish.map(|(_, wish)| replica_order(pass, set, wish).map_err(Stop::into_wait)).transpose()
}
