//! The privileges of accounts: those that they have, and those that a declaration gives them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use anyhow::Result;
use ashlar_protocol::declaration::Level;

use crate::driver::session::{Session, identifier};

const READ: &[&str] = &["SELECT", "SHOW VIEW"];
const WRITE: &[&str] = &["INSERT", "UPDATE", "DELETE", "EXECUTE", "CREATE TEMPORARY TABLES", "LOCK TABLES"];
const OWN: &[&str] = &[
    "CREATE",
    "DROP",
    "ALTER",
    "INDEX",
    "REFERENCES",
    "CREATE VIEW",
    "CREATE ROUTINE",
    "ALTER ROUTINE",
    "EVENT",
    "TRIGGER",
];

/// Names are compared as bytes, because these tables would take `Shop` for `shop`.
const HELD: &str = "\
    SELECT grantee AS grantee, kind, db, name, col, group_concat(privilege) AS privileges, max(grantable) AS grantable FROM (\
    SELECT CAST(grantee AS BINARY) AS grantee, 'global' AS kind, CAST('' AS BINARY) AS db, CAST('' AS BINARY) AS name, \
    CAST('' AS BINARY) AS col, privilege_type AS privilege, is_grantable AS grantable FROM information_schema.user_privileges \
    UNION ALL SELECT grantee, 'schema', table_schema, '', '', privilege_type, is_grantable FROM information_schema.schema_privileges \
    UNION ALL SELECT grantee, 'table', table_schema, table_name, '', privilege_type, is_grantable FROM information_schema.table_privileges \
    UNION ALL SELECT grantee, 'table', table_schema, table_name, column_name, privilege_type, 'NO' \
    FROM information_schema.column_privileges) p GROUP BY grantee, kind, db, name, col";
const ON_ROUTINES: &str = "SELECT user AS login, db AS db, routine_name AS name, routine_type AS kind, \
    upper(replace(proc_priv, 'Grant', 'Grant Option')) AS privileges FROM mysql.procs_priv WHERE host = '%'";

/// What a privilege is on. It is displayed as it follows `ON` in a statement.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Global,
    /// A pattern, in which `_` and `%` match other names too unless they are escaped.
    Schemas(String),
    Table {
        schema: String,
        name: String,
    },
    Routine {
        schema: String,
        name: String,
        is_function: bool,
    },
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Global => write!(f, "*.*"),
            Self::Schemas(pattern) => write!(f, "{}.*", identifier(pattern)),
            Self::Table { schema, name } => write!(f, "TABLE {}.{}", identifier(schema), identifier(name)),
            Self::Routine { schema, name, is_function } => {
                let kind = if *is_function { "FUNCTION" } else { "PROCEDURE" };
                write!(f, "{kind} {}.{}", identifier(schema), identifier(name))
            }
        }
    }
}

impl Target {
    /// This schema alone. With `partial_revokes`, the server knows no wildcards and no escapes.
    pub fn schema(name: &str, has_wildcards: bool) -> Self {
        let escaped = name.replace('\\', r"\\").replace('_', r"\_").replace('%', r"\%");
        Self::Schemas(if has_wildcards { escaped } else { name.into() })
    }

    /// The name of the schema that it is in, if a pattern is read as a name.
    pub fn schema_name(&self) -> Option<String> {
        match self {
            Self::Global => None,
            Self::Schemas(pattern) => Some(pattern.replace(r"\_", "_").replace(r"\%", "%").replace(r"\\", r"\")),
            Self::Table { schema, .. } | Self::Routine { schema, .. } => Some(schema.clone()),
        }
    }
}

/// Each privilege is as `GRANT` takes it.
pub type Privileges = BTreeMap<Target, BTreeSet<String>>;

pub fn of_level(level: Level) -> impl Iterator<Item = String> {
    let lists: &[&[&str]] = match level {
        Level::ReadOnly => &[READ],
        Level::ReadWrite => &[READ, WRITE],
        Level::Owner => &[READ, WRITE, OWN],
    };
    lists.concat().into_iter().map(String::from)
}

/// The privileges of each account whose host is `%`, by its user name.
pub async fn read(session: &Session) -> Result<BTreeMap<String, Privileges>> {
    let mut all = BTreeMap::<String, Privileges>::new();
    for row in session.rows(HELD).await? {
        let Some(login) = row["grantee"].strip_prefix('\'').and_then(|rest| rest.strip_suffix("'@'%'")) else {
            continue;
        };
        let target = match &row["kind"] {
            "global" => Target::Global,
            "schema" => Target::Schemas(row["db"].into()),
            _ => Target::Table { schema: row["db"].into(), name: row["name"].into() },
        };
        let column = if row["col"].is_empty() { String::new() } else { format!(" ({})", identifier(&row["col"])) };
        let names = row["privileges"].split(',').filter(|name| *name != "USAGE").map(|name| format!("{name}{column}"));
        let may_grant = (&row["grantable"] == "YES").then(|| "GRANT OPTION".to_owned());
        all.entry(login.into()).or_default().entry(target).or_default().extend(names.chain(may_grant));
    }
    for row in session.rows(ON_ROUTINES).await? {
        let target = Target::Routine {
            schema: row["db"].into(),
            name: row["name"].into(),
            is_function: &row["kind"] == "FUNCTION",
        };
        let names = row["privileges"].split(',').filter(|name| !name.is_empty()).map(String::from);
        all.entry(row["login"].into()).or_default().entry(target).or_default().extend(names);
    }
    Ok(all)
}

/// For each target, the privileges in `all` that `other` lacks, as a list for a statement.
pub fn difference<'a>(all: &'a Privileges, other: &'a Privileges) -> impl Iterator<Item = (&'a Target, String)> {
    all.iter().filter_map(|(target, names)| {
        let lacking = names.iter().filter(|name| !other.get(target).is_some_and(|other| other.contains(*name)));
        Some((target, Vec::from_iter(lacking.cloned()).join(", "))).filter(|(_, list)| !list.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_on_a_schema_matches_no_other() {
        let target = Target::schema("my_app%`", true);
        assert_eq!(target.to_string(), r"`my\_app\%```.*");
        assert_eq!(target.schema_name().unwrap(), "my_app%`");
        assert_eq!(Target::schema("my_app", false).to_string(), "`my_app`.*");
    }
}
