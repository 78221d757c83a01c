//! Who may replicate, and who may acknowledge.
//!
//! A primary counts the acknowledgement of any replica that offers one. So a replica offers them only under a login
//! named after its copy, and the primary has that login only while the copy is a standby. None of these is replicated.

use anyhow::{Context as _, Result};
use ashlar_engine_kit::driver::POLL_INTERVAL;
pub use ashlar_engine_replication::REPLICATOR;
use ashlar_engine_replication::driver::{Engine, Upstream};
use sha2::{Digest, Sha256};
use tokio::time::sleep;

use super::{
    MySql,
    passwords::despite_policy,
    session::{ADDRESS, Row, Session, USER, literal},
};

/// For a replica that does not acknowledge.
pub const OF_REPLICA: &str = "ashlar_replica";
/// The user's policy would refuse the same password twice, or let it expire.
pub const NO_POLICY: &str = "PASSWORD HISTORY 0 PASSWORD REUSE INTERVAL 0 DAY PASSWORD EXPIRE NEVER";
/// For an account whose own plugin the server lacks, as after the import of a dump of 8.0's accounts into 8.4.
pub const WITH_PLUGIN: &str = "WITH caching_sha2_password";
const PREFIX: &str = "ashlar_standby_";
/// To clone, to compare its data with the primary's, and to give the primary an empty transaction.
const RIGHTS_OF_REPLICA: &str =
    "REPLICATION SLAVE, BACKUP_ADMIN, SELECT, LOCK TABLES, TRIGGER, SESSION_VARIABLES_ADMIN";
const UNRESTRICTED: &str = "REQUIRE NONE WITH MAX_QUERIES_PER_HOUR 0 MAX_UPDATES_PER_HOUR 0 MAX_CONNECTIONS_PER_HOUR 0 \
    MAX_USER_CONNECTIONS 0 ACCOUNT UNLOCK";

/// What the logins of the members were made for, and how the server had them afterwards.
#[derive(Clone)]
pub struct Admitted {
    password: String,
    copies: Vec<String>,
    accounts: Vec<Row>,
}

/// The agent's own account.
#[derive(Clone, Default)]
pub struct OwnLogin {
    intact: Vec<Row>,
    last_seen: Vec<Row>,
}

pub fn of_standby(copy: &str) -> String {
    format!("{PREFIX}{copy}")
}

/// The password of the members' logins. A replica cuts off one that is longer than 32 bytes.
pub fn derive(password: &str) -> String {
    format!("Aa1-{}", hex::encode(&Sha256::digest(password)[..14]))
}

pub fn copy_of(login: &str) -> Option<&str> {
    login.strip_prefix(PREFIX)
}

/// All that the server holds of the accounts that the driver has made under these names.
pub async fn accounts(session: &Session, names: &[&str]) -> Result<Vec<Row>> {
    let names = String::from_iter(names.iter().map(|name| format!(", {}", literal(name))));
    let query = format!(
        "SELECT u.*, (SELECT count(*) FROM mysql.global_grants g WHERE g.user = u.user AND g.host = u.host) AS grants \
         FROM mysql.user u WHERE user IN (NULL{names}) \
         AND (host = '%' OR (user, host) IN (('root', 'localhost'), ('{USER}', '{ADDRESS}'))) ORDER BY user, host"
    );
    session.rows(&query).await
}

fn of_members(copies: &[String]) -> Vec<String> {
    copies.iter().map(|copy| of_standby(copy)).chain([OF_REPLICA.into(), REPLICATOR.into()]).collect()
}

impl MySql {
    /// A connection to the primary. One with a first agent gives its replicas no right to read.
    pub fn connect_to(&self, primary: &Upstream) -> Result<Session> {
        // All members have the same certificate.
        let trust = self.authorities(primary).map(|file| (file, self.context.pod().fqdn.clone()));
        Ok(match self.primarys_changes.get() {
            Some(_) => Session::at_member(&primary.address, trust, OF_REPLICA, &derive(&primary.password)),
            None => Session::at_member(&primary.address, trust, "root", &self.context.require("MYSQL_ROOT_PASSWORD")?),
        })
    }

    pub async fn remember_own_login(&self) -> Result<()> {
        let intact = accounts(&self.probe, &[USER]).await?;
        self.own_login.set(OwnLogin { last_seen: intact.clone(), intact });
        Ok(())
    }

    /// A connection that is open keeps its rights, whatever has become of its account.
    pub async fn keep_own_login(&self) -> Result<()> {
        let now = accounts(&self.probe, &[USER]).await?;
        let known = self.own_login.get();
        // It waits a turn, in case a dump is replacing the tables of accounts.
        if now == known.intact || now != known.last_seen {
            self.own_login.with(|it| it.last_seen = now);
            return Ok(());
        }
        tracing::warn!("the login of the agent has been changed, and is set back");
        self.repair_own_login().await
    }

