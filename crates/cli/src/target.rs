//! The flags that say which Kubernetes cluster a command acts on. That is the cluster that the flags or `KUBECONFIG`
//! name, or else a running sandbox, or else kubectl's current context.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ashlar_client::connection::{Connection, connect, object_name};

#[derive(clap::Args)]
#[command(next_help_heading = "Where")]
pub struct Target {
    /// The kubeconfig to use [default: $KUBECONFIG, or the sandbox's if that is running, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// A context of your kubeconfig
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Where the operator runs
    #[arg(long, value_name = "NAMESPACE", default_value = ashlar_model::OPERATOR_NAMESPACE)]
    operator_namespace: String,
}

/// A Kubernetes cluster, and a namespace in it.
#[derive(clap::Args)]
pub struct NamespaceFlags {
    /// [default: the context's]
    #[arg(short, long, value_parser = object_name, help_heading = "Where")]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub target: Target,
}

/// The name of a Cluster, and where it is.
#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The Cluster
    #[arg(value_parser = object_name)]
    pub name: String,
    #[command(flatten)]
    pub scope: NamespaceFlags,
}

fn listed_kubeconfigs() -> Option<PathBuf> {
    env::var_os("KUBECONFIG").filter(|list| !list.is_empty()).map(Into::into)
}

impl Target {
    /// The running sandbox, if the command is meant for it. As a kubectl plugin it is meant for kubectl's cluster.
    #[cfg(target_os = "linux")]
    fn sandbox(&self) -> Option<ashlar_sandbox::Sandbox> {
        let sandbox = ashlar_sandbox::Sandbox::from_env().ok()?;
        if !sandbox.is_running() || self.context.is_some() {
            return None;
        }
        let is_meant = match self.kubeconfig.clone().or_else(listed_kubeconfigs) {
            Some(named) => sandbox.kubeconfig().is_ok_and(|own| own == named),
            None => !crate::arguments::is_plugin(),
        };
        is_meant.then_some(sandbox)
    }

    pub fn names_a_cluster(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    pub async fn connect(&self) -> Result<Connection> {
        #[cfg(target_os = "linux")]
        if let Some(sandbox) = self.sandbox() {
            let connection = Connection::new(sandbox.client().await?, "sandbox", &self.operator_namespace);
            return Ok(connection.with_image_builder(crate::sandbox_images::SandboxImages(sandbox)));
        }
        let failure = if self.names_a_cluster() || listed_kubeconfigs().is_some() {
            "cannot use the kubeconfig"
        } else {
            "there is no cluster to act on; start the sandbox with `ashlar up`, or set KUBECONFIG"
        };
        let (client, context) = connect(self.kubeconfig.as_deref(), self.context.as_deref()).await.context(failure)?;
        Ok(Connection::new(client, &context, &self.operator_namespace))
    }
}

impl NamespaceFlags {
    pub async fn connect(&self) -> Result<Connection> {
        let connection = self.target.connect().await?;
        Ok(self.namespace.as_ref().map(|namespace| connection.within(namespace)).unwrap_or(connection))
    }
}
