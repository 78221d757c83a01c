//! A login's privileges on the schemas, tables and sequences of one database.

use anyhow::Result;
use ashlar_protocol::declaration::{Grant, Level, Privilege, Problem};
use postgres_protocol::escape::escape_literal;
use serde::{Deserialize, Serialize};

use crate::driver::session::Connection;

/// The server makes the comparison, so that a database that is in order costs no rows. `input` has the parameters.
const DIFFERENCES: &str = include_str!("grants.sql");

/// A privilege on the objects of one kind. A missing schema or table stands for all, including later ones.
#[derive(Serialize)]
struct Wanted<'a> {
    kind: &'static str,
    schema: Option<&'a str>,
    table: Option<&'a str>,
    privilege: &'static str,
}

#[derive(Deserialize)]
struct Difference {
    statement: Option<String>,
    /// A table or schema that a grant names, and that does not exist.
    missing: Option<String>,
}

fn wanted(level: Option<Level>, grants: &[Grant]) -> Vec<Wanted<'_>> {
    let of_level: &[(&str, &[&str])] = match level {
        None => &[],
        Some(Level::ReadOnly) => &[("SCHEMA", &["USAGE"]), ("TABLE", &["SELECT"]), ("SEQUENCE", &["SELECT"])],
        Some(Level::ReadWrite) => &[
            ("SCHEMA", &["USAGE"]),
            ("TABLE", &["SELECT", "INSERT", "UPDATE", "DELETE"]),
            ("SEQUENCE", &["SELECT", "USAGE", "UPDATE"]),
        ],
        // This is for what others own, as after an import by the superuser.
        Some(Level::Owner) => &[
            ("SCHEMA", &["USAGE", "CREATE"]),
            ("TABLE", &["SELECT", "INSERT", "UPDATE", "DELETE", "TRUNCATE", "REFERENCES"]),
            ("SEQUENCE", &["SELECT", "USAGE", "UPDATE"]),
        ],
    };
    let mut all = Vec::new();
    for (kind, privileges) in of_level {
        all.extend(privileges.iter().map(|privilege| Wanted { kind, schema: None, table: None, privilege }));
    }
    for grant in grants {
        let schema = Some(if grant.schema.is_empty() { "public" } else { &grant.schema });
        let table = grant.table.as_deref();
        all.push(Wanted { kind: "SCHEMA", schema, table: None, privilege: "USAGE" });
        all.push(Wanted { kind: "TABLE", schema, table, privilege: grant.privilege.into() });
        if grant.privilege == Privilege::Insert {
            all.push(Wanted { kind: "SEQUENCE", schema, table, privilege: "USAGE" });
        }
    }
    all
}

/// Grants and revokes until `login` has exactly this access. `owner` is the role that owns the database.
pub async fn reconcile(
    connection: &Connection,
    login: &str,
    owner: &str,
    level: Option<Level>,
    grants: &[Grant],
) -> Result<Option<Problem>> {
    let [login, owner, wanted] = [login, owner, &serde_json::to_string(&wanted(level, grants))?].map(escape_literal);
    let input = format!("SELECT {login}::name AS login, {owner}::name AS owner, {wanted}::json AS wanted");
    let differences: Vec<Difference> = connection.rows(&format!("WITH input AS ({input}), {DIFFERENCES}")).await?;
    let statements = Vec::from_iter(differences.iter().filter_map(|difference| difference.statement.as_deref()));
    if !statements.is_empty() {
        connection.run(&statements.join("; ")).await?;
    }
    Ok(differences
        .into_iter()
        .filter_map(|difference| difference.missing)
        .min()
        .map(|name| Problem::MissingTable { name }))
}
