//! The controller of the OpsRequests of KubeBlocks 0.8 and 0.9. Each gets an OpsRequest of today's group with the same
//! name, and shows that one's status.
//!
//! The request takes effect once: the new one starts only after the old one has recorded its UID, and none is made after
//! that. To the user they are one object, so deleting either deletes the other.

use ashlar_api::{
    Cluster, Reason, Wait,
    keys::{annotation, label},
    legacy::{Effect, LegacyOpsRequest, LegacyOpsStatus, Remark},
    operations::{OpsPhase, OpsRequest, OpsSpec, OpsStatus},
};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_runtime::{Context, Event, Family};
use ashlar_shared::{
    conditions::{self, Conditions, FIELDS_IGNORED, NOTICE},
    deletion, watch_failure,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;

use crate::gitops;

/// What an OpsRequest learns from the old request that it carries out.
pub enum Origin {
    /// There is none, or it has recorded the OpsRequest.
    Settled,
    Unrecorded(Key),
    Deleted(Key),
}

impl Origin {
    /// Why the OpsRequest may not start yet.
    pub fn into_wait(self) -> Option<Wait> {
        match self {
            Self::Unrecorded(old) => Some(old.wait(Reason::Reconciling, "it has yet to record this request")),
            Self::Deleted(old) => {
                Some(old.wait(Reason::Terminating, "it has been deleted, and this request goes with it"))
            }
            Self::Settled => None,
        }
    }
}

pub fn origin(ctx: &Context, request: &OpsRequest) -> Origin {
    let Some(uid) = request.annotation(annotation::LEGACY_REQUEST) else { return Origin::Settled };
    // A request that has started may have to clean up before it goes.
    if request.is_terminating() && request.phase() != OpsPhase::Pending || is_taken_over(request) {
        return Origin::Settled;
    }
    let key = Key::new(Kind::LegacyOpsRequest, request.namespace(), request.name());
    match ctx.get::<LegacyOpsRequest>(&key.namespace, &key.name).filter(|old| old.uid() == uid) {
        Some(old) if recorded_uid(old) == request.uid() => Origin::Settled,
        None if watch_failure::any(ctx, Family::Clusters).is_none() => Origin::Deleted(key),
        _ => Origin::Unrecorded(key),
    }
}

/// Whether GitOps applies the converted request. If that went with the old one, it would be made anew and run again.
fn is_taken_over(request: &OpsRequest) -> bool {
    gitops::tool(request).is_some() && request.phase() != OpsPhase::Pending
}

fn recorded_uid(old: &LegacyOpsRequest) -> &str {
    old.status.as_ref().map_or("", |status| &status.request_uid)
}

pub fn reconcile<'a>(ctx: &mut Context<'a>, old: &'a LegacyOpsRequest) {
    let recorded = recorded_uid(old);
    let has_failed =
        recorded.is_empty() && old.status.as_ref().is_some_and(|status| status.common.phase == Some(OpsPhase::Failed));
    if has_failed || old.is_terminating() {
        return;
    }
    let namesake = ctx.get::<OpsRequest>(old.namespace(), old.name());
    let own = namesake.filter(|request| {
        request.annotation(annotation::LEGACY_REQUEST) == Some(old.uid()) || request.uid() == recorded
    });
    let cluster = ctx.get_spec::<Cluster>(old.namespace(), old.spec.cluster());
    let translated = old.spec.translate(cluster.map(|cluster| &cluster.spec));
    match own.filter(|request| ["", request.uid()].contains(&recorded)) {
        Some(request) => follow(ctx, old, request, translated.ok()),
        None if recorded.is_empty() => match translated {
            Ok((spec, _)) => create(ctx, old, spec, namesake),
            Err(remark) => fail(ctx, old, old.key().wait(Reason::Unsupported, remark.to_string()).at(remark.field)),
        },
        None if watch_failure::any(ctx, Family::Clusters).is_none() => ctx.delete(old, None),
        None => {}
    }
}

