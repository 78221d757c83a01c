//! The `list` and `stat` commands. Scripts parse their output, so its format is fixed.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use serde::Serialize;

use crate::{Depth, Entry, Repository, names};

#[derive(clap::Args)]
pub struct Listing {
    #[arg(short, long, conflicts_with = "files_only")]
    dirs_only: bool,
    #[arg(short, long)]
    files_only: bool,
    #[arg(short, long)]
    recursive: bool,
    /// How many levels -r shows; 0 for all
    #[arg(long, default_value_t = 0)]
    max_depth: usize,
    #[arg(short, long, default_value = "path")]
    sort: Order,
    #[arg(long)]
    reverse: bool,
    /// In Unix seconds; 0 for no limit
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    newer_than: i64,
    /// In Unix seconds; 0 for no limit
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    older_than: i64,
    /// A pattern for the last part of the path, with *, ? and []
    #[arg(long)]
    name: Option<glob::Pattern>,
    #[arg(short, long, default_value = "short")]
    output_format: OutputFormat,
    path: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Order {
    Path,
    Size,
    Mtime,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OutputFormat {
    Short,
    Long,
    Json,
}

#[derive(Serialize)]
struct Line<'a> {
    path: &'a str,
    size: u64,
    mtime: i64,
    mtime_str: String,
    is_dir: bool,
}

#[derive(Serialize)]
struct Totals {
    dirs: usize,
    entries: usize,
    files: usize,
    total_size: u64,
}

impl<'a> Line<'a> {
    fn of(entry: &'a Entry) -> Self {
        let mtime = entry.modified.as_second();
        let mtime_str = format!("{:.0}", entry.modified);
        Self { path: &entry.path, size: entry.bytes, mtime, mtime_str, is_dir: entry.is_folder }
    }
}

impl Listing {
    fn shows(&self, entry: &Entry, levels_above: usize) -> bool {
        let time = entry.modified.as_second();
        let name = entry.path.rsplit('/').next().unwrap_or_default();
        !(if entry.is_folder { self.files_only } else { self.dirs_only })
            && (self.max_depth == 0 || entry.path.split('/').count() <= levels_above.saturating_add(self.max_depth))
            && (self.newer_than == 0 || time > self.newer_than)
            && (self.older_than == 0 || time < self.older_than)
            && self.name.as_ref().is_none_or(|pattern| pattern.matches(name))
    }

    pub async fn print(&self, repository: &Repository) -> Result<()> {
        let mut entries =
            repository.list(&self.path, if self.recursive { Depth::All } else { Depth::Children }).await?;
        let levels_above = names::segments(&self.path)?.len();
        entries.retain(|entry| self.shows(entry, levels_above));
        // The sort is stable, so equal entries stay in the order of their paths.
        entries.sort_by(|a, b| {
            let order = match self.sort {
                Order::Path => a.path.cmp(&b.path),
                Order::Size => a.bytes.cmp(&b.bytes),
                Order::Mtime => a.modified.cmp(&b.modified),
            };
            if self.reverse { order.reverse() } else { order }
        });
        let lines = Vec::from_iter(entries.iter().map(Line::of));
        let mut out = BufWriter::new(io::stdout().lock());
        if self.output_format == OutputFormat::Json {
            writeln!(out, "{}", serde_json::to_string_pretty(&lines)?)?;
        } else {
            for Line { path, size, mtime_str, is_dir, .. } in lines {
                if self.output_format == OutputFormat::Long {
                    write!(out, "{mtime_str}\t{size}\t")?;
                }
                writeln!(out, "{path}{}", if is_dir { "/" } else { "" })?;
            }
        }
        Ok(out.flush()?)
    }
}

pub async fn print_totals(repository: &Repository, path: &str, as_json: bool) -> Result<()> {
    let all = repository.list(path, Depth::All).await?;
    let entries = all.len();
    let dirs = all.iter().filter(|entry| entry.is_folder).count();
    let files = entries - dirs;
    let total_size = all.iter().map(|entry| entry.bytes).sum();
    let text = if as_json {
        serde_json::to_string(&Totals { dirs, entries, files, total_size })?
    } else {
        format!("TotalSize: {total_size}\nEntries: {entries}\nDirs: {dirs}\nFiles: {files}")
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}
