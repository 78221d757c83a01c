//! What a RabbitmqCluster's spec implies, for its own controller, the topology kinds and `ashlar adopt`.

use ashlar_api::topology::{RabbitmqClusterSpec, RabbitmqVaultTls};
use ashlar_shared::quantity;

pub fn has_claims(spec: &RabbitmqClusterSpec) -> bool {
    let size = spec.persistence.as_ref().and_then(|persistence| persistence.storage.as_ref());
    size.is_none_or(|size| quantity::whole(size) != Some(0))
}

/// The default user's path, if Vault has that user.
pub fn vault_user_path(spec: &RabbitmqClusterSpec) -> Option<&str> {
    Some(spec.vault()?.default_user_path.as_str()).filter(|path| !path.is_empty())
}

/// The certificate's settings, if Vault issues it.
pub fn vault_tls(spec: &RabbitmqClusterSpec) -> Option<&RabbitmqVaultTls> {
    spec.vault()?.tls.as_ref().filter(|tls| !tls.pki_issuer_path.is_empty())
}

pub fn has_tls(spec: &RabbitmqClusterSpec) -> bool {
    spec.tls.as_ref().is_some_and(|tls| !tls.secret_name.is_empty()) || vault_tls(spec).is_some()
}
