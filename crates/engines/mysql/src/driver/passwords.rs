//! The passwords of the system accounts: a new one leaves the old valid for a while, and a changed one is set back.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, timeout};

use super::{
    MySql, list,
    logins::{REPLICATOR, WITH_PLUGIN, accounts},
    session::{NO_SUCH_PLUGIN, Row, Session, error_code, is_access_denied, literal},
};

/// How long a replaced password stays valid, so that its users can move.
const OLD_PASSWORD_TIME: Duration = Duration::from_secs(60);
/// The operator tells the engine of a new password first, and the Secret follows.
const SECRET_TIME: Duration = Duration::from_secs(600);
const LOGIN_TIME: Duration = Duration::from_secs(5);
const IDENTITY: &str = "IDENTIFIED BY $PASSWORD";
const LOCKED: u16 = 3118;
const AGAINST_POLICY: u16 = 1819;
/// The password that would be retained is empty, or belongs to another plugin.
const CANNOT_RETAIN: [u16; 2] = [3878, 3894];

/// What a primary knows of one account.
#[derive(Default)]
pub struct AccountState {
    /// The password that the driver has set last, and when.
    given: Option<(String, Instant)>,
    /// The Secret's password when it last opened the account.
    working: Option<String>,
    /// The Secret's password, the account and the number of flushes at the last attempt to log in.
    tried: Option<(String, Vec<Row>, String)>,
    is_unusable: bool,
    /// Since when the account has had a retained old password beside the new one.
    has_two_since: Option<Instant>,
}

pub type Passwords = tokio::sync::Mutex<BTreeMap<String, AccountState>>;

fn with_values(statement: &str, name: &str, password: &str) -> String {
    let parts = statement.split("$PASSWORD").map(|part| part.replace("$NAME", &literal(name)));
    format!("SET sql_log_bin = 1; {}", Vec::from_iter(parts).join(&literal(password)))
}

/// An `ALTER USER` for the account on each of its hosts.
fn alter_user(rows: &[Row], change: &str) -> String {
    let parts = rows.iter().map(|row| format!("$NAME@{} {change}", literal(&row["Host"])));
    format!("ALTER USER {}", Vec::from_iter(parts).join(", "))
}

/// Runs statements that set a Secret's password and can be repeated. A generated password has no symbol, which
/// `validate_password` demands by default, so the policy is lowered to a length check while they run.
pub async fn run_despite_policy(session: &Session, statements: &str) -> Result<()> {
    let refusal = match session.run(statements).await {
        Err(error) if error_code(&error) == Some(AGAINST_POLICY) => error,
        result => return result,
    };
    // The component has a dot in the name, and the plugin an underscore.
    let policy = session.row("SHOW GLOBAL VARIABLES LIKE 'validate_password_policy'").await?;
    let name = &policy["Variable_name"];
    let level = &policy["Value"];
    if ["", "LOW"].contains(&level) {
        return Err(refusal);
    }
    let set_back = format!("SET GLOBAL {name} = {}", literal(level));
    let result = session
        .run(&format!("SET GLOBAL {name} = 'LOW'; {}; {set_back}", statements.trim_end_matches([';', ' ', '\n'])))
        .await;
    if result.is_err() {
        session.run(&set_back).await?;
    }
    result
}

impl MySql {
    async fn run_replicated(&self, statement: &str, name: &str, password: &str) -> Result<()> {
        let session = self.control.another();
        let result = run_despite_policy(&session, &with_values(statement, name, password)).await;
        session.close_later();
        result
    }

    async fn rotate(&self, statement: &str, name: &str, password: &str) -> Result<()> {
        let retaining = statement.replace(IDENTITY, &format!("{IDENTITY} RETAIN CURRENT PASSWORD"));
        match self.run_replicated(&retaining, name, password).await {
            Err(error) if error_code(&error).is_some_and(|code| CANNOT_RETAIN.contains(&code)) => {
                self.run_replicated(statement, name, password).await
            }
            result => result,
        }
    }

    /// Fails with the server's refusal.
    pub async fn log_in(&self, name: &str, host: &str, password: &str) -> Result<()> {
        let socket = (host == "localhost").then(|| self.run.join("mysqld.sock"));
        let session = Session::of_client(socket.as_deref(), name, password);
        let result = timeout(LOGIN_TIME, session.run("DO 0")).await;
        session.close_later();
        result?
    }

    async fn refusal(&self, name: &str, rows: &[Row], password: &str) -> Result<Option<u16>> {
        for row in rows {
            match self.log_in(name, &row["Host"], password).await {
                Err(error) if is_access_denied(&error) || error_code(&error) == Some(NO_SUCH_PLUGIN) => {
                    return Ok(error_code(&error));
                }
                result => result?,
            }
        }
        Ok(None)
    }

