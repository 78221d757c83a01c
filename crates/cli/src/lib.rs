//! The `ashlar` command: its flags, its output, and the commands that work with Clusters.

mod arguments;
mod commands;
mod output;
#[cfg(target_os = "linux")]
mod sandbox_images;
mod status_text;
mod target;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use ashlar_client::screen;
use clap::Parser;

use self::commands::Command;

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    if let Some(code) = ashlar_sandbox::run_helper() {
        return code;
    }
    let command = Command::parse_from(arguments::with_command_first(std::env::args_os().collect()));
    let answer = tokio::runtime::Runtime::new().context("cannot start").and_then(|runtime| {
        let answer = runtime.block_on(commands::run(command));
        // A read of standard input cannot be called off.
        runtime.shutdown_background();
        answer
    });
    match answer.and_then(|answer| output::print(&answer.text).map(|_| answer.code)) {
        Ok(code) => code.into(),
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {}", screen::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
