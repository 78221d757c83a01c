//! The pods' volume claims. One that a pod has used is deleted in two places only: by scaling in, and with the set.

use ashlar_api::{
    InstanceSet, Membership, Reason, Retention, SetClaimTemplate, Wait,
    backup::VolumeSnapshot,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Key, Kind, Labels, labels};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, index, quantity};
use k8s_openapi::{
    api::{
        core::v1::{PersistentVolumeClaim as Claim, PersistentVolumeClaimSpec},
        storage::v1::StorageClass,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use serde_json::json;

use super::{Replica, Set, last_copy, restoration, scope, template::claim_name};

const STORAGE: &str = "storage";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";

pub fn name(set: &Set, template: &SetClaimTemplate, pod: &str) -> String {
    match template.metadata.as_ref().and_then(|metadata| metadata.annotations.get(annotation::CLAIM_PREFIX)) {
        Some(prefix) => format!("{prefix}{}", pod.strip_prefix(set.object.name()).unwrap_or(pod)),
        None => format!("{}-{pod}", claim_name(template)),
    }
}

/// Whether the retention policy keeps the PVCs when the set is deleted.
pub fn outlive_set(set: &InstanceSet) -> bool {
    let policy = set.spec.persistent_volume_claim_retention_policy.as_ref();
    policy.is_some_and(|policy| policy.when_deleted == Some(Retention::Retain))
}

/// Claims that must survive have no owner, because a cascading deletion would not ask.
fn owner(set: &InstanceSet) -> Option<&dyn AnyObject> {
    (!outlive_set(set) && !set.spec.protect_claims).then_some(set)
}

/// The PVCs that the set owns, or could adopt.
pub fn of_set<'a>(ctx: &Context<'a>, set: &InstanceSet) -> Vec<&'a Claim> {
    let mut claims = ctx.list::<Claim>(&scope(set));
    claims.retain(|claim| claim.controller().is_none() || claim.is_owned_by(set));
    claims
}

/// The membership that an earlier set of the same Cluster recorded for the PVC's pod.
pub fn former_membership(set: &InstanceSet, claim: &Claim) -> Option<Membership> {
    let is_own = claim.annotation(annotation::ORPHAN_OF) == set.annotation(annotation::CLUSTER_UID);
    serde_json::from_value(claim.annotation(annotation::MEMBERSHIP).filter(|_| is_own)?.into()).ok()
}

/// For each of the replica's volume claim templates: the template, the PVC's name, and the PVC if it exists.
pub fn of_replica<'s, 'a>(
    ctx: &Context<'a>,
    set: &'s Set,
    replica: &Replica,
) -> Vec<(&'s SetClaimTemplate, String, Option<&'a Claim>)> {
    let templates = set.template(replica).into_iter().flat_map(|template| &template.claims);
    let found = templates.map(|template| (template, name(set, template, replica.name())));
    found.map(|(template, name)| (template, name.clone(), ctx.get(set.object.namespace(), &name))).collect()
}

/// A claim that must survive has no owner, so only its label says that another set still uses it.
fn check_unused(ctx: &Context, set: &InstanceSet, claim: &Claim) -> Result<(), Wait> {
    let holder = claim.label(label::SET);
    let exists = |kind| ctx.exists(&Key::new(kind, set.namespace(), holder));
    if holder.is_empty() || holder == set.name() || !(exists(Kind::InstanceSet) || exists(Kind::Component)) {
        return Ok(());
    }
    let wait = claim.key().wait(Reason::NameTaken, format!("it holds the data of {holder}"));
    Err(wait.with_remedy("Use another persistentVolumeClaimName, or none."))
}

/// Creates the PVCs that a replica lacks. Returns whether it has all of them.
pub fn provide(ctx: &mut Context, set: &Set, replica: &Replica) -> bool {
    let mut is_provided = true;
    for (template, name, live) in of_replica(ctx, set, replica) {
        let obstacle = match live {
            Some(live) if live.controller().is_none() && !live.is_terminating() => {
                check_unused(ctx, set.object, live).err()
            }
            Some(live) => ctx.check_ownership(live, Some(&set.object.as_owner())).err(),
            None => {
                let mut claim = Claim { spec: template.spec.clone(), ..Default::default() };
                claim.metadata = set.object.child(&name, claim_labels(set, replica, template));
                claim.metadata.owner_references.take_if(|_| owner(set.object).is_none());
                claim.metadata.annotations = template.metadata.as_ref().map(|metadata| metadata.annotations.clone());
                match restoration::request(ctx, set, replica) {
                    Ok(request) => {
                        if let Some(request) = request
                            && request.volumes.iter().any(|volume| volume == claim_name(template))
                            && let Some(annotations) = &mut claim.metadata.annotations
                        {
                            annotations.insert(annotation::RESTORE_REQUEST.into(), request.text());
                            if let Some(snapshot) = request.snapshot_of(claim_name(template)) {
                                let spec = claim.spec.get_or_insert_default();
                                spec.data_source = Some(VolumeSnapshot::data_source(snapshot));
                                spec.data_source_ref = None;
                            }
                        }
                        ctx.create(&claim, None);
                        Some(claim.key().wait(Reason::Reconciling, "it is being created"))
                    }
                    Err(wait) => Some(wait),
                }
            }
        };
        if let Some(wait) = obstacle {
            ctx.wait(wait);
            is_provided = false;
        }
    }
    is_provided
}

