//! The interpretations of a user's value: as each type, without its quotes, and as an amount with a unit.

use super::rule::Atom;
use super::{Cause, Result};
use crate::format::{Scalar, is_number};
use crate::quantity::thousandths;

#[derive(Clone, Debug)]
pub enum Unit {
    /// A size. The number is how many bytes a value of 1 without a suffix means.
    Bytes(i128),
    /// A duration. The number is how many milliseconds a value of 1 without a suffix means.
    Time(i128),
    Quantity,
}

impl Unit {
    /// Reads a CUE attribute. Returns `None` if the attribute is not about units.
    pub fn from_attribute(name: &str, base: &str) -> Option<Result<Self>> {
        let (count, suffix) = split(base.trim().trim_matches('"'));
        let (make, factor): (fn(i128) -> Self, _) = match name {
            "storeResource" => (Self::Bytes, bytes(&suffix)),
            "timeDurationResource" => (Self::Time, milliseconds(&suffix)),
            "k8sResource" | "iecQuantity" => return Some(Ok(Self::Quantity)),
            _ => return None,
        };
        let count = if count.is_empty() { Some(1) } else { count.parse::<u32>().ok().filter(|count| *count > 0) };
        let factor = if suffix.is_empty() { Some(1) } else { factor };
        let unit = count.zip(factor).map(|(count, factor)| make(i128::from(count) * factor));
        Some(unit.ok_or_else(|| Cause::UnknownBaseUnit(name.to_owned())))
    }

    /// Converts an amount with a suffix to base units. Returns it rounded down to an integer, and exact.
    fn amounts(&self, text: &str) -> Option<[Atom; 2]> {
        if Atom::number(text).is_some() {
            return None;
        }
        let (count, suffix) = split(text);
        let (count, factor, base) = match self {
            Self::Bytes(base) => (Atom::number(count)?, bytes(&suffix)?, *base),
            Self::Time(base) => (Atom::number(count)?, milliseconds(&suffix)?, *base),
            Self::Quantity => {
                let text = text.strip_suffix('B').filter(|rest| rest.ends_with('i')).unwrap_or(text);
                (Atom::Integer(thousandths(text)?.try_into().ok()?), 1, 1000)
            }
        };
        let exact = count.float()? * factor as f64 / base as f64;
        let whole = match count {
            Atom::Integer(count) => count.checked_mul(factor)?.div_euclid(base),
            _ => exact.floor() as i128,
        };
        Some([Atom::Integer(whole), Atom::Float(exact)])
    }
}

impl std::fmt::Display for Unit {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Bytes(1) => write!(f, "in bytes, or with B, KB, MB, GB or TB"),
            Self::Bytes(base) => write!(f, "in units of {base} bytes, or with B, KB, MB, GB or TB"),
            Self::Time(1) => write!(f, "in ms, or with ms, s, min, h or d"),
            Self::Time(base) => write!(f, "in units of {base} ms, or with ms, s, min, h or d"),
            Self::Quantity => write!(f, "or a quantity such as 512Mi"),
        }
    }
}

fn split(text: &str) -> (&str, String) {
    let (count, suffix) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    (count.trim_end(), suffix.to_ascii_lowercase())
}

fn bytes(suffix: &str) -> Option<i128> {
    let prefix = suffix.strip_suffix('b').unwrap_or(suffix);
    ["", "k", "m", "g", "t", "p", "e"].iter().position(|known| *known == prefix).map(|power| 1 << (10 * power))
}

fn milliseconds(suffix: &str) -> Option<i128> {
    Some(match suffix {
        "ms" => 1,
        "s" => 1000,
        "m" | "min" => 60_000,
        "h" | "hour" => 3_600_000,
        "d" | "day" => 86_400_000,
        _ => return None,
    })
}

/// Returns what the text may mean, likeliest first, each with the scalar that JSON, YAML and TOML would write.
pub fn readings(text: &str, unit: Option<&Unit>) -> Vec<(Atom, Scalar)> {
    let unquoted = ['"', '\''].into_iter().find_map(|mark| text.strip_prefix(mark)?.strip_suffix(mark));
    let mut readings = Vec::new();
    for text in [text].into_iter().chain(unquoted) {
        let among = |words: [&str; 4]| words.iter().position(|word| word.eq_ignore_ascii_case(text));
        let flag = [(true, ["true", "on", "yes", "1"]), (false, ["false", "off", "no", "0"])]
            .into_iter()
            .find_map(|(flag, words)| Some((among(words)?, (Atom::Bool(flag), Scalar::Bool(flag)))));
        let number = Atom::number(text).map(|number| {
            let spelled = if is_number(text) { text.to_owned() } else { number.to_string() };
            (number, Scalar::Number(spelled))
        });
        readings.extend(number);
        // Only `true` and `false` come before text. Where text is allowed too, `no` is more likely meant as text.
        if let Some((0, reading)) = &flag {
            readings.push(reading.clone());
        }
        readings.push((Atom::Text(text.to_owned()), Scalar::Text(text.to_owned())));
        readings.extend(flag.map(|(_, reading)| reading));
        let amounts = unit.and_then(|unit| unit.amounts(text)).into_iter().flatten();
        readings.extend(amounts.map(|amount| (amount, Scalar::Text(text.to_owned()))));
    }
    readings
}
