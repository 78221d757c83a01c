//! The cache, with the real registrations.

use ashlar_api::keys::label;
use ashlar_planner::{AnyObject, Key, Kind, Source, registry};
use serde_json::{Value, json};

fn config_map(version: u64) -> Value {
    let labels = json!({label::MANAGED_BY: label::MANAGER});
    json!({"metadata": {"namespace": "n", "name": "a", "resourceVersion": version.to_string(), "labels": labels}})
}

#[test]
fn late_news_neither_undoes_a_change_nor_revives_an_object() {
    let mut store = registry().store();
    let key = Key::new(Kind::ConfigMap, "n", "a");
    store.put(Kind::ConfigMap, config_map(10));
    store.put(Kind::ConfigMap, config_map(9));
    store.remove(key.clone(), 8, Source::Managed);
    assert_eq!(store.version(&key), Some(10));

    store.remove(key.clone(), 11, Source::Managed);
    store.put(Kind::ConfigMap, config_map(10));
    assert_eq!(store.version(&key), None);
    store.put(Kind::ConfigMap, config_map(12));
    assert_eq!(store.version(&key), Some(12));
}

#[test]
fn idle_objects_are_shrunk_and_read_as_before() {
    let object = |number: usize| {
        let metadata = json!({"namespace": "n", "name": number.to_string(), "resourceVersion": "1"});
        let data = json!({"a": "é\n".repeat(number * 10)});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
    };
    let mut store = registry().store();
    let numbers = 0..1000;
    numbers.clone().for_each(|number| store.put(Kind::ConfigMap, object(number)));
    assert!(store.typed_count() < 500);
    for number in numbers {
        let held = store.object(&Key::new(Kind::ConfigMap, "n", &number.to_string()));
        assert_eq!(held.map(AnyObject::to_json), Some(object(number)));
    }
}

#[test]
fn an_object_that_loses_its_label_is_still_known_whichever_watch_speaks_first() {
    for removal_first in [true, false] {
        let mut store = registry().store();
        let key = Key::new(Kind::ConfigMap, "n", "a");
        store.put(Kind::ConfigMap, config_map(1));
        if removal_first {
            store.remove(key.clone(), 2, Source::Managed);
        }
        store.put_name(key.clone(), 2);
        store.remove(key.clone(), 2, Source::Managed);
        assert_eq!(store.source(&key), Some(Source::Foreign));
    }
}
