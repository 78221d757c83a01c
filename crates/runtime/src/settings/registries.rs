//! Where pods get their images. The settings apply when a pod is created, so a change restarts no pod.

use std::{fmt, str::FromStr};

use serde::Serialize;

use crate::digest::digest;

/// The registry mirrors and pull secrets that every new pod gets.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Registries {
    pub mirrors: Vec<Mirror>,
    /// Names of Secrets, each in the pod's own namespace.
    pub pull_secrets: Vec<String>,
}

/// Has images under `source` pulled from `target`. Each is a registry's host, with or without a path.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Mirror {
    source: String,
    // Pods record a digest of this name.
    #[serde(rename = "copy")]
    target: String,
}

/// Why a text is not a [`Mirror`].
#[derive(Debug, thiserror::Error)]
pub enum InvalidMirror {
    #[error("a mirror is written SOURCE=MIRROR")]
    Syntax,
    #[error("{0:?} is not a registry, such as docker.io or mirror.example:5000/hub")]
    Registry(String),
}

impl FromStr for Mirror {
    type Err = InvalidMirror;

    fn from_str(text: &str) -> Result<Self, InvalidMirror> {
        let (source, target) = text.split_once('=').ok_or(InvalidMirror::Syntax)?;
        let registry = |text: &str| {
            let text = text.trim_end_matches('/');
            let is_part =
                |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c));
            let is_valid = text.split('/').all(is_part) && text.split('/').next().is_some_and(is_host);
            if is_valid { Ok(text.to_owned()) } else { Err(InvalidMirror::Registry(text.into())) }
        };
        Ok(Self { source: registry(source)?, target: registry(target)? })
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.source, self.target)
    }
}

impl Registries {
    /// The name under which `image` is pulled. The longest source wins, and an image that names a mirror is unchanged.
    pub fn locate(&self, image: &str) -> String {
        let full = full_name(image);
        let below = |registry: &str| full.strip_prefix(registry).filter(|rest| rest.starts_with('/'));
        let is_mirrored = self.mirrors.iter().any(|mirror| below(&mirror.target).is_some());
        let matches = self.mirrors.iter().filter_map(|mirror| Some((mirror, below(&mirror.source)?)));
        match matches.min_by_key(|(_, rest)| rest.len()) {
            Some((mirror, rest)) if !is_mirrored => format!("{}{rest}", mirror.target),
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

/// The name as a container runtime completes it: `redis:8` is `docker.io/library/redis:8`.
fn full_name(image: &str) -> String {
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
        let registries =
            Registries { mirrors: mirrors.map(|mirror| mirror.parse().unwrap()).into(), pull_secrets: vec![] };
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
