//! The names of derived objects. `component` is always a Component's full name.

/// The ConfigMap in the operator's namespace that pauses all Clusters.
pub const PAUSE: &str = "ashlar-brake";
/// The ConfigMap in the operator's namespace that records which Clusters are being updated.
pub const CONCURRENT_UPDATES: &str = "ashlar-rollouts";
/// The Lease in the operator's namespace.
pub const LEASE: &str = "ashlar-operator";
/// The same for an operator that runs only the topology controllers.
pub const TOPOLOGY_LEASE: &str = "ashlar-topology";

/// The names of the Clusters that an object of this name could be derived from, longest first.
pub fn prefixes(name: &str) -> impl Iterator<Item = &str> {
    [name].into_iter().chain(name.rmatch_indices('-').map(|(end, _)| &name[..end]))
}

/// `base`, or `base-suffix`. Components and Services are named this way.
pub fn join(base: &str, suffix: &str) -> String {
    if suffix.is_empty() { base.to_owned() } else { format!("{base}-{suffix}") }
}

pub fn headless_service(component: &str) -> String {
    format!("{component}-headless")
}

pub fn account_secret(component: &str, account: &str) -> String {
    format!("{component}-account-{}", account.replace('_', "-").to_lowercase())
}

pub fn shared_account_secret(cluster: &str, sharding: &str, account: &str) -> String {
    format!("{cluster}-{sharding}-{}", account.replace('_', "-").to_lowercase())
}

/// The generated credentials of a RabbitMQ User.
pub fn user_secret(user: &str) -> String {
    format!("{user}-user-credentials")
}

pub fn env_config_map(component: &str) -> String {
    format!("{component}-env")
}

/// Holds credentials that a ServiceDescriptor spells out.
pub fn vars_secret(component: &str) -> String {
    format!("{component}-secret-vars")
}

pub fn agent_secret(component: &str) -> String {
    format!("{component}-agent-tls")
}

/// Holds the passwords that an add-on's data was backed up with.
pub fn backup_accounts(backup: &str) -> String {
    format!("{}-accounts", backup.get(..240).unwrap_or(backup).trim_end_matches(['-', '.']))
}

pub fn tls_secret(component: &str) -> String {
    format!("{component}-tls-certs")
}

pub fn shared_tls_secret(cluster: &str, sharding: &str) -> String {
    format!("{cluster}-{sharding}-tls")
}

/// Holds the key that signs a Cluster's certificates.
pub fn tls_authority(cluster: &str) -> String {
    format!("{cluster}-tls-ca")
}

pub fn service_account(component: &str) -> String {
    format!("kb-{component}")
}

pub fn cluster_role(definition: &str) -> String {
    format!("kb-{definition}")
}

pub fn pod_fqdn(pod: &str, component: &str, namespace: &str, domain: &str) -> String {
    format!("{pod}.{component}-headless.{namespace}.svc.{domain}")
}
