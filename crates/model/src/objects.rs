//! Reading objects that are held as JSON.

use ashlar_planner::{Key, Kind};
use serde_json::Value;

/// Whether the object has been deleted, and is kept by a finalizer or its grace period.
pub fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Whether the pod has the condition `Ready`, and is not terminating.
pub fn is_ready(pod: &Value) -> bool {
    !is_terminating(pod)
        && items(&pod["status"]["conditions"])
            .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

/// The PVCs that the pod mounts.
pub fn claims(key: &Key, pod: &Value) -> Vec<Key> {
    let names =
        items(&pod["spec"]["volumes"]).filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str());
    names.map(|name| Key::new(Kind::PersistentVolumeClaim, &key.namespace, name)).collect()
}

/// The string, or the empty string for any other value.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The items of a list. Any other value has none.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}
