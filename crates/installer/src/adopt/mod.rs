//! Installs Ashlar in place of KubeBlocks. Every step is idempotent, so running it again finishes an interrupted
//! adoption. [`rabbitmq`] does the same for RabbitMQ's cluster operator.

mod accounts;
mod assessment;
mod crds;
mod deployments;
mod effects;
mod fields;
mod handover;
mod inventory;
mod kubeblocks;
mod leftovers;
mod protection;
pub mod rabbitmq;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use ashlar_api::keys::annotation;
use ashlar_client::apply::Applied;
use ashlar_client::screen::Screen;
use ashlar_client::stored;
use ashlar_client::text::count;
use ashlar_client::wait::Waiter;
use ashlar_planner::{Key, Kind};
use kube::runtime::wait::await_condition;
use kube::{Client, ResourceExt, api::DynamicObject};

pub use self::assessment::Assessment;
use self::{inventory::Inventory, kubeblocks::KubeBlocks};
use crate::installation::{Installation, Purpose};
use crate::settings::Settings;

/// Takes over the namespaces in `only`, or the whole cluster if there are none. Nothing is changed in a dry run, or if
/// the returned assessment has obstacles.
pub async fn run(
    client: &Client,
    settings: &Settings,
    only: &[String],
    dry_run: bool,
    screen: &Screen,
) -> Result<Assessment> {
    let mut installation = Installation::prepare(client, settings, Purpose::Adopt(only), screen).await?;
    let kubeblocks = KubeBlocks::find(client).await?;
    let assess = async |installation: &Installation<'_>| {
        let inventory = Inventory::read(client, only).await?;
        Assessment::of(client, &inventory, &kubeblocks, installation).await
    };
    let mut assessment = assess(&installation).await?;
    if !dry_run && assessment.obstacles.is_empty() {
        installation.check().await?;
        screen.step("Trying Ashlar's image");
        installation.try_image().await?;
        let limit = settings.timeout;
        if only.is_empty() {
            screen.step("Stopping KubeBlocks");
            // KubeBlocks may have started new work since the first assessment.
            let outcome = async { kubeblocks.stop(client, limit).await.and(assess(&installation).await) }.await;
            if !outcome.as_ref().is_ok_and(|assessment| assessment.obstacles.is_empty()) {
                kubeblocks.start_again(client).await?;
            }
            assessment = outcome?;
        }
        if assessment.obstacles.is_empty() {
            let outcome = take_over(client, &mut installation, &kubeblocks, only, limit, screen).await;
            outcome
                .context("the takeover is not finished; databases go on running, and this command can be repeated")?;
            assessment.adopted = true;
        }
    }
    Ok(assessment)
}

async fn take_over(
    client: &Client,
    installation: &mut Installation<'_>,
    kubeblocks: &KubeBlocks,
    only: &[String],
    limit: Duration,
    screen: &Screen,
) -> Result<()> {
    screen.step("Protecting what the databases need from KubeBlocks and its uninstall");
    protection::keep_in_releases(client, kubeblocks).await?;
    protection::guard(client, kubeblocks, &installation.values.adopted_namespaces).await?;
    screen.step("Replacing the CRDs");
    crds::prepare_for_apply(client, &installation.crds).await?;
    installation.apply_crds().await?;

    let inventory = Inventory::read(client, only).await?;
    screen.step(&format!("Handing over {}", count(inventory.clusters().count(), "Cluster")));
    leftovers::clear(client, only).await?;
    accounts::store(client, &inventory, kubeblocks).await?;
    handover::carry_out(client, &inventory).await?;
    installation.apply_rest().await?;

    screen.step("Waiting until Ashlar reports on each Cluster");
    for (key, _) in inventory.of(Kind::InstanceSet).filter(|(_, set)| inventory::is_kubeblocks(set)) {
        let is_rewritten = |set: Option<&DynamicObject>| {
            set.is_none_or(|set| {
                set.annotations().contains_key(annotation::APPLIED)
                    && set.data["status"]["observedGeneration"].as_i64() == set.metadata.generation
            })
        };
        let rewritten = await_condition(stored::api(client, key.kind, &key.namespace), &key.name, is_rewritten);
        if tokio::time::timeout(limit, rewritten).await.is_err() {
            bail!("the operator has not taken up {key}; `ashlar why` says what its Cluster waits for");
        }
    }
    let applied = |key: &Key| {
        let resource = key.kind.resource();
        let kind = kube::api::GroupVersionKind::gvk(&resource.group, &resource.version, &resource.kind);
        let api = stored::api(client, key.kind, &key.namespace);
        Applied { api, kind, namespace: Some(key.namespace.clone()), name: key.name.clone() }
    };
    let clusters = Vec::from_iter(inventory.clusters().map(|(key, _)| applied(key)));
    Waiter { client, image_builder: None, screen }.wait(&clusters, limit).await
}
