//! Tells damaged files from other faults, and a blocked server from a hung one.

use std::{io, path::Path};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

/// The beginnings of errors that no setting and no lack of resources can cause.
const DAMAGE: [&str; 8] = [
    "incorrect checksum in control file",
    "could not locate a valid checkpoint record",
    "could not locate required checkpoint record",
    "could not find redo location",
    "invalid page in block",
    "WAL contains references to invalid pages",
    "relation mapping file",
    "replication checkpoint has wrong",
];
/// These are not logged as FATAL or PANIC. Data of another major version is refused earlier, with another message.
const CONTROL_FILE_FAULTS: [&str; 2] =
    ["The database cluster was initialized with PG_CONTROL_VERSION", "could not find the database system"];
const FILE_FAULTS: [&str; 3] = ["could not open file", "could not read file", "could not read block"];
const MISSING_BYTES: [&str; 3] = [": No such file or directory", ": read ", ": Input/output error"];
const OWN_FOLDERS: [&str; 2] = ["\"global/", "\"base/"];
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];

pub fn control_file_fault(line: &str) -> Option<&str> {
    let text = line.strip_prefix("postgres: ").or(line.split_once("DETAIL:  ").map(|(_, text)| text));
    text.filter(|text| CONTROL_FILE_FAULTS.iter().any(|words| text.starts_with(words)))
}

pub fn is_damage(log_error: &str) -> bool {
    let begins = |all: &[&str]| all.iter().any(|words| log_error.starts_with(words));
    let has = |all: &[&str]| all.iter().any(|words| log_error.contains(words));
    begins(&DAMAGE)
        || begins(&CONTROL_FILE_FAULTS)
        || (begins(&FILE_FAULTS) && has(&OWN_FOLDERS) && has(&MISSING_BYTES))
}

/// Sends an SSLRequest, which a new backend answers before it reads any catalog.
pub async fn handshake(socket_folder: &Path) -> io::Result<u8> {
    let mut socket = UnixStream::connect(socket_folder.join(".s.PGSQL.5432")).await?;
    socket.write_all(&SSL_REQUEST).await?;
    socket.read_u8().await
}

/// A backend that is terminated while it waits for a standby reports no success to its client. The query avoids
/// `pg_stat_activity`, which would wait for a lock on the roles.
pub const DISCONNECT_WAITING_COMMITS: &str = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_get_activity(NULL) \
    WHERE wait_event = 'SyncRep' AND backend_type = 'client backend' AND application_name <> 'ashlar-agent'";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_control_file_that_is_blank_or_gone_is_damage_and_another_major_version_is_none() {
        let lines = [
            "UTC [11] DETAIL:  The database cluster was initialized with PG_CONTROL_VERSION 0, but the server was",
            "postgres: could not find the database system",
            "UTC [11] DETAIL:  The data directory was initialized by PostgreSQL version 17, which is not compatible",
        ];
        assert_eq!(lines.map(|line| super::super::log_error(line).is_some_and(is_damage)), [true, true, false]);
    }

    #[test]
    fn only_what_is_wrong_with_the_data_itself_is_damage() {
        for damage in [
            r#"could not read file "global/pg_control": read 5 of 296"#,
            r#"could not open file "base/5/1259": No such file or directory"#,
            "could not locate a valid checkpoint record at 0/3000080",
            "invalid page in block 0 of relation base/5/16384",
        ] {
            assert!(is_damage(damage), "{damage}");
        }
        for other in [
            r#"could not open file "global/pg_control": Permission denied"#,
            r#"could not open file "/etc/pki/tls/key.pem": No such file or directory"#,
            r#"could not access file "absent": No such file or directory"#,
            r#"database "invalid page in block" does not exist"#,
            "database files are incompatible with server",
            "could not map anonymous shared memory: Cannot allocate memory",
        ] {
            assert!(!is_damage(other), "{other}");
        }
    }
}
