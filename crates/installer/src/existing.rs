//! What a cluster already has: an earlier installation, another operator, add-ons, and databases.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, bail, ensure};
use ashlar_api::{Component, keys::label, topology::server};
use ashlar_client::api_error::explain;
use ashlar_client::apply::{Applied, Applier};
use ashlar_client::engines::{self, ADD_ON_MARK, Engine};
use ashlar_client::screen::Screen;
use ashlar_manifests::Manifest;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{Api, DeleteParams, DynamicObject, GroupVersionKind};
use kube::runtime::wait::{Condition, conditions};
use kube::{Client, ResourceExt};
use serde_json::json;

use crate::values::{Controller, Overrides, Values};
use crate::{chart, objects};

/// The value of the `part` label on the operator's own objects.
pub const OPERATOR_PART: &str = "operator";
/// The ConfigMap in which `install` keeps the values, and its one key.
pub const RECORD: &str = "ashlar-values";
pub const RECORD_KEY: &str = "values.json";
/// KubeBlocks' CRDs and those of RabbitMQ's operators have this annotation, and Ashlar's do not.
pub const GENERATOR: &str = "controller-gen.kubebuilder.io/version";

/// An object of an installation.
pub struct InstalledObject {
    pub part: String,
    pub object: Applied,
    is_managed_by_helm: bool,
}

impl InstalledObject {
    pub fn is_among(&self, manifests: &[Manifest]) -> bool {
        let Applied { kind, namespace, name, .. } = &self.object;
        manifests
            .iter()
            .any(|manifest| (&manifest.kind, &manifest.namespace, &manifest.name) == (kind, namespace, name))
    }

    pub async fn delete(&self, parameters: &DeleteParams) -> Result<()> {
        match self.object.api.delete(&self.object.name, parameters).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            result => result.map(drop).map_err(explain).with_context(|| format!("cannot delete {}", self.object)),
        }
    }

    pub fn is_deployment(&self) -> bool {
        self.object.kind.kind == "Deployment"
    }
}

/// The objects of an earlier installation, whatever its values were. Fails if Helm made that installation, or if it is
/// in another namespace.
pub async fn installed_objects(applier: &mut Applier, namespace: &str) -> Result<Vec<InstalledObject>> {
    let widest = [("watchNamespaces".into(), json!([namespace])), ("podMonitor".into(), json!({"enabled": true}))];
    let widest = Values::new(&Overrides::from_iter(widest))?;
    let kinds: HashSet<_> = chart::render(&widest, namespace)?.into_iter().map(|manifest| manifest.kind).collect();
    let mut installed = Vec::new();
    for kind in kinds {
        for (object, metadata) in applier.find(&kind, label::PART).await? {
            let labelled = |name| metadata.labels.iter().find_map(|labels| labels.get(name)).cloned();
            let is_managed_by_helm = labelled(label::MANAGED_BY).is_some_and(|manager| manager == "Helm");
            installed.push(InstalledObject {
                part: labelled(label::PART).unwrap_or_default(),
                object,
                is_managed_by_helm,
            });
        }
    }
    for operator in installed.iter().filter(|entry| entry.is_deployment()) {
        let own_namespace = operator.object.namespace.as_deref().unwrap_or_default();
        ensure!(
            !operator.is_managed_by_helm,
            "Helm has installed Ashlar in the namespace {own_namespace}; use helm to change or remove it"
        );
        ensure!(
            own_namespace == namespace,
            "Ashlar is installed in the namespace {own_namespace}; give --namespace {own_namespace}"
        );
    }
    Ok(installed)
}

/// The values that the last installation was given.
pub async fn recorded_values(client: &Client, namespace: &str) -> Result<Overrides> {
    let record = Api::<ConfigMap>::namespaced(client.clone(), namespace).get_opt(RECORD).await.map_err(explain)?;
    let text = record.and_then(|record| record.data?.remove(RECORD_KEY)).unwrap_or_default();
    ashlar_manifests::parse_mapping(&format!("ConfigMap {RECORD}"), &text)
}

fn has_annotation(metadata: &ObjectMeta, name: &str) -> bool {
    metadata.annotations.iter().any(|annotations| annotations.contains_key(name))
}

/// Fails if another operator owns one of the CRDs. Two operators on the same objects would undo each other's work.
pub async fn refuse_foreign_crds(applier: &mut Applier, crds: &[&Manifest]) -> Result<()> {
    let kind = GroupVersionKind::gvk("apiextensions.k8s.io", "v1", "CustomResourceDefinition");
    for (stored, metadata) in applier.find(&kind, "").await? {
        let Some(crd) = crds.iter().find(|crd| crd.name == stored.name) else { continue };
        if has_annotation(&metadata, GENERATOR) {
            let name = &crd.name;
            let controller = objects::controller_of(crd);
            let alternative = match controller {
                Controller::Clusters => ", or run `ashlar adopt`",
                Controller::Topology => ", or take over as docs/topology.md says",
            };
            bail!("the CRD {name} is another operator's; leave {controller} out of controllers{alternative}");
        }
    }
    Ok(())
}

