//! Who may replicate, and who may acknowledge.
//!
//! A semi-synchronous primary counts the acknowledgement of any replica that offers one. So a replica offers them only
//! under a login named after its data ID, and the primary has that login only while that replica is a standby. None of
//! these logins is replicated.

use anyhow::{Context as _, Result};
use ashlar_engine_kit::driver::POLL_INTERVAL;
pub use ashlar_engine_replication::REPLICATOR;
use ashlar_engine_replication::driver::{Engine, Upstream};
use sha2::{Digest, Sha256};
use tokio::time::sleep;

use super::{
    MySql,
    passwords::run_despite_policy,
    session::{ADDRESS, Row, Session, USER, literal},
};

/// The login of a replica that does not acknowledge.
pub const REPLICA_LOGIN: &str = "ashlar_replica";
/// The user's policy would refuse the same password twice, or let it expire.
pub const NO_POLICY: &str = "PASSWORD HISTORY 0 PASSWORD REUSE INTERVAL 0 DAY PASSWORD EXPIRE NEVER";
/// For an account whose own plugin the server lacks, as after the import of a dump of 8.0's accounts into 8.4.
pub const WITH_PLUGIN: &str = "WITH caching_sha2_password";
const PREFIX: &str = "ashlar_standby_";
/// A replica needs these to clone, to compare its data with the primary's, and to commit an empty transaction there.
const REPLICA_PRIVILEGES: &str =
    "REPLICATION SLAVE, BACKUP_ADMIN, SELECT, LOCK TABLES, TRIGGER, SESSION_VARIABLES_ADMIN";
const UNRESTRICTED: &str = "REQUIRE NONE WITH MAX_QUERIES_PER_HOUR 0 MAX_UPDATES_PER_HOUR 0 MAX_CONNECTIONS_PER_HOUR 0 \
    MAX_USER_CONNECTIONS 0 ACCOUNT UNLOCK";

/// What the replication logins were made for, and their rows in `mysql.user` afterwards.
#[derive(Clone)]
pub struct ReplicationLogins {
    password: String,
    data_ids: Vec<String>,
    accounts: Vec<Row>,
}

/// The agent's own account.
#[derive(Clone, Default)]
pub struct OwnLogin {
    intact: Vec<Row>,
    last_seen: Vec<Row>,
}

pub fn standby_login(data_id: &str) -> String {
    format!("{PREFIX}{data_id}")
}

/// The password of the replication logins. MySQL truncates a replication password that is longer than 32 bytes.
pub fn derive_password(password: &str) -> String {
    format!("Aa1-{}", hex::encode(&Sha256::digest(password)[..14]))
}

pub fn data_id_of(login: &str) -> Option<&str> {
    login.strip_prefix(PREFIX)
}

/// The rows of `mysql.user` for the accounts that the driver has made under these names.
pub async fn accounts(session: &Session, names: &[&str]) -> Result<Vec<Row>> {
    let names = String::from_iter(names.iter().map(|name| format!(", {}", literal(name))));
    let query = format!(
        "SELECT u.*, (SELECT count(*) FROM mysql.global_grants g WHERE g.user = u.user AND g.host = u.host) AS grants \
         FROM mysql.user u WHERE user IN (NULL{names}) \
         AND (host = '%' OR (user, host) IN (('root', 'localhost'), ('{USER}', '{ADDRESS}'))) ORDER BY user, host"
    );
    session.rows(&query).await
}

fn replication_login_names(data_ids: &[String]) -> Vec<String> {
    data_ids.iter().map(|data_id| standby_login(data_id)).chain([REPLICA_LOGIN.into(), REPLICATOR.into()]).collect()
}

impl MySql {
    /// A connection to the primary. A primary with an older agent gives its replicas no right to read, so they log in
    /// as root.
    pub fn connect_to(&self, primary: &Upstream) -> Result<Session> {
        // All replicas have the same certificate.
        let trust = self.authorities(primary).map(|file| (file, self.context.pod().fqdn.clone()));
        Ok(match self.primary_changes.get() {
            Some(_) => Session::at_peer(&primary.address, trust, REPLICA_LOGIN, &derive_password(&primary.password)),
            None => Session::at_peer(&primary.address, trust, "root", &self.context.require("MYSQL_ROOT_PASSWORD")?),
        })
    }

    pub async fn remember_own_login(&self) -> Result<()> {
        let intact = accounts(&self.probe, &[USER]).await?;
        self.own_login.set(OwnLogin { last_seen: intact.clone(), intact });
        Ok(())
    }

    /// Repairs the agent's account over an open connection, which keeps its rights whatever has become of the account.
    pub async fn reconcile_own_login(&self) -> Result<()> {
        let now = accounts(&self.probe, &[USER]).await?;
        let known = self.own_login.get();
        // A change is repaired only when it is seen twice, in case a dump is replacing the account tables.
        if now == known.intact || now != known.last_seen {
            self.own_login.with(|login| login.last_seen = now);
            return Ok(());
        }
        tracing::warn!("the login of the agent has been changed, and is set back");
        self.repair_own_login().await
    }

