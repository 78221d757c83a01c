//! The OpsRequest controller. A request waits in a queue, is checked by a dry run, edits its Cluster's spec once, and
//! then follows the effect.
//!
//! Other controllers do the work, so a manual edit of the Cluster is exactly as safe as a request.
//!
//! ```text
//! Pending ─▶ Creating ─▶ Running ─▶ Succeed, Failed or Aborted
//!    │   (the old spec       └────▶ Cancelling ─▶ Cancelled
//!    │    is recorded)
//!    └─▶ Failed or Cancelled, with nothing changed
//! ```

mod backups;
mod change;
mod custom;
mod database;
mod edits;
mod expose;
mod in_place;
mod owner;
mod progress;
mod queue;
mod rebuild;
mod reconfigure;
mod scaling;
mod start;
mod status;
mod switchover;
mod targets;
mod volumes;

use ashlar_api::{
    Cluster, Reason, Wait,
    operations::{OpsPhase, OpsRequest, OpsStatus, OpsType},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::{Context, Family};
use ashlar_shared::{annotations, deletion, pause, watch_failure};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::legacy_request::{self, Origin};

pub use self::queue::queues_behind;

/// How long to wait for an object that is applied together with the request and may arrive just after it.
const ARRIVAL_SECONDS: i64 = 5;
/// How long pods may be broken before the request fails. The request itself may be what repairs them.
const FAILURE_TIMEOUT_SECONDS: i64 = 120;

/// Why a reconcile ends without advancing the request.
enum Halt {
    /// A write has been planned.
    Acting,
    Wait(Wait),
    /// The request ends in this phase, for this reason.
    End(OpsPhase, Wait),
}

/// With `?`, an error fails the request.
impl From<Wait> for Halt {
    fn from(fault: Wait) -> Self {
        Self::End(OpsPhase::Failed, fault)
    }
}

type Step<T = ()> = Result<T, Halt>;

/// One reconcile of a request whose Cluster exists.
struct Operation<'s, 'a> {
    ctx: &'s mut Context<'a>,
    request: &'a OpsRequest,
    cluster: &'a Cluster,
    /// The status to write.
    status: &'s mut OpsStatus,
}

pub fn reconcile<'a>(ctx: &mut Context<'a>, request: &'a OpsRequest) {
    let key = Key::new(Kind::Cluster, request.namespace(), &request.spec.cluster_name);
    let cluster = ctx.get::<Cluster>(&key.namespace, &key.name);
    ctx.pause = pause::find(ctx, &request.key()).or(pause::of_cluster(ctx, &key));
    let origin = legacy_request::origin(ctx, request);
    if matches!(origin, Origin::Deleted(_)) {
        ctx.delete(request, None);
    }
    if request.phase().is_final() {
        return clean_up(ctx, request, cluster);
    }
    let mut status = request.status.clone().unwrap_or_default();
    let blocker = ctx.pause.clone().or(watch_failure::any(ctx, Family::Clusters)).or(origin.into_wait());
    let outcome = check(request, cluster).and_then(|()| match (blocker, request.spec.r#type, cluster) {
        (Some(wait), ..) => Err(Halt::Wait(wait)),
        (None, OpsType::Backup, Some(cluster)) => {
            owner::attach(ctx, request, cluster).and_then(|()| backups::advance(ctx, request, &mut status))
        }
        (None, OpsType::Restore, _) if creates_cluster(request) => backups::advance(ctx, request, &mut status),
        (None, _, Some(cluster)) => Operation { ctx, request, cluster, status: &mut status }.advance(),
        (None, _, None) => {
            let is_late = ctx.has_elapsed(created(request), arrival_seconds(request));
            let wait = key.missing().at("spec.clusterName");
            Err(if is_late { wait.into() } else { Halt::Wait(wait) })
        }
    });
    status::report(ctx, request, status, outcome);
}

/// The checks that end a request even while its Cluster is paused.
fn check(request: &OpsRequest, cluster: Option<&Cluster>) -> Step {
    if let Some(mistake) = annotations::mistakes(request).first().filter(|_| request.status.is_none()) {
        return Err(mistake.wait(&request.key(), "metadata.").into());
    }
    match cluster {
        Some(cluster) if !creates_cluster(request) => owner::check(request, cluster),
        _ => Ok(()),
    }
}

fn is_in_place(request: &OpsRequest) -> bool {
    request.spec.r#type == OpsType::Restore && request.spec.restore.as_ref().is_some_and(|restore| restore.in_place)
}

