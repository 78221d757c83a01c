//! ParametersDefinitions, from the `parameters.tsv` that an engine's `list_parameters.py` writes.
//!
//! A row of that table has four columns: a parameter's name or a pattern of names, the series that have it (joined by
//! commas), how a change takes effect (`dynamic`, `static` or `immutable`), and its values in CUE.

use ashlar_api::parameters::{
    FileFormat, FormatConfig, ParametersDefinition, ParametersDefinitionSpec, ParametersSchema,
};

/// Completes `file`, which names the definitions, the template, the file and its format, with the rows of one series.
pub fn parameters_definition(
    name: &str,
    table: &str,
    series: &str,
    file: ParametersDefinitionSpec,
) -> ParametersDefinition {
    let mut spec = file;
    let mut cue = String::from("#Parameters: {\n");
    for line in table.lines() {
        let [parameter, owners, effect, rule] = Vec::from_iter(line.split('\t'))[..] else { continue };
        if !owners.split(',').any(|owner| owner == series) {
            continue;
        }
        if parameter.starts_with('^') {
            cue += &format!("\t[=~#\"{parameter}\"#]: {rule}\n");
        } else {
            cue += &format!("\t\"{parameter}\"?: {rule}\n");
        }
        match effect {
            "dynamic" => spec.dynamic_parameters.push(parameter.into()),
            "immutable" => spec.immutable_parameters.push(parameter.into()),
            _ => {}
        }
    }
    cue += "}\n";
    spec.parameters_schema = Some(ParametersSchema { top_level_key: "Parameters".into(), cue, open_api: None });
    ParametersDefinition::new(name, spec)
}

/// A file format that has no options.
pub fn file_format(format: FileFormat) -> FormatConfig {
    FormatConfig { format, ini_config: None }
}
