//! Validation of OpsDefinitions, which define custom operations.

use ashlar_api::ops_definition::{OpsAction, OpsDefinition, OpsDefinitionSpec};
use ashlar_config::Schema;
use ashlar_runtime::Context;

use super::{Invalid, distinct, require, status};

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
    for rule in spec.pre_conditions.iter().flat_map(|condition| &condition.rule) {
        ashlar_config::check("of a precondition", &rule.expression).map_err(|error| Invalid::new(error.to_string()))?;
    }
    spec.actions.iter().try_for_each(|action| {
        let extractor = match action {
            OpsAction { workload: Some(workload), .. } if !workload.pod_spec.containers.is_empty() => {
                Some(&workload.pod_info_extractor_name).filter(|name| !name.is_empty())
            }
            OpsAction { workload: None, exec: Some(exec), .. } if !exec.command.is_empty() => {
                Some(&exec.pod_info_extractor_name)
            }
            _ => {
                return Err(Invalid::new(format!(
                    "action {} needs a workload or a command; resourceModifier is not supported",
                    action.name
                )));
            }
        };
        let is_known = extractor.is_none_or(|name| spec.pod_info_extractors.iter().any(|known| known.name == *name));
        require(is_known, || format!("action {} names an unknown podInfoExtractor", action.name))
    })
}
