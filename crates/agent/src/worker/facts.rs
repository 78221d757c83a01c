//! The files of a built-in engine's backup, and the record that ties them to its parent.

use anyhow::{Context as _, Result, ensure};
use ashlar_protocol::{backup::FullBackup, gateway::segments};
use ashlar_repository::Repository;
use serde::{Deserialize, Serialize};

use super::read_json;

/// All of the data.
pub const DATA_FILE: &str = "data.zst";
/// In place of the data: what has changed since the parent.
pub const CHANGES_FILE: &str = "changes.zst";
pub const CHECKSUMS_FILE: &str = "blocks.zst";
/// It is written last, so the other files are complete if it exists.
pub const FACTS_FILE: &str = "facts.json.zst";
pub const MAX_CHAIN: usize = 1000;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Facts {
    #[serde(flatten)]
    pub backup: FullBackup,
    /// The UID of the worker that wrote the files. Only a backup that has a [`CHECKSUMS_FILE`] has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Only a backup that has a [`CHANGES_FILE`] has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Parent>,
}

#[derive(Serialize, Deserialize)]
pub struct Parent {
    /// The parent's folder, relative to this backup's.
    pub path: String,
    pub id: String,
}

/// Resolves a path that begins with `..`, so that an error names the folder as its Backup does.
pub fn resolve(folder: &str, relative: &str) -> String {
    let mut parts = Vec::from_iter(segments(folder));
    for part in relative.split('/').filter(|part| !part.is_empty()) {
        if part == ".." { _ = parts.pop() } else { parts.push(part) }
    }
    parts.iter().flat_map(|part| ["/", part]).collect()
}

impl Facts {
    pub async fn read(repository: &Repository, folder: &str) -> Result<Self> {
        read_json(repository, &format!("{folder}/{FACTS_FILE}"), true).await
    }

    /// The files that restore this backup: the data of a full backup, and then the changes of each increment.
    pub async fn chain(&self, repository: &Repository, folder: &str) -> Result<Vec<String>> {
        let mut files = Vec::new();
        let mut folder = folder.to_owned();
        let mut next = self.parent.as_ref().map(|parent| (parent.path.clone(), parent.id.clone()));
        while let Some((path, id)) = next {
            ensure!(files.len() < MAX_CHAIN, "it builds on more than {MAX_CHAIN} backups");
            files.push(format!("{folder}/{CHANGES_FILE}"));
            folder = resolve(&folder, &path);
            let facts = Self::read(repository, &folder).await.context("it needs the backup that it builds on")?;
            ensure!(facts.id == Some(id), "{folder} holds another backup than the one that it builds on");
            next = facts.parent.map(|parent| (parent.path, parent.id));
        }
        files.push(format!("{folder}/{DATA_FILE}"));
        files.reverse();
        Ok(files)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_facts_of_the_first_release_are_those_of_a_full_backup() {
        let text = r#"{"start":"2026-01-01T00:00:00Z","end":"2026-01-01T00:00:01Z","facts":{"series":"8.4"}}"#;
        let facts: Facts = serde_json::from_str(text).unwrap();
        assert!(facts.id.is_none() && facts.parent.is_none() && facts.backup.metadata["series"] == "8.4");
    }

    #[test]
    fn a_parent_is_found_beside_its_child() {
        assert_eq!(resolve("/ns/db/tuesday/", "../monday/"), "/ns/db/monday");
        assert_eq!(resolve("/ns/db/tuesday/shard", "../../monday/shard"), "/ns/db/monday/shard");
    }
}
