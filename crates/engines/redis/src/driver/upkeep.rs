//! Undoing what administrators' commands do to the system accounts and the settings, and keeping their users.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use tokio::time::Instant;

use super::{
    link::Link,
    replica::State,
    server::{Restart, Server, TICK},
    users::{Address, Peers, neighbours},
    volume,
};

/// How long the driver may be shut out of its server before it starts that again.
const LOCKOUT_TIME: Duration = Duration::from_secs(10);

const REFUSALS: [&str; 4] = ["WRONGPASS", "has no permissions", "NOAUTH", "max number of clients"];

const ALL_RIGHTS: [&str; 3] = ["~*", "&*", "+@all"];

#[derive(Default)]
struct Memory {
    /// The rights of the driver's login, as the server spells them.
    rights: Option<String>,
    shut_out: Option<Instant>,
    /// The server has been a replica that took writes.
    has_diverged: bool,
}

/// Whether the server is there, and turns the driver away for its login or for want of a free connection.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
    error.chain().any(|cause| match cause.downcast_ref::<redis::RedisError>() {
        Some(error) => {
            REFUSALS.iter().any(|words| error.to_string().contains(words))
                || (error.is_connection_dropped() && !error.is_connection_refusal() && !error.is_timeout())
        }
        None => cause
            .downcast_ref()
            .is_some_and(|it: &std::io::Error| [ConnectionReset, UnexpectedEof].contains(&it.kind())),
    })
}

/// A primary that is being scaled in is in no list of members, and may be the only pod with the users.
fn with_primary(mut addresses: Vec<Address>, primary: Option<SocketAddr>) -> Vec<Address> {
    addresses.extend(primary.map(|primary| (primary.ip().to_string(), primary.port())));
    addresses
}

/// A connection that has not logged in is listed as one of `default`.
fn recent_default_clients(list: &str) -> Vec<u64> {
    let recent = |line: &str| {
        let field = |name: &str| line.split(' ').find_map(|field| field.strip_prefix(name));
        let is_recent = field("age=")?.parse::<u64>().ok()? <= LOCKOUT_TIME.as_secs();
        field("id=")?.parse().ok().filter(|_| is_recent && field("user=") == Some("default"))
    };
    list.lines().filter_map(recent).collect()
}

impl Server {
    /// Gives a server that has just started its users, with what any other pod knows of them.
    pub async fn load_users(&self, group: Vec<Address>) -> Peers {
        let mut peers = Peers::default();
        let _ = self.keep_users().await;
        let primary = self.info().await.ok().and_then(|info| info.follows);
        peers.read(self, with_primary(group, primary)).await;
        if let Err(error) = self.keep_users().await {
            self.complain(&error);
        }
        peers
    }

    pub async fn follow_users(&self, mut peers: Peers, group: impl Fn() -> Vec<Address>) {
        loop {
            tokio::time::sleep(TICK).await;
            let addresses = neighbours(&group(), &self.context.pod().fqdn);
            peers.read(self, with_primary(addresses, self.progress.get().follows)).await;
        }
    }

    /// Returns when the server has to be started again.
    pub async fn upkeep(&self) -> Restart {
        // `default` cannot be deleted, and a connection outlasts a change of its user's password.
        let spare = Link::new(&self.context.pod().ip, self.listening.client, &self.account).into_default();
        let mut memory = Memory::default();
        loop {
            tokio::time::sleep(TICK).await;
            let result = self.keep_logins(&spare, &mut memory).await;
            let is_shut_out = result.as_ref().is_err_and(is_refusal);
            memory.shut_out = is_shut_out.then(|| memory.shut_out.unwrap_or_else(Instant::now));
            let result = match result {
                Ok(()) => self.keep_rest(&mut memory).await,
                failed => failed,
            };
            if let Err(error) = result {
                self.complain(&error);
            }
            // Without a log, the data is only in the server's memory.
            let can_restart = || self.is_sentinel() || volume::has_log(&self.context);
            if memory.shut_out.is_some_and(|since| since.elapsed() >= LOCKOUT_TIME) && can_restart() {
                return Restart::ShutOut;
            }
            if memory.has_diverged && self.info().await.is_ok_and(|info| info.linked) {
                return Restart::Diverged;
            }
        }
    }

    async fn keep_logins(&self, spare: &Link, memory: &mut Memory) -> Result<()> {
        let own = &self.account.user;
        let login = self.account.login();
        let reset = ("ACL", "SETUSER", own, "reset", Vec::from_iter(&login), &ALL_RIGHTS);
        let mut was_broken = false;
        let found = match self.list_users().await {
            Ok(found) => found,
            Err(error) if is_refusal(&error) => {
                spare.run(&reset).await.map_err(|_| error)?;
                tracing::warn!("making user {own} again");
                was_broken = true;
                self.list_users().await?
            }
            Err(error) => return Err(error),
        };
        if memory.rights.is_none() {
            memory.rights.clone_from(&found.own_rights);
        }
        if found.logins[0] != login || found.own_rights != memory.rights {
            tracing::warn!("setting user {own} back");
            if self.link.run(&reset).await.is_err() {
                spare.run(&reset).await?;
            }
            memory.rights = None;
            was_broken = true;
        }
        if found.logins[1] != login {
            tracing::warn!("setting the password of user default back");
            self.link.run(("ACL", "SETUSER", "default", "resetpass", Vec::from_iter(&login))).await?;
        }
        if was_broken {
            // A Sentinel whose login has failed stays connected, and would take this server for dead.
            let clients: Vec<u8> = self.link.ask(("CLIENT", "LIST", "TYPE", "normal")).await?;
            for id in recent_default_clients(&String::from_utf8_lossy(&clients)) {
                self.link.run(("CLIENT", "KILL", "ID", id)).await?;
            }
        }
        // This opens the connection, and keeps it from being closed as idle.
        let _ = spare.run(("ACL", "WHOAMI")).await;
        Ok(())
    }

    async fn keep_rest(&self, memory: &mut Memory) -> Result<()> {
        self.keep_users().await?;
        if self.is_sentinel() {
            return self.account.rotate(&self.link, &["SENTINEL", "CONFIG", "SET", "sentinel-pass"]).await;
        }
        self.account.rotate(&self.link, &["CONFIG", "SET", "masterauth"]).await?;
        let drift = self.set_back().await?;
        memory.has_diverged = (memory.has_diverged || drift.was_writable) && self.state() != State::Primary;
        self.overridden.set(drift.remaining);
        Ok(())
    }
}
