//! Grants, by which a BackupRepo's gateway knows which folders a worker may use.
//!
//! The operator signs a grant with a key that only it and the gateway have. So the gateway needs no state, and a
//! namespace that reads its workers' Secrets learns nothing that opens another namespace's backups.

use jiff::Timestamp;
use ring::hmac;
use serde::{Deserialize, Serialize};

pub const PORT: u16 = 3504;
/// The name of the only bucket that the gateway serves, whatever the store's bucket is called.
pub const BUCKET: &str = "backups";
/// The signing key, in the gateway's Secret.
pub const KEY_FILE: &str = "gateway.key";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    /// The namespace of the worker.
    pub namespace: String,
    /// Folders in which the worker may do anything.
    pub owned: Vec<String>,
    /// Folders that the worker may only read, and only before `readable_until`.
    pub readable: Vec<String>,
    pub readable_until: Option<Timestamp>,
}

/// The parts of a path between its slashes, without empty ones.
pub fn segments(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|segment| !segment.is_empty())
}

/// Whether `path` is the folder or lies in it. Some stores take a backslash for a slash, so none may occur.
pub fn is_within(path: &str, folder: &str) -> bool {
    let mut rest = segments(path);
    segments(folder).all(|segment| rest.next() == Some(segment))
        && rest.all(|segment| ![".", ".."].contains(&segment) && !segment.contains('\\'))
}

impl Grant {
    pub fn may_write(&self, path: &str) -> bool {
        self.owned.iter().any(|folder| is_within(path, folder))
    }

    pub fn may_read(&self, path: &str, now: Timestamp) -> bool {
        let is_current = self.readable_until.is_some_and(|end| now < end);
        self.may_write(path) || (is_current && self.readable.iter().any(|folder| is_within(path, folder)))
    }

    /// Returns the token that a worker presents: the grant and its HMAC.
    pub fn sign(&self, key: &[u8]) -> String {
        let text = serde_json::to_vec(self).unwrap_or_default();
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &text);
        format!("{}.{}", hex::encode(text), hex::encode(tag))
    }

    /// Returns the grant in a token, if the token was signed with this key.
    pub fn verify(token: &str, key: &[u8]) -> Option<Self> {
        let (text, tag) = token.split_once('.')?;
        let text = hex::decode(text).ok()?;
        let tag = hex::decode(tag).ok()?;
        hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, key), &text, &tag).ok()?;
        serde_json::from_slice(&text).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grant() -> Grant {
        Grant {
            namespace: "a".into(),
            owned: vec!["/site/a".into()],
            readable: vec!["/site/b/db/today".into()],
            readable_until: Timestamp::from_second(100).ok(),
        }
    }

    #[test]
    fn a_grant_opens_its_folders_and_nothing_beside_or_above_them() {
        let grant = grant();
        let [early, late] = [99, 100].map(|second| Timestamp::from_second(second).unwrap());
        for path in ["site/a", "/site/a/", "site/a/db/today/data.zst"] {
            assert!(grant.may_write(path) && grant.may_read(path, late), "{path}");
        }
        for path in ["", "site", "site/ab/x", "site/a/../b/x", "site/a/..\\b/x", "a", "site/b/db/today-2/data.zst"] {
            assert!(!grant.may_write(path) && !grant.may_read(path, early), "{path}");
        }
        let readable = "site/b/db/today/data.zst";
        assert!(grant.may_read(readable, early) && !grant.may_read(readable, late) && !grant.may_write(readable));
    }

    #[test]
    fn a_token_is_valid_only_with_its_key_and_its_own_text() {
        let token = grant().sign(b"key");
        assert_eq!(Grant::verify(&token, b"key"), Some(grant()));
        let wider = Grant { owned: vec!["/site".into()], ..grant() }.sign(b"guess");
        let spliced = format!("{}.{}", wider.split_once('.').unwrap().0, token.split_once('.').unwrap().1);
        for forged in [&wider, &spliced, "", ".", "zz.zz"] {
            assert_eq!(Grant::verify(forged, b"key"), None, "{forged}");
        }
    }
}
