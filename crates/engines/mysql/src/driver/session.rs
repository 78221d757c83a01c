//! The agent's connections. Those to its own server use the administrative port, which no number of clients can use up.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use mysql_async::{Conn, Opts, OptsBuilder, SslOpts, Value, prelude::Queryable};
use tokio::sync::Mutex;

pub const NO_SUCH_TABLE: u16 = 1146;
pub const NO_SUCH_PLUGIN: u16 = 1524;

pub const USER: &str = "ashlar";
pub const ADDRESS: &str = "127.0.0.1";
/// MySQL's own choice, 33062, is among the ports that Linux gives to outgoing connections. An attempt that got it while
/// the server was starting would connect to itself, wait for ever, and keep the server from its port.
pub const PORT: u16 = 3506;
const _: () = assert!(PORT < 32_768);
const CLIENTS_PORT: u16 = 3306;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Nothing that the agent does is replicated unless it says so, and no global setting changes how it is read.
const SETUP: &str = "SET sql_log_bin = 0, sql_mode = '', autocommit = 1, wait_timeout = 31536000, \
                     max_execution_time = 0, transaction_read_only = 0, completion_type = 0, time_zone = '+00:00', \
                     sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_safe_updates = 0, \
                     information_schema_stats_expiry = 0, group_concat_max_len = 1048576, \
                     transaction_isolation = 'REPEATABLE-READ'";
/// The account is gone, has another password, is locked, has expired, or lacks a right.
const DENIALS: [u16; 7] = [1045, 1130, 1227, 1698, 1820, 1862, 3118];

/// By the column's name. NULL is empty.
#[derive(Clone, Default, PartialEq)]
pub struct Row(BTreeMap<String, String>);

impl Row {
    #[cfg(test)]
    pub fn of<const N: usize>(columns: [(&str, &str); N]) -> Self {
        Self(columns.map(|(name, value)| (name.into(), value.into())).into())
    }

    pub fn columns(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter()
    }
}

impl std::ops::Index<&str> for Row {
    type Output = str;

    fn index(&self, column: &str) -> &str {
        self.0.get(column).map_or("", String::as_str)
    }
}

/// One connection, opened when it is needed. Its statements run in the order of the calls, and to their end even if the
/// caller is cancelled: a cancelled statement must not take effect after a later one.
pub struct Session {
    options: Opts,
    connection: Arc<Mutex<Option<Conn>>>,
}

impl Session {
    pub fn new(password: &str) -> Self {
        // The user may demand TLS. On loopback there is nothing for a certificate to prove.
        Self::with(over_tls(ADDRESS, PORT, None).init(vec![SETUP]), USER, password)
    }

    pub fn at_peer(address: &str, trust: Trust, user: &str, password: &str) -> Self {
        Self::with(over_tls(address, CLIENTS_PORT, trust).init(vec![SETUP]), user, password)
    }

    /// As a client would log in to this server: through the socket if one is given, or else through the port.
    pub fn of_client(socket: Option<&Path>, user: &str, password: &str) -> Self {
        let options = match socket {
            Some(path) => OptsBuilder::default().socket(Some(path.to_string_lossy())),
            None => over_tls(ADDRESS, CLIENTS_PORT, None),
        };
        Self::with(options, user, password)
    }

    fn with(options: OptsBuilder, user: &str, password: &str) -> Self {
        let options = options.user(Some(user)).pass(Some(password));
        Self {
            options: options.max_allowed_packet(Some(64 << 20)).wait_timeout(Some(31_536_000)).into(),
            connection: Arc::default(),
        }
    }

    /// A session with the same login, for statements that may take long and must hold nothing else up.
    pub fn another(&self) -> Self {
        Self { options: self.options.clone(), connection: Arc::default() }
    }

