//! HashiCorp Vault as controllers see it: secrets that hold a login. Controllers only read them.

use std::{fmt, str::FromStr};

use ashlar_runtime::external::{self, External};
use serde::Serialize;

pub type Poll = external::Poll<Vault>;

const MAX_PATH_BYTES: usize = 1024;

/// The operator's Vault.
///
/// Each path counts as a server with one entity. Vault cannot list the values of secrets, and so a path that is slow to
/// read delays no other.
#[derive(Clone, Debug)]
pub struct Vault;

impl External for Vault {
    const NAME: &'static str = "Vault";

    type Connection = VaultPath;
    type Collection = ();
    type Id = ();
    type Entity = VaultSecret;
    type Guard = ();

    fn collection((): &()) {}

    fn first_id((): ()) {}

    fn difference(desired: &VaultSecret, held: &VaultSecret) -> Option<String> {
        (desired != held).then(|| "other values".into())
    }

    fn has_side_effects(_: &external::Change<Self>) -> bool {
        false
    }
}

/// The answers to a poll, whose queries all ask for the one secret.
pub fn listings(poll: &Poll, observation: external::Observation<Vault>) -> Vec<external::Listing<Vault>> {
    vec![observation.map(|secret| Vec::from_iter(secret.map(|secret| ((), secret)))); poll.queries.len()]
}

/// The current version of a secret in a KV version 2 engine. It has no `Debug`, so that nothing can log it.
#[derive(Clone, PartialEq, Serialize)]
pub struct VaultSecret {
    /// None if the key is absent, or is not text.
    pub username: Option<String>,
    pub password: Option<String>,
    /// The namespaces that may use the secret. `*` stands for all.
    pub allowed_namespaces: Vec<String>,
}

/// A path in Vault's API, after `/v1/`. No segment is empty, or leads out of the segment before it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct VaultPath(String);

/// Why a text is not a [`VaultPath`].
#[derive(Debug, PartialEq)]
pub enum InvalidPath {
    Empty,
    TooLong,
    ControlCharacter,
    DotSegment,
    NoDataSegment,
}

impl VaultPath {
    /// Accepts only the form `MOUNT/data/NAME`. Elsewhere in Vault, a mere read can issue credentials.
    pub fn of_secret(text: &str) -> Result<Self, InvalidPath> {
        let path: Self = text.parse()?;
        if path.0.contains("/data/") { Ok(path) } else { Err(InvalidPath::NoDataSegment) }
    }

    pub fn segments(&self) -> impl Iterator<Item = &str> {
        self.0.split('/')
    }
}

impl FromStr for VaultPath {
    type Err = InvalidPath;

    /// Drops surplus slashes, as Vault's own client does.
    fn from_str(text: &str) -> Result<Self, InvalidPath> {
        let segments = Vec::from_iter(text.split('/').filter(|segment| !segment.is_empty()));
        if segments.is_empty() {
            Err(InvalidPath::Empty)
        } else if text.len() > MAX_PATH_BYTES {
            Err(InvalidPath::TooLong)
        } else if text.contains(char::is_control) {
            Err(InvalidPath::ControlCharacter)
        } else if segments.iter().any(|segment| matches!(*segment, "." | "..")) {
            Err(InvalidPath::DotSegment)
        } else {
            Ok(Self(segments.join("/")))
        }
    }
}

impl fmt::Display for VaultPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for InvalidPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => f.write_str("is empty"),
            Self::TooLong => write!(f, "is longer than {MAX_PATH_BYTES} bytes"),
            Self::ControlCharacter => f.write_str("has a line break or another control character"),
            Self::DotSegment => f.write_str("has . or .. as a segment"),
            Self::NoDataSegment => f.write_str("lacks /data/ between the mount and the secret's name"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_loses_surplus_slashes_and_cannot_climb() {
        let parse = |text: &str| text.parse::<VaultPath>().map(|path| path.to_string());
        assert_eq!(parse("/secret//data/a..b/"), Ok("secret/data/a..b".into()));
        assert_eq!(parse("//"), Err(InvalidPath::Empty));
        assert_eq!(parse("secret/../../ui"), Err(InvalidPath::DotSegment));
        assert_eq!(parse("secret/.\t./ui"), Err(InvalidPath::ControlCharacter));
        assert_eq!(parse(&"a".repeat(MAX_PATH_BYTES + 1)), Err(InvalidPath::TooLong));
    }

    #[test]
    fn the_path_of_a_secret_has_data_between_a_mount_and_a_name() {
        assert!(VaultPath::of_secret("teams/kv/data/a/b").is_ok());
        for text in ["secret/mq", "/data/mq", "secret/data/", "database/creds/admin"] {
            assert_eq!(VaultPath::of_secret(text), Err(InvalidPath::NoDataSegment), "{text}");
        }
    }
}
