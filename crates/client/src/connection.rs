//! A connection to a Kubernetes cluster, with the namespace that a command acts in.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use ashlar_api::Cluster;
use ashlar_planner::{Key, Kind, Object};
use k8s_openapi::NamespaceResourceScope;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource};

use crate::api_error::explain;
use crate::wait::ImageBuilder;

#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    pub context: String,
    pub namespace: String,
    pub operator_namespace: String,
    image_builder: Option<Arc<dyn ImageBuilder>>,
}

impl Connection {
    /// Acts in the client's default namespace.
    pub fn new(client: Client, context: &str, operator_namespace: &str) -> Self {
        Self {
            namespace: client.default_namespace().into(),
            client,
            context: context.into(),
            operator_namespace: operator_namespace.into(),
            image_builder: None,
        }
    }

    /// For a cluster that builds its images itself, as the sandbox does.
    pub fn with_image_builder(self, builder: impl ImageBuilder + 'static) -> Self {
        Self { image_builder: Some(Arc::new(builder)), ..self }
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self.clone() }
    }

    pub fn api<T: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<T> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// The key of an object in this connection's namespace, or of a cluster-scoped one.
    pub fn key(&self, kind: Kind, name: &str) -> Key {
        Key::new(kind, if kind.is_namespaced() { &self.namespace } else { "" }, name)
    }

    /// The objects in this connection's namespace that match the label selector.
    pub async fn list<T>(&self, selector: &str) -> Result<Vec<T>>
    where
        T: Object + std::fmt::Debug + Resource<Scope = NamespaceResourceScope>,
    {
        let found = self.api().list(&kube::api::ListParams::default().labels(selector)).await.map_err(explain);
        Ok(found.with_context(|| format!("cannot list {}", T::plural(&())))?.items)
    }

    /// Fails if there is no such Cluster.
    pub async fn cluster(&self, name: &str) -> Result<Cluster> {
        let found = self.api().get_opt(name).await.map_err(explain)?;
        let mut cluster: Cluster = found.with_context(|| self.absence(&self.key(Kind::Cluster, name)))?;
        cluster.read_legacy_fields();
        Ok(cluster)
    }

    /// The message that an object does not exist, with the namespace and context that were searched.
    pub fn absence(&self, Key { kind, namespace, name }: &Key) -> String {
        let place = if namespace.is_empty() { String::new() } else { format!("the namespace {namespace} of ") };
        format!("there is no {kind} {name} in {place}the context {}", self.context)
    }

    /// A Cluster's name with its namespace and context, so that the user sees which one is meant.
    pub fn title(&self, name: &str) -> String {
        format!("Cluster {}/{name} in the context {}", self.namespace, self.context)
    }

    pub fn image_builder(&self) -> Option<&dyn ImageBuilder> {
        self.image_builder.as_deref()
    }
}

/// Connects to the cluster that kubectl would reach. Returns the client and the context's name.
pub async fn connect(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<(Client, String)> {
    let kubeconfig = kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
    let context = context.map(str::to_owned).or(kubeconfig.current_context.clone());
    let context = context.context("the kubeconfig has no current context; give --context")?;
    let options = KubeConfigOptions { context: Some(context.clone()), ..Default::default() };
    let named = kubeconfig.contexts.iter().find(|entry| entry.name == context).and_then(|entry| entry.context.as_ref());
    let cluster = named.and_then(|named| kubeconfig.clusters.iter().find(|entry| entry.name == named.cluster));
    let has_own_proxy =
        cluster.and_then(|entry| entry.cluster.as_ref()?.proxy_url.as_ref()).is_some_and(|url| !url.is_empty());
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &options).await?;
    // As in kubectl, the environment's proxy is not used for a loopback address.
    if !has_own_proxy && config.cluster_url.host().is_some_and(is_loopback) {
        config.proxy_url = None;
    }
    Ok((Client::try_from(config)?, context))
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[derive(Debug, thiserror::Error)]
#[error("a name holds only letters, digits, dashes and dots")]
pub struct InvalidName;

/// Accepts only a name that is safe as one segment of a URL's path.
pub fn object_name(text: &str) -> Result<String, InvalidName> {
    let is_valid = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    if is_valid { Ok(text.into()) } else { Err(InvalidName) }
}
