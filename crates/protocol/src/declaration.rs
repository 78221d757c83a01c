//! Databases and logins that the operator declares, and that a driver keeps in its engine.
//!
//! A declaration travels as a call that does not end. The agent answers it with a [`Verdict`] at first, and again
//! whenever the verdict changes. The declaration is in force until the operator withdraws it or disconnects.

use serde::{Deserialize, Serialize};

/// The end of the name of a login's second role, in an engine whose roles have one password each.
pub const ALTERNATE_SUFFIX: &str = "__2";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Declaration {
    pub holder: Holder,
    pub intent: Intent,
    /// The user has asked to take over what exists under these names.
    pub may_adopt: bool,
    /// The holder has had these names in this engine, so they are still its own if the marker is gone.
    pub was_applied: bool,
    /// The holder has had these names in this engine or in another, so its application expects data.
    pub has_existed: bool,
    pub login: Login,
    /// The database that the login owns.
    pub database: Option<Database>,
    pub access: Vec<DatabaseAccess>,
    pub acl: Option<Acl>,
}

/// The Kubernetes object that a login belongs to. Drivers store it in the engine, so its form never changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Holder {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    /// The object is in the Cluster's namespace. Both may be restored together into a namespace of another name.
    pub is_local: bool,
}

impl Holder {
    pub fn shares_namespace(&self, other: &Self) -> bool {
        self.namespace == other.namespace || (self.is_local && other.is_local)
    }

    pub fn is(&self, other: &Self) -> bool {
        self.shares_namespace(other) && self.kind == other.kind && self.name == other.name
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Intent {
    #[default]
    Keep,
    /// End the login's sessions, and let it log in no more.
    Lock,
    /// Drop the database and the login.
    Drop,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Login {
    pub name: String,
    pub password: String,
    /// Counts the changes of the password.
    pub serial: i64,
    /// The password is that of the role with [`ALTERNATE_SUFFIX`].
    pub uses_alternate: bool,
    /// The password before this one stays valid.
    pub keeps_previous: bool,
    pub needs_certificate: bool,
    pub limits: Limits,
}

impl Login {
    pub fn alternate_name(&self) -> String {
        format!("{}{ALTERNATE_SUFFIX}", self.name)
    }

    /// The name that clients log in with.
    pub fn current_name(&self) -> String {
        if self.uses_alternate { self.alternate_name() } else { self.name.clone() }
    }
}

impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Login").field("name", &self.name).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Limits {
    pub connections: Option<u32>,
    pub queries_per_hour: Option<u32>,
    pub statement_timeout_seconds: Option<u32>,
    pub idle_in_transaction_seconds: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Database {
    pub name: String,
    pub extensions: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DatabaseAccess {
    pub database: String,
    /// Nothing is granted unless the database belongs to this object.
    pub holder: Holder,
    pub level: Option<Level>,
    pub grants: Vec<Grant>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Level {
    #[default]
    ReadOnly,
    ReadWrite,
    Owner,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    /// Empty for the engine's default.
    pub schema: String,
    /// None for all tables.
    pub table: Option<String>,
    pub privilege: Privilege,
}

/// It is displayed as its SQL keyword.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Privilege {
    Select,
    Insert,
    Update,
    Delete,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Acl {
    pub level: Level,
    pub keys: Vec<String>,
    pub channels: Vec<String>,
    pub commands: Vec<String>,
}

/// What became of a declaration. It is the output of the call, as JSON. The default says that the engine has it all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Verdict {
    pub problem: Option<Problem>,
    /// The last change by hand that the driver has undone, with the time.
    pub last_repair: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Problem {
    /// The database or the login is not the holder's, so nothing was changed.
    Conflict { message: String, remedy: String },
    /// The engine has refused a statement.
    Refused { message: String },
    /// The login works. The engine has refused a grant or an extension.
    Incomplete { message: String },
    /// The login works. The image lacks this extension.
    MissingExtension { name: String },
    /// The login works. It has no access to this database yet, which does not exist or is not its Database's.
    MissingDatabase { name: String },
    /// The login works. A grant waits for this table or schema.
    MissingTable { name: String },
}
