//! The rules that both CUE and OpenAPI schemas are converted to.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::unit::Unit;

/// A constraint on a value.
#[derive(Clone, Debug)]
pub enum Rule {
    Any,
    Kind(Kind),
    Is(Atom),
    IsNot(Atom),
    /// The value lies on this side of the limit, or on it if `inclusive`.
    Bound {
        side: Ordering,
        inclusive: bool,
        limit: Atom,
    },
    Matches {
        pattern: String,
        wanted: bool,
    },
    Length {
        least: u64,
        most: u64,
    },
    All(Vec<Rule>),
    Either(Vec<Rule>),
    /// A list: the rules for its first items, and the rule for any further items.
    List(Vec<Rule>, Option<Box<Rule>>),
    /// A struct, by its index in the schema's groups.
    Group(usize),
    /// A reference: the index of the group in which it occurs, and the name.
    Reference(usize, String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Integer,
    Number,
    Bool,
    Text,
}

/// A scalar value.
#[derive(Clone, Debug, PartialEq)]
pub enum Atom {
    Integer(i128),
    Float(f64),
    Bool(bool),
    Text(String),
    Null,
}

#[derive(Clone, Debug)]
pub struct Field {
    pub rule: Rule,
    pub unit: Option<Unit>,
}

/// A CUE struct or an OpenAPI object.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub parent: Option<usize>,
    /// A name may be declared several times. A value must satisfy every declaration.
    pub fields: BTreeMap<String, Vec<Field>>,
    /// Definitions and hidden fields, which are not parameters.
    pub definitions: BTreeMap<String, Vec<Field>>,
    /// Pattern labels: a rule for names, and the field that applies to the names that match.
    pub patterns: Vec<(Rule, Field)>,
}

impl Atom {
    /// Parses a finite decimal number. Rust's own parser would also accept `inf` and `NaN`.
    pub fn number(text: &str) -> Option<Self> {
        let float = || text.parse().ok().filter(|number: &f64| number.is_finite()).map(Self::Float);
        text.parse().ok().map(Self::Integer).or_else(float)
    }

    pub fn float(&self) -> Option<f64> {
        match self {
            Self::Integer(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            _ => None,
        }
    }

    /// Returns `None` for values of different types.
    pub fn compare(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Some(a.cmp(b)),
            (Self::Bool(a), Self::Bool(b)) => Some(a.cmp(b)),
            (Self::Text(a), Self::Text(b)) => Some(a.cmp(b)),
            _ => self.float()?.partial_cmp(&other.float()?),
        }
    }
}
