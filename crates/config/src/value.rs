//! How Go prints and converts values.

use gotmpl::Value;
use serde_json::Value as Json;

/// Go's `%v`.
pub fn show(value: &Value) -> String {
    match value {
        Value::Float(number) => show_float(*number),
        Value::List(items) => format!("[{}]", items.iter().map(show).collect::<Vec<_>>().join(" ")),
        Value::Map(entries) => {
            let entries: Vec<_> = entries.iter().map(|(key, item)| format!("{key}:{}", show(item))).collect();
            format!("map[{}]", entries.join(" "))
        }
        other => other.to_string(),
    }
}

/// Prints a float as `%v` does: the shortest digits, with an exponent from 1e+06 on (in JSON, from 1e+21).
fn show_float(number: f64) -> String {
    if number.is_infinite() {
        return if number > 0.0 { "+Inf" } else { "-Inf" }.to_owned();
    }
    match scientific(number) {
        Some((digits, exponent)) if !(-4..6).contains(&exponent) => format!("{digits}e{exponent:+03}"),
        _ => number.to_string(),
    }
}

/// Returns the shortest digits that round-trip, as `d.ddd`, and the power of ten. Returns `None` if not finite.
pub fn scientific(number: f64) -> Option<(String, i32)> {
    let text = format!("{number:e}");
    let (digits, exponent) = text.split_once('e')?;
    Some((digits.to_owned(), exponent.parse().ok()?))
}

/// Converts as Sprig does: a value that is not a number counts as zero.
pub fn to_int(value: &Value) -> i64 {
    match value {
        Value::Bool(flag) => i64::from(*flag),
        Value::String(text) => parse_int(text).unwrap_or(0),
        other => other.as_int().unwrap_or(0),
    }
}

pub fn to_float(value: &Value) -> f64 {
    match value {
        Value::Bool(flag) => f64::from(*flag),
        Value::String(text) => text.parse().unwrap_or(0.0),
        other => other.as_float().unwrap_or(0.0),
    }
}

/// An integer as Go source spells it, so `010` is eight. A fraction of zeros is allowed.
fn parse_int(text: &str) -> Option<i64> {
    let text = match text.split_once('.') {
        Some((whole, fraction)) if !fraction.is_empty() && fraction.bytes().all(|digit| digit == b'0') => whole,
        _ => text,
    };
    let (sign, unsigned) = text.split_at(usize::from(text.starts_with(['-', '+'])));
    if unsigned.starts_with('_') || unsigned.ends_with('_') || unsigned.contains("__") {
        return None;
    }
    let unsigned = unsigned.replace('_', "").to_ascii_lowercase();
    let (radix, digits) = [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8), ("", 10)]
        .into_iter()
        .find_map(|(prefix, radix)| Some((radix, unsigned.strip_prefix(prefix)?)))?;
    if digits.starts_with(['-', '+']) {
        return None;
    }
    i64::from_str_radix(&format!("{sign}{digits}"), radix).ok()
}

/// The items of a list as text, without its nils; anything else counts as a list of itself.
pub fn to_strings(value: &Value) -> Vec<String> {
    let items = if let Value::List(items) = value { items } else { std::slice::from_ref(value) };
    items.iter().filter(|item| !matches!(item, Value::Nil)).map(show).collect()
}

/// Converts JSON data. Unlike `fromJson`, it makes whole numbers integers, so that they compare and print as such.
pub fn from_object(json: &Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(number) => match (number.as_i64(), number.as_f64().unwrap_or_default()) {
            (Some(whole), _) => Value::Int(whole),
            (None, float) if float.fract() == 0.0 && float.abs() < i64::MAX as f64 => Value::Int(float as i64),
            (None, float) => Value::Float(float),
        },
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => list(items.iter().map(from_object)),
        Json::Object(entries) => map(entries.iter().map(|(key, item)| (key, from_object(item)))),
    }
}

pub fn list<T: Into<Value>>(items: impl IntoIterator<Item = T>) -> Value {
    Value::List(items.into_iter().map(Into::into).collect())
}

pub fn map<K: AsRef<str>>(entries: impl IntoIterator<Item = (K, Value)>) -> Value {
    Value::Map(std::sync::Arc::new(entries.into_iter().map(|(key, item)| (key.as_ref().into(), item)).collect()))
}
