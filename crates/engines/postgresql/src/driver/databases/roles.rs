//! A login's roles: their passwords, attributes, memberships and settings, and the databases that they may connect to.
//!
//! A role has one password. So after a rotation clients log in as a second role, which is a member of the first and
//! acts as the first from the start of each session. The next rotation goes back to the first.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ashlar_engine_kit::driver::{Marker, Step};
use ashlar_protocol::declaration::{Declaration, Level};
use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::{
    Usable,
    catalog::{Catalog, Role},
};
use crate::{driver::Postgres, hba::CERTIFICATE_GROUP};

const ATTRIBUTES: &str = "NOSUPERUSER NOCREATEDB NOCREATEROLE NOREPLICATION NOBYPASSRLS INHERIT VALID UNTIL 'infinity'";
/// A role's other settings are its owner's to choose.
const MANAGED_SETTINGS: [&str; 3] = ["role", "statement_timeout", "idle_in_transaction_session_timeout"];

/// The value of these is a list of quoted names, and `SET` takes each as an argument of its own.
const LIST_SETTINGS: [&str; 4] =
    ["search_path", "temp_tablespaces", "session_preload_libraries", "local_preload_libraries"];

/// A setting's value as `SET` takes it.
fn arguments(setting: &str, value: &str) -> String {
    if !LIST_SETTINGS.contains(&setting) {
        return escape_literal(value);
    }
    let mut is_quoted = false;
    let items = value.split(|character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    });
    let unquoted = |item: &str| match item.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inner) => inner.replace("\"\"", "\""),
        None => item.to_lowercase(),
    };
    Vec::from_iter(items.map(|item| escape_literal(&unquoted(item.trim())))).join(", ")
}

/// Statements for one transaction, and what they set.
#[derive(Default)]
struct Changes {
    statements: Vec<String>,
    subjects: BTreeSet<&'static str>,
}

impl Changes {
    fn add(&mut self, subject: &'static str, statement: String) {
        self.subjects.insert(subject);
        self.statements.push(statement);
    }

    fn memberships(&mut self, name: &str, role: &Role, wanted: &[&str]) {
        let member = escape_identifier(name);
        for held in role.memberships.iter().filter(|held| held.is_admin || !wanted.contains(&held.role.as_str())) {
            let grantor = held.grantor.as_ref().map(|name| format!("GRANTED BY {}", escape_identifier(name)));
            let group = escape_identifier(&held.role);
            self.add("memberships", format!("REVOKE {group} FROM {member} {} CASCADE", grantor.unwrap_or_default()));
        }
        for group in
            wanted.iter().filter(|group| !role.memberships.iter().any(|held| held.role == **group && !held.is_admin))
        {
            self.add("memberships", format!("GRANT {} TO {member}", escape_identifier(group)));
        }
    }

    /// `wanted` is keyed by the database, if the setting is for one, and the setting's name. `has_all` says that
    /// the role is to have no other setting.
    fn settings(
        &mut self,
        name: &str,
        role: &Role,
        has_all: bool,
        mut wanted: BTreeMap<(Option<String>, String), String>,
    ) {
        let alter = |database: &Option<String>| {
            let scope = database.as_ref().map(|name| format!("IN DATABASE {}", escape_identifier(name)));
            format!("ALTER ROLE {} {}", escape_identifier(name), scope.unwrap_or_default())
        };
        for held in role.settings.iter().filter(|held| has_all || MANAGED_SETTINGS.contains(&held.name.as_str())) {
            let key = (held.database.clone(), held.name.clone());
            match wanted.get(&key) {
                Some(value) if arguments(&held.name, value) == arguments(&held.name, &held.value) => {
                    _ = wanted.remove(&key)
                }
                Some(_) => {}
                None => {
                    self.add("settings", format!("{} RESET {}", alter(&held.database), escape_identifier(&held.name)))
                }
            }
        }
        for ((database, setting), value) in wanted {
            self.add(
                "settings",
                format!("{} SET {} = {}", alter(&database), escape_identifier(&setting), arguments(&setting, &value)),
            );
        }
    }
}

