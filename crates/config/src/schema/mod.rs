//! Which parameters a file has and which values they take, from CUE or from OpenAPI.

mod cue;
mod describe;
mod error;
mod open_api;
mod recent;
mod rule;
mod token;
mod unit;
mod walk;

use crate::format::{MAX_KEY_BYTES, Setting};
use crate::message::truncate;
use error::Cause;
pub use error::SchemaError;
use rule::{Group, Rule};
use walk::Walk;

type Result<T, E = Cause> = std::result::Result<T, E>;

const MAX_DEPTH: usize = 32;
const MAX_PATTERNS: usize = 500;

/// The parameters of a configuration file or an operation, and the values that each allows.
#[derive(Clone, Debug)]
pub struct Schema {
    /// Every struct. Rules refer to them by index.
    groups: Vec<Group>,
    root: Rule,
    /// Every regular expression, with its location in the schema.
    patterns: std::collections::BTreeMap<String, String>,
}

impl Schema {
    /// Reads the part of CUE that add-ons use. `top_level_key` names the definition that holds the parameters; without
    /// it they are in `configuration`, under a top-level pattern label, in the first definition, or at the top level.
    pub fn from_cue(source: &str, top_level_key: &str) -> Result<Self, SchemaError> {
        recent::get_or_parse(source, top_level_key, || Ok(cue::parse(source, top_level_key)?))
    }

    /// Reads an OpenAPI v3 schema. Arrays are given as text with commas.
    pub fn from_open_api(schema: &serde_json::Value) -> Result<Self, SchemaError> {
        Ok(open_api::convert(schema)?)
    }

    /// Compiles every regular expression, which is too slow to do each time a schema is read.
    pub fn verify(&self) -> Result<(), SchemaError> {
        if self.patterns.len() > MAX_PATTERNS {
            return Err(Cause::TooManyPatterns.into());
        }
        for (pattern, location) in &self.patterns {
            walk::compile(pattern).map_err(|cause| cause.at(location.clone()))?;
        }
        Ok(())
    }

    /// Whether the key is declared, by name or by a pattern label.
    pub fn knows(&self, key: &str) -> bool {
        key.len() <= MAX_KEY_BYTES && Walk::new(self).find(&self.root, key).is_ok_and(|fields| !fields.is_empty())
    }

    /// Checks a value as a user typed it, and finds its type.
    pub fn check(&self, key: &str, value: &str) -> Result<Setting, SchemaError> {
        let walk = Walk::new(self);
        let cannot_check = |cause| Cause::CannotCheck { key: key.to_owned(), cause: Box::new(cause) };
        let fields =
            if key.len() > MAX_KEY_BYTES { Vec::new() } else { walk.find(&self.root, key).map_err(cannot_check)? };
        if fields.is_empty() {
            let nearest = Walk::new(self).nearest(key);
            return Err(Cause::UnknownParameter { key: key.to_owned(), nearest }.into());
        }
        let unit = fields.iter().find_map(|field| field.unit.as_ref());
        let rules = || fields.iter().map(|field| &field.rule);
        for (reading, typed) in unit::readings(value, unit) {
            if walk.all_allow(rules(), &reading).map_err(cannot_check)? {
                return Ok(Setting { text: value.to_owned(), typed });
            }
        }
        let allowed = truncate(&Walk::new(self).describe_all(rules()).map_err(cannot_check)?, 150);
        let unit = unit.map(|unit| format!(" ({unit})")).unwrap_or_default();
        Err(Cause::InvalidValue { key: key.to_owned(), value: value.to_owned(), allowed: allowed + &unit }.into())
    }
}
