//! ClusterDefinitions and ComponentVersions, which select ComponentDefinitions by pattern.

use ashlar_api::{
    ClusterDefinition, ClusterDefinitionSpec, CompatibilityRule, ComponentVersion, ComponentVersionSpec, ImageRule,
    Release, Topology, TopologyComponent,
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
    /// The images of other versions, and those with extensions. Their `comp_defs` are filled in.
    pub rules: Vec<ImageRule>,
}

/// The rule that gives every patch release of these series an image. A series is such as `8.4`, and `${1}` in the image
/// stands for the version.
pub fn patch_releases<'a>(series: impl IntoIterator<Item = &'a str>, image: String) -> ImageRule {
    let series = Vec::from_iter(series.into_iter().map(|name| name.replace('.', r"\."))).join("|");
    ImageRule { versions: format!(r"^((?:{series})\.\d+)$"), image, ..Default::default() }
}

/// The series of these versions, such as `8.2` for `8.2.6`.
pub fn minor_versions<'a>(versions: impl IntoIterator<Item = &'a &'static str>) -> Vec<&'static str> {
    let mut minors = Vec::from_iter(versions.into_iter().filter_map(|version| Some(version.rsplit_once('.')?.0)));
    minors.dedup();
    minors
}

/// The versions of the container with this name.
pub fn component_version(container: &str, series: impl IntoIterator<Item = Releases>) -> ComponentVersion {
    let mut spec = ComponentVersionSpec::default();
    for Releases { definitions, images, rules } in series {
        spec.image_rules
            .extend(rules.into_iter().map(|rule| ImageRule { comp_defs: vec![definitions.clone()], ..rule }));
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
