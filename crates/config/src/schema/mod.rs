//! Which parameters a file has and which values they take, from CUE or from OpenAPI.

mod cue;
mod describe;
mod open_api;
mod rule;
mod token;
mod unit;
mod walk;

use crate::format::{MAX_KEY_BYTES, Setting};
use crate::message::{brief, clip, quote_key, quote_value};
use rule::{Group, Rule};
use walk::Walk;

type Result<T> = std::result::Result<T, String>;

const MAX_DEPTH: usize = 32;
const MAX_PATTERNS: usize = 500;

#[derive(Clone, Debug)]
pub struct Schema {
    /// Every struct. Rules refer to them by index.
    groups: Vec<Group>,
    root: Rule,
    /// Every regular expression, with where it stands.
    patterns: std::collections::BTreeMap<String, String>,
}

impl Schema {
    /// Reads the part of CUE that add-ons use. `top_level_key` names the definition that holds the parameters; without
    /// it they are in `configuration`, under a top-level pattern label, in the first definition, or at the top level.
    pub fn from_cue(source: &str, top_level_key: &str) -> Result<Self> {
        cue::parse(source, top_level_key).map_err(brief)
    }

    /// Reads an OpenAPI v3 schema. Arrays are given as text with commas.
    pub fn from_open_api(schema: &serde_json::Value) -> Result<Self> {
        open_api::convert(schema).map_err(brief)
    }

    /// Compiles every regular expression, which is too slow to do each time a schema is read.
    pub fn verify(&self) -> Result<()> {
        if self.patterns.len() > MAX_PATTERNS {
            return Err(format!("the schema has more than {MAX_PATTERNS} different regular expressions"));
        }
        let compile = |(pattern, place): (&String, _)| walk::compile(pattern).map_err(|why| format!("{place}: {why}"));
        self.patterns.iter().try_for_each(|entry| compile(entry).map(drop)).map_err(brief)
    }

    /// Whether the key is declared, by name or by a pattern label.
    pub fn knows(&self, key: &str) -> bool {
        key.len() <= MAX_KEY_BYTES && Walk::new(self).find(&self.root, key).is_ok_and(|fields| !fields.is_empty())
    }

    /// Checks a value as a user typed it, and finds its type.
    pub fn check(&self, key: &str, value: &str) -> Result<Setting> {
        self.judge(key, value).map_err(|cause| brief(format!("parameter {}{cause}", quote_key(key))))
    }

    fn judge(&self, key: &str, value: &str) -> Result<Setting> {
        let walk = Walk::new(self);
        let broken = |cause| format!(" cannot be checked: {cause}");
        let fields = if key.len() > MAX_KEY_BYTES { Vec::new() } else { walk.find(&self.root, key).map_err(broken)? };
        if fields.is_empty() {
            let hint = Walk::new(self).nearest(key).map(|name| format!("; did you mean {}?", quote_key(&name)));
            return Err(format!(" is not known{}", hint.unwrap_or_default()));
        }
        let unit = fields.iter().find_map(|field| field.unit.as_ref());
        let rules = || fields.iter().map(|field| &field.rule);
        for (reading, typed) in unit::readings(value, unit) {
            if walk.all_admit(rules(), &reading).map_err(broken)? {
                return Ok(Setting { text: value.to_owned(), typed });
            }
        }
        let allowed = clip(&Walk::new(self).describe_all(rules()).map_err(broken)?, 150);
        let unit = unit.map(|unit| format!(" ({unit})")).unwrap_or_default();
        Err(format!(" cannot be {}; it must be {allowed}{unit}", quote_value(value)))
    }
}
