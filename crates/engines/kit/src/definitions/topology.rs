//! ClusterDefinitions and ComponentVersions, which select ComponentDefinitions by pattern.

use ashlar_api::{
    ClusterDefinition, ClusterDefinitionSpec, CompatibilityRule, ComponentVersion, ComponentVersionSpec, Release,
    Topology, TopologyComponent,
};

/// The first topology is the default.
pub fn cluster_definition(name: &str, mut topologies: Vec<Topology>) -> ClusterDefinition {
    if let Some(first) = topologies.first_mut() {
        first.default = true;
    }
    ClusterDefinition::new(name, ClusterDefinitionSpec { topologies })
}

/// Each component has a name, and a prefix or regular expression for its ComponentDefinitions.
/// A pattern must not be the whole name of a definition, since it would then select no later revision.
pub fn topology(name: &str, components: &[(&str, &str)]) -> Topology {
    let component = |&(name, pattern): &(&str, &str)| TopologyComponent {
        name: name.into(),
        comp_def: pattern.into(),
        ..Default::default()
    };
    Topology { name: name.into(), components: components.iter().map(component).collect(), ..Default::default() }
}

/// The versions that one ComponentDefinition can run, in any of its revisions.
pub struct Releases {
    /// A pattern for the definition's names.
    pub definitions: String,
    /// Each version with its image.
    pub images: Vec<(&'static str, String)>,
}

/// The versions of the container with this name.
pub fn component_version(container: &str, series: impl IntoIterator<Item = Releases>) -> ComponentVersion {
    let mut spec = ComponentVersionSpec::default();
    for Releases { definitions, images } in series {
        let releases = images.iter().map(|&(version, _)| version.to_owned()).collect();
        spec.compatibility_rules.push(CompatibilityRule { comp_defs: vec![definitions], releases });
        spec.releases.extend(images.into_iter().map(|(version, image)| Release {
            name: version.into(),
            service_version: version.into(),
            images: [(container.to_owned(), image)].into(),
            ..Default::default()
        }));
    }
    ComponentVersion::new(container, spec)
}