impl Postgres {
    pub(super) async fn reconcile_login(
        &self,
        catalog: &mut Catalog,
        declaration: &Declaration,
        usable: &[Usable<'_>],
    ) -> Result<Option<Step>> {
        let login = &declaration.login;
        let mut changes = Changes::default();
        if login.needs_certificate && !catalog.roles.contains_key(CERTIFICATE_GROUP) {
            catalog.connection.run(&format!("CREATE ROLE {CERTIFICATE_GROUP}")).await?;
            catalog.roles.entry(CERTIFICATE_GROUP.into()).or_default();
        }
        let owned = || usable.iter().filter(|usable| usable.access.level == Some(Level::Owner));
        for (name, is_alternate) in [(login.name.clone(), false), (login.alternate_name(), true)] {
            let Some((role, marker)) = catalog.roles.get(&name).and_then(|role| Some((role, role.marker.as_ref()?)))
            else {
                continue;
            };
            // After a restore the other role may have a password that has been retired.
            let keeps_previous = login.keeps_previous && marker.serial == login.serial.checked_sub(1);
            let alter = format!("ALTER ROLE {}", escape_identifier(&name));
            let limit = login.limits.connections.map_or(-1, i64::from);
            if role.has_other_attributes || role.connection_limit != limit {
                changes.add("attributes", format!("{alter} {ATTRIBUTES} CONNECTION LIMIT {limit}"));
            }
            if is_alternate == login.uses_alternate {
                if let Some(verifier) = self.new_verifier(&name, role.verifier.as_deref(), &login.password) {
                    changes.add("password", format!("{alter} PASSWORD {}", escape_literal(&verifier)));
                }
                if marker.serial != Some(login.serial) {
                    let text = escape_literal(&Marker { serial: Some(login.serial), ..marker.clone() }.text());
                    changes.add("password", format!("COMMENT ON ROLE {} IS {text}", escape_identifier(&name)));
                }
                if !role.can_log_in {
                    changes.add("attributes", format!("{alter} LOGIN"));
                }
            } else if !keeps_previous && (role.can_log_in || role.verifier.is_some()) {
                changes.add("previous password", format!("{alter} NOLOGIN PASSWORD NULL"));
            }

            let mut groups = Vec::from_iter(owned().map(|usable| usable.owner.as_str()));
            groups.extend(login.needs_certificate.then_some(CERTIFICATE_GROUP));
            changes.memberships(&name, role, &if is_alternate { vec![login.name.as_str()] } else { groups });

            let seconds = |limit: Option<u32>| limit.map(|seconds| format!("{seconds}s"));
            let values = [
                is_alternate.then(|| login.name.clone()),
                seconds(login.limits.statement_timeout_seconds),
                seconds(login.limits.idle_in_transaction_seconds),
            ];
            let general = MANAGED_SETTINGS
                .into_iter()
                .zip(values)
                .filter_map(|(name, value)| Some(((None, name.into()), value?)));
            // What a login with the level Owner creates belongs to the database's owner, and so outlives that login.
            let as_owner =
                owned().map(|usable| ((Some(usable.access.database.clone()), "role".into()), usable.owner.clone()));
            // A session gets the settings of the role that has logged in, such as its search_path.
            let first =
                catalog.roles.get(&login.name).filter(|_| is_alternate).into_iter().flat_map(|first| &first.settings);
            let copied = first.filter(|held| !MANAGED_SETTINGS.contains(&held.name.as_str()));
            let copied = copied.map(|held| ((held.database.clone(), held.name.clone()), held.value.clone()));
            changes.settings(&name, role, is_alternate, general.chain(as_owner).chain(copied).collect());
        }

        let grantee = escape_identifier(&login.name);
        for Usable { access, .. } in usable {
            let writes = matches!(access.level, Some(Level::ReadWrite | Level::Owner));
            let wanted: &[&str] = if writes { &["CONNECT", "TEMPORARY"] } else { &["CONNECT"] };
            let held = catalog.roles.get(&login.name).and_then(|role| role.privileges.get(&access.database));
            if !held.is_some_and(|held| held.iter().eq(wanted)) {
                let on = format!("ON DATABASE {}", escape_identifier(&access.database));
                let grant =
                    format!("REVOKE ALL {on} FROM {grantee} CASCADE; GRANT {} {on} TO {grantee}", wanted.join(", "));
                changes.add("access", grant);
            }
        }
        if changes.statements.is_empty() {
            return Ok(None);
        }
        catalog.connection.run(&changes.statements.join("; ")).await?;
        // A session that acts as another role goes on doing so after its membership has ended. One that has logged in
        // by password goes on after a certificate has become necessary.
        let needs_certificate = format!("GRANT \"{CERTIFICATE_GROUP}\"");
        if changes
            .statements
            .iter()
            .any(|statement| statement.starts_with("REVOKE \"") || statement.starts_with(&needs_certificate))
        {
            super::removal::disconnect(&catalog.connection, login, "true").await?;
        }
        Ok(Some(Step::Changed(format!("set the {} of {}", Vec::from_iter(changes.subjects).join(" and "), login.name))))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_of_names_is_set_as_a_list() {
        assert_eq!(super::arguments("search_path", r#""$user", App, "a,""b""#), r#"'$user', 'app', 'a,"b'"#);
        assert_eq!(super::arguments("DateStyle", "ISO, DMY"), "'ISO, DMY'");
    }
}
