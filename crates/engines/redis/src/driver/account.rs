//! Passwords, and their rotation.
//!
//! Each server has two users with the same password: `default` for clients, and one named after the Cluster's UID
//! for replicas, Sentinels and agents. Pod addresses are reused, and that name keeps a pod from ever replicating
//! from a server of another Cluster, even one with the same password.

use std::{collections::BTreeSet, time::Duration};

use ashlar_agent::Context;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::{Shared, connection::Connection};

/// How long a replaced password stays valid, so that clients can move to the new one.
const GRACE: Duration = Duration::from_secs(60);

/// Ample time for a new password to reach every pod.
const PROPAGATION_TIME: Duration = Duration::from_secs(10);

/// The system account: the driver's ACL user, and the passwords that are valid during a rotation.
pub struct Account {
    pub context: Context,
    variable: &'static str,
    pub user: String,
    /// The passwords that this pod's server accepts, each with the time it was added. The newest is last.
    applied: Shared<Vec<(String, Instant)>>,
}

impl Account {
    pub fn new(context: &Context, variable: &'static str) -> anyhow::Result<Self> {
        let user = format!("ashlar-{}", context.require("CLUSTER_UID")?);
        Ok(Self { context: context.clone(), variable, user, applied: Shared::default() })
    }

    /// The Secret's password. None if it is empty, because Redis would then let every client in.
    pub fn desired(&self) -> Option<String> {
        self.context.var(self.variable).filter(|password| !password.is_empty())
    }

    /// The passwords to log in with, likeliest first.
    pub fn candidates(&self) -> Vec<String> {
        let applied = self.applied.get().into_iter().rev().map(|(password, _)| password);
        let mut all: Vec<_> = self.desired().into_iter().chain(applied).collect();
        all.dedup();
        all
    }

    /// The newest password that has been in use long enough for the other pods to accept it too.
    pub fn established(&self) -> Option<String> {
        let applied = self.applied.get();
        let propagated = applied.iter().rfind(|(_, since)| since.elapsed() >= PROPAGATION_TIME);
        propagated.or(applied.first()).map(|(password, _)| password.clone())
    }

    /// The passwords that this pod's server is to accept, the newest last.
    pub fn accepted(&self) -> Vec<String> {
        self.applied.get().into_iter().map(|(password, _)| password).collect()
    }

    /// The words of `ACL LIST` for a user that is enabled and has those passwords.
    pub fn login(&self) -> BTreeSet<String> {
        let hash = |password| format!("#{}", hex::encode(Sha256::digest(password)));
        self.accepted().into_iter().map(hash).chain(["on".into()]).collect()
    }

    /// Records the password that the server is being started with.
    pub fn start_with(&self, password: &str) {
        self.applied.set(vec![(password.to_owned(), Instant::now())]);
    }

    /// Adds a changed password and removes those whose grace period is over. Open connections are not affected.
    ///
    /// `set_password_command`, followed by a password, sets what the server uses to log in to its peers.
    pub async fn rotate(&self, server: &Connection, set_password_command: &[&str]) -> anyhow::Result<()> {
        let Some(desired) = self.desired() else { return Ok(()) };
        let applied = self.applied.get();
        let next = accepted(applied.clone(), &desired, Instant::now());
        if next == applied {
            return Ok(());
        }
        let rules: Vec<_> = next.iter().map(|(password, _)| format!(">{password}")).collect();
        for user in [&self.user, "default"] {
            server.run(("ACL", "SETUSER", user, "resetpass", &rules)).await?;
        }
        server.run((set_password_command, &desired)).await?;
        tracing::info!("the server now accepts {} password(s)", next.len());
        self.applied.set(next);
        Ok(())
    }
}

fn accepted(mut applied: Vec<(String, Instant)>, desired: &str, now: Instant) -> Vec<(String, Instant)> {
    if applied.last().is_none_or(|(newest, _)| newest != desired) {
        applied.push((desired.to_owned(), now));
    }
    // A password's grace period starts when the next password is added.
    let expired = applied.iter().skip(1).filter(|(_, since)| now.duration_since(*since) >= GRACE).count();
    applied.split_off(expired)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_replaced_password_gets_its_own_grace() {
        let start = Instant::now();
        let mut applied = vec![("a".to_owned(), start)];
        for (second, desired, expected) in
            [(500, "a", "a"), (600, "b", "ab"), (630, "c", "abc"), (660, "c", "bc"), (689, "c", "bc"), (690, "c", "c")]
        {
            applied = accepted(applied, desired, start + Duration::from_secs(second));
            assert_eq!(applied.iter().map(|(password, _)| password.as_str()).collect::<String>(), expected);
        }
    }
}
