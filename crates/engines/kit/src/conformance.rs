//! What an engine tells the live test that all engines must pass.
//!
//! The test creates a Cluster from an example and writes a key. After each [`Step`] it writes another key, and reads
//! all of them back.

/// The engine's part of the test.
#[derive(Clone, Copy)]
pub struct Conformance {
    /// The file name of the example whose Cluster is tested. The steps act on its first component.
    pub example: &'static str,
    /// The file names of examples that must run beside it. They may be another engine's.
    pub needs: &'static [&'static str],
    /// The words after `ashlar connect NAME --` that store a value under a key. Both are letters and digits.
    /// The command is repeated after a failure.
    pub write: fn(key: &str, value: &str) -> Vec<String>,
    /// The words that print the value of a key. The output may hold other text too.
    pub read: fn(key: &str) -> Vec<String>,
    /// The steps that do not apply to the engine, each with the reason.
    pub skips: &'static [(Step, &'static str)],
}

/// The steps, in their order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Kills the primary's container, or any replica's if the engine has no roles.
    KillLeader,
    /// Adds a replica.
    Scale,
    /// Restarts all replicas, one after the other.
    Update,
    /// Takes a full backup, and restores it into a new Cluster.
    BackUpAndRestore,
}

impl Conformance {
    /// Why a step does not apply, or `None` if it does.
    pub fn skip_reason(&self, step: Step) -> Option<&'static str> {
        self.skips.iter().find(|(skipped, _)| *skipped == step).map(|&(_, reason)| reason)
    }
}
