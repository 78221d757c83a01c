//! Which cluster a command acts on: the sandbox, unless a flag names another.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

#[derive(clap::Args)]
pub struct Target {
    /// Act on the cluster of this kubeconfig, not on the sandbox
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Act on this context of your kubeconfig, not on the sandbox
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Where the operator runs
    #[arg(long, value_name = "NAMESPACE", default_value = ashlar_model::OPERATOR_NAMESPACE)]
    pub operator_namespace: String,
}

impl Target {
    pub async fn client(&self) -> Result<Client> {
        if self.kubeconfig.is_some() || self.context.is_some() {
            return Ok(connect(self.kubeconfig.as_deref(), self.context.as_deref()).await?.0);
        }
        #[cfg(target_os = "linux")]
        let client = async { ashlar_sandbox::Sandbox::from_env()?.client().await };
        #[cfg(not(target_os = "linux"))]
        let client = async { Err(anyhow::anyhow!("it needs Linux")) };
        client.await.context("cannot use the sandbox (for another cluster, give --context or --kubeconfig)")
    }
}

/// To the cluster that kubectl would reach. Returns the context's name too.
pub async fn connect(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<(Client, String)> {
    let kubeconfig = kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
    let context = context.map(str::to_owned).or(kubeconfig.current_context.clone());
    let context = context.context("the kubeconfig has no current context; give --context")?;
    let options = KubeConfigOptions { context: Some(context.clone()), ..Default::default() };
    Ok((Client::try_from(Config::from_custom_kubeconfig(kubeconfig, &options).await?)?, context))
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// Names become part of a URL.
pub fn object_name(text: &str) -> Result<String, String> {
    let is_valid = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    is_valid.then(|| text.into()).ok_or_else(|| "a name holds only letters, digits, dashes and dots".into())
}
