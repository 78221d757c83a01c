//! Locks or drops what a deleted object has declared. Only what has that object's marker is touched.

use anyhow::Result;
use ashlar_engine_kit::driver::Step;
use ashlar_protocol::declaration::{Declaration, Intent, Login};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use super::catalog::Catalog;
use crate::driver::{Postgres, session::Connection};

#[derive(Deserialize)]
struct Dependency {
    database: String,
}

/// Ends those of the login's sessions that meet an SQL condition.
pub async fn disconnect(connection: &Connection, login: &Login, condition: &str) -> Result<()> {
    let names = [login.name.clone(), login.alternate_name()].map(|name| escape_literal(&name)).join(", ");
    connection
        .run(&format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename IN ({names}) AND {condition}"
        ))
        .await
}

/// Locks a role that has the object's marker under another name. `ALTER ROLE ... RENAME` leaves it the Secret's
/// password.
pub async fn lock_renamed(catalog: &Catalog, declaration: &Declaration) -> Result<Option<Step>> {
    let own = [declaration.login.name.clone(), declaration.login.alternate_name()];
    let renamed = catalog.roles.iter().find(|(name, role)| {
        role.can_log_in
            && role.marker.as_ref().is_some_and(|marker| marker.holder.is(&declaration.holder))
            && !own.contains(name)
    });
    let Some((name, _)) = renamed else { return Ok(None) };
    catalog.connection.run(&format!("ALTER ROLE {} NOLOGIN PASSWORD NULL", escape_identifier(name))).await?;
    Ok(Some(Step::Changed(format!("locked the renamed role {name}"))))
}

impl Postgres {
    pub(super) async fn remove(&self, catalog: &Catalog, declaration: &Declaration) -> Result<Step> {
        if let Some(step) = lock_renamed(catalog, declaration).await? {
            return Ok(step);
        }
        let login = &declaration.login;
        let connection = &catalog.connection;
        let is_own = |name: &String| catalog.holder_of(name).is_some_and(|holder| holder.is(&declaration.holder));
        let roles = Vec::from_iter([login.alternate_name(), login.name.clone()].into_iter().filter(is_own));
        if roles.is_empty() {
            return Ok(Step::Done(None));
        }
        for role in &roles {
            connection.run(&format!("ALTER ROLE {} NOLOGIN PASSWORD NULL", escape_identifier(role))).await?;
        }
        disconnect(connection, login, "true").await?;
        self.memory.with(|memory| memory.checked.remove(&login.name));
        self.forget_passwords(&roles);
        if declaration.intent != Intent::Drop {
            return Ok(Step::Done(None));
        }

        let claimed = declaration
            .database
            .as_ref()
            .filter(|own| catalog.claims.get(&own.name).is_some_and(|(role, _)| roles.contains(role)));
        if let Some(database) = claimed.filter(|database| catalog.databases.contains_key(&database.name)) {
            let name = escape_identifier(&database.name);
            connection.run(&format!("DROP DATABASE {name} WITH (FORCE)")).await?;
            return Ok(Step::Changed(format!("dropped the database {}", database.name)));
        }
        for role in &roles {
            if !self.drop_role(catalog, role).await? {
                tracing::warn!("the role {role} stays, locked: a database that was made by hand depends on it");
            }
        }
        Ok(Step::Done(None))
    }

    /// Gives what the role owns to each database's owner, and drops it. Returns false, and changes nothing, if it owns
    /// a database or has anything in one that is not declared.
    async fn drop_role(&self, catalog: &Catalog, name: &str) -> Result<bool> {
        let query = format!(
            "SELECT DISTINCT datname AS database FROM pg_shdepend JOIN pg_database d ON d.oid = dbid \
             WHERE refobjid = (SELECT oid FROM pg_roles WHERE rolname = {})",
            escape_literal(name)
        );
        let dependencies: Vec<Dependency> = catalog.connection.rows(&query).await?;
        let heirs =
            dependencies.iter().map(|Dependency { database }| Some((database, &catalog.claims.get(database)?.0)));
        let owns_database = catalog.databases.values().any(|database| database.owner == name);
        let Some(heirs) = heirs.collect::<Option<Vec<_>>>().filter(|_| !owns_database) else { return Ok(false) };
        let role = escape_identifier(name);
        for (database, heir) in heirs {
            if heir == name {
                return Ok(false);
            }
            // After the first statement the role owns nothing, so the second only revokes its privileges.
            let statements = format!("REASSIGN OWNED BY {role} TO {}; DROP OWNED BY {role}", escape_identifier(heir));
            self.enter(database).await?.run(&statements).await?;
        }
        let held = catalog.roles.get(name).into_iter().flat_map(|role| role.privileges.keys());
        let revokes = held
            .map(|database| format!("REVOKE ALL ON DATABASE {} FROM {role} CASCADE; ", escape_identifier(database)));
        catalog.connection.run(&format!("{}DROP ROLE {role}", String::from_iter(revokes))).await?;
        Ok(true)
    }
}
