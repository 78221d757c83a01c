//! Where pods get their images. This is applied as each pod is made, so changing it restarts nothing that runs.

use std::{fmt, str::FromStr};

use serde::Serialize;

use crate::digest::digest;

#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Registries {
    pub mirrors: Vec<Mirror>,
    /// Names of Secrets, each in the pod's own namespace.
    pub pull_secrets: Vec<String>,
}

/// Each side is a registry's host, with or without a path.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Mirror {
    source: String,
    copy: String,
}

impl FromStr for Mirror {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (source, copy) = text.split_once('=').ok_or("a mirror is written SOURCE=MIRROR")?;
        let place = |text: &str| {
            let text = text.trim_end_matches('/');
            let is_part =
                |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c));
            let is_valid = text.split('/').all(is_part) && text.split('/').next().is_some_and(is_host);
            let fault = || format!("{text:?} is not a registry, such as docker.io or mirror.example:5000/hub");
            is_valid.then(|| text.to_owned()).ok_or_else(fault)
        };
        Ok(Self { source: place(source)?, copy: place(copy)? })
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.source, self.copy)
    }
}

impl Registries {
    /// The name under which `image` is pulled. One that already names a mirror stays as it is.
    pub fn locate(&self, image: &str) -> String {
        let whole = whole_name(image);
        let below = |place: &str| whole.strip_prefix(place).filter(|rest| rest.starts_with('/'));
        let is_copy = self.mirrors.iter().any(|mirror| below(&mirror.copy).is_some());
        let matches = self.mirrors.iter().filter_map(|mirror| Some((mirror, below(&mirror.source)?)));
        match matches.min_by_key(|(_, rest)| rest.len()) {
            Some((mirror, rest)) if !is_copy => format!("{}{rest}", mirror.copy),
            _ => image.to_owned(),
        }
    }

    /// A digest of the settings, for pods to record. None if there are no mirrors and no pull secrets.
    pub fn stamp(&self) -> Option<String> {
        (*self != Self::default()).then(|| digest(self))
    }
}

fn is_host(part: &str) -> bool {
    part.contains(['.', ':']) || part == "localhost"
}

/// As a container runtime completes it: `redis:8` is `docker.io/library/redis:8`.
fn whole_name(image: &str) -> String {
    let (host, path) = image.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or(("docker.io", image));
    let folder = if host == "docker.io" && !path.contains('/') { "library/" } else { "" };
    format!("{host}/{folder}{path}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_source_wins_and_no_image_is_mirrored_twice() {
        let mirrors = ["docker.io=m.example/hub/", "docker.io/valkey=docker.io/ours", "localhost=m.example:5000"];
        let registries = Registries { mirrors: mirrors.map(|it| it.parse().unwrap()).into(), pull_secrets: vec![] };
        for (image, wanted) in [
            ("redis:8.4", "m.example/hub/library/redis:8.4"),
            ("docker.io/redis@sha256:ab", "m.example/hub/library/redis@sha256:ab"),
            ("valkey/valkey:9", "docker.io/ours/valkey:9"),
            ("valkeyish/valkey:9", "m.example/hub/valkeyish/valkey:9"),
            ("localhost/a", "m.example:5000/a"),
            ("localhost:5000/a", "localhost:5000/a"),
            ("quay.io/a/b", "quay.io/a/b"),
        ] {
            assert_eq!([registries.locate(image), registries.locate(wanted)], [wanted; 2]);
        }
    }

    #[test]
    fn what_is_no_registry_is_refused() {
        for text in ["docker.io", "docker.io=", "docker.io=https://m.example", "library=m.example", "a.io=m.io/a b"] {
            assert!(text.parse::<Mirror>().is_err(), "{text}");
        }
    }
}
