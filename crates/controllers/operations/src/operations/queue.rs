//! Whose turn it is. Requests go in the order of their creation, and one starts only by entering itself in an
//! annotation of its Cluster, with compare-and-swap. So two never start at once, whatever the order in which they are seen.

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

use super::{Halt, Operation, Step, created, time};

const MAX_QUEUED: usize = 20;

#[derive(PartialEq, Serialize, Deserialize)]
struct Entry {
    name: String,
    r#type: OpsType,
}

/// Requests wait only for those of their own lane. None is the common one.
fn lane(kind: OpsType) -> Option<OpsType> {
    Some(kind).filter(|kind| matches!(kind, OpsType::VolumeExpansion | OpsType::Expose | OpsType::Custom))
}

fn skips_queue(request: &OpsRequest) -> bool {
    let spec = &request.spec;
    matches!(spec.r#type, OpsType::Backup | OpsType::Custom | OpsType::Restore)
        || (spec.force && !spec.enqueue_on_force && spec.r#type != OpsType::Start)
}

/// What ends this wait is often another request: a Start, or one more replica.
fn stands_aside(request: &OpsRequest) -> bool {
    // Once a held stop is taken back, the Start waits for the deleted claim.
    let is_start = request.spec.r#type == OpsType::Start;
    let mut waits = request.status.iter().flat_map(|it| &it.waits);
    waits.any(|wait| wait.reason == Reason::LastCopy || (is_start && lookup::is_for_deleted_claim(wait)))
}

/// Whether a new request waits for an earlier one of its Cluster to end.
pub fn queues_behind(request: &OpsRequest, earlier: &OpsRequest) -> bool {
    !skips_queue(request) && lane(request.spec.r#type) == lane(earlier.spec.r#type) && !stands_aside(earlier)
}

fn entries(cluster: &Cluster) -> Vec<Entry> {
    cluster.annotation(annotation::OPS_REQUESTS).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

fn write(ctx: &mut Context, cluster: &Cluster, entries: &[Entry]) {
    let text = (!entries.is_empty()).then(|| json_of(&entries).to_string());
    ctx.patch_if_unchanged(cluster, json!({"metadata": {"annotations": {annotation::OPS_REQUESTS: text}}}));
}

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
    others.iter().any(|it| it.phase() == OpsPhase::Pending && prerequisites(it).any(|name| name == request.name()))
}

impl<'a> Operation<'_, 'a> {
    fn other(&self, name: &str) -> Option<&'a OpsRequest> {
        self.ctx.get(self.request.namespace(), name)
    }

    pub fn await_turn(&mut self) -> Step {
        self.await_prerequisites()?;
        let request = self.request;
        let spec = &self.request.spec;
        let entered = entries(self.cluster);
        let has_entered = |it: &OpsRequest| entered.iter().any(|entry| entry.name == it.name());
        if has_entered(request) || skips_queue(request) {
            return Ok(());
        }
        let mut others = self.ctx.list::<OpsRequest>(&lookup::scope(self.cluster));
        others.retain(|it| it.uid() != request.uid() && lane(it.spec.r#type) == lane(spec.r#type));
        others.sort_by_key(|it| (!has_entered(it), created(it), it.name()));

        // What was planned on top of a change that has failed must not go ahead. A refusal has changed nothing.
        let failed_meanwhile = |it: &&&OpsRequest| {
            let status = it
                .status
                .as_ref()
                .filter(|status| status.phase == Some(OpsPhase::Failed) && status.start_timestamp.is_some());
            status.is_some_and(|status| time(&status.completion_timestamp) > created(request))
        };
        if let Some(failed) = others.iter().find(failed_meanwhile) {
            let wait = failed.key().wait(Reason::Overtaken, "it has failed, and this request was waiting for it");
            return Err(Halt::End(OpsPhase::Cancelled, wait.with_remedy("Ask again if this is still wanted.")));
        }
        // One that awaits a prerequisite stands aside, since that may be further back in the queue.
        let is_ready = |it: &OpsRequest| {
            prerequisites(it).all(|name| self.other(name).is_some_and(|it| it.phase() == OpsPhase::Succeed))
        };
        let is_earlier = |it: &OpsRequest| (created(it), it.name()) < (created(request), request.name());
        others.retain(|it| !it.phase().is_final() && (has_entered(it) || (is_earlier(it) && is_ready(it))));
        others.retain(|it| !stands_aside(it));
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

    /// The entries of requests that have ended, or were deleted, go at the same time.
    pub fn take_turn(&mut self) -> Step {
        let mut entries = entries(self.cluster);
        let own = Entry { name: self.request.name().into(), r#type: self.request.spec.r#type };
        if entries.contains(&own) || own.r#type == OpsType::Custom {
            return Ok(());
        }
        entries
            .retain(|entry| entry.name != own.name && self.other(&entry.name).is_some_and(|it| !it.phase().is_final()));
        entries.push(own);
        write(self.ctx, self.cluster, &entries);
        Err(Halt::Acting)
    }
}
