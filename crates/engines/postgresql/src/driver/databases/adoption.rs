//! Gives the objects in a declared database to its owner, so that the owner's migrations can change them.

use anyhow::Result;
use ashlar_protocol::declaration::Declaration;
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;

use super::catalog::Catalog;
use crate::driver::session::Connection;

const STATEMENTS: &str = include_str!("adoption.sql");

#[derive(Deserialize)]
struct Statement {
    statement: String,
}

/// Takes the objects of the declaration's earlier roles, or with `adopt` those of any role. Only the Cluster's own
/// namespace may take what a superuser has made.
pub async fn take_objects(inside: &Connection, catalog: &Catalog, declaration: &Declaration) -> Result<()> {
    let holder = &declaration.holder;
    let is_former = |name: &&String| {
        catalog
            .holder_of(name)
            .is_some_and(|other| other.is(holder) || (declaration.may_adopt && other.shares_namespace(holder)))
    };
    let former = Vec::from_iter(catalog.roles.keys().filter(is_former).map(|name| escape_literal(name)));
    let input = format!(
        "SELECT oid AS heir, ARRAY[{}]::name[] AS former, {} AS takes_all FROM pg_roles WHERE rolname = {}",
        former.join(", "),
        declaration.may_adopt && holder.is_local,
        escape_literal(&declaration.login.name),
    );
    // One transaction for each, or the locks on many tables would not fit.
    for Statement { statement } in inside.rows(&format!("WITH input AS ({input}), {STATEMENTS}")).await? {
        inside.run(&statement).await?;
    }
    Ok(())
}

/// Lets the roles that were made by hand, and that have privileges in the database, connect without `PUBLIC`'s help.
pub async fn keep_access(catalog: &Catalog, database: &str) -> Result<()> {
    #[derive(Deserialize)]
    struct Grant {
        role: String,
        statement: String,
    }
    let query = format!(
        "SELECT DISTINCT rolname AS role, format('GRANT CONNECT, TEMPORARY ON DATABASE %I TO %I', datname, rolname) AS statement \
         FROM pg_shdepend JOIN pg_database d ON d.oid = dbid JOIN pg_roles r ON r.oid = refobjid \
         WHERE datname = {} AND refclassid = 'pg_authid'::regclass AND deptype <> 'o' AND rolname !~ '^pg_'",
        escape_literal(database)
    );
    for Grant { role, statement } in catalog.connection.rows(&query).await? {
        if catalog.holder_of(&role).is_none() {
            catalog.connection.run(&statement).await?;
        }
    }
    Ok(())
}
