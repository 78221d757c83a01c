//! Edits each object as it passes from KubeBlocks to Ashlar. No edit changes what a pod runs.

use anyhow::{Context, Result};
use ashlar_api::keys::{annotation, finalizer, label};
use ashlar_api::names;
use ashlar_client::api_error::explain;
use ashlar_client::stored;
use ashlar_planner::{Key, Kind};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::api::{DynamicObject, Patch, PatchParams, PostParams};
use kube::{Client, Resource, ResourceExt};
use serde_json::{Value, json};

use super::fields::{self, HANDOVER_MANAGER};
use super::inventory::{Inventory, is_kubeblocks, label};

const ATTEMPTS: u32 = 10;
/// The kinds that the operator writes with server-side apply.
const APPLIED_KINDS: [Kind; 7] = [
    Kind::Component,
    Kind::InstanceSet,
    Kind::Service,
    Kind::ConfigMap,
    Kind::ServiceAccount,
    Kind::RoleBinding,
    Kind::ClusterRole,
];

/// Writes the edits. Components come last, because the operator starts on a Cluster once it has all its Components.
pub async fn carry_out(client: &Client, inventory: &Inventory) -> Result<()> {
    let mut objects = Vec::from_iter(inventory.objects.iter().filter(|(key, _)| inventory.includes(key)));
    objects.sort_by_key(|(key, _)| (key.kind == Kind::Component, key.kind == Kind::InstanceSet));
    for (key, object) in objects {
        write(client, inventory, key, object.clone()).await.with_context(|| format!("cannot hand over {key}"))?;
    }
    Ok(())
}

async fn write(client: &Client, inventory: &Inventory, key: &Key, mut object: DynamicObject) -> Result<()> {
    let api = stored::api(client, key.kind, &key.namespace);
    let field_manager = Some(HANDOVER_MANAGER.to_owned());
    for attempt in 1.. {
        let edited = edited(inventory, key, &object);
        if edited == object {
            break;
        }
        let mut result =
            api.replace(&key.name, &PostParams { field_manager: field_manager.clone(), dry_run: false }, &edited).await;
        if result.is_ok() && edited.data["status"] != object.data["status"] {
            let parameters = PatchParams { field_manager: field_manager.clone(), ..Default::default() };
            result =
                api.patch_status(&key.name, &parameters, &Patch::Merge(json!({"status": edited.data["status"]}))).await;
        }
        match result {
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) && attempt < ATTEMPTS => {
                let Some(newer) = api.get_opt(&key.name).await.map_err(explain)? else { break };
                object = newer;
            }
            result => return result.map(drop).map_err(explain),
        }
    }
    Ok(())
}

/// The object as Ashlar needs it. Editing the result again changes nothing.
pub fn edited(inventory: &Inventory, key: &Key, original: &DynamicObject) -> DynamicObject {
    let mut object = original.clone();
    let is_theirs =
        |entry: &ManagedFieldsEntry| entry.manager.as_ref().is_some_and(|manager| inventory.managers.contains(manager));
    if original.managed_fields().iter().any(is_theirs) {
        drop_finalizers(key.kind, &mut object);
        if APPLIED_KINDS.contains(&key.kind) && label(original, label::MANAGED_BY) == label::MANAGER {
            // The operator adds these with a patch. If an apply removed them, their actions would run again.
            let done = [annotation::POST_PROVISION_DONE, annotation::PRE_TERMINATE_DONE];
            let released = Value::from_iter(done.map(|name| (format!("f:{name}"), Value::Null)));
            fields::take(&mut object, is_theirs, &json!({"f:annotations": released}));
        }
    }
    match key.kind {
        Kind::Cluster => forget_reconfigurations(&key.name, &mut object.data),
        Kind::Backup => {
            if let Some(text) = object
                .metadata
                .annotations
                .as_mut()
                .and_then(|annotations| annotations.get_mut(annotation::CLUSTER_SNAPSHOT))
                && let Ok(old) = serde_json::from_str::<Value>(text)
            {
                let mut cluster = old.clone();
                forget_reconfigurations(old["metadata"]["name"].as_str().unwrap_or_default(), &mut cluster);
                if cluster != old {
                    *text = cluster.to_string();
                }
            }
        }
        Kind::Component | Kind::InstanceSet if is_kubeblocks(original) => {
            let annotations = object.annotations_mut();
            annotations.retain(|name, _| name != annotation::KUBEBLOCKS_GENERATION && name != annotation::APPLIED);
            annotations.insert(annotation::ADOPTED.into(), "true".into());
        }
        _ => {
            if let Some(component) = inventory.component_of(key, original) {
                edit_part(key, &mut object, component);
            }
        }
    }
    object
}

