//! Passwords, and their rotation.
//!
//! Each server has two users with the same password: `default` for clients, and one named after the Cluster's UID
//! for replicas, Sentinels and agents. Pod addresses are reused, and that name keeps a member from ever following a
//! server of another Cluster, even one with the same password.

use std::{collections::BTreeSet, time::Duration};

use ashlar_agent::Context;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::{Shared, link::Link};

/// How long a replaced password stays valid, so that its users can move.
const GRACE: Duration = Duration::from_secs(60);

/// Ample time for a new password to reach every member.
const SPREAD_TIME: Duration = Duration::from_secs(10);

pub struct Account {
    pub context: Context,
    variable: &'static str,
    pub user: String,
    /// What this pod's server accepts, and since when; the newest is last.
    applied: Shared<Vec<(String, Instant)>>,
}

impl Account {
    pub fn new(context: &Context, variable: &'static str) -> anyhow::Result<Self> {
        let user = format!("ashlar-{}", context.require("CLUSTER_UID")?);
        Ok(Self { context: context.clone(), variable, user, applied: Shared::default() })
    }

    /// None when the Secret's password is empty, which Redis would take as "let everyone in".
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

    /// The newest password that the other members can be trusted to accept too.
    pub fn established(&self) -> Option<String> {
        let applied = self.applied.get();
        let spread = applied.iter().rfind(|(_, since)| since.elapsed() >= SPREAD_TIME);
        spread.or(applied.first()).map(|(password, _)| password.clone())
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

    /// Notes the password that a server is being started with.
    pub fn start_with(&self, password: &str) {
        self.applied.set(vec![(password.to_owned(), Instant::now())]);
    }

    /// Adds a changed password and retires those whose grace has run out. `use_it` is the command, less its last
    /// argument, that makes the server log in to its peers with a password. Open connections are not affected.
    pub async fn rotate(&self, server: &Link, use_it: &[&str]) -> anyhow::Result<()> {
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
        server.run((use_it, &desired)).await?;
        tracing::info!("the server now accepts {} password(s)", next.len());
        self.applied.set(next);
        Ok(())
    }
}

fn accepted(mut applied: Vec<(String, Instant)>, desired: &str, now: Instant) -> Vec<(String, Instant)> {
    if applied.last().is_none_or(|(newest, _)| newest != desired) {
        applied.push((desired.to_owned(), now));
    }
    // A password's grace starts when its successor arrives.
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
