//! The roles and databases of the whole server.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ashlar_engine_kit::driver::Marker;
use ashlar_protocol::declaration::Holder;
use serde::Deserialize;

use crate::driver::session::Connection;

const ROLES: &str = "SELECT a.oid::int8 AS oid, rolname AS name, rolpassword AS verifier, rolcanlogin AS can_log_in, rolsuper AS is_superuser, \
    rolsuper OR rolcreatedb OR rolcreaterole OR rolreplication OR rolbypassrls OR NOT rolinherit \
    OR coalesce(rolvaliduntil <> 'infinity', false) AS has_other_attributes, rolconnlimit AS connection_limit, \
    coalesce(description, '') AS comment \
    FROM pg_authid a LEFT JOIN pg_shdescription d ON d.objoid = a.oid AND d.classoid = 'pg_authid'::regclass";
const MEMBERSHIPS: &str = "SELECT pg_get_userbyid(member) AS member, pg_get_userbyid(roleid) AS role, admin_option AS is_admin, \
    (SELECT rolname FROM pg_authid WHERE oid = grantor) AS grantor FROM pg_auth_members";
const SETTINGS: &str = "SELECT pg_get_userbyid(setrole) AS role, datname AS database, split_part(setting, '=', 1) AS name, \
    substr(setting, strpos(setting, '=') + 1) AS value \
    FROM pg_db_role_setting LEFT JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) setting WHERE setrole <> 0";
const DATABASES: &str = "SELECT datname AS name, pg_get_userbyid(datdba) AS owner, \
    datallowconn AND NOT datistemplate AND datconnlimit <> 0 AS is_usable, \
    CASE WHEN current_setting('track_counts')::bool THEN oid::int8 + pg_stat_get_db_tuples_inserted(oid) \
    + pg_stat_get_db_tuples_updated(oid) + pg_stat_get_db_tuples_deleted(oid) END AS activity FROM pg_database";
const PRIVILEGES: &str = "SELECT datname AS database, CASE WHEN grantee = 0 THEN '' ELSE pg_get_userbyid(grantee) END AS grantee, \
    privilege_type AS privilege FROM pg_database, aclexplode(coalesce(datacl, acldefault('d', datdba)))";

/// The grantee that stands for PUBLIC. No role has this name.
pub const PUBLIC: &str = "";

#[derive(Default, Deserialize)]
pub struct Role {
    pub oid: i64,
    name: String,
    pub verifier: Option<String>,
    pub can_log_in: bool,
    pub is_superuser: bool,
    /// It has an attribute that no declared login has, or it expires.
    pub has_other_attributes: bool,
    pub connection_limit: i64,
    comment: String,
    #[serde(skip)]
    pub marker: Option<Marker>,
    #[serde(skip)]
    pub memberships: Vec<Membership>,
    #[serde(skip)]
    pub settings: Vec<Setting>,
    /// Its privileges, by database.
    #[serde(skip)]
    pub privileges: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Deserialize)]
pub struct Membership {
    member: String,
    pub role: String,
    pub is_admin: bool,
    pub grantor: Option<String>,
}

#[derive(Deserialize)]
pub struct Setting {
    role: String,
    pub database: Option<String>,
    pub name: String,
    pub value: String,
}

#[derive(Deserialize)]
pub struct Database {
    name: String,
    pub owner: String,
    pub is_usable: bool,
    /// Changes within seconds of any write in the database, also one to its catalogs. None if nothing is counted.
    pub activity: Option<i64>,
    /// Whether every role may connect, or has some other privilege.
    #[serde(skip)]
    pub is_public: bool,
}

#[derive(Deserialize)]
struct Privilege {
    database: String,
    grantee: String,
    privilege: String,
}

pub struct Catalog {
    pub connection: Connection,
    pub roles: BTreeMap<String, Role>,
    pub databases: BTreeMap<String, Database>,
    /// For each database that a role's marker names: that role, and its holder.
    pub claims: BTreeMap<String, (String, Holder)>,
}

impl Catalog {
    pub async fn read(connection: Connection) -> Result<Self> {
        let roles = connection.rows::<Role>(ROLES).await?.into_iter();
        let mut roles = BTreeMap::from_iter(
            roles.map(|role| (role.name.clone(), Role { marker: Marker::parse(&role.comment), ..role })),
        );
        for membership in connection.rows::<Membership>(MEMBERSHIPS).await? {
            if let Some(role) = roles.get_mut(&membership.member) {
                role.memberships.push(membership);
            }
        }
        for setting in connection.rows::<Setting>(SETTINGS).await? {
            if let Some(role) = roles.get_mut(&setting.role) {
                role.settings.push(setting);
            }
        }
        let databases = connection.rows::<Database>(DATABASES).await?.into_iter();
        let mut databases = BTreeMap::from_iter(databases.map(|database| (database.name.clone(), database)));
        for Privilege { database, grantee, privilege } in connection.rows(PRIVILEGES).await? {
            if let Some(role) = roles.get_mut(&grantee) {
                role.privileges.entry(database).or_default().insert(privilege);
            } else if let Some(database) = databases.get_mut(&database) {
                database.is_public |= grantee == PUBLIC;
            }
        }
        let claim = |(name, role): (&String, &Role)| {
            let marker = role.marker.clone()?;
            Some((marker.database?, (name.clone(), marker.holder)))
        };
        let claims = roles.iter().filter_map(claim).collect();
        Ok(Self { connection, roles, databases, claims })
    }

    pub fn holder_of(&self, role: &str) -> Option<&Holder> {
        self.roles.get(role)?.marker.as_ref().map(|marker| &marker.holder)
    }

    /// The role that owns the database, if the database exists and is this holder's.
    pub fn owner_for(&self, database: &str, holder: &Holder) -> Option<&str> {
        let (role, claimant) = self.claims.get(database)?;
        (claimant.is(holder) && self.databases.get(database)?.owner == *role).then_some(role)
    }
}
