//! The names in an engine's definitions, its drivers and its conformance data fit together.

use std::collections::BTreeSet;

use ashlar_engine_kit::OperationName;
use serde_json::Value;

use crate::{all_objects, items, name, objects_of, of_kind, text};

/// The arguments of every command in the value that starts the agent.
fn agent_commands(value: &Value) -> Vec<Vec<&str>> {
    let mut commands = Vec::new();
    if let [program, arguments @ ..] = items(&value["command"])
        && text(program).ends_with("/ashlar-agent")
    {
        commands.push(arguments.iter().map(text).collect());
    }
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    commands.extend(fields.chain(items(value)).flat_map(agent_commands));
    commands
}

fn assert_distinct<T: Ord + std::fmt::Debug>(items: impl IntoIterator<Item = T>) {
    let mut seen = BTreeSet::new();
    for item in items {
        assert!(!seen.contains(&item), "{item:?} is there twice");
        seen.insert(item);
    }
}

#[test]
fn each_command_of_the_agent_names_something_that_exists_and_each_driver_is_used() {
    let drivers = ashlar_engines::drivers();
    let driver = |name| drivers.iter().find(|driver| driver.name == name);
    let objects = all_objects();
    let mut unused = BTreeSet::from_iter(drivers.iter().map(|driver| driver.name));
    for object in &objects {
        for command in agent_commands(object) {
            let exists = match command[..] {
                ["run", name] => {
                    unused.remove(name);
                    driver(name).is_some()
                }
                ["driver", operation] => operation.parse::<OperationName>().is_ok(),
                ["worker", "restore", name] => driver(name).is_some_and(|driver| driver.restore.is_some()),
                ["worker", "take" | "archive"] | ["worker", "take", "--dump"] => true,
                _ => false,
            };
            assert!(exists, "{} runs `ashlar-agent {}`", name(object), command.join(" "));
        }
    }
    assert!(unused.is_empty(), "no definition runs {unused:?}");
}

#[test]
fn no_name_is_used_twice() {
    let engines = ashlar_engines::all();
    assert_distinct(engines.iter().map(|engine| engine.name).chain(["operator", "storage"]));
    assert_distinct(ashlar_engines::drivers().iter().map(|driver| driver.name));
    assert_distinct(engines.iter().flat_map(|engine| engine.examples).map(|example| example.file));
    assert_distinct(engines.iter().flat_map(|engine| engine.clients).flat_map(|client| client.service_kinds));
    assert_distinct(all_objects().iter().map(|object| (text(&object["kind"]), name(object))));
}

#[test]
fn each_conformance_test_has_its_examples_and_covers_the_engines_backups() {
    for engine in ashlar_engines::all() {
        let conformance = &engine.conformance;
        let is_own = engine.examples.iter().any(|example| example.file == conformance.example);
        assert!(is_own, "{} has no example {}", engine.name, conformance.example);
        for file in conformance.needs {
            assert!(ashlar_engines::example(file).is_some(), "{} needs the unknown example {file}", engine.name);
        }
        let has_backups = !of_kind(&objects_of([engine]), "BackupPolicyTemplate").is_empty();
        let tests_backups = conformance.skip_reason(ashlar_engines::conformance::Step::BackUpAndRestore).is_none();
        assert_eq!(has_backups, tests_backups, "{} must test its backups if and only if it has some", engine.name);
    }
}
