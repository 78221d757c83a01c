//! Applies a Component's parameters. A new spec becomes the last good one once every pod runs with it. If the engine
//! rejects the new spec, the files return to the last good one.

use std::collections::BTreeMap;

use ashlar_api::{
    Component, InstanceSetStatus, Reason, Wait,
    keys::{annotation, label},
    parameters::{
        ComponentParameter, ComponentParameterSpec, ComponentParameterStatus, MergePolicy, ParameterPhase,
        TemplateProgress,
    },
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event};
use ashlar_shared::{
    accounts,
    choices::{Choices, initial},
    conditions::Conditions,
    index, lookup,
};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use super::{
    ResolvedComponent, base_labels, files, mistakes,
    rendering::{Inputs, Template},
};
use crate::{
    parameters::{Catalog, Merged},
    restore::{is_restored, restored_parameters},
};

/// Keeps an InstanceSet well below the API server's limit on the size of an object.
const MAX_COPY_BYTES: usize = 128 << 10;

/// The merged files, keyed by the template's name.
type AllMerged = BTreeMap<String, Merged>;

/// The state of a ComponentParameter's spec in this reconcile.
pub struct ParameterChange<'a> {
    object: &'a ComponentParameter,
    stage: Stage,
    templates: Vec<String>,
    /// Whether the ConfigMaps hold the files that the stage calls for.
    pub is_stored: bool,
}

enum Stage {
    /// The spec is the first one, or the last good one.
    Accepted,
    /// The spec is valid, but not every pod runs with it yet.
    Applying,
    /// The spec failed validation.
    Invalid(String),
    /// The engine rejected the spec.
    Rejected(String),
}

/// Renders the files that have parameters, from the new spec or else the last good one, and records which it was.
pub fn merge<'a>(
    ctx: &mut Context<'a>,
    resolved: &ResolvedComponent<'a>,
    inputs: &Inputs,
    catalog: &Catalog,
    change: &mut Option<ParameterChange<'a>>,
) -> Result<AllMerged, Wait> {
    let Some(object) = ensure_object(ctx, resolved, catalog)? else { return Ok(AllMerged::new()) };
    let status = object.status.clone().unwrap_or_default();
    let invalid = |fault: String| object.key().invalid(fault);
    let render = |choices: &Choices| render(ctx, resolved, inputs, catalog, choices, &invalid);
    let good = status.applied.clone().or_else(|| running_settings(resolved));
    let wanted = Choices::of(&object.spec);
    let good = good.as_ref().map(Choices::of);
    let is_rejected = status.observed_generation == object.metadata.generation
        && matches!(status.phase, Some(ParameterPhase::FailedAndRetry | ParameterPhase::FailedAndPause));
    let is_running = resolved.has_served();
    let validate = |good_files: Option<&AllMerged>| {
        catalog.check(good.as_ref().filter(|_| is_running), &wanted).map_err(|error| invalid(error.to_string()))?;
        let oversized = |choices| mistakes::oversized_parameters(resolved.definition, resolved.settings, choices);
        let existing = good.as_ref().map(oversized).unwrap_or_default();
        // A restore may bring back an oversized value, because the original Cluster ran with it.
        let is_restored = !is_running && resolved.cluster.is_some_and(is_restored);
        if let Some(fault) = oversized(&wanted).into_iter().find(|fault| !is_restored && !existing.contains(fault)) {
            return Err(invalid(fault));
        }
        let files = render(&wanted)?;
        for (name, old) in good_files.into_iter().flatten() {
            let new = files.get(name).map_or(&old.files, |new| &new.files);
            catalog.compare(name, &old.files, new, is_running).map_err(|error| invalid(error.to_string()))?;
        }
        Ok::<_, Wait>(files)
    };
    let (stage, files) = match &good {
        Some(good) if *good == wanted => (Stage::Accepted, render(good)),
        Some(good) if is_rejected => (Stage::Rejected(status.message), render(good)),
        _ => {
            let good_files = good.as_ref().map(render);
            match validate(good_files.as_ref().and_then(|files| files.as_ref().ok())) {
                Ok(files) => (if good.is_some() { Stage::Applying } else { Stage::Accepted }, Ok(files)),
                Err(wait) => {
                    let is_own = wait.object == object.key().object_name();
                    let message = if is_own { wait.message.clone() } else { wait.to_string() };
                    (Stage::Invalid(message), good_files.unwrap_or(Err(wait)))
                }
            }
        }
    };
    let remedy = "Correct it. Meanwhile the last good files are in force.";
    match &stage {
        Stage::Invalid(fault) if files.is_ok() => ctx.wait(invalid(fault.clone()).with_remedy(remedy)),
        Stage::Rejected(cause) => ctx.wait(object.key().wait(Reason::ParameterRejected, cause).with_remedy(remedy)),
        _ => {}
    }
    let templates = files.iter().flat_map(|files| files.keys().cloned()).collect();
    *change = Some(ParameterChange { object, stage, templates, is_stored: false });
    files
}

