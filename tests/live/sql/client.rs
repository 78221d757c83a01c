//! One way to talk to both engines.

use anyhow::{Context, Result};
use mysql_async::prelude::Queryable;
use tokio_postgres::{NoTls, SimpleQueryMessage};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Postgres,
    MySql,
}

impl Engine {
    pub fn administrator(self) -> &'static str {
        if self == Self::Postgres { "postgres" } else { "root" }
    }
}

#[derive(Clone)]
pub struct Login {
    pub engine: Engine,
    pub host: String,
    pub user: String,
    pub password: String,
}

pub enum Client {
    Postgres(tokio_postgres::Client),
    MySql(Box<mysql_async::Conn>),
}

impl Login {
    pub async fn connect(&self) -> Result<Client> {
        Ok(match self.engine {
            Engine::Postgres => {
                let mut config = tokio_postgres::Config::new();
                config.host(&self.host).user(&self.user).password(&self.password).dbname("postgres");
                let (client, connection) = config.connect(NoTls).await?;
                tokio::spawn(connection);
                Client::Postgres(client)
            }
            Engine::MySql => {
                let options = mysql_async::OptsBuilder::default().ip_or_hostname(&self.host).prefer_socket(false);
                Client::MySql(Box::new(
                    mysql_async::Conn::new(options.user(Some(&self.user)).pass(Some(&self.password))).await?,
                ))
            }
        })
    }

    /// The first value, on a connection of its own.
    pub async fn value(&self, query: &str) -> Result<String> {
        self.connect().await?.column(query).await?.into_iter().next().context("there is no row")
    }

    pub async fn run(&self, statement: &str) -> Result<()> {
        self.connect().await?.column(statement).await.map(drop)
    }
}

impl Client {
    /// The first value of each row.
    pub async fn column(&mut self, query: &str) -> Result<Vec<String>> {
        Ok(match self {
            Self::Postgres(client) => {
                let first = |message| {
                    if let SimpleQueryMessage::Row(row) = message { row.get(0).map(String::from) } else { None }
                };
                client.simple_query(query).await?.into_iter().filter_map(first).collect()
            }
            Self::MySql(connection) => connection.query(query).await?,
        })
    }

    pub async fn pod(&mut self) -> Result<String> {
        let query =
            if let Self::Postgres(_) = self { "SELECT pg_read_file('/etc/hostname')" } else { "SELECT @@hostname" };
        Ok(self.column(query).await?.concat().trim().into())
    }
}