fn create(ctx: &mut Context, old: &LegacyOpsRequest, spec: OpsSpec, namesake: Option<&OpsRequest>) {
    let is_left_over =
        |other: &OpsRequest| other.annotation(annotation::LEGACY_REQUEST).is_some() && !is_taken_over(other);
    match namesake {
        // The request of an earlier object of this name is on its way out.
        Some(earlier) if is_left_over(earlier) || earlier.is_terminating() => {
            ctx.wait(deletion::terminating(earlier));
        }
        // Waiting for the name would run the request at some later time, when it may be unwanted.
        Some(other) => {
            let wait = other.key().wait(Reason::NameTaken, "it exists already in operations.kubeblocks.io");
            return fail(ctx, old, wait.with_remedy("Give the request another name."));
        }
        None => {
            let mut request = OpsRequest::new(old.name(), spec);
            request.metadata.namespace = Some(old.namespace().into());
            request.metadata.annotations = Some(labels([(annotation::LEGACY_REQUEST, old.uid())]));
            ctx.create(&request, Some(Event::normal("Created", format!("created {}", request.key()))));
        }
    }
    let waits = Vec::from_iter(ctx.waits().into_iter().chain(ctx.pause.clone()));
    if let Some(message) = waits.first().map(ToString::to_string) {
        let common = OpsStatus { phase: Some(OpsPhase::Pending), message, waits, ..Default::default() };
        ctx.report(old, old.status.as_ref(), &LegacyOpsStatus { common, ..Default::default() }, Vec::new());
    }
}

fn fail(ctx: &mut Context, old: &LegacyOpsRequest, fault: Wait) {
    let mut conditions = Conditions::new(ctx, old, &[]);
    conditions.unless("Validated", "", Some(&fault));
    conditions.set(&OpsPhase::Failed.to_string(), true, fault.reason, fault.to_string());
    let common = OpsStatus {
        phase: Some(OpsPhase::Failed),
        message: fault.to_string(),
        conditions: conditions.list,
        completion_timestamp: Timestamp::from_second(ctx.now().as_second()).ok().map(Time),
        ..Default::default()
    };
    let event = Event::warning(OpsPhase::Failed, &common.message);
    ctx.report(old, old.status.as_ref(), &LegacyOpsStatus { common, ..Default::default() }, vec![event]);
}

fn follow(ctx: &mut Context, old: &LegacyOpsRequest, request: &OpsRequest, translated: Option<(OpsSpec, Vec<Remark>)>) {
    let earlier = old.status.clone().unwrap_or_default();
    let (spec, remarks) = translated.unzip();
    // Only a new edit is passed on, so that a `cancel` on the new request is not taken back.
    if let Some(spec) = spec.filter(|_| earlier.observed_generation != old.metadata.generation)
        && editable_fields(&spec) != editable_fields(&request.spec)
    {
        ctx.patch(request, json!({"spec": editable_fields(&spec)}), None);
    }
    // It is deleted with its Cluster, and selected by the same label, as the new request is.
    let cluster = request.metadata.owner_references.iter().flatten().find(|owner| owner.kind == Kind::Cluster.name());
    let owners = old.metadata.owner_references.iter().flatten();
    if let Some(cluster) = cluster.filter(|cluster| owners.clone().all(|owner| owner.uid != cluster.uid)) {
        let owners = Vec::from_iter(owners.chain([cluster]));
        let metadata = json!({"labels": {label::INSTANCE: cluster.name}, "ownerReferences": owners});
        ctx.patch_if_unchanged(old, json!({"metadata": metadata}));
    }
    let mut common = request.status.clone().unwrap_or_default();
    common.phase = Some(request.phase());
    let mut conditions = Conditions::new(ctx, old, &earlier.common.conditions);
    let remarked =
        |effect| remarks.iter().flatten().filter(move |remark| remark.effect == effect).map(ToString::to_string);
    conditions.set_list(FIELDS_IGNORED, remarked(Effect::Ignored));
    conditions.set_list(
        NOTICE,
        conditions::listed(&common.conditions, NOTICE).into_iter().chain(remarked(Effect::Substituted)),
    );
    common.conditions.retain(|condition| condition.type_ != NOTICE);
    common.conditions.extend(conditions.list);
    // An edit that a pause holds back has not been passed on.
    let observed_generation = if ctx.pause.is_some() { earlier.observed_generation } else { old.metadata.generation };
    let status = LegacyOpsStatus { common, observed_generation, request_uid: request.uid().into() };
    ctx.report(old, old.status.as_ref(), &status, Vec::new());
}

/// The fields that the API server lets users change, as a merge patch.
fn editable_fields(spec: &OpsSpec) -> serde_json::Value {
    json!({
        "cancel": spec.cancel,
        "enqueueOnForce": spec.enqueue_on_force,
        "force": spec.force,
        "preConditionDeadlineSeconds": spec.pre_condition_deadline_seconds,
        "timeoutSeconds": spec.timeout_seconds,
        "ttlSecondsAfterSucceed": spec.ttl_seconds_after_succeed,
        "ttlSecondsAfterUnsuccessfulCompletion": spec.ttl_seconds_after_unsuccessful_completion,
    })
}
