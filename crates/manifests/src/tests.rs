use serde_json::json;

use super::*;

const HEAD: &str = "apiVersion: v1\nkind: Thing\nmetadata: {name: a}\n";

fn spec(yaml: &str) -> Value {
    parse("f", &format!("{HEAD}{yaml}")).unwrap()[0].body["spec"].clone()
}

fn refusal(text: &str) -> String {
    format!("{:#}", parse("f", text).unwrap_err())
}

fn names(manifests: Result<Vec<Manifest>>) -> Vec<String> {
    manifests.unwrap().into_iter().map(|manifest| manifest.name).collect()
}

/// The expected values are those of kubectl 1.34.
#[test]
fn scalars_have_the_types_that_kubectl_gives_them() {
    for (written, expected) in [
        ("", json!(null)),
        ("~", json!(null)),
        ("yes", json!(true)),
        ("Off", json!(false)),
        ("n", json!(false)),
        ("yEs", json!("yEs")),
        ("'no'", json!("no")),
        ("0555", json!(365)),
        ("0o17", json!(15)),
        ("089", json!(89)),
        ("-0x1F", json!(-31)),
        ("1_000", json!(1000)),
        ("3.0", json!(3)),
        ("1e3", json!(1000)),
        (".5", json!(0.5)),
        ("1e999", json!("1e999")),
        ("+inf", json!("+inf")),
        ("0.5Gi", json!("0.5Gi")),
        ("3.12.14", json!("3.12.14")),
        ("12:30", json!("12:30")),
        ("2024-01-02", json!("2024-01-02")),
        ("2006-01-02T15:04:05Z", json!("2006-01-02T15:04:05Z")),
        ("!!str 12", json!("12")),
        ("!!int '12'", json!(12)),
        ("!!binary aGk=", json!("hi")),
        ("|\n  no line end", json!("no line end\n")),
    ] {
        assert_eq!(spec(&format!("spec: {written}")), expected, "{written}");
    }
}

#[test]
fn the_last_of_a_repeated_key_wins_whole() {
    assert_eq!(spec("spec: {a: 1, b: {x: 1}, a: 2, b: {z: 2}}"), json!({"a": 2, "b": {"z": 2}}));
}

#[test]
fn keys_are_typed_before_they_become_text() {
    assert_eq!(spec("spec: {on: 1, 010: 2, 'y': 3}"), json!({"true": 1, "8": 2, "y": 3}));
}

#[test]
fn merges_take_effect_where_they_stand() {
    let anchors = "p: &p {a: 1, b: 1}\nq: &q {b: 2, c: 2}\n";
    assert_eq!(spec(&format!("{anchors}spec: {{<<: [*p, *q], a: 3}}")), json!({"a": 3, "b": 1, "c": 2}));
    assert_eq!(spec(&format!("{anchors}spec: {{a: 3, <<: *p}}")), json!({"a": 1, "b": 1}));
}

#[test]
fn files_saved_on_windows_read_like_clean_ones() {
    let clean = format!("{HEAD}spec: |\n  größe\n  two\n");
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.as_bytes(), &utf16] {
        assert_eq!(read_stream("f", bytes).unwrap()[0].body["spec"], "größe\ntwo\n");
    }
}

#[test]
fn bytes_of_another_encoding_are_refused_in_a_value_only() {
    let comment = [b"# gr\xf6\xdfe\n", HEAD.as_bytes()].concat();
    assert_eq!(names(read_stream("f", &comment[..])), ["a"]);
    let value = [&comment[..], b"spec: gr\xf6\xdfe\n"].concat();
    assert!(read_stream("f", &value[..]).unwrap_err().to_string().starts_with("f:5: this is not UTF-8"));
}

#[test]
fn empty_documents_are_skipped_and_lists_are_opened() {
    let text = format!(
        "---\n# nothing\n---\n{HEAD}---\n---\napiVersion: v1\nkind: List\nitems:\n\
         - {{apiVersion: v1, kind: PodList, items: [{{metadata: {{name: b}}}}]}}\n\
         - {{apiVersion: v1, kind: List, items: null}}\n"
    );
    let found: Vec<_> = parse("f", &text).unwrap().iter().map(Manifest::to_string).collect();
    assert_eq!(found, ["f:4: Thing a", "f:9, item 1, item 1: Pod b"]);
}

