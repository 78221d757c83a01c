//! Takes the names of a declaration, and creates or adopts its database.

use anyhow::Result;
use ashlar_engine_kit::driver::{Marker, Step, check_claim, check_reuse};
use ashlar_protocol::declaration::{Declaration, Holder, Problem};
use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::{adoption, catalog::Catalog, removal};
use crate::driver::Postgres;

/// Fails unless the declaration may have its login and its database.
pub fn check(catalog: &Catalog, declaration: &Declaration) -> Result<(), Problem> {
    if let Some(database) = &declaration.database {
        let found = catalog.databases.get(&database.name);
        // A marker outlives a database that is dropped by hand, and says nothing of a new one with that name.
        let is_current = |holder: &&Holder| {
            found
                .is_none_or(|found| catalog.holder_of(&found.owner).is_some_and(|owner| owner.shares_namespace(holder)))
        };
        let holder = catalog.claims.get(&database.name).map(|(_, holder)| holder);
        let holder = holder.filter(|holder| !holder.shares_namespace(&declaration.holder) || is_current(holder));
        check_claim(declaration, &format!("the database {:?}", database.name), found.is_some(), holder)?;
    }
    let login = &declaration.login;
    let alternate = login.alternate_name();
    let has_alternate = login.uses_alternate || catalog.holder_of(&alternate).is_some();
    for name in [&login.name].into_iter().chain(has_alternate.then_some(&alternate)) {
        let role = catalog.roles.get(name);
        // The object has not had its second role before the first rotation.
        let is_known =
            *name == login.name || role.is_some_and(|role| role.memberships.iter().any(|held| held.role == login.name));
        let claimant = Declaration { was_applied: declaration.was_applied && is_known, ..declaration.clone() };
        check_claim(&claimant, &format!("the role {name:?}"), role.is_some(), catalog.holder_of(name))?;
        if role.is_some_and(|role| role.is_superuser && role.marker.is_none()) {
            let message = format!("the role {name:?} is a superuser, which is never adopted");
            return Err(Problem::Conflict {
                message,
                remedy: "Make it NOSUPERUSER first, or use another name.".into(),
            });
        }
    }
    let marker = catalog.roles.get(&login.name).and_then(|role| role.marker.as_ref());
    check_reuse(declaration, marker, |database| {
        catalog.databases.get(database).is_some_and(|found| found.owner == login.name)
    })
}

/// Creates the declaration's roles, and gives them its marker. That is the record that the database is its own too, so
/// it comes before the database is created.
pub async fn mark(catalog: &mut Catalog, declaration: &Declaration) -> Result<Option<Step>> {
    let login = &declaration.login;
    let marker = Marker::of(declaration);
    let without_database = Marker { database: None, ..marker.clone() };
    let mut wanted = vec![(login.name.clone(), marker.clone())];
    if login.uses_alternate || catalog.holder_of(&login.alternate_name()).is_some() {
        wanted.push((login.alternate_name(), without_database));
    }
    // The database's former owner stays its former object's login.
    let former =
        marker.database.as_ref().and_then(|name| catalog.claims.get(name)).filter(|(role, _)| *role != login.name);
    wanted.extend(former.map(|(role, holder)| (role.clone(), Marker { holder: holder.clone(), ..Default::default() })));
    for (name, marker) in &mut wanted {
        marker.serial = catalog.roles.get(name).and_then(|role| role.marker.as_ref()?.serial);
    }
    wanted.retain(|(name, marker)| catalog.roles.get(name).is_none_or(|role| role.marker.as_ref() != Some(marker)));
    if wanted.is_empty() {
        return removal::lock_renamed(catalog, declaration).await;
    }
    let mut statements = Vec::new();
    // What a login created there would be in every database that is made by hand.
    if catalog.databases.get("template1").is_some_and(|template| template.is_public) {
        statements.push("REVOKE ALL ON DATABASE template1 FROM PUBLIC".into());
    }
    for (name, marker) in &wanted {
        let role = escape_identifier(name);
        if !catalog.roles.contains_key(name) {
            statements.push(format!("CREATE ROLE {role}"));
        }
        statements.push(format!("COMMENT ON ROLE {role} IS {}", escape_literal(&marker.text())));
    }
    let verb = if catalog.roles.contains_key(&wanted[0].0) { "took over" } else { "created" };
    let change = format!("{verb} the role {}", wanted[0].0);
    catalog.connection.run(&statements.join("; ")).await?;
    for (name, marker) in wanted {
        catalog.roles.entry(name).or_default().marker = Some(marker);
    }
    catalog.claims.extend(marker.database.map(|name| (name, (login.name.clone(), marker.holder))));
    Ok(Some(Step::Changed(change)))
}

impl Postgres {
    pub(super) async fn reconcile_owned_database(
        &self,
        catalog: &Catalog,
        declaration: &Declaration,
    ) -> Result<Option<Step>> {
        let Some(name) = declaration.database.as_ref().map(|database| &database.name) else { return Ok(None) };
        let owner = &declaration.login.name;
        let [database, role] = [name, owner].map(|name| escape_identifier(name));
        let close = format!("REVOKE ALL ON DATABASE {database} FROM PUBLIC");
        let Some(found) = catalog.databases.get(name) else {
            // Anybody may connect to template1, and so block a copy of it. Nobody may connect here until it is closed.
            let create = format!("CREATE DATABASE {database} OWNER {role} TEMPLATE template0 ALLOW_CONNECTIONS false");
            catalog.connection.run(&create).await?;
            catalog.connection.run(&format!("{close}; ALTER DATABASE {database} ALLOW_CONNECTIONS true")).await?;
            return Ok(Some(Step::created_database(declaration, name)));
        };
        // The login still has the memberships by which policies apply to it.
        if declaration.may_adopt && !declaration.was_applied && found.is_usable {
            if found.is_public {
                adoption::keep_access(catalog, name).await?;
            }
            adoption::take_objects(&self.enter(name).await?, catalog, declaration).await?;
        }
        let has_privileges =
            |role: &super::catalog::Role| role.privileges.get(name).is_some_and(|held| held.len() == 3);
        let (statement, change) = if !found.is_usable {
            let options = "ALLOW_CONNECTIONS true IS_TEMPLATE false CONNECTION LIMIT -1";
            (format!("{close}; ALTER DATABASE {database} {options}"), "let clients connect to")
        } else if found.owner != *owner {
            (format!("ALTER DATABASE {database} OWNER TO {role}"), "set the owner of")
        } else if found.is_public {
            (close, "revoked PUBLIC's access to")
        } else if !catalog.roles.get(owner).is_some_and(has_privileges) {
            (format!("GRANT ALL ON DATABASE {database} TO {role}"), "gave the owner its privileges on")
        } else {
            return Ok(None);
        };
        catalog.connection.run(&statement).await?;
        Ok(Some(Step::Changed(format!("{change} the database {name}"))))
    }
}
