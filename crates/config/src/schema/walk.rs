//! Evaluates a schema's rules within a budget, because references can be cyclic or multiply at each level.

use std::cell::Cell;
use std::cmp::Ordering::Equal;

use regex::{Regex, RegexBuilder};

use super::rule::{Atom, Field, Kind, Rule};
use super::{Cause, Result, Schema, unit};

const MAX_STEPS: usize = 1_000_000;
const MAX_NESTING: usize = 100;
const STEPS_PER_PATTERN: usize = 5000;
const MAX_PATTERN_BYTES: usize = 16 << 10;
const MAX_COMPILED_BYTES: usize = 1 << 20;

/// One traversal of a schema, with the steps that it has used.
pub struct Walk<'a> {
    pub schema: &'a Schema,
    steps: Cell<usize>,
    depth: Cell<usize>,
}

pub fn compile(pattern: &str) -> Result<Regex> {
    let invalid = |reason: &str| Cause::InvalidPattern { pattern: pattern.to_owned(), reason: reason.to_owned() };
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(invalid("it is too long"));
    }
    let built = RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build();
    built.map_err(|error| invalid(error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ")))
}

/// Returns text that every match of the pattern begins with. It may be empty.
fn literal_prefix(pattern: &str) -> String {
    let Some(anchored) = pattern.strip_prefix('^').filter(|_| !pattern.contains('|')) else { return String::new() };
    let words = anchored.split(r"\.").scan(true, |whole, word| {
        let plain = word.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).next()?;
        std::mem::replace(whole, *whole && plain == word).then_some(plain)
    });
    let mut start = words.collect::<Vec<_>>().join(".");
    // What follows may make the last character optional.
    start.pop();
    start
}

impl<'a> Walk<'a> {
    pub fn new(schema: &'a Schema) -> Self {
        Self { schema, steps: Cell::new(0), depth: Cell::new(0) }
    }

    /// Charges `cost`, and runs `work` one level deeper.
    pub fn step<T>(&self, cost: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.steps.set(self.steps.get() + cost);
        if self.steps.get() > MAX_STEPS || self.depth.get() > MAX_NESTING {
            return Err(Cause::TooManySteps);
        }
        self.depth.set(self.depth.get() + 1);
        let result = work();
        self.depth.set(self.depth.get() - 1);
        result
    }

