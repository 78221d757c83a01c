//! What a change would do to a running cluster: its objects are copied into the model, and the change is made there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use ashlar_api::{Reason, Wait, keys::label, operations::OpsRequest};
use ashlar_manifests::{self as manifest, Manifest};
use ashlar_model::World;
use ashlar_planner::{Key, Kind};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{Forecast, fail_on_faults, pending};
use crate::connection::Connection;
use crate::{check, stored};

type Objects = BTreeMap<Key, Value>;

/// What applying the manifests would do.
pub async fn forecast(connection: &Connection, manifests: &[Manifest], cluster_domain: &str) -> Result<Forecast> {
    forecast_in(world_of(&copy(connection, manifests).await?, cluster_domain)?, manifests)
}

/// What the requests would do to one Cluster. Other Clusters are left out of the model, however many there are.
pub async fn forecast_requests(connection: &Connection, cluster: &str, requests: &[OpsRequest]) -> Result<Forecast> {
    let manifests = manifest::parse(
        "request",
        &serde_json::json!({"apiVersion": "v1", "kind": "List", "items": requests}).to_string(),
    )?;
    let mut objects = copy(connection, &manifests).await?;
    let spec = objects
        .get(&connection.key(Kind::Cluster, cluster))
        .map(|cluster| cluster["spec"].to_string())
        .unwrap_or_default();
    objects.retain(|key, object| {
        let owner = match key.kind {
            Kind::Cluster => Some(key.name.as_str()),
            _ => object["metadata"]["labels"][label::INSTANCE].as_str().or(stored::cluster_of(object)),
        };
        let is_of_other_cluster = key.kind.is_namespaced()
            && owner.is_some_and(|name| name != cluster && !spec.contains(&format!("\"cluster\":\"{name}\"")));
        // The Cluster may refer to another Cluster's Secret, ConfigMap or Service, so those stay, without an owner.
        let is_passive = matches!(key.kind, Kind::Secret | Kind::ConfigMap | Kind::Service);
        if is_of_other_cluster && is_passive {
            let metadata =
                serde_json::json!({"ownerReferences": null, "finalizers": null, "labels": {label::MANAGED_BY: null}});
            json_patch::merge(&mut object["metadata"], &metadata);
        }
        (is_passive || !is_of_other_cluster) && !key.kind.is_topology() && !key.kind.is_login()
    });
    let domain = cluster_domain(connection).await.unwrap_or(check::DEFAULT_DOMAIN.into());
    let mut forecast =
        tokio::task::spawn_blocking(move || forecast_in(world_of(&objects, &domain)?, &manifests)).await??;
    forecast.keep_pods_and_data();
    Ok(forecast)
}

/// The operator's `--cluster-domain`, if its Deployment may be read.
async fn cluster_domain(connection: &Connection) -> Option<String> {
    let deployments = connection.within(&connection.operator_namespace).api::<k8s_openapi::api::apps::v1::Deployment>();
    let containers = deployments.get("ashlar-operator").await.ok()?.spec?.template.spec?.containers;
    containers
        .iter()
        .flat_map(|container| container.args.iter().flatten())
        .find_map(|argument| Some(argument.strip_prefix("--cluster-domain=")?.into()))
}

fn world_of(objects: &Objects, cluster_domain: &str) -> Result<World> {
    let mut world = World::new(Timestamp::now(), cluster_domain)?;
    for (key, object) in objects {
        world.server.put(key, object.clone());
    }
    Ok(world)
}

