//! The declarations that are in force, and the driver's verdicts on them.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use ashlar_protocol::declaration::{Declaration, Verdict};
use tokio::sync::watch;

/// Both maps are keyed by the ID of the call.
#[derive(Default)]
pub struct Declarations {
    in_force: watch::Sender<BTreeMap<String, Arc<Declaration>>>,
    verdicts: watch::Sender<BTreeMap<String, Verdict>>,
    connections: AtomicU64,
    /// The connection whose declarations are in force.
    declarer: AtomicU64,
}

impl Declarations {
    pub fn watch(&self) -> watch::Receiver<BTreeMap<String, Arc<Declaration>>> {
        self.in_force.subscribe()
    }

    pub fn is_in_force(&self, id: &str) -> bool {
        self.in_force.borrow().contains_key(id)
    }

    /// Tells the operator, unless the verdict is the same as before or the declaration has been withdrawn.
    pub fn report(&self, id: &str, verdict: Verdict) {
        if self.is_in_force(id) {
            self.verdicts.send_if_modified(|all| all.insert(id.into(), verdict.clone()).as_ref() != Some(&verdict));
        }
    }

    pub(crate) fn open(&self) -> Declarer<'_> {
        let number = self.connections.fetch_add(1, Ordering::Relaxed) + 1;
        Declarer { all: self, number, verdicts: self.verdicts.subscribe(), sent: BTreeMap::new() }
    }

    fn clear(&self) {
        self.in_force.send_replace(BTreeMap::new());
        self.verdicts.send_replace(BTreeMap::new());
    }
}

/// One connection from an operator. Its declarations end with it, so that none outlives its object.
pub(crate) struct Declarer<'a> {
    all: &'a Declarations,
    number: u64,
    verdicts: watch::Receiver<BTreeMap<String, Verdict>>,
    sent: BTreeMap<String, Verdict>,
}

impl Declarer<'_> {
    fn is_current(&self) -> bool {
        self.all.declarer.load(Ordering::Relaxed) == self.number
    }

    /// The connection of an operator that has died stays open for a while. Its declarations end here, or they would
    /// undo the newer ones.
    pub fn declare(&mut self, id: String, declaration: Declaration) {
        if self.all.declarer.fetch_max(self.number, Ordering::Relaxed) < self.number {
            self.all.clear();
        }
        if self.is_current() {
            self.withdraw(&id);
            self.all.in_force.send_modify(|all| _ = all.insert(id, declaration.into()));
        }
    }

    pub fn withdraw(&mut self, id: &str) {
        if self.is_current() {
            self.sent.remove(id);
            self.all.in_force.send_if_modified(|all| all.remove(id).is_some());
            self.all.verdicts.send_if_modified(|all| all.remove(id).is_some());
        }
    }

    /// Waits for verdicts that the operator does not have yet. This is cancel safe.
    pub async fn new_verdicts(&mut self) -> Vec<(String, Verdict)> {
        loop {
            // The sender lives as long as `self.all`.
            let _ = self.verdicts.changed().await;
            let is_current = self.is_current();
            let all = self.verdicts.borrow_and_update();
            let unsent = all.iter().filter(|(id, verdict)| is_current && self.sent.get(*id) != Some(verdict));
            let unsent = Vec::from_iter(unsent.map(|(id, verdict)| (id.clone(), verdict.clone())));
            if !unsent.is_empty() {
                self.sent.extend(unsent.clone());
                return unsent;
            }
        }
    }
}

impl Drop for Declarer<'_> {
    fn drop(&mut self) {
        if self.is_current() {
            self.all.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn only_the_newest_connection_declares_and_its_declarations_end_with_it() {
        let all = Declarations::default();
        let ids = || Vec::from_iter(all.watch().borrow().keys().cloned());
        let mut old = all.open();
        let mut new = all.open();
        old.declare("old password".into(), Declaration::default());
        new.declare("new password".into(), Declaration::default());
        old.declare("late".into(), Declaration::default());
        drop(old);
        assert_eq!(ids(), ["new password"]);
        drop(new);
        assert!(ids().is_empty());
    }

    #[test]
    fn a_verdict_is_sent_once_for_each_time_that_it_is_asked_for() {
        let all = Declarations::default();
        let mut declarer = all.open();
        for _ in 0..2 {
            declarer.declare("a".into(), Declaration::default());
            all.report("a", Verdict::default());
            assert_eq!(declarer.new_verdicts().now_or_never().unwrap().len(), 1);
            all.report("a", Verdict::default());
            all.report("withdrawn", Verdict::default());
            assert!(declarer.new_verdicts().now_or_never().is_none());
        }
    }
}
