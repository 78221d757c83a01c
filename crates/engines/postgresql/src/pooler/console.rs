//! PgBouncer's administration console, over its socket. The process's own user needs no password there.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::Result;
use ashlar_engine_kit::driver::Shared;
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};

use super::{LOOKUP_FUNCTION, LOOKUP_ROLE, PORT};
use crate::driver::with_server_message;

/// By the column's name. A NULL is left out.
pub type Row = BTreeMap<String, String>;

pub struct Console {
    socket_folder: PathBuf,
    client: Shared<Option<Arc<Client>>>,
}

impl Console {
    pub fn new(socket_folder: PathBuf) -> Self {
        Self { socket_folder, client: Shared::default() }
    }

    async fn connect(&self, user: &str, password: &str, database: &str) -> Result<Client> {
        let mut config = Config::new();
        config.host_path(&self.socket_folder).port(PORT).user(user).password(password).dbname(database);
        let (client, connection) = config.connect(NoTls).await.map_err(|error| with_server_message(error.into()))?;
        tokio::spawn(connection);
        Ok(client)
    }

    pub async fn run(&self, command: &str) -> Result<Vec<Row>> {
        let client = match self.client.get().filter(|client| !client.is_closed()) {
            Some(client) => client,
            None => Arc::new(self.connect("pgbouncer", "", "pgbouncer").await?),
        };
        self.client.set(Some(client.clone()));
        let messages = client.simple_query(command).await.map_err(|error| with_server_message(error.into()))?;
        let row = |message: &SimpleQueryMessage| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            let cells = row.columns().iter().enumerate();
            Some(
                cells
                    .filter_map(|(index, column)| Some((column.name().into(), row.try_get(index).ok()??.into())))
                    .collect(),
            )
        };
        Ok(messages.iter().filter_map(row).collect())
    }

    pub async fn is_paused(&self) -> Result<bool> {
        Ok(self.run("SHOW STATE").await?.iter().any(|row| has(row, "key", "paused") && has(row, "value", "yes")))
    }

    /// Ends the clients that are in a transaction on the server at this address. A lost node closes no connection, so
    /// they would hang, and keep their places in the pool.
    pub async fn disconnect_clients_of(&self, address: &str) -> Result<()> {
        let mut servers = self.run("SHOW SERVERS").await?;
        servers.retain(|server| has(server, "addr", address));
        if servers.is_empty() {
            return Ok(());
        }
        for client in self.run("SHOW CLIENTS").await? {
            let is_linked =
                client.get("link").is_some_and(|link| servers.iter().any(|server| has(server, "ptr", link)));
            if let Some(id) = client.get("id").filter(|_| is_linked) {
                // The client may have gone by itself.
                let _ = self.run(&format!("KILL_CLIENT {id}")).await;
            }
        }
        Ok(())
    }

    /// Looks a password up through the pooler, as the login of each client does.
    pub async fn try_lookup(&self, password: &str) -> Result<()> {
        let client = self.connect(LOOKUP_ROLE, password, "postgres").await?;
        let result = client.batch_execute(&format!("SELECT {LOOKUP_FUNCTION}('')")).await;
        result.map_err(|error| with_server_message(error.into()))
    }
}

pub fn has(row: &Row, column: &str, value: &str) -> bool {
    row.get(column).is_some_and(|held| held == value)
}
