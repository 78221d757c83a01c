//! The functions that templates may call. Names, argument orders and results are those of Sprig 3.2.3.

mod collection;
mod decimal;
mod encoding;
mod error;
mod number;
mod objects;
mod pattern;
mod print;
mod text;
mod version;

use std::collections::BTreeMap;
use std::sync::Arc;

use gotmpl::Value;

use crate::limits::{self, Budget};
use error::FunctionError;

type Result<T = Value> = std::result::Result<T, FunctionError>;

/// A function that templates can call.
#[derive(Clone, Copy)]
pub struct Function {
    arity: Arity,
    body: fn(Args) -> Result,
    /// Steps per call, for work that the size of the arguments does not show.
    steps: usize,
}

#[derive(Clone, Copy)]
enum Arity {
    Exactly(usize),
    AtLeast(usize),
}

fn exactly(count: usize, body: fn(Args) -> Result) -> Function {
    Function { arity: Arity::Exactly(count), body, steps: 0 }
}

fn at_least(count: usize, body: fn(Args) -> Result) -> Function {
    Function { arity: Arity::AtLeast(count), body, steps: 0 }
}

/// Go's built-in functions that gotmpl runs without a budget, since none returns more than it was given.
const BUILT_IN: &[&str] = &["and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge", "index", "len"];

/// Functions that are refused, by what they depend on. Output that differs each time would restart pods for ever.
const IMPURE: &[(&str, &str)] = &[
    ("the clock", "ago date dateInZone date_in_zone durationRound htmlDate htmlDateInZone now"),
    ("the environment", "env expandenv"),
    ("the network", "getHostByName"),
    ("randomness", "randAlpha randAlphaNum randAscii randBytes randInt randNumeric shuffle uuidv4"),
    ("randomness", "bcrypt htpasswd encryptAES genPrivateKey genCA genCAWithKey"),
    ("randomness", "genSelfSignedCert genSelfSignedCertWithKey genSignedCert genSignedCertWithKey"),
];

/// Looks up a function. Returns `None` for one that gotmpl implements itself.
pub fn find(name: &str) -> Result<Option<Function>> {
    if BUILT_IN.contains(&name) {
        return Ok(None);
    }
    if let Some((input, _)) = IMPURE.iter().find(|(_, names)| names.split(' ').any(|impure| impure == name)) {
        return Err(FunctionError::Impure { name: name.to_owned(), input });
    }
    if matches!(name, "import" | "call") {
        return Err(FunctionError::RunsOtherTemplate(name.to_owned()));
    }
    let groups = [
        collection::find,
        encoding::find,
        number::find,
        objects::find,
        pattern::find,
        print::find,
        text::find,
        version::find,
    ];
    let function = groups.iter().find_map(|find| find(name));
    function.map(Some).ok_or_else(|| FunctionError::Unsupported(name.to_owned()))
}

/// Calls a function, and charges its arguments and its result to the budget.
pub fn call(function: Function, args: &[Value], budget: &Budget) -> Result {
    match function.arity {
        Arity::Exactly(count) if args.len() != count => {
            return Err(FunctionError::ArgumentCount { expected: count, given: args.len() });
        }
        Arity::AtLeast(count) if args.len() < count => return Err(FunctionError::TooFewArguments(count)),
        _ => {}
    }
    budget.step(budget.line(), function.steps)?;
    for arg in args {
        budget.charge(arg)?;
    }
    let result = (function.body)(Args(args))?;
    limits::check_size(budget.charge(&result)? - limits::VALUE_OVERHEAD)?;
    Ok(result)
}

/// The arguments of one call. As in Go, an argument of the wrong type is an error.
#[derive(Clone, Copy)]
struct Args<'a>(&'a [Value]);

impl<'a> Args<'a> {
    fn any(self, index: usize) -> &'a Value {
        self.0.get(index).unwrap_or(&Value::Nil)
    }

    fn from(self, index: usize) -> &'a [Value] {
        self.0.get(index..).unwrap_or_default()
    }

    fn text(self, index: usize) -> Result<&'a str> {
        self.any(index).as_str().ok_or_else(|| self.mismatch(index, "a string"))
    }

    fn int(self, index: usize) -> Result<i64> {
        if let Value::Int(number) = self.any(index) { Ok(*number) } else { Err(self.mismatch(index, "an integer")) }
    }

    fn count(self, index: usize) -> Result<usize> {
        self.int(index)?.try_into().map_err(|_| FunctionError::NegativeArgument(index + 1))
    }

    fn bool(self, index: usize) -> Result<bool> {
        if let Value::Bool(flag) = self.any(index) { Ok(*flag) } else { Err(self.mismatch(index, "true or false")) }
    }

    fn list(self, index: usize) -> Result<&'a [Value]> {
        if let Value::List(items) = self.any(index) { Ok(items) } else { Err(self.mismatch(index, "a list")) }
    }

    fn map(self, index: usize) -> Result<&'a BTreeMap<Arc<str>, Value>> {
        if let Value::Map(entries) = self.any(index) { Ok(entries) } else { Err(self.mismatch(index, "a dictionary")) }
    }

    fn mismatch(self, index: usize, expected: &'static str) -> FunctionError {
        FunctionError::ArgumentType { position: index + 1, expected, given: self.any(index).type_name() }
    }
}
