//! Rendering templates: agreement with Go, error messages and limits.

use std::collections::BTreeMap;

use ashlar_config::{check, render};

fn vars() -> BTreeMap<String, String> {
    [("NAME", "redis"), ("PORT", "6379"), ("EMPTY", ""), ("PODS", "a-0,a-1,a-2"), ("MEMORY", "536870912")]
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .into()
}

#[track_caller]
fn assert_refused(source: &str, cause: &str) {
    let error = render("t", source, &vars()).map(|output| output.len()).unwrap_err().to_string();
    assert!(error.contains(cause), "{source:.200} gave: {error}");
}

/// Each case is a template and, as JSON, what Go's `text/template` with Sprig 3.2.3 made of it; null is an error.
#[test]
fn output_is_that_of_go_with_sprig() {
    let mut differences = Vec::new();
    for case in include_str!("sprig.txt").split("\n\n") {
        let (source, expected) = case.split_once('\n').unwrap();
        let expected: Option<String> = serde_json::from_str(expected).unwrap();
        let actual = render("t", source, &vars());
        if actual.as_ref().ok() != expected.as_ref() {
            differences.push(format!("{source}\n  Go:   {expected:?}\n  here: {actual:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn errors_name_the_template_the_line_and_the_cause() {
    assert_refused("a\n{{if true}}\n{{.ABSENT}}{{end}}", "template t, line 3: ABSENT is not set");
    assert_refused("\n{{div 1 .EMPTY}}", "template t, line 2: div: division by zero");
    assert_refused("\r\n\r\n{{if}}", "template t, line 3: ");
    assert_refused("{{upper 1}}", "upper: argument 1 must be a string, not int");
}

#[test]
fn check_finds_errors_in_branches_that_would_not_run() {
    for (call, cause) in [
        ("now", "function now is refused, because its result depends on the clock"),
        ("randAlphaNum 8", "randomness"),
        ("env \"HOME\"", "the environment"),
        ("getHostByName \"a\"", "the network"),
        ("print (absent 1).a", "function absent is not supported"),
        ("template \"absent\"", "template \"absent\" is not defined"),
    ] {
        let error = check("t", &format!("{{{{if false}}}}{{{{{call}}}}}{{{{end}}}}")).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(check("t", "{{.ABSENT | upper}}"), Ok(()));
}

#[test]
fn text_and_vars_pass_through_unchanged() {
    let vars = BTreeMap::from([("A".to_owned(), "{{fail \"x\"}} @:$\"'".to_owned())]);
    assert_eq!(render("t", "\u{feff}é\r\n{{.A}}\r\n", &vars).unwrap(), format!("\u{feff}é\r\n{}\r\n", vars["A"]));
}

#[test]
fn endless_work_is_refused() {
    assert_refused("{{range 9000000000}}{{end}}", "steps");
    assert_refused("{{range 1000}}{{range 1000}}{{end}}{{end}}", "steps");
    let fan_out = r#"{{define "a"}}{{if .}}{{template "a" sub . 1}}{{template "a" sub . 1}}{{end}}{{end}}"#;
    assert_refused(&format!(r#"{fan_out}{{{{template "a" 60}}}}"#), "steps");
    assert_refused(r#"{{$a := repeat 1000000 "a"}}{{range 1000}}{{$b := contains "b" $a}}{{end}}"#, "64 MiB");
}

#[test]
fn huge_values_are_refused() {
    assert_refused(&"a".repeat((1 << 20) + 1), "larger than 1 MiB");
    assert_refused(r#"{{range 2000}}{{repeat 1000 "a"}}{{end}}"#, "the output is larger than 1 MiB");
    for doubling in ["print $a $a", "printf \"%s%s\" $a $a", "list $a $a", "cat $a $a", "toJson (list $a $a)"] {
        assert_refused(&format!("{{{{$a := \"a\"}}}}{{{{range 99}}}}{{{{$a = {doubling}}}}}{{{{end}}}}"), "1 MiB");
    }
    for call in [
        "repeat 9000000000000000000 \"aa\"",
        "until 9000000000",
        "untilStep -9000000000000000000 9000000000000000000 1",
        "indent 1000000 (repeat 1000000 \"\\n\")",
        "replace \"\" $a $a",
        "join $a (until 60000)",
        "printf (repeat 100000 \"%[1]s\") $a",
        "printf (repeat 100000 \"%60000d\") 1",
        "printf \"%60000d\" (until 60000)",
        "regexReplaceAll \"\" (trunc 9000 $a) $a",
    ] {
        assert_refused(&format!("{{{{$a := repeat 900000 \"a\"}}}}{{{{{call}}}}}"), "would exceed 1 MiB");
    }
}

/// Test threads have 2 MiB of stack, as Tokio's workers do.
#[test]
fn deep_nesting_is_refused_before_the_stack_ends() {
    let deep = 20_000;
    assert_refused(&format!("{{{{{}1{}}}}}", "(".repeat(deep), ")".repeat(deep)), "nesting");
    assert_refused(&("{{if 1}}".repeat(deep) + &"{{end}}".repeat(deep)), "nesting");
    assert_refused(&format!("{{{{if 0}}}}{}{{{{end}}}}", "{{else if 0}}".repeat(deep)), "more than 150");
    let longest_chain = "{{if 1}}".repeat(45) + &"{{else if 0}}".repeat(150) + &"{{end}}".repeat(45);
    assert_eq!(render("t", &longest_chain, &vars()).unwrap(), "");
    assert_refused(&(r#"{{block "a" .}}"#.repeat(deep) + &"{{end}}".repeat(deep)), "nesting");
    assert_refused("{{$a := 1}}{{range 9999}}{{$a = list $a}}{{end}}", "nested more than 32");
    let parentheses = format!("{{{{{}1{}}}}}", "(print ".repeat(45), ")".repeat(45));
    let recursion = r#"{{range 1}}{{template "a"}}{{end}}{{end}}{{template "a"}}"#;
    assert_refused(&format!(r#"{{{{define "a"}}}}{parentheses}{recursion}"#), "more than 200 deep");
}

#[test]
fn damaged_templates_never_panic() {
    let fragments =
        ["", "é", "{{", "}}", "\"", "(", ")", "|", "-", "$", ".", "'", "`", "\\", "9999999999999999999", " nil "];
    let mut seed = 1usize;
    let mut below = |bound: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) % bound
    };
    for source in include_str!("sprig.txt").lines().step_by(3) {
        for _ in 0..40 {
            let mut damaged = source.to_owned();
            let start = source.floor_char_boundary(below(source.len()));
            let end = source.floor_char_boundary(start + below(4));
            damaged.replace_range(start..end, fragments[below(fragments.len())]);
            // gotmpl turns a panic inside a function into an error.
            let outcome = render("t", &damaged, &vars());
            assert!(!outcome.is_err_and(|error| error.to_string().contains("panicked")), "{damaged}");
        }
    }
}
