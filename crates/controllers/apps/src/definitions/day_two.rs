//! Checking the definitions of parameters and of custom operations.

use ashlar_api::{
    ops_definition::{OpsAction, OpsDefinition, OpsDefinitionSpec},
    parameters::{CheckedPhase, CheckedStatus, ParamConfigRenderer, ParametersDefinition, ParametersDefinitionSpec},
};
use ashlar_config::Schema;
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{
    conditions::{Conditions, FIELDS_IGNORED},
    index,
};

use super::{Invalid, distinct, require, status};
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
    // Reading a schema is slow, and each of these is planned again whenever another changes.
    let is_proven = definition.status.as_ref().is_some_and(|status| {
        status.phase == Some(CheckedPhase::Available) && status.observed_generation == definition.metadata.generation
    });
    let verify = || parameters::schema(spec)?.iter().try_for_each(Schema::verify).map_err(|error| error.to_string());
    let mut verdict = if is_proven { Ok(()) } else { verify().map_err(Invalid::new) };
    // Without a componentDef it is one of 1.0, and a ParamConfigRenderer says the rest.
    if !spec.component_def.is_empty() {
        let subject = |it: &'_ ParametersDefinitionSpec| {
            [&it.component_def, &it.service_version, &it.template_name, &it.file_name].map(String::clone)
        };
        let mut all = ctx.list::<ParametersDefinition>(&index::cluster_wide()).into_iter();
        let first = all.find(|other| subject(&other.spec) == subject(spec)).map_or(definition.name(), AnyObject::name);
        let is_placed = !spec.template_name.is_empty() && !spec.file_name.is_empty();
        verdict = verdict
            .and(parameters::format(spec.file_format_config.as_ref()).map(drop).map_err(Invalid::new))
            .and(require(is_placed, || "it needs a templateName and a fileName".into()))
            .and(require(first == definition.name(), || format!("{first} defines the same file, and counts")));
    }
    report(ctx, definition, definition.status.as_ref(), verdict, ignored_fields(spec));
}

fn ignored_fields(spec: &ParametersDefinitionSpec) -> Vec<String> {
    let reload = spec.reload_action.clone().unwrap_or_default();
    let needs_sidecar = reload.tpl_script_trigger.is_some()
        || reload.unix_signal_trigger.is_some()
        || reload
            .shell_trigger
            .is_some_and(|it| it.batch_reload || it.script_config.is_some() || it.tools_setup.is_some());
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

pub fn ops_definition(ctx: &mut Context, definition: &OpsDefinition) {
    let verdict = check_operation(&definition.spec);
    ctx.report(definition, definition.status.as_ref(), &status(definition, verdict, String::new()), Vec::new());
}

fn check_operation(spec: &OpsDefinitionSpec) -> Result<(), Invalid> {
    require(!spec.actions.is_empty(), || "it has no actions".into())?;
    distinct("actions", spec.actions.iter().map(|action| &action.name))?;
    for schema in spec.parameters_schema.iter().flat_map(|schema| &schema.open_api) {
        Schema::from_open_api(schema)
            .and_then(|schema| schema.verify())
            .map_err(|error| Invalid::new(error.to_string()))?;
    }
    for rule in spec.pre_conditions.iter().flat_map(|it| &it.rule) {
        ashlar_config::check("of a precondition", &rule.expression).map_err(|error| Invalid::new(error.to_string()))?;
    }
    spec.actions.iter().try_for_each(|action| {
        let extractor = match action {
            OpsAction { workload: Some(it), .. } if !it.pod_spec.containers.is_empty() => {
                Some(&it.pod_info_extractor_name).filter(|name| !name.is_empty())
            }
            OpsAction { workload: None, exec: Some(it), .. } if !it.command.is_empty() => {
                Some(&it.pod_info_extractor_name)
            }
            _ => {
                return Err(Invalid::new(format!(
                    "action {} needs a workload or a command; resourceModifier is not supported",
                    action.name
                )));
            }
        };
        let is_known = extractor.is_none_or(|name| spec.pod_info_extractors.iter().any(|it| it.name == *name));
        require(is_known, || format!("action {} names an unknown podInfoExtractor", action.name))
    })
}
