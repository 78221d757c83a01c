//! Ashlar's operator, as far as it decides whether a broker would be run.

use anyhow::{Result, bail};
use ashlar_api::keys::label;
use ashlar_api::topology::server;
use ashlar_client::api_error::explain;
use ashlar_client::check::DEFAULT_DOMAIN;
use ashlar_client::stored;
use ashlar_planner::{Key, Kind};
use k8s_openapi::api::apps::v1::Deployment;
use kube::Client;
use kube::api::{Api, ListParams};
use serde::Deserialize;

use crate::adopt::deployments::{namespace_of, pod_spec};
use crate::existing::OPERATOR_PART;
use crate::installation::Installation;
use crate::values::Controller;

pub struct OwnOperator {
    deployment: Deployment,
    pub is_available: bool,
    has_definition: bool,
}

fn is_broker_definition(name: &str) -> bool {
    name.starts_with(server::DEFINITION)
}

impl OwnOperator {
    /// The one that is installed, whether by `ashlar install` or by Helm.
    pub async fn find(client: &Client, namespace: &str) -> Result<Option<Self>> {
        let labelled = ListParams::default().labels(&format!("{}={OPERATOR_PART}", label::PART));
        let mut found = Api::<Deployment>::all(client.clone()).list(&labelled).await.map_err(explain)?.items;
        let Some(deployment) = found.pop() else { return Ok(None) };
        let own_namespace = namespace_of(&deployment);
        if own_namespace != namespace {
            bail!("Ashlar is installed in the namespace {own_namespace}; give --namespace {own_namespace}");
        }
        let definitions = stored::list(client, Kind::ComponentDefinition, "").await?;
        Ok(Some(Self {
            is_available: deployment.status.as_ref().and_then(|status| status.available_replicas) > Some(0),
            has_definition: definitions.iter().flatten().any(|(key, _)| is_broker_definition(&key.name)),
            deployment,
        }))
    }

    /// The one that the installation would start.
    pub fn of(installation: &Installation) -> Result<Self> {
        let of_kind = |kind| installation.manifests.iter().filter(move |manifest| manifest.kind.kind == kind);
        let Some(manifest) = of_kind("Deployment").next() else { bail!("the chart has no operator") };
        Ok(Self {
            deployment: Deployment::deserialize(&manifest.body)?,
            is_available: true,
            has_definition: of_kind("ComponentDefinition").any(|manifest| is_broker_definition(&manifest.name)),
        })
    }

    /// The values of a flag, in the form that the chart gives it.
    fn flag(&self, name: &str) -> Vec<&str> {
        let containers = pod_spec(&self.deployment).into_iter().flat_map(|spec| &spec.containers);
        let words = containers.flat_map(|container| container.args.iter().flatten());
        words.filter_map(|word| word.strip_prefix(name)?.strip_prefix('=')).flat_map(|list| list.split(',')).collect()
    }

    fn allows(&self, flag: &str, value: &str) -> bool {
        let values = self.flag(flag);
        values.is_empty() || values.contains(&value)
    }

    pub fn cluster_domain(&self) -> &str {
        self.flag("--cluster-domain").pop().unwrap_or(DEFAULT_DOMAIN)
    }

    /// Why it would run no broker at all.
    pub fn obstacle(&self) -> Option<String> {
        let fault = if !self.allows("--controllers", &Controller::Clusters.to_string()) {
            "Ashlar's values leave clusters out of controllers, so nothing would run the brokers."
        } else if !self.has_definition {
            "Ashlar lacks the definition that runs RabbitmqClusters. Upgrade it, and have rabbitmq among its engines."
        } else if !self.is_available {
            "Ashlar's operator is not running. Look at the pods of the Deployment ashlar-operator."
        } else {
            return None;
        };
        Some(fault.into())
    }

    /// Why it would not run this broker.
    pub fn obstacle_for(&self, broker: &Key) -> Option<String> {
        let limits = [("--watch-namespaces", "watchNamespaces"), ("--adopted-namespaces", "adoptedNamespaces")];
        let is_own_namespace = broker.namespace == namespace_of(&self.deployment);
        let (_, value) = limits.iter().find(|(flag, _)| !is_own_namespace && !self.allows(flag, &broker.namespace))?;
        Some(format!("{value} leaves it out, so no operator would run it."))
    }
}
