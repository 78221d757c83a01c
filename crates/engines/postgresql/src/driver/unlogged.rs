//! UNLOGGED tables and sequences. No replica has their rows, and every recovery empties them.

use std::{fs, io::Read, io::Seek, path::Path};

use anyhow::{Context as _, Result};
use ashlar_protocol::failover::{Position, Role};
use serde::Deserialize;

use super::{Postgres, history, notices::listed, number};

/// A sequence that belongs to an unlogged table goes with its rows.
const RELATIONS: &str = "SELECT format('%I.%I', nspname, relname) AS name, relkind = 'S' AS is_sequence \
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relpersistence = 'u' AND (relkind = 'r' \
    OR relkind = 'S' AND NOT EXISTS (SELECT FROM pg_depend JOIN pg_class t ON t.oid = refobjid AND t.relpersistence = 'u' \
    WHERE classid = 'pg_class'::regclass AND refclassid = classid AND objid = c.oid)) ORDER BY 1";
/// The databases with an unlogged table that has pages, judged by their files alone. Only a table's init fork is empty.
pub const DATABASES_WITH_ROWS: &str = "SELECT coalesce(json_agg(datname ORDER BY datname), '[]') FROM pg_database d \
    WHERE EXISTS (SELECT FROM pg_ls_dir('base/' || d.oid, true, false) file WHERE CASE WHEN file LIKE '%\\_init' \
    THEN (pg_stat_file('base/' || d.oid || '/' || file, true)).size = 0 \
    AND (pg_stat_file('base/' || d.oid || '/' || left(file, -5), true)).size > 0 END)";
const PAGE_BYTES: u64 = 8192;
const PAGE_HEADER_BYTES: u64 = 24;
const SEGMENT_HEADER_BYTES: u64 = 40;

#[derive(Deserialize)]
struct Relation {
    name: String,
    is_sequence: bool,
}

#[derive(Deserialize)]
struct Database {
    name: String,
}

/// The OIDs of the databases with unlogged relations. Each such relation has an init fork, from which recovery resets
/// it.
fn databases(data: &Path) -> Vec<u32> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let has_any = |folder: &Path| entries(folder).any(|file| file.file_name().to_string_lossy().ends_with("_init"));
    let folders = entries(&data.join("base")).filter(|folder| has_any(&folder.path()));
    folders.filter_map(|folder| folder.file_name().to_str()?.parse().ok()).collect()
}

/// The LSN at which a WAL record ends. The record must be shorter than a page.
fn end_of_record(start: u64, length: u64, segment_bytes: u64) -> u64 {
    let end = start + length.next_multiple_of(8);
    let next_page = (start / PAGE_BYTES + 1) * PAGE_BYTES;
    if end <= next_page {
        end
    } else if next_page.is_multiple_of(segment_bytes) {
        end + SEGMENT_HEADER_BYTES
    } else {
        end + PAGE_HEADER_BYTES
    }
}

impl Postgres {
    pub async fn unlogged(&self, only_with_data: bool) -> Result<Vec<String>> {
        let data = self.data.clone();
        let mut found = Vec::new();
        for oid in tokio::task::spawn_blocking(move || databases(&data)).await? {
            let query = format!("SELECT datname AS name FROM pg_database WHERE oid = {oid} AND datallowconn");
            for database in self.session.rows::<Database>(&query).await? {
                let connection = self.session.connect_to(&database.name).await?;
                connection.run("SET lock_timeout = '2s'").await?;
                for Relation { name, is_sequence } in connection.rows(RELATIONS).await? {
                    let has_data = if is_sequence {
                        format!("SELECT is_called FROM {name}")
                    } else {
                        format!("SELECT EXISTS (SELECT FROM ONLY {name})")
                    };
                    let name = format!("{}.{name}", database.name);
                    if !only_with_data
                        || connection.row(&has_data).await.with_context(|| format!("cannot read {name}"))? == ["t"]
                    {
                        found.push(name);
                    }
                }
            }
        }
        found.sort();
        Ok(found)
    }

    pub async fn ensure_nothing_is_unlogged(&self) -> Result<()> {
        let names = self.unlogged(true).await?;
        anyhow::ensure!(
            names.is_empty(),
            "it would empty {}, since no replica has UNLOGGED data. Keep the data with ALTER TABLE or ALTER SEQUENCE ... \
             SET LOGGED, or give it up with TRUNCATE",
            listed(&names)
        );
        Ok(())
    }

    /// Reads from its files the position of a primary that has unlogged relations and was shut down cleanly. Starting
    /// it as a standby to ask would empty them, though it may well be elected again.
    pub async fn position_after_clean_shutdown(&self) -> Result<Option<Position>> {
        let desired = self.context.configuration().and_then(|configuration| configuration.desired_role.clone());
        let is_election = desired.is_some_and(|desired| matches!(desired.role, Role::Detached { .. }));
        if !is_election || self.server.is_running() || self.is_standby() || databases(&self.data).is_empty() {
            return Ok(None);
        }
        let control = self.control().await?;
        let field = |label: &str| control.get(label).with_context(|| format!("pg_controldata shows no {label}"));
        let timeline = u32::try_from(number(field("Latest checkpoint's TimeLineID")?)?)?;
        let is_primary = !history::is_manually_promoted(&history::read(&self.data, timeline));
        if field("Database cluster state")? != "shut down" || !is_primary {
            return Ok(None);
        }
        let start = history::offset(field("Latest checkpoint location")?).context("the checkpoint has no location")?;
        let segment_bytes = number(field("Bytes per WAL segment")?)?;
        let name = history::segment_name(timeline, start, segment_bytes);
        let mut segment = fs::File::open(self.data.join("pg_wal").join(name))?;
        let mut length = [0; 4];
        segment.seek(std::io::SeekFrom::Start(start % segment_bytes))?;
        segment.read_exact(&mut length)?;
        let offset = end_of_record(start, u32::from_ne_bytes(length).into(), segment_bytes);
        Ok(Some(Position::Log { timeline, offset }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_ends_after_the_headers_that_its_last_record_crosses() {
        let segment = 16 << 20;
        let end = |start| end_of_record(start, 114, 16 << 20);
        assert_eq!(end(0x302_3AB8), 0x302_3B30);
        assert_eq!([end(8192 - 120), end(8192 - 8), end(segment - 8)], [8192, 8192 + 24 + 112, segment + 40 + 112]);
    }
}
