//! Compiles a template into a checked syntax tree that charges its work to a budget.
//!
//! gotmpl finds unknown names only when it reaches them, gives run-time errors no line, and bounds loops but not
//! calls of templates. A call to [`STEP`] before each action supplies the line and the bound.

use std::collections::{BTreeMap, BTreeSet};

use gotmpl::parse::{ActionNode, BranchNode, CommandNode, Expr, ListNode, Node, Number, Parser, PipeNode, Pos};

use crate::functions;
use crate::limits::MAX_BYTES;

/// The function that charges a step, given a line and a cost. No template can spell this name, or [`SHOW`].
pub const STEP: &str = "<step>";
/// The function that prints an action's value as Go does.
pub const SHOW: &str = "<show>";

/// gotmpl's parser recurses for each `else if`, and leaves that out of its own limit on nesting.
const MAX_CHAINED_BRANCHES: usize = 150;
/// The most variables in scope, which keeps the search for a name short.
const MAX_VARIABLES: usize = 1000;

/// An error in a template, with its line.
pub struct LineError {
    /// Zero when the error belongs to no line.
    pub line: usize,
    pub cause: String,
}

/// A compiled template.
pub struct Program {
    pub main: ListNode,
    pub defined: BTreeMap<String, ListNode>,
    /// The functions that the template calls, besides gotmpl's own.
    pub functions: BTreeMap<String, functions::Function>,
}

impl Program {
    pub fn compile(source: &str) -> Result<Self, LineError> {
        if source.len() > MAX_BYTES {
            return Err(LineError { line: 0, cause: format!("it is larger than {} MiB", MAX_BYTES >> 20) });
        }
        if chained_branches(source) > MAX_CHAINED_BRANCHES {
            return Err(LineError { line: 0, cause: format!("it has more than {MAX_CHAINED_BRANCHES} `else if`") });
        }
        let (mut main, definitions) = Parser::new(source, "{{", "}}").and_then(Parser::parse).map_err(syntax_error)?;
        let mut compiler = Compiler {
            templates: definitions.iter().map(|definition| definition.name.to_string()).collect(),
            functions: BTreeMap::new(),
            variables: vec!["$".to_owned()],
        };
        compiler.list(&mut main)?;
        let mut defined = BTreeMap::new();
        // Go lets a definition with a body replace an empty one, and nothing else.
        let (empty, full): (Vec<_>, Vec<_>) =
            definitions.into_iter().partition(|definition| definition.body.is_empty_tree());
        for mut definition in full {
            compiler.list(&mut definition.body)?;
            if defined.insert(definition.name.to_string(), definition.body).is_some() {
                return Err(error_at(definition.pos, format!("template {:?} is defined twice", definition.name)));
            }
        }
        for definition in empty {
            defined.entry(definition.name.to_string()).or_insert(definition.body);
        }
        Ok(Self { main, defined, functions: compiler.functions })
    }
}

struct Compiler {
    templates: BTreeSet<String>,
    functions: BTreeMap<String, functions::Function>,
    variables: Vec<String>,
}

impl Compiler {
    fn list(&mut self, list: &mut ListNode) -> Result<(), LineError> {
        let scope = self.variables.len();
        // The first step charges for each iteration of a loop, even if its body is empty.
        let mut nodes = vec![step(list.pos, 1)];
        for mut node in std::mem::take(&mut list.nodes) {
            nodes.extend(self.node(&mut node)?);
            nodes.push(node);
        }
        list.nodes = nodes;
        self.variables.truncate(scope);
        Ok(())
    }

