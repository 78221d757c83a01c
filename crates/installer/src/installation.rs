//! An installation that has been rendered for one cluster, and the steps that apply it.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_api::keys::label;
use ashlar_client::api_error::explain;
use ashlar_client::apply::Applier;
use ashlar_client::screen::Screen;
use ashlar_client::wait::Waiter;
use ashlar_manifests::Manifest;
use kube::{Client, api::DeleteParams};
use serde_json::json;

use crate::existing::{self, InstalledObject, OPERATOR_PART};
use crate::objects::{BrokerCrd, built_in, controller_of, crds_for, own_namespace};
use crate::settings::Settings;
use crate::values::{Controller, Overrides, Values};
use crate::{add_ons, chart};

const ADOPTED: &str = "adoptedNamespaces";

#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Install,
    /// Adopts these namespaces in addition to those already adopted, or the whole cluster if the list is empty.
    Adopt(&'a [String]),
    /// Installs beside RabbitMQ's cluster operator, whose brokers are taken over next.
    AdoptBrokers,
}

pub struct Installation<'a> {
    pub(crate) values: Values,
    pub(crate) crds: Vec<Manifest>,
    pub(crate) manifests: Vec<Manifest>,
    /// Objects of the earlier installation that this one no longer has.
    obsolete: Vec<InstalledObject>,
    applier: Applier,
    waiter: Waiter<'a>,
    timeout: Duration,
}

impl<'a> Installation<'a> {
    /// Reads the cluster and renders the installation for it. Changes nothing.
    pub async fn prepare(
        client: &'a Client,
        settings: &Settings,
        purpose: Purpose<'_>,
        screen: &'a Screen,
    ) -> Result<Self> {
        let namespace = &settings.namespace;
        let mut applier = Applier::new(client.clone());
        let installed = existing::installed_objects(&mut applier, namespace).await?;
        let recorded = existing::recorded_values(client, namespace).await?;
        let mut overrides = settings.overrides.clone().unwrap_or(recorded.clone());
        let mut adopted = BTreeSet::from_iter(Values::new(&recorded)?.adopted_namespaces);
        match purpose {
            Purpose::Install | Purpose::AdoptBrokers => {}
            Purpose::Adopt([]) => adopted.clear(),
            Purpose::Adopt(only) => adopted.extend(only.iter().cloned()),
        }
        overrides.remove(ADOPTED);
        if !adopted.is_empty() {
            overrides.insert(ADOPTED.into(), json!(adopted));
        }
        let mut values = settings.values(&overrides)?;
        let mut broker = BrokerCrd::Included;
        if values.runs(Controller::Clusters) && existing::foreign_broker_crd(client).await?.is_some() {
            if !matches!(purpose, Purpose::AdoptBrokers) {
                screen.notice("RabbitmqClusters are left to RabbitMQ's cluster operator, whose CRD is installed");
            }
            broker = BrokerCrd::LeftOut;
        }
        let mut crds = crds_for(&values, broker)?;
        let is_adoption = matches!(purpose, Purpose::Adopt(_));
        ensure!(!is_adoption || values.runs(Controller::Clusters), "the values leave clusters out of controllers");
        let contested = crds.iter().filter(|crd| !is_adoption || controller_of(crd) != Controller::Clusters);
        existing::refuse_foreign_crds(&mut applier, &Vec::from_iter(contested)).await?;
        existing::leave_out_old_requests(client, &mut crds, screen).await?;
        add_ons::disable_replaced_engines(&mut applier, &mut values, screen).await?;
        add_ons::detect_add_on_roles(client, &mut values, screen).await?;
        let mut manifests = namespaces(&applier, namespace, &values).await?;
        manifests.push(record(namespace, overrides)?);
        manifests.extend(chart::render(&values, namespace)?);
        let others = existing::foreign_providers(&mut applier).await?;
        manifests.retain(|manifest| {
            !others.iter().any(|other| (&other.kind, &other.name) == (&manifest.kind, &manifest.name))
        });
        // Without their controller, nothing would remove the finalizers of the engines' definitions.
        let is_removable = |entry: &InstalledObject| entry.part == OPERATOR_PART || values.runs(Controller::Clusters);
        let obsolete: Vec<_> =
            installed.into_iter().filter(|entry| is_removable(entry) && !entry.is_among(&manifests)).collect();
        existing::refuse_if_used(client, &obsolete).await?;
        let waiter = Waiter { client, image_builder: None, screen };
        Ok(Self { values, crds, manifests, obsolete, applier, waiter, timeout: settings.timeout })
    }

