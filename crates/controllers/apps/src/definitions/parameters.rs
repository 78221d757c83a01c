//! Validation of ParametersDefinitions and ParamConfigRenderers.

use ashlar_api::parameters::{
    CheckedPhase, CheckedStatus, ParamConfigRenderer, ParametersDefinition, ParametersDefinitionSpec,
};
use ashlar_config::Schema;
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{
    conditions::{Conditions, FIELDS_IGNORED},
    index,
};

use super::{Invalid, require};
use crate::parameters;

fn report(
    ctx: &mut Context,
    object: &dyn AnyObject,
    old: Option<&CheckedStatus>,
    verdict: Result<(), Invalid>,
    ignored: Vec<String>,
) {
    let mut conditions = Conditions::new(ctx, object, old.map_or(&[], |old| &old.conditions));
    conditions.set_list(FIELDS_IGNORED, ignored);
    let new = CheckedStatus {
        conditions: conditions.list,
        phase: Some(if verdict.is_ok() { CheckedPhase::Available } else { CheckedPhase::Unavailable }),
        message: verdict.err().map(String::from).unwrap_or_default(),
        observed_generation: object.metadata().generation,
    };
    ctx.report(object, old, &new, Vec::new());
}

pub fn parameters_definition(ctx: &mut Context, definition: &ParametersDefinition) {
    let spec = &definition.spec;
    // Parsing a schema is slow, and every ParametersDefinition is reconciled again whenever another changes.
    let is_verified = definition.status.as_ref().is_some_and(|status| {
        status.phase == Some(CheckedPhase::Available) && status.observed_generation == definition.metadata.generation
    });
    let verify = || parameters::schema(spec)?.iter().try_for_each(Schema::verify);
    let mut verdict = if is_verified { Ok(()) } else { verify().map_err(|error| Invalid::new(error.to_string())) };
    // A definition in the form of KubeBlocks 1.0 has no componentDef, and leaves the rest to a ParamConfigRenderer.
    if !spec.component_def.is_empty() {
        let file_of = |spec: &'_ ParametersDefinitionSpec| {
            [&spec.component_def, &spec.service_version, &spec.template_name, &spec.file_name].map(String::clone)
        };
        let mut all = ctx.list::<ParametersDefinition>(&index::cluster_wide()).into_iter();
        let first = all.find(|other| file_of(&other.spec) == file_of(spec)).map_or(definition.name(), AnyObject::name);
        let names_file = !spec.template_name.is_empty() && !spec.file_name.is_empty();
        verdict = verdict
            .and(
                parameters::format(spec.file_format_config.as_ref())
                    .map(drop)
                    .map_err(|error| Invalid::new(error.to_string())),
            )
            .and(require(names_file, || "it needs a templateName and a fileName".into()))
            .and(require(first == definition.name(), || format!("{first} defines the same file, and counts")));
    }
    report(ctx, definition, definition.status.as_ref(), verdict, ignored_fields(spec));
}

fn ignored_fields(spec: &ParametersDefinitionSpec) -> Vec<String> {
    let reload = spec.reload_action.clone().unwrap_or_default();
    let needs_sidecar = reload.tpl_script_trigger.is_some()
        || reload.unix_signal_trigger.is_some()
        || reload.shell_trigger.is_some_and(|trigger| {
            trigger.batch_reload || trigger.script_config.is_some() || trigger.tools_setup.is_some()
        });
    let fields = [
        (needs_sidecar, "reloadAction: not run; without a reconfigure action, changes restart the pods"),
        (!spec.downward_actions.is_empty(), "downwardAPIChangeTriggeredActions: not acted on"),
        (spec.deleted_policy.is_some(), "deletedPolicy: not acted on"),
    ];
    fields.into_iter().filter(|(is_set, _)| *is_set).map(|(_, text)| text.into()).collect()
}

pub fn renderer(ctx: &mut Context, renderer: &ParamConfigRenderer) {
    let spec = &renderer.spec;
    let formats = spec.configs.iter().try_for_each(|file| {
        parameters::format(file.file_format_config.as_ref())
            .map(drop)
            .map_err(|fault| Invalid::new(format!("{}: {fault}", file.name)))
    });
    let definitions = spec.parameters_defs.iter().try_for_each(|name| {
        require(ctx.exists(&Key::new(Kind::ParametersDefinition, "", name)), || {
            format!("there is no ParametersDefinition {name}")
        })
    });
    report(ctx, renderer, renderer.status.as_ref(), formats.and(definitions), Vec::new());
}
