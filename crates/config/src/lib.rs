//! Configuration files: the Go templates that make them, the formats they are edited in, and the schemas of their
//! parameters.
//!
//! Templates are `text/template` with the pure part of Sprig and KubeBlocks' own functions. Every result depends on
//! the input alone, and its cost is bounded. `docs/definitions.md` lists the functions and the limits.

mod format;
mod functions;
mod limits;
mod message;
mod program;
pub mod quantity;
mod recent;
mod schema;
mod value;

use std::collections::BTreeMap;
use std::sync::Arc;

use gotmpl::{MissingKey, Template, ToValue, Value};

pub use format::{Format, FormatError, Scalar, Setting, redis_words};
pub use schema::{Schema, SchemaError};

use limits::{Budget, MAX_BYTES, Output};
use message::{MAX_CAUSE_CHARS, describe_gotmpl_error};
use program::{LineError, Program};

/// Why a template was refused or could not be rendered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("template {location}: {cause}")]
pub struct TemplateError {
    location: String,
    cause: String,
}

impl TemplateError {
    fn new(name: &str, LineError { line, cause }: LineError) -> Self {
        let location = if line == 0 { name.to_owned() } else { format!("{name}, line {line}") };
        Self { location, cause: cause.chars().take(MAX_CAUSE_CHARS).collect() }
    }
}

/// Renders `source` with `vars` as its data. A missing var is an error. `name` appears in errors only.
pub fn render(name: &str, source: &str, vars: &BTreeMap<String, String>) -> Result<String, TemplateError> {
    recent::get_or_render(source, vars, || render_with(name, source, || vars.to_value()))
}

/// Like [`render`], with any JSON as data. Whole numbers are integers.
pub fn render_objects(name: &str, source: &str, data: &serde_json::Value) -> Result<String, TemplateError> {
    render_with(name, source, || value::from_object(data))
}

fn render_with(name: &str, source: &str, data: impl FnOnce() -> Value) -> Result<String, TemplateError> {
    // Most files are plain text.
    if source.len() <= MAX_BYTES && !source.contains("{{") {
        return Ok(source.to_owned());
    }
    Program::compile(source).and_then(|program| run(program, &data())).map_err(|error| TemplateError::new(name, error))
}

/// Finds the errors that do not depend on the data: syntax, and unknown functions, variables and templates.
pub fn check(name: &str, source: &str) -> Result<(), TemplateError> {
    Program::compile(source).map(drop).map_err(|error| TemplateError::new(name, error))
}

fn run(program: Program, data: &Value) -> Result<String, LineError> {
    let budget = Arc::new(Budget::default());
    let mut template = Template::new("").missing_key(MissingKey::Error);
    for (name, function) in program.functions {
        let budget = budget.clone();
        let label = name.clone();
        template = template.func(&name, move |args| {
            functions::call(function, args, &budget).map_err(|cause| execution_error(format!("{label}: {cause}")))
        });
    }
    let step_budget = budget.clone();
    template = template.func(program::STEP, move |args| {
        let number = |index| args.get(index).map_or(0, value::to_int) as usize;
        step_budget.step(number(0), number(1)).map(|()| "".into()).map_err(execution_error)
    });
    template = template.func(program::SHOW, |args| {
        Ok(match args.first() {
            None | Some(Value::Nil) => Value::Nil,
            Some(printed) => value::show(printed).into(),
        })
    });

    // The main template's name is longer than any that the source defines, so it cannot clash.
    let main = "<".repeat(program.defined.keys().map(String::len).max().unwrap_or(0) + 1);
    for (name, tree) in program.defined {
        template = template.add_parse_tree(&name, tree);
    }
    let mut output = Output::default();
    match template.add_parse_tree(&main, program.main).execute_template_fmt(&mut output, &main, data) {
        Ok(()) => Ok(output.0),
        Err(error) => Err(LineError { line: budget.line(), cause: describe_gotmpl_error(error) }),
    }
}

fn execution_error(cause: impl ToString) -> gotmpl::TemplateError {
    gotmpl::TemplateError::Exec(cause.to_string())
}
