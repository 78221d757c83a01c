//! Physical backups: the agent takes the part of the recipient in the clone plugin's protocol, and streams what the
//! server sends as a tar archive. So a backup needs no second server, and no room for a second copy of the data.
//!
//! The server sends each file as it is, then the pages that have changed meanwhile, and then the redo log. A file may
//! be created, renamed or dropped at any time. `docs/repositories.md` has the archive's format.

mod archive;
mod assemble;
mod connection;
mod descriptor;

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use ashlar_agent::Sink;

pub use self::assemble::assemble;
use self::{
    archive::Archive,
    connection::{Connection, ServerError},
    descriptor::Descriptor,
};
use super::{
    MySql, list,
    session::{Session, full_name},
    tables::non_innodb_tables,
};

const COM_INIT: u8 = 1;
const COM_EXECUTE: u8 = 4;
const COM_ACK: u8 = 5;
const COM_EXIT: u8 = 6;
const LOCATORS: u8 = 1;
const DESCRIPTOR: u8 = 2;
const DATA: u8 = 3;
const PROTOCOL_VERSION: u32 = 0x0102;
/// A wait of up to 300 s for a change of the schema, and the flag that lets such changes go on during the clone.
const DDL_TIMEOUT: u32 = 300 | 1 << 31;
const TOO_MANY_CLONES: u16 = 3634;
const RETRY_DELAY: Duration = Duration::from_secs(5);
/// The first release whose redo log is in `#innodb_redo`.
const FIRST_VERSION: [u32; 3] = [8, 0, 30];
const OUTSIDE_FILES: &str =
    "SELECT path AS path FROM information_schema.innodb_datafiles WHERE path LIKE '/%' OR path LIKE '../%'";

/// Ends the server's thread when dropped. After a connection merely closes, the server keeps the clone for minutes.
struct KillOnDrop(Option<(Session, u32)>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Some((session, id)) = self.0.take() {
            tokio::spawn(async move {
                let _ = session.run(&format!("KILL CONNECTION {id}")).await;
                session.close().await
            });
        }
    }
}

impl MySql {
    /// Why a clone would lack some of the data, if it would.
    pub async fn why_not_physical(&self) -> Result<Option<String>> {
        let session = self.maintenance.another();
        let version = session.row("SELECT substring_index(@@version, '-', 1) AS version").await?;
        let version = Vec::from_iter(version["version"].split('.').filter_map(|part| part.parse::<u32>().ok()));
        let tables = Vec::from_iter(non_innodb_tables(&session).await?.iter().map(full_name));
        let files = Vec::from_iter(session.rows(OUTSIDE_FILES).await?.iter().map(|row| row["path"].to_owned()));
        session.close_later();
        Ok(if version[..] < FIRST_VERSION[..] {
            Some("the server is older than 8.0.30".into())
        } else if !tables.is_empty() {
            Some(format!("these tables are not InnoDB: {}", list(&tables)))
        } else {
            (!files.is_empty()).then(|| format!("these files are outside the data directory: {}", list(&files)))
        })
    }

    pub async fn send_files(&self, sink: &mut Sink<'_>) -> Result<()> {
        let (mut connection, locator) = self.begin_clone().await?;
        let mut guard = KillOnDrop(Some((self.control.another(), connection.id)));
        // The server runs one clone at a time, and a primary without a standby matters more than a backup.
        tokio::select! {
            result = self.receive_clone(&mut connection, &locator, sink) => result?,
            () = self.clone_wanted.notified() => bail!("it has made way for a replica that must clone this server"),
        }
        connection.send(COM_EXIT, &[]).await?;
        connection.finish().await?;
        guard.0 = None;
        match self.why_not_physical().await? {
            Some(cause) => bail!("by now {cause}"),
            None => Ok(()),
        }
    }

    /// Waits for any other clone to end. Returns the connection, and the locator that names the clone.
    async fn begin_clone(&self) -> Result<(Connection, Vec<u8>)> {
        let attempt = async || {
            let mut connection = Connection::open(&self.password).await?;
            connection.send(COM_INIT, &[PROTOCOL_VERSION.to_le_bytes(), DDL_TIMEOUT.to_le_bytes()].concat()).await?;
            let mut locator = None;
            while let Some(response) = connection.response().await? {
                if let [LOCATORS, _, _, _, _, locators @ ..] = response {
                    locator = Some(locators.to_vec());
                }
            }
            anyhow::Ok((connection, locator.context("the server has named no clone")?))
        };
        loop {
            match attempt().await {
                Err(error) if error.downcast_ref().is_some_and(|error: &ServerError| error.code == TOO_MANY_CLONES) => {
                    tokio::time::sleep(RETRY_DELAY).await
                }
                result => return result.context("cannot begin a clone"),
            }
        }
    }

    async fn receive_clone(&self, connection: &mut Connection, locator: &[u8], sink: &mut Sink<'_>) -> Result<()> {
        let mut archive = Archive::new(sink);
        let mut announced = None;
        connection.send(COM_EXECUTE, &[]).await?;
        while let Some(response) = connection.response().await? {
            match response {
                [DESCRIPTOR, _engine, _locator, bytes @ ..] => match Descriptor::parse(bytes)? {
                    Descriptor::Ignored => {}
                    Descriptor::StageBegins(stage) => archive.begin_stage(stage).await?,
                    Descriptor::StageEnds { acknowledgement } => self.acknowledge(locator, &acknowledgement).await?,
                    Descriptor::File(file) => archive.describe(file).await?,
                    Descriptor::Data(data) => announced = Some(data),
                },
                [DATA, bytes @ ..] => {
                    let data = announced.take().context("the server has sent data that it did not announce")?;
                    ensure!(data.length as usize == bytes.len(), "the server has sent other data than it announced");
                    archive.write(&data, bytes).await?;
                }
                _ => bail!("the server has sent a response that is not known"),
            }
        }
        archive.finish().await
    }

    /// The server waits for this before its next stage, and reads it only from another connection.
    async fn acknowledge(&self, locator: &[u8], descriptor: &[u8]) -> Result<()> {
        let mut connection = Connection::open(&self.password).await?;
        let length = (descriptor.len() as u32).to_le_bytes();
        connection.send(COM_ACK, &[&0_u32.to_le_bytes(), locator, &length, descriptor].concat()).await?;
        connection.finish().await?;
        connection.send(COM_EXIT, &[]).await?;
        connection.finish().await
    }
}
