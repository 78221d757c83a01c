//! The scopes in which Backups and Restores are listed, besides those of their labels.

use ashlar_runtime::Scope;

/// The Backups of a BackupPolicy.
pub fn backup_policy(namespace: &str, name: &str) -> Scope {
    Scope::new("backup policy", namespace, name)
}

/// The Restores, in any namespace, of the Backup with this namespace and name.
pub fn restores_of(namespace: &str, name: &str) -> Scope {
    Scope::new("restore source", namespace, name)
}
