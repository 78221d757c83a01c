//! The registrations of the kinds that Ashlar uses and does not serve.

use std::any::Any;

use ashlar_api::keys::label;
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::{Cache, Context, Family, Priority, Registration, Scope, Settings, Store, Watched};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde_json::{Value, json};

use crate::{abandoned, adoption, authority, controller::stable_metadata, index, pause, watch_failure};

pub fn registrations() -> Vec<Registration> {
    let all = || Cache::new(Watched::All, index::by_labels);
    let ours_and_names = || Cache::new(Watched::OursAndNamesOfOthers, index::by_labels);
    let only_ours = || Cache::new(Watched::OnlyOurs, index::by_labels);
    let caches = [
        (Kind::ClusterRole, ours_and_names()),
        (Kind::ConfigMap, ours_and_names()),
        (Kind::EndpointSlice, only_ours()),
        (Kind::Node, Cache { trim: Some(trim_node), ..all() }),
        (Kind::PersistentVolume, ours_and_names()),
        (Kind::PersistentVolumeClaim, ours_and_names()),
        (Kind::Pod, Cache { may_have_lost_label: is_running_replica, ..only_ours() }),
        // A budget's status changes with every pod.
        (
            Kind::PodDisruptionBudget,
            Cache { indexes: budget_indexes, spec: budget_spec, ignores_status: true, ..all() },
        ),
        (Kind::RoleBinding, ours_and_names()),
        (Kind::Secret, Cache { is_sensitive: true, ..ours_and_names() }),
        (Kind::Service, ours_and_names()),
        (Kind::ServiceAccount, ours_and_names()),
        (Kind::StorageClass, all()),
        (Kind::VolumeSnapshot, ours_and_names()),
        (Kind::VolumeSnapshotClass, all()),
    ];
    let register = |(kind, cache)| Registration {
        kind,
        family: Family::Clusters,
        cache,
        needs_reconcile,
        reconcile,
        priority: |_, _| Priority::Prompt,
        is_unbuilt: |_, _| false,
        is_bulk: false,
        named_after: Kind::Cluster,
        custom_resource: None,
    };
    caches.map(register).into()
}

fn is_authority(key: &Key, settings: &Settings) -> bool {
    key.kind == Kind::Secret && *key == authority::key(&settings.namespace)
}

fn needs_reconcile(store: &Store, key: &Key, settings: &Settings) -> bool {
    store.object(key).is_some_and(abandoned::may_be_abandoned) || is_authority(key, settings)
}

fn reconcile(ctx: &mut Context, key: &Key) {
    if adoption::is_left_to_kubeblocks(ctx.settings(), key) || watch_failure::total(ctx, Family::Clusters).is_some() {
        return;
    }
    ctx.pause = pause::find(ctx, key);
    if is_authority(key, ctx.settings()) {
        authority::restore_secret(ctx);
    } else {
        abandoned::remove_finalizers_if_abandoned(ctx, key);
    }
}

/// A pod is marked as terminating before it is deleted. One that leaves the watch unmarked has only lost its labels.
fn is_running_replica(pod: &dyn AnyObject) -> bool {
    !pod.is_terminating() && !pod.label(label::SET).is_empty()
}

fn budget_indexes(budget: &dyn AnyObject) -> Vec<Scope> {
    if budget.label(label::SET_MANAGED_BY).is_empty() {
        vec![index::foreign_budgets(budget.namespace())]
    } else {
        index::by_labels(budget)
    }
}

fn budget_spec(object: &dyn AnyObject) -> Option<Vec<u8>> {
    let budget = (object as &dyn Any).downcast_ref::<PodDisruptionBudget>()?;
    serde_json::to_vec(&(stable_metadata(budget), &budget.spec)).ok()
}

fn trim_node(text: &str) -> String {
    let node: Value = text.parse().unwrap_or_default();
    let conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    let ready: Vec<&Value> = conditions.filter(|condition| condition["type"] == "Ready").collect();
    let spec = json!({"unschedulable": node["spec"]["unschedulable"], "taints": node["spec"]["taints"]});
    json!({"metadata": {"name": node["metadata"]["name"]}, "spec": spec, "status": {"conditions": ready}}).to_string()
}