    pub async fn run_account_statement(&self, statement: &str, name: &str, password: &str) -> Result<()> {
        let mut all = self.passwords.lock().await;
        let account = all.entry(name.into()).or_default();
        let is_given = account.given.as_ref().is_some_and(|(given, _)| given == password);
        if !statement.starts_with("ALTER USER") {
            self.run_replicated(statement, name, password).await?;
        } else if is_given && self.log_in(name, "%", password).await.is_ok() {
            // Running the statement a second time would retain the new password in place of the old.
            return Ok(());
        } else {
            self.rotate(statement, name, password).await?;
        }
        *account = AccountState { given: Some((password.into(), Instant::now())), ..AccountState::default() };
        Ok(())
    }

    async fn reconcile_password(
        &self,
        account: &mut AccountState,
        name: &str,
        password: &str,
        rows: Vec<Row>,
        flushes: &str,
    ) -> Result<()> {
        account.given.take_if(|(_, time)| time.elapsed() > SECRET_TIME);
        if account.given.as_ref().is_some_and(|(given, _)| given != password)
            && account.working.as_deref() != account.given.as_ref().map(|given| &*given.0)
        {
            return Ok(());
        }
        let has_two = rows.iter().any(|row| row["User_attributes"].contains("\"additional_password\""));
        account.has_two_since = has_two.then(|| account.has_two_since.unwrap_or_else(Instant::now));
        if account.has_two_since.is_some_and(|time| time.elapsed() > OLD_PASSWORD_TIME) {
            return self.run_replicated(&alter_user(&rows, "DISCARD OLD PASSWORD"), name, "").await;
        }
        let mut state = (password.to_owned(), rows, flushes.to_owned());
        if account.tried.as_ref() == Some(&state) {
            return Ok(());
        }
        let mut refusal = self.refusal(name, &state.1, password).await?;
        if refusal == Some(NO_SUCH_PLUGIN) {
            tracing::warn!("{name} has a plugin that is not loaded, and is set back to the password of its Secret");
            let identity = format!("IDENTIFIED {WITH_PLUGIN} BY $PASSWORD");
            self.run_replicated(&alter_user(&state.1, &identity), name, password).await?;
            state.1 = accounts(&self.maintenance, &[name]).await?;
            refusal = self.refusal(name, &state.1, password).await?;
        }
        if refusal.is_some_and(|code| code != LOCKED) {
            let statement = alter_user(&state.1, IDENTITY);
            // Somebody who edits the Secret itself rotates it too.
            if account.working.as_ref().is_some_and(|working| working != password) {
                self.rotate(&statement, name, password).await?;
                account.given = Some((password.into(), Instant::now()));
                account.has_two_since = None;
            } else {
                tracing::warn!("the password of {name} is set back to that of its Secret");
                self.run_replicated(&statement, name, password).await?;
            }
            state.1 = accounts(&self.maintenance, &[name]).await?;
            refusal = self.refusal(name, &state.1, password).await?;
        }
        account.is_unusable = refusal.is_some() || !state.1.iter().any(|row| &row["Host"] == "%");
        account.working = Some(password.into());
        account.tried = Some(state);
        Ok(())
    }

    /// For a primary that takes writes. Returns a notice of the accounts that no password opens.
    pub async fn reconcile_passwords(&self) -> Result<Option<String>> {
        // The container's environment may be older than the Secrets.
        let Some(configuration) = self.context.configuration() else { return Ok(None) };
        let mut wanted = configuration.accounts.clone();
        wanted.extend(
            configuration.credentials.get("MYSQL_ROOT_PASSWORD").map(|password| ("root".to_owned(), password.clone())),
        );
        wanted.remove(REPLICATOR);
        let mut all = self.passwords.lock().await;
        let rows = accounts(&self.maintenance, &Vec::from_iter(wanted.keys().map(String::as_str))).await?;
        // A direct change of the account tables takes effect with a flush.
        let flushes = self.maintenance.row("SHOW GLOBAL STATUS LIKE 'Com_flush'").await?;
        let mut unusable = Vec::new();
        for (name, password) in &wanted {
            let account = all.entry(name.clone()).or_default();
            let own = rows.iter().filter(|row| row["User"] == **name);
            self.reconcile_password(account, name, password, own.cloned().collect(), &flushes["Value"]).await?;
            if account.is_unusable {
                unusable.push(name.clone());
            }
        }
        Ok((!unusable.is_empty()).then(|| {
            format!(
                "The Secrets of these accounts open nothing, since they are dropped, locked or restricted in MySQL: {}. \
                 Undo that, or disable them in systemAccounts.",
                list(&unusable)
            )
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_passwords_stay_text() {
        let statement = alter_user(&[Row::of([("Host", "%")]), Row::of([("Host", "localhost")])], IDENTITY);
        assert_eq!(
            with_values(&statement, "$PASSWORD", "$NAME'"),
            r"SET sql_log_bin = 1; ALTER USER '$PASSWORD'@'%' IDENTIFIED BY '$NAME\'', '$PASSWORD'@'localhost' IDENTIFIED BY '$NAME\''"
        );
    }
}
