//! The check that an image can run a Component's data. It runs in a pod of its own, before any replica gets the image.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The input of `ashlar-agent check-image`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ImageCheck {
    /// The Component's `serviceVersion`. The image must have a release of the same series.
    pub version: String,
    pub needs: Needs,
}

/// What a replica's data needs of an image. It is the output of the operation `list-needs`, as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Needs {
    /// The versions of each extension that are installed.
    pub extensions: BTreeMap<String, BTreeSet<String>>,
    pub libraries: BTreeSet<String>,
    /// The version of each of the C library's locales that indexes are sorted by. Empty if it has none.
    pub locales: BTreeMap<String, String>,
}

const SERIES: &str = " is of the series ";

/// The check's refusal of an image whose program is of another series than the Component's version.
pub fn wrong_series(program: &str, found: &str, version: &str) -> String {
    format!("its {program}{SERIES}{found}, and serviceVersion is {version}")
}

/// The image's series, from a message that holds [`wrong_series`].
pub fn found_series(message: &str) -> Option<&str> {
    Some(message.split_once(SERIES)?.1.split_once(',')?.0)
}
