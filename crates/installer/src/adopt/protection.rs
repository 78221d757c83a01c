//! Keeps KubeBlocks from changing adopted objects, and keeps its uninstall from deleting what those need.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Context, Result};
use ashlar_client::api_error::explain;
use ashlar_client::apply::Applier;
use ashlar_manifests::{self as manifest, Manifest};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, ListParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::deployments::{namespace_of, users};
use super::kubeblocks::KubeBlocks;

const GUARDS: &str = include_str!("guards.yaml");
const SEPARATOR: &str = "\n---\n";

/// Applies the admission policies of `guards.yaml` to `namespaces`, or to all namespaces if that is empty.
pub async fn guard(client: &Client, kubeblocks: &KubeBlocks, namespaces: &[String]) -> Result<()> {
    let data = json!({"users": users(&kubeblocks.deployments), "namespaces": namespaces});
    let guards = manifest::parse("guards", &ashlar_config::render_objects("guards", GUARDS, &data)?)?;
    Applier::new(client.clone()).apply(&guards).await.map(drop)
}

/// Marks what the databases need as kept in KubeBlocks' Helm releases. Helm looks for that annotation in its own record
/// of a release, and not on the live object.
pub async fn keep_in_releases(client: &Client, kubeblocks: &KubeBlocks) -> Result<()> {
    let releases = kubeblocks.deployments.iter().filter_map(|deployment| {
        Some((namespace_of(deployment), deployment.annotations().get("meta.helm.sh/release-name")?))
    });
    for (namespace, name) in BTreeSet::from_iter(releases) {
        let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
        let records = secrets.list(&ListParams::default().labels(&format!("owner=helm,name={name}"))).await;
        let newest = records
            .map_err(explain)?
            .into_iter()
            .max_by_key(|record| record.labels().get("version")?.parse::<u64>().ok());
        let Some(mut secret) = newest else { continue };
        let context = || format!("cannot change Helm's record of the release {name}");
        let record = secret.data.as_mut().and_then(|data| data.get_mut("release")).with_context(context)?;
        record.0 = with_keeps(&record.0).with_context(context)?.into();
        secrets
            .replace(&secret.name_any(), &Default::default(), &secret)
            .await
            .map_err(explain)
            .with_context(context)?;
    }
    Ok(())
}

/// Adds the annotations to a Helm release record, which is JSON that is gzipped and then encoded in base64.
fn with_keeps(record: &[u8]) -> Result<String> {
    let mut release: Value = serde_json::from_reader(GzDecoder::new(&BASE64_STANDARD.decode(record)?[..]))?;
    let text = release.get_mut("manifest").context("it has no manifest")?;
    *text = Vec::from_iter(text.as_str().unwrap_or_default().split(SEPARATOR).map(kept)).join(SEPARATOR).into();
    let mut packed = GzEncoder::new(Vec::new(), Compression::best());
    packed.write_all(release.to_string().as_bytes())?;
    Ok(BASE64_STANDARD.encode(packed.finish()?))
}

fn kept(document: &str) -> String {
    match manifest::parse("release", document).as_deref_mut() {
        Ok([object]) if is_needed(object) => {
            object.body["metadata"]["annotations"]["helm.sh/resource-policy"] = "keep".into();
            format!("# Kept for Ashlar\n{}", object.body)
        }
        _ => document.into(),
    }
}

/// Databases still need the ClusterRole of KubeBlocks' agent, backup repositories with their Secrets, and
/// StorageClasses.
fn is_needed(object: &Manifest) -> bool {
    match object.kind.kind.as_str() {
        "ClusterRole" => object.name.ends_with("-pod-role"),
        kind => ["BackupRepo", "Secret", "StorageClass", "StorageProvider"].contains(&kind),
    }
}
