//! `ashlar check`.

use std::path::PathBuf;

use anyhow::Result;
use ashlar_client::check;
use serde_json::json;

use crate::output::{Answer, Format};

#[derive(clap::Args)]
pub struct Options {
    /// A manifest, a folder of manifests, or - for standard input; several may follow
    #[arg(short, long = "file", value_name = "FILE", required = true, num_args = 1..)]
    files: Vec<PathBuf>,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub fn run(options: &Options) -> Result<Answer> {
    let report = check::run(&options.files)?;
    let is_ok = report.faults() == 0;
    let text = options.output.render(&json!({"ok": is_ok, "findings": report.findings}), || report.describe())?;
    Ok(Answer::new(text, is_ok))
}
