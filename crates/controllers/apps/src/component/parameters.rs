//! A Component's parameters. A new spec is on trial until every pod has taken it; if the engine refuses it, the files
//! return to the last one that passed.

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
    Subject, base_labels, files, mistakes,
    rendering::{Inputs, Template},
};
use crate::{
    parameters::{Catalog, Merged},
    restore::{is_restored, restored_parameters},
};

/// Keeps an InstanceSet well below the API server's limit on the size of an object.
const MAX_COPY_BYTES: usize = 128 << 10;

/// By the template's name.
type AllMerged = BTreeMap<String, Merged>;

/// What is being done about a ComponentParameter's spec.
pub struct Course<'a> {
    object: &'a ComponentParameter,
    stage: Stage,
    templates: Vec<String>,
    /// Whether the ConfigMaps hold the files that the stage calls for.
    pub is_stored: bool,
}

enum Stage {
    /// It is the first spec, or the last good one.
    Accepted,
    OnTrial,
    Invalid(String),
    Rejected(String),
}

pub fn merge<'a>(
    ctx: &mut Context<'a>,
    subject: &Subject<'a>,
    inputs: &Inputs,
    catalog: &Catalog,
    course: &mut Option<Course<'a>>,
) -> Result<AllMerged, Wait> {
    let Some(object) = keep(ctx, subject, catalog)? else { return Ok(AllMerged::new()) };
    let status = object.status.clone().unwrap_or_default();
    let invalid = |fault: String| object.key().invalid(fault);
    let render = |choices: &Choices| render(ctx, subject, inputs, catalog, choices, &invalid);
    let good = status.applied.clone().or_else(|| running_with(subject));
    let wanted = Choices::of(&object.spec);
    let good = good.as_ref().map(Choices::of);
    let is_rejected = status.observed_generation == object.metadata.generation
        && matches!(status.phase, Some(ParameterPhase::FailedAndRetry | ParameterPhase::FailedAndPause));
    let is_running = subject.has_members();
    let try_out = |good_files: Option<&AllMerged>| {
        catalog.check(good.as_ref().filter(|_| is_running), &wanted).map_err(invalid)?;
        let oversized = |choices| mistakes::oversized_parameters(subject.definition, subject.settings, choices);
        let held = good.as_ref().map(oversized).unwrap_or_default();
        // A restore brings back what ran before.
        let is_restored = !is_running && subject.cluster.is_some_and(is_restored);
        if let Some(fault) = oversized(&wanted).into_iter().find(|it| !is_restored && !held.contains(it)) {
            return Err(invalid(fault));
        }
        let files = render(&wanted)?;
        for (name, old) in good_files.into_iter().flatten() {
            let new = files.get(name).map_or(&old.files, |new| &new.files);
            catalog.compare(name, &old.files, new, is_running).map_err(invalid)?;
        }
        Ok::<_, Wait>(files)
    };
    let (stage, files) = match &good {
        Some(good) if *good == wanted => (Stage::Accepted, render(good)),
        Some(good) if is_rejected => (Stage::Rejected(status.message), render(good)),
        _ => {
            let good_files = good.as_ref().map(render);
            match try_out(good_files.as_ref().and_then(|files| files.as_ref().ok())) {
                Ok(files) => (if good.is_some() { Stage::OnTrial } else { Stage::Accepted }, Ok(files)),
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
    *course = Some(Course { object, stage, templates, is_stored: false });
    files
}

/// None for an engine without parameters.
fn keep<'a>(
    ctx: &mut Context<'a>,
    subject: &Subject,
    catalog: &Catalog,
) -> Result<Option<&'a ComponentParameter>, Wait> {
    let labels = base_labels(subject.object);
    let member = lookup::name_of(subject.object);
    let key = ashlar_kinds::Key::new(ashlar_kinds::Kind::ComponentParameter, subject.namespace(), subject.name());
    if ctx.exists(&key) {
        let live = ctx.require::<ComponentParameter>(&key.namespace, &key.name)?;
        // One that the user made in advance is meant to be used; one of an earlier Component is about to go.
        if live.controller().is_some() && !live.is_terminating() {
            ctx.check_ownership(live, Some(&subject.object.as_owner()))?;
        }
        if ctx.set_owner(live, Some(subject.object)) && labels.iter().any(|(name, value)| live.label(name) != value) {
            ctx.patch(live, json!({"metadata": {"labels": labels}}), None);
        }
        return Ok(Some(live));
    }
    // An engine that has no parameters does not wake for every Parameter.
    let is_asked = subject.cluster.is_some_and(|it| it.annotation(annotation::INIT_PARAMETERS).is_some());
    let running = running_with(subject);
    let cluster = subject.cluster.filter(|_| running.is_none() && (is_asked || !catalog.is_empty()));
    let initial = cluster.map(|cluster| initial(ctx, cluster, member)).transpose()?.flatten();
    if catalog.is_empty() && initial.is_none() {
        return Ok(None);
    }
    let restore = |cluster| restored_parameters(ctx, cluster, subject.object, initial.as_ref());
    let restored = cluster.map(restore).transpose()?.flatten();
    let inherited = running
        .or_else(|| last_good_of_sibling(ctx, subject))
        .or(restored)
        .unwrap_or(ComponentParameterSpec { initial, ..Default::default() });
    let spec = ComponentParameterSpec {
        cluster_name: subject.object.label(label::INSTANCE).into(),
        component_name: subject.object.label(label::COMPONENT).into(),
        ..inherited
    };
    let object = ComponentParameter { metadata: subject.object.child(subject.name(), labels), spec, status: None };
    ctx.create(&object, None);
    Err(key.wait(Reason::Reconciling, "it is being created"))
}

/// What the pods have, if any has ever served, for a ComponentParameter that is new or was deleted.
fn running_with(subject: &Subject) -> Option<ComponentParameterSpec> {
    let copy = subject.set?.spec.last_good_parameters.clone();
    subject.has_members().then(|| copy.unwrap_or_default())
}

/// The last good settings, for the InstanceSet to keep.
pub fn copy(ctx: &Context, subject: &Subject) -> Option<ComponentParameterSpec> {
    let object = ctx.get::<ComponentParameter>(subject.namespace(), subject.name());
    let good = object?.status.as_ref().and_then(|status| status.applied.clone()).or_else(|| running_with(subject));
    good.filter(|good| !Choices::of(good).is_empty() && json!(good).to_string().len() <= MAX_COPY_BYTES)
}

/// A shard that is added has the settings of those that are there.
fn last_good_of_sibling(ctx: &Context, subject: &Subject) -> Option<ComponentParameterSpec> {
    let sharding = Some(subject.object.label(label::SHARDING)).filter(|name| !name.is_empty())?;
    let scope = index::cluster(subject.namespace(), subject.object.label(label::INSTANCE));
    let shards = ctx.list_specs::<Component>(scope).into_iter().filter(|it| it.label(label::SHARDING) == sharding);
    let objects = shards.filter_map(|shard| ctx.get::<ComponentParameter>(shard.namespace(), shard.name()));
    objects.filter_map(|object| object.status.as_ref()?.applied.clone()).next()
}

fn render(
    ctx: &Context,
    subject: &Subject,
    inputs: &Inputs,
    catalog: &Catalog,
    choices: &Choices,
    invalid: &dyn Fn(String) -> Wait,
) -> Result<AllMerged, Wait> {
    if catalog.is_empty() && !choices.is_empty() {
        let wait = subject
            .definition
            .key()
            .wait(Reason::MissingObject, "no ParametersDefinition names it, and it has settings");
        return Err(wait.with_remedy(format!("Install one, or delete the ComponentParameter {}.", subject.name())));
    }
    let mut all = AllMerged::new();
    for template in Template::all(subject).filter(|it| it.is_config && catalog.covers(it.name())) {
        let name = template.name();
        if template.is_given() {
            let message = format!("config {name} has its files from configs[].configMap, so it takes no parameters");
            if choices.is_empty() { continue } else { return Err(invalid(message)) }
        }
        let mut files = template.render(ctx, inputs, template.source(ctx, subject)?)?;
        let mut own_files = BTreeMap::new();
        if let Some(own) = choices.templates.get(name) {
            let rendered =
                template.render(ctx, inputs, users_template(ctx, subject, &own.namespace, &own.template_ref)?)?;
            own_files.clone_from(&rendered);
            match own.policy {
                Some(MergePolicy::Patch) => catalog.overlay(name, &mut files, rendered).map_err(invalid)?,
                _ => files.extend(rendered),
            }
        }
        let contents = choices.contents.iter().filter(|((template, _), _)| template == name);
        let contents = contents.map(|((_, file), content)| (file.clone(), content.clone()));
        own_files.extend(contents.clone());
        files.extend(contents);
        let has_action = files::action(subject, catalog, template).is_some();
        all.insert(name.into(), catalog.merge(name, files, &own_files, choices, has_action).map_err(invalid)?);
    }
    Ok(all)
}

/// Its text ends up in this namespace, so another's must allow that.
fn users_template<'a>(
    ctx: &Context<'a>,
    subject: &Subject,
    namespace: &str,
    name: &str,
) -> Result<&'a ConfigMap, Wait> {
    let own = subject.namespace();
    if namespace.is_empty() || namespace == own {
        return ctx.require(own, name);
    }
    let allowed = ctx.get::<ConfigMap>(namespace, name).filter(|it| accounts::allows(*it, own));
    allowed.ok_or_else(|| {
        accounts::not_allowed(&ashlar_kinds::Key::new(ashlar_kinds::Kind::ConfigMap, namespace, name), own)
    })
}