    pub async fn repair_own_login(&self) -> Result<()> {
        let agent = format!("{USER}@'{ADDRESS}'");
        let sealed = self.probe.row("SELECT @@super_read_only AS sealed").await?;
        let identity = format!("IDENTIFIED WITH caching_sha2_password BY '{}'", self.password);
        let seal = if &sealed["sealed"] == "1" { "SET GLOBAL super_read_only = ON" } else { "DO 0" };
        let statements = format!(
            "SET GLOBAL super_read_only = OFF; FLUSH LOCAL PRIVILEGES; CREATE USER IF NOT EXISTS {agent} {identity}; \
             ALTER USER {agent} {identity} {UNRESTRICTED} {NO_POLICY}; GRANT ALL ON *.* TO {agent} WITH GRANT OPTION; {seal}"
        );
        // Whichever of them has not been ended.
        let mut result = Ok(());
        for session in [&self.chores, &self.control, &self.probe] {
            result = session.run(&statements).await;
            if result.is_ok() {
                return self.remember_own_login().await;
            }
            let _ = session.run(seal).await;
        }
        result.context("cannot set the agent's login back")
    }

    async fn accounts_of_members(&self, copies: &[String]) -> Result<Vec<Row>> {
        accounts(&self.control, &Vec::from_iter(of_members(copies).iter().map(String::as_str))).await
    }

    /// Some if the password has been rotated, or somebody has changed one of their logins.
    pub async fn copies_to_admit_again(&self) -> Result<Option<Vec<String>>> {
        let Some(Admitted { password, copies, accounts }) = self.admitted.get() else { return Ok(None) };
        let is_rotated = password != self.context.require(Self::REPLICATION_PASSWORD)?;
        Ok((is_rotated || accounts != self.accounts_of_members(&copies).await?).then_some(copies))
    }

    /// The server must not be `super_read_only`.
    pub async fn admit(&self, copies: &[String]) -> Result<()> {
        let password = self.context.require(Self::REPLICATION_PASSWORD)?;
        let wanted = of_members(copies);
        let query = "SELECT user AS login, plugin IN (SELECT plugin_name FROM information_schema.plugins \
            WHERE plugin_status = 'ACTIVE') AS has_plugin FROM mysql.user WHERE host = '%'";
        let rows = self.control.rows(query).await?;
        let held: Vec<&str> = rows.iter().map(|row| &row["login"]).collect();
        let is_new = self.admitted.get().is_none() || self.copies_to_admit_again().await?.is_some();
        let mut statements = vec!["DO 0".to_owned()];
        for login in held.iter().filter(|login| copy_of(login).is_some() && !wanted.iter().any(|it| it == **login)) {
            statements.push(format!("DROP USER IF EXISTS {}", literal(login)));
        }
        for login in wanted.iter().filter(|login| is_new || !held.contains(&login.as_str())) {
            let rights = if login == OF_REPLICA { RIGHTS_OF_REPLICA } else { "REPLICATION SLAVE" };
            let secret = literal(&if login == REPLICATOR { password.clone() } else { derive(&password) });
            // After a dump has replaced the table, the server still knows the account until the next flush.
            let anew = format!("DROP USER IF EXISTS {}; CREATE", literal(login));
            let verb = if held.contains(&login.as_str()) { "ALTER" } else { anew.as_str() };
            let limits = if login == REPLICATOR { "" } else { UNRESTRICTED };
            let lacks_plugin = rows.iter().any(|row| row["login"] == **login && &row["has_plugin"] == "0");
            let plugin = if lacks_plugin { WITH_PLUGIN } else { "" };
            let name = literal(login);
            let identity = format!("IDENTIFIED {plugin} BY {secret} {limits} {NO_POLICY}");
            let statement = format!("{verb} USER {name} {identity}; GRANT {rights} ON *.* TO {name}");
            if login != REPLICATOR {
                statements.push(statement);
            } else if let Err(error) = despite_policy(&self.control, &statement).await {
                // No member uses it, so it must not keep the database from having a primary.
                tracing::warn!("cannot set the password of {REPLICATOR}: {error:#}");
            }
        }
        self.control.run(&statements.join("; ")).await?;
        let accounts = self.accounts_of_members(copies).await?;
        self.admitted.set(Some(Admitted { password, copies: copies.into(), accounts }));
        Ok(())
    }

    /// Ends the connections of the logins that `is_meant`, and returns how many there were.
    pub async fn cut(&self, is_meant: impl Fn(&str) -> bool) -> Result<usize> {
        let rows = self.probe.rows("SELECT id AS id, user AS login FROM information_schema.processlist").await?;
        let meant: Vec<_> = rows.iter().filter(|row| is_meant(&row["login"])).collect();
        for row in &meant {
            // It may have ended by itself.
            let _ = self.probe.run(&format!("KILL CONNECTION {}", &row["id"])).await;
        }
        Ok(meant.len())
    }

    /// A commit that is waiting goes on waiting, and its client hears nothing more.
    pub async fn cut_clients(&self) -> Result<usize> {
        let own = [USER, OF_REPLICA, REPLICATOR, "system user", "event_scheduler", "unauthenticated user"];
        self.cut(|login| !own.contains(&login) && copy_of(login).is_none()).await
    }

    pub async fn shut_out_others(&self, copies: &[String]) -> Result<()> {
        while self.cut(|login| copy_of(login).is_some_and(|copy| !copies.iter().any(|it| it == copy))).await? > 0 {
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}
