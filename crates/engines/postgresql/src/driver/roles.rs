//! The roles that Ashlar relies on. The primary sets back what clients change of them.

use std::{collections::BTreeMap, fs, num::NonZeroU32, process::Stdio};

use anyhow::{Context as _, Result, ensure};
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
/// A verifier with more is replaced unchecked.
const MAX_ITERATIONS: u32 = 100_000;

#[derive(Default)]
pub struct Passwords {
    /// By role: a password, and a verifier that is known to be of it.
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

fn create(role: &str) -> String {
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

/// Whether a SCRAM verifier was made from this password. One that is right stays, since poolers hold copies of it.
fn is_of(verifier: &str, password: &str) -> bool {
    let check = || {
        let parts = Vec::from_iter(verifier.strip_prefix("SCRAM-SHA-256$")?.split([':', '$']));
        let [iterations, salt, _, server_key] = parts.try_into().ok()?;
        let iterations = iterations.parse().ok().filter(|it: &NonZeroU32| it.get() <= MAX_ITERATIONS)?;
        let salt = BASE64_STANDARD.decode(salt).ok()?;
        let mut salted = [0; digest::SHA256_OUTPUT_LEN];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, &salt, password.as_bytes(), &mut salted);
        let key = hmac::Key::new(hmac::HMAC_SHA256, &salted);
        hmac::verify(&key, b"Server Key", &BASE64_STANDARD.decode(server_key).ok()?).ok()
    };
    check().is_some()
}

impl Postgres {
    /// Without the operator there are none, since the container's variables may be older than the Secrets.
    fn wanted_passwords(&self) -> BTreeMap<String, String> {
        let Some(configuration) = self.context.configuration() else { return BTreeMap::new() };
        let mut wanted = configuration.accounts.clone();
        // A manifest may set this variable itself, and then the database was not made with the Secret's password.
        if wanted.get("postgres") != self.context.var("POSTGRES_PASSWORD").as_ref() {
            wanted.remove("postgres");
        }
        wanted.extend(self.context.var(Self::REPLICATION_PASSWORD).map(|password| (REPLICATOR.into(), password)));
        self.passwords.with(|it| {
            it.replaced.retain(|name, old| wanted.get(name) == Some(&*old));
            wanted.retain(|name, _| !it.replaced.contains_key(name));
        });
        wanted
    }

    /// The operator changes a password in the server first, and in its Secret afterwards.
    pub fn expect_password(&self, name: &str, new: &str) {
        let held = self.context.configuration().and_then(|it| it.accounts.get(name).cloned());
        self.passwords.with(|it| match held.filter(|held| held != new) {
            Some(old) => it.replaced.insert(name.into(), old),
            None => it.replaced.remove(name),
        });
    }

    pub async fn has_own_roles(&self) -> Result<bool> {
        self.session
            .holds(&format!("to_regrole('{AGENT}') IS NOT NULL AND to_regrole('{REPLICATOR}') IS NOT NULL"))
            .await
    }

    /// Returns notices of what is left as the administrator has it.
    pub async fn keep_roles(&self) -> Result<Vec<String>> {
        let accounts = self.context.configuration().map(|it| it.accounts.clone()).unwrap_or_default();
        let names = Vec::from_iter(accounts.keys().map(String::as_str).chain([AGENT, REPLICATOR]));
        let query = roles_query(&names);
        let mut roles: Vec<Role> = self.session.rows(&query).await?;
        if !roles.iter().any(|it| it.name == AGENT && it.can_log_in && it.is_superuser) {
            tracing::info!("making or repairing role {AGENT}");
            self.session.repair(&agent_role()).await?;
        }
        self.keep_database().await?;
        if !roles.iter().any(|it| it.name == REPLICATOR && it.can_log_in && it.can_replicate) {
            tracing::info!("making or repairing role {REPLICATOR}");
            self.session.repair(&replicator_role()).await?;
            roles = self.session.rows(&query).await?;
        }
        let mut wanted = self.wanted_passwords();
        wanted.retain(|name, _| names.contains(&name.as_str()));
        if roles.iter().any(|it| it.name == REPLICATOR && it.verifier.is_none()) {
            wanted.insert(REPLICATOR.into(), self.context.require(Self::REPLICATION_PASSWORD)?);
        }
        let mut notices = Vec::new();
        for (name, password) in wanted {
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
            self.keep_password(role, password).await?;
        }
        Ok(notices)
    }

    async fn keep_password(&self, role: &Role, password: String) -> Result<()> {
        let mut pair = (password, role.verifier.clone().unwrap_or_default());
        let is_known = self.passwords.with(|it| it.matched.get(&role.name) == Some(&pair));
        if !is_known && !is_of(&pair.1, &pair.0) {
            tracing::info!("giving role {} the password of its Secret", role.name);
            pair.1 = scram_sha_256(pair.0.as_bytes());
            let name = escape_identifier(&role.name);
            let verifier = escape_literal(&pair.1);
            self.session.repair(&format!("ALTER ROLE {name} PASSWORD {verifier}")).await?;
        }
        self.passwords.with(|it| it.matched.insert(role.name.clone(), pair));
        Ok(())
    }

    /// The agent and `pg_rewind` connect to the database `postgres`.
    async fn keep_database(&self) -> Result<()> {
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

    pub async fn prefer_own_login(&self) -> Result<()> {
        let is_usable = format!(
            "({TAKES_CONNECTIONS}) AND EXISTS (SELECT FROM pg_roles WHERE rolname = '{AGENT}' AND rolcanlogin AND rolsuper)"
        );
        if !self.session.has_own_login() && self.session.holds(&is_usable).await? {
            self.session.return_to_own_login().await?;
        }
        Ok(())
    }

    /// Single-user mode asks for no login. The server must be stopped, and it writes to its log as a primary does.
    pub async fn repair_login(&self) -> Result<()> {
        tracing::warn!("repairing role {AGENT} in single-user mode");
        let open = "UPDATE pg_catalog.pg_database SET datallowconn = true WHERE datname = 'postgres'";
        self.write_private("repair.sql", &format!("{}; {open}\n", agent_role()))?;
        let mut is_done = false;
        for database in DATABASES {
            if !is_done {
                let mut command = self.server_command(&["--single"], false).await;
                command.args([
                    "--synchronous_commit=local",
                    "--default_transaction_read_only=off",
                    "--exit_on_error=on",
                ]);
                command.args(["--session_preload_libraries=", "--local_preload_libraries=", database]);
                let input = fs::File::open(self.run.join("repair.sql")).context("cannot read repair.sql")?;
                is_done = Process::spawn(command.stdin(input).stdout(Stdio::null()))?.wait().await.success();
            }
        }
        ensure!(is_done, "the agent cannot log in, and cannot repair role {AGENT}; the pod's log has the reason");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verifier_is_recognised_whatever_its_salt() {
        let [first, second] = [(); 2].map(|()| scram_sha_256(b"a:b$c"));
        assert!(first != second && is_of(&first, "a:b$c") && is_of(&second, "a:b$c"));
        for other in [&scram_sha_256(b"other"), "", "md5abc", "SCRAM-SHA-256$0:a$b:c", &first.replace("$4096", "$4097")]
        {
            assert!(!is_of(other, "a:b$c"), "{other}");
        }
    }
}
