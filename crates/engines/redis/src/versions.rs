//! The versions of Redis and of Valkey, and their images.

use ashlar_engine_kit::{Revision, definitions::minor_versions};

/// Redis or Valkey. Their definitions differ in little but names.
pub struct Product {
    pub name: &'static str,
    /// The image's name without a tag.
    repository: &'static str,
    /// Makes the name of a ComponentDefinition in a revision.
    pub definition_name: fn(Revision, &str) -> String,
    pub has_cluster_mode: bool,
    pub series: &'static [Series],
}

/// The releases of one major version, which share a ComponentDefinition.
pub struct Series {
    pub major: u8,
    /// Oldest first.
    pub versions: &'static [&'static str],
}

pub const REDIS: Product = Product {
    name: "redis",
    repository: "docker.io/library/redis",
    definition_name: Revision::name,
    has_cluster_mode: true,
    series: &[
        Series {
            major: 7,
            versions: &[
                "7.0.6", "7.2.4", "7.2.7", "7.2.10", "7.2.11", "7.2.12", "7.2.14", "7.4.2", "7.4.5", "7.4.6", "7.4.7",
                "7.4.9",
            ],
        },
        Series {
            major: 8,
            versions: &[
                "8.0.1", "8.0.3", "8.0.4", "8.0.5", "8.2.1", "8.2.2", "8.2.3", "8.2.6", "8.4.0", "8.4.3", "8.6.3",
            ],
        },
    ],
};

pub const VALKEY: Product = Product {
    name: "valkey",
    repository: "docker.io/valkey/valkey",
    definition_name: Revision::name_unless_first,
    has_cluster_mode: false,
    series: &[
        Series { major: 8, versions: &["8.0.0", "8.0.1", "8.0.9", "8.1.0", "8.1.3", "8.1.8"] },
        Series { major: 9, versions: &["9.0.0", "9.0.4", "9.1.0"] },
    ],
};

impl Product {
    pub fn image(&self, version: &str) -> String {
        format!("{}:{version}", self.repository)
    }

    /// Such as `8.2`, oldest first.
    pub fn minor_versions(&self) -> Vec<&'static str> {
        minor_versions(self.series.iter().flat_map(|series| series.versions))
    }
}

impl Series {
    pub fn newest(&self) -> &'static str {
        self.versions.last().copied().unwrap_or_default()
    }
}
