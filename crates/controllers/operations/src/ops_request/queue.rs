//! The queue of a Cluster's requests, which run in the order of their creation.
//!
//! A request starts only by adding itself to an annotation of its Cluster with compare-and-swap. So two never start at
//! once, in whatever order the operator sees them.

use std::collections::BTreeSet;

use ashlar_api::{
    Cluster, Reason,
    keys::annotation,
    operations::{OpsPhase, OpsRequest, OpsType},
};
use ashlar_kinds::{AnyObject, Key, Kind, json_of};
use ashlar_runtime::Context;
use ashlar_shared::{index, lookup};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Halt, Operation, Step, created, is_in_place, time};

const MAX_QUEUED: usize = 20;

#[derive(PartialEq, Serialize, Deserialize)]
struct Entry {
    name: String,
    r#type: OpsType,
}

/// A request waits only for those in its own queue. None is the queue that most types share.
fn queue_of(kind: OpsType) -> Option<OpsType> {
    Some(kind).filter(|kind| matches!(kind, OpsType::VolumeExpansion | OpsType::Expose | OpsType::Custom))
}

fn skips_queue(request: &OpsRequest) -> bool {
    let spec = &request.spec;
    if is_in_place(request) {
        return false;
    }
    matches!(spec.r#type, OpsType::Backup | OpsType::Custom | OpsType::Restore)
        || (spec.force && !spec.enqueue_on_force && spec.r#type != OpsType::Start)
}

/// Whether later requests may pass this one, because a Start or one more replica is often what ends its wait.
fn lets_others_pass(request: &OpsRequest) -> bool {
    // After a stop that was held back is undone, the Start waits for the deleted PVC.
    let is_start = request.spec.r#type == OpsType::Start;
    let mut waits = request.status.iter().flat_map(|status| &status.waits);
    waits.any(|wait| wait.reason == Reason::LastCopy || (is_start && lookup::is_for_deleted_claim(wait)))
}

/// Whether a new request waits for an earlier one of its Cluster to end.
pub fn queues_behind(request: &OpsRequest, earlier: &OpsRequest) -> bool {
    !skips_queue(request)
        && queue_of(request.spec.r#type) == queue_of(earlier.spec.r#type)
        && !lets_others_pass(earlier)
}

fn entries(cluster: &Cluster) -> Vec<Entry> {
    cluster.annotation(annotation::OPS_REQUESTS).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

fn write(ctx: &mut Context, cluster: &Cluster, entries: &[Entry]) {
    let text = (!entries.is_empty()).then(|| json_of(&entries).to_string());
    ctx.patch_if_unchanged(cluster, json!({"metadata": {"annotations": {annotation::OPS_REQUESTS: text}}}));
}

/// Removes the request from the Cluster's annotation.
pub fn leave(ctx: &mut Context, request: &OpsRequest, cluster: &Cluster) {
    let (own, rest): (Vec<_>, Vec<_>) = entries(cluster).into_iter().partition(|entry| entry.name == request.name());
    if !own.is_empty() {
        write(ctx, cluster, &rest);
    }
}

fn prerequisites(request: &OpsRequest) -> impl Iterator<Item = &str> {
    request
        .annotation(annotation::AFTER_OPS)
        .unwrap_or_default()
        .split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty())
}

/// Whether a request that has not started needs to see how this one ended.
pub fn is_awaited(ctx: &Context, request: &OpsRequest) -> bool {
    let others = ctx.list::<OpsRequest>(&index::cluster(request.namespace(), &request.spec.cluster_name));
    others
        .iter()
        .any(|other| other.phase() == OpsPhase::Pending && prerequisites(other).any(|name| name == request.name()))
}

impl<'a> Operation<'_, 'a> {
    fn other(&self, name: &str) -> Option<&'a OpsRequest> {
        self.ctx.get(self.request.namespace(), name)
    }

    /// Succeeds once no other request is ahead of this one.
    pub fn await_queue(&mut self) -> Step {
        self.await_prerequisites()?;
        let request = self.request;
        let spec = &self.request.spec;
        let started = entries(self.cluster);
        let has_started = |other: &OpsRequest| started.iter().any(|entry| entry.name == other.name());
        if has_started(request) {
            return Ok(());
        }
        let mut others = self.ctx.list::<OpsRequest>(&lookup::scope(self.cluster));
        // Not even `force` passes a restore in place, whose pods and volumes are about to be replaced.
        let is_restoring = |other: &&&OpsRequest| is_in_place(other) && has_started(other) && !other.phase().is_final();
        if let Some(restore) = others.iter().find(is_restoring) {
            return Err(Halt::Wait(restore.key().wait(Reason::Predecessor, "this restore in place comes first")));
        }
        if skips_queue(request) {
            return Ok(());
        }
        others.retain(|other| other.uid() != request.uid() && queue_of(other.spec.r#type) == queue_of(spec.r#type));
        others.sort_by_key(|other| (!has_started(other), created(other), other.name()));

        // A request queued behind a change that failed must not run. A refused request does not count: it changed nothing.
        let failed_meanwhile = |other: &&&OpsRequest| {
            let status = other
                .status
                .as_ref()
                .filter(|status| status.phase == Some(OpsPhase::Failed) && status.start_timestamp.is_some());
            status.is_some_and(|status| time(&status.completion_timestamp) > created(request))
        };
        if let Some(failed) = others.iter().find(failed_meanwhile) {
            let wait = failed.key().wait(Reason::Overtaken, "it has failed, and this request was waiting for it");
            return Err(Halt::End(OpsPhase::Cancelled, wait.with_remedy("Ask again if this is still wanted.")));
        }
        // A request that awaits a prerequisite is passed over, because the prerequisite may be behind it in the queue.
        let is_ready = |other: &OpsRequest| {
            prerequisites(other).all(|name| self.other(name).is_some_and(|needed| needed.phase() == OpsPhase::Succeed))
        };
        let is_earlier = |other: &OpsRequest| (created(other), other.name()) < (created(request), request.name());
        others.retain(|other| {
            !other.phase().is_final() && (has_started(other) || (is_earlier(other) && is_ready(other)))
        });
        others.retain(|other| !lets_others_pass(other));
        match others.first() {
            None => Ok(()),
            Some(_) if others.len() >= MAX_QUEUED => Err(request
                .key()
                .invalid(format!("{MAX_QUEUED} requests are ahead of it"))
                .with_remedy("Ask again later.")
                .into()),
            Some(first) => Err(Halt::Wait(
                first.key().wait(Reason::Predecessor, format!("this {} comes first", first.spec.r#type)),
            )),
        }
    }

    fn await_prerequisites(&mut self) -> Step {
        let mut open = Vec::from_iter(prerequisites(self.request));
        let mut seen = BTreeSet::new();
        while let Some(name) = open.pop() {
            if name == self.request.name() {
                return Err(self
                    .request
                    .key()
                    .wait(Reason::ReferenceCycle, "it is among its own prerequisites")
                    .into());
            }
            open.extend(self.other(name).filter(|_| seen.insert(name)).into_iter().flat_map(prerequisites));
        }
        for name in prerequisites(self.request) {
            let key = Key::new(Kind::OpsRequest, self.request.namespace(), name);
            return Err(match self.other(name).map(OpsRequest::phase) {
                Some(OpsPhase::Succeed) => continue,
                Some(phase) if phase.is_final() => Halt::End(
                    OpsPhase::Cancelled,
                    key.wait(Reason::Overtaken, format!("it is {phase}, and this request depends on it")),
                ),
                Some(_) => Halt::Wait(key.wait(Reason::Predecessor, "it must succeed first")),
                None if self.ctx.has_elapsed(created(self.request), super::ARRIVAL_SECONDS) => key.missing().into(),
                None => Halt::Wait(key.missing()),
            });
        }
        Ok(())
    }

    /// Adds the request to the Cluster's annotation, and removes the entries of ended or deleted requests.
    pub fn enter_queue(&mut self) -> Step {
        let mut entries = entries(self.cluster);
        let own = Entry { name: self.request.name().into(), r#type: self.request.spec.r#type };
        if entries.contains(&own) || own.r#type == OpsType::Custom {
            return Ok(());
        }
        entries.retain(|entry| {
            entry.name != own.name && self.other(&entry.name).is_some_and(|other| !other.phase().is_final())
        });
        entries.push(own);
        write(self.ctx, self.cluster, &entries);
        Err(Halt::Acting)
    }
}
