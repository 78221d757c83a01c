//! Checking parameters against CUE and OpenAPI.

use ashlar_config::{Scalar, Schema};
use serde_json::json;

const CUE: &str = r##"
#Switch: string & =~#"^(on|off)$"#
#Db: {
    workers?: int & >=1 & <=64 | *4 // a comment
    big: uint64
    ratio: float & >0 & <=1.5e+0
    "log.level": string & "info" | 'debug' | *"info"
    fsync: bool
    jit: #Switch
    cache: int & >=16 & <=1024 @storeResource(8KB)
    wait: int & >=-1 & <=60 @timeDurationResource(1s)
    heap: int & <=1073741824 @k8sResource(quantity)
    ports: [...int] | *[]
    users: [Name=_]: {quota: int}
    [=~"^x_"]: string & !="" & !~"/"
    ...
}
configuration: #Db & {}
"##;

fn assert_cases(schema: &Schema, cases: &[(&str, &str, Result<Scalar, &str>)]) {
    for (key, value, expected) in cases {
        match (schema.check(key, value), expected) {
            (Ok(setting), Ok(typed)) => assert_eq!((&*setting.text, &setting.typed), (*value, typed)),
            (Err(error), Err(part)) => assert!(error.to_string().contains(part), "{error}"),
            (result, _) => panic!("{key}={value}: {result:?}"),
        }
    }
}

fn number(text: &str) -> Result<Scalar, &str> {
    Ok(Scalar::Number(text.into()))
}

fn text(text: &str) -> Result<Scalar, &str> {
    Ok(Scalar::Text(text.into()))
}

#[test]
fn cue_types_values_or_says_what_would_work() {
    let schema = Schema::from_cue(CUE, "").unwrap();
    schema.verify().unwrap();
    assert!(schema.knows("x_y") && !schema.knows("users") && !schema.knows("other"));
    let cases = [
        ("workers", "'8'", number("8")),
        ("workers", "65", Err("must be an integer, at least 1, at most 64")),
        ("wrokers", "1", Err("did you mean \"workers\"?")),
        ("big", "18446744073709551615", number("18446744073709551615")),
        ("big", "18446744073709551616", Err("at most")),
        ("ratio", "1", number("1")),
        ("ratio", ".5", number("0.5")),
        ("ratio", "NaN", Err("a number, above 0")),
        ("log.level", "'debug'", text("debug")),
        ("log.level", "all", Err("be \"info\" or \"debug\"")),
        ("fsync", "OFF", Ok(Scalar::Bool(false))),
        ("jit", "on", text("on")),
        ("jit", "maybe", Err("matching")),
        ("cache", "8mB", text("8mB")),
        ("cache", "9MB", Err("units of 8192 bytes")),
        ("wait", "1min", text("1min")),
        ("wait", "1h", Err("at most 60")),
        ("heap", "1Gi", text("1Gi")),
        ("heap", "2Gi", Err("quantity")),
        ("ports", "1, 2", text("1, 2")),
        ("ports", "1,a", Err("list")),
        ("users.ann.quota", "3", number("3")),
        ("users.ann.qouta", "3", Err("\"users.ann.quota\"?")),
        ("x_y", "a/b", Err("not matching")),
    ];
    assert_cases(&schema, &cases);
}

#[test]
fn the_parameters_are_found_without_a_key() {
    for source in ["#A: {b: int}\n#B: {a: int}\n[S=_]: #B", "#B: {a: int}\n#A: {b: int}", "a: int"] {
        let schema = Schema::from_cue(source, "").unwrap();
        assert!(schema.knows("a") && !schema.knows("b"), "{source}");
    }
    assert!(Schema::from_cue("a: int", "A").unwrap_err().to_string().contains("topLevelKey"));
}

#[test]
fn cue_that_computes_is_refused() {
    let doubling: String = (0..40).map(|n| format!("#A{n}: #A{0} & #A{0}\n", n + 1)).collect();
    let cases = [
        ("\nimport \"strings\"", "line 2: an import"),
        ("for x in y {}", "comprehension"),
        ("let x = 1", "let"),
        ("a: strings.MinRunes(1)", "a call"),
        ("a: \"\\(b)\"", "interpolation"),
        ("a: <=2*3", "arithmetic"),
        ("a: #B", "\"#B\" is not defined"),
        ("a: =~\"(\"", "line 1: \"(\" is not a usable"),
        ("#A: #A", "cyclic"),
        (&(doubling + "#A40: int"), "too many steps"),
        (&"a: ".repeat(9999), "nested"),
        (&"(".repeat(9999), "nested"),
    ];
    for (source, cause) in cases {
        let error = Schema::from_cue(source, "").and_then(|schema| schema.verify()).unwrap_err();
        assert!(error.to_string().contains(cause), "{cause}: {error}");
    }
    // No prefix panics.
    (0..CUE.len()).for_each(|end| _ = Schema::from_cue(&CUE[..end], ""));
}

#[test]
fn open_api_is_checked_alike() {
    let properties = json!({
        "n": {"type": "integer", "minimum": 0, "exclusiveMinimum": true},
        "s": {"type": "string", "maxLength": 2, "pattern": "^1"},
        "m": {"properties": {"e": {"enum": ["a"]}}, "additionalProperties": {"type": "boolean"}},
    });
    let schema = Schema::from_open_api(&json!({"properties": {"spec": {"properties": properties}}})).unwrap();
    let cases = [
        ("n", "0", Err("above 0")),
        ("s", "12", text("12")),
        ("s", "123", Err("0 to 2 characters")),
        ("m.e", "a", text("a")),
        ("m.other", "yes", Ok(Scalar::Bool(true))),
    ];
    assert_cases(&schema, &cases);
}

#[test]
#[ignore = "needs ASHLAR_ADDONS"]
fn every_schema_of_the_add_ons_is_read() {
    let mut paths = vec![std::path::PathBuf::from(std::env::var_os("ASHLAR_ADDONS").expect("ASHLAR_ADDONS"))];
    let mut count = 0;
    let mut errors = Vec::new();
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "cue") {
            let result = Schema::from_cue(&std::fs::read_to_string(&path).unwrap(), "").and_then(|s| s.verify());
            errors.extend(result.err().map(|error| format!("{}: {error}", path.display())));
            count += 1;
        }
    }
    println!("{count} schemas");
    assert!(count > 0 && errors.is_empty(), "{errors:#?}");
}
