//! The agent's log: standard error, with secrets masked.

use std::io::{self, Write};

use crate::Context;

pub fn start(context: &Context) {
    let context = context.clone();
    tracing_subscriber::fmt().with_ansi(false).with_writer(move || Masked(context.clone())).init();
}

/// Writes to standard error with secrets masked. Each event arrives in one write, so no secret is split.
struct Masked(Context);

impl Write for Masked {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(self.0.secrets().mask(&String::from_utf8_lossy(event)).as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
