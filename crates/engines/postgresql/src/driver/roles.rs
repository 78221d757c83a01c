//! The roles that Ashlar relies on. The primary reverts what clients change in them.

use std::{collections::BTreeMap, fs, num::NonZeroU32, process::Stdio};

use anyhow::{Context as _, Result, bail};
use ashlar_agent::Process;
use ashlar_engine_replication::driver::Engine;
use base64::{Engine as _, prelude::BASE64_STANDARD};
use postgres_protocol::{
    escape::{escape_identifier, escape_literal},
    password::scram_sha_256,
};
use ring::{digest, hmac, pbkdf2};
use serde::Deserialize;

use super::{
    Postgres, REPLICATOR,
    session::{AGENT, DATABASES},
};

const UNLIMITED: &str = "CONNECTION LIMIT -1 VALID UNTIL 'infinity'";
/// What `pg_rewind` needs, and a replica that reads the slots of a primary with an older agent.
const FILE_FUNCTIONS: [&str; 4] = [
    "pg_ls_dir(text, boolean, boolean)",
    "pg_stat_file(text, boolean)",
    "pg_read_binary_file(text)",
    "pg_read_binary_file(text, bigint, bigint, boolean)",
];
const TAKES_CONNECTIONS: &str = "SELECT datallowconn FROM pg_database WHERE datname = 'postgres'";
/// A verifier with more iterations is replaced without being checked.
const MAX_ITERATIONS: u32 = 100_000;

#[derive(Default)]
pub struct Passwords {
    /// By role: a password, and a verifier that is known to match it.
    matched: BTreeMap<String, (String, String)>,
    /// By role: a password that the operator has replaced in the server, and that its Secret may still hold.
    replaced: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Role {
    name: String,
    verifier: Option<String>,
    can_log_in: bool,
    is_superuser: bool,
    can_replicate: bool,
}

pub fn create(role: &str) -> String {
    format!("DO $$ BEGIN CREATE ROLE {role}; EXCEPTION WHEN duplicate_object THEN NULL; END $$")
}

fn agent_role() -> String {
    format!("{}; ALTER ROLE {AGENT} LOGIN SUPERUSER", create(AGENT))
}

fn replicator_role() -> String {
    format!(
        "{}; ALTER ROLE {REPLICATOR} LOGIN REPLICATION {UNLIMITED}; GRANT EXECUTE ON FUNCTION {} TO {REPLICATOR}; \
         GRANT CONNECT ON DATABASE postgres TO {REPLICATOR}",
        create(REPLICATOR),
        FILE_FUNCTIONS.join(", ")
    )
}

fn roles_query(names: &[&str]) -> String {
    let names = Vec::from_iter(names.iter().map(|name| escape_literal(name))).join(", ");
    let rights = FILE_FUNCTIONS.map(|function| format!("has_function_privilege(oid, '{function}', 'EXECUTE')"));
    format!(
        "SELECT rolname AS name, rolpassword AS verifier, rolcanlogin AS can_log_in, rolsuper AS is_superuser, \
         rolreplication AND rolconnlimit = -1 AND coalesce(rolvaliduntil = 'infinity', true) AND {} \
         AND has_database_privilege(oid, current_database(), 'CONNECT') AS can_replicate \
         FROM pg_authid WHERE rolname IN ({names})",
        rights.join(" AND ")
    )
}

/// Whether a SCRAM verifier was made from this password. A matching verifier is kept, since poolers hold copies of it.
fn verifier_matches(verifier: &str, password: &str) -> bool {
    let check = || {
        let parts = Vec::from_iter(verifier.strip_prefix("SCRAM-SHA-256$")?.split([':', '$']));
        let [iterations, salt, _, server_key] = parts.try_into().ok()?;
        let iterations = iterations.parse().ok().filter(|count: &NonZeroU32| count.get() <= MAX_ITERATIONS)?;
        let salt = BASE64_STANDARD.decode(salt).ok()?;
        let mut salted = [0; digest::SHA256_OUTPUT_LEN];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, &salt, password.as_bytes(), &mut salted);
        let key = hmac::Key::new(hmac::HMAC_SHA256, &salted);
        hmac::verify(&key, b"Server Key", &BASE64_STANDARD.decode(server_key).ok()?).ok()
    };
    check().is_some()
}