#[test]
fn json_objects_may_follow_each_other() {
    let object = |name| {
        format!(
            "{{\n\t\"apiVersion\":\"v1\",\"kind\":\"Pod\",\"metadata\":{{\"name\":\"{name}\"}},\n\t\"spec\":\"\\ud83d\\ude00\\/\"}}"
        )
    };
    let manifests = parse("f", &format!("{}\n{}\n---\n{HEAD}", object("x"), object("z"))).unwrap();
    let found: Vec<_> = manifests.iter().map(Manifest::to_string).collect();
    assert_eq!(found, ["f:1: Pod x", "f:4: Pod z", "f:8: Thing a"]);
    assert_eq!(manifests[0].body["spec"], "😀/");
}

#[test]
fn an_exported_object_loses_what_the_server_set() {
    let manifests = parse("f", "apiVersion: v1\nkind: Pod\nmetadata: {name: a, uid: u, resourceVersion: '7'}").unwrap();
    assert_eq!(manifests[0].body["metadata"], json!({"name": "a"}));
}

#[test]
fn mistakes_are_reported_with_file_and_line() {
    for (text, expected) in [
        ("a: 1\nb: c: d\n", "f:6: invalid YAML at column"),
        ("kind: Pod\n", "f:5: apiVersion is missing"),
        ("- a\n", "f:5: expected a Kubernetes object"),
        ("a: 1\nb: {{ .Values.b }}\n", "f:6: a key must be text"),
        ("a: &a [*a]\n", "f:5: an alias refers to a value that contains it"),
        ("a: .inf\n", "f:5: Kubernetes has no number .inf"),
        (
            "apiVersion: v1\nkind: Pod\nmetadata: {name: no}",
            "f:5: Pod: metadata: name must be text, but reads as false",
        ),
        ("apiVersion: v1\nkind: Pod\nmetadata: {name: a/status}", "f:5: Pod: \"a/status\" is not a valid name"),
        ("apiVersion: a/b/c\nkind: Pod\nmetadata: {name: a}", "f:5: Pod: \"a/b/c\" is not a valid apiVersion"),
    ] {
        let message = refusal(&format!("{HEAD}---\n{text}"));
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let endless = read_stream("f", io::repeat(b' ')).unwrap_err();
    assert_eq!(endless.to_string(), "f is larger than the limit of 16 MiB");

    let nested = |levels| format!("{}1{}", "[".repeat(levels), "]".repeat(levels));
    assert!(parse("f", &format!("{HEAD}spec: {}", nested(MAX_DEPTH - 1))).is_ok());
    assert!(refusal(&format!("spec: {}", nested(MAX_DEPTH))).contains("limit of 100 levels"));
    assert!(refusal(&format!("a: &a {}\nb: {}", nested(60), nested(60).replace('1', "*a"))).contains("100 levels"));

    let doubling: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    assert!(refusal(&format!("a0: &a0 x\n{doubling}")).contains("with aliases expanded"));
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(200));
    assert!(refusal(&wide).contains("with aliases expanded"));
}

#[test]
fn a_folder_gives_its_manifest_files_in_name_order() {
    let folder = tempfile::tempdir().unwrap();
    let paths = [folder.path().to_owned()];
    assert!(read(&paths).unwrap_err().to_string().contains("holds no .yaml"));
    fs::write(folder.path().join("empty.yaml"), "# nothing\n").unwrap();
    assert!(read(&paths).unwrap_err().to_string().starts_with("no objects to apply"));
    for (file, name) in [("2.yml", "two"), ("1.yaml", "one"), ("notes.txt", "notes")] {
        fs::write(folder.path().join(file), HEAD.replace("name: a", &format!("name: {name}"))).unwrap();
    }
    assert_eq!(names(read(&paths)), ["one", "two"]);
}

#[test]
fn a_key_left_empty_in_a_cluster_is_not_set() {
    let text = "apiVersion: apps.kubeblocks.io/v1\nkind: Cluster\nmetadata: {name: a}\nspec:\n  services:\n  - name: b\n    spec:\n";
    assert_eq!(parse("file", text).unwrap()[0].body["spec"], serde_json::json!({"services": [{"name": "b"}]}));
}

#[test]
fn an_unreadable_file_is_reported_with_its_line_and_item_and_hides_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let list = "# a list\napiVersion: v1\nkind: List\nitems: [{apiVersion: v1}]\n";
    fs::write(folder.path().join("1.yaml"), list).unwrap();
    fs::write(folder.path().join("2.yaml"), HEAD).unwrap();
    let (manifests, unreadable) = read_all(&[folder.path().into(), folder.path().join("absent")]);
    assert_eq!(names(Ok(manifests)), ["a"]);
    assert_eq!((unreadable[0].line, unreadable[0].message.as_str()), (2, "item 1: kind is missing"));
    assert_eq!(unreadable[1].line, 0);
    assert_eq!(refusal(list), "f:2, item 1: kind is missing");
}
