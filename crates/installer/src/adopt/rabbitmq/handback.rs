//! Passes one broker's objects from Ashlar back to the cluster operator, which is not running meanwhile.

use std::time::Duration;

use anyhow::Result;
use ashlar_api::keys::{finalizer, label};
use ashlar_api::{Reason, Wait};
use ashlar_client::api_error::explain;
use ashlar_client::stored;
use ashlar_planner::{AnyObject, Key, Kind};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch};
use kube::{Client, ResourceExt};
use serde::Deserialize;
use serde_json::json;

use super::broker::{Broker, image_of};
use super::{record::Record, writes};

/// The kinds of which a pod of Ashlar's needs objects whenever one of its containers starts.
const NEEDED_KINDS: [Kind; 4] = [Kind::ConfigMap, Kind::Secret, Kind::ServiceAccount, Kind::RoleBinding];

/// Makes Ashlar leave the broker alone. An image that was left to Ashlar's default is written down, because the cluster
/// operator would give the broker its own default, which may be an older version.
pub async fn withdraw(client: &Client, broker: &Broker) -> Result<()> {
    let pulled = broker.pods.iter().find_map(|pod| image_of(pod.spec.as_ref()?));
    let image = broker.own_image().or(pulled).filter(|_| broker.spec.as_ref().is_ok_and(|spec| spec.image.is_empty()));
    writes::edit(client, &broker.key, |object| {
        writes::set_finalizer(object, finalizer::CLUSTER_OPERATOR, true);
        if let Some(image) = image {
            json_patch::merge(&mut object.data, &json!({"spec": {"image": image}}));
        }
    })
    .await
}

/// Waits until the operator's cache shows the withdrawal. Before that it would undo each edit.
pub async fn await_standstill(client: &Client, broker: &Broker, limit: Duration) -> Result<()> {
    let api = stored::api(client, Kind::Cluster, &broker.key.namespace);
    writes::until(limit, &format!("Ashlar's operator does not let go of {}", broker.key), async || {
        let Some(cluster) = api.get_opt(&broker.key.name).await.map_err(explain)? else { return Ok(true) };
        let waits = Vec::<Wait>::deserialize(&cluster.data["status"]["waits"]).unwrap_or_default();
        Ok(waits.iter().any(|wait| wait.reason == Reason::NotAdopted))
    })
    .await
}

pub async fn carry_out(client: &Client, broker: Broker, limit: Duration) -> Result<()> {
    let sets = writes::untyped::<StatefulSet>(client, &broker.key.namespace);
    writes::await_deletion(&sets, &broker.set_name(), limit).await?;
    let broker = broker.with_parts(client).await?;
    let namespace = &broker.key.namespace;
    for key in broker.pods_and_claims() {
        writes::edit(client, &key, |object| add_their_labels(&broker, object)).await?;
    }
    let logins = ["default-user", "erlang-cookie"].map(|suffix| broker.part(Kind::Secret, suffix));
    let account = Key::new(Kind::ServiceAccount, namespace, &broker.set_name());
    for key in broker.services().into_iter().chain(logins).chain([account, broker.config_map()]) {
        writes::edit(client, &key, |object| return_part(&broker, &key, object)).await?;
    }
    if broker.has_own_cluster() {
        dismantle(client, &broker, limit).await?;
    }
    // Only now, so that the Services have long selected the pods by their old label.
    for key in broker.pods_and_claims() {
        writes::edit(client, &key, |object| return_replica(&broker, &key, object)).await?;
    }
    // With another spec, the old StatefulSet could start an older version on the data, or nodes that have left.
    if let Some(before) = broker.unchanged_before() {
        writes::recreate(&sets, &before.stateful_set).await?;
    }
    let status = Patch::Merge(json!({"status": {"conditions": [], "observedGeneration": null}}));
    let api = stored::api(client, broker.key.kind, namespace);
    api.patch_status(&broker.key.name, &Default::default(), &status).await.map_err(explain)?;
    writes::edit(client, &broker.key, |object| writes::set_finalizer(object, finalizer::RABBITMQ_CLUSTER, false))
        .await?;
    Record::of_broker(&broker.key).delete(client).await
}

/// Deletes the InstanceSet, the Component and the Cluster. The Cluster goes last, since it is what tells the controllers
/// of the others to stand still.
async fn dismantle(client: &Client, broker: &Broker, limit: Duration) -> Result<()> {
    release_accessories(client, broker).await?;
    let (namespace, name) = (&broker.key.namespace, broker.set_name());
    for key in [Kind::InstanceSet, Kind::Component].map(|kind| Key::new(kind, namespace, &name)) {
        writes::edit(client, &key, drop_own_finalizers).await?;
        let api = stored::api(client, key.kind, namespace);
        if key.kind == Kind::InstanceSet {
            writes::delete_alone(&api, &name, limit).await?;
        } else {
            writes::delete(&api, &name, &DeleteParams::background()).await?;
        }
    }
    let cluster = broker.part(Kind::Cluster, "");
    writes::edit(client, &cluster, drop_own_finalizers).await?;
    writes::delete(&stored::api(client, cluster.kind, namespace), &cluster.name, &DeleteParams::background()).await
}