    pub async fn repair_own_login(&self) -> Result<()> {
        let agent = format!("{USER}@'{ADDRESS}'");
        let sealed = self.probe.row("SELECT @@super_read_only AS sealed").await?;
        let identity = format!("IDENTIFIED WITH caching_sha2_password BY '{}'", self.password);
        let restore_read_only = if &sealed["sealed"] == "1" { "SET GLOBAL super_read_only = ON" } else { "DO 0" };
        let statements = format!(
            "SET GLOBAL super_read_only = OFF; FLUSH LOCAL PRIVILEGES; CREATE USER IF NOT EXISTS {agent} {identity}; \
             ALTER USER {agent} {identity} {UNRESTRICTED} {NO_POLICY}; GRANT ALL ON *.* TO {agent} WITH GRANT OPTION; {restore_read_only}"
        );
        // Any connection that has not been killed will do.
        let mut result = Ok(());
        for session in [&self.maintenance, &self.control, &self.probe] {
            result = session.run(&statements).await;
            if result.is_ok() {
                return self.remember_own_login().await;
            }
            let _ = session.run(restore_read_only).await;
        }
        result.context("cannot set the agent's login back")
    }

    async fn replication_accounts(&self, data_ids: &[String]) -> Result<Vec<Row>> {
        accounts(&self.control, &Vec::from_iter(replication_login_names(data_ids).iter().map(String::as_str))).await
    }

    /// The standbys' data IDs, if the password has been rotated or somebody has changed a replication login.
    pub async fn standbys_to_grant_again(&self) -> Result<Option<Vec<String>>> {
        let Some(ReplicationLogins { password, data_ids, accounts }) = self.replication_logins.get() else {
            return Ok(None);
        };
        let is_rotated = password != self.context.require(Self::REPLICATION_PASSWORD)?;
        Ok((is_rotated || accounts != self.replication_accounts(&data_ids).await?).then_some(data_ids))
    }

    /// Creates the replication logins, and drops those of former standbys. The server must not be `super_read_only`.
    pub async fn grant_replication(&self, data_ids: &[String]) -> Result<()> {
        let password = self.context.require(Self::REPLICATION_PASSWORD)?;
        let desired = replication_login_names(data_ids);
        let query = "SELECT user AS login, plugin IN (SELECT plugin_name FROM information_schema.plugins \
            WHERE plugin_status = 'ACTIVE') AS has_plugin FROM mysql.user WHERE host = '%'";
        let rows = self.control.rows(query).await?;
        let existing: Vec<&str> = rows.iter().map(|row| &row["login"]).collect();
        let is_new = self.replication_logins.get().is_none() || self.standbys_to_grant_again().await?.is_some();
        let mut statements = vec!["DO 0".to_owned()];
        for login in
            existing.iter().filter(|login| data_id_of(login).is_some() && !desired.iter().any(|name| name == **login))
        {
            statements.push(format!("DROP USER IF EXISTS {}", literal(login)));
        }
        for login in desired.iter().filter(|login| is_new || !existing.contains(&login.as_str())) {
            let rights = if login == REPLICA_LOGIN { REPLICA_PRIVILEGES } else { "REPLICATION SLAVE" };
            let secret = literal(&if login == REPLICATOR { password.clone() } else { derive_password(&password) });
            // After a dump has replaced the table, the server still knows the account until the next flush.
            let recreate = format!("DROP USER IF EXISTS {}; CREATE", literal(login));
            let verb = if existing.contains(&login.as_str()) { "ALTER" } else { recreate.as_str() };
            let limits = if login == REPLICATOR { "" } else { UNRESTRICTED };
            let lacks_plugin = rows.iter().any(|row| row["login"] == **login && &row["has_plugin"] == "0");
            let plugin = if lacks_plugin { WITH_PLUGIN } else { "" };
            let name = literal(login);
            let identity = format!("IDENTIFIED {plugin} BY {secret} {limits} {NO_POLICY}");
            let statement = format!("{verb} USER {name} {identity}; GRANT {rights} ON *.* TO {name}");
            if login != REPLICATOR {
                statements.push(statement);
            } else if let Err(error) = run_despite_policy(&self.control, &statement).await {
                // No replica uses this login, so it must not keep the database from having a primary.
                tracing::warn!("cannot set the password of {REPLICATOR}: {error:#}");
            }
        }
        self.control.run(&statements.join("; ")).await?;
        let accounts = self.replication_accounts(data_ids).await?;
        self.replication_logins.set(Some(ReplicationLogins { password, data_ids: data_ids.into(), accounts }));
        Ok(())
    }

    /// Kills the connections whose login matches, and returns how many there were.
    pub async fn disconnect(&self, matches: impl Fn(&str) -> bool) -> Result<usize> {
        let rows = self.probe.rows("SELECT id AS id, user AS login FROM information_schema.processlist").await?;
        let matching: Vec<_> = rows.iter().filter(|row| matches(&row["login"])).collect();
        for row in &matching {
            // The connection may have ended by itself.
            let _ = self.probe.run(&format!("KILL CONNECTION {}", &row["id"])).await;
        }
        Ok(matching.len())
    }

    /// A commit that is waiting for a standby goes on waiting, and its client never hears of a success.
    pub async fn disconnect_clients(&self) -> Result<usize> {
        let own = [USER, REPLICA_LOGIN, REPLICATOR, "system user", "event_scheduler", "unauthenticated user"];
        self.disconnect(|login| !own.contains(&login) && data_id_of(login).is_none()).await
    }

    /// Returns once no former standby is connected, so that none can acknowledge a commit.
    pub async fn disconnect_other_standbys(&self, data_ids: &[String]) -> Result<()> {
        while self
            .disconnect(|login| {
                data_id_of(login).is_some_and(|data_id| !data_ids.iter().any(|standby| standby == data_id))
            })
            .await?
            > 0
        {
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}
