//! Who may connect to an engine, and where a pooler sends its clients.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Access {
    /// A pod that has no certificate yet, as during the update that turns TLS on, ignores this.
    pub requires_tls: bool,
    pub rules: Vec<Rule>,
}

/// An empty list matches all. The operator has checked that each address is in CIDR notation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rule {
    pub databases: Vec<String>,
    pub users: Vec<String>,
    pub addresses: Vec<String>,
    pub method: Method,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Method {
    Password,
    Certificate,
    Reject,
}

/// The primary that a pooler passes its clients to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Backend {
    /// The epoch in which the primary was elected.
    pub epoch: i64,
    pub address: String,
    /// The CA certificates that the primary's certificate is checked against. None if it has none.
    pub authorities: Option<String>,
}
