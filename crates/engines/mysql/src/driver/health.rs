//! Tells damaged files from other faults, and a blocked server from a hung one.

use std::io;

use tokio::{io::AsyncReadExt, net::TcpStream};

use super::session::{ADDRESS, PORT};

/// The beginnings of errors that no setting and no lack of resources can cause.
const DAMAGE: [&str; 8] = [
    "Checksum mismatch in datafile",
    "Header page consists of zero bytes",
    "Header page contains inconsistent data",
    "Database page corruption on disk",
    "Corrupted page",
    "Cannot create redo log files because data files are corrupt",
    "Missing redo log file",
    "No valid checkpoint found",
];

pub fn is_damage(log_error: &str) -> bool {
    DAMAGE.iter().any(|words| log_error.starts_with(words))
}

/// Reads the start of the handshake, which the server sends before it looks at any account.
pub async fn handshake() -> io::Result<u8> {
    TcpStream::connect((ADDRESS, PORT)).await?.read_u8().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_wrong_with_the_data_itself_is_damage() {
        let shows_damage = |line| super::super::log_error(line).is_some_and(is_damage);
        assert!(shows_damage("0 [ERROR] [MY-012224] [InnoDB] Checksum mismatch in datafile: ./ibdata1, Space ID:0"));
        assert!(!shows_damage("0 [ERROR] [MY-010020] [Server] Data Dictionary initialization failed."));
        assert!(!shows_damage("0 [ERROR] [MY-012681] [InnoDB] mmap(137035776 bytes) failed; errno 12"));
    }
}
