//! Describes the allowed values and suggests names, for the error about a rejected parameter.

use std::cmp::Ordering::Greater;

use super::Result;
use super::rule::{Atom, Kind, Rule};
use super::walk::Walk;
use crate::message::{MAX_CAUSE_CHARS, quote_value, truncate};

/// Deeper names are not suggested, as a struct may contain itself.
const MAX_SUGGESTED_DEPTH: usize = 6;

impl std::fmt::Display for Atom {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Integer(number) => write!(f, "{number}"),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Text(text) => f.write_str(&quote_value(text)),
            Self::Null => f.write_str("null"),
        }
    }
}

impl<'a> Walk<'a> {
    pub fn describe_all(&self, rules: impl Iterator<Item = &'a Rule> + Clone) -> Result<String> {
        // A specific value says more than its type, so the type is left out.
        let has_choice = rules.clone().any(|rule| matches!(rule, Rule::Is(_)));
        let informative = rules.filter(|rule| !matches!((rule, has_choice), (Rule::Any, _) | (Rule::Kind(_), true)));
        self.join(informative, ", ")
    }

    fn join(&self, rules: impl Iterator<Item = &'a Rule>, separator: &str) -> Result<String> {
        let mut parts = Vec::new();
        for rule in rules.take(MAX_CAUSE_CHARS / 4) {
            let part = self.step(10, || self.describe(rule))?;
            if !parts.contains(&part) {
                parts.push(part);
            }
        }
        Ok(truncate(&parts.join(separator), MAX_CAUSE_CHARS))
    }

    fn describe(&self, rule: &'a Rule) -> Result<String> {
        Ok(match rule {
            Rule::Any => "anything".into(),
            Rule::Kind(Kind::Integer) => "an integer".into(),
            Rule::Kind(Kind::Number) => "a number".into(),
            Rule::Kind(Kind::Bool) => "true or false".into(),
            Rule::Kind(Kind::Text) => "text".into(),
            Rule::Is(value) => value.to_string(),
            Rule::IsNot(value) => format!("not {value}"),
            Rule::Bound { side: Greater, inclusive, limit } => {
                format!("{} {limit}", if *inclusive { "at least" } else { "above" })
            }
            Rule::Bound { inclusive, limit, .. } => format!("{} {limit}", if *inclusive { "at most" } else { "below" }),
            Rule::Matches { pattern, wanted } => {
                format!("{}matching `{}`", if *wanted { "" } else { "not " }, truncate(pattern, 100))
            }
            Rule::Length { least, most: u64::MAX } => format!("of at least {least} characters"),
            Rule::Length { least, most } => format!("of {least} to {most} characters"),
            Rule::All(rules) => self.describe_all(rules.iter())?,
            Rule::Either(rules) => {
                // A default is one more alternative, but usually the first alternative allows it already.
                let adds_values = |(index, rule): &(usize, &Rule)| match rule {
                    Rule::Is(value) if *index > 0 => self.allows(&rules[0], value) != Ok(true),
                    _ => true,
                };
                self.join(rules.iter().enumerate().filter(adds_values).map(|(_, rule)| rule), " or ")?
            }
            Rule::List(first, rest) => {
                format!("a list with commas ({})", self.join(first.iter().chain(rest.as_deref()), "; ")?)
            }
            Rule::Group(_) => "a group of parameters".into(),
            Rule::Reference(scope, name) => {
                self.describe_all(self.resolve(*scope, name).iter().map(|field| &field.rule))?
            }
        })
    }

    /// The declared name that is most like `key`, if any is close.
    pub fn nearest(&self, key: &str) -> Option<String> {
        let key = truncate(key, 128).to_lowercase();
        let mut best = (0.5, None);
        // If the budget runs out, the best match so far is used.
        _ = self.names(&self.schema.root, "", &key, MAX_SUGGESTED_DEPTH, &mut |name| {
            let similarity = strsim::normalized_damerau_levenshtein(&key, &truncate(name, 128).to_lowercase());
            if similarity > best.0 {
                best = (similarity, Some(name.to_owned()));
            }
        });
        best.1
    }

    fn names(&self, rule: &'a Rule, prefix: &str, key: &str, depth: usize, visit: &mut dyn FnMut(&str)) -> Result<()> {
        for leaf in self.leaves(rule)? {
            let (Rule::Group(index), Some(depth)) = (leaf, depth.checked_sub(1)) else { continue };
            let group = &self.schema.groups[*index];
            for (name, field) in group.fields.iter().flat_map(|(name, all)| all.iter().map(move |field| (name, field)))
            {
                let name = format!("{prefix}{name}");
                if self.step(20 + name.len(), || self.takes_value(field))? {
                    visit(&name);
                }
                self.names(&field.rule, &format!("{name}."), key, depth, visit)?;
            }
            // A pattern label has no name of its own, so the matching part of the user's key is used.
            if let Some(own) = key.split('.').nth(prefix.matches('.').count()) {
                for (_, field) in &group.patterns {
                    self.names(&field.rule, &format!("{prefix}{own}."), key, depth, visit)?;
                }
            }
        }
        Ok(())
    }
}