/// Leaves out the CRD of the old OpsRequests while that of KubeBlocks 0.9 is left over. A group cannot have one kind
/// twice, and the requests that it holds must not run again.
pub async fn leave_out_old_requests(client: &Client, crds: &mut Vec<Manifest>, screen: &Screen) -> Result<()> {
    let own = ashlar_planner::Kind::LegacyOpsRequest.resource();
    let [own, theirs] = [own.plural.as_str(), "opsrequests"].map(|plural| format!("{plural}.{}", own.group));
    let found =
        Api::<CustomResourceDefinition>::all(client.clone()).get_metadata_opt(&theirs).await.map_err(explain)?;
    if found.is_some() && crds.iter().any(|crd| crd.name == own) {
        crds.retain(|crd| crd.name != own);
        screen.notice(&format!(
            "nothing acts on the objects of {theirs}; for such manifests to work, delete that CRD and install again"
        ));
    }
    Ok(())
}

/// The CRD of RabbitmqCluster, if it is that of RabbitMQ's cluster operator.
pub async fn foreign_broker_crd(client: &Client) -> Result<Option<CustomResourceDefinition>> {
    let crd = Api::<CustomResourceDefinition>::all(client.clone()).get_opt(server::CRD).await.map_err(explain)?;
    Ok(crd.filter(is_foreign_broker_crd))
}

/// The schema counts too, because people remove the annotation from all CRDs of the group to move the topology kinds.
fn is_foreign_broker_crd(crd: &CustomResourceDefinition) -> bool {
    let own_field = crd.spec.versions.iter().find_map(|version| {
        let schema = version.schema.as_ref()?.open_api_v3_schema.as_ref()?;
        schema.properties.as_ref()?.get("status")?.properties.as_ref()?.get("operator")
    });
    crd.name_any() == server::CRD && (has_annotation(&crd.metadata, GENERATOR) || own_field.is_none())
}

/// Ashlar's CRDs that are missing or differ from this program's. Applying the others would change nothing, and would
/// still cost the API server seconds. The CRD of RabbitMQ's cluster operator is left to it.
pub async fn outdated_crds(client: &Client) -> Result<Vec<CustomResourceDefinition>> {
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    let mut served = api.list(&Default::default()).await.map_err(explain)?.items;
    let mut own = ashlar_planner::crds();
    if served.iter().any(is_foreign_broker_crd) {
        own.retain(|own| own.name_any() != server::CRD);
    }
    served.retain(|crd| conditions::is_crd_established().matches_object(Some(crd)));
    for crd in &mut served {
        // The server fills these in.
        crd.spec.conversion = None;
        crd.spec.names.list_kind = None;
    }
    own.retain(|own| !served.iter().any(|crd| crd.spec == own.spec));
    Ok(own)
}

/// The StorageProviders that KubeBlocks or a user made. They work as they are, so Ashlar's do not replace them.
pub async fn foreign_providers(applier: &mut Applier) -> Result<Vec<Applied>> {
    let kind = GroupVersionKind::gvk("dataprotection.kubeblocks.io", "v1alpha1", "StorageProvider");
    let found = applier.find(&kind, &format!("!{}", label::PART)).await?;
    Ok(found.into_iter().map(|(object, _)| object).collect())
}

/// The built-in engines that share a definition's name with an add-on, each with one such definition.
pub async fn add_ons(applier: &mut Applier) -> Result<Vec<(Engine, Applied)>> {
    let definitions = engines::definitions()?;
    let kinds: HashSet<_> =
        definitions.iter().filter(|manifest| manifest.namespace.is_none()).map(|manifest| &manifest.kind).collect();
    let mut taken: Vec<(Engine, Applied)> = Vec::new();
    for kind in kinds {
        for (object, metadata) in applier.find(kind, "").await? {
            let engine =
                engines::namesake(&definitions, kind, &object.name).filter(|_| has_annotation(&metadata, ADD_ON_MARK));
            if let Some(engine) = engine.filter(|engine| taken.iter().all(|(other, _)| other != engine)) {
                taken.push((engine, object));
            }
        }
    }
    Ok(taken)
}

/// The name of a ComponentDefinition whose pods need RBAC rules, if there is one. The built-in definitions need none.
pub async fn add_on_with_roles(client: &Client) -> Result<Option<String>> {
    // They are read untyped, because KubeBlocks may have stored fields that Ashlar's types refuse.
    let resource = ashlar_planner::Kind::ComponentDefinition.resource();
    let definitions = match Api::<DynamicObject>::all_with(client.clone(), &resource).list(&Default::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => return Ok(None),
        listed => listed.map_err(explain)?,
    };
    let has_rules = |definition: &&DynamicObject| {
        definition.data["spec"]["policyRules"].as_array().is_some_and(|all| !all.is_empty())
    };
    Ok(definitions.iter().find(has_rules).map(ResourceExt::name_any))
}

/// Fails if a Cluster uses a definition that would be deleted. A Cluster needs its definition to create any pod.
pub async fn refuse_if_used(client: &Client, obsolete: &[InstalledObject]) -> Result<()> {
    let definitions: Vec<_> = obsolete.iter().filter(|entry| entry.object.kind.kind == "ComponentDefinition").collect();
    if definitions.is_empty() {
        return Ok(());
    }
    let components = Api::<Component>::all(client.clone()).list(&Default::default()).await.map_err(explain)?;
    let user = |component: &Component| {
        let engine = &definitions.iter().find(|entry| entry.object.name == component.spec.comp_def)?.part;
        let cluster = component.labels().get(label::INSTANCE).cloned().unwrap_or_else(|| component.name_any());
        Some(format!("Cluster {}/{cluster} runs on the built-in {engine}", component.namespace().unwrap_or_default()))
    };
    let users = Vec::from_iter(components.iter().filter_map(user).collect::<BTreeSet<_>>());
    ensure!(users.is_empty(), "an engine in use cannot be removed:\n  {}\nNothing was applied.", users.join("\n  "));
    Ok(())
}
