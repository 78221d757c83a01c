//! Calls that outlive the connection that asked for them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use ashlar_protocol::{Call, Outcome};
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use crate::action::{Purpose, Runner};

/// How long an outcome is kept for an operator that reconnects.
const KEEP_UNDELIVERED: Duration = Duration::from_secs(60);

type Progress = watch::Receiver<Option<Outcome>>;

/// The calls that are running, or whose outcome has not been delivered.
#[derive(Clone)]
pub struct Calls {
    runner: Runner,
    by_id: Arc<Mutex<BTreeMap<String, Progress>>>,
}

impl Calls {
    pub fn new(runner: Runner) -> Self {
        Self { runner, by_id: Arc::default() }
    }

    /// Starts the call unless one with its id is known. The call runs to its end even if the returned future is dropped.
    pub fn start_or_join(&self, call: Call) -> impl Future<Output = Outcome> + use<> {
        let mut progress = self.lock().entry(call.id.clone()).or_insert_with(|| self.start(call)).clone();
        async move {
            let outcome = progress.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
            outcome.unwrap_or_else(|| Outcome::Failed("the action crashed; see the pod's log".into()))
        }
    }

    /// Forgets a finished call, so that the same id runs the action again.
    pub fn delivered(&self, id: &str) {
        self.forget_if(id, |progress| progress.borrow().is_some() || progress.has_changed().is_err());
    }

    fn start(&self, call: Call) -> Progress {
        let (sender, progress) = watch::channel(None);
        let calls = self.clone();
        tokio::spawn(async move {
            let outcome = match call.files.iter().find(|(path, digest)| !calls.has_file(path, digest)) {
                Some((path, _)) => Outcome::NotYet(format!("the kubelet has not refreshed {path} yet")),
                None => calls.runner.run(&call.action, &call.parameters, Purpose::Call).await.outcome,
            };
            match &outcome {
                Outcome::Succeeded(_) => tracing::info!("{} succeeded", call.name),
                Outcome::Failed(cause) => tracing::warn!("{} failed: {cause}", call.name),
                Outcome::NotYet(_) => {}
            }
            sender.send_replace(Some(outcome));
            if tokio::time::timeout(KEEP_UNDELIVERED, sender.closed()).await.is_err() {
                calls.forget_if(&call.id, |progress| progress.same_channel(&sender.subscribe()));
            }
        });
        progress
    }

    /// Whether the file has this digest. An unreadable file counts as matching, or it would block the call for ever.
    fn has_file(&self, path: &str, digest: &str) -> bool {
        match std::fs::read(self.runner.context.path(path)) {
            Ok(content) => hex::encode(Sha256::digest(content)) == digest,
            Err(error) => error.kind() != std::io::ErrorKind::NotFound,
        }
    }

    fn forget_if(&self, id: &str, condition: impl FnOnce(&Progress) -> bool) {
        let mut by_id = self.lock();
        if by_id.get(id).is_some_and(condition) {
            by_id.remove(id);
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Progress>> {
        self.by_id.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
