//! Database and DatabaseUser: an application's database and logins inside a Cluster.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use crate::{Required, Wait};

pub const GROUP: &str = "ashlar.dev";

/// The fields that cannot be changed, by kind. Another name would leave the data or the login behind.
pub fn immutable_fields(kind: &str) -> &'static [&'static str] {
    match kind {
        "Database" => &["name", "owner"],
        "DatabaseUser" => &["name"],
        _ => &[],
    }
}

api_enums! {
    #[derive(Default)]
    pub enum DatabaseDeletionPolicy {
        /// Drop the login, and for a Database also the database with all its data.
        Delete,
        /// Keep the database and its data. The login stays too, but can no longer log in.
        #[default]
        Retain,
    }

    pub enum AccessLevel {
        /// Everything that the database's owner may do, including changes to the schema. In Redis and Valkey, every
        /// command but the administrative ones.
        Owner,
        /// Read all data.
        ReadOnly,
        /// Read and change all data, but not the schema.
        ReadWrite,
    }

    #[serde(rename_all = "UPPERCASE")]
    pub enum Privilege {
        /// Delete rows.
        Delete,
        /// Add rows.
        Insert,
        /// Read rows.
        Select,
        /// Change rows.
        Update,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "ashlar.dev", version = "v1alpha1", kind = "Database", namespaced, status = "DatabaseStatus")]
    #[kube(doc = "A database in a PostgreSQL or MySQL Cluster, with a login that owns it and a Secret for that login.")]
    #[kube(printcolumn = r#"{"name": "CLUSTER", "type": "string", "jsonPath": ".spec.clusterRef.name"}"#)]
    #[kube(printcolumn = r#"{"name": "SECRET", "type": "string", "jsonPath": ".status.binding.name"}"#)]
    pub struct DatabaseSpec {
        #[serde(flatten)]
        pub login: LoginSettings,
        /// The PostgreSQL extensions to create, such as `vector` or `postgis`. For these two, the Cluster's pods get an
        /// image that has them. Removing an entry drops nothing.
        pub extensions: Vec<String>,
        /// The database's name in the engine. Defaults to the object's name, and cannot be changed.
        pub name: String,
        /// The name of the login that owns the database. Defaults to the database's name, and cannot be changed.
        pub owner: String,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "ashlar.dev", version = "v1alpha1", kind = "DatabaseUser", namespaced, status = "DatabaseStatus")]
    #[kube(doc = "A login in a PostgreSQL, MySQL, Redis or Valkey Cluster, with its access and its Secret.")]
    #[kube(printcolumn = r#"{"name": "CLUSTER", "type": "string", "jsonPath": ".spec.clusterRef.name"}"#)]
    #[kube(printcolumn = r#"{"name": "SECRET", "type": "string", "jsonPath": ".status.binding.name"}"#)]
    pub struct DatabaseUserSpec {
        #[serde(flatten)]
        pub login: LoginSettings,
        /// The databases that the login may use, in PostgreSQL and MySQL. The Secret names the first.
        pub access: Vec<DatabaseAccess>,
        /// The keys and commands that the login may use, in Redis and Valkey.
        pub acl: Option<Acl>,
        /// Require a client certificate for this login. The Secret gets one as `tls.crt` and `tls.key`, unless the
        /// Cluster's own certificate is `UserProvided`. The Cluster needs `tls: true`.
        pub client_certificate: bool,
        /// The login's name in the engine. Defaults to the object's name, and cannot be changed.
        pub name: String,
    }

    /// The fields that a Database and a DatabaseUser have in common.
    pub struct LoginSettings {
        /// Take over a database or login of this name that exists already. The login gets the Secret's password. What
        /// another namespace has created is never adopted, and only the Cluster's namespace may adopt what was made by
        /// hand.
        pub adopt: bool,
        /// The Cluster. After a restore, point it at the copy.
        pub cluster_ref: ClusterReference,
        /// What deleting this object does in the engine. Defaults to `Retain`.
        pub deletion_policy: Option<DatabaseDeletionPolicy>,
        /// Limits on the login.
        pub limits: Option<LoginLimits>,
        /// Take the password from a Secret in this namespace, and follow changes to it. By default it is generated.
        pub password_secret_ref: Option<PasswordReference>,
        /// The Secret's `host`, `port` and URIs lead to the Cluster's pooler instead of its primary.
        pub pooled: bool,
        /// Change the password without a failed login. Without this field, a new password replaces the old one at once.
        pub rotation: Option<Rotation>,
        /// The name of the Secret to create. Defaults to `NAME-credentials`.
        pub secret_name: String,
    }

    pub struct ClusterReference {
        /// The Cluster's name.
        pub name: Required<String>,
        /// The component or sharding. Needed only if the Cluster has several that take logins.
        pub component: String,
        /// The Cluster's namespace. Defaults to this object's. A Cluster elsewhere must list this object's namespace in
        /// `databaseNamespaces`.
        pub namespace: String,
    }

    pub struct LoginLimits {
        /// The most connections at a time, in PostgreSQL and MySQL.
        pub connections: Option<i32>,
        /// End a session that is idle in a transaction for this long, in PostgreSQL.
        pub idle_in_transaction_seconds: Option<i32>,
        /// The most statements in an hour, in MySQL.
        pub queries_per_hour: Option<i32>,
        /// Cancel a statement that runs for this long, in PostgreSQL.
        pub statement_timeout_seconds: Option<i32>,
    }

    pub struct PasswordReference {
        /// The Secret's name.
        pub name: Required<String>,
        /// The key that holds the password. Defaults to `password`.
        pub key: String,
    }

    /// The engine gets the new password first, then the Secret does, and the old one works for a while longer. In
    /// PostgreSQL, the Secret's `username` alternates between `NAME` and `NAME__2` for that.
    pub struct Rotation {
        /// How long the old password stays valid, such as `30m` or `7d`. Defaults to `24h`. The next rotation ends it.
        pub grace_period: String,
        /// Generate a new password this often, such as `90d`. At least `1m`.
        pub interval: String,
        /// Each change of this number generates a new password.
        pub revision: Option<i64>,
    }

    /// Access to one database. It needs `level`, `grants` or both.
    pub struct DatabaseAccess {
        /// The name of a Database object in this namespace.
        pub database: Required<String>,
        /// Privileges on single tables or schemas, in addition to `level`.
        pub grants: Vec<Grant>,
        /// What the login may do with every table, including those that are created later.
        pub level: Option<AccessLevel>,
    }

    pub struct Grant {
        /// What the login may do with the tables.
        pub privileges: Required<Vec<Privilege>>,
        /// The tables' schema, in PostgreSQL. Defaults to `public`.
        pub schema: String,
        /// The names of tables and views. Defaults to all of them.
        pub tables: Vec<String>,
    }

    /// Outside the Cluster's namespace, every pattern must start with the object's namespace and a colon, and neither
    /// `commands` nor the level `Owner` is allowed.
    pub struct Acl {
        /// The patterns of the Pub/Sub channels that the login may use.
        pub channels: Vec<String>,
        /// Further rules for commands, such as `+keys` or `-@scripting`.
        pub commands: Vec<String>,
        /// The patterns of the keys that the login may use, such as `shop:*`.
        pub keys: Vec<String>,
        /// The commands that the login may run. Defaults to `ReadWrite`.
        pub level: Option<AccessLevel>,
    }

    pub struct DatabaseStatus {
        /// The Secret, once its login works. The Service Binding specification reads this field.
        pub binding: Option<BindingSecret>,
        /// The UID of the Cluster that has the login.
        #[serde(rename = "clusterUID")]
        pub cluster_uid: String,
        /// `Ready`. Where they apply, also `Reconciling` and `Stalled`.
        pub conditions: Vec<Condition>,
        /// The last change that was made to the login or the database by hand, and has been undone.
        pub last_repair: String,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// Which password the Secret has.
        pub password: Option<PasswordStatus>,
        /// Why the object is not ready, with the root cause first.
        pub waits: Vec<Wait>,
    }

    pub struct BindingSecret {
        /// The Secret's name.
        pub name: String,
    }

    pub struct PasswordStatus {
        /// Whether the password is that of the login `NAME__2`.
        pub alternate: bool,
        /// When the Secret got the password.
        pub changed_at: Option<Time>,
        /// How often the password has been changed.
        #[serde(default)]
        pub changes: i64,
        /// The last `rotation.revision` that was acted on.
        pub revision: Option<i64>,
    }
}

impl ClusterReference {
    /// The Cluster's namespace, for an object in the namespace `own`.
    pub fn namespace_or<'a>(&'a self, own: &'a str) -> &'a str {
        if self.namespace.is_empty() { own } else { &self.namespace }
    }
}

impl Database {
    /// The database's name in the engine.
    pub fn database_name(&self) -> &str {
        or_default(&self.spec.name, self.metadata.name.as_deref().unwrap_or_default())
    }

    pub fn owner_name(&self) -> &str {
        or_default(&self.spec.owner, self.database_name())
    }
}

impl DatabaseUser {
    /// The login's name in the engine.
    pub fn login_name(&self) -> &str {
        or_default(&self.spec.name, self.metadata.name.as_deref().unwrap_or_default())
    }
}

fn or_default<'a>(given: &'a str, default: &'a str) -> &'a str {
    if given.is_empty() { default } else { given }
}
