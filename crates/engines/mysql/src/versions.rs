//! The versions of MySQL, and their images.

use ashlar_engine_replication::definitions::Series;

pub const SERIES: &[Series] = &[
    Series {
        name: "8.0",
        releases: &[("8.0.33", "8.0.33"), ("8.0.35", "8.0.35"), ("8.0.45", "8.0.45"), ("8.0.46", "8.0.46")],
    },
    Series {
        name: "8.4",
        releases: &[("8.4.0", "8.4.0"), ("8.4.2", "8.4.2"), ("8.4.9", "8.4.9"), ("8.4.10", "8.4.10")],
    },
];
