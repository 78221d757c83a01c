//! The accounts and schemas of the server. Only accounts whose host is `%` are looked at.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ashlar_engine_kit::driver::Marker;
use ashlar_protocol::declaration::Holder;

use super::privileges::{self, Privileges};
use crate::driver::session::{Row, Session, literal};

const ACCOUNTS: &str = "SELECT user AS login, account_locked = 'Y' AS is_locked, \
    password_expired = 'Y' OR NOT password_lifetime <=> 0 AS expires, plugin AS plugin, hex(authentication_string) AS hash, \
    concat(ssl_type, x509_issuer, x509_subject, ssl_cipher) AS tls, \
    concat_ws(' ', max_user_connections, max_questions, max_updates, max_connections) AS limits, \
    json_contains_path(user_attributes, 'one', '$.additional_password') AS has_two, \
    user_attributes ->> '$.metadata.ashlar' AS marker FROM mysql.user WHERE host = '%'";
const ROLES: &str =
    "SELECT to_user AS login, from_user AS name, from_host AS host FROM mysql.role_edges WHERE to_host = '%'";

#[derive(Default)]
pub struct Account {
    /// The columns of `ACCOUNTS`.
    pub row: Row,
    pub marker: Option<Marker>,
    pub privileges: Privileges,
    /// The roles that it has been granted, as `REVOKE` takes them.
    pub roles: Vec<String>,
}

pub struct Catalog {
    pub accounts: BTreeMap<String, Account>,
    pub schemas: BTreeSet<String>,
    /// For each schema that an account's marker names: that account, and its holder.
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
            (login, Account { marker: Marker::parse(&row["marker"]), privileges, roles: Vec::new(), row })
        };
        let mut accounts = BTreeMap::from_iter(session.rows(ACCOUNTS).await?.into_iter().map(account));
        for row in session.rows(ROLES).await? {
            if let Some(account) = accounts.get_mut(&row["login"]) {
                account.roles.push(format!("{}@{}", literal(&row["name"]), literal(&row["host"])));
            }
        }
        let schemas = session.rows("SELECT schema_name AS name FROM information_schema.schemata").await?;
        let settings = session.row("SELECT @@partial_revokes AS is_literal, @@lower_case_table_names AS folds").await?;
        let claim = |(name, account): (&String, &Account)| {
            let marker = account.marker.clone()?;
            Some((marker.database?, (name.clone(), marker.holder)))
        };
        Ok(Self {
            claims: accounts.iter().filter_map(claim).collect(),
            accounts,
            schemas: schemas.iter().map(|row| row["name"].into()).collect(),
            has_wildcards: &settings["is_literal"] == "0",
            folds_case: &settings["folds"] != "0",
        })
    }

    pub fn holder_of(&self, login: &str) -> Option<&Holder> {
        self.accounts.get(login)?.marker.as_ref().map(|marker| &marker.holder)
    }

    /// Whether the schema exists and is this holder's.
    pub fn belongs_to(&self, schema: &str, holder: &Holder) -> bool {
        self.schemas.contains(schema) && self.claims.get(schema).is_some_and(|(_, claimant)| claimant.is(holder))
    }
}
