//! PVCs that are to be filled from a backup. Each is created with a restore request, and no pod starts on one that
//! still has it.

use ashlar_api::{
    Membership, Reason, SchedulingPolicy, TemplateMetadata, Wait,
    backup::{PodPairing, PrepareData, Restore, RestorePhase, RestoreSpec, RestoredClaim, SourcePod, VolumeUse},
    keys::{
        annotation,
        label::{self, RESTORE_TARGET},
    },
};
use ashlar_backup::replica_restore_request;
use ashlar_kinds::{AnyObject, labels};
use ashlar_runtime::{Context, Event, digest::digest};
use ashlar_shared::{deletion, pods, restore_request::RestoreRequest, truncate::truncate};
use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaim as Claim, PodAffinityTerm},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use serde_json::json;

use super::{Replica, Set, claims, own_labels, scope, template::claim_name};
use crate::instance_set::placement::target_node;

/// What a PVC that is created now for this replica is to be filled from.
pub fn request(ctx: &Context, set: &Set, replica: &Replica) -> Result<Option<RestoreRequest>, Wait> {
    let Some(mut request) =
        RestoreRequest::on(set.object).filter(|_| replica.recorded() == Some(Membership::Bootstrapping))
    else {
        return replica_restore_request(ctx, set.object, replica.name());
    };
    let index = set.wanted().position(|other| other.name() == replica.name()).unwrap_or(usize::MAX);
    let is_meant =
        if request.is_for_first_pod { index == 0 } else { request.pods.is_empty() || index < request.pods.len() };
    request.pods = Vec::from_iter(request.pods.get(index).cloned());
    Ok(is_meant.then_some(request))
}

/// Succeeds once the pod may start. A pod that is to clone the first waits for its restore, or it would bootstrap a
/// database.
pub fn await_data(ctx: &mut Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    fill(ctx, set, replica)?;
    check_receipts(ctx, set, replica)?;
    let copies =
        RestoreRequest::on(set.object).is_some_and(|request| request.is_for_first_pod && !request.volumes.is_empty());
    let first = set.wanted().next().filter(|first| copies && first.recorded() == Some(Membership::Bootstrapping));
    match first.filter(|first| {
        claims::of_replica(ctx, set, first)
            .iter()
            .any(|(.., live)| live.is_none_or(|claim| RestoreRequest::on(claim).is_some()))
    }) {
        Some(first) => Err(set
            .key(ashlar_kinds::Kind::Pod, replica.name())
            .wait(Reason::Reconciling, format!("it is created once {} is restored", first.name()))),
        None => Ok(()),
    }
}

fn receipt(set: &Set, request: &RestoreRequest) -> String {
    request.receipt(set.object.annotation(annotation::CLUSTER_UID).unwrap_or_default())
}

/// Fails for a PVC that existed before the restore, and so was never given the request.
fn check_receipts(ctx: &Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    if RestoreRequest::on(set.object).is_none() || replica.recorded() != Some(Membership::Bootstrapping) {
        return Ok(());
    }
    let Some(request) = request(ctx, set, replica)? else { return Ok(()) };
    let mut all = claims::of_replica(ctx, set, replica);
    all.retain(|(template, ..)| request.volumes.iter().any(|volume| volume == claim_name(template)));
    let is_filled = |claim: &&Claim| claim.annotation(annotation::RESTORED_FROM) == Some(&receipt(set, &request));
    all.into_iter().filter_map(|(.., live)| live).find(|claim| !is_filled(claim)).map_or(Ok(()), |claim| {
        let wait = claim.key().wait(Reason::NameTaken, "it was not made for this restore, and is not restored over");
        Err(wait.with_remedy("Delete it, give the Cluster other claims, or remove the request to restore."))
    })
}

