//! `ashlar install` and `ashlar uninstall`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use ashlar_client::connection::{connect, object_name};
use ashlar_client::screen::Screen;
use ashlar_installer::objects::{self, BrokerCrd};
use ashlar_installer::{Installation, Purpose, Settings};
use kube::Client;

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
pub struct InstallFlags {
    /// The name under which the nodes pull Ashlar's image; needed unless the values have it
    #[arg(long)]
    image: Option<String>,
    /// The chart's values [default: those of the last install]
    #[arg(short = 'f', long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// How long to wait for the operator to start
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
    #[command(flatten)]
    pub destination: Destination,
}

/// For the commands that reach no cluster, and so cannot see whose CRD is installed.
#[derive(clap::Args)]
pub struct CrdFlags {
    /// Include the CRD of RabbitmqCluster; not for a cluster that has RabbitMQ's cluster operator
    #[arg(long)]
    with_rabbitmq_cluster: bool,
}

impl CrdFlags {
    pub fn broker_crd(&self) -> BrokerCrd {
        if self.with_rabbitmq_cluster { BrokerCrd::Included } else { BrokerCrd::LeftOut }
    }
}

#[derive(clap::Args)]
#[command(mut_arg("with_rabbitmq_cluster", |flag| flag.requires("dry_run")))]
pub struct Options {
    /// Print what a first install applies, and reach no cluster
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    crds: CrdFlags,
    #[command(flatten)]
    flags: InstallFlags,
}

impl InstallFlags {
    /// Reads the file of values, if one is given.
    pub fn settings(&self) -> Result<Settings> {
        Ok(Settings {
            namespace: self.destination.namespace.clone(),
            image: self.image.clone(),
            overrides: self.values.as_deref().map(ashlar_manifests::read_mapping).transpose()?,
            timeout: Duration::from_secs(self.timeout.into()),
        })
    }
}

pub async fn install(Options { dry_run, crds, flags }: Options) -> Result<String> {
    let settings = flags.settings()?;
    if dry_run {
        return objects::as_yaml(&settings.render(crds.broker_crd())?);
    }
    settings.validate()?;
    let (client, context) = flags.destination.connect().await?;
    let screen = Screen::new();
    screen.step(&format!("Looking at the cluster of the context {context}"));
    let mut installation = Installation::prepare(&client, &settings, Purpose::Install, &screen).await?;
    installation.check().await?;
    screen.step("Installing the CRDs, the built-in engines and the operator");
    installation.apply_crds().await?;
    installation.apply_rest().await?;
    screen.end_step();
    Ok(format!("Ashlar runs in the namespace {} of the context {context}.\n", settings.namespace))
}

pub async fn uninstall(destination: Destination) -> Result<String> {
    let (client, context) = destination.connect().await?;
    let screen = Screen::new();
    screen.step(&format!("Removing the operator from the cluster of the context {context}"));
    let was_installed = ashlar_installer::uninstall(client, &destination.namespace, &screen).await?;
    screen.end_step();
    if !was_installed {
        return Ok(format!("Ashlar is not installed in the context {context}.\n"));
    }
    Ok("The operator is removed. Databases, CRDs and definitions stay; without it, PostgreSQL and MySQL do not \
        fail over, and no Service follows a new primary.\n"
        .into())
}
