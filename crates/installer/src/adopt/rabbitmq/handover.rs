//! Passes one broker's objects from the cluster operator to Ashlar. No edit changes what a pod runs.

use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_api::keys::{finalizer, label};
use ashlar_api::topology::server;
use ashlar_api::{Reason, Wait};
use ashlar_client::api_error::explain;
use ashlar_client::stored;
use ashlar_planner::{Key, Kind};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{ControllerRevision, StatefulSet};
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, Time};
use kube::api::{Api, DynamicObject, ListParams, Patch};
use kube::{Client, ResourceExt};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::broker::{Before, Broker};
use super::{record::Record, writes};
use crate::adopt::fields;

const TAKING_OVER: &str = "it is being taken over";
const NUDGE_INTERVAL: Duration = Duration::from_secs(2);

/// Records the broker for the way back, and makes sure that Ashlar leaves it alone when the CRD changes.
pub async fn prepare(client: &Client, broker: &Broker) -> Result<()> {
    let namespace = &broker.key.namespace;
    let mut stateful_set =
        writes::untyped::<StatefulSet>(client, namespace).get(&broker.set_name()).await.map_err(explain)?;
    stateful_set.data["status"].take();
    let config = Api::<ConfigMap>::namespaced(client.clone(), namespace).get_opt(&broker.config_map().name).await;
    let spec = broker.spec.clone().map_err(anyhow::Error::msg)?;
    let before = Before { spec, stateful_set, config: config.map_err(explain)? };
    Record::of_broker(&broker.key).write(client, &before, Some(broker.as_owner())).await?;
    writes::edit(client, &broker.key, |object| writes::set_finalizer(object, finalizer::CLUSTER_OPERATOR, true)).await
}

pub async fn carry_out(client: &Client, broker: Broker, limit: Duration) -> Result<()> {
    let namespace = broker.key.namespace.clone();
    // The StatefulSet owns the PVCs as well as the pods. Until it has gone, it may still replace a pod.
    writes::delete_alone(&writes::untyped::<StatefulSet>(client, &namespace), &broker.set_name(), limit).await?;
    let broker = broker.with_parts(client).await?;
    keep_revisions(client, &broker).await?;
    for key in keys(&broker) {
        writes::edit(client, &key, |object| edit(&broker, &key, object)).await?;
    }
    Ok(())
}

/// Rewrites the status of each broker until the operator replaces it.
///
/// For some seconds after the CRD has changed, an open watch still delivers objects as the old CRD has them. The
/// operator takes those for the cluster operator's, and sees them again only when they next change.
pub async fn await_operator(client: &Client, keys: &[Key], limit: Duration) -> Result<()> {
    let mut unseen = Vec::from_iter(keys);
    let nudging = async {
        while !unseen.is_empty() {
            for key in &unseen {
                let wait = Wait { since: Some(Time(Timestamp::now())), ..key.wait(Reason::NotAdopted, TAKING_OVER) };
                let patch = Patch::Merge(json!({"status": {"waits": [wait]}}));
                let api = stored::api(client, key.kind, &key.namespace);
                match api.patch_status(&key.name, &Default::default(), &patch).await {
                    Err(kube::Error::Api(status)) if status.code == 404 => {}
                    result => _ = result.map_err(explain)?,
                }
            }
            sleep(NUDGE_INTERVAL).await;
            let mut brokers = stored::list(client, Kind::RabbitmqCluster, "").await?.unwrap_or_default();
            brokers.retain(|(_, broker)| broker.data["status"]["waits"][0]["message"] == TAKING_OVER);
            unseen.retain(|key| brokers.iter().any(|(other, _)| other == *key));
        }
        Ok(())
    };
    timeout(limit, nudging)
        .await
        .ok()
        .context("Ashlar's operator has not taken up every RabbitmqCluster; see its log")?
}

/// The StatefulSet's revisions tell its successor that the pods are up to date. They now go with the broker.
async fn keep_revisions(client: &Client, broker: &Broker) -> Result<()> {
    let api = writes::untyped::<ControllerRevision>(client, &broker.key.namespace);
    let labelled = ListParams::default().labels(&format!("{}={}", label::APP_NAME, broker.key.name));
    for revision in api.list_metadata(&labelled).await.map_err(explain)? {
        if revision.owner_references().is_empty() && revision.name_any().starts_with(&broker.set_name()) {
            let patch = Patch::Merge(json!({"metadata": {"ownerReferences": [broker.as_owner()]}}));
            api.patch_metadata(&revision.name_any(), &Default::default(), &patch).await.map_err(explain)?;
        }
    }
    Ok(())
}

/// The objects to edit, in order. The pods come before the Services, which will select them by their new labels. The
/// RabbitmqCluster comes last, because its edit lets Ashlar start.
pub fn keys(broker: &Broker) -> Vec<Key> {
    [broker.pods_and_claims(), broker.services().into(), vec![broker.config_map(), broker.key.clone()]].concat()
}

/// The labels by which Ashlar finds an object of this kind.
pub fn labels(broker: &Broker, kind: Kind) -> Vec<(&'static str, String)> {
    let mut all = vec![(label::MANAGED_BY, label::MANAGER.into()), (label::INSTANCE, broker.key.name.clone())];
    if kind != Kind::Service {
        all.push((label::COMPONENT, server::COMPONENT.into()));
    }
    if matches!(kind, Kind::Pod | Kind::PersistentVolumeClaim) {
        all.push((label::SET, broker.set_name()));
        all.push((label::SET_MANAGED_BY, Kind::InstanceSet.to_string()));
        all.push((label::RELEASE_PHASE, "stable".into()));
    }
    all
}

/// Editing the result again changes nothing.
pub fn edit(broker: &Broker, key: &Key, object: &mut DynamicObject) {
    if key.kind == Kind::RabbitmqCluster {
        writes::set_finalizer(object, finalizer::CLUSTER_OPERATOR, false);
        return writes::set_finalizer(object, finalizer::RABBITMQ_CLUSTER, true);
    }
    if matches!(key.kind, Kind::Service | Kind::ConfigMap) && broker.owns(&object.metadata) {
        let reference = format!(r#"k:{{"uid":"{}"}}"#, broker.as_owner().uid);
        let has_set_owner = |entry: &ManagedFieldsEntry| {
            entry.fields_v1.iter().any(|fields| fields.0["f:metadata"]["f:ownerReferences"].get(&reference).is_some())
        };
        // An annotation that the spec no longer has may still configure a load balancer.
        fields::take(object, has_set_owner, &json!({"f:annotations": null, "f:labels": null}));
    }
    // Older cluster operators made the RabbitmqCluster the owner of the PVCs.
    if let Some(owners) = &mut object.metadata.owner_references {
        owners.retain(|owner| !broker.is(owner) && (&*owner.kind, &owner.name) != ("StatefulSet", &broker.set_name()));
    }
    object.labels_mut().extend(labels(broker, key.kind).into_iter().map(|(name, value)| (name.into(), value)));
}
