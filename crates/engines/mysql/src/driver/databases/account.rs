//! A login's account: its marker, its passwords and its limits.

use anyhow::Result;
use ashlar_engine_kit::driver::{Marker, Step};
use ashlar_protocol::declaration::{Declaration, Login};

use super::{
    catalog::{Account, Catalog},
    markers::attribute,
};
use crate::driver::{
    MySql,
    logins::{NO_POLICY, WITH_PLUGIN},
    session::{NO_SUCH_PLUGIN, error_code, is_access_denied, literal},
};

/// The agent can check a password only with these.
const USUAL_PLUGINS: [&str; 2] = ["caching_sha2_password", "mysql_native_password"];

impl MySql {
    /// Creates the account, and gives it the declaration's marker. That is the record that the schema is its own too,
    /// so it comes before the schema is created.
    pub(super) async fn mark(&self, catalog: &mut Catalog, declaration: &Declaration) -> Result<Option<Step>> {
        let login = &declaration.login;
        let user = literal(&login.name);
        let marker = Marker::of(declaration);
        let found = catalog.accounts.get(&login.name);
        let former =
            marker.database.as_ref().and_then(|name| catalog.claims.get(name)).filter(|(name, _)| *name != login.name);
        let is_stored = catalog.markers.get(&login.name) == Some(&marker);
        let has_copy = found.and_then(|account| account.copy.as_ref()).is_some_and(|copy| copy.holder == marker.holder);
        if is_stored && has_copy && former.is_none() {
            return Ok(None);
        }
        if let Some((name, holder)) = former {
            // The schema's former owner stays its former object's login.
            self.store_marker(name, &Marker { holder: holder.clone(), ..Default::default() }).await?;
        }
        if !is_stored {
            self.store_marker(&login.name, &marker).await?;
        }
        let serial = found.and_then(|account| account.copy.as_ref()).map_or(Some(login.serial), |copy| copy.serial);
        let copy = attribute(&marker, serial);
        let verb = if found.is_some() {
            self.write(&format!("ALTER USER {user} {copy}")).await?;
            "took over"
        } else {
            self.write(&format!("CREATE USER {user} IDENTIFIED BY {} ACCOUNT LOCK {copy}", literal(&login.password)))
                .await?;
            "created"
        };
        catalog.claims.extend(marker.database.clone().map(|name| (name, (login.name.clone(), marker.holder.clone()))));
        catalog.accounts.entry(login.name.clone()).or_default().copy = Some(marker.clone());
        catalog.markers.insert(login.name.clone(), marker);
        Ok(Some(Step::Changed(format!("{verb} the account {}", login.name))))
    }

    pub(super) async fn reconcile_account(&self, account: &Account, login: &Login) -> Result<Option<Step>> {
        let user = literal(&login.name);
        let row = &account.row;
        let marker = account.copy.clone().unwrap_or_default();
        let [connections, queries] =
            [login.limits.connections, login.limits.queries_per_hour].map(Option::unwrap_or_default);
        let subject = login.needs_certificate.then(|| format!("/CN={}", login.name));
        let set_password = |retains: bool| {
            let retain = if retains { "RETAIN CURRENT PASSWORD" } else { "" };
            let marker = attribute(&marker, Some(login.serial));
            format!("ALTER USER {user} IDENTIFIED BY {} {retain} {NO_POLICY} {marker}", literal(&login.password))
        };

        // After a restore the account may be several passwords behind, and those have been retired.
        let is_next = marker.serial == login.serial.checked_sub(1);
        let is_current = marker.serial == Some(login.serial);
        let keeps_previous = login.keeps_previous && (is_current || is_next);

        let (statement, change) = if &row["has_two"] == "1" && !keeps_previous {
            (format!("ALTER USER {user} DISCARD OLD PASSWORD"), "previous password")
        } else if !USUAL_PLUGINS.contains(&&row["plugin"]) {
            (format!("ALTER USER {user} IDENTIFIED {WITH_PLUGIN} BY {}", literal(&login.password)), "password")
        } else if !is_current {
            // The serial changes in the same statement, so a password is retained only once.
            (set_password(keeps_previous && !row["hash"].is_empty()), "password")
        } else if &row["is_locked"] == "1"
            || &row["has_policy"] == "1"
            || row["limits"] != format!("{connections} {queries} 0 0")
            || row["tls"] != subject.as_ref().map(|subject| format!("SPECIFIED{subject}")).unwrap_or_default()
        {
            // A new password ends an expiry, and replaces one that a locked account has kept from an earlier object.
            let tls = subject.map_or("NONE".into(), |subject| format!("SUBJECT {}", literal(&subject)));
            let statement = format!(
                "ALTER USER {user} IDENTIFIED BY {} REQUIRE {tls} WITH MAX_USER_CONNECTIONS {connections} \
                 MAX_QUERIES_PER_HOUR {queries} MAX_UPDATES_PER_HOUR 0 MAX_CONNECTIONS_PER_HOUR 0 ACCOUNT UNLOCK \
                 FAILED_LOGIN_ATTEMPTS 0 {NO_POLICY}",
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
