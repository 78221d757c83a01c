//! Reading and editing files in each format.

use ashlar_config::{Format, Format::*, Setting, redis_words};

fn ini() -> Format {
    Ini { section: "db".into() }
}

/// `key=value` sets, and a bare key removes.
fn edits(list: &[&str]) -> Vec<(String, Option<Setting>)> {
    let edit = |text: &&str| match text.split_once('=') {
        Some((key, value)) => (key.to_owned(), Some(Setting::guess(value))),
        None => (text.to_string(), None),
    };
    list.iter().map(edit).collect()
}

#[test]
fn an_edit_keeps_the_rest() {
    let cases: &[(Format, &str, &[&str], &str)] = &[
        (ini(), "[db]\na=1\n# c\na=2\n\n[x]\na=3", &["a=4", "b=5"], "[db]\n# c\na=4\nb=5\n\n[x]\na=3"),
        (ini(), "\u{feff}[x]\r\na=1", &["a=2"], "\u{feff}[x]\r\na=1\r\n[db]\r\na=2\r\n"),
        (Properties, "a = 1,\\\n  2\nb: 3\nc = \\", &["a='x y'", "b", "d=1"], "a = 'x y'\nc = \\\n\nd = 1\n"),
        (PropsUltra, "--a=1\n", &["--a=2", "--b=3", "--b=4"], "--a=2\n--b=4\n"),
        (Dotenv, "export A=1\nB=\"x\nA=y\"\n", &["A=2"], "export A=2\nB=\"x\nA=y\"\n"),
        (
            Redis,
            "SAVE 1 2\nsave 3 4\nlimit a 1\nlimit b 2",
            &["save=", "limit a=5 6"],
            "save \"\"\nlimit a 5 6\nlimit b 2",
        ),
        (Toml, "[a]\n# c\nb = 1 # d\n", &["a.b=x", "e.f=true"], "[a]\n# c\nb = \"x\" # d\n\n[e]\nf = true\n"),
        (Json, r#"{"a.b": 1}"#, &["a.b=2", "c.d=007"], "{\n  \"a.b\": 2,\n  \"c\": {\n    \"d\": \"007\"\n  }\n}\n"),
        (Yaml, "z: off\nm: 0644\nl: [1.10]\na:\n", &["a.b=no"], "z: off\nm: 0644\nl:\n  - 1.10\na:\n  b: \"no\"\n"),
        (
            Xml,
            "<r>\n <!-- c -->\n <a x='>'/>\n <b>1</b>\n</r>",
            &["r.a=<", "r.b"],
            "<r>\n <!-- c -->\n <a x='>'>&lt;</a>\n</r>",
        ),
        (Xml, "<r/>", &["r.a.b=1"], "<r>\n    <a>\n        <b>1</b>\n    </a>\n</r>"),
        (Yaml, "not: [yaml", &[], "not: [yaml"),
    ];
    for (format, file, list, expected) in cases {
        assert_eq!(format.edit(file, &edits(list)).as_deref(), Ok(*expected), "{format:?} {file:?}");
    }
}

#[test]
fn what_could_change_another_setting_is_refused() {
    let deep = "<a>".repeat(100_000);
    let cases = [
        (ini(), "", "a=1\nb=2", "U+000A"),
        (ini(), "", "[x]=1", "a name cannot"),
        (Json, "", "a=\u{2028}", "U+2028"),
        (Properties, "", "a=1\\", "backslash"),
        (Properties, "", "a='1", "quote"),
        (Properties, "", "a=1 # 2", "comment"),
        (Dotenv, "", "A=1;B=2", "shell"),
        (Redis, "", "a=\"1", "unbalanced"),
        (Redis, "", "include=/other", "another file"),
        (Xml, "<r/>", "r.a b=1", "each part"),
        (Xml, "<r/>", "a=1", "start with `r.`"),
        (Xml, "<r><s><h/></s><s><h/></s></r>", "r.s.h=1", "list"),
        (Xml, &deep, "a.a=1", "nested"),
        (Toml, "a = [1]", "a=1", "list"),
        (Yaml, "a: 1", "a.b=1", "no group"),
        (Yaml, "a: &x 1\nb: *x", "a=2", "alias"),
        (Yaml, "a.b: 1\na: {b: 2}", "a.b=3", "two spellings"),
    ];
    for (format, file, edit, cause) in cases {
        let error = format.edit(file, &edits(&[edit])).unwrap_err().to_string();
        assert!(error.contains(cause), "{edit:?}: {error}");
    }
}

#[test]
fn redis_lines_split_as_the_server_splits_them() {
    assert_eq!(redis_words(r#" a "b\x41\n c" 'd\'\n' "" "#).unwrap(), ["a", "bA\n c", "d'\\n", ""]);
    for line in ["\"a", "'a'b", "a\"", "\"a\\"] {
        assert_eq!(redis_words(line), None, "{line}");
    }
}

#[test]
fn an_accepted_edit_reads_back_and_changes_nothing_else() {
    let samples = [
        (Dotenv, "a=1\nb='x\ny'\n# c"),
        (ini(), "a=0\n[db]\na=1\nb\n[x]\nb=2"),
        (Json, r#"{"a": 1, "b": {"a": "x", "b": null}, "a.a": [1]}"#),
        (Properties, "a = 1 # c\nb : x\\\n y\nab \\"),
        (PropsPlus, "a.b = 1\r\nb = 'x'"),
        (PropsUltra, "--a=1\nb=2"),
        (Redis, "a 1\nb \"x y\"\na 2"),
        (Toml, "a = 1\nab = {a = 1}\n[b]\na = 'x'\n\"a.b\" = 2"),
        (Xml, "<r><a>1</a>\n<b><a>x</a><b/></b><a>2</a></r>"),
        (Yaml, "a: 1\nb:\n  a: |\n    x\n  b:\nab: [{a: ~}, []]"),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let marks: Vec<char> = "ab1 .-=:#;!\"'\\[]{}<>&$`*|,\n\r\té\u{a0}\u{85}".chars().collect();
    for (format, file) in samples {
        let before = format.read(file).unwrap();
        let mut accepted = 0;
        for _ in 0..1500 {
            let noise: String = (0..random.usize(..5)).map(|_| marks[random.usize(..marks.len())]).collect();
            let name = ["a", "b", "c", "a.b", "b.a", "b.b.c", "ab.c", &noise][random.usize(..8)];
            let key = if format == Xml { format!("r.{name}") } else { name.to_owned() };
            let value: String = (0..random.usize(..5)).map(|_| marks[random.usize(..marks.len())]).collect();
            let setting = (random.u8(..5) > 0).then(|| Setting::guess(&value));
            let Ok(edited) = format.edit(file, &[(key.clone(), setting.clone())]) else { continue };
            // `read` cannot tell where a key of several words ends.
            if format == Redis && key.contains(' ') {
                continue;
            }
            let mut expected = before.clone();
            match setting {
                Some(_) if format == Redis && value.is_empty() => expected.insert(key.clone(), "\"\"".into()),
                Some(_) => expected.insert(key.clone(), value),
                None => expected.remove(&key),
            };
            let mut after = format.read(&edited).unwrap();
            // An empty element may become a group, and the reverse.
            for settings in [&mut expected, &mut after] {
                settings
                    .retain(|name, value| !(value.is_empty() && format == Xml && key.starts_with(&format!("{name}."))));
            }
            assert_eq!(after, expected, "{format:?} {edited:?}");
            accepted += 1;
        }
        assert!(accepted > 100, "{format:?}");
    }
}
