//! Go's built-in functions that build text. They are implemented here so that their results are bounded.

use gotmpl::{Template, Value};

use super::{Args, Function, FunctionError, Result, at_least, exactly};
use crate::limits::{check_size, size_of_value};
use crate::message::describe_gotmpl_error;
use crate::value::{list, show, to_int};

pub fn find(name: &str) -> Option<Function> {
    Some(match name {
        "print" => at_least(0, |a| Ok(print(a.0).into())),
        "println" => at_least(0, |a| Ok((a.0.iter().map(show).collect::<Vec<_>>().join(" ") + "\n").into())),
        "printf" => at_least(1, printf),
        "html" => at_least(0, |a| Ok(gotmpl::html_escape(&print(a.0)).into())),
        "js" => at_least(0, |a| Ok(gotmpl::js_escape(&print(a.0)).into())),
        "urlquery" => at_least(0, |a| Ok(gotmpl::url_encode(&print(a.0)).into())),
        "quote" => at_least(0, |a| join_present(a, |text| sprintf(&["%q".into(), text.into()]))),
        "squote" => at_least(0, |a| join_present(a, |text| Ok(format!("'{text}'")))),
        "cat" => at_least(0, |a| join_present(a, Ok)),
        "toString" => exactly(1, |a| Ok(show(a.any(0)).into())),
        "fail" => exactly(1, |a| Err(FunctionError::Raised(a.text(0)?.to_owned()))),
        "failed" => at_least(1, |a| Err(FunctionError::Raised(show(&printf(a)?)))),
        _ => return None,
    })
}

/// A space goes between two operands when neither is a string.
fn print(args: &[Value]) -> String {
    let mut text = String::new();
    let mut follows_string = true;
    for arg in args {
        let is_string = arg.as_str().is_some();
        if !follows_string && !is_string {
            text.push(' ');
        }
        text += &show(arg);
        follows_string = is_string;
    }
    text
}

fn join_present(args: Args, decorate: fn(String) -> Result<String>) -> Result {
    let present = args.0.iter().filter(|arg| !matches!(arg, Value::Nil));
    Ok(present.map(|arg| decorate(show(arg))).collect::<Result<Vec<_>>>()?.join(" ").into())
}

fn printf(args: Args) -> Result {
    let operands = args.from(1);
    let sizes = operands.iter().map(|operand| size_of_value(operand, 0)).collect::<std::result::Result<Vec<_>, _>>()?;
    let largest = sizes.iter().copied().max().unwrap_or(0);
    let widest = operands.iter().map(|operand| to_int(operand).unsigned_abs() as usize).max().unwrap_or(0);
    // A width pads each item of a list, and `%[1]s` uses an operand again.
    let items = if operands.iter().any(|o| matches!(o, Value::List(_) | Value::Map(_))) { largest } else { 1 };
    let mut estimate = sizes.iter().sum::<usize>();
    for verb in args.text(0)?.split('%').skip(1) {
        let flags = verb.split(|c| !"0123456789+-# .*[]".contains(c)).next().unwrap_or_default();
        let numbers = flags.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse::<usize>().ok());
        let width = numbers.chain(flags.contains('*').then_some(widest)).max().unwrap_or(0);
        let repeated = if flags.contains('[') { largest } else { 0 };
        estimate = estimate.saturating_add(width.saturating_mul(items)).saturating_add(repeated);
    }
    check_size(estimate)?;
    sprintf(args.0).map(Value::from)
}

/// Runs Go's `printf` through a small template, because gotmpl does not export its formatter.
fn sprintf(args: &[Value]) -> Result<String> {
    let operands: String = (0..args.len()).map(|index| format!(" (index . {index})")).collect();
    let template = Template::new("").parse(&format!("{{{{printf{operands}}}}}"));
    let text = template.and_then(|template| template.execute_to_string(&list(args.iter().cloned())));
    text.map_err(|error| FunctionError::Printf(describe_gotmpl_error(error)))
}
