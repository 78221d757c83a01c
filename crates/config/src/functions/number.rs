//! Arithmetic. Integers wrap around, as in Go.

use gotmpl::Value::{Float, Int};

use super::decimal::{self, Operation};
use super::{Args, Function, FunctionError, Result, at_least, exactly};
use crate::limits::{VALUE_OVERHEAD, check_size};
use crate::value::{list, to_float, to_int};

pub fn find(name: &str) -> Option<Function> {
    Some(match name {
        "int" | "int64" => exactly(1, |a| Ok(Int(to_int(a.any(0))))),
        "float64" => exactly(1, |a| Ok(Float(to_float(a.any(0))))),
        "atoi" => exactly(1, |a| Ok(Int(a.text(0)?.parse().unwrap_or(0)))),
        "add" => at_least(0, |a| integers(a, i64::wrapping_add)),
        "add1" => exactly(1, |a| Ok(Int(to_int(a.any(0)).wrapping_add(1)))),
        "sub" => exactly(2, |a| integers(a, i64::wrapping_sub)),
        "mul" => at_least(1, |a| integers(a, i64::wrapping_mul)),
        "div" => exactly(2, |a| divide(a, i64::wrapping_div)),
        "mod" => exactly(2, |a| divide(a, i64::wrapping_rem)),
        "max" => at_least(1, |a| integers(a, i64::max)),
        "min" => at_least(1, |a| integers(a, i64::min)),
        "addf" => at_least(0, |a| decimals(a, Operation::Add)),
        "subf" => at_least(1, |a| decimals(a, Operation::Subtract)),
        "mulf" => at_least(1, |a| decimals(a, Operation::Multiply)),
        "divf" => at_least(1, |a| decimals(a, Operation::Divide)),
        "maxf" => at_least(1, |a| Ok(Float(a.0.iter().map(to_float).fold(f64::NEG_INFINITY, f64::max)))),
        "minf" => at_least(1, |a| Ok(Float(a.0.iter().map(to_float).fold(f64::INFINITY, f64::min)))),
        "floor" => exactly(1, |a| Ok(Float(to_float(a.any(0)).floor()))),
        "ceil" => exactly(1, |a| Ok(Float(to_float(a.any(0)).ceil()))),
        "round" => at_least(2, round),
        "until" => exactly(1, |a| sequence(0, a.int(0)?, a.int(0)?.signum())),
        "untilStep" => exactly(3, |a| sequence(a.int(0)?, a.int(1)?, a.int(2)?)),
        _ => return None,
    })
}

fn integers(args: Args, operation: fn(i64, i64) -> i64) -> Result {
    Ok(Int(args.0.iter().map(to_int).reduce(operation).unwrap_or(0)))
}

fn divide(args: Args, operation: fn(i64, i64) -> i64) -> Result {
    if to_int(args.any(1)) == 0 { Err(FunctionError::DivisionByZero) } else { integers(args, operation) }
}

fn decimals(args: Args, operation: Operation) -> Result {
    let mut operands = args.from(1).iter().map(to_float);
    operands.try_fold(to_float(args.any(0)), |left, right| decimal::apply(operation, left, right)).map(Float)
}

/// Sprig compares the signed fraction, so a negative number always rounds down.
fn round(args: Args) -> Result {
    let threshold = args.0.get(2).map_or(0.5, to_float);
    let scale = 10f64.powf(args.int(1)? as f64);
    let scaled = to_float(args.any(0)) * scale;
    Ok(Float(if scaled.fract() >= threshold { scaled.ceil() } else { scaled.floor() } / scale))
}

fn sequence(start: i64, stop: i64, step: i64) -> Result {
    let count =
        if step != 0 && (stop > start) == (step > 0) { stop.abs_diff(start).div_ceil(step.unsigned_abs()) } else { 0 };
    check_size((count as usize).saturating_mul(VALUE_OVERHEAD))?;
    Ok(list((0..count as i64).map(|index| Int(start.wrapping_add(index.wrapping_mul(step))))))
}