/// What Ashlar's pods need passes to them, and so goes with the last of them. The rest is deleted.
async fn release_accessories(client: &Client, broker: &Broker) -> Result<()> {
    let pods = broker.pods_with_agent().map(|pod| OwnerReference {
        controller: None,
        block_owner_deletion: None,
        ..pod.as_owner()
    });
    let pods = Vec::from_iter(pods);
    let labelled = ListParams::default().labels(&format!("{}={}", label::MANAGED_BY, label::MANAGER));
    let is_workload = |owner: &OwnerReference| {
        [Kind::Component.name(), Kind::InstanceSet.name()].contains(&&*owner.kind) && owner.name == broker.set_name()
    };
    for kind in NEEDED_KINDS.into_iter().chain([Kind::Service, Kind::PodDisruptionBudget]) {
        let api = stored::api(client, kind, &broker.key.namespace);
        let all = api.list_metadata(&labelled).await.map_err(explain)?;
        for name in all.iter().filter(|own| own.owner_references().iter().any(is_workload)).map(ResourceExt::name_any) {
            writes::edit_in(&api, &name, drop_own_finalizers).await?;
            if NEEDED_KINDS.contains(&kind) && !pods.is_empty() {
                writes::edit_in(&api, &name, |object| object.metadata.owner_references = Some(pods.clone())).await?;
            } else {
                writes::delete(&api, &name, &Default::default()).await?;
            }
        }
    }
    Ok(())
}

fn drop_own_finalizers(object: &mut DynamicObject) {
    finalizer::ALL.iter().for_each(|name| writes::set_finalizer(object, name, false));
}

/// The cluster operator does not see an object without these.
fn add_their_labels(broker: &Broker, object: &mut DynamicObject) {
    let labels =
        [(label::APP_NAME, &*broker.key.name), (label::APP_COMPONENT, "rabbitmq"), (label::PART_OF, "rabbitmq")];
    object.labels_mut().extend(labels.map(|(name, value)| (name.into(), value.into())));
}

fn is_own_key(name: &str) -> bool {
    name.split_once('/').is_some_and(|(domain, _)| domain == "ashlar.dev" || domain.ends_with("kubeblocks.io"))
}

fn remove_own_labels(object: &mut DynamicObject) {
    let labels = object.labels_mut();
    if labels.get(label::MANAGED_BY).is_some_and(|manager| manager == label::MANAGER) {
        let general = [label::MANAGED_BY, label::INSTANCE, label::SKIP_STOP_CHECKS];
        labels.retain(|name, _| !is_own_key(name) && !general.contains(&name.as_str()));
    }
}

fn remove_own_annotations(object: &mut DynamicObject) {
    if let Some(annotations) = &mut object.metadata.annotations {
        annotations.retain(|name, _| !is_own_key(name));
    }
}

/// Edits an object that the cluster operator makes for a broker, other than the StatefulSet.
pub fn return_part(broker: &Broker, key: &Key, object: &mut DynamicObject) {
    let is_ashlars = object.labels().get(label::MANAGED_BY).is_some_and(|manager| manager == label::MANAGER);
    if !is_ashlars && !broker.owns(&object.metadata) {
        return;
    }
    remove_own_labels(object);
    remove_own_annotations(object);
    drop_own_finalizers(object);
    add_their_labels(broker, object);
    // The cluster operator restarts the pods if it has to change anything in the ConfigMap, even this reference.
    let owner = OwnerReference { controller: Some(true), block_owner_deletion: Some(true), ..broker.as_owner() };
    object.owner_references_mut().retain(|other| other.controller != Some(true) && !broker.is(other));
    object.owner_references_mut().push(owner);
    // Under its StatefulSet, the broker has the cluster operator's ConfigMap already.
    let before = broker.before.as_ref().filter(|_| broker.stateful_set.is_none());
    match (key.kind, before.and_then(|before| before.config.as_ref())) {
        (Kind::Service, _) => object.data["spec"]["selector"] = json!({label::APP_NAME: broker.key.name}),
        (Kind::ConfigMap, Some(config)) => {
            object.data["data"] = json!(config.data);
            object.metadata.annotations = config.metadata.annotations.clone();
        }
        _ => {}
    }
}

/// Edits a pod or a PVC.
pub fn return_replica(broker: &Broker, key: &Key, object: &mut DynamicObject) {
    remove_own_labels(object);
    // Ashlar's agent may read its pod's annotations.
    if broker.pods_with_agent().all(|pod| pod.key() != *key) {
        remove_own_annotations(object);
    }
    let template = broker.before.as_ref().map(|before| &before.stateful_set.data["spec"]["template"]);
    let template = template.and_then(|template| PodTemplateSpec::deserialize(template).ok()?.metadata?.labels);
    object.labels_mut().extend(template.filter(|_| key.kind == Kind::Pod).unwrap_or_default());
}
