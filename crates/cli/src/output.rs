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

/// Writes to standard output. Returns false once the reader has closed the pipe, as `head` does.
pub fn print(text: &str) -> Result<bool> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context("cannot write the output"),
    }
}

/// Aligns rows in columns, and leaves out empty columns. Cells may be coloured, so the caller must make them printable.
pub fn table(headings: &[&str], mut rows: Vec<Vec<String>>) -> String {
    if !headings.is_empty() {
        rows.insert(0, headings.iter().map(|heading| style(heading).dim().to_string()).collect());
    }
    let mut widths = Vec::new();
    for row in &rows {
        widths.resize(widths.len().max(row.len()), 0);
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = measure_text_width(cell).max(*width);
        }
    }
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).filter(|(_, width)| **width > 0);
        let cells = Vec::from_iter(cells.map(|(cell, width)| pad_str(cell, *width, Alignment::Left, None)));
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