    /// The rows of the last statement that has any.
    pub async fn rows(&self, statements: &str) -> Result<Vec<Row>> {
        let mut slot = self.connection.clone().lock_owned().await;
        let options = self.options.clone();
        let statements = statements.to_owned();
        let work = async move {
            // Somebody may have killed the kept connection, or the server is a new one.
            let is_alive = if let Some(kept) = slot.as_mut() { kept.ping().await.is_ok() } else { false };
            let connection = match slot.take().filter(|_| is_alive) {
                Some(kept) => slot.insert(kept),
                None => slot.insert(connect(options, CONNECT_TIMEOUT).await?),
            };
            let mut result = connection.query_iter(statements).await?;
            let mut last = Vec::new();
            while !result.is_empty() {
                let rows: Vec<mysql_async::Row> = result.collect().await?;
                if !rows.is_empty() {
                    last = rows;
                }
            }
            result.drop_result().await?;
            Ok::<_, mysql_async::Error>(last.iter().map(by_name).collect())
        };
        Ok(tokio::spawn(work).await??)
    }

    pub async fn row(&self, statements: &str) -> Result<Row> {
        Ok(self.rows(statements).await?.pop().unwrap_or_default())
    }

    pub async fn run(&self, statements: &str) -> Result<()> {
        self.rows(statements).await.map(drop)
    }

    /// Disconnects properly, since the server counts a connection that just ends as aborted.
    pub async fn close(&self) -> Result<()> {
        let Some(connection) = self.connection.lock().await.take() else { return Ok(()) };
        Ok(connection.disconnect().await?)
    }

    /// Closes in the background, so as not to wait for a cancelled statement.
    pub fn close_later(self) {
        tokio::spawn(async move { self.close().await });
    }
}

/// The server speaks first, so a connection that is made as the server dies may never end. It would hold up every later
/// statement of its session.
async fn connect(options: Opts, limit: Duration) -> mysql_async::Result<Conn> {
    tokio::time::timeout(limit, Conn::new(options)).await.map_err(std::io::Error::from)?
}

/// The file of the authorities that must have signed a certificate, and a name that it must have.
pub type Trust = Option<(String, String)>;

fn over_tls(address: &str, port: u16, trust: Trust) -> OptsBuilder {
    let tls = SslOpts::default();
    let tls = match trust {
        Some((authorities, name)) => tls
            .with_disable_built_in_roots(true)
            .with_root_certs(vec![PathBuf::from(authorities).into()])
            .with_danger_tls_hostname_override(Some(name)),
        None => tls.with_danger_accept_invalid_certs(true).with_danger_skip_domain_validation(true),
    };
    OptsBuilder::default().ip_or_hostname(address).tcp_port(port).prefer_socket(false).ssl_opts(tls)
}

fn by_name(row: &mysql_async::Row) -> Row {
    let text = |index| match row.as_ref(index) {
        Some(Value::Bytes(bytes)) => String::from_utf8_lossy(bytes).into_owned(),
        _ => String::new(),
    };
    Row(row
        .columns_ref()
        .iter()
        .enumerate()
        .map(|(index, column)| (column.name_str().into_owned(), text(index)))
        .collect())
}

pub fn literal(text: &str) -> String {
    Value::from(text).as_sql(false)
}

pub fn identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// The quoted name from a row with the columns `db` and `name`.
pub fn full_name(row: &Row) -> String {
    format!("{}.{}", identifier(&row["db"]), identifier(&row["name"]))
}

pub fn is_access_denied(error: &anyhow::Error) -> bool {
    error_code(error).is_some_and(|code| DENIALS.contains(&code))
}

pub fn error_code(error: &anyhow::Error) -> Option<u16> {
    if let mysql_async::Error::Server(refusal) = error.downcast_ref()? { Some(refusal.code) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_server_that_never_greets_is_given_up() {
        let silent = std::net::TcpListener::bind((ADDRESS, 0)).unwrap();
        let options = over_tls(ADDRESS, silent.local_addr().unwrap().port(), None);
        let error = connect(options.into(), Duration::from_millis(50)).await.unwrap_err();
        assert!(error.to_string().contains("timed out"), "{error}");
    }
}