impl Postgres {
    /// Empty while the operator has sent no configuration, since the container's variables may be older than the
    /// Secrets.
    fn desired_passwords(&self) -> BTreeMap<String, String> {
        let Some(configuration) = self.context.configuration() else { return BTreeMap::new() };
        let mut desired = configuration.accounts.clone();
        // A manifest may set this variable itself, and then the database was not made with the Secret's password.
        if desired.get("postgres") != self.context.var("POSTGRES_PASSWORD").as_ref() {
            desired.remove("postgres");
        }
        desired.extend(self.context.var(Self::REPLICATION_PASSWORD).map(|password| (REPLICATOR.into(), password)));
        self.passwords.with(|passwords| {
            passwords.replaced.retain(|name, old| desired.get(name) == Some(&*old));
            desired.retain(|name, _| !passwords.replaced.contains_key(name));
        });
        desired
    }

    /// Keeps a new password from being reverted: the operator changes it in the server first, and in its Secret
    /// afterwards.
    pub fn expect_password(&self, name: &str, new: &str) {
        let current = self.context.configuration().and_then(|configuration| configuration.accounts.get(name).cloned());
        self.passwords.with(|passwords| match current.filter(|current| current != new) {
            Some(old) => passwords.replaced.insert(name.into(), old),
            None => passwords.replaced.remove(name),
        });
    }

    pub async fn has_own_roles(&self) -> Result<bool> {
        self.session
            .is_true(&format!("to_regrole('{AGENT}') IS NOT NULL AND to_regrole('{REPLICATOR}') IS NOT NULL"))
            .await
    }

    /// Repairs the roles. Returns notices of the administrator's changes that it leaves alone.
    pub async fn reconcile_roles(&self) -> Result<Vec<String>> {
        let accounts =
            self.context.configuration().map(|configuration| configuration.accounts.clone()).unwrap_or_default();
        let names = Vec::from_iter(accounts.keys().map(String::as_str).chain([AGENT, REPLICATOR]));
        let query = roles_query(&names);
        let mut roles: Vec<Role> = self.session.rows(&query).await?;
        if !roles.iter().any(|role| role.name == AGENT && role.can_log_in && role.is_superuser) {
            tracing::info!("making or repairing role {AGENT}");
            self.session.repair(&agent_role()).await?;
        }
        self.reconcile_database().await?;
        if !roles.iter().any(|role| role.name == REPLICATOR && role.can_log_in && role.can_replicate) {
            tracing::info!("making or repairing role {REPLICATOR}");
            self.session.repair(&replicator_role()).await?;
            roles = self.session.rows(&query).await?;
        }
        let mut desired = self.desired_passwords();
        desired.retain(|name, _| names.contains(&name.as_str()));
        if roles.iter().any(|role| role.name == REPLICATOR && role.verifier.is_none()) {
            desired.insert(REPLICATOR.into(), self.context.require(Self::REPLICATION_PASSWORD)?);
        }
        let mut notices = Vec::new();
        for (name, password) in desired {
            let Some(role) = roles.iter().find(|role| role.name == name) else {
                notices.push(format!(
                    "Role {name} has been dropped, so its Secret opens nothing. Create the role, or disable the account."
                ));
                continue;
            };
            if !role.can_log_in {
                notices
                    .push(format!("Role {name} has NOLOGIN, so its Secret opens nothing. ALTER ROLE can undo that."));
            }
            self.reconcile_password(role, password).await?;
        }
        Ok(notices)
    }