    /// Returns the step that goes before the node.
    fn node(&mut self, node: &mut Node) -> Result<Option<Node>, LineError> {
        let (pos, cost) = match node {
            Node::Action(action) => {
                let cost = self.pipe(&action.pipe)?;
                if action.pipe.decl.is_empty() {
                    action.pipe.commands.push(call(action.pos, SHOW, &[]));
                }
                (action.pos, cost)
            }
            Node::If(branch) | Node::Range(branch) | Node::With(branch) => (branch.pos, self.branch(branch)?),
            Node::Template(template) => {
                if !self.templates.contains(template.name.as_str()) {
                    return Err(error_at(template.pos, format!("template {:?} is not defined", template.name)));
                }
                (template.pos, template.pipe.as_ref().map_or(Ok(1), |pipe| self.pipe(pipe))?)
            }
            Node::List(list) => return self.list(list).map(|()| None),
            Node::Text(text) => (text.pos, 1),
            Node::Define(_) | Node::Break(_) | Node::Continue(_) => return Ok(None),
        };
        Ok(Some(step(pos, cost)))
    }

    fn branch(&mut self, branch: &mut BranchNode) -> Result<usize, LineError> {
        let scope = self.variables.len();
        let cost = self.pipe(&branch.pipe)?;
        self.list(&mut branch.body)?;
        if let Some(otherwise) = &mut branch.else_body {
            self.list(otherwise)?;
        }
        self.variables.truncate(scope);
        Ok(cost)
    }

    /// Returns the number of operands.
    fn pipe(&mut self, pipe: &PipeNode) -> Result<usize, LineError> {
        if pipe.commands.is_empty() || pipe.commands.iter().any(|command| command.args.is_empty()) {
            return Err(error_at(pipe.pos, "a command is empty".to_owned()));
        }
        let operands = pipe.commands.iter().flat_map(|command| &command.args);
        let cost = operands.map(|operand| self.operand(operand)).sum::<Result<_, _>>()?;
        for name in &pipe.decl {
            if pipe.is_assign {
                self.variable(pipe.pos, name)?;
            } else if self.variables.len() > MAX_VARIABLES {
                return Err(error_at(pipe.pos, format!("more than {MAX_VARIABLES} variables are in scope")));
            } else {
                self.variables.push(name.to_string());
            }
        }
        Ok(cost)
    }

    fn operand(&mut self, operand: &Expr) -> Result<usize, LineError> {
        match operand {
            Expr::Pipe(_, pipe) => return self.pipe(pipe),
            Expr::Chain(_, inner, _) => return self.operand(inner),
            Expr::Variable(pos, name, _) => self.variable(*pos, name)?,
            Expr::Identifier(pos, name) => {
                if let Some(function) = functions::find(name).map_err(|cause| error_at(*pos, cause.to_string()))? {
                    self.functions.insert(name.to_string(), function);
                }
            }
            _ => {}
        }
        Ok(1)
    }

    fn variable(&self, pos: Pos, name: &str) -> Result<(), LineError> {
        let is_declared = self.variables.iter().any(|declared| declared == name);
        if is_declared { Ok(()) } else { Err(error_at(pos, format!("variable {name} is not defined"))) }
    }
}

/// Counts `else if` and `else with`. Matches in plain text count too, so that no spelling is missed.
fn chained_branches(source: &str) -> usize {
    let after_else = source.split("else").skip(1).map(str::trim_start);
    after_else.filter(|rest| rest.starts_with("if") || rest.starts_with("with")).count()
}

fn step(pos: Pos, cost: usize) -> Node {
    let commands = vec![call(pos, STEP, &[pos.line, cost])];
    Node::Action(ActionNode { pos, pipe: PipeNode { pos, decl: Vec::new(), commands, is_assign: false } })
}

fn call(pos: Pos, function: &str, numbers: &[usize]) -> CommandNode {
    let numbers = numbers.iter().map(|&number| Expr::Number(pos, Number::Int(number as i64)));
    CommandNode { pos, args: std::iter::once(Expr::Identifier(pos, function.into())).chain(numbers).collect() }
}

fn error_at(pos: Pos, cause: String) -> LineError {
    LineError { line: pos.line, cause }
}

fn syntax_error(error: gotmpl::TemplateError) -> LineError {
    use gotmpl::TemplateError::{Lex, Parse};
    match error {
        Lex { line, message, .. } | Parse { line, message, .. } => LineError { line, cause: message },
        other => LineError { line: 0, cause: other.to_string() },
    }
}
