//! The limit on how many Clusters of one definition are updated at once, so that one bad change cannot break them all.
//!
//! A set starts only once it has entered itself in one ConfigMap, by compare-and-swap. An entry counts for as long as
//! its set's status shows work, so no entry needs to be released, and no set reads the ConfigMap while it is up to
//! date.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::{
    Cluster, ComponentDefinition, InstanceSet, Reason, Wait,
    keys::{annotation, label},
    names,
};
use ashlar_kinds::{AnyObject, Key, Kind, json_of, labels};
use ashlar_runtime::{Context, digest::digest};
use ashlar_shared::{index, overdue};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Set;

const DEFAULT_LIMIT: usize = 5;
/// Updates halt when this many Clusters have failed. One may fail for reasons of its own.
const HALTING_FAILURES: usize = 2;
/// An update that began this much before another became due belongs to another change, and does not hold that up.
const SAME_CHANGE_WINDOW: SignedDuration = SignedDuration::from_mins(10);

#[derive(Serialize, Deserialize)]
struct Entry {
    uid: String,
    /// A digest of what the set's pods are to become.
    target: String,
    since: Timestamp,
}

fn has_work(set: &InstanceSet) -> bool {
    let Some(status) = set.status.as_ref().filter(|_| set.spec.stop != Some(true)) else { return false };
    status.waits.iter().all(|wait| !matches!(wait.reason, Reason::UpdateHeld | Reason::LastCopy))
        && status.instance_status.iter().any(|pod| !pod.up_to_date || !pod.available)
}

fn cluster_of(set: &InstanceSet) -> String {
    format!("{}/{}", set.namespace(), set.label(label::INSTANCE))
}

/// Succeeds once the set may take a pod down.
pub fn admit(ctx: &mut Context, set: &Set) -> Result<(), Wait> {
    let object = set.object;
    let namespace = &ctx.settings().namespace;
    let name = object.annotation(label::APP_COMPONENT).unwrap_or_default();
    let given = ctx
        .get::<ComponentDefinition>("", name)
        .and_then(|definition| definition.annotation(annotation::MAX_CONCURRENT_UPDATES));
    let limit = given.and_then(|text| text.trim().parse().ok()).unwrap_or(DEFAULT_LIMIT).max(1);
    let users = ctx.names(Kind::Component, &index::users_of(Kind::ComponentDefinition, name));
    let cluster = ctx.get::<Cluster>(object.namespace(), object.label(label::INSTANCE));
    if users.take(HALTING_FAILURES + 1).count() <= limit.min(HALTING_FAILURES)
        || cluster.is_some_and(|cluster| cluster.flag(annotation::URGENT))
    {
        return Ok(());
    }

    let record = ctx.get::<ConfigMap>(namespace, names::CONCURRENT_UPDATES);
    let own = format!("{}.{}", object.namespace(), object.name());
    let target = digest(&set.wanted().map(|replica| &replica.inputs).collect::<Vec<_>>());
    let mut holders = Vec::new();
    let mut changes = BTreeMap::new();
    for (id, text) in record.iter().flat_map(|record| record.data.iter().flatten()) {
        let holder = id.split_once('.').and_then(|(namespace, name)| ctx.get::<InstanceSet>(namespace, name));
        let entry = serde_json::from_str::<Entry>(text).ok().zip(holder);
        match entry.filter(|(entry, holder)| entry.uid == holder.uid() && has_work(holder)) {
            Some((entry, _)) if *id == own && entry.target == target => return Ok(()),
            // The set's own entry is from an earlier change.
            Some(_) if *id == own => {}
            Some((entry, holder)) if holder.annotation(label::APP_COMPONENT) == Some(name) => {
                holders.push((entry, holder))
            }
            Some(_) => {}
            None => _ = changes.insert(id.clone(), None),
        }
    }
    let key = Key::new(Kind::ComponentDefinition, "", name);
    let mut wait = key.wait(Reason::UpdateQueued, "");
    overdue::date(ctx, &mut wait, object.status.as_ref().map_or(&[], |status| &status.waits));
    let due = wait.since.as_ref().map_or(ctx.now(), |since| since.0);
    holders.retain(|(entry, _)| entry.since >= due - SAME_CHANGE_WINDOW);
    let clusters = |test: fn(&InstanceSet) -> bool| -> BTreeSet<String> {
        holders.iter().filter(|(_, holder)| test(holder)).map(|(_, holder)| cluster_of(holder)).collect()
    };
    let busy = clusters(|_| true);
    let failed =
        clusters(|holder| holder.status.iter().flat_map(|status| &status.instance_status).any(|pod| pod.failed));
    let list = |clusters: &BTreeSet<String>| Vec::from_iter(clusters.iter().take(8).cloned()).join(", ");
    let escape = format!("annotate this Cluster with {}=true", annotation::URGENT);
    if !busy.contains(&cluster_of(object)) && (failed.len() >= HALTING_FAILURES || busy.len() >= limit) {
        if failed.len() >= HALTING_FAILURES.min(limit) {
            wait.message = format!("its updates have halted, because {} failed", list(&failed));
            wait.remedy = format!("Repair those, or {escape}.");
        } else {
            wait.message = format!("{} of its Clusters are updated first: {}", busy.len(), list(&busy));
            wait.remedy = format!("Wait, or {escape}.");
        }
        return Err(wait);
    }
    // Others judge the entry by this set's status, so that must show the work first.
    if has_work(object) && ctx.plan.writes.iter().all(|write| write.key.name != names::CONCURRENT_UPDATES) {
        let entry = Entry { uid: object.uid().into(), target, since: ctx.now() };
        changes.insert(own, Some(json_of(&entry).to_string()));
        match record {
            Some(record) => ctx.patch_if_unchanged(record, json!({"data": changes})),
            None => {
                let labels = Some(labels([(label::MANAGED_BY, label::MANAGER)]));
                let metadata = ObjectMeta {
                    name: Some(names::CONCURRENT_UPDATES.into()),
                    namespace: Some(namespace.clone()),
                    labels,
                    ..Default::default()
                };
                let data = changes.into_iter().filter_map(|(id, text)| Some((id, text?))).collect();
                ctx.create(&ConfigMap { metadata, data: Some(data), ..Default::default() }, None);
            }
        }
    }
    Err(object.key().wait(Reason::Reconciling, "its update is about to begin"))
}
