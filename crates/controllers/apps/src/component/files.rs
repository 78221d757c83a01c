//! Stores configs and scripts in ConfigMaps, and decides whether pods reload or restart when they change.

use std::collections::BTreeSet;

use ashlar_api::{Action, InstanceConfig, Reason, Wait, keys::label, names};
use ashlar_kinds::{AnyObject, Kind, Labels, labels};
use ashlar_runtime::{Context, digest::digest};
use ashlar_shared::deletion;
use k8s_openapi::api::core::v1::{ConfigMap, ConfigMapVolumeSource, Volume};
use sha2::{Digest, Sha256};

use super::{
    ResolvedComponent, parameters, pod,
    rendering::{Inputs, Template},
    scope,
};
use crate::parameters::{Catalog, Merged};

const DEFAULT_MODE: i32 = 0o444;

/// What a Component's files add to its InstanceSet.
#[derive(Default)]
pub struct Files {
    pub volumes: Vec<Volume>,
    pub configs: Vec<InstanceConfig>,
    /// Annotations for the pods.
    pub annotations: Labels,
}

/// Returns the files once all of them are stored, so that no pod is recreated before its files are.
pub fn ensure<'a>(
    ctx: &mut Context<'a>,
    resolved: &ResolvedComponent<'a>,
    inputs: &Inputs,
    change: &mut Option<parameters::ParameterChange<'a>>,
) -> Option<Files> {
    let catalog = Catalog::of(ctx, resolved.definition);
    let merged = parameters::merge(ctx, resolved, inputs, &catalog, change);
    let mut merged = ctx.attempt(merged);
    let mut files = Files::default();
    let mut names = BTreeSet::new();
    let mut is_stored = merged.is_some();
    for template in Template::all(resolved) {
        let own = merged.as_mut().and_then(|merged| merged.remove(template.name()));
        // Without its parameters, a file would lose the user's settings.
        if merged.is_none() && template.is_config {
            continue;
        }
        let stored = store(ctx, resolved, inputs, template, own.as_ref());
        let Some(stored) = ctx.attempt(stored) else {
            is_stored = false;
            continue;
        };
        names.insert(stored.name());
        if !template.defined.volume_name.is_empty() {
            let default_mode = template.defined.default_mode.or(Some(DEFAULT_MODE));
            let source = ConfigMapVolumeSource { name: stored.name().into(), default_mode, ..Default::default() };
            let name = template.defined.volume_name.clone();
            files.volumes.push(Volume { name, config_map: Some(source), ..Default::default() });
        }
        if template.is_config {
            files.configs.push(config(template, stored, own, action(resolved, &catalog, template)));
        }
    }
    // A pod of an earlier definition needs its files until it is replaced.
    let is_current = |ctx: &Context| super::Precondition::RuntimeReady.holds(ctx, resolved.object);
    names.extend(resolved.mounted().filter_map(|volume| Some(volume.config_map.as_ref()?.name.as_str())));
    for live in deletion::owned(ctx, resolved.object, &scope(resolved.object), &[Kind::ConfigMap]) {
        if is_stored && !live.label(label::FILE_TEMPLATE).is_empty() && !names.contains(live.name()) && is_current(ctx)
        {
            ctx.delete(live, None);
        }
    }
    if let Some(change) = change {
        change.is_stored = is_stored;
    }
    is_stored.then_some(files)
}

/// The action that applies a changed config to a running engine, if the pods have an agent to run it.
pub fn action(resolved: &ResolvedComponent, catalog: &Catalog, template: Template) -> Option<Action> {
    let action = template.reconfigure(resolved).or_else(|| catalog.shell_trigger(template.name()));
    action.filter(|_| pod::agent_container_name(resolved).is_some())
}

fn store<'a>(
    ctx: &mut Context<'a>,
    resolved: &ResolvedComponent,
    inputs: &Inputs,
    template: Template,
    merged: Option<&Merged>,
) -> Result<&'a ConfigMap, Wait> {
    let source = template.source(ctx, resolved)?;
    let data = match merged {
        Some(merged) => merged.files.clone(),
        None if template.is_mounted_directly() => return Ok(source),
        None if template.is_external() => {
            let message =
                format!("its config {} is externalManaged, and no ParametersDefinition names it", template.name());
            let wait = resolved.definition.key().wait(Reason::MissingObject, message);
            return Err(wait.with_remedy("Install one, or give the files in configs[].configMap."));
        }
        None => template.render(ctx, inputs, source)?,
    };
    let mut metadata = resolved.child(&names::join(resolved.name(), template.name()));
    let template_labels = labels([(label::APP_COMPONENT, resolved.definition.name()), (label::FILE_TEMPLATE, "true")]);
    metadata.labels.get_or_insert_default().extend(template_labels);
    ctx.ensure(ConfigMap { metadata, data: Some(data), binary_data: source.binary_data.clone(), immutable: None })
}

/// The InstanceSet's entry for a config. Without static parameters its hash is that of the plain template, so that
/// installing a ParametersDefinition restarts no pod.
fn config(template: Template, stored: &ConfigMap, merged: Option<Merged>, action: Option<Action>) -> InstanceConfig {
    let own = template.own.cloned().unwrap_or_default();
    let at_start = merged.as_ref().map(|merged| Some(&merged.at_start).filter(|files| !files.is_empty()));
    let hash = digest(&(at_start.unwrap_or(stored.data.as_ref()), &stored.binary_data));
    let config_hash = if own.config_hash.is_empty() {
        hash
    } else if merged.as_ref().is_some_and(|merged| merged.has_static) {
        digest(&(own.config_hash, hash))
    } else {
        own.config_hash
    };
    let mut config = InstanceConfig {
        name: template.name().into(),
        config_hash,
        restart: merged.as_ref().is_some_and(|merged| merged.has_static || template.is_external())
            || own.restart.or(template.defined.restart_on_file_change).unwrap_or_default(),
        ..Default::default()
    };
    if action.is_some() {
        let sum = |(name, text): (&String, &String)| (name.clone(), hex::encode(Sha256::digest(text)));
        config.files = stored.data.iter().flatten().map(sum).collect();
        config.reconfigure = action;
        config.reconfigure_args = own.reconfigure_args;
        config.parameters = own.variables;
        config.dynamic = merged.map(|merged| merged.dynamic);
        config.volume_name.clone_from(&template.defined.volume_name);
    }
    config
}