/// What the pods that have the new files say against them.
fn objection(workload: &InstanceSetStatus) -> Option<String> {
    let is_new = |pod: &str| workload.instance_status.iter().any(|it| it.pod_name == pod && it.up_to_date);
    let wait = workload.waits.iter().find(|wait| match wait.reason {
        Reason::CrashLooping | Reason::OutOfMemory => is_new(&wait.object.name),
        reason => reason == Reason::ParameterRejected,
    })?;
    Some(format!("{}: {}", wait.object, wait.message))
}

/// `is_applied` says whether the InstanceSet has the files that the course calls for.
pub fn report(ctx: &mut Context, subject: &Subject, course: Course, is_applied: bool) {
    use ParameterPhase::*;
    let object = course.object;
    let generation = course.object.metadata.generation;
    let old = object.status.clone().unwrap_or_default();
    let workload = subject.workload().filter(|_| is_applied);
    let has_arrived = workload.is_some_and(|it| it.instance_status.iter().all(|pod| pod.up_to_date && pod.available));
    let has_finished = old.applied.is_none() || (old.observed_generation, old.phase) == (generation, Some(Finished));
    let is_accepted = matches!(course.stage, Stage::Accepted);
    let (phase, message) = match course.stage {
        Stage::Invalid(fault) => (MergeFailed, fault),
        Stage::Rejected(cause) => (if course.is_stored { FailedAndPause } else { FailedAndRetry }, cause),
        _ if has_arrived || (is_accepted && has_finished) => (Finished, String::new()),
        _ => match workload.and_then(objection).filter(|_| !is_accepted && subject.has_members()) {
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
        configuration_status: course.templates.into_iter().map(progress).collect(),
        message,
        observed_generation: generation,
        phase: Some(phase),
    };
    ctx.report(object, object.status.as_ref(), &new, event.into_iter().collect());
}
