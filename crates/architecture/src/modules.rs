//! The top-level modules of a crate must not import each other in a circle.
//!
//! What is inside one folder is one unit, and so are the items of `lib.rs`, which every module may use.

use std::collections::{BTreeMap, BTreeSet};

use crate::source;

type Graph = BTreeMap<String, BTreeSet<String>>;

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The first names of the paths that `text` begins with: `a` of `a::b`, and `a` and `d` of `{a::{b, c}, d}`.
fn first_names(text: &str) -> Vec<&str> {
    let mut names = Vec::from_iter(words(text).next());
    let mut depth = 0;
    for (index, character) in text.char_indices() {
        match character {
            '{' => depth += 1,
            '}' => depth -= 1,
            ',' if depth == 1 && !text[index + 1..].trim_start().starts_with('}') => {
                names.extend(words(&text[index..]).next());
            }
            _ => {}
        }
        if depth <= 0 {
            break;
        }
    }
    names
}

fn graph(folder: &str) -> Graph {
    let files = source::code(folder);
    let module_of = |file: &str| file.split('/').next().unwrap().to_owned();
    let modules = BTreeSet::from_iter(files.iter().map(|(file, _)| module_of(file)));
    // The module that each name in the crate's root comes from.
    let mut origins = BTreeMap::from_iter(modules.iter().map(|module| (module.as_str(), module.as_str())));
    let root = files.iter().find(|(file, _)| file == "lib").map_or("", |(_, code)| code);
    for import in root.split("use ").skip(1).filter_map(|rest| rest.split(';').next()) {
        let mut module = None;
        for word in words(import) {
            match modules.get(word) {
                Some(found) if import.contains(&format!("{word}::")) => module = Some(found.as_str()),
                _ => origins.extend(module.filter(|_| !modules.contains(word)).map(|module| (word, module))),
            }
        }
    }
    let mut graph = Graph::new();
    for (file, code) in files.iter().filter(|(file, _)| file != "lib" && file != "main") {
        let module = module_of(file);
        let is_top = *file == module || *file == format!("{module}/mod");
        let prefixes: &[&str] = if is_top { &["crate::", "super::"] } else { &["crate::"] };
        let names = prefixes.iter().flat_map(|prefix| code.split(prefix).skip(1)).flat_map(first_names);
        let used = names.filter_map(|name| origins.get(name)).filter(|used| **used != module);
        graph.entry(module.clone()).or_default().extend(used.map(|used| used.to_string()));
    }
    graph
}

/// The imports that are part of a circle, or lie between two.
fn circles(mut graph: Graph) -> Graph {
    loop {
        let before = graph.clone();
        for used in graph.values_mut() {
            used.retain(|module| before.contains_key(module));
        }
        graph.retain(|module, used| !used.is_empty() && before.values().any(|others| others.contains(module)));
        if graph == before {
            return graph;
        }
    }
}

#[test]
fn a_circle_is_found() {
    assert_eq!(first_names("{a::{b, c}, d,\n}; e, f"), ["a", "d"]);
    assert_eq!(first_names("a::b(c, d)"), ["a"]);
    let mut graph = graph("runtime");
    assert!(graph["reconciler"].contains("queue"));
    graph.entry("queue".into()).or_default().insert("reconciler".into());
    assert!(circles(graph).contains_key("queue"));
}

#[test]
fn no_modules_import_each_other() {
    let found = source::crates().into_iter().map(|folder| (circles(graph(&folder)), folder));
    let found =
        found.filter(|(circles, _)| !circles.is_empty()).map(|(circles, folder)| format!("{folder}: {circles:?}"));
    let found = Vec::from_iter(found);
    assert!(found.is_empty(), "these modules are in a circle:\n{}", found.join("\n"));
}