    async fn reconcile_password(&self, role: &Role, password: String) -> Result<()> {
        let Some(verifier) = self.new_verifier(&role.name, role.verifier.as_deref(), &password) else { return Ok(()) };
        tracing::info!("giving role {} the password of its Secret", role.name);
        let name = escape_identifier(&role.name);
        self.session.repair(&format!("ALTER ROLE {name} PASSWORD {}", escape_literal(&verifier))).await
    }

    /// The verifier that the role is to get, or None if the one that it holds matches the password.
    pub fn new_verifier(&self, role: &str, held: Option<&str>, password: &str) -> Option<String> {
        let mut pair = (password.to_owned(), held.unwrap_or_default().to_owned());
        let is_known = self.passwords.with(|passwords| passwords.matched.get(role) == Some(&pair));
        let is_wrong = !is_known && !verifier_matches(&pair.1, password);
        if is_wrong {
            pair.1 = scram_sha_256(password.as_bytes());
        }
        self.passwords.with(|passwords| passwords.matched.insert(role.into(), pair.clone()));
        is_wrong.then_some(pair.1)
    }

    pub fn forget_passwords(&self, roles: &[String]) {
        self.passwords.with(|passwords| passwords.matched.retain(|name, _| !roles.contains(name)));
    }

    /// The agent and `pg_rewind` connect to the database `postgres`.
    async fn reconcile_database(&self) -> Result<()> {
        match self.session.row(TAKES_CONNECTIONS).await?.each_ref().map(String::as_str) {
            ["t"] => Ok(()),
            ["f"] => self.session.repair("ALTER DATABASE postgres ALLOW_CONNECTIONS true").await,
            _ => {
                let connection = self.session.connect().await?;
                connection.run("SET synchronous_commit = local").await?;
                connection.run("CREATE DATABASE postgres TEMPLATE template0").await
            }
        }
    }

    /// Returns to the agent's own role once that works again.
    pub async fn prefer_own_login(&self) -> Result<()> {
        let is_usable = format!(
            "({TAKES_CONNECTIONS}) AND EXISTS (SELECT FROM pg_roles WHERE rolname = '{AGENT}' AND rolcanlogin AND rolsuper)"
        );
        if !self.session.has_own_login() && self.session.is_true(&is_usable).await? {
            self.session.return_to_own_login().await?;
        }
        Ok(())
    }

    /// Repairs the agent's role in single-user mode, which needs no login. The server must be stopped. This writes WAL,
    /// as a primary does.
    pub async fn repair_login(&self) -> Result<()> {
        tracing::warn!("repairing role {AGENT} in single-user mode");
        let open = "UPDATE pg_catalog.pg_database SET datallowconn = true WHERE datname = 'postgres'";
        self.write_private("repair.sql", &format!("{}; {open}\n", agent_role()))?;
        for database in DATABASES {
            let mut command = self.server_command(&["--single"], false).await;
            command.args(["--synchronous_commit=local", "--default_transaction_read_only=off", "--exit_on_error=on"]);
            command.args(["--session_preload_libraries=", "--local_preload_libraries=", database]);
            let input = fs::File::open(self.run.join("repair.sql")).context("cannot read repair.sql")?;
            if Process::spawn(command.stdin(input).stdout(Stdio::null()))?.wait().await.success() {
                return Ok(());
            }
        }
        bail!("the agent cannot log in, and cannot repair role {AGENT}; the pod's log has the reason")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verifier_is_recognised_whatever_its_salt() {
        let [first, second] = [(); 2].map(|()| scram_sha_256(b"a:b$c"));
        assert!(first != second && verifier_matches(&first, "a:b$c") && verifier_matches(&second, "a:b$c"));
        for other in [&scram_sha_256(b"other"), "", "md5abc", "SCRAM-SHA-256$0:a$b:c", &first.replace("$4096", "$4097")]
        {
            assert!(!verifier_matches(other, "a:b$c"), "{other}");
        }
    }
}
