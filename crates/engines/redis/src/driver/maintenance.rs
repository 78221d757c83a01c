//! The loop that reverts clients' changes to the system users and the managed settings, and syncs the ACL users.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use tokio::time::Instant;

use super::{
    connection::Connection,
    replica::State,
    server::{Restart, Server, TICK},
    users::{Address, Peers, neighbours},
    volume,
};

/// How long the driver may be locked out of its server before it restarts the server.
const LOCKOUT_TIMEOUT: Duration = Duration::from_secs(10);

const REFUSALS: [&str; 4] = ["WRONGPASS", "has no permissions", "NOAUTH", "max number of clients"];

const ALL_RIGHTS: [&str; 3] = ["~*", "&*", "+@all"];

#[derive(Default)]
struct LoopState {
    /// The rights of the driver's ACL user, as the server lists them.
    rights: Option<String>,
    locked_out_since: Option<Instant>,
    /// The server has been a writable replica, so its data may differ from the primary's.
    has_diverged: bool,
}

/// Whether the server runs but refuses the driver, because of its credentials or because `maxclients` is reached.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
    error.chain().any(|cause| match cause.downcast_ref::<redis::RedisError>() {
        Some(error) => {
            REFUSALS.iter().any(|words| error.to_string().contains(words))
                || (error.is_connection_dropped() && !error.is_connection_refusal() && !error.is_timeout())
        }
        None => cause
            .downcast_ref()
            .is_some_and(|error: &std::io::Error| [ConnectionReset, UnexpectedEof].contains(&error.kind())),
    })
}

/// Adds the primary's address. A primary that is being scaled in is not listed, and may be the only pod with the users.
fn with_primary(mut addresses: Vec<Address>, primary: Option<SocketAddr>) -> Vec<Address> {
    addresses.extend(primary.map(|primary| (primary.ip().to_string(), primary.port())));
    addresses
}

/// The IDs of recent connections of `default`, which include those whose login has failed.
fn recent_default_clients(list: &str) -> Vec<u64> {
    let recent = |line: &str| {
        let field = |name: &str| line.split(' ').find_map(|field| field.strip_prefix(name));
        let is_recent = field("age=")?.parse::<u64>().ok()? <= LOCKOUT_TIMEOUT.as_secs();
        field("id=")?.parse().ok().filter(|_| is_recent && field("user=") == Some("default"))
    };
    list.lines().filter_map(recent).collect()
}

impl Server {
    /// Gives a server that has just started its ACL users, including the changes that other pods know of.
    pub async fn load_users(&self, group: Vec<Address>) -> Peers {
        let mut peers = Peers::default();
        let _ = self.sync_users().await;
        let primary = self.info().await.ok().and_then(|info| info.replica_of);
        peers.read(self, with_primary(group, primary)).await;
        if let Err(error) = self.sync_users().await {
            self.log_error(&error);
        }
        peers
    }

    pub async fn poll_peer_users(&self, mut peers: Peers, group: impl Fn() -> Vec<Address>) {
        loop {
            tokio::time::sleep(TICK).await;
            let addresses = neighbours(&group(), &self.context.pod().fqdn);
            peers.read(self, with_primary(addresses, self.progress.get().replica_of)).await;
        }
    }

    /// Runs the maintenance loop, and returns when the server has to be restarted.
    pub async fn maintain(&self) -> Restart {
        // A second way in: `default` cannot be deleted, and an open connection survives a change of its password.
        let fallback = Connection::new(&self.context.pod().ip, self.listening.client, &self.account).into_default();
        let mut state = LoopState::default();
        loop {
            tokio::time::sleep(TICK).await;
            let result = self.repair_logins(&fallback, &mut state).await;
            let is_locked_out = result.as_ref().is_err_and(is_refusal);
            state.locked_out_since = is_locked_out.then(|| state.locked_out_since.unwrap_or_else(Instant::now));
            let result = match result {
                Ok(()) => self.repair_users_and_config(&mut state).await,
                failed => failed,
            };
            if let Err(error) = result {
                self.log_error(&error);
            }
            // Without an AOF, a restart would lose data that is only in memory.
            let can_restart = || self.is_sentinel() || volume::has_aof(&self.context);
            if state.locked_out_since.is_some_and(|since| since.elapsed() >= LOCKOUT_TIMEOUT) && can_restart() {
                return Restart::LockedOut;
            }
            if state.has_diverged && self.info().await.is_ok_and(|info| info.linked) {
                return Restart::Diverged;
            }
        }
    }

    async fn repair_logins(&self, fallback: &Connection, state: &mut LoopState) -> Result<()> {
        let own = &self.account.user;
        let login = self.account.login();
        let reset = ("ACL", "SETUSER", own, "reset", Vec::from_iter(&login), &ALL_RIGHTS);
        let mut was_broken = false;
        let found = match self.list_users().await {
            Ok(found) => found,
            Err(error) if is_refusal(&error) => {
                fallback.run(&reset).await.map_err(|_| error)?;
                tracing::warn!("making user {own} again");
                was_broken = true;
                self.list_users().await?
            }
            Err(error) => return Err(error),
        };
        if state.rights.is_none() {
            state.rights.clone_from(&found.own_rights);
        }
        if found.logins[0] != login || found.own_rights != state.rights {
            tracing::warn!("setting user {own} back");
            if self.connection.run(&reset).await.is_err() {
                fallback.run(&reset).await?;
            }
            state.rights = None;
            was_broken = true;
        }
        if found.logins[1] != login {
            tracing::warn!("setting the password of user default back");
            self.connection.run(("ACL", "SETUSER", "default", "resetpass", Vec::from_iter(&login))).await?;
        }
        if was_broken {
            // A Sentinel whose login has failed stays connected, and would consider this server down.
            let clients: Vec<u8> = self.connection.ask(("CLIENT", "LIST", "TYPE", "normal")).await?;
            for id in recent_default_clients(&String::from_utf8_lossy(&clients)) {
                self.connection.run(("CLIENT", "KILL", "ID", id)).await?;
            }
        }
        // This opens the connection, and keeps it from being closed as idle.
        let _ = fallback.run(("ACL", "WHOAMI")).await;
        Ok(())
    }

    async fn repair_users_and_config(&self, state: &mut LoopState) -> Result<()> {
        self.sync_users().await?;
        if self.is_sentinel() {
            return self.account.rotate(&self.connection, &["SENTINEL", "CONFIG", "SET", "sentinel-pass"]).await;
        }
        self.account.rotate(&self.connection, &["CONFIG", "SET", "masterauth"]).await?;
        let drift = self.revert_drift().await?;
        state.has_diverged = (state.has_diverged || drift.was_writable) && self.state() != State::Primary;
        self.overridden.set(drift.remaining);
        Ok(())
    }
}