fn claim_labels(set: &Set, replica: &Replica, template: &SetClaimTemplate) -> Labels {
    let mut all = template.metadata.as_ref().map(|metadata| metadata.labels.clone()).unwrap_or_default();
    all.extend(set.template(replica).into_iter().flat_map(|template| template.labels.clone()));
    all.extend(labels([(label::CLAIM_TEMPLATE, claim_name(template)), (label::POD, replica.name())]));
    if !replica.instance.template.is_empty() {
        all.insert(label::INSTANCE_TEMPLATE.into(), replica.instance.template.clone());
    }
    all
}

/// Keeps the owners, labels and sizes of the claims that exist.
pub fn maintain(ctx: &mut Context, set: &Set) {
    let is_on_record = set.replicas.iter().any(|replica| replica.record.is_some());
    for claim in of_set(ctx, set.object) {
        if ctx.set_owner(claim, owner(set.object)) && claim.annotation(annotation::ORPHAN_OF).is_some() && is_on_record
        {
            let annotations =
                json!({annotation::ORPHAN_OF: null, annotation::MEMBERSHIP: null, annotation::SHARD_STATE: null});
            ctx.patch(claim, json!({"metadata": {"annotations": annotations}}), None);
        }
    }
    for replica in set.wanted() {
        for (template, _, live) in of_replica(ctx, set, replica) {
            let is_free = |claim: &Claim| claim.controller().is_none() && check_unused(ctx, set.object, claim).is_ok();
            let Some(claim) = live.filter(|claim| claim.is_owned_by(set.object) || is_free(claim)) else { continue };
            let labels = claim_labels(set, replica, template);
            if claim.is_terminating() {
                let remedy = replica
                    .pod
                    .map(|pod| format!("Its data goes when pod {} does. {}", pod.name(), last_copy::remedy(set, pod)));
                ctx.wait(deletion::terminating(claim).with_remedy(remedy.unwrap_or_default()));
            } else if labels.iter().any(|(name, value)| claim.label(name) != value) {
                ctx.patch(claim, json!({"metadata": {"labels": labels}}), None);
            } else if let Some(wanted) = request(template.spec.as_ref()) {
                resize(ctx, claim, wanted, set.is_stopped());
            }
        }
    }
}

pub fn request(spec: Option<&PersistentVolumeClaimSpec>) -> Option<&Quantity> {
    spec?.resources.as_ref()?.requests.as_ref()?.get(STORAGE)
}

fn resize(ctx: &mut Context, claim: &Claim, wanted: &Quantity, is_stopped: bool) {
    // Kubernetes resizes only a bound claim.
    let Some(status) = claim.status.as_ref().filter(|status| status.phase.as_deref() == Some("Bound")) else { return };
    let Some(capacity) = status.capacity.as_ref().and_then(|capacity| capacity.get(STORAGE)) else { return };
    let sizes = [Some(wanted), request(claim.spec.as_ref()), Some(capacity)].map(|size| size.and_then(quantity::whole));
    let [Some(wanted_bytes), Some(requested), Some(actual)] = sizes else { return };
    if wanted_bytes <= actual {
        return;
    }
    // The request may also shrink, which is the way back from a size that the provider refused.
    if wanted_bytes != requested {
        ctx.patch(claim, json!({"spec": {"resources": {"requests": {STORAGE: wanted}}}}), None);
    }
    let cause = status.conditions.iter().flatten().find_map(|condition| condition.message.as_deref());
    let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
    // A file system grows only while it is mounted.
    if !is_stopped {
        let message = format!("it has {} and is to grow to {}{cause}", capacity.0, wanted.0);
        ctx.wait(claim.key().wait(Reason::VolumeResizing, message));
    }
}

/// What is wrong with the claims of a pod that has no node. A refusal by the scheduler says more than a claim that
/// is merely not bound yet.
pub fn obstacle(ctx: &Context, set: &Set, replica: &Replica, is_refused: bool) -> Option<Wait> {
    of_replica(ctx, set, replica).into_iter().find_map(|(_, _, claim)| {
        let claim = claim
            .filter(|claim| claim.status.as_ref().is_none_or(|status| status.phase.as_deref() != Some("Bound")))?;
        let Some(name) = claim.spec.as_ref()?.storage_class_name.as_deref() else {
            let classes = ctx.list::<StorageClass>(&index::cluster_wide());
            let has_default = classes.iter().any(|class| class.annotation(DEFAULT_CLASS) == Some("true"));
            let wait =
                claim.key().wait(Reason::VolumeNotBound, "it names no StorageClass, and there is no default one");
            return (!has_default).then(|| wait.with_remedy("Mark a StorageClass as the default."));
        };
        match ctx.get::<StorageClass>("", name) {
            None => Some(Wait {
                reason: Reason::VolumeNotBound,
                message: format!("it does not exist, so claim {} gets no volume", claim.name()),
                ..Key::new(Kind::StorageClass, "", name).missing()
            }),
            // Once the scheduler has chosen a node, its last refusal is out of date.
            Some(class)
                if is_refused
                    && claim.annotation(SELECTED_NODE).is_none()
                    && class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer") =>
            {
                None
            }
            Some(class) => Some(
                claim.key().wait(Reason::VolumePending, format!("it waits for a volume from {}", class.provisioner)),
            ),
        }
    })
}
