//! The databases and logins that the operator declares.

mod adoption;
mod catalog;
mod extensions;
mod grants;
mod ownership;
mod removal;
mod roles;

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use ashlar_engine_kit::driver::{Logins, Step};
use ashlar_protocol::declaration::{DatabaseAccess, Declaration, Intent, Level, Problem};
use async_trait::async_trait;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio::time::Instant;

use self::catalog::Catalog;
use super::{Postgres, session::Connection};

/// A client's lock must not hold up the other declarations.
const SHORT_LOCK_TIMEOUT: &str = "SET lock_timeout = '2s'";
/// How often a database is looked into even though its statistics show no write. They can be reset, and they lag behind
/// a session that stays busy.
const FULL_CHECK_PERIOD: Duration = Duration::from_secs(600);

/// What saves work from one comparison to the next.
#[derive(Default)]
pub struct Memory {
    /// By login: when all was last in order inside its databases.
    checked: BTreeMap<String, Checked>,
}

struct Checked {
    declaration: Declaration,
    activity: Vec<Option<i64>>,
    /// The OIDs of the login and of the owners. A role that is created again has no privileges.
    roles: Vec<Option<i64>>,
    at: Instant,
}

/// A database that a login is to have access to.
struct Usable<'a> {
    access: &'a DatabaseAccess,
    /// The role that owns the database.
    owner: String,
}

#[async_trait]
impl Logins for Postgres {
    type Catalog = Catalog;

    async fn read_catalog(&self) -> Result<Catalog> {
        let connection = self.session.connect().await?;
        connection.run(SHORT_LOCK_TIMEOUT).await?;
        Catalog::read(connection).await
    }

    async fn advance(&self, catalog: &mut Catalog, declaration: &Declaration) -> Result<Step> {
        if declaration.intent != Intent::Keep {
            return self.remove(catalog, declaration).await;
        }
        if let Err(conflict) = ownership::check(catalog, declaration) {
            return Ok(Step::Done(Some(conflict)));
        }
        if let Some(step) = ownership::mark(catalog, declaration).await? {
            return Ok(step);
        }
        if let Some(step) = self.reconcile_owned_database(catalog, declaration).await? {
            return Ok(step);
        }
        let usable = Vec::from_iter(declaration.access.iter().filter_map(|access| {
            Some(Usable { access, owner: catalog.owner_for(&access.database, &access.holder)?.into() })
        }));
        if let Some(step) = self.reconcile_login(catalog, declaration, &usable).await? {
            return Ok(step);
        }
        if let Some(step) = self.revoke_other_databases(catalog, declaration, &usable).await? {
            return Ok(step);
        }
        let problem = match self.reconcile_inside(catalog, declaration, &usable).await {
            Ok(problem) => problem,
            Err(error) => Some(Problem::Incomplete { message: format!("{error:#}") }),
        };
        let is_absent =
            |access: &&DatabaseAccess| usable.iter().all(|usable| usable.access.database != access.database);
        let absent = declaration.access.iter().find(is_absent);
        Ok(Step::Done(absent.map(|access| Problem::MissingDatabase { name: access.database.clone() }).or(problem)))
    }
}

impl Postgres {
    async fn enter(&self, database: &str) -> Result<Connection> {
        let connection = self.session.connect_to(database).await?;
        // Compiling would take longer than these queries do.
        connection.run(&format!("{SHORT_LOCK_TIMEOUT}; SET jit = off")).await?;
        Ok(connection)
    }

    /// Brings the extensions and privileges inside the login's databases in order. That takes a connection to each, so
    /// it is skipped while nothing is written there.
    async fn reconcile_inside(
        &self,
        catalog: &Catalog,
        declaration: &Declaration,
        usable: &[Usable<'_>],
    ) -> Result<Option<Problem>> {
        let login = &declaration.login.name;
        let names = declaration
            .database
            .iter()
            .map(|database| &database.name)
            .chain(usable.iter().map(|usable| &usable.access.database));
        let activity = Vec::from_iter(names.map(|name| catalog.databases.get(name)?.activity));
        let roles = [login].into_iter().chain(usable.iter().map(|usable| &usable.owner));
        let roles = Vec::from_iter(roles.map(|name| Some(catalog.roles.get(name)?.oid)));
        let is_unchanged = |last: &Checked| {
            last.declaration == *declaration
                && last.activity == activity
                && last.roles == roles
                && last.at.elapsed() < FULL_CHECK_PERIOD
        };
        if !activity.contains(&None) && self.memory.with(|memory| memory.checked.get(login).is_some_and(is_unchanged)) {
            return Ok(None);
        }
        let mut problem = None;
        if let Some(database) = &declaration.database {
            let connection = self.enter(&database.name).await?;
            adoption::take_objects(&connection, catalog, declaration).await?;
            grants::reconcile(&connection, login, login, Some(Level::Owner), &[]).await?;
            problem = extensions::create(&connection, &database.extensions, declaration.holder.is_local).await?;
        }
        for Usable { access, owner } in usable {
            let connection = self.enter(&access.database).await?;
            problem = problem.or(grants::reconcile(&connection, login, owner, access.level, &access.grants).await?);
        }
        if problem.is_none() {
            let checked = Checked { declaration: declaration.clone(), activity, roles, at: Instant::now() };
            self.memory.with(|memory| memory.checked.insert(login.clone(), checked));
        }
        Ok(problem)
    }

    /// Takes the login's access to a declared database that it no longer lists. Databases that were made by hand are
    /// left to whoever made them.
    async fn revoke_other_databases(
        &self,
        catalog: &Catalog,
        declaration: &Declaration,
        usable: &[Usable<'_>],
    ) -> Result<Option<Step>> {
        let login = &declaration.login;
        let is_listed = |name: &String| {
            declaration.database.as_ref().is_some_and(|own| own.name == *name)
                || usable.iter().any(|usable| usable.access.database == *name)
        };
        for name in [login.name.clone(), login.alternate_name()] {
            let mut held = catalog.roles.get(&name).into_iter().flat_map(|role| role.privileges.keys());
            let Some((database, (owner, _))) =
                held.find_map(|held| catalog.claims.get_key_value(held).filter(|_| !is_listed(held)))
            else {
                continue;
            };
            // The privilege to connect goes last, as the record that the rest may still be there.
            grants::reconcile(&self.enter(database).await?, &name, owner, None, &[]).await?;
            let revoke = format!(
                "REVOKE ALL ON DATABASE {} FROM {} CASCADE",
                escape_identifier(database),
                escape_identifier(&name)
            );
            catalog.connection.run(&revoke).await?;
            removal::disconnect(&catalog.connection, login, &format!("datname = {}", escape_literal(database))).await?;
            return Ok(Some(Step::Changed(format!(
                "revoked the access of {name} to a database that it does not list"
            ))));
        }
        Ok(None)
    }
}
