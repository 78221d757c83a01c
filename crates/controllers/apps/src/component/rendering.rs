//! Renders a config or script template into files, before parameters are merged in.

use ashlar_api::{Action, Component, ConfigOverride, FileTemplate, Reason, Wait, keys::label, names};
use ashlar_kinds::{AnyObject, Labels, json_of};
use ashlar_runtime::Context;
use ashlar_shared::pods;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ResolvedComponent, files::Files, host_ports::Ports, pod, vars::Vars};

/// One of a definition's templates, with the Cluster's override of it.
#[derive(Clone, Copy)]
pub struct Template<'a> {
    pub defined: &'a FileTemplate,
    pub own: Option<&'a ConfigOverride>,
    pub is_config: bool,
}

/// The data that templates are rendered with.
pub struct Inputs<'s> {
    pub resolved: &'s ResolvedComponent<'s>,
    pub vars: &'s Vars,
    pub ports: &'s Ports,
}

impl<'a> Template<'a> {
    pub fn all(resolved: &ResolvedComponent<'a>) -> impl Iterator<Item = Self> + use<'a> {
        let settings = resolved.settings;
        let config = move |defined: &'a FileTemplate| Self {
            defined,
            own: settings.configs.iter().find(|own| own.name == defined.name),
            is_config: true,
        };
        let script = |defined| Self { defined, own: None, is_config: false };
        let files = move |configs: &'a [FileTemplate], scripts: &'a [FileTemplate]| {
            configs.iter().map(config).chain(scripts.iter().map(script))
        };
        let added = resolved
            .sidecars
            .clone()
            .into_iter()
            .flat_map(move |sidecar| files(&sidecar.spec.configs, &sidecar.spec.scripts));
        files(&resolved.defined.configs, &resolved.defined.scripts).chain(added)
    }

    pub fn name(self) -> &'a str {
        &self.defined.name
    }

    pub fn is_external(self) -> bool {
        self.own.and_then(|own| own.external_managed).or(self.defined.external_managed) == Some(true)
    }

    /// Whether the user's ConfigMap is mounted directly, without rendering.
    pub fn is_mounted_directly(self) -> bool {
        self.is_external() && self.own.is_some_and(|own| own.config_map.is_some())
    }

    pub fn source<'p>(self, ctx: &Context<'p>, resolved: &ResolvedComponent) -> Result<&'p ConfigMap, Wait> {
        match self.own.and_then(|own| own.config_map.as_ref()) {
            Some(own) => ctx.require(resolved.namespace(), &own.name),
            None => ctx.require(self.defined.template_namespace(), &self.defined.template),
        }
    }

    /// The reconfigure action: the Cluster's, else the template's, else the definition's.
    pub fn reconfigure(self, resolved: &ResolvedComponent) -> Option<Action> {
        if !self.is_config {
            return None;
        }
        let own = match self.own.map(|own| (&own.reconfigure, &own.reconfigure_action)) {
            Some((Some(Value::Bool(false)), _)) => return None,
            Some((Some(action @ Value::Object(_)), _)) => Action::deserialize(action).ok(),
            Some((_, action)) => action.clone(),
            None => None,
        };
        let common = || resolved.defined.lifecycle_actions.as_ref()?.reconfigure.clone();
        own.or_else(|| self.defined.reconfigure.clone()).or_else(common)
    }

    pub fn render(self, ctx: &Context, inputs: &Inputs, source: &ConfigMap) -> Result<Labels, Wait> {
        let mut vars: Labels = inputs.vars.literals.clone();
        vars.extend(
            self.defined
                .variables
                .iter()
                .filter_map(|variable| Some((variable.name.clone(), variable.default_value.clone()?))),
        );
        vars.extend(self.own.into_iter().flat_map(|own| own.variables.clone()));
        let objects = self.is_external().then(|| objects(ctx, inputs, &vars));
        let render = |(name, text): (&String, &String)| {
            let rendered = match &objects {
                Some(objects) => ashlar_config::render_objects(name, text, objects),
                None => ashlar_config::render(name, text, &vars),
            };
            let wait = |error| source.key().wait(Reason::TemplateFailed, format!("{error}"));
            Ok((name.clone(), rendered.map_err(|error| wait(error).with_remedy("Correct the template."))?))
        };
        source.data.iter().flatten().map(render).collect()
    }
}

/// The objects that an externally managed template can read. The Cluster's status and resourceVersion are left out,
/// because a file that prints them would never stop changing.
fn objects(ctx: &Context, Inputs { resolved, vars, ports }: &Inputs, own: &Labels) -> Value {
    let mut spec = pod::build(resolved, vars, &Files::default(), ports, &Labels::new());
    for container in pods::containers_mut(&mut spec) {
        let own = container.env.replace(vars.literals.iter().map(|(name, value)| pods::literal(name, value)).collect());
        pods::merge_env(container, own.unwrap_or_default());
    }
    let settings = resolved.settings;
    let mut data = json_of(own);
    let claims = settings
        .volume_claim_templates
        .iter()
        .map(|claim| json!({"metadata": {"name": claim.name}, "spec": claim.spec}));
    data["component"] = json!({
        "name": resolved.object.label(label::COMPONENT),
        "fullCompName": resolved.name(),
        "clusterName": resolved.object.label(label::INSTANCE),
        "namespace": resolved.namespace(),
        "replicas": settings.replicas,
        "serviceVersion": settings.service_version,
        "resources": settings.resources,
        "volumeClaimTemplates": Vec::from_iter(claims),
    });
    data["cluster"] = json!(resolved.cluster.map(|cluster| {
        let labels = cluster.metadata.labels.clone();
        let annotations = cluster.metadata.annotations.clone();
        let metadata = json!({
            "name": cluster.name(),
            "namespace": cluster.namespace(),
            "uid": cluster.uid(),
            "labels": labels.unwrap_or_default(),
            "annotations": annotations.unwrap_or_default(),
        });
        let mut spec = json_of(&cluster.spec);
        // KubeBlocks writes what it has chosen into the spec, and templates read it there.
        for entry in spec["componentSpecs"].as_array_mut().into_iter().flatten() {
            let name = names::join(cluster.name(), entry["name"].as_str().unwrap_or_default());
            let chosen = ctx
                .get::<Component>(cluster.namespace(), &name)
                .map(|component| component.spec.clone())
                .unwrap_or_default();
            entry["componentDef"] = chosen.comp_def.into();
            entry["serviceVersion"] = chosen.settings.service_version.into();
        }
        json!({"metadata": metadata, "spec": spec})
    }));
    data["podSpec"] = json_of(&spec);
    data["clusterDomain"] = ctx.settings().cluster_domain.as_str().into();
    data
}
