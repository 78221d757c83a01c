//! Short digests. Pods record them, so the method never changes.

use serde::{Serialize, Serializer};
use serde_json::Value;
use sha2::{Digest, Sha256};

/// Sixteen hexadecimal digits that depend only on the value's JSON form, whatever the order of its keys.
pub fn digest(value: &impl Serialize) -> String {
    hex::encode(&bytes(value)[..8])
}

/// The whole SHA-256 hash, of which [`digest`] is the start.
pub fn bytes(value: &impl Serialize) -> [u8; 32] {
    hash(&ashlar_kinds::json_of(value))
}

/// The same as [`digest`], for a value that is JSON already and need not be copied.
pub fn of_json(json: &Value) -> String {
    hex::encode(&hash(json)[..8])
}

fn hash(json: &Value) -> [u8; 32] {
    Sha256::digest(serde_json::to_vec(&Sorted(json)).unwrap_or_default()).into()
}

/// Serializes objects with sorted keys. Their order would otherwise depend on the features of serde_json.
struct Sorted<'a>(&'a Value);

impl Serialize for Sorted<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => serializer.collect_seq(items.iter().map(Sorted)),
            Value::Object(fields) => {
                let mut fields = Vec::from_iter(fields);
                fields.sort_unstable_by_key(|(name, _)| *name);
                serializer.collect_map(fields.into_iter().map(|(name, value)| (name, Sorted(value))))
            }
            plain => plain.serialize(serializer),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_is_the_start_of_the_sha_256_of_compact_json_with_sorted_keys() {
        let json = serde_json::json!({"b": [{"z": null, "é": 1.5, "Z": "\n"}], "a": true});
        let expected = hex::encode(&Sha256::digest(r#"{"a":true,"b":[{"Z":"\n","z":null,"é":1.5}]}"#)[..8]);
        assert_eq!([digest(&json), of_json(&json)], [expected.as_str(); 2]);
    }
}
