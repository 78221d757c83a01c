//! Reading a Cluster's request for a restore, from `spec.restore` or from the restore annotation.

use std::collections::BTreeMap;

use ashlar_api::{
    Cluster, Wait,
    backup::{FoundSource, GROUP},
    keys::annotation,
    operations::NamedValue,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::restore_request::{RestoreRequest, is_latest};
use k8s_openapi::api::core::v1::EnvVar;
use serde::Deserialize;
use serde_json::Value;

use super::search;

const RESERVED: &str = "dataprotection.kubeblocks.io/";

/// A request to restore one component or sharding.
pub struct Request {
    /// The component's name. None if it is to be inferred from the backup.
    pub component: Option<String>,
    pub requested: RestoreRequest,
}

/// One component's entry in the annotation. KubeBlocks' own tools write the lists as JSON within a string.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Entry {
    name: String,
    namespace: String,
    restore_time: String,
    restore_env: Value,
    restore_parameters: Value,
}

fn list<T: serde::de::DeserializeOwned>(value: &Value) -> serde_json::Result<Vec<T>> {
    if value.is_null() {
        return Ok(Vec::new());
    }
    match value.as_str().map(str::trim) {
        Some("") => Ok(Vec::new()),
        Some(text) => serde_json::from_str(text),
        None => serde_json::from_value(value.clone()),
    }
}

/// The Cluster's requests. `spec.restore` takes precedence over the annotation. There are none if a search has found
/// no backup.
pub fn requests(ctx: &Context, cluster: &Cluster) -> Result<Vec<Request>, Wait> {
    if let Some(restore) = &cluster.spec.restore {
        let invalid = |fault: String| cluster.key().invalid(fault).at("spec.restore");
        let source = &restore.source;
        let given = |name: &str| restore.parameters.get(&format!("{RESERVED}{name}")).cloned();
        let repo = search::repo_name(cluster);
        if (source.kind != "Backup" && repo.is_none()) || ![GROUP, ""].contains(&source.api_group.as_str()) {
            return Err(invalid(format!(
                "only a Backup or BackupRepo of {GROUP} can be restored, and this is a {}",
                source.kind
            )));
        }
        if repo.is_some() && !(source.namespace.is_empty() && (restore.pitr.is_empty() || is_latest(&restore.pitr))) {
            return Err(invalid(
                "a BackupRepo gives the newest data of this namespace, and takes no namespace or pitr".into(),
            ));
        }
        let env: Vec<EnvVar> = list(&given("restore-env").into())
            .map_err(|error| invalid(format!("restore-env is no list of variables: {error}")))?;
        let own = restore.parameters.iter().filter(|(name, _)| !name.starts_with(RESERVED));
        let requested = RestoreRequest {
            namespace: source.namespace.clone(),
            name: source.name.clone(),
            time: restore.pitr.clone(),
            target: given("source-target-name").unwrap_or_default(),
            pods: Vec::from_iter(given("source-target-pod-name")),
            parameters: own.map(|(name, value)| NamedValue { name: name.clone(), value: value.clone() }).collect(),
            env,
            ..Default::default()
        };
        let Some(repo) = repo else { return Ok(vec![Request { component: None, requested }]) };
        let all = search::found(ctx, cluster, repo)?;
        let request = |found: &FoundSource| Request {
            component: (all.len() > 1).then(|| found.component_name.clone()),
            requested: RestoreRequest {
                name: found.backup_name.clone(),
                time: found.restore_time.clone(),
                ..requested.clone()
            },
        };
        return Ok(all.iter().map(request).collect());
    }
    let Some(text) = cluster.annotation(annotation::RESTORE) else { return Ok(Vec::new()) };
    let parse_entry = |(component, entry): (String, Entry)| {
        let env = list(&entry.restore_env)?;
        let parameters = list(&entry.restore_parameters)?;
        let requested = RestoreRequest {
            namespace: entry.namespace,
            name: entry.name,
            time: entry.restore_time,
            env,
            parameters,
            ..Default::default()
        };
        Ok(Request { component: Some(component), requested })
    };
    let parsed: serde_json::Result<Vec<Request>> = serde_json::from_str::<BTreeMap<String, Entry>>(text)
        .and_then(|entries| entries.into_iter().map(parse_entry).collect());
    let invalid = |fault: String| {
        cluster.key().invalid(format!("its annotation {} {fault}", annotation::RESTORE)).at("metadata.annotations")
    };
    let all = parsed.map_err(|error| {
        invalid(format!("is not JSON of the form {{\"COMPONENT\": {{\"name\": \"BACKUP\"}}}}: {error}"))
    })?;
    if all.is_empty() {
        return Err(invalid("names no component".into()));
    }
    Ok(all)
}
