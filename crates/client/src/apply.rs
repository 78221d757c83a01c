//! Applies manifests on the server side, with strict validation.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use ashlar_manifests::Manifest;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams, ObjectMeta, Patch, PatchParams};
use kube::discovery::{Scope, pinned_kind};
use kube::runtime::wait::{await_condition, conditions};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::api_error::explain;

const MANAGER: &str = "ashlar-up";
/// The dry run of an object whose namespace does not exist yet uses this namespace, which always exists and is empty.
const DRY_RUN_NAMESPACE: &str = "kube-public";
/// How long Kubernetes may take to serve a new kind, or to give a new namespace its ServiceAccount.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);

/// An object that exists on the API server.
#[derive(Clone)]
pub struct Applied {
    pub api: Api<DynamicObject>,
    pub kind: GroupVersionKind,
    pub namespace: Option<String>,
    pub name: String,
}

impl fmt::Display for Applied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind.kind, self.name),
            None => write!(f, "{} {}", self.kind.kind, self.name),
        }
    }
}

/// Applies manifests of any kind, and remembers what API discovery has said about each kind.
pub struct Applier {
    client: kube::Client,
    kinds: HashMap<GroupVersionKind, (ApiResource, Scope)>,
}

impl Applier {
    pub fn new(client: kube::Client) -> Self {
        Self { client, kinds: HashMap::new() }
    }

    /// Applies the manifests only if all of them pass a server-side dry run. Creates missing namespaces.
    pub async fn check_and_apply(&mut self, manifests: &[Manifest]) -> Result<Vec<Applied>> {
        let missing = self.missing_namespaces(manifests).await?;
        let manifests: Vec<_> = missing.into_iter().chain(manifests.iter().cloned()).collect();
        self.check(&manifests).await?;
        self.apply(&manifests).await
    }

    /// Sends every manifest as a dry run, and reports all errors at once.
    pub async fn check(&mut self, manifests: &[Manifest]) -> Result<()> {
        let mut errors = Vec::new();
        for manifest in manifests {
            if let Err(error) = self.dry_run(manifest, manifests).await {
                errors.push(format!("{manifest}: {error:#}"));
            }
        }
        if !errors.is_empty() {
            bail!("{}\nNothing was applied.", errors.join("\n"));
        }
        Ok(())
    }