/// Edits an object that belongs to a Component.
fn edit_part(key: &Key, object: &mut DynamicObject, component: &DynamicObject) {
    let name = component.name_any();
    match key.kind {
        Kind::Secret if key.name == names::tls_secret(&name) => {
            object.annotations_mut().insert(annotation::ADOPTED.into(), "true".into());
        }
        Kind::Secret if !label(object, label::ACCOUNT).is_empty() && has_accounts(component) => {
            object.annotations_mut().insert(annotation::ACCOUNT_PROVISIONED.into(), "true".into());
        }
        // Services select pods by this label, and pods made by KubeBlocks 1.0 may lack it.
        Kind::Pod if !label(object, label::SET).is_empty() => {
            object.labels_mut().entry(label::RELEASE_PHASE.into()).or_insert("stable".into());
        }
        Kind::ComponentParameter if object.data["status"]["phase"] == "Finished" => {
            object.data["status"]["applied"] = object.data["spec"].clone();
        }
        Kind::ConfigMap => {
            for owner in
                object.metadata.owner_references.iter_mut().flatten().filter(|owner| owner.kind == "ComponentParameter")
            {
                let resource = Kind::Component.resource();
                *owner = component.controller_owner_ref(&resource).unwrap_or(owner.clone());
            }
        }
        // KubeBlocks 1.0 shares these among all Components of a definition, whose pods need them until they restart.
        Kind::ServiceAccount | Kind::RoleBinding if !key.name.starts_with(&names::service_account(&name)) => {
            object.metadata.owner_references = None;
        }
        _ => {}
    }
}

fn has_accounts(component: &DynamicObject) -> bool {
    let mut conditions = component.data["status"]["conditions"].as_array().into_iter().flatten();
    !conditions.any(|condition| condition["type"] == "SystemAccountProvision" && condition["status"] != "True")
}

/// Removes KubeBlocks' finalizers, except the one that the operator removes itself. Nothing would remove the others.
fn drop_finalizers(kind: Kind, object: &mut DynamicObject) {
    let kept = match kind {
        Kind::Cluster => finalizer::CLUSTER,
        Kind::Component => finalizer::COMPONENT,
        Kind::InstanceSet => finalizer::INSTANCE_SET,
        Kind::ClusterDefinition => finalizer::CLUSTER_DEFINITION,
        Kind::ComponentDefinition => finalizer::COMPONENT_DEFINITION,
        Kind::ShardingDefinition => finalizer::SHARDING_DEFINITION,
        Kind::Backup | Kind::BackupRepo | Kind::Restore => finalizer::BACKUP,
        // This finalizer keeps the password for as long as a volume needs it.
        Kind::Secret if !label(object, label::ACCOUNT).is_empty() => finalizer::COMPONENT,
        _ => "",
    };
    if let Some(finalizers) = &mut object.metadata.finalizers {
        finalizers.retain(|name| name == kept || !name.ends_with(".kubeblocks.io/finalizer"));
    }
}

/// Removes the `configs` that KubeBlocks wrote into a Cluster to apply parameters. Ashlar would take them for the
/// user's own.
fn forget_reconfigurations(cluster: &str, object: &mut Value) {
    for (list, settings) in [("/spec/componentSpecs", ""), ("/spec/shardings", "/template")] {
        for component in object.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            let prefix = format!("{cluster}-{}-", component["name"].as_str().unwrap_or_default());
            let Some(settings) = component.pointer_mut(settings).and_then(Value::as_object_mut) else { continue };
            let Some(configs) = settings.get_mut("configs").and_then(Value::as_array_mut) else { continue };
            configs.retain_mut(|config| {
                let suffix = format!("-{}", config["name"].as_str().unwrap_or_default());
                let source = config["configMap"]["name"].as_str();
                let is_written = match source {
                    Some(source) => source.starts_with(&prefix) && source.ends_with(&suffix),
                    None => ["configHash", "restart", "reconfigure"].iter().all(|field| !config[field].is_null()),
                };
                let Some(fields) = config.as_object_mut().filter(|_| is_written) else { return true };
                fields.retain(|field, _| ["name", "externalManaged", "variables"].contains(&field.as_str()));
                if let Some(variables) = fields.get_mut("variables").and_then(Value::as_object_mut) {
                    variables.remove("KB_CONFIG_FILES_UPDATED");
                }
                fields.retain(|_, value| *value != json!({}));
                fields.len() > 1
            });
            if configs.is_empty() {
                settings.remove("configs");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_configs_that_kubeblocks_wrote_are_forgotten() {
        let users = [json!({"name": "a", "configMap": {"name": "mine"}}), json!({"name": "b", "configHash": "1"})];
        let written = [
            json!({"name": "c", "configMap": {"name": "db-store-c"}, "configHash": "2"}),
            json!({"name": "d", "configHash": "3", "restart": false, "reconfigure": true, "variables": {"A": "1", "KB_CONFIG_FILES_UPDATED": "x"}}),
        ];
        let cluster = |configs: Vec<Value>| {
            let component = json!({"name": "store", "configs": configs});
            let sharding = json!({"name": "store", "template": {"configs": configs}});
            json!({"spec": {"componentSpecs": [component], "shardings": [sharding]}})
        };
        let mut object = cluster([users.clone(), written].concat());
        forget_reconfigurations("db", &mut object);
        assert_eq!(object, cluster([&users[..], &[json!({"name": "d", "variables": {"A": "1"}})]].concat()));
    }
}