/// Applies the manifests in `world`, once the work that is pending there has ended.
pub fn forecast_in(mut world: World, manifests: &[Manifest]) -> Result<Forecast> {
    let waits_first = pending::finish(&mut world, manifests)?;
    world.journal.clear();
    let specs = |world: &World| {
        let logins = world.server.all().filter(|(key, _)| key.kind.is_login());
        Objects::from_iter(logins.map(|(key, object)| (key.clone(), object["spec"].clone())))
    };
    let before = specs(&world);
    let (applied, findings) = check::apply(&mut world, manifests)?;
    fail_on_faults(&findings)?;
    pending::settle(&mut world)?;

    let mut waits = Vec::new();
    for (key, object) in applied.iter().filter_map(|key| Some((key, world.server.get(key)?))) {
        let status = &object["status"];
        let failures: &[&str] = match key.kind {
            Kind::OpsRequest | Kind::LegacyOpsRequest => &["Failed", "Aborted", "Cancelled"],
            _ => &["MergeFailed", "Unavailable"],
        };
        ensure!(
            object["spec"]["cancel"] == true || failures.iter().all(|phase| status["phase"] != *phase),
            "{key} would fail: {}",
            status["message"].as_str().unwrap_or_default()
        );
        if key.kind == Kind::Cluster || key.kind.is_request() || key.kind.is_topology() || key.kind.is_login() {
            waits.extend(Vec::<Wait>::deserialize(&status["waits"]).unwrap_or_default().into_iter().map(as_forecast));
        }
    }
    waits.dedup();
    let changed = specs(&world).into_iter().filter(|(key, spec)| before.get(key) != Some(spec));
    Ok(Forecast::new(&world, changed.map(|(key, _)| key).collect(), waits_first, waits))
}

/// The real broker is not read, so the model's broker holds only what manifests declare.
fn as_forecast(mut wait: Wait) -> Wait {
    if wait.reason == Reason::MissingObject && wait.object.kind.parse::<Kind>().is_err() {
        wait.message = "no manifest declares it, so the broker must have it already".into();
    }
    Wait { since: None, overdue: false, ..wait }
}

/// Copies the namespaces that the input touches or refers to. A definition may concern every namespace.
async fn copy(connection: &Connection, manifests: &[Manifest]) -> Result<Objects> {
    let client = &connection.client;
    let operator_namespace = connection.operator_namespace.as_str();
    let mut all = Objects::new();
    let keys: Vec<Key> = manifests.iter().filter_map(|manifest| ashlar_model::key_of(&manifest.body)).collect();
    let mut namespaces: BTreeSet<String> =
        keys.iter().map(|key| key.namespace.clone()).chain(["default".into(), operator_namespace.into()]).collect();
    manifests.iter().for_each(|manifest| note_namespaces(&manifest.body["spec"], &mut namespaces));
    let has_cluster_wide = namespaces.remove("");
    // The model would never update endpoints, and binds no volumes.
    for &kind in Kind::ALL.iter().filter(|kind| !matches!(kind, Kind::EndpointSlice | Kind::PersistentVolume)) {
        let is_listed_whole = !kind.is_namespaced() || (has_cluster_wide && ashlar_planner::is_served(kind));
        let listed = if is_listed_whole { [String::new()].into() } else { namespaces.clone() };
        for namespace in listed {
            let objects = stored::list(client, kind, &namespace).await?;
            ensure!(objects.is_some() || keys.iter().all(|key| key.kind != kind), "the cluster has no CRD for {kind}");
            for (mut key, object) in objects.into_iter().flatten() {
                let mut object = serde_json::to_value(object)?;
                if ashlar_planner::is_served(kind) {
                    note_namespaces(&object["spec"], &mut namespaces);
                    if !key.namespace.is_empty() {
                        namespaces.insert(key.namespace.clone());
                    }
                }
                // The model's operator has its own namespace, whatever the real operator's is.
                if key.namespace == operator_namespace
                    && object["metadata"]["labels"][label::MANAGED_BY] == label::MANAGER
                    && object["metadata"]["ownerReferences"].is_null()
                {
                    key.namespace = ashlar_model::OPERATOR_NAMESPACE.into();
                    object["metadata"]["namespace"] = key.namespace.as_str().into();
                }
                all.insert(key, object);
            }
        }
    }
    Ok(all)
}

/// Adds the value of each field named `namespace`.
fn note_namespaces(value: &Value, namespaces: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            namespaces.extend(
                fields
                    .get("namespace")
                    .and_then(Value::as_str)
                    .and_then(|name| crate::connection::object_name(name).ok()),
            );
            fields.values().for_each(|value| note_namespaces(value, namespaces));
        }
        Value::Array(items) => items.iter().for_each(|value| note_namespaces(value, namespaces)),
        _ => {}
    }
}
