//! ParametersDefinitions, from the tables that each engine's `survey.py` makes of the engine's own list.

use serde_json::{Value, json};

/// A table's rows are a name or a pattern, the engines that have it, how a change takes effect, and its CUE.
/// `place` is the rest of the spec: the definition, the template, the file and its format.
pub fn definition(name: &str, table: &str, engine: &str, mut place: Value) -> String {
    let rows = table.lines().filter_map(|line| <[&str; 4]>::try_from(Vec::from_iter(line.split('\t'))).ok());
    let rows: Vec<_> = rows.filter(|[_, engines, ..]| engines.split(',').any(|it| it == engine)).collect();
    let field = |[name, _, _, rule]: &[&str; 4]| match name.starts_with('^') {
        true => format!("\t[=~#\"{name}\"#]: {rule}\n"),
        false => format!("\t\"{name}\"?: {rule}\n"),
    };
    let cue = format!("#Parameters: {{\n{}}}\n", rows.iter().map(field).collect::<String>());
    let names =
        |wanted: &str| Value::from_iter(rows.iter().filter(|[_, _, mode, _]| *mode == wanted).map(|[name, ..]| *name));
    place["parametersSchema"] = json!({"topLevelKey": "Parameters", "cue": cue});
    place["dynamicParameters"] = names("dynamic");
    place["immutableParameters"] = names("immutable");
    let definition = json!({
        "apiVersion": "parameters.kubeblocks.io/v1alpha1",
        "kind": "ParametersDefinition",
        "metadata": {"name": name},
        "spec": place,
    });
    format!("{definition:#}\n")
}