    /// A server-side dry run. It leaves out the definitions, which cannot be validated until their CRDs are up to date.
    pub async fn check(&mut self) -> Result<()> {
        let native = self.manifests.iter().filter(|manifest| !manifest.kind.group.ends_with("kubeblocks.io"));
        self.applier.check(&native.cloned().collect::<Vec<_>>()).await
    }

    /// Runs the operator's image once, in a pod that does nothing.
    pub async fn try_image(&mut self) -> Result<()> {
        let of_kind = |kind: &'static str| self.manifests.iter().find(move |manifest| manifest.kind.kind == kind);
        let operator = of_kind("Deployment").context("the chart has no operator")?;
        let spec = &operator.body["spec"]["template"]["spec"];
        let container = &spec["containers"][0];
        let trial = built_in(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": format!("ashlar-trial-{}", jiff::Timestamp::now().as_second()), "namespace": operator.namespace},
            "spec": {
                "restartPolicy": "Never",
                "automountServiceAccountToken": false,
                "nodeSelector": spec["nodeSelector"],
                "tolerations": spec["tolerations"],
                "imagePullSecrets": spec["imagePullSecrets"],
                "securityContext": spec["securityContext"],
                "containers": [{
                    "name": "trial",
                    "image": container["image"],
                    "command": container["command"],
                    "args": ["--help"],
                    "resources": container["resources"],
                    "securityContext": container["securityContext"],
                }],
            },
        }))?;
        let manifests = Vec::from_iter(of_kind("Namespace").cloned().into_iter().chain([trial]));
        let pod = self.applier.apply(&manifests).await?.pop().context("no pod was made")?;
        let outcome = self.waiter.wait(std::slice::from_ref(&pod), self.timeout).await;
        pod.api.delete(&pod.name, &DeleteParams::default()).await.map_err(explain)?;
        outcome.context("Ashlar's image does not run")
    }

    pub async fn apply_crds(&mut self) -> Result<()> {
        self.applier.apply(&self.crds).await.map(drop)
    }

    /// Applies everything but the CRDs, waits until the operator runs, and then deletes obsolete objects.
    pub async fn apply_rest(&mut self) -> Result<()> {
        let mut applied = self.applier.apply(&self.manifests).await?;
        self.waiter.screen.step("Waiting for the operator");
        applied.retain(|object| object.kind.kind == "Deployment");
        self.waiter.wait(&applied, self.timeout).await.context("the operator did not start")?;
        for entry in &self.obsolete {
            entry.delete(&DeleteParams::default()).await?;
        }
        Ok(())
    }
}

/// The operator's namespace, if it has to be created. An existing one keeps its labels. Watched namespaces must exist.
async fn namespaces(applier: &Applier, own: &str, values: &Values) -> Result<Vec<Manifest>> {
    for name in values.watch_namespaces.iter().filter(|name| *name != own) {
        ensure!(applier.has_namespace(name).await?, "the namespace {name} in watchNamespaces does not exist");
    }
    Ok(if applier.has_namespace(own).await? { Vec::new() } else { vec![own_namespace(own)?] })
}

/// The ConfigMap that keeps the values for the next installation. It leaves out the image, so that new CRDs are never
/// installed with an old operator by default.
fn record(namespace: &str, mut overrides: Overrides) -> Result<Manifest> {
    overrides.remove("image");
    built_in(json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": existing::RECORD, "namespace": namespace, "labels": {label::PART: OPERATOR_PART}},
        "data": {existing::RECORD_KEY: ashlar_client::text::json_text(&overrides)?},
    }))
}
