//! Parses the subset of CUE that add-ons use: constraints on single values, without any computation.

use std::cmp::Ordering::{Greater, Less};
use std::collections::BTreeMap;

use super::rule::{Atom, Field, Group, Kind, Rule};
use super::token::{self, Token, Token::*};
use super::unit::Unit;
use super::{Cause, MAX_DEPTH, Result, Schema, Walk};
use crate::limits::MAX_BYTES;

#[derive(Default)]
struct Parser<'a> {
    tokens: Vec<(Token<'a>, usize)>,
    at: usize,
    depth: usize,
    groups: Vec<Group>,
    patterns: BTreeMap<String, String>,
    /// The scope, name and line of each reference. They are resolved last, since a use may precede its declaration.
    references: Vec<(usize, &'a str, usize)>,
    first_definition: Option<&'a str>,
}

pub fn parse(source: &str, top_level_key: &str) -> Result<Schema> {
    if source.len() > MAX_BYTES {
        return Err(Cause::TooLarge);
    }
    let mut parser = Parser { tokens: token::split(source)?, ..Parser::default() };
    let whole = parser.group(None, |parser, index| parser.declarations(index, &End));
    let whole = whole.map_err(|cause| cause.at_line(parser.line()))?;
    let top = &parser.groups[0];
    let named = |name: &str| Rule::Reference(0, name.to_owned());
    let definition = format!("#{}", top_level_key.trim_start_matches('#'));
    let root = match top_level_key {
        "" if top.fields.contains_key("configuration") => named("configuration"),
        "" => top
            .patterns
            .first()
            .map(|(_, field)| field.rule.clone())
            .or(parser.first_definition.map(named))
            .unwrap_or(whole),
        _ if top.definitions.contains_key(&definition) => named(&definition),
        _ => return Err(Cause::UndefinedTopLevelKey(definition)),
    };
    let schema = Schema { groups: parser.groups, root, patterns: parser.patterns };
    let walk = Walk::new(&schema);
    for (scope, name, line) in parser.references {
        let fields = walk.resolve(scope, name);
        if fields.is_empty() {
            return Err(Cause::UndefinedReference(name.to_owned()).at_line(line));
        }
        for field in fields {
            walk.leaves(&field.rule).map_err(|cause| cause.at_line(line))?;
        }
    }
    Ok(schema)
}

fn unsupported<T>(construct: &'static str) -> Result<T> {
    Err(Cause::UnsupportedConstruct(construct))
}

fn combine(mut rules: Vec<Rule>, make: fn(Vec<Rule>) -> Rule) -> Rule {
    if rules.len() == 1 { rules.remove(0) } else { make(rules) }
}

impl<'a> Parser<'a> {
    fn peek(&self, ahead: usize) -> &Token<'a> {
        self.tokens.get(self.at + ahead).map_or(&End, |(token, _)| token)
    }

    fn line(&self) -> usize {
        self.tokens.get(self.at).or(self.tokens.last()).map_or(1, |(_, line)| *line)
    }

    fn eat(&mut self, mark: &'static str) -> bool {
        let found = *self.peek(0) == Punct(mark);
        self.at += usize::from(found);
        found
    }

    fn expect(&mut self, mark: &'static str) -> Result<()> {
        if self.eat(mark) { Ok(()) } else { self.unexpected(&format!("`{mark}`")) }
    }

    fn unexpected<T>(&self, wanted: &str) -> Result<T> {
        match self.peek(0) {
            Punct("+" | "-" | "*" | "/") => unsupported("arithmetic"),
            Punct(".") => unsupported("a selector"),
            Punct("=") => unsupported("an alias or a comparison"),
            _ => Err(Cause::Expected(wanted.to_owned())),
        }
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth > MAX_DEPTH {
            return Err(Cause::TooDeep);
        }
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }

    /// Adds a struct. `fill` parses its fields, and returns the rules that are embedded among them.
    fn group(
        &mut self,
        parent: Option<usize>,
        fill: impl FnOnce(&mut Self, usize) -> Result<Vec<Rule>>,
    ) -> Result<Rule> {
        let index = self.groups.len();
        self.groups.push(Group { parent, ..Group::default() });
        let mut rules = self.nested(|parser| fill(parser, index))?;
        rules.push(Rule::Group(index));
        Ok(combine(rules, Rule::All))
    }

    fn declarations(&mut self, scope: usize, end: &Token) -> Result<Vec<Rule>> {
        let mut embedded = Vec::new();
        while self.peek(0) != end {
            match (self.peek(0), self.peek(1)) {
                (End, _) => return self.unexpected("`}`"),
                (Punct("...") | Attribute(..), _) => self.at += 1,
                (Name("package"), Name(_)) => self.at += 2,
                _ if self.at_label() => self.field(scope)?,
                _ => embedded.push(self.disjunction(scope)?),
            }
            if self.peek(0) != end {
                self.expect(",")?;
            }
        }
        self.at += 1;
        Ok(embedded)
    }

    fn at_label(&self) -> bool {
        // A pattern label is short. Searching further for its end would slow down every list.
        let after = match self.peek(0) {
            Name(_) | Literal(Atom::Text(_)) => Some(1),
            Punct("[") => (1..32).find(|ahead| *self.peek(*ahead) == Punct("]")).map(|ahead| ahead + 1),
            _ => None,
        };
        after.is_some_and(|at| {
            matches!((self.peek(at), self.peek(at + 1)), (Punct(":"), _) | (Punct("?" | "!"), Punct(":")))
        })
    }

    fn field(&mut self, scope: usize) -> Result<()> {
        let label = self.peek(0).clone();
        self.at += 1;
        let mut pattern = Rule::Any;
        if label == Punct("[") {
            if let (Name(_), Punct("=")) = (self.peek(0), self.peek(1)) {
                self.at += 2;
            }
            pattern = self.disjunction(scope)?;
            self.expect("]")?;
        }
        // Optional and required fields are treated alike.
        if !self.eat("?") {
            self.eat("!");
        }
        self.expect(":")?;
        // `a: b: c` is short for `a: {b: c}`.
        let rule = if self.at_label() {
            self.group(Some(scope), |parser, inner| parser.field(inner).map(|()| Vec::new()))?
        } else {
            self.disjunction(scope)?
        };
        let mut field = Field { rule, unit: None };
        while let Attribute(name, base) = self.peek(0) {
            field.unit = Unit::from_attribute(name, base).transpose()?.or(field.unit);
            self.at += 1;
        }
        let group = &mut self.groups[scope];
        match label {
            Name(name) if name.starts_with(['#', '_']) => {
                if scope == 0 && name.starts_with('#') {
                    self.first_definition.get_or_insert(name);
                }
                group.definitions.entry(name.to_owned()).or_default().push(field);
            }
            Name(name) => group.fields.entry(name.to_owned()).or_default().push(field),
            Literal(Atom::Text(name)) => group.fields.entry(name).or_default().push(field),
            _ => group.patterns.push((pattern, field)),
        }
        Ok(())
    }

    fn disjunction(&mut self, scope: usize) -> Result<Rule> {
        let mut alternatives = Vec::new();
        while alternatives.is_empty() || self.eat("|") {
            let mut terms = Vec::new();
            while terms.is_empty() || self.eat("&") {
                // A default counts as an ordinary alternative, since defaults are never filled in.
                self.eat("*");
                terms.push(self.term(scope)?);
            }
            alternatives.push(combine(terms, Rule::All));
        }
        Ok(combine(alternatives, Rule::Either))
    }

    fn term(&mut self, scope: usize) -> Result<Rule> {
        let line = self.line();
        match *self.peek(0) {
            Name("import") => unsupported("an import"),
            Name("for" | "if") => unsupported("a comprehension"),
            Name("let") => unsupported("let"),
            Name(_) if *self.peek(1) == Punct("(") => unsupported("a call"),
            Name(_) if *self.peek(1) == Punct(".") && *self.peek(3) == Punct("(") => unsupported("a call"),
            Name(name) if !["true", "false", "null"].contains(&name) => {
                self.at += 1;
                Ok(built_in(name).unwrap_or_else(|| {
                    self.references.push((scope, name, line));
                    Rule::Reference(scope, name.to_owned())
                }))
            }
            Punct(mark @ ("{" | "(" | "[" | "<" | "<=" | ">" | ">=" | "!=" | "=~" | "!~")) => {
                self.at += 1;
                match mark {
                    "{" => self.group(Some(scope), |parser, inner| parser.declarations(inner, &Punct("}"))),
                    "[" => self.nested(|parser| parser.list(scope)),
                    "(" => {
                        let rule = self.nested(|parser| parser.disjunction(scope))?;
                        self.eat(",");
                        self.expect(")").map(|()| rule)
                    }
                    "!=" => self.literal().map(Rule::IsNot),
                    "=~" | "!~" => {
                        let Atom::Text(pattern) = self.literal()? else { return Err(Cause::NeedsString(mark)) };
                        self.patterns.entry(pattern.clone()).or_insert_with(|| format!("line {line}"));
                        Ok(Rule::Matches { pattern, wanted: mark == "=~" })
                    }
                    _ => {
                        let side = if mark.starts_with('>') { Greater } else { Less };
                        Ok(Rule::Bound { side, inclusive: mark.ends_with('='), limit: self.literal()? })
                    }
                }
            }
            _ => self.literal().map(Rule::Is),
        }
    }

    fn list(&mut self, scope: usize) -> Result<Rule> {
        let mut first = Vec::new();
        let mut rest = None;
        while rest.is_none() && *self.peek(0) != Punct("]") {
            if self.eat("...") {
                let is_bare = matches!(self.peek(0), Punct("]" | ","));
                rest = Some(Box::new(if is_bare { Rule::Any } else { self.disjunction(scope)? }));
            } else {
                first.push(self.disjunction(scope)?);
            }
            if !self.eat(",") {
                break;
            }
        }
        self.expect("]").map(|()| Rule::List(first, rest))
    }

    fn literal(&mut self) -> Result<Atom> {
        let negative = !self.eat("+") && self.eat("-");
        let atom = match self.peek(0) {
            Literal(Atom::Integer(number)) if negative => Atom::Integer(-number),
            Literal(Atom::Float(number)) if negative => Atom::Float(-number),
            _ if negative => return unsupported("arithmetic"),
            Literal(atom) => atom.clone(),
            Name("null") => Atom::Null,
            Name(name @ ("true" | "false")) => Atom::Bool(*name == "true"),
            _ => return self.unexpected("a literal"),
        };
        self.at += 1;
        Ok(atom)
    }
}

fn built_in(name: &str) -> Option<Rule> {
    let bound = |side, limit| Rule::Bound { side, inclusive: true, limit: Atom::Integer(limit) };
    let integer = Rule::Kind(Kind::Integer);
    Some(match name {
        "_" => Rule::Any,
        "int" => integer,
        "uint" => Rule::All(vec![integer, bound(Greater, 0)]),
        "float" | "float32" | "float64" | "number" => Rule::Kind(Kind::Number),
        "bool" => Rule::Kind(Kind::Bool),
        "string" | "bytes" => Rule::Kind(Kind::Text),
        _ => {
            let bits = name.strip_prefix('u').unwrap_or(name).strip_prefix("int")?.parse::<u32>().ok();
            let count = 1i128 << bits.filter(|bits| [8, 16, 32, 64].contains(bits))?;
            let least = if name.starts_with('u') { 0 } else { -count / 2 };
            Rule::All(vec![integer, bound(Greater, least), bound(Less, least + count - 1)])
        }
    })
}
