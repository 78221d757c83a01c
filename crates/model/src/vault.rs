//! The operator's Vault.

use std::collections::BTreeMap;

use ashlar_planner::{
    Reconciler,
    external::Observation,
    vault::{self, Poll, VaultSecret},
};
use jiff::Timestamp;

/// Manifests do not show what Vault holds, so every path has a login that every namespace may use.
#[derive(Default)]
pub struct Vault {
    /// The paths for which Vault says something else. Tests set these to inject faults.
    pub answers: BTreeMap<String, Observation<vault::Vault>>,
}

impl Vault {
    pub(crate) fn answer(&self, poll: Poll, core: &mut Reconciler, now: Timestamp) {
        let observation = self.answers.get(&poll.server.connection.to_string()).cloned().unwrap_or_else(|| {
            let text = Some("vault".to_owned());
            Ok(Some(VaultSecret { username: text.clone(), password: text, allowed_namespaces: vec!["*".into()] }))
        });
        let listings = vault::listings(&poll, observation);
        core.polled(poll, listings, now);
    }
}
