//! `ashlar adopt`: installs Ashlar in place of KubeBlocks. Every step can be repeated, so a run that broke off is
//! finished by the next.

mod accounts;
mod assessment;
mod crds;
mod handover;
mod inventory;
mod kubeblocks;
mod leftovers;
mod protection;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use ashlar_api::keys::annotation;
use ashlar_planner::{Key, Kind};
use kube::runtime::wait::await_condition;
use kube::{Client, ResourceExt, api::DynamicObject};

use self::{assessment::Assessment, inventory::Inventory, kubeblocks::KubeBlocks};
use crate::apply::Applied;
use crate::install::{Choices, Installation, Purpose};
use crate::output::Format;
use crate::screen::Screen;
use crate::target::object_name;
use crate::wait::Waiter;
use crate::{Answer, count, stored};

#[derive(clap::Args)]
pub struct Options {
    /// Say what would carry over and what would not, and change nothing; exits 0 only if nothing is in the way
    #[arg(long)]
    dry_run: bool,
    /// Take over only this namespace, and leave KubeBlocks running for the others; may be repeated
    #[arg(long, value_name = "NAMESPACE", value_parser = object_name)]
    only: Vec<String>,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    choices: Choices,
}

pub async fn run(Options { dry_run, only, output, mut choices }: Options) -> Result<Answer> {
    let given = choices.given()?;
    if dry_run {
        choices.image.get_or_insert("ashlar".into());
    }
    let (client, context) = choices.destination.connect().await?;
    let screen = Screen::new();
    screen.step(&format!("Looking at the cluster of the context {context}"));
    let mut installation = Installation::prepare(&client, &choices, given, Purpose::Adopt(&only), &screen).await?;
    let kubeblocks = KubeBlocks::find(&client).await?;
    let assess = async |installation: &Installation<'_>| {
        let inventory = Inventory::read(&client, &only).await?;
        Assessment::of(&client, &inventory, &kubeblocks, installation).await
    };
    let mut assessment = assess(&installation).await?;
    if !dry_run && assessment.obstacles.is_empty() {
        installation.check().await?;
        screen.step("Trying Ashlar's image");
        installation.try_image().await?;
        let limit = Duration::from_secs(choices.timeout.into());
        if only.is_empty() {
            screen.step("Stopping KubeBlocks");
            // It may have begun something in the meantime.
            let outcome = async { kubeblocks.stop(&client, limit).await.and(assess(&installation).await) }.await;
            if !outcome.as_ref().is_ok_and(|it| it.obstacles.is_empty()) {
                kubeblocks.start_again(&client).await?;
            }
            assessment = outcome?;
        }
        if assessment.obstacles.is_empty() {
            let outcome = take_over(&client, &mut installation, &kubeblocks, &only, limit, &screen).await;
            outcome
                .context("the takeover is not finished; databases go on running, and this command can be repeated")?;
            assessment.adopted = true;
        }
    }
    screen.end_step();
    Ok(Answer::new(output.render(&assessment, || assessment.describe())?, assessment.obstacles.is_empty()))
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
    crds::release(client, &installation.crds).await?;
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
    Waiter { client, sandbox: None, screen }.wait(&clusters, limit).await
}
