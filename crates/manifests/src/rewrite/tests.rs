use serde_json::{Value, json};

use super::*;

/// Renames `old` to `new`, drops `gone` and adds `added` in every item of `spec.list`.
fn rewritten(text: &str) -> String {
    let source = Source { path: None, name: "file".into(), text: text.into() };
    let change = |manifest: &Manifest, object: &mut Value| {
        if manifest.kind.kind != "Thing" {
            return;
        }
        object["apiVersion"] = "a/v2".into();
        for item in object["spec"]["list"].as_array_mut().unwrap().iter_mut().filter_map(Value::as_object_mut) {
            item.remove("gone");
            let value = item.remove("old");
            item.extend(value.map(|value| ("new".into(), value)));
            item.insert("added".into(), json!("on"));
        }
    };
    rewrite(&source, &[("old", "new")], change).unwrap()
}

const BLOCK: &str = r#"# Head
apiVersion: v1
kind: Other
metadata: {name: 'x'}
--- # Second
apiVersion: "a/v1"   # version
kind: Thing
metadata:
  name: y
spec:
  list:
  # First
  - gone:   # why
      - "a # b"
    old:
      z: '1'  # kept
  -
    name: é

# Tail
"#;

const EDITED: &str = r#"# Head
apiVersion: v1
kind: Other
metadata: {name: 'x'}
--- # Second
apiVersion: a/v2   # version
kind: Thing
metadata:
  name: y
spec:
  list:
  # First
    # why
  - added: "on"
    new:
      z: '1'  # kept
  -
    name: é
    added: "on"

# Tail
"#;

#[test]
fn only_the_changed_lines_change() {
    let [before, after] = [BLOCK, EDITED].map(|text| text.replace("name: y\n", "name: thing\n"));
    assert_eq!(rewritten(&before), after);
    assert_eq!(rewritten(&before.replace('\n', "\r\n")), after.replace('\n', "\r\n"));
}

#[test]
fn other_layouts_keep_their_values_and_comments() {
    let head = "apiVersion: a/v1\nkind: Thing\nmetadata: {name: t}\n";
    let object = json!({"apiVersion": "a/v1", "kind": "Thing", "metadata": {"name": "t"}, "spec": {"list": [{"old": 1}, {"old": 1}]}});
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [object]});
    for text in [
        format!("{head}spec: {{list: [{{old: 1, gone: 2}}, {{old: 1}}]}} # note"),
        format!("{head}spec:\n  list:\n  - &first\n    old: 1 # note\n  - *first\n"),
        format!("{head}spec:\n  list:\n  - gone: &one 1 # note\n    old: *one\n  - <<: {{old: *one}}\n"),
        format!("# note\n{object:#}"),
        format!("# note\n{}", serde_saphyr::to_string(&list).unwrap()),
    ] {
        let written = rewritten(&text);
        let read = crate::parse("file", &written).unwrap();
        assert_eq!(
            read[0].body["spec"]["list"],
            json!([{"new": 1, "added": "on"}, {"new": 1, "added": "on"}]),
            "{written}"
        );
        assert_eq!(written.matches("# note").count(), 1, "{written}");
    }
    assert!(serde_json::from_str::<Value>(&rewritten(&object.to_string())).is_ok());
}
