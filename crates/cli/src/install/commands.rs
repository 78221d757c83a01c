//! `ashlar install` and `ashlar uninstall`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use kube::Client;
use kube::api::DeleteParams;
use kube::runtime::wait::await_condition;

use super::survey::{self, OPERATOR_PART};
use super::values::{Overrides, Values};
use super::{Installation, Purpose, chart, crds_for, own_namespace};
use crate::apply::Applier;
use crate::manifest;
use crate::screen::Screen;
use crate::target::{connect, object_name};

/// Pods on a lost node never end, and must not hold up an uninstall.
const STOPPING: Duration = Duration::from_secs(45);

#[derive(clap::Args)]
pub struct Destination {
    /// [default: KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Where the operator runs
    #[arg(short, long, default_value = ashlar_model::OPERATOR_NAMESPACE, value_parser = object_name)]
    pub namespace: String,
}

impl Destination {
    pub async fn connect(&self) -> Result<(Client, String)> {
        connect(self.kubeconfig.as_deref(), self.context.as_deref()).await
    }
}

#[derive(clap::Args)]
pub struct Choices {
    /// The name under which the nodes pull Ashlar's image; needed unless the values have it
    #[arg(long)]
    pub image: Option<String>,
    /// The chart's values [default: those of the last install]
    #[arg(short = 'f', long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// How long to wait for the operator to start
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    pub timeout: u32,
    #[command(flatten)]
    pub destination: Destination,
}

#[derive(clap::Args)]
pub struct Options {
    /// Print what a first install applies, and reach no cluster
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    choices: Choices,
}

impl Choices {
    pub fn given(&self) -> Result<Option<Overrides>> {
        self.values.as_deref().map(manifest::read_mapping).transpose()
    }

    pub fn complete(&self, overrides: &Overrides) -> Result<Values> {
        let mut values = Values::new(overrides)?;
        values.image = self.image.clone().unwrap_or(values.image);
        ensure!(!values.image.is_empty(), "give --image, the name under which your nodes pull Ashlar's image");
        Ok(values)
    }
}

pub async fn install(Options { dry_run, choices }: Options) -> Result<String> {
    let given = choices.given()?;
    let namespace = &choices.destination.namespace;
    let values = choices.complete(&given.clone().unwrap_or_default())?;
    if dry_run {
        let manifests = [vec![own_namespace(namespace)?], crds_for(&values)?, chart::render(&values, namespace)?];
        return super::as_yaml(&manifests.concat());
    }
    let (client, context) = choices.destination.connect().await?;
    let screen = Screen::new();
    screen.step(&format!("Looking at the cluster of the context {context}"));
    let mut installation = Installation::prepare(&client, &choices, given, Purpose::Install, &screen).await?;
    installation.check().await?;
    screen.step("Installing the CRDs, the built-in engines and the operator");
    installation.apply_crds().await?;
    installation.apply_rest().await?;
    screen.end_step();
    Ok(format!("Ashlar runs in the namespace {namespace} of the context {context}.\n"))
}

pub async fn uninstall(Destination { kubeconfig, context, namespace }: Destination) -> Result<String> {
    let (client, context) = connect(kubeconfig.as_deref(), context.as_deref()).await?;
    let screen = Screen::new();
    screen.step(&format!("Removing the operator from the cluster of the context {context}"));
    let pieces = survey::pieces(&mut Applier::new(client), &namespace).await?;
    let (operators, others): (Vec<_>, Vec<_>) =
        pieces.iter().filter(|piece| piece.part == OPERATOR_PART).partition(|piece| piece.is_deployment());
    // It needs its rights until it has given up the lease.
    for operator in &operators {
        operator.delete(&DeleteParams::foreground()).await?;
        let gone = await_condition(operator.object.api.clone(), &operator.object.name, |it: Option<&_>| it.is_none());
        if tokio::time::timeout(STOPPING, gone).await.is_err() {
            screen.notice("a pod of the operator has not ended yet; it loses its rights now");
        }
    }
    for piece in &others {
        piece.delete(&DeleteParams::default()).await?;
    }
    screen.end_step();
    Ok(match operators.len() + others.len() {
        0 => format!("Ashlar is not installed in the context {context}.\n"),
        _ => "The operator is removed. Databases, CRDs and definitions stay; without it, PostgreSQL and MySQL do not \
              fail over, and no Service follows a new primary.\n"
            .into(),
    })
}
