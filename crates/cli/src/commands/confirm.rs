//! Asks the user to confirm before data is destroyed, and shows in which namespace and context that is.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};
use ashlar_client::connection::Connection;
use ashlar_client::screen::printable;

/// Fails unless `--yes` was given, or the user types the Cluster's name at a terminal.
pub fn ask(connection: &Connection, cluster: &str, loss: &str, has_agreed: bool) -> Result<()> {
    let warning = printable(&format!("{}: {loss}", connection.title(cluster)));
    ensure!(has_agreed || io::stdin().is_terminal(), "{warning}. Give --yes to go ahead");
    writeln!(io::stderr(), "{warning}.")?;
    if !has_agreed {
        write!(io::stderr(), "Type its name to go ahead: ")?;
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(answer.trim() == cluster, "that is not its name, so nothing was changed");
    }
    Ok(())
}
