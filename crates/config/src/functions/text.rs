//! Functions on strings. Positions count bytes, as in Go.

use gotmpl::Value;

use super::{Args, Function, FunctionError, Result, exactly};
use crate::limits::{VALUE_OVERHEAD, check_size};
use crate::value::{list, map, to_strings};

pub fn find(name: &str) -> Option<Function> {
    Some(match name {
        "upper" => exactly(1, |a| Ok(change_case(a.text(0)?, char::to_uppercase).into())),
        "lower" => exactly(1, |a| Ok(change_case(a.text(0)?, char::to_lowercase).into())),
        "trim" => exactly(1, |a| Ok(a.text(0)?.trim().into())),
        "trimAll" => exactly(2, |a| {
            let cutset: std::collections::BTreeSet<char> = a.text(0)?.chars().collect();
            Ok(a.text(1)?.trim_matches(|c| cutset.contains(&c)).into())
        }),
        "trimPrefix" => exactly(2, |a| Ok(a.text(1)?.strip_prefix(a.text(0)?).unwrap_or(a.text(1)?).into())),
        "trimSuffix" => exactly(2, |a| Ok(a.text(1)?.strip_suffix(a.text(0)?).unwrap_or(a.text(1)?).into())),
        "nospace" => exactly(1, |a| Ok(a.text(0)?.split_whitespace().collect::<String>().into())),
        "contains" => exactly(2, |a| Ok(Value::Bool(a.text(1)?.contains(a.text(0)?)))),
        "hasPrefix" => exactly(2, |a| Ok(Value::Bool(a.text(1)?.starts_with(a.text(0)?)))),
        "hasSuffix" => exactly(2, |a| Ok(Value::Bool(a.text(1)?.ends_with(a.text(0)?)))),
        "replace" => exactly(3, |a| replace(a.text(2)?, a.text(0)?, a.text(1)?).map(Value::from)),
        "repeat" => exactly(2, |a| repeat(a.text(1)?, a.count(0)?).map(Value::from)),
        "indent" => exactly(2, |a| indent(a).map(Value::from)),
        "nindent" => exactly(2, |a| Ok(format!("\n{}", indent(a)?).into())),
        "trunc" => exactly(2, trunc),
        "substr" => exactly(3, substr),
        "splitList" => exactly(2, |a| Ok(list(split(a.text(1)?, a.text(0)?)?))),
        "split" => exactly(2, |a| {
            let parts = split(a.text(1)?, a.text(0)?)?;
            Ok(map(parts.into_iter().enumerate().map(|(index, part)| (format!("_{index}"), part.into()))))
        }),
        "join" => exactly(2, |a| {
            let parts = to_strings(a.any(1));
            check_size(parts.len().saturating_mul(a.text(0)?.len()))?;
            Ok(parts.join(a.text(0)?).into())
        }),
        _ => return None,
    })
}

/// Go maps one character to one, so `ß` stays.
fn change_case<I: ExactSizeIterator<Item = char>>(text: &str, change: fn(char) -> I) -> String {
    text.chars().map(|c| Some(change(c)).filter(|to| to.len() == 1).and_then(|mut to| to.next()).unwrap_or(c)).collect()
}

fn repeat(text: &str, count: usize) -> Result<String> {
    check_size(text.len().saturating_mul(count))?;
    Ok(text.repeat(count))
}

fn replace(text: &str, old: &str, new: &str) -> Result<String> {
    check_size(text.matches(old).count().saturating_mul(new.len()))?;
    Ok(text.replace(old, new))
}

fn indent(args: Args) -> Result<String> {
    let margin = repeat(" ", args.count(0)?)?;
    Ok(format!("{margin}{}", replace(args.text(1)?, "\n", &format!("\n{margin}"))?))
}

fn split<'a>(text: &'a str, separator: &str) -> Result<Vec<&'a str>> {
    check_size(text.matches(separator).count().saturating_mul(VALUE_OVERHEAD))?;
    // An empty separator gives the characters, with no empty part at either end.
    Ok(text.split(separator).filter(|part| !separator.is_empty() || !part.is_empty()).collect())
}

/// A negative length keeps the end.
fn trunc(args: Args) -> Result {
    let length = args.int(0)?;
    let text = args.text(1)?;
    let kept = text.len().min(length.unsigned_abs() as usize);
    if length < 0 { cut(text, text.len() - kept, text.len()) } else { cut(text, 0, kept) }
}

fn substr(args: Args) -> Result {
    let text = args.text(2)?;
    match usize::try_from(args.int(0)?) {
        Ok(start) => cut(text, start, usize::try_from(args.int(1)?).map_or(text.len(), |end| end.min(text.len()))),
        Err(_) => cut(text, 0, args.count(1)?),
    }
}

fn cut(text: &str, start: usize, end: usize) -> Result {
    let part = text.get(start..end).map(Value::from);
    part.ok_or(FunctionError::RangeOutsideText { start, end, length: text.len() })
}
