//! The versions of PostgreSQL, and their images.

use ashlar_engine_replication::definitions::Series;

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
