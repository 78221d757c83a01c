//! Takes the names of a declaration, and creates or adopts its database.

use anyhow::Result;
use ashlar_engine_kit::driver::{Marker, Step, check_claim};
use ashlar_protocol::declaration::{Declaration, Problem};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use super::catalog::Catalog;
use crate::driver::Postgres;

/// The statements that give the objects of role `$FROM` in one database to role `$TO`. `REASSIGN OWNED` would also take
/// that role's other databases, and fails for the first superuser. A table's indexes and sequences follow it. A function
/// that runs with its owner's rights keeps its owner, so that it goes on working.
const REASSIGN: &str = "SELECT format('ALTER %s %s OWNER TO %I', CASE o.type WHEN 'composite type' THEN 'type' \
    WHEN 'statistics object' THEN 'statistics' ELSE o.type END, o.identity, $TO) AS statement FROM (\
    SELECT tableoid AS class, oid, oid AS namespace, nspowner AS owner FROM pg_namespace \
    UNION ALL SELECT tableoid, oid, relnamespace, relowner FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'S', 'c') \
    UNION ALL SELECT tableoid, oid, typnamespace, typowner FROM pg_type WHERE typtype IN ('e', 'd', 'r') \
    UNION ALL SELECT tableoid, oid, pronamespace, proowner FROM pg_proc WHERE NOT prosecdef \
    UNION ALL SELECT tableoid, oid, stxnamespace, stxowner FROM pg_statistic_ext\
    ) x JOIN pg_namespace n ON n.oid = x.namespace, pg_identify_object(x.class, x.oid, 0) o \
    WHERE pg_get_userbyid(x.owner) = $FROM AND nspname !~ '^pg_' AND nspname <> 'information_schema' \
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = x.class AND objid = x.oid AND objsubid = 0 \
    AND (deptype IN ('e', 'i') OR deptype = 'a' AND o.type = 'sequence'))";

#[derive(Deserialize)]
pub struct Statement {
    pub statement: String,
}

/// Fails unless the declaration may have its login and its database.
pub fn check(catalog: &Catalog, declaration: &Declaration) -> Result<(), Problem> {
    if let Some(database) = &declaration.database {
        let holder = catalog.claims.get(&database.name).map(|(_, holder)| holder);
        let exists = catalog.databases.contains_key(&database.name);
        check_claim(declaration, &format!("the database {:?}", database.name), exists, holder)?;
    }
    let login = &declaration.login;
    let alternate = login.alternate_name();
    let has_alternate = login.uses_alternate || catalog.holder_of(&alternate).is_some();
    for name in [&login.name].into_iter().chain(has_alternate.then_some(&alternate)) {
        let role = catalog.roles.get(name);
        check_claim(declaration, &format!("the role {name:?}"), role.is_some(), catalog.holder_of(name))?;
        if role.is_some_and(|role| role.is_superuser && role.marker.is_none()) {
            let message = format!("the role {name:?} is a superuser, which is never adopted");
            return Err(Problem::Conflict {
                message,
                remedy: "Make it NOSUPERUSER first, or use another name.".into(),
            });
        }
    }
    Ok(())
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
    wanted.retain(|(name, marker)| catalog.roles.get(name).is_none_or(|role| role.marker.as_ref() != Some(marker)));
    if wanted.is_empty() {
        return Ok(None);
    }
    let mut statements = Vec::new();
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
            return Ok(Some(if declaration.was_applied {
                Step::Repaired(format!("the database {name} was gone, and has been created again, empty"))
            } else {
                Step::Changed(format!("created the database {name}"))
            }));
        };
        let has_privileges =
            |role: &super::catalog::Role| role.privileges.get(name).is_some_and(|held| held.len() == 3);
        let (statement, change) = if !found.is_usable {
            let options = "ALLOW_CONNECTIONS true IS_TEMPLATE false CONNECTION LIMIT -1";
            (format!("{close}; ALTER DATABASE {database} {options}"), "let clients connect to")
        } else if found.owner != *owner {
            // The database's owner changes last, as the record of whose objects are still to be taken over.
            if declaration.may_adopt {
                let inside = self.enter(name).await?;
                let [from, to] = [&found.owner, owner].map(|name| escape_literal(name));
                let query = Vec::from_iter(REASSIGN.split("$FROM").map(|part| part.replace("$TO", &to))).join(&from);
                // One transaction for each, or the locks on many tables would not fit.
                for Statement { statement } in inside.rows(&query).await? {
                    inside.run(&statement).await?;
                }
            }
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
