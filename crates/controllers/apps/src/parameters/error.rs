//! Why parameters are rejected.

use ashlar_api::Wait;
use ashlar_config::{FormatError, SchemaError};

/// Why a parameter, or the definition of a file with parameters, is not valid. The message is shown in a status.
#[derive(Debug, thiserror::Error)]
pub enum ParameterError {
    #[error("{0}")]
    MissingDefinition(Box<Wait>),
    #[error("no ParametersDefinition names {definition}, so it has no parameters")]
    NoParameters { definition: String },
    #[error("no ParametersDefinition covers a template named {0}")]
    UnknownTemplate(String),
    #[error("no ParametersDefinition covers the file {file} of {template}")]
    UnknownFile { template: String, file: String },
    #[error("it has no fileFormatConfig")]
    NoFormat,
    #[error("the format hcl is not supported")]
    Hcl,
    #[error("{file} has no sections")]
    NoSections { file: String },
    #[error("ParametersDefinition {definition}: {error}")]
    InvalidSchema { definition: String, error: SchemaError },
    #[error("{0} is immutable: it can be chosen only when the Cluster is created")]
    Immutable(String),
    /// The schema rejects a value.
    #[error(transparent)]
    Value(#[from] SchemaError),
    /// A file cannot be read, or its format cannot hold a setting.
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("{file}: {error}")]
    InFile { file: String, error: Box<ParameterError> },
}

impl ParameterError {
    pub(crate) fn in_file(file: &str, error: impl Into<Self>) -> Self {
        Self::InFile { file: file.into(), error: Box::new(error.into()) }
    }
}
