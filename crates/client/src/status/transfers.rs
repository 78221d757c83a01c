//! The backups and restores of a Cluster that are moving data now.

use std::time::Duration;

use anyhow::Result;
use ashlar_api::backup::{Backup, Restore, TransferProgress};
use ashlar_planner::AnyObject;
use indicatif::{HumanBytes, HumanDuration};
use serde::Serialize;

use super::selector;
use crate::connection::Connection;

#[derive(Serialize)]
pub struct Transfer {
    /// `Backup` or `Restore`.
    pub kind: String,
    pub name: String,
    #[serde(flatten)]
    pub progress: TransferProgress,
}

impl Transfer {
    pub fn all(backups: &[Backup], restores: &[Restore]) -> Vec<Self> {
        let of = |object: &dyn AnyObject, progress: &Option<TransferProgress>| {
            Some(Self { kind: object.kind().to_string(), name: object.name().into(), progress: progress.clone()? })
        };
        let backups = backups.iter().filter_map(|backup| of(backup, &backup.status.as_ref()?.progress));
        backups.chain(restores.iter().filter_map(|restore| of(restore, &restore.status.as_ref()?.progress))).collect()
    }

    pub async fn read(connection: &Connection, cluster: &str) -> Result<Vec<Self>> {
        let own = selector(cluster);
        let (backups, restores) = tokio::try_join!(connection.list(&own), connection.list(&own))?;
        Ok(Self::all(&backups, &restores))
    }

    pub fn line(&self) -> String {
        format!("{} {}: {}", self.kind, self.name, self.text())
    }

    /// Such as `1.00 GiB of 4.00 GiB, 100.00 MiB/s, 31 seconds left`.
    pub fn text(&self) -> String {
        let size = |bytes: i64| HumanBytes(bytes.unsigned_abs());
        let TransferProgress { bytes, bytes_per_second, seconds_left, total_bytes } = self.progress;
        let total = total_bytes.map(|total| format!(" of {}", size(total))).unwrap_or_default();
        let left =
            seconds_left.filter(|seconds| *seconds > 0).map(|seconds| Duration::from_secs(seconds.unsigned_abs()));
        let left = left.map(|left| format!(", {} left", HumanDuration(left))).unwrap_or_default();
        format!("{}{total}, {}/s{left}", size(bytes), size(bytes_per_second))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_known_is_said() {
        let text = |total_bytes, seconds_left| {
            let progress = TransferProgress { bytes: 1 << 30, bytes_per_second: 100 << 20, seconds_left, total_bytes };
            Transfer { kind: String::new(), name: String::new(), progress }.text()
        };
        assert_eq!(text(Some(4 << 30), Some(31)), "1.00 GiB of 4.00 GiB, 100.00 MiB/s, 31 seconds left");
        assert_eq!(text(None, None), "1.00 GiB, 100.00 MiB/s");
    }
}
