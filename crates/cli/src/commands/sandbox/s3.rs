//! `ashlar sandbox s3`: starts an S3 server and makes it the default BackupRepo.

use anyhow::Result;
use ashlar_client::apply::Applier;
use ashlar_client::screen::Screen;
use ashlar_client::wait::Waiter;
use ashlar_manifests as manifest;
use ashlar_sandbox::Sandbox;
use serde_json::json;

use super::{show_progress, up};
use crate::sandbox_images::SandboxImages;

const NAME: &str = "sandbox";
const SECRET: &str = "sandbox-s3";

pub async fn run(sandbox: &Sandbox) -> Result<String> {
    let screen = Screen::new();
    let client = sandbox.client().await?;
    let bucket = sandbox.start_object_store(&|progress| show_progress(&screen, progress)).await?;
    screen.step("Checking the BackupRepo");
    let secret = json!({"name": SECRET, "namespace": "ashlar-system"});
    let keys = json!({"accessKeyId": bucket.access_key_id, "secretAccessKey": bucket.secret_access_key});
    let objects = json!([
        {"apiVersion": "v1", "kind": "Secret", "metadata": secret, "stringData": keys},
        {
            "apiVersion": "dataprotection.kubeblocks.io/v1alpha1",
            "kind": "BackupRepo",
            "metadata": {"name": NAME, "annotations": {ashlar_api::keys::annotation::DEFAULT_REPO: "true"}},
            "spec": {
                "storageProviderRef": "s3-compatible",
                "accessMethod": "Tool",
                "pvReclaimPolicy": "Retain",
                "config": {"endpoint": bucket.endpoint, "bucket": bucket.name},
                "credential": secret,
            },
        },
    ]);
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    let applied = Applier::new(client.clone()).apply(&manifest::parse("built-in BackupRepo", &list)?).await?;
    let images = SandboxImages(sandbox.clone());
    Waiter { client: &client, image_builder: Some(&images), screen: &screen }
        .wait(&applied, up::OPERATOR_TIMEOUT)
        .await?;
    screen.end_step();
    let folder = sandbox.object_store_folder();
    Ok(format!(
        "The BackupRepo {NAME} is the default. Its files are in {}, which `down --wipe` leaves.\n",
        folder.display()
    ))
}
