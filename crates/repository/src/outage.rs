//! Waiting for a store that fails in the middle of a transfer, so that the parts which have arrived are not wasted.

use object_store::{Error, Result};
use tokio::time::{Duration, Instant, sleep};

const PAUSE: Duration = Duration::from_secs(2);

/// How long a transfer goes on trying. The store's client gives up sooner, because a request's signature expires.
#[derive(Clone, Copy, Default)]
pub struct Outage(pub Duration);

impl Outage {
    /// Repeats `attempt` while the store is down, full or overloaded. A refusal ends it at once.
    pub async fn outlast<T, F: Future<Output = Result<T>>>(self, attempt: impl Fn() -> F) -> Result<T> {
        let deadline = Instant::now() + self.0;
        loop {
            match attempt().await {
                Err(Error::Generic { .. }) if Instant::now() < deadline => sleep(PAUSE).await,
                result => return result,
            }
        }
    }
}