/// Adopts or creates the Component's ComponentParameter. None for an engine without parameters.
fn ensure_object<'a>(
    ctx: &mut Context<'a>,
    resolved: &ResolvedComponent,
    catalog: &Catalog,
) -> Result<Option<&'a ComponentParameter>, Wait> {
    let labels = base_labels(resolved.object);
    let component_name = lookup::name_of(resolved.object);
    let key = ashlar_kinds::Key::new(ashlar_kinds::Kind::ComponentParameter, resolved.namespace(), resolved.name());
    if ctx.exists(&key) {
        let live = ctx.require::<ComponentParameter>(&key.namespace, &key.name)?;
        // An object that the user created in advance is adopted. One that an earlier Component owns is about to be
        // deleted.
        if live.controller().is_some() && !live.is_terminating() {
            ctx.check_ownership(live, Some(&resolved.object.as_owner()))?;
        }
        if ctx.set_owner(live, Some(resolved.object)) && labels.iter().any(|(name, value)| live.label(name) != value) {
            ctx.patch(live, json!({"metadata": {"labels": labels}}), None);
        }
        return Ok(Some(live));
    }
    // Parameters are read only if they can apply, so that they do not wake the Components of other engines.
    let is_asked = resolved.cluster.is_some_and(|cluster| cluster.annotation(annotation::INIT_PARAMETERS).is_some());
    let running = running_settings(resolved);
    let cluster = resolved.cluster.filter(|_| running.is_none() && (is_asked || !catalog.is_empty()));
    let initial = cluster.map(|cluster| initial(ctx, cluster, component_name)).transpose()?.flatten();
    if catalog.is_empty() && initial.is_none() {
        return Ok(None);
    }
    let restore = |cluster| restored_parameters(ctx, cluster, resolved.object, initial.as_ref());
    let restored = cluster.map(restore).transpose()?.flatten();
    let inherited = running
        .or_else(|| last_good_of_sibling(ctx, resolved))
        .or(restored)
        .unwrap_or(ComponentParameterSpec { initial, ..Default::default() });
    let spec = ComponentParameterSpec {
        cluster_name: resolved.object.label(label::INSTANCE).into(),
        component_name: resolved.object.label(label::COMPONENT).into(),
        ..inherited
    };
    let object = ComponentParameter { metadata: resolved.object.child(resolved.name(), labels), spec, status: None };
    ctx.create(&object, None);
    Err(key.wait(Reason::Reconciling, "it is being created"))
}

/// The settings that the pods run with, if any pod has ever served. They seed a new or recreated ComponentParameter.
fn running_settings(resolved: &ResolvedComponent) -> Option<ComponentParameterSpec> {
    let copy = resolved.set?.spec.last_good_parameters.clone();
    resolved.has_served().then(|| copy.unwrap_or_default())
}

/// The last good settings, which the InstanceSet stores in case the ComponentParameter is deleted.
pub fn last_good_copy(ctx: &Context, resolved: &ResolvedComponent) -> Option<ComponentParameterSpec> {
    let object = ctx.get::<ComponentParameter>(resolved.namespace(), resolved.name());
    let good = object?.status.as_ref().and_then(|status| status.applied.clone()).or_else(|| running_settings(resolved));
    good.filter(|good| !Choices::of(good).is_empty() && json!(good).to_string().len() <= MAX_COPY_BYTES)
}

/// The last good settings of another shard, which a new shard starts with.
fn last_good_of_sibling(ctx: &Context, resolved: &ResolvedComponent) -> Option<ComponentParameterSpec> {
    let sharding = Some(resolved.object.label(label::SHARDING)).filter(|name| !name.is_empty())?;
    let scope = index::cluster(resolved.namespace(), resolved.object.label(label::INSTANCE));
    let shards =
        ctx.list_specs::<Component>(scope).into_iter().filter(|shard| shard.label(label::SHARDING) == sharding);
    let objects = shards.filter_map(|shard| ctx.get::<ComponentParameter>(shard.namespace(), shard.name()));
    objects.filter_map(|object| object.status.as_ref()?.applied.clone()).next()
}

