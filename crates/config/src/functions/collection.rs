//! Lists, dictionaries and defaults.

use gotmpl::Value::{self, Bool, Nil};

use super::{Args, Function, FunctionError, Result, at_least, exactly};
use crate::value::{list, map, show, to_int, to_strings};

pub fn find(name: &str) -> Option<Function> {
    Some(match name {
        "default" => at_least(1, |a| Ok(a.any(usize::from(a.any(1).is_truthy())).clone())),
        "empty" => exactly(1, |a| Ok(Bool(!a.any(0).is_truthy()))),
        "coalesce" => at_least(0, |a| Ok(a.0.iter().find(|arg| arg.is_truthy()).cloned().unwrap_or(Nil))),
        "all" => at_least(0, |a| Ok(Bool(a.0.iter().all(Value::is_truthy)))),
        "any" => at_least(0, |a| Ok(Bool(a.0.iter().any(Value::is_truthy)))),
        "ternary" => exactly(3, |a| Ok(a.any(usize::from(!a.bool(2)?)).clone())),

        "list" => at_least(0, |a| copy(a.0)),
        "first" => exactly(1, |a| Ok(a.list(0)?.first().cloned().unwrap_or(Nil))),
        "last" => exactly(1, |a| Ok(a.list(0)?.last().cloned().unwrap_or(Nil))),
        "rest" => exactly(1, |a| copy(a.list(0)?.iter().skip(1))),
        "initial" => exactly(1, |a| copy(a.list(0)?.split_last().map_or(&[][..], |(_, initial)| initial))),
        "append" => exactly(2, |a| copy(a.list(0)?.iter().chain([a.any(1)]))),
        "prepend" => exactly(2, |a| copy([a.any(1)].into_iter().chain(a.list(0)?))),
        "concat" => {
            at_least(0, |a| copy((0..a.0.len()).map(|i| a.list(i)).collect::<Result<Vec<_>>>()?.into_iter().flatten()))
        }
        "reverse" => exactly(1, |a| copy(a.list(0)?.iter().rev())),
        "compact" => exactly(1, |a| copy(a.list(0)?.iter().filter(|item| item.is_truthy()))),
        "uniq" => exactly(1, |a| {
            let mut seen = std::collections::BTreeSet::new();
            copy(a.list(0)?.iter().filter(|item| seen.insert(identity(item))))
        }),
        "without" => at_least(1, |a| {
            let unwanted: std::collections::BTreeSet<_> = a.from(1).iter().map(identity).collect();
            copy(a.list(0)?.iter().filter(|item| !unwanted.contains(&identity(item))))
        }),
        "has" => exactly(2, |a| Ok(Bool(*a.any(1) != Nil && a.list(1)?.contains(a.any(0))))),
        "slice" => at_least(1, slice),
        "toStrings" => exactly(1, |a| Ok(list(to_strings(a.any(0))))),
        "sortAlpha" => exactly(1, |a| {
            let mut items = to_strings(a.any(0));
            items.sort();
            Ok(list(items))
        }),

        "dict" => at_least(0, |a| {
            Ok(map(a.0.chunks(2).map(|pair| (show(&pair[0]), pair.get(1).cloned().unwrap_or_else(|| "".into())))))
        }),
        "get" => exactly(2, |a| Ok(a.map(0)?.get(a.text(1)?).cloned().unwrap_or_else(|| "".into()))),
        "hasKey" => exactly(2, |a| Ok(Bool(a.map(0)?.contains_key(a.text(1)?)))),
        "keys" => at_least(0, |a| {
            let maps = (0..a.0.len()).map(|index| a.map(index)).collect::<Result<Vec<_>>>()?;
            Ok(list(maps.into_iter().flat_map(|entries| entries.keys().cloned().map(Value::String))))
        }),
        "values" => exactly(1, |a| copy(a.map(0)?.values())),
        _ => return None,
    })
}

fn copy<'a>(items: impl IntoIterator<Item = &'a Value>) -> Result {
    Ok(list(items.into_iter().cloned()))
}

/// Returns a sortable key that is equal for equal values, so that long lists are not compared pair by pair.
fn identity(value: &Value) -> String {
    format!("{value:?}")
}

/// Sprig's `slice`, which overrides Go's: it takes lists only, and returns nil for an empty list.
fn slice(args: Args) -> Result {
    let items = args.list(0)?;
    if items.is_empty() {
        return Ok(Nil);
    }
    let [start, end] = [1, 2].map(|index| args.0.get(index).map(to_int));
    args.any(0).slice(start, end).map_err(|_| FunctionError::RangeOutsideList(items.len()))
}