    /// The objects in all namespaces that match the label selector. A kind that the server does not know has none.
    pub async fn find(&mut self, kind: &GroupVersionKind, selector: &str) -> Result<Vec<(Applied, ObjectMeta)>> {
        let Some((resource, _)) = self.discover(kind).await? else { return Ok(Vec::new()) };
        let all = Api::<DynamicObject>::all_with(self.client.clone(), &resource);
        let mut found = Vec::new();
        for object in all.list_metadata(&ListParams::default().labels(selector)).await.map_err(explain)? {
            let ObjectMeta { name, namespace, .. } = object.metadata.clone();
            let api = match &namespace {
                Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &resource),
                None => all.clone(),
            };
            let name = name.unwrap_or_default();
            found.push((Applied { api, kind: kind.clone(), namespace, name }, object.metadata));
        }
        Ok(found)
    }

    /// Applies CRDs and namespaces first and workloads last, and otherwise keeps the order.
    pub async fn apply(&mut self, manifests: &[Manifest]) -> Result<Vec<Applied>> {
        let (crds, mut others): (Vec<_>, Vec<_>) = manifests.iter().partition(|manifest| is_crd(manifest));
        try_join_all(crds.into_iter().map(|crd| self.establish(crd))).await?;
        others.sort_by_key(|manifest| match manifest.kind.kind.as_str() {
            "Namespace" => 0,
            "Cluster" | "Deployment" | "Job" | "Pod" | "StatefulSet" => 2,
            _ => 1,
        });
        let mut applied = Vec::new();
        for manifest in others {
            applied.push(self.apply_one(manifest).await.with_context(|| manifest.to_string())?);
        }
        Ok(applied)
    }

    /// Applies a CRD, and waits until the API server serves its kind.
    async fn establish(&self, crd: &Manifest) -> Result<()> {
        let api = Api::<CustomResourceDefinition>::all(self.client.clone());
        let untyped =
            Api::<DynamicObject>::all_with(self.client.clone(), &ApiResource::erase::<CustomResourceDefinition>(&()));
        let establish = async {
            let stored = untyped.patch(&crd.name, &parameters(), &Patch::Apply(&crd.body)).await.map_err(explain)?;
            let mut current = stored.data["status"]["conditions"].as_array().into_iter().flatten();
            if !current.any(|condition| condition["type"] == "Established" && condition["status"] == "True") {
                let established = await_condition(api, &crd.name, conditions::is_crd_established());
                timeout(SETTLE_TIMEOUT * 2, established).await.context("the API server does not serve it")??;
            }
            anyhow::Ok(())
        };
        establish.await.with_context(|| crd.to_string())
    }

    async fn apply_one(&mut self, manifest: &Manifest) -> Result<Applied> {
        let deadline = Instant::now() + SETTLE_TIMEOUT;
        loop {
            let is_last_try = Instant::now() > deadline;
            match self.locate(manifest, manifest.namespace_or_default()).await? {
                Some(object) => match send(&object, manifest, parameters()).await {
                    Ok(()) => return Ok(object),
                    Err(error) if is_last_try || !lacks_service_account(&error) => return Err(explain(error)),
                    Err(_) => {}
                },
                None if is_last_try => return Err(unknown_kind(manifest)),
                None => {}
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn dry_run(&mut self, manifest: &Manifest, all: &[Manifest]) -> Result<()> {
        let mut namespace = manifest.namespace_or_default();
        if !self.has_namespace(namespace).await? {
            namespace = DRY_RUN_NAMESPACE;
        }
        match self.locate(manifest, namespace).await? {
            Some(object) => match send(&object, manifest, parameters().dry_run()).await {
                Err(error) if !lacks_service_account(&error) => Err(explain(error)),
                _ => Ok(()),
            },
            None if all.iter().any(|crd| defines(crd, &manifest.kind)) => Ok(()),
            None => Err(unknown_kind(manifest)),
        }
    }

    /// The namespaces that manifests are in, and that neither exist nor are among the manifests.
    async fn missing_namespaces(&self, manifests: &[Manifest]) -> Result<Vec<Manifest>> {
        let declared = manifests.iter().filter(|manifest| manifest.kind.kind == "Namespace");
        let mut seen: BTreeSet<_> = declared.map(|namespace| &namespace.name).collect();
        let mut missing = Vec::new();
        for manifest in manifests {
            if let Some(name) = &manifest.namespace
                && seen.insert(name)
                && !self.has_namespace(name).await?
            {
                missing.push(Manifest {
                    place: Default::default(),
                    origin: manifest.origin.clone(),
                    kind: GroupVersionKind::gvk("", "v1", "Namespace"),
                    name: name.clone(),
                    namespace: None,
                    body: json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}),
                });
            }
        }
        Ok(missing)
    }

    pub async fn has_namespace(&self, name: &str) -> Result<bool> {
        Ok(Api::<Namespace>::all(self.client.clone()).get_opt(name).await.map_err(explain)?.is_some())
    }

    /// Returns `None` when the server does not know the kind.
    async fn discover(&mut self, kind: &GroupVersionKind) -> Result<Option<(ApiResource, Scope)>> {
        if !self.kinds.contains_key(kind) {
            match pinned_kind(&self.client, kind).await {
                Ok((resource, capabilities)) => _ = self.kinds.insert(kind.clone(), (resource, capabilities.scope)),
                Err(kube::Error::Discovery(_)) => {}
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                Err(error) => return Err(explain(error)),
            }
        }
        Ok(self.kinds.get(kind).cloned())
    }

    async fn locate(&mut self, manifest: &Manifest, namespace: &str) -> Result<Option<Applied>> {
        let Some((resource, scope)) = self.discover(&manifest.kind).await? else { return Ok(None) };
        let (api, namespace) = match scope {
            Scope::Cluster => (Api::all_with(self.client.clone(), &resource), None),
            Scope::Namespaced => {
                (Api::namespaced_with(self.client.clone(), namespace, &resource), Some(namespace.into()))
            }
        };
        Ok(Some(Applied { api, kind: manifest.kind.clone(), namespace, name: manifest.name.clone() }))
    }
}

fn parameters() -> PatchParams {
    PatchParams::apply(MANAGER).force().validation_strict()
}

async fn send(object: &Applied, manifest: &Manifest, parameters: PatchParams) -> kube::Result<()> {
    let mut body = manifest.body.clone();
    if let Some(metadata) = body["metadata"].as_object_mut() {
        // The URL has the namespace, and in a dry run that may be another than the manifest's.
        metadata.remove("namespace");
    }
    object.api.patch(&object.name, &parameters, &Patch::Apply(body)).await.map(drop)
}

fn is_crd(manifest: &Manifest) -> bool {
    manifest.kind.group == "apiextensions.k8s.io" && manifest.kind.kind == "CustomResourceDefinition"
}

fn defines(crd: &Manifest, kind: &GroupVersionKind) -> bool {
    is_crd(crd) && crd.body["spec"]["group"] == kind.group && crd.body["spec"]["names"]["kind"] == kind.kind
}

/// A pod is refused until its ServiceAccount exists, although the pod itself is valid. The API server gives this
/// refusal no code of its own.
fn lacks_service_account(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.message.contains("error looking up service account"))
}

fn unknown_kind(manifest: &Manifest) -> anyhow::Error {
    let kind = &manifest.kind.kind;
    let api_version = manifest.kind.api_version();
    anyhow!("neither Kubernetes nor Ashlar serves the kind {kind} in the apiVersion {api_version}")
}
