//! The accounts and schemas of the server. A declared account has the host `%`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ashlar_engine_kit::driver::Marker;
use ashlar_protocol::declaration::{Declaration, Holder};

use super::{
    markers,
    privileges::{self, Privileges},
};
use crate::driver::session::{Row, Session, literal};

const ACCOUNTS: &str = "SELECT user AS login, account_locked = 'Y' AS is_locked, \
    password_expired = 'Y' OR NOT password_lifetime <=> 0 \
    OR coalesce(user_attributes ->> '$.Password_locking.failed_login_attempts', 0) > 0 AS has_policy, \
    plugin AS plugin, hex(authentication_string) AS hash, \
    concat(ssl_type, x509_issuer, x509_subject, ssl_cipher) AS tls, \
    concat_ws(' ', max_user_connections, max_questions, max_updates, max_connections) AS limits, \
    json_contains_path(user_attributes, 'one', '$.additional_password') AS has_two, \
    user_attributes ->> '$.metadata.ashlar' AS marker FROM mysql.user WHERE host = '%'";
/// The server prefers such an account to the one whose host is `%`.
const OTHER_HOSTS: &str =
    "SELECT user AS login, host AS host FROM mysql.user WHERE host NOT IN ('%', 'localhost', '127.0.0.1', '::1')";
const ROLES: &str =
    "SELECT to_user AS login, from_user AS name, from_host AS host FROM mysql.role_edges WHERE to_host = '%'";

#[derive(Default)]
pub struct Account {
    /// The columns of `ACCOUNTS`.
    pub row: Row,
    /// The account's own copy, which it can forge.
    pub copy: Option<Marker>,
    pub privileges: Privileges,
    /// The roles that it has been granted, as `REVOKE` takes them.
    pub roles: Vec<String>,
}

pub struct Catalog {
    pub accounts: BTreeMap<String, Account>,
    /// By the login's name. The account may be gone.
    pub markers: BTreeMap<String, Marker>,
    /// For each user name that has one, the host of another account.
    pub other_hosts: BTreeMap<String, String>,
    pub schemas: BTreeSet<String>,
    /// For each schema that a marker names: that marker's login, and its holder.
    pub claims: BTreeMap<String, (String, Holder)>,
    /// Whether `_` and `%` are wildcards in a grant on a schema.
    pub has_wildcards: bool,
    /// Whether the server stores the names of schemas and tables in lower case.
    pub folds_case: bool,
}

impl Catalog {
    pub async fn read(session: &Session) -> Result<Self> {
        let mut held = privileges::read(session).await?;
        let account = |row: Row| {
            let login = row["login"].to_owned();
            let privileges = held.remove(&login).unwrap_or_default();
            (login, Account { copy: Marker::parse(&row["marker"]), privileges, roles: Vec::new(), row })
        };
        let mut accounts = BTreeMap::from_iter(session.rows(ACCOUNTS).await?.into_iter().map(account));
        for row in session.rows(ROLES).await? {
            if let Some(account) = accounts.get_mut(&row["login"]) {
                account.roles.push(format!("{}@{}", literal(&row["name"]), literal(&row["host"])));
            }
        }
        let schemas = session.rows("SELECT schema_name AS name FROM information_schema.schemata").await?;
        let settings = session.row("SELECT @@partial_revokes AS is_literal, @@lower_case_table_names AS folds").await?;
        let schemas = BTreeSet::from_iter(schemas.iter().map(|row| row["name"].to_owned()));
        let markers = markers::read(session).await?;
        let claim = |(name, marker): (&String, &Marker)| {
            let schema =
                marker.database.clone().filter(|schema| accounts.contains_key(name) || schemas.contains(schema))?;
            Some((schema, (name.clone(), marker.holder.clone())))
        };
        let other_hosts = session.rows(OTHER_HOSTS).await?;
        Ok(Self {
            claims: markers.iter().filter_map(claim).collect(),
            other_hosts: other_hosts.iter().map(|row| (row["login"].into(), row["host"].into())).collect(),
            accounts,
            markers,
            schemas,
            has_wildcards: &settings["is_literal"] == "0",
            folds_case: &settings["folds"] != "0",
        })
    }

    /// The marker of the declaration's account. An account without a copy may have been made by hand, after the marked
    /// one was dropped.
    pub fn marker_for(&self, declaration: &Declaration) -> Option<&Marker> {
        let name = &declaration.login.name;
        let has_copy = self.accounts.get(name)?.copy.is_some();
        self.markers
            .get(name)
            .filter(|marker| has_copy || (declaration.was_applied && marker.holder.is(&declaration.holder)))
    }

    /// Whether the schema exists and is this holder's.
    pub fn belongs_to(&self, schema: &str, holder: &Holder) -> bool {
        self.schemas.contains(schema) && self.claims.get(schema).is_some_and(|(_, claimant)| claimant.is(holder))
    }
}
