//! What goes to standard output.

use std::io::{self, Write};

use anyhow::{Context, Result};
use console::{Alignment, measure_text_width, pad_str, style};
use serde::Serialize;

/// What a command ends with.
pub struct Answer {
    /// For standard output. Progress goes to standard error.
    pub text: String,
    /// The process's exit code.
    pub code: u8,
}

impl Answer {
    pub fn new(text: String, is_success: bool) -> Self {
        Self { text, code: (!is_success).into() }
    }
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Yaml,
}

impl Format {
    pub fn render(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<String> {
        match self {
            Self::Text => Ok(text()),
            Self::Json => ashlar_client::text::json_text(value),
            Self::Yaml => Ok(serde_saphyr::to_string(&serde_json::to_value(value)?)?),
        }
    }
}

/// Returns false once the reader has seen enough, as `head` does.
pub fn print(text: &str) -> Result<bool> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context("cannot write the output"),
    }
}

/// Cells may be coloured, so their text must be printable already.
pub fn table(heads: &[&str], rows: Vec<Vec<String>>) -> String {
    let heads =
        Some(Vec::from_iter(heads.iter().map(|head| style(head).dim().to_string()))).filter(|it| !it.is_empty());
    let rows = Vec::from_iter(heads.into_iter().chain(rows));
    let mut widths = Vec::new();
    for row in &rows {
        widths.resize(widths.len().max(row.len()), 0);
        widths.iter_mut().zip(row).for_each(|(width, cell)| *width = measure_text_width(cell).max(*width));
    }
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).filter(|(_, width)| **width > 0);
        let cells = Vec::from_iter(cells.map(|(cell, width)| pad_str(cell, *width, Alignment::Left, None)));
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
