//! The part of an image's check that every engine has.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::output;
use tokio::process::Command;

const TIMEOUT: Duration = Duration::from_secs(120);

/// Fails unless the command prints a version whose first `parts` numbers are those of `version`.
pub async fn ensure_series(program: &str, argument: &str, version: &str, parts: usize) -> Result<()> {
    let printed = async { output(Command::new(program).arg(argument).env("HOME", "/tmp"), TIMEOUT).await?.checked() };
    let printed = printed.await.with_context(|| format!("it has no {program} that runs"))?;
    let [found, wanted] = [printed.as_str(), version].map(|text| series(text, parts));
    ensure!(found == wanted, ashlar_protocol::image::wrong_series(program, &found, version));
    Ok(())
}

fn series(text: &str, parts: usize) -> String {
    let mut words = text.split(|c: char| c.is_whitespace() || c == '=');
    let version = words.find(|word| word.starts_with(|c: char| c.is_ascii_digit())).unwrap_or_default();
    Vec::from_iter(version.split(|c: char| !c.is_ascii_digit()).take(parts)).join(".")
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_engine_prints_its_series() {
        for (printed, parts, series) in [
            ("postgres (PostgreSQL) 17.5 (Debian 17.5-1.pgdg120+1)", 1, "17"),
            ("postgres (PostgreSQL) 19beta1", 1, "19"),
            ("/usr/sbin/mysqld  Ver 8.4.9-1 for Linux on x86_64", 2, "8.4"),
            ("Redis server v=7.2.4 sha=00000000:0 bits=64", 2, "7.2"),
            ("4.1.6\n", 2, "4.1"),
        ] {
            assert_eq!(super::series(printed, parts), series);
        }
    }
}