fn render(
    ctx: &Context,
    resolved: &ResolvedComponent,
    inputs: &Inputs,
    catalog: &Catalog,
    choices: &Choices,
    invalid: &dyn Fn(String) -> Wait,
) -> Result<AllMerged, Wait> {
    if catalog.is_empty() && !choices.is_empty() {
        let wait = resolved
            .definition
            .key()
            .wait(Reason::MissingObject, "no ParametersDefinition names it, and it has settings");
        return Err(wait.with_remedy(format!("Install one, or delete the ComponentParameter {}.", resolved.name())));
    }
    let mut all = AllMerged::new();
    for template in Template::all(resolved).filter(|template| template.is_config && catalog.covers(template.name())) {
        let name = template.name();
        if template.is_mounted_directly() {
            let message = format!("config {name} has its files from configs[].configMap, so it takes no parameters");
            if choices.is_empty() { continue } else { return Err(invalid(message)) }
        }
        let mut files = template.render(ctx, inputs, template.source(ctx, resolved)?)?;
        let mut own_files = BTreeMap::new();
        if let Some(own) = choices.templates.get(name) {
            let rendered =
                template.render(ctx, inputs, users_template(ctx, resolved, &own.namespace, &own.template_ref)?)?;
            own_files.clone_from(&rendered);
            match own.policy {
                Some(MergePolicy::Patch) => {
                    catalog.overlay(name, &mut files, rendered).map_err(|error| invalid(error.to_string()))?
                }
                _ => files.extend(rendered),
            }
        }
        let contents = choices.contents.iter().filter(|((template, _), _)| template == name);
        let contents = contents.map(|((_, file), content)| (file.clone(), content.clone()));
        own_files.extend(contents.clone());
        files.extend(contents);
        let has_action = files::action(resolved, catalog, template).is_some();
        let merged = catalog.merge(name, files, &own_files, choices, has_action);
        all.insert(name.into(), merged.map_err(|error| invalid(error.to_string()))?);
    }
    Ok(all)
}

/// Reads the user's template. Its text is copied into the Component's namespace, so another namespace must allow that.
fn users_template<'a>(
    ctx: &Context<'a>,
    resolved: &ResolvedComponent,
    namespace: &str,
    name: &str,
) -> Result<&'a ConfigMap, Wait> {
    let own = resolved.namespace();
    if namespace.is_empty() || namespace == own {
        return ctx.require(own, name);
    }
    let allowed = ctx.get::<ConfigMap>(namespace, name).filter(|map| accounts::allows(*map, own));
    allowed.ok_or_else(|| {
        accounts::not_allowed(&ashlar_kinds::Key::new(ashlar_kinds::Kind::ConfigMap, namespace, name), own)
    })
}

/// The failure of a pod that has the new files, if any has failed.
fn rejection(workload: &InstanceSetStatus) -> Option<String> {
    let is_new =
        |pod: &str| workload.instance_status.iter().any(|instance| instance.pod_name == pod && instance.up_to_date);
    let wait = workload.waits.iter().find(|wait| match wait.reason {
        Reason::CrashLooping | Reason::OutOfMemory => is_new(&wait.object.name),
        reason => reason == Reason::ParameterRejected,
    })?;
    Some(format!("{}: {}", wait.object, wait.message))
}

/// Writes the ComponentParameter's status. `is_applied` says whether the InstanceSet has the files of this stage.
pub fn report(ctx: &mut Context, resolved: &ResolvedComponent, change: ParameterChange, is_applied: bool) {
    use ParameterPhase::*;
    let object = change.object;
    let generation = change.object.metadata.generation;
    let old = object.status.clone().unwrap_or_default();
    let workload = resolved.workload().filter(|_| is_applied);
    let has_arrived =
        workload.is_some_and(|workload| workload.instance_status.iter().all(|pod| pod.up_to_date && pod.available));
    let has_finished = old.applied.is_none() || (old.observed_generation, old.phase) == (generation, Some(Finished));
    let is_accepted = matches!(change.stage, Stage::Accepted);
    let (phase, message) = match change.stage {
        Stage::Invalid(fault) => (MergeFailed, fault),
        Stage::Rejected(cause) => (if change.is_stored { FailedAndPause } else { FailedAndRetry }, cause),
        _ if has_arrived || (is_accepted && has_finished) => (Finished, String::new()),
        _ => match workload.and_then(rejection).filter(|_| !is_accepted && resolved.has_served()) {
            Some(cause) => (FailedAndRetry, cause),
            None => (Upgrading, String::new()),
        },
    };
    let mut conditions = Conditions::new(ctx, object, &old.conditions);
    conditions.set("Ready", phase == Finished, phase, &message);
    let progress = |name: String| TemplateProgress { name, phase: Some(phase), ..Default::default() };
    let event = (old.phase != Some(phase) && phase.is_failure())
        .then(|| Event::warning(phase, format!("{}: {message}", object.key())));
    let new = ComponentParameterStatus {
        conditions: conditions.list,
        applied: if phase == Finished { Some(object.spec.clone()) } else { old.applied },
        configuration_status: change.templates.into_iter().map(progress).collect(),
        message,
        observed_generation: generation,
        phase: Some(phase),
    };
    ctx.report(object, object.status.as_ref(), &new, event.into_iter().collect());
}
