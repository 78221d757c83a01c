//! The definitions of Redis and Valkey. They differ in little but names, so each is put together from shared
//! YAML with `${name}` blanks. The result is what anyone could have written by hand.

use std::sync::LazyLock;

use serde_json::json;

use ashlar_engine_kit::fill;

struct Engine {
    name: &'static str,
    image: &'static str,
    /// What follows the major version in a definition's name.
    suffix: &'static str,
    /// The releases of each major version, oldest first.
    majors: &'static [(u8, &'static [&'static str])],
    kinds: &'static [Kind],
}

const ENGINES: [Engine; 2] = [
    Engine {
        name: "redis",
        image: "docker.io/library/redis",
        suffix: "-1.0.0",
        majors: &[(7, REDIS_7), (8, REDIS_8)],
        kinds: &[Kind::Server, Kind::Sentinel, Kind::Cluster],
    },
    Engine {
        name: "valkey",
        image: "docker.io/valkey/valkey",
        suffix: "",
        majors: &[(8, &["8.0.0", "8.0.1", "8.0.9", "8.1.0", "8.1.3", "8.1.8"]), (9, &["9.0.0", "9.0.4", "9.1.0"])],
        kinds: &[Kind::Server, Kind::Sentinel],
    },
];

const REDIS_7: &[&str] =
    &["7.0.6", "7.2.4", "7.2.7", "7.2.10", "7.2.11", "7.2.12", "7.2.14", "7.4.2", "7.4.5", "7.4.6", "7.4.7", "7.4.9"];
const REDIS_8: &[&str] =
    &["8.0.1", "8.0.3", "8.0.4", "8.0.5", "8.2.1", "8.2.2", "8.2.3", "8.2.6", "8.4.0", "8.4.3", "8.6.3"];

#[derive(Clone, Copy)]
enum Kind {
    Server,
    Sentinel,
    Cluster,
}

impl Kind {
    /// The name of the container, of its port, of the driver and of the ComponentVersion.
    fn name(self, engine: &Engine) -> String {
        match self {
            Self::Server => engine.name.to_owned(),
            Self::Sentinel => format!("{}-sentinel", engine.name),
            Self::Cluster => format!("{}-cluster", engine.name),
        }
    }

    fn text(self) -> String {
        let (own, roles) = match self {
            Self::Server => (include_str!("server.yaml"), include_str!("roles.yaml")),
            Self::Sentinel => (include_str!("sentinel.yaml"), ""),
            Self::Cluster => (include_str!("cluster.yaml"), include_str!("roles.yaml")),
        };
        [include_str!("common.yaml"), own, include_str!("vars.yaml"), roles].concat()
    }
}

/// The definitions and templates, as YAML streams.
pub fn manifests() -> Vec<&'static str> {
    static ALL: LazyLock<Vec<String>> = LazyLock::new(|| {
        let mut all = vec![include_str!("cluster-template.yaml").to_owned()];
        for engine in &ENGINES {
            all.push(fill(include_str!("server-template.yaml"), &[("engine", engine.name)]));
            for &kind in engine.kinds {
                all.extend(component_definitions(engine, kind));
                all.push(component_version(engine, kind));
                all.extend(parameters_definitions(engine, kind));
            }
        }
        all.push(include_str!("topologies.yaml").to_owned());
        all
    });
    ALL.iter().map(String::as_str).collect()
}

fn component_definitions(engine: &Engine, kind: Kind) -> impl Iterator<Item = String> {
    engine.majors.iter().map(move |(major, releases)| {
        let name = kind.name(engine);
        let blanks = [
            ("definition", &*format!("{name}-{major}{}", engine.suffix)),
            ("container", &name),
            ("service", if matches!(kind, Kind::Sentinel) { "sentinel" } else { engine.name }),
            ("engine", engine.name),
            // Sentinel has no command for it.
            ("reloads", if matches!(kind, Kind::Sentinel) { "false" } else { "true" }),
            ("image", engine.image),
            ("paths", &upgrade_paths(engine, kind)),
            ("version", releases.last().copied().unwrap_or_default()),
        ];
        fill(&kind.text(), &blanks)
    })
}

/// A minor version may write files and commands that the one before cannot read. A Sentinel has no data.
fn upgrade_paths(engine: &Engine, kind: Kind) -> String {
    let releases = engine.majors.iter().flat_map(|(_, releases)| *releases).filter(|_| !matches!(kind, Kind::Sentinel));
    let mut series = Vec::from_iter(releases.filter_map(|version| Some(version.rsplit_once('.')?.0)));
    series.dedup();
    let later = series.iter().enumerate().map(|(index, name)| ((*name).to_owned(), json!(series[index + 1..])));
    serde_json::Value::Object(later.collect()).to_string()
}

fn parameters_definitions(engine: &Engine, kind: Kind) -> impl Iterator<Item = String> {
    let template = match kind {
        Kind::Server => Some(format!("{}-replication-config", engine.name)),
        Kind::Cluster => Some("redis-cluster-config".into()),
        Kind::Sentinel => None,
    };
    engine.majors.iter().filter_map(move |(major, _)| {
        let definition = format!("{}-{major}{}", kind.name(engine), engine.suffix);
        let place = json!({
            "componentDef": format!("{}-{major}", kind.name(engine)),
            "templateName": template.as_ref()?,
            "fileName": format!("{}.conf", engine.name),
            "fileFormatConfig": {"format": "redis"},
            // A change of the template would restart the pods.
            "defaultValues": {"maxmemory-policy": "noeviction"},
        });
        let listed_as = format!("{}-{major}", engine.name);
        Some(ashlar_engine_kit::parameters::definition(
            &definition,
            include_str!("../../parameters.tsv"),
            &listed_as,
            place,
        ))
    })
}

fn component_version(engine: &Engine, kind: Kind) -> String {
    let name = kind.name(engine);
    let rules = engine.majors.iter();
    let rules = rules.map(|(major, releases)| json!({"compDefs": [format!("{name}-{major}")], "releases": releases}));
    let releases = engine.majors.iter().flat_map(|(_, releases)| *releases).map(|version| {
        json!({"name": version, "serviceVersion": version, "images": {&name: format!("{}:{version}", engine.image)}})
    });
    let version = json!({
        "apiVersion": "apps.kubeblocks.io/v1",
        "kind": "ComponentVersion",
        "metadata": {"name": name},
        "spec": {"compatibilityRules": rules.collect::<Vec<_>>(), "releases": releases.collect::<Vec<_>>()},
    });
    format!("{version:#}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_blank_is_filled_and_every_container_has_a_driver() {
        assert!(manifests().iter().all(|text| !text.contains("${")));
        for engine in &ENGINES {
            for kind in engine.kinds {
                assert!(crate::DRIVERS.iter().any(|driver| driver.name == kind.name(engine)));
            }
        }
    }
}