fn creates_cluster(request: &OpsRequest) -> bool {
    request.spec.r#type == OpsType::Restore
        && request.spec.restore.as_ref().is_none_or(|restore| !restore.in_place && restore.database.is_none())
}

/// How long a request waits for its Cluster to be created.
fn arrival_seconds(request: &OpsRequest) -> i64 {
    ARRIVAL_SECONDS.max(request.spec.pre_condition_deadline_seconds.into())
}

/// The request's `timeoutSeconds`, once they have passed since its start.
fn exceeded_timeout(ctx: &mut Context, request: &OpsRequest, status: &OpsStatus) -> Option<i32> {
    let start = status.start_timestamp.as_ref()?.0;
    request.spec.timeout_seconds.filter(|seconds| *seconds > 0 && ctx.has_elapsed(start, (*seconds).into()))
}

fn created(request: &OpsRequest) -> Timestamp {
    time(&request.metadata.creation_timestamp)
}

fn time(time: &Option<Time>) -> Timestamp {
    time.as_ref().map(|time| time.0).unwrap_or_default()
}

/// Rounded down, because the API stores whole seconds.
fn now(ctx: &Context) -> Option<Time> {
    Timestamp::from_second(ctx.now().as_second()).ok().map(Time)
}

/// Takes an ended request out of the queue, and deletes it once its TTL has passed.
fn clean_up(ctx: &mut Context, request: &OpsRequest, cluster: Option<&Cluster>) {
    if let Some(cluster) = cluster {
        queue::leave(ctx, request, cluster);
    }
    custom::stop(ctx, request);
    if in_place::release(ctx, request, cluster) {
        ctx.remove_our_finalizers(request);
    }
    let spec = &request.spec;
    let ended = request.status.as_ref().map(|status| time(&status.completion_timestamp)).unwrap_or_default();
    let is_success = request.phase() == OpsPhase::Succeed;
    let ttl = if is_success { spec.ttl_seconds_after_succeed } else { spec.ttl_seconds_after_unsuccessful_completion };
    if ttl.is_some_and(|seconds| seconds > 0 && ctx.has_elapsed(ended, seconds.into()))
        && ctx.is_settled()
        && !queue::is_awaited(ctx, request)
    {
        ctx.delete(request, None);
    }
}

impl Operation<'_, '_> {
    fn advance(&mut self) -> Step<OpsPhase> {
        let spec = &self.request.spec;
        let phase = self.request.phase();
        if !deletion::lives_on(self.cluster) {
            return Err(Halt::End(OpsPhase::Aborted, deletion::terminating(self.cluster)));
        }
        owner::attach(self.ctx, self.request, self.cluster)?;
        if let Some(restore) = spec.restore.as_ref().filter(|_| spec.r#type == OpsType::Restore) {
            return if restore.in_place { self.restore_in_place(restore) } else { self.restore_database(restore) };
        }
        if phase == OpsPhase::Pending {
            return self.start().map(|()| OpsPhase::Creating);
        }
        if let Some(seconds) = exceeded_timeout(self.ctx, self.request, self.status) {
            let cause =
                self.status.waits.first().map(|wait| format!(", and was waiting for {wait}")).unwrap_or_default();
            let wait = self.request.key().wait(Reason::Overtaken, format!("it took more than {seconds} s{cause}"));
            return Err(Halt::End(OpsPhase::Aborted, wait.with_remedy("Its change stays in the Cluster.")));
        }
        match phase {
            OpsPhase::Creating if spec.r#type == OpsType::Reconfiguring => {
                self.write_parameters().map(|()| OpsPhase::Running)
            }
            OpsPhase::Running if spec.r#type == OpsType::Custom => self.follow_custom().map(|()| OpsPhase::Succeed),
            OpsPhase::Creating => self.apply(false).map(|()| OpsPhase::Running),
            OpsPhase::Cancelling => {
                if self.status.cluster_generation.is_none() {
                    self.apply(true)?;
                    return Ok(phase);
                }
                self.await_components().map(|()| OpsPhase::Cancelled)
            }
            _ if spec.cancel && self.can_be_undone() => {
                self.status.cancel_timestamp = now(self.ctx);
                self.status.cluster_generation = None;
                Ok(OpsPhase::Cancelling)
            }
            _ => self.check_not_overridden().and_then(|()| self.follow()).map(|()| OpsPhase::Succeed),
        }
    }

    fn can_be_undone(&self) -> bool {
        let spec = &self.request.spec;
        let keeps_shards = spec.horizontal_scaling.iter().all(|scaling| scaling.shards.is_none());
        spec.r#type == OpsType::VerticalScaling || (spec.r#type == OpsType::HorizontalScaling && keeps_shards)
    }
}
