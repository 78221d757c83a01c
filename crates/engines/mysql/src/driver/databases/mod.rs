//! The databases and logins that the operator declares.

mod account;
mod catalog;
mod markers;
mod privileges;
mod removal;

use anyhow::{Result, ensure};
use ashlar_engine_kit::driver::{Logins, Step, check_claim, check_reuse};
use ashlar_protocol::declaration::{Declaration, Intent, Level, Problem};
use async_trait::async_trait;

use self::{
    catalog::{Account, Catalog},
    privileges::{Privileges, Target, difference},
};
use super::{
    MySql,
    passwords::run_despite_policy,
    session::{NO_SUCH_TABLE, error_code, identifier, literal},
};

const SYSTEM_SCHEMAS: [&str; 4] = ["information_schema", "mysql", "performance_schema", "sys"];
const LOCK_WAIT_TIMEOUT: u16 = 1205;

#[async_trait]
impl Logins for MySql {
    type Catalog = Catalog;

    async fn read_catalog(&self) -> Result<Catalog> {
        Catalog::read(&self.declarations).await
    }

    async fn advance(&self, catalog: &mut Catalog, declaration: &Declaration) -> Result<Step> {
        if let Some(step) = self.lock_renamed(catalog, declaration).await? {
            return Ok(step);
        }
        if declaration.intent != Intent::Keep {
            return self.remove(catalog, declaration).await;
        }
        if let Some(database) = &declaration.database {
            let is_folded = catalog.folds_case && database.name.to_lowercase() != database.name;
            ensure!(!is_folded, "with lower_case_table_names, a database's name can have no capitals");
        }
        if let Err(conflict) = check_names(catalog, declaration, self.is_replaced(catalog, declaration).await?) {
            return Ok(Step::Done(Some(conflict)));
        }
        if let Some(step) = self.mark(catalog, declaration).await? {
            return Ok(step);
        }
        if let Some(name) =
            declaration.database.as_ref().map(|database| &database.name).filter(|name| !catalog.schemas.contains(*name))
        {
            self.revoke_from_others(catalog, declaration, name).await?;
            self.write(&format!("CREATE DATABASE {}", identifier(name))).await?;
            return Ok(Step::created_database(declaration, name));
        }
        let Some(account) = catalog.accounts.get(&declaration.login.name) else { anyhow::bail!("its account is gone") };
        // An adopted account loses its other privileges before it gets the Secret's password.
        let step = self.reconcile_privileges(catalog, account, declaration).await?;
        if matches!(step, Step::Done(_))
            && let Some(step) = self.reconcile_account(account, &declaration.login).await?
        {
            return Ok(step);
        }
        Ok(step)
    }
}

fn check_names(catalog: &Catalog, declaration: &Declaration, is_replaced: bool) -> Result<(), Problem> {
    if let Some(database) = &declaration.database {
        let holder = catalog.claims.get(&database.name).map(|(_, holder)| holder);
        let holder = holder.filter(|holder| !is_replaced || !holder.shares_namespace(&declaration.holder));
        let exists = catalog.schemas.contains(&database.name);
        check_claim(declaration, &format!("the database {:?}", database.name), exists, holder)?;
    }
    let name = &declaration.login.name;
    let account = catalog.accounts.get(name);
    let marker = catalog.marker_for(declaration);
    check_claim(declaration, &format!("the account {name:?}"), account.is_some(), marker.map(|marker| &marker.holder))?;
    check_reuse(declaration, marker, |database| catalog.schemas.contains(database))?;
    if let Some(host) = catalog.other_hosts.get(name) {
        let message =
            format!("the account {name:?}@{host:?} exists, and would get the logins that come from that host");
        return Err(Problem::Conflict {
            message,
            remedy: "Drop that account, or rename it to the host %, or use another name.".into(),
        });
    }
    let global = account.filter(|_| marker.is_none()).and_then(|account| account.privileges.get(&Target::Global));
    if global.is_some_and(|global| global.contains("SUPER") || global.contains("CREATE USER")) {
        let message = format!("the account {name:?} is an administrator, which is never adopted");
        return Err(Problem::Conflict {
            message,
            remedy: "Revoke its global privileges first, or use another name.".into(),
        });
    }
    Ok(())
}

