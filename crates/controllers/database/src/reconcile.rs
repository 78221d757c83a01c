//! The steps of one reconcile: keeping a login and its Secret, and ending them.

use ashlar_api::{
    Reason, Wait,
    database::{BindingSecret, DatabaseDeletionPolicy, DatabaseStatus},
    keys::finalizer,
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::declaration::{Declaration, Intent, Problem, Verdict};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, pause};
use k8s_openapi::api::core::v1::Secret;

use crate::{
    Resource, declaration, password, rivals, secret, status,
    target::{self, Target},
    validation,
};

/// How long a status stands while there is no verdict. A switchover or a restart of the operator then costs no write.
const SILENCE_SECONDS: i64 = 60;
/// The same, for a spec that has changed. A quick verdict saves a write.
const NEW_SILENCE_SECONDS: i64 = 3;

/// Why a reconcile has no verdict.
enum Halt {
    Wait(Wait),
    /// This is how things are for a moment in any switchover. It is reported only if it lasts.
    Passing(Wait),
}

impl From<Wait> for Halt {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

pub fn reconcile<'a>(ctx: &mut Context<'a>, resource: Resource<'a>) {
    let object = resource.object;
    if let Ok(cluster) = target::allowed_cluster(ctx, resource) {
        ctx.pause = ctx.pause.take().or_else(|| pause::of_cluster(ctx, &cluster.key()));
    }
    let mut status = resource.status.cloned().unwrap_or_default();
    let result = if let Some(pause) = ctx.pause.clone() {
        // A pause is reported only where it holds a change back.
        if resource.is_ready() { Ok(()) } else { Err(pause.into()) }
    } else if object.is_terminating() {
        end(ctx, resource).map(|()| ctx.remove_our_finalizers(object))
    } else if ctx.add_finalizer(object, finalizer::DATABASE) {
        keep(ctx, resource, &mut status)
    } else {
        Err(object.key().wait(Reason::Reconciling, "it is getting its finalizer").into())
    };
    match result {
        // Only the finalizers of others are left.
        Ok(()) if object.is_terminating() => return,
        Ok(()) => {}
        Err(Halt::Wait(wait)) => ctx.wait(wait),
        Err(Halt::Passing(wait)) => {
            let since = ctx.first_seen("no verdict".into());
            if !ctx.has_elapsed(since, if resource.is_ready() { SILENCE_SECONDS } else { NEW_SILENCE_SECONDS }) {
                return;
            }
            ctx.wait(wait);
        }
    }
    status::report(ctx, resource, status);
}

fn keep<'a>(ctx: &mut Context<'a>, resource: Resource<'a>, status: &mut DatabaseStatus) -> Result<(), Halt> {
    let cluster = target::allowed_cluster(ctx, resource)?;
    let target = Target::of(ctx, resource, cluster)?;
    validation::check(resource, target)?;
    rivals::check(ctx, resource, target)?;
    let live = secret::live(ctx, resource)?;
    let password = password::desired(ctx, resource, target, live)?;
    let declaration = declaration::build(ctx, resource, target, &password);
    let verdict = verdict(ctx, target, &declaration)?;

    if !verdict.last_repair.is_empty() {
        status.last_repair = verdict.last_repair;
    }
    if let Some(problem) = &verdict.problem {
        ctx.wait(declaration::wait(ctx, resource, target, problem));
    }
    let lacks_pooler = resource.settings.pooled && target.pooler().is_none();
    if lacks_pooler {
        let wait = cluster.key().wait(Reason::MissingValue, "it has no pooler");
        ctx.wait(wait.with_remedy("Add a component named pooler to it, or remove pooled.").at("spec.pooled"));
    }
    if !declaration::has_login(verdict.problem.as_ref()) {
        return Ok(());
    }
    status.cluster_uid = cluster.uid().into();
    // An application waits for its Secret to exist, so it starts only once its first migration can work.
    let is_complete = matches!(verdict.problem, None | Some(Problem::MissingTable { .. }))
        && !lacks_pooler
        && resource.user.is_none_or(|user| user.spec.access.len() == declaration.access.len());
    if is_complete || status.binding.is_some() || live.is_some() {
        let desired = secret::build(ctx, resource, target, &declaration, &password)?;
        let name = ctx.ensure(desired)?.name().to_owned();
        let former = status.binding.iter().filter(|former| former.name != name);
        let former = former.filter_map(|former| ctx.get::<Secret>(resource.object.namespace(), &former.name)).next();
        if let Some(former) = former.filter(|former| former.is_owned_by(resource.object)) {
            ctx.delete(former, None);
        }
        status.binding = Some(BindingSecret { name });
        status.password = Some(password.status);
    }
    Ok(())
}

fn verdict<'a>(ctx: &mut Context<'a>, target: Target<'a>, declaration: &Declaration) -> Result<Verdict, Halt> {
    let pod = target
        .primary(ctx)
        .map_err(|wait| if wait.reason == Reason::ClusterStopped { Halt::Wait(wait) } else { Halt::Passing(wait) })?;
    let silence =
        || Halt::Passing(target.cluster.key().wait(Reason::ActionRunning, "its primary has not answered yet"));
    Ok(declaration::send(ctx, pod, declaration).ok_or_else(silence)??)
}

/// Locks or drops the login. Succeeds when nothing is left to do in the engine.
fn end<'a>(ctx: &mut Context<'a>, resource: Resource<'a>) -> Result<(), Halt> {
    let cluster = target::cluster(ctx, resource).filter(|cluster| deletion::lives_on(cluster));
    let Some(cluster) = cluster.filter(|_| resource.object.has_finalizer(finalizer::DATABASE)) else { return Ok(()) };
    let was_applied = resource.was_applied_to(cluster);
    let is_allowed = cluster.allows_databases_of(resource.object.namespace());
    // The last write before a restart of the operator may have been the declaration, so a login can exist that the
    // status does not know of. That is no reason to wait for a Cluster that cannot answer.
    if !was_applied && !is_allowed {
        return Ok(());
    }
    let drops = was_applied && is_allowed && resource.settings.deletion_policy == Some(DatabaseDeletionPolicy::Delete);
    let intent = if drops { Intent::Drop } else { Intent::Lock };
    let result = Target::of(ctx, resource, cluster).map_err(Halt::from).and_then(|target| {
        if !was_applied && (target.primary(ctx).is_err() || rivals::check(ctx, resource, target).is_err()) {
            return Ok(());
        }
        let verdict = verdict(ctx, target, &Declaration { intent, was_applied, ..declaration::names(resource) })?;
        verdict.problem.map_or(Ok(()), |problem| Err(declaration::wait(ctx, resource, target, &problem).into()))
    });
    match result {
        Err(Halt::Wait(_)) if !was_applied => Ok(()),
        Err(Halt::Wait(wait)) => {
            let escape = format!("To leave the login as it is, remove the finalizer {}.", finalizer::DATABASE);
            Err(Wait { remedy: format!("{} {escape}", wait.remedy).trim().into(), ..wait }.into())
        }
        result => result,
    }
}
