//! The connection that the operator holds. There may be several, while one operator takes over from another.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, SystemTime},
};

use anyhow::Context as _;
use ashlar_protocol::{FromAgent, Outcome, PING_SECONDS, ToAgent, VERSION};
use futures::{StreamExt, stream::FuturesUnordered};
use serde::Deserialize;
use tokio::time::{Instant, sleep_until, timeout};

use crate::{Context, action::Runner, calls::Calls, link::Link};

const MAX_SILENCE: Duration = Duration::from_secs(3 * PING_SECONDS);

/// What outlives a connection.
pub struct Sessions {
    context: Context,
    calls: Calls,
    boot: String,
    sequence: AtomicU64,
}

impl Sessions {
    pub fn new(runner: Runner) -> Self {
        let boot = format!("{:016x}", RandomState::new().hash_one(SystemTime::now()));
        Self { context: runner.context.clone(), calls: Calls::new(runner), boot, sequence: AtomicU64::new(1) }
    }

    pub async fn hold(&self, mut link: Link) -> anyhow::Result<Infallible> {
        let pod_uid = self.context.pod().uid.clone();
        send(&mut link, &FromAgent::Hello { version: VERSION, pod_uid, boot: self.boot.clone() }).await?;
        let mut reports = self.context.watch_report();
        reports.mark_changed();
        let mut awaited_ids = BTreeSet::new();
        let mut outcomes = FuturesUnordered::new();
        let mut last_heard = Instant::now();
        loop {
            tokio::select! {
                // A report goes first, so that the operator sees what a call changed before it sees the outcome.
                biased;
                Ok(()) = reports.changed() => {
                    let report = reports.borrow_and_update().clone();
                    let sequence = self.sequence.fetch_add(1, Ordering::Relaxed);
                    send(&mut link, &FromAgent::Report { sequence, report }).await?;
                }
                Some((id, outcome)) = outcomes.next() => {
                    send(&mut link, &FromAgent::Finished { id: String::clone(&id), outcome }).await?;
                    awaited_ids.remove(&id);
                    self.calls.delivered(&id);
                }
                line = link.next_line() => {
                    let line = line?;
                    last_heard = Instant::now();
                    match serde_json::from_slice(&line) {
                        Ok(ToAgent::Configure(configuration)) => self.context.configure(*configuration),
                        Ok(ToAgent::Call(call)) if awaited_ids.insert(call.id.clone()) => {
                            let id = call.id.clone();
                            let outcome = self.calls.start_or_join(*call);
                            outcomes.push(async { (id, outcome.await) });
                        }
                        Ok(ToAgent::Ping) => send(&mut link, &FromAgent::Pong).await?,
                        Ok(ToAgent::Hello { .. }) => tracing::info!("the operator has connected"),
                        Ok(ToAgent::Call(_) | ToAgent::Unknown) => {}
                        Err(_) => decline(&self.context, &mut link, &line).await?,
                    }
                }
                () = sleep_until(last_heard + MAX_SILENCE) => anyhow::bail!("it has fallen silent"),
            }
        }
    }
}

async fn send(link: &mut Link, message: &FromAgent) -> anyhow::Result<()> {
    timeout(MAX_SILENCE, link.send(message)).await.context("it has stopped reading")?
}

/// A newer operator may use a kind of handler that this agent lacks. Its call must fail, not hang, and the operator
/// must learn that its configuration is not in force.
async fn decline(context: &Context, link: &mut Link, line: &[u8]) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    #[serde(tag = "type", rename_all = "camelCase")]
    enum Outline {
        Call { id: String },
        Configure {},
    }
    let problem = "this pod's agent does not understand the operator's request; a new pod gets the current agent";
    tracing::warn!("{problem}");
    match serde_json::from_slice(line) {
        Ok(Outline::Call { id }) => {
            send(link, &FromAgent::Finished { id, outcome: Outcome::Failed(problem.into()) }).await?
        }
        Ok(Outline::Configure {}) => context.update_report(|report| report.rejects_configuration = true),
        Err(_) => {}
    }
    Ok(())
}
