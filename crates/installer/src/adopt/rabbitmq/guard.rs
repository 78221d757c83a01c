//! The admission policy that keeps the cluster operator from returning, and its uninstall from deleting the brokers.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use ashlar_api::{keys::finalizer, topology::server};
use ashlar_client::api_error::explain;
use ashlar_client::apply::Applier;
use ashlar_manifests::{self as manifest, Manifest};
use k8s_openapi::api::admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding};
use kube::Client;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::{cluster_operator::WEBHOOK_PATH, crd, writes};
use crate::existing::GENERATOR;

const NAME: &str = "ashlar-rabbitmq";

/// `users` are the accounts of the cluster operator.
pub fn manifests(users: &BTreeSet<String>) -> Result<Vec<Manifest>> {
    let data = json!({
        "name": NAME,
        "crd": server::CRD,
        "generator": GENERATOR,
        "webhookPath": WEBHOOK_PATH,
        "finalizer": finalizer::CLUSTER_OPERATOR,
        "users": users,
    });
    manifest::parse("guard", &ashlar_config::render_objects("guard", include_str!("guard.yaml"), &data)?)
}

pub async fn apply(client: &Client, users: &BTreeSet<String>) -> Result<()> {
    Applier::new(client.clone()).apply(&manifests(users)?).await.map(drop)
}

/// Returns once the API server has stopped enforcing the policy.
pub async fn remove(client: &Client, limit: Duration) -> Result<()> {
    writes::delete(&writes::untyped::<ValidatingAdmissionPolicyBinding>(client, ""), NAME, &Default::default()).await?;
    writes::delete(&writes::untyped::<ValidatingAdmissionPolicy>(client, ""), NAME, &Default::default()).await?;
    let forbidden = Patch::Merge(json!({"metadata": {"annotations": {GENERATOR: ""}}}));
    writes::until(limit, &format!("the ValidatingAdmissionPolicy {NAME} is still enforced"), async || {
        match crd::api(client).patch_metadata(server::CRD, &PatchParams::default().dry_run(), &forbidden).await {
            Err(kube::Error::Api(status)) if status.message.contains(NAME) => Ok(false),
            result => result.map(|_| true).map_err(explain),
        }
    })
    .await
}