fn wanted_privileges(catalog: &Catalog, declaration: &Declaration) -> Privileges {
    let mut wanted = Privileges::new();
    let whole = |name: &str| Target::schema(name, catalog.has_wildcards);
    if let Some(database) = &declaration.database {
        wanted.insert(whole(&database.name), privileges::of_level(Level::Owner).collect());
    }
    for access in declaration.access.iter().filter(|access| catalog.belongs_to(&access.database, &access.holder)) {
        wanted
            .entry(whole(&access.database))
            .or_default()
            .extend(access.level.into_iter().flat_map(privileges::of_level));
        for grant in &access.grants {
            let target = grant.table.as_ref().map_or(whole(&access.database), |name| Target::Table {
                schema: access.database.clone(),
                name: if catalog.folds_case { name.to_lowercase() } else { name.clone() },
            });
            wanted.entry(target).or_default().insert(<&str>::from(grant.privilege).into());
        }
    }
    wanted
}

impl MySql {
    /// Runs one statement that the replicas repeat.
    async fn write(&self, statement: &str) -> Result<()> {
        let statements = format!("SET sql_log_bin = 1, autocommit = 1, lock_wait_timeout = 2; {statement}");
        match run_despite_policy(&self.declarations, &statements).await {
            Err(error) if error_code(&error) == Some(LOCK_WAIT_TIMEOUT) => {
                Err(error.context("a backup or an open transaction holds a lock, and has to end first"))
            }
            result => result,
        }
    }

    async fn reconcile_privileges(
        &self,
        catalog: &Catalog,
        account: &Account,
        declaration: &Declaration,
    ) -> Result<Step> {
        let name = &declaration.login.name;
        let user = literal(name);
        let mut wanted = wanted_privileges(catalog, declaration);
        let is_handmade = |schema: &String| {
            catalog.schemas.contains(schema)
                && !catalog.claims.contains_key(schema)
                && !SYSTEM_SCHEMAS.contains(&schema.as_str())
        };
        // A grant on app_1 also opens app-1, so it is replaced by one that names the schema alone.
        for (target, held) in account.privileges.iter().filter(|(target, _)| matches!(target, Target::Schemas(_))) {
            let exact =
                target.schema_name().filter(is_handmade).map(|schema| Target::schema(&schema, catalog.has_wildcards));
            if let Some(exact) = exact {
                wanted.entry(exact).or_default().extend(held.iter().cloned());
            }
        }
        let is_left_alone = |target: &Target| {
            let Some(schema) = target.schema_name().filter(|_| !matches!(target, Target::Schemas(_))) else {
                return false;
            };
            // The server gives a routine's creator privileges on it.
            let owns = wanted
                .get(&Target::schema(&schema, catalog.has_wildcards))
                .is_some_and(|all| all.contains("CREATE ROUTINE"));
            is_handmade(&schema) || (owns && matches!(target, Target::Routine { .. }))
        };
        let mut problem = None;
        let mut is_changed = false;
        // Grants come first, so that a change of access leaves no moment without any.
        for (target, list) in difference(&wanted, &account.privileges) {
            match (self.write(&format!("GRANT {list} ON {target} TO {user}")).await, target) {
                (Err(error), Target::Table { schema, name }) if error_code(&error) == Some(NO_SUCH_TABLE) => {
                    problem.get_or_insert(Problem::MissingTable { name: format!("{schema}.{name}") });
                }
                (result, _) => is_changed = result.map(|()| true)?,
            }
        }
        let surplus = difference(&account.privileges, &wanted).filter(|(target, _)| !is_left_alone(target));
        let surplus = Vec::from_iter(
            surplus.map(|(target, list)| format!("{list} ON {target}")).chain(account.roles.iter().cloned()),
        );
        for privileges in &surplus {
            self.write(&format!("REVOKE {privileges} FROM {user}")).await?;
        }
        if !surplus.is_empty() {
            // A session keeps the privileges that it had on the server and on its current schema.
            self.disconnect(|login| login == name).await?;
        }
        if is_changed || !surplus.is_empty() {
            return Ok(Step::Changed(format!("set the privileges of {name}")));
        }
        let absent = declaration.access.iter().find(|access| !catalog.belongs_to(&access.database, &access.holder));
        Ok(Step::Done(absent.map(|access| Problem::MissingDatabase { name: access.database.clone() }).or(problem)))
    }
}
