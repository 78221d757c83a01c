//! A login's account: its marker, its passwords and its limits.

use anyhow::Result;
use ashlar_engine_kit::driver::{Marker, Step};
use ashlar_protocol::declaration::{Declaration, Login};
use serde_json::json;

use super::catalog::{Account, Catalog};
use crate::driver::{
    MySql,
    logins::{NO_POLICY, WITH_PLUGIN},
    session::{error_code, is_access_denied, literal},
};

const NO_SUCH_PLUGIN: u16 = 1524;

/// The clause that stores a marker. It is one string, because `ATTRIBUTE` would merge objects.
fn attribute(marker: &Marker) -> String {
    format!("ATTRIBUTE {}", literal(&json!({"ashlar": marker.text()}).to_string()))
}

impl MySql {
    /// Creates the account, and gives it the declaration's marker. That is the record that the schema is its own too, so
    /// it comes before the schema is created.
    pub(super) async fn mark(&self, catalog: &mut Catalog, declaration: &Declaration) -> Result<Option<Step>> {
        let login = &declaration.login;
        let user = literal(&login.name);
        let found = catalog.accounts.get(&login.name);
        let held = found.and_then(|account| account.marker.as_ref());
        let marker = Marker { serial: held.map_or(Some(login.serial), |held| held.serial), ..Marker::of(declaration) };
        let former =
            marker.database.as_ref().and_then(|name| catalog.claims.get(name)).filter(|(name, _)| *name != login.name);
        if held == Some(&marker) && former.is_none() {
            return Ok(None);
        }
        if let Some((name, holder)) = former {
            // The schema's former owner stays its former object's login.
            let released = Marker { holder: holder.clone(), ..Default::default() };
            self.write(&format!("ALTER USER {} {}", literal(name), attribute(&released))).await?;
        }
        let verb = if found.is_some() {
            self.write(&format!("ALTER USER {user} {}", attribute(&marker))).await?;
            "took over"
        } else {
            let password = literal(&login.password);
            self.write(&format!("CREATE USER {user} IDENTIFIED BY {password} ACCOUNT LOCK {}", attribute(&marker)))
                .await?;
            "created"
        };
        catalog.claims.extend(marker.database.clone().map(|name| (name, (login.name.clone(), marker.holder.clone()))));
        catalog.accounts.entry(login.name.clone()).or_default().marker = Some(marker);
        Ok(Some(Step::Changed(format!("{verb} the account {}", login.name))))
    }

    pub(super) async fn reconcile_account(&self, account: &Account, login: &Login) -> Result<Option<Step>> {
        let user = literal(&login.name);
        let row = &account.row;
        let marker = account.marker.clone().unwrap_or_default();
        let [connections, queries] =
            [login.limits.connections, login.limits.queries_per_hour].map(Option::unwrap_or_default);
        let subject = login.needs_certificate.then(|| format!("/CN={}", login.name));
        let set_password = |retains: bool| {
            let retain = if retains { "RETAIN CURRENT PASSWORD" } else { "" };
            let marker = attribute(&Marker { serial: Some(login.serial), ..marker.clone() });
            format!("ALTER USER {user} IDENTIFIED BY {} {retain} {NO_POLICY} {marker}", literal(&login.password))
        };

        let (statement, change) = if marker.serial != Some(login.serial) {
            // The serial changes in the same statement, so a password is retained only once.
            (set_password(login.keeps_previous && !row["hash"].is_empty()), "password")
        } else if &row["has_two"] == "1" && !login.keeps_previous {
            (format!("ALTER USER {user} DISCARD OLD PASSWORD"), "previous password")
        } else if &row["is_locked"] == "1"
            || &row["expires"] == "1"
            || row["limits"] != format!("{connections} {queries} 0 0")
            || row["tls"] != subject.as_ref().map(|subject| format!("SPECIFIED{subject}")).unwrap_or_default()
        {
            // A new password ends an expiry, and replaces one that a locked account has kept from an earlier object.
            let tls = subject.map_or("NONE".into(), |subject| format!("SUBJECT {}", literal(&subject)));
            let statement = format!(
                "ALTER USER {user} IDENTIFIED BY {} REQUIRE {tls} WITH MAX_USER_CONNECTIONS {connections} \
                 MAX_QUERIES_PER_HOUR {queries} MAX_UPDATES_PER_HOUR 0 MAX_CONNECTIONS_PER_HOUR 0 ACCOUNT UNLOCK {NO_POLICY}",
                literal(&login.password)
            );
            (statement, "limits")
        } else if self.has_password(account, login).await? {
            return Ok(None);
        } else {
            (set_password(false), "password")
        };
        match self.write(&statement).await {
            Err(error) if error_code(&error) == Some(NO_SUCH_PLUGIN) => {
                self.write(&format!("ALTER USER {user} IDENTIFIED {WITH_PLUGIN} BY {}", literal(&login.password)))
                    .await?;
            }
            result => result?,
        }
        if change != "previous password" {
            self.declared_passwords.with(|known| known.insert(login.name.clone(), (login.password.clone(), None)));
        }
        Ok(Some(Step::Changed(format!("set the {change} of {}", login.name))))
    }

    /// A hash cannot be checked here, so this logs in, unless the hash is one that is known to match.
    async fn has_password(&self, account: &Account, login: &Login) -> Result<bool> {
        let stored = format!("{} {}", &account.row["plugin"], &account.row["hash"]);
        let known = self.declared_passwords.with(|known| known.get(&login.name).cloned());
        let is_known =
            known.is_some_and(|(password, hash)| password == login.password && hash.is_none_or(|hash| hash == stored));
        if !is_known {
            // A login also succeeds with the retained password, and never without the client's certificate.
            if &account.row["has_two"] == "1" || login.needs_certificate {
                return Ok(false);
            }
            match self.log_in(&login.name, "%", &login.password).await {
                Err(error) if is_access_denied(&error) || error_code(&error) == Some(NO_SUCH_PLUGIN) => {
                    return Ok(false);
                }
                // The server checks an account's limits only after its password.
                Err(error) if error_code(&error).is_none() => return Err(error),
                _ => {}
            }
        }
        self.declared_passwords.with(|known| known.insert(login.name.clone(), (login.password.clone(), Some(stored))));
        Ok(true)
    }
}
