//! The versions of PostgreSQL, and their images.

use ashlar_api::ImageRule;
use ashlar_engine_kit::definitions::strings;
use ashlar_engine_replication::definitions::Series;

pub const REPOSITORY: &str = "docker.io/library/postgres";
/// CloudNativePG builds these from the same Debian packages as the official image has. Its `standard` has pgvector.
const WITH_VECTOR: &str = "ghcr.io/cloudnative-pg/postgresql";
const WITH_POSTGIS: &str = "ghcr.io/cloudnative-pg/postgis";

/// For each of [`SERIES`], the oldest minor version that has an image with pgvector.
const FIRST_WITH_VECTOR: [u8; 5] = [15, 10, 6, 2, 0];
/// A tag names the release of PostGIS too. Each release, newest first, with the first minor versions that have it.
const FIRST_WITH_POSTGIS: [(&str, [u8; 5]); 4] = [
    ("3.6.4", [23, 18, 14, 10, 4]),
    ("3.6.3", [22, 17, 13, 9, 3]),
    ("3.6.1", [20, 15, 11, 7, 1]),
    ("3.6.0", [19, 14, 10, 6, 0]),
];
const POSTGIS: [&str; 6] = [
    "address_standardizer",
    "postgis",
    "postgis_raster",
    "postgis_sfcgal",
    "postgis_tiger_geocoder",
    "postgis_topology",
];

/// Tags name their Debian release, since another C library may sort text differently and so corrupt indexes.
pub const SERIES: &[Series] = &[
    Series {
        name: "14",
        releases: &[
            ("14.7.2", "14.7-bullseye"),
            ("14.8.0", "14.8-bookworm"),
            ("14.18.0", "14.18-bookworm"),
            ("14.23.0", "14.23-bookworm"),
        ],
    },
    Series {
        name: "15",
        releases: &[("15.7.0", "15.7-bookworm"), ("15.13.0", "15.13-bookworm"), ("15.18.0", "15.18-bookworm")],
    },
    Series {
        name: "16",
        releases: &[("16.4.0", "16.4-bookworm"), ("16.9.0", "16.9-bookworm"), ("16.14.0", "16.14-bookworm")],
    },
    Series { name: "17", releases: &[("17.5.0", "17.5-bookworm"), ("17.10.0", "17.10-bookworm")] },
    Series { name: "18", releases: &[("18.1.0", "18.1-bookworm"), ("18.4.0", "18.4-bookworm")] },
];

/// The smallest image comes first.
pub fn image_rules(series: &Series) -> Vec<ImageRule> {
    let index = SERIES.iter().position(|known| known.name == series.name).unwrap_or_default();
    let rule = |image: String, extensions: &[&str], first: [u8; 5]| ImageRule {
        // KubeBlocks writes 17.5 as 17.5.0.
        versions: format!(r"^({}\.\d+)(\.0)?$", series.name),
        min_version: format!("{}.{}", series.name, first[index]),
        image,
        extensions: strings(extensions),
        ..Default::default()
    };
    let all = [&POSTGIS[..], &["vector"]].concat();
    let postgis = |(release, first)| rule(format!("{WITH_POSTGIS}:${{1}}-{release}-standard-bookworm"), &all, first);
    let plain = rule(format!("{REPOSITORY}:${{1}}-bookworm"), &[], [0; 5]);
    let vector = rule(format!("{WITH_VECTOR}:${{1}}-standard-bookworm"), &["vector"], FIRST_WITH_VECTOR);
    [plain, vector].into_iter().chain(FIRST_WITH_POSTGIS.map(postgis)).collect()
}
