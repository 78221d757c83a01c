//! Short digests. Pods record them, so the method never changes.

use serde::Serialize;
use sha2::{Digest, Sha256};

pub fn digest(value: &impl Serialize) -> String {
    hex::encode(&bytes(value)[..8])
}

pub fn bytes(value: &impl Serialize) -> [u8; 32] {
    // The order of an object's keys depends on how serde_json was built, unless they are sorted.
    let mut json = crate::kind::json_of(value);
    json.sort_all_objects();
    Sha256::digest(json.to_string()).into()
}
