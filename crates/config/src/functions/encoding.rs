//! Base64, hashes, JSON and YAML.

use base64::{Engine, prelude::BASE64_STANDARD};
use gotmpl::Value;
use serde_json::Value as Json;
use sha2::{Digest, Sha256};

use super::{Args, Function, FunctionError, Result, exactly};
use crate::value::{from_object, list, map};

/// The steps charged for parsing YAML, which is slow and whose aliases multiply the data.
const YAML_STEPS: usize = 2000;
const MAX_YAML_BYTES: usize = 64 << 10;

pub fn find(name: &str) -> Option<Function> {
    Some(match name {
        "b64enc" => exactly(1, |a| Ok(BASE64_STANDARD.encode(a.text(0)?).into())),
        "b64dec" => exactly(1, decode_base64),
        "sha256sum" => exactly(1, |a| Ok(hex::encode(Sha256::digest(a.text(0)?)).into())),
        "fromJson" => exactly(1, |a| Ok(serde_json::from_str(a.text(0)?).map_or(Value::Nil, from_json))),
        "mustFromJson" => exactly(1, |a| Ok(from_json(serde_json::from_str(a.text(0)?)?))),
        "fromYaml" => Function { steps: YAML_STEPS, ..exactly(1, |a| from_yaml(a, Json::Object(Default::default()))) },
        "fromYamlArray" => Function { steps: YAML_STEPS, ..exactly(1, |a| from_yaml(a, Json::Array(Vec::new()))) },
        "toJson" => exactly(1, |a| Ok(escape_html(&to_json(a.any(0)).to_string()))),
        "toPrettyJson" => exactly(1, |a| Ok(escape_html(&format!("{:#}", to_json(a.any(0)))))),
        "toRawJson" => exactly(1, |a| Ok(to_json(a.any(0)).to_string().into())),
        _ => return None,
    })
}

/// Fails on bad input. Sprig would put the error's text into the output instead.
fn decode_base64(args: Args) -> Result {
    let bytes =
        BASE64_STANDARD.decode(args.text(0)?.replace(['\r', '\n'], "")).map_err(|_| FunctionError::NotBase64)?;
    Ok(String::from_utf8(bytes).map_err(|_| FunctionError::NotUtf8)?.into())
}

/// Parses YAML that must have the same type as `empty`, which is also the result for an empty text.
fn from_yaml(args: Args, empty: Json) -> Result {
    if args.text(0)?.len() > MAX_YAML_BYTES {
        return Err(FunctionError::TooLong { what: "the text", max_bytes: MAX_YAML_BYTES });
    }
    let parsed = serde_saphyr::from_str(args.text(0)?);
    match parsed.map_err(|error| FunctionError::NotYaml(error.to_string().lines().next().unwrap_or("").to_owned()))? {
        Json::Null => Ok(from_object(&empty)),
        json if std::mem::discriminant(&json) == std::mem::discriminant(&empty) => Ok(from_object(&json)),
        _ => Err(FunctionError::WrongYamlType(if empty.is_array() { "list" } else { "mapping" })),
    }
}

/// Go reads every number as a float.
fn from_json(json: Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => Value::Bool(flag),
        Json::Number(number) => number.as_f64().map_or(Value::Nil, Value::Float),
        Json::String(text) => text.into(),
        Json::Array(items) => list(items.into_iter().map(from_json)),
        Json::Object(entries) => map(entries.into_iter().map(|(key, item)| (key, from_json(item)))),
    }
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::Int(number) => (*number).into(),
        // Go writes a whole float without a fraction.
        Value::Float(number) if *number == (*number as i64) as f64 => (*number as i64).into(),
        Value::Float(number) => (*number).into(),
        Value::String(text) => text.as_ref().into(),
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Map(entries) => entries.iter().map(|(key, item)| (key.to_string(), to_json(item))).collect(),
        _ => Json::Null,
    }
}

/// Escapes the characters that Go's JSON encoder escapes. In JSON they occur only inside strings.
fn escape_html(json: &str) -> Value {
    let escape = |json: String, c: char| json.replace(c, &format!("\\u{:04x}", u32::from(c)));
    ['<', '>', '&', '\u{2028}', '\u{2029}'].into_iter().fold(json.to_owned(), escape).into()
}
