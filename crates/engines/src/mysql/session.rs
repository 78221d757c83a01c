//! The agent's connections, to the administrative port, which no number of clients can use up.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use mysql_async::{Conn, Opts, OptsBuilder, SslOpts, Value, prelude::Queryable};
use tokio::sync::Mutex;

pub const USER: &str = "ashlar";
pub const ADDRESS: &str = "127.0.0.1";
/// MySQL's own choice, 33062, is among the ports that Linux gives to outgoing connections. An attempt that got it while
/// the server was starting would connect to itself, wait for ever, and keep the server from its port.
pub const PORT: u16 = 3506;
const _: () = assert!(PORT < 32_768);

/// Nothing that the agent does is replicated unless it says so, and no global setting changes how it is read.
const SETUP: &str = "SET sql_log_bin = 0, sql_mode = '', autocommit = 1, wait_timeout = 31536000, \
                     max_execution_time = 0, transaction_read_only = 0";

/// By the column's name. NULL is empty.
#[derive(Default)]
pub struct Row(BTreeMap<String, String>);

impl Row {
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

/// One connection, made when it is needed. Its statements run in the order in which they were asked for, and to their
/// end even if the caller has gone: one that was given up must not take effect after a later one.
pub struct Session {
    options: Opts,
    connection: Arc<Mutex<Option<Conn>>>,
}

impl Session {
    pub fn new(password: &str) -> Self {
        let options = OptsBuilder::default().ip_or_hostname(ADDRESS).tcp_port(PORT).prefer_socket(false);
        let options = options.user(Some(USER)).pass(Some(password)).init(vec![SETUP]);
        // The user may demand TLS. On loopback there is nothing for a certificate to prove.
        let unchecked =
            SslOpts::default().with_danger_accept_invalid_certs(true).with_danger_skip_domain_validation(true);
        let options = options.ssl_opts(unchecked);
        Self {
            options: options.max_allowed_packet(Some(64 << 20)).wait_timeout(Some(31_536_000)).into(),
            connection: Arc::default(),
        }
    }

    /// For what may take long, and must hold nothing else up.
    pub fn another(&self) -> Self {
        Self { options: self.options.clone(), connection: Arc::default() }
    }

    /// The rows of the last statement that has any.
    pub async fn rows(&self, statements: &str) -> Result<Vec<Row>> {
        let (mut slot, options, statements) =
            (self.connection.clone().lock_owned().await, self.options.clone(), statements.to_owned());
        let work = async move {
            // Somebody may have killed the kept connection, or the server is a new one.
            let is_alive = if let Some(kept) = slot.as_mut() { kept.ping().await.is_ok() } else { false };
            let connection = match slot.take().filter(|_| is_alive) {
                Some(kept) => slot.insert(kept),
                None => slot.insert(Conn::new(options).await?),
            };
            let (mut result, mut last) = (connection.query_iter(statements).await?, Vec::new());
            while !result.is_empty() {
                let rows: Vec<mysql_async::Row> = result.collect().await?;
                last = if rows.is_empty() { last } else { rows };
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

    /// The server counts a connection that just ends as aborted.
    pub async fn close(&self) -> Result<()> {
        let Some(connection) = self.connection.lock().await.take() else { return Ok(()) };
        Ok(connection.disconnect().await?)
    }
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

pub fn error_code(error: &anyhow::Error) -> Option<u16> {
    if let mysql_async::Error::Server(refusal) = error.downcast_ref()? { Some(refusal.code) } else { None }
}
