//! The names of the objects that the operator creates. `component` is always a Component's full name.

/// The ConfigMap in the operator's namespace that pauses all Clusters.
pub const PAUSE: &str = "ashlar-brake";
/// The ConfigMap in the operator's namespace that records which Clusters are being updated.
pub const CONCURRENT_UPDATES: &str = "ashlar-rollouts";
/// The Lease in the operator's namespace through which its replicas elect a leader.
pub const LEASE: &str = "ashlar-operator";
/// The Lease of an operator that runs only the topology controllers.
pub const TOPOLOGY_LEASE: &str = "ashlar-topology";

/// The names of the Clusters that an object of this name could be derived from, longest first.
pub fn prefixes(name: &str) -> impl Iterator<Item = &str> {
    [name].into_iter().chain(name.rmatch_indices('-').map(|(end, _)| &name[..end]))
}

/// `base`, or `base-suffix`. Components and Services are named this way.
pub fn join(base: &str, suffix: &str) -> String {
    if suffix.is_empty() { base.to_owned() } else { format!("{base}-{suffix}") }
}

/// The Service that gives a Component's pods their DNS names.
pub fn headless_service(component: &str) -> String {
    format!("{component}-headless")
}

/// The Secret with an account's user name and password.
pub fn account_secret(component: &str, account: &str) -> String {
    format!("{component}-account-{}", account.replace('_', "-").to_lowercase())
}

/// The Secret of an account that all shards of a sharding share.
pub fn shared_account_secret(cluster: &str, sharding: &str, account: &str) -> String {
    format!("{cluster}-{sharding}-{}", account.replace('_', "-").to_lowercase())
}

/// The Secret with a Cluster's login and address, as KubeBlocks made it before 1.0.
pub fn connection_secret(cluster: &str) -> String {
    format!("{cluster}-conn-credential")
}

/// The Secret with the generated credentials of a RabbitMQ User.
pub fn user_secret(user: &str) -> String {
    format!("{user}-user-credentials")
}

/// The Secret of a Database or DatabaseUser that names no other.
pub fn credentials_secret(object: &str) -> String {
    format!("{object}-credentials")
}

/// The ConfigMap with those of a Component's vars that are not secret.
pub fn env_config_map(component: &str) -> String {
    format!("{component}-env")
}

/// The Secret with credentials that pods cannot read at their source, such as those written in a ServiceDescriptor.
pub fn vars_secret(component: &str) -> String {
    format!("{component}-secret-vars")
}

/// The Secret with the certificate that a Component's agents show to the operator.
pub fn agent_secret(component: &str) -> String {
    format!("{component}-agent-tls")
}

/// The Secret with the passwords that an add-on's accounts had when a Backup was taken.
pub fn backup_accounts(backup: &str) -> String {
    format!("{}-accounts", backup.get(..240).unwrap_or(backup).trim_end_matches(['-', '.']))
}

/// The Secret with the certificate that a Component's engine serves.
pub fn tls_secret(component: &str) -> String {
    format!("{component}-tls-certs")
}

/// The Secret with the certificate for a sharding's clients.
pub fn shared_tls_secret(cluster: &str, sharding: &str) -> String {
    format!("{cluster}-{sharding}-tls")
}

/// The Secret with the CA that signs a Cluster's certificates.
pub fn tls_authority(cluster: &str) -> String {
    format!("{cluster}-tls-ca")
}

/// The pods' ServiceAccount, unless the user names another. The RoleBinding always has this name.
pub fn service_account(component: &str) -> String {
    format!("kb-{component}")
}

/// The ClusterRole with a ComponentDefinition's `policyRules`.
pub fn cluster_role(definition: &str) -> String {
    format!("kb-{definition}")
}

pub fn pod_fqdn(pod: &str, component: &str, namespace: &str, domain: &str) -> String {
    host_fqdn(pod, &headless_service(component), namespace, domain)
}

/// The name of a pod under the headless Service `subdomain`.
pub fn host_fqdn(pod: &str, subdomain: &str, namespace: &str, domain: &str) -> String {
    format!("{pod}.{subdomain}.{namespace}.svc.{domain}")
}
