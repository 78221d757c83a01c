//! Decimal arithmetic for Sprig's `mulf` and the like: `mulf 100 0.29 | int` is 29, where binary arithmetic gives 28.

use super::{FunctionError, Result};
use crate::value::scientific;

const QUOTIENT_PLACES: i32 = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Add,
    Subtract,
    Multiply,
    Divide,
}

pub fn apply(operation: Operation, left: f64, right: f64) -> Result<f64> {
    if operation == Operation::Divide && right == 0.0 {
        return Err(FunctionError::DivisionByZero);
    }
    let (Some(a), Some(b)) = (Decimal::new(left), Decimal::new(right)) else {
        return Err(FunctionError::NotFinite);
    };
    let (exact, binary) = match operation {
        Operation::Add => (a.add(b), left + right),
        Operation::Subtract => (a.add(Decimal { digits: -b.digits, ..b }), left - right),
        Operation::Multiply => (a.multiply(b), left * right),
        Operation::Divide => (a.divide(b), left / right),
    };
    // A result of more than 38 digits would be rounded anyway, so the binary result is used.
    Ok(exact.and_then(|result| format!("{}e{}", result.digits, result.exponent).parse().ok()).unwrap_or(binary))
}

#[derive(Clone, Copy)]
struct Decimal {
    digits: i128,
    exponent: i32,
}

impl Decimal {
    fn new(number: f64) -> Option<Self> {
        let (digits, exponent) = scientific(number)?;
        let places = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i32);
        Some(Self { digits: digits.replace('.', "").parse().ok()?, exponent: exponent - places })
    }

    fn add(self, other: Self) -> Option<Self> {
        let exponent = self.exponent.min(other.exponent);
        let [a, b] = [self, other].map(|term| shift(term.digits, term.exponent - exponent));
        Some(Self { digits: a?.checked_add(b?)?, exponent })
    }

    fn multiply(self, other: Self) -> Option<Self> {
        Some(Self { digits: self.digits.checked_mul(other.digits)?, exponent: self.exponent + other.exponent })
    }

    /// Halves round away from zero.
    fn divide(self, other: Self) -> Option<Self> {
        let places = self.exponent - other.exponent + QUOTIENT_PLACES;
        let dividend = shift(self.digits.abs(), places)?;
        let divisor = shift(other.digits.abs(), -places)?;
        let quotient = dividend.checked_add(divisor / 2)?.checked_div(divisor)?;
        Some(Self { digits: quotient * self.digits.signum() * other.digits.signum(), exponent: -QUOTIENT_PLACES })
    }
}

/// Appends zeros, if `places` is positive.
fn shift(digits: i128, places: i32) -> Option<i128> {
    digits.checked_mul(10i128.checked_pow(places.max(0) as u32)?)
}
