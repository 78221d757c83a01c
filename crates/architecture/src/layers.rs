//! Which crate may depend on which.

use crate::source;

/// The folders that a crate's dependencies may be in, for the crates of the operator and of the engines.
/// A name that ends with `/` stands for every crate in that folder.
fn allowed(folder: &str) -> Option<Vec<&'static str>> {
    let below_controllers = ["api", "config", "protocol", "kinds", "runtime", "controllers/shared"];
    let controllers = |others: &[&'static str]| [&below_controllers, others].concat();
    Some(match folder {
        "api" | "config" | "protocol" => vec![],
        "kinds" => vec!["api"],
        "runtime" => vec!["api", "kinds", "protocol"],
        "controllers/workload" => controllers(&["controllers/backup"]),
        "controllers/apps" => controllers(&["controllers/backup", "controllers/workload"]),
        "controllers/operations" => controllers(&["controllers/backup", "controllers/workload", "controllers/apps"]),
        _ if folder.starts_with("controllers/") => controllers(&[]),
        "planner" => controllers(&["controllers/"]),
        "operator" | "model" => vec!["api", "config", "protocol", "planner"],
        "engines/all" => vec!["api", "agent", "engines/"],
        _ if folder.starts_with("engines/") => {
            vec!["api", "config", "protocol", "agent", "repository", "engines/kit", "engines/replication"]
        }
        _ => return None,
    })
}

fn package_name(folder: &str) -> String {
    source::manifest(folder).split('"').nth(1).unwrap().into()
}

#[test]
fn dependencies_point_downward() {
    let crates = source::crates();
    let mut checked = 0;
    for folder in &crates {
        let Some(allowed) = allowed(folder) else { continue };
        let manifest = source::manifest(folder);
        let section = manifest.split("\n[").find(|section| section.starts_with("dependencies]")).unwrap_or_default();
        let names = Vec::from_iter(section.lines().filter_map(|line| line.split(['.', ' ']).next()));
        for used in crates.iter().filter(|other| names.contains(&package_name(other).as_str())) {
            let matches = |entry: &&str| used == entry || (entry.ends_with('/') && used.starts_with(entry));
            assert!(allowed.iter().any(matches), "crates/{folder} must not depend on crates/{used}");
            checked += 1;
        }
    }
    assert!(checked > 30, "only {checked} dependencies were found");
}

#[test]
fn the_runtime_names_no_kind() {
    let files = source::code("runtime");
    assert!(!files.is_empty());
    for (file, code) in files {
        let names_variant = code
            .split("Kind::")
            .skip(1)
            .any(|rest| rest.starts_with(|first: char| first.is_ascii_uppercase()) && !rest.starts_with("ALL"));
        assert!(!names_variant && !code.contains("k8s_openapi::api::"), "{file} names a kind");
    }
}
