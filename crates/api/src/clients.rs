//! How applications reach an engine: who may connect, and what a definition offers to Databases and DatabaseUsers.

use crate::Required;

api_enums! {
    pub enum LoginMethod {
        /// The client needs a certificate from the Cluster's CA whose common name is the user's name.
        Certificate,
        /// The client needs the user's password.
        Password,
        /// The client is refused.
        Reject,
    }

    pub enum ClientFeature {
        /// A component's `access.rules`.
        AccessRules,
        /// A DatabaseUser's `acl`.
        Acl,
        /// A login has one password at a time, so a rotation alternates between two logins.
        AlternateLogins,
        /// A DatabaseUser's `clientCertificate`.
        ClientCertificates,
        /// `limits.connections`.
        ConnectionLimit,
        /// Databases, and a DatabaseUser's `access`.
        Databases,
        /// A Database's `extensions`.
        Extensions,
        /// `limits.queriesPerHour`.
        QueryLimit,
        /// A component's `access.requireTLS`.
        RequiredTls,
        /// The `schema` of a grant.
        Schemas,
        /// `limits.statementTimeoutSeconds` and `limits.idleInTransactionSeconds`.
        Timeouts,
    }
}

api_structs! {
    /// Who may connect. A change restarts no pod, and does not end the connections that are open.
    pub struct ClientAccess {
        /// Refuse clients that do not use TLS. With `tls: true`, it defaults to true for the definitions from revision
        /// 1.1.0 on.
        #[serde(rename = "requireTLS")]
        pub require_tls: Option<bool>,
        /// Rules for PostgreSQL's `pg_hba.conf`. The first rule that matches a client applies. A client that matches
        /// none logs in with its password.
        pub rules: Vec<AccessRule>,
    }

    pub struct AccessRule {
        /// The clients' addresses, such as `10.0.0.0/8`. Defaults to all.
        pub addresses: Vec<String>,
        /// The names of databases. Defaults to all.
        pub databases: Vec<String>,
        /// How a client that matches logs in. Defaults to `Password`.
        pub method: Option<LoginMethod>,
        /// The names of users. Defaults to all.
        pub users: Vec<String>,
    }

    /// Only the drivers of the built-in engines support this.
    pub struct ClientSupport {
        /// The Service Binding `type` of the Secrets, such as `postgresql`.
        pub binding_type: Required<String>,
        /// The optional fields and kinds that the driver acts on.
        pub features: Vec<ClientFeature>,
        /// The characters that a database's name cannot hold.
        pub forbidden_characters: String,
        /// The scheme of `jdbc-uri`, after `jdbc:`. Without one the Secrets have no such key.
        pub jdbc_scheme: String,
        /// The query parameter that `jdbc-uri` has with TLS.
        pub jdbc_tls_parameter: String,
        /// The most bytes in a database's name.
        pub max_database_name: Option<i32>,
        /// The most bytes in a login's name.
        pub max_login_name: Option<i32>,
        /// The entry of `services` that leads to the replicas.
        pub read_only_service: String,
        /// The default of a component's `access.requireTLS`, if the component has TLS.
        #[serde(rename = "requiresTLS")]
        pub requires_tls: bool,
        /// A regular expression for the names that no login or database may have, beside those of `systemAccounts`.
        pub reserved_names: String,
        /// The scheme of `uri`.
        pub scheme: Required<String>,
        /// The entry of `services` that leads to the primary. Without one, clients get the headless Service.
        pub service: String,
        /// The query parameter that `uri` has with TLS.
        pub tls_parameter: String,
        /// The scheme of `uri` with TLS. Defaults to `scheme`.
        pub tls_scheme: String,
    }
}

impl ClientSupport {
    pub fn has(&self, feature: ClientFeature) -> bool {
        self.features.contains(&feature)
    }
}