    /// Returns the fields that a name refers to in `scope`. The slice is empty if the name is unknown.
    pub fn resolve(&self, scope: usize, name: &str) -> &'a [Field] {
        let groups = &self.schema.groups;
        let mut scopes = std::iter::successors(groups.get(scope), |group| groups.get(group.parent?));
        scopes.find_map(|group| group.definitions.get(name).or(group.fields.get(name))).map_or(&[], Vec::as_slice)
    }

    /// Returns the basic rules in `rule`, after expanding references, `&` and `|`.
    pub fn leaves(&self, rule: &'a Rule) -> Result<Vec<&'a Rule>> {
        let mut leaves = Vec::new();
        self.collect_leaves(rule, &mut leaves).map(|()| leaves)
    }

    fn collect_leaves(&self, rule: &'a Rule, leaves: &mut Vec<&'a Rule>) -> Result<()> {
        self.step(1, || match rule {
            Rule::All(rules) | Rule::Either(rules) => {
                rules.iter().try_for_each(|rule| self.collect_leaves(rule, leaves))
            }
            Rule::Reference(scope, name) => {
                self.resolve(*scope, name).iter().try_for_each(|field| self.collect_leaves(&field.rule, leaves))
            }
            leaf => {
                leaves.push(leaf);
                Ok(())
            }
        })
    }

    /// Whether the field is a parameter. A struct is not a parameter; only its fields are.
    pub fn takes_value(&self, field: &'a Field) -> Result<bool> {
        Ok(self.leaves(&field.rule)?.iter().any(|leaf| !matches!(leaf, Rule::Group(_))))
    }

    /// The declarations of a key, all of which a value must satisfy.
    pub fn find(&self, rule: &'a Rule, key: &str) -> Result<Vec<&'a Field>> {
        self.step(1, || {
            let mut found = Vec::new();
            match rule {
                Rule::All(rules) => {
                    for rule in rules {
                        found.extend(self.find(rule, key)?);
                    }
                }
                Rule::Either(rules) => {
                    for rule in rules {
                        found = self.find(rule, key)?;
                        if !found.is_empty() {
                            break;
                        }
                    }
                }
                Rule::Reference(scope, name) => {
                    for field in self.resolve(*scope, name) {
                        found.extend(self.find(&field.rule, key)?);
                    }
                }
                Rule::Group(index) => found = self.step(key.len(), || self.find_in(*index, key))?,
                _ => {}
            }
            Ok(found)
        })
    }

    fn find_in(&self, index: usize, key: &str) -> Result<Vec<&'a Field>> {
        let group = &self.schema.groups[index];
        let mut found = Vec::new();
        let labelled = |name: &str, by_pattern: bool| -> Result<Vec<&'a Field>> {
            let mut fields: Vec<_> = group.fields.get(name).into_iter().flatten().collect();
            for (label, field) in group.patterns.iter().filter(|_| by_pattern) {
                if self.allows(label, &Atom::Text(name.to_owned()))? {
                    fields.push(field);
                }
            }
            Ok(fields)
        };
        for (count, (at, _)) in key.match_indices('.').enumerate() {
            for field in labelled(&key[..at], count == 0)? {
                found.extend(self.find(&field.rule, &key[at + 1..])?);
            }
        }
        // A pattern label applies to this struct's own names, and not to a key that was found in a nested struct.
        for field in labelled(key, found.is_empty())? {
            if self.takes_value(field)? {
                found.push(field);
            }
        }
        Ok(found)
    }

    pub fn all_allow(&self, rules: impl IntoIterator<Item = &'a Rule>, value: &Atom) -> Result<bool> {
        for rule in rules {
            if !self.allows(rule, value)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn allows(&self, rule: &'a Rule, value: &Atom) -> Result<bool> {
        let size = if let Atom::Text(text) = value { text.len() } else { 0 };
        self.step(1 + size / 256, || {
            Ok(match (rule, value) {
                (Rule::Any, _)
                | (Rule::Kind(Kind::Integer | Kind::Number), Atom::Integer(_))
                | (Rule::Kind(Kind::Number), Atom::Float(_))
                | (Rule::Kind(Kind::Bool), Atom::Bool(_))
                | (Rule::Kind(Kind::Text), Atom::Text(_)) => true,
                (Rule::Is(Atom::Integer(_)), Atom::Float(_)) => false,
                (Rule::Is(wanted), _) => value.compare(wanted) == Some(Equal),
                (Rule::IsNot(Atom::Null), _) => true,
                (Rule::IsNot(unwanted), _) => value.compare(unwanted).is_some_and(|order| order != Equal),
                (Rule::Bound { side, inclusive, limit }, _) => {
                    value.compare(limit).is_some_and(|order| order == *side || *inclusive && order == Equal)
                }
                // An engine's schema has a hundred patterns for names. The prefix avoids compiling most of them.
                (Rule::Matches { pattern, wanted }, Atom::Text(text))
                    if !text.starts_with(&literal_prefix(pattern)) =>
                {
                    !wanted
                }
                (Rule::Matches { pattern, wanted }, Atom::Text(text)) => {
                    self.step(STEPS_PER_PATTERN + size * 16, || Ok(compile(pattern)?.is_match(text) == *wanted))?
                }
                (Rule::Length { least, most }, Atom::Text(text)) => {
                    (*least..=*most).contains(&(text.chars().count() as u64))
                }
                (Rule::All(rules), _) => self.all_allow(rules, value)?,
                (Rule::Either(rules), _) => any(rules.iter().map(|rule| self.allows(rule, value)))?,
                (Rule::Reference(scope, name), _) => {
                    self.all_allow(self.resolve(*scope, name).iter().map(|field| &field.rule), value)?
                }
                (Rule::List(first, rest), Atom::Text(text)) => {
                    let mut rules = first.iter().chain(rest.as_deref().into_iter().cycle());
                    let mut count = 0;
                    for item in text.split(',').filter(|_| !text.is_empty()) {
                        let Some(rule) = rules.next() else { return Ok(false) };
                        if !any(unit::readings(item.trim(), None).iter().map(|(item, _)| self.allows(rule, item)))? {
                            return Ok(false);
                        }
                        count += 1;
                    }
                    count >= first.len()
                }
                _ => false,
            })
        })
    }
}

fn any(mut results: impl Iterator<Item = Result<bool>>) -> Result<bool> {
    results.find(|result| *result != Ok(false)).unwrap_or(Ok(false))
}

#[cfg(test)]
mod tests {
    use super::literal_prefix;

    #[test]
    fn the_literal_prefix_of_a_pattern_excludes_no_match() {
        for (pattern, start) in [
            (r"^listeners\.tcp\.[a-z]+$", "listeners.tcp"),
            (r"^a\.[a-z]+\.tail$", "a"),
            (r"^colou?r$", "colo"),
            (r"^a\.?b", "a"),
            (r"^on|off$", ""),
            (r"^(?i)on$", ""),
            ("anywhere", ""),
        ] {
            assert_eq!(literal_prefix(pattern), start, "{pattern}");
        }
    }
}
