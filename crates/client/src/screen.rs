//! Progress on standard error. On a terminal the lines change in place; in a pipe each new line is printed once.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub struct Screen {
    /// Hidden unless standard error is a terminal that can move its cursor.
    spinner: ProgressBar,
    started: Instant,
    shown: Mutex<Shown>,
}

#[derive(Default)]
struct Shown {
    step: Option<(String, Instant)>,
    details: Vec<String>,
    notices: HashSet<String>,
}

impl Default for Screen {
    fn default() -> Self {
        Self::new()
    }
}

impl Screen {
    pub fn new() -> Self {
        let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        if let Ok(style) = ProgressStyle::with_template("{spinner:.cyan} {prefix} {elapsed:.dim}{msg}") {
            spinner.set_style(style);
        }
        Self { spinner, started: Instant::now(), shown: Mutex::default() }
    }

    /// Ends the current step and begins another.
    pub fn step(&self, step: &str) {
        self.end_step();
        self.shown().step = Some((step.to_owned(), Instant::now()));
        if self.spinner.is_hidden() {
            self.log(step);
        } else {
            self.spinner.reset_elapsed();
            self.spinner.set_prefix(printable(step));
            self.spinner.enable_steady_tick(Duration::from_millis(120));
        }
    }

    /// Marks the current step as done.
    pub fn end_step(&self) {
        self.details(Vec::new());
        if let Some((step, began)) = self.shown().step.take() {
            self.spinner.set_prefix("");
            self.spinner.println(format!("✓ {} ({:.0} s)", printable(&step), began.elapsed().as_secs_f32()));
        }
    }

    /// Says what the current step is waiting for.
    pub fn details(&self, details: Vec<String>) {
        let mut shown = self.shown();
        if self.spinner.is_hidden() {
            for detail in details.iter().filter(|detail| !shown.details.contains(detail)) {
                self.log(&format!("  {detail}"));
            }
        } else {
            self.spinner.set_message(details.iter().map(|line| format!("\n  {}", printable(line))).collect::<String>());
        }
        shown.details = details;
    }

    /// Prints a line that stays, unless it has been printed before.
    pub fn notice(&self, notice: &str) {
        if !self.shown().notices.insert(notice.to_owned()) {
            return;
        }
        if self.spinner.is_hidden() {
            self.log(&format!("note: {notice}"));
        } else {
            self.spinner.println(format!("note: {}", printable(notice)));
        }
    }

    fn log(&self, line: &str) {
        // A closed pipe must not stop the work that it reports on.
        let _ = writeln!(io::stderr(), "[{:>3}s] {}", self.started.elapsed().as_secs(), printable(line));
    }

    fn shown(&self) -> MutexGuard<'_, Shown> {
        self.shown.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Replaces control characters. Messages quote what programs in pods have printed, and escape sequences in that must
/// not reach the user's terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}