/// Runs a Restore for the replica's PVCs that have a request. Succeeds once none has.
fn fill(ctx: &mut Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    let all = Vec::from_iter(claims::of_replica(ctx, set, replica).into_iter().filter_map(|(.., live)| live));
    let Some((marked, request)) = all.iter().find_map(|claim| Some((*claim, RestoreRequest::on(*claim)?))) else {
        return Ok(());
    };
    let own = Vec::from_iter(
        all.iter()
            .copied()
            .filter(|claim| request.volumes.iter().any(|name| name == claim.label(label::CLAIM_TEMPLATE))),
    );
    // The user has asked for another backup or time. A newer base of the same archive is no reason to start again.
    let is_other =
        |newer: &RestoreRequest| RestoreRequest { snapshots: request.snapshots.clone(), ..newer.clone() } != request;
    if let Some(newer) = self::request(ctx, set, replica)
        .ok()
        .flatten()
        .filter(|newer| is_other(newer) && RestoreRequest::on(set.object).is_some())
    {
        if !request.snapshots.is_empty() || !newer.snapshots.is_empty() {
            return Err(start_again(ctx, &own, marked));
        }
        for claim in &own {
            ctx.annotate(*claim, annotation::RESTORE_REQUEST, &newer.text(), None);
        }
        return Err(marked.key().wait(Reason::Reconciling, "it is being given a new restore request"));
    }
    let uids = Vec::from_iter(own.iter().map(|claim| claim.uid()));
    let name = format!("{}-restore-{:.8}", truncate(replica.name(), 63), digest(&(uids, &request)));
    let mut restores = ctx.list::<Restore>(&scope(set.object));
    restores.retain(|restore| restore.label(label::POD) == replica.name());
    if let Some(earlier) = restores.iter().find(|restore| restore.name() != name || restore.is_terminating()) {
        ctx.delete(*earlier, None);
        return Err(deletion::terminating(*earlier));
    }
    let Some(restore) = restores.first() else {
        if marked.annotation(annotation::RESTORE_STARTED).is_some() {
            return Err(start_again(ctx, &own, marked));
        }
        let mut own_labels = own_labels(set.object);
        own_labels.extend(labels([(label::POD, replica.name()), (label::INSTANCE, set.object.label(label::INSTANCE))]));
        let restore = Restore {
            metadata: set.object.child(&name, own_labels),
            spec: spec(ctx, set, replica, &request, &own),
            status: None,
        };
        ctx.create(&restore, None);
        return Err(restore.key().wait(Reason::Reconciling, "it is being created"));
    };
    if restore.phase() == RestorePhase::Completed {
        for claim in all.into_iter().filter(|claim| RestoreRequest::on(*claim).is_some()) {
            let event =
                Event::normal("Restored", format!("filled claim {} from Backup {}", claim.name(), request.name));
            let annotations = json!({annotation::RESTORE_REQUEST: null, annotation::RESTORE_STARTED: null, annotation::RESTORED_FROM: receipt(set, &request)});
            ctx.patch(claim, json!({"metadata": {"annotations": annotations}}), Some(event));
        }
    }
    let wait = restore.status.as_ref().and_then(|status| status.waits.first().cloned());
    Err(wait.unwrap_or(restore.key().wait(Reason::Reconciling, "it is between two steps")))
}

/// Deletes PVCs that no pod has used, because only a new PVC can start from a snapshot.
fn start_again(ctx: &mut Context, claims: &[&Claim], marked: &Claim) -> Wait {
    for claim in claims.iter().filter(|claim| RestoreRequest::on(**claim).is_some()) {
        ctx.delete_unchanged(
            *claim,
            Event::normal("Deleted", format!("deleted claim {} to restore it anew", claim.name())),
        );
    }
    deletion::terminating(marked)
}

fn spec(ctx: &Context, set: &Set, replica: &Replica, request: &RestoreRequest, claims: &[&Claim]) -> RestoreSpec {
    let restored_claim = |claim: &&Claim| RestoredClaim {
        metadata: TemplateMetadata { name: claim.name().into(), ..Default::default() },
        volume: VolumeUse { volume_source: claim.label(label::CLAIM_TEMPLATE).into(), ..Default::default() },
        volume_claim_spec: claim.spec.clone().unwrap_or_default(),
    };
    let pairing = |pod: &String| PodPairing {
        data_restore_policy: "OneToMany".into(),
        source_of_one_to_many: Some(SourcePod { target_pod_name: pod.clone() }),
    };
    let config = PrepareData {
        volume_claims: claims.iter().map(restored_claim).collect(),
        required_policy_for_all_pod_selection: request.pods.first().map(pairing),
        scheduling_spec: Some(placement(ctx, set, replica)),
        ..Default::default()
    };
    RestoreSpec { prepare_data_config: Some(config), ..request.restore_spec() }
}

/// The restore's worker decides where a local volume is, so it must run where the pod may. The worker lacks the labels
/// that the pod's rules select by, so where those keep pods apart, it keeps apart from the set's pods and their
/// workers.
fn placement(ctx: &Context, set: &Set, replica: &Replica) -> SchedulingPolicy {
    let mut spec = set.template(replica).map(|template| template.spec.clone()).unwrap_or_default();
    if let Some(node) = target_node(ctx, set.object, replica.name()) {
        pods::pin(&mut spec, node);
    }
    if let Some(apart) = spec.affinity.as_mut().and_then(|affinity| affinity.pod_anti_affinity.as_mut()) {
        let required = apart.required_during_scheduling_ignored_during_execution.take().unwrap_or_default();
        let term = |topology_key: &String, name| PodAffinityTerm {
            label_selector: Some(LabelSelector {
                match_labels: Some(labels([(name, set.object.name())])),
                match_expressions: None,
            }),
            topology_key: topology_key.clone(),
            ..Default::default()
        };
        let terms =
            required.iter().flat_map(|rule| [label::SET, RESTORE_TARGET].map(|name| term(&rule.topology_key, name)));
        apart.required_during_scheduling_ignored_during_execution = Some(terms.collect());
    }
    SchedulingPolicy {
        affinity: spec.affinity,
        node_name: spec.node_name.unwrap_or_default(),
        node_selector: spec.node_selector.unwrap_or_default(),
        scheduler_name: spec.scheduler_name.unwrap_or_default(),
        tolerations: spec.tolerations.unwrap_or_default(),
        topology_spread_constraints: Vec::new(),
    }
}
