//! Regular expressions. The `regex` crate's syntax and `${1}` references are those of Go's `regexp`.

use gotmpl::Value;
use regex::{Regex, RegexBuilder};

use super::{Args, Function, FunctionError, Result, exactly};
use crate::limits::check_size;
use crate::value::list;

/// A search costs up to the compiled size times the text's length, and finding every match repeats the search.
const MAX_COMPILED_BYTES: usize = 256 << 10;
const MAX_TEXT_BYTES: usize = 16 << 10;
const STEPS_PER_CALL: usize = 200;

pub fn find(name: &str) -> Option<Function> {
    let function = match name {
        "regexMatch" => exactly(2, |a| Ok(Value::Bool(compile(a)?.is_match(a.text(1)?)))),
        "regexFind" => exactly(2, |a| Ok(compile(a)?.find(a.text(1)?).map_or("", |found| found.as_str()).into())),
        "regexFindAll" => exactly(3, |a| {
            let most = usize::try_from(a.int(2)?).unwrap_or(usize::MAX);
            Ok(list(compile(a)?.find_iter(a.text(1)?).take(most).map(|found| found.as_str())))
        }),
        "regexStringSubmatch" => exactly(2, |a| {
            let groups = compile(a)?.captures(a.text(1)?);
            Ok(list(groups.iter().flat_map(|groups| groups.iter()).map(|group| group.map_or("", |g| g.as_str()))))
        }),
        "regexReplaceAll" => exactly(3, |a| replace(a, a.text(2)?)),
        "regexReplaceAllLiteral" => exactly(3, |a| replace(a, &a.text(2)?.replace('$', "$$"))),
        _ => return None,
    };
    Some(Function { steps: STEPS_PER_CALL, ..function })
}

fn compile(args: Args) -> Result<Regex> {
    if args.text(0)?.len().max(args.text(1)?.len()) > MAX_TEXT_BYTES {
        return Err(FunctionError::TooLong { what: "the pattern or the text", max_bytes: MAX_TEXT_BYTES });
    }
    Ok(RegexBuilder::new(args.text(0)?).size_limit(MAX_COMPILED_BYTES).build()?)
}

fn replace(args: Args, replacement: &str) -> Result {
    let pattern = compile(args)?;
    let text = args.text(1)?;
    // Matches do not overlap, so each reference yields the text once at most.
    let copied = replacement.matches('$').count().saturating_mul(text.len());
    check_size(pattern.find_iter(text).count().saturating_mul(replacement.len()).saturating_add(copied))?;
    Ok(pattern.replace_all(text, replacement).as_ref().into())
}
