//! `ashlar convert`.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ashlar_client::check::{Severity, convert};
use ashlar_client::text::count;

use crate::output::Answer;

#[derive(clap::Args)]
pub struct Options {
    /// A manifest, a folder of manifests, or - for standard input; several may follow
    #[arg(short, long = "file", value_name = "FILE", required = true, num_args = 1..)]
    files: Vec<PathBuf>,
    /// Replace the files, instead of printing the result
    #[arg(short, long)]
    in_place: bool,
}

pub fn run(options: &Options) -> Result<Answer> {
    ensure!(!options.in_place || options.files.iter().all(|file| file != "-"), "standard input cannot be replaced");
    let conversion = convert::run(&options.files)?;
    let mut printed = String::new();
    for (source, text) in &conversion.files {
        match &source.path {
            Some(path) if options.in_place && *text != source.text => {
                replace(path, text).with_context(|| format!("cannot write {}", source.name))?;
            }
            _ if options.in_place => {}
            _ if printed.is_empty() => printed += text,
            _ => printed += &format!("{}---\n{text}", if printed.ends_with('\n') { "" } else { "\n" }),
        }
    }
    let is_complete = conversion.findings.iter().all(|finding| finding.severity == Severity::Note);
    let findings: String = conversion.findings.iter().map(|finding| format!("{finding}\n")).collect();
    let rest = if is_complete { "" } else { " Those with a fault are as they were." };
    let _ = writeln!(std::io::stderr(), "{findings}Converted {}.{rest}", count(conversion.converted, "object"));
    Ok(Answer::new(printed, is_complete))
}

/// The file is whole at every moment. It keeps its permissions, and a link to it stays a link.
fn replace(path: &Path, text: &str) -> Result<()> {
    let path = path.canonicalize()?;
    let mut file = tempfile::NamedTempFile::new_in(path.parent().context("it is no file")?)?;
    file.write_all(text.as_bytes())?;
    file.as_file().set_permissions(fs::metadata(&path)?.permissions())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
