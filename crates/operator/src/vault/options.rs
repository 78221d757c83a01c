//! The flags for Vault. The variables are those of RabbitMQ's Messaging Topology Operator and of Vault's own client.

use std::path::PathBuf;

const DEFAULT_ROLE: &str = "messaging-topology-operator";
const DEFAULT_AUTH_PATH: &str = "auth/kubernetes";

/// An empty value counts as unset. A wrong value shows as a wait, because it must not stop the other controllers.
#[derive(Clone, clap::Args)]
#[group(id = "vault")]
pub struct Options {
    /// The URL of the Vault that holds logins for topology objects.
    #[arg(long = "vault-address", value_name = "URL", env = "VAULT_ADDR")]
    address: Option<String>,
    /// The role to log in to Vault with.
    #[arg(long = "vault-role", env = "OPERATOR_VAULT_ROLE", default_value = DEFAULT_ROLE)]
    role: String,
    /// Where Vault has its Kubernetes auth method.
    #[arg(long = "vault-auth-path", env = "OPERATOR_VAULT_AUTH_PATH", default_value = DEFAULT_AUTH_PATH)]
    auth_path: String,
    /// The namespace in Vault Enterprise.
    #[arg(long = "vault-namespace", id = "vault_namespace", value_name = "NAME", env = "OPERATOR_VAULT_NAMESPACE")]
    namespace: Option<String>,
    /// A PEM file with CAs to trust for Vault, besides the public ones.
    #[arg(long = "vault-ca-file", value_name = "FILE", env = "VAULT_CACERT")]
    ca_file: Option<String>,
    /// The service account token to log in to Vault with.
    #[arg(long = "vault-jwt-file", value_name = "FILE")]
    #[arg(default_value = "/var/run/secrets/kubernetes.io/serviceaccount/token")]
    pub jwt_file: PathBuf,
    /// The namespaces that may use a secret in Vault whose custom metadata lists none, or * for all.
    #[arg(long = "vault-allowed-namespaces", value_name = "NAMES", value_delimiter = ',')]
    pub allowed_namespaces: Vec<String>,
}

impl Options {
    pub fn role(&self) -> &str {
        given(&self.role).unwrap_or(DEFAULT_ROLE)
    }

    pub fn auth_path(&self) -> &str {
        given(&self.auth_path).unwrap_or(DEFAULT_AUTH_PATH)
    }

    pub fn namespace(&self) -> Option<&str> {
        given(self.namespace.as_ref()?)
    }

    pub fn ca_file(&self) -> Option<&str> {
        given(self.ca_file.as_ref()?)
    }

    pub fn address(&self) -> Option<&str> {
        given(self.address.as_ref()?)
    }
}

fn given(text: &str) -> Option<&str> {
    Some(text.trim()).filter(|text| !text.is_empty())
}
