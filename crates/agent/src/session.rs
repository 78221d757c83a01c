//! The agent's side of a connection from the operator. There may be several while one operator replaces another.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, SystemTime},
};

use anyhow::Context as _;
use ashlar_protocol::{
    Capabilities, Capability, FromAgent, Handler, Outcome, PING_SECONDS, Rejection, ToAgent, VERSION,
};
use futures::{StreamExt, stream::FuturesUnordered};
use serde::Deserialize;
use tokio::time::{Instant, sleep_until, timeout};

use crate::{Context, action::Runner, calls::Calls, link::Link};

const MAX_SILENCE: Duration = Duration::from_secs(3 * PING_SECONDS);

/// The state that all connections from operators share, and that outlives each of them.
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

    /// Serves one connection until it fails.
    pub async fn serve(&self, mut link: Link) -> anyhow::Result<Infallible> {
        let hello = FromAgent::Hello {
            version: VERSION,
            pod_uid: self.context.pod().uid.clone(),
            boot: self.boot.clone(),
            capabilities: Capabilities::current(),
        };
        send(&mut link, &hello).await?;
        let mut operator_capabilities = Capabilities::default();
        let mut reports = self.context.watch_report();
        reports.mark_changed();
        let mut awaited_ids = BTreeSet::new();
        let mut outcomes = FuturesUnordered::new();
        let mut declarer = self.context.declarations().open();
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
                verdicts = declarer.new_verdicts() => for (id, verdict) in verdicts {
                    let outcome = Outcome::Succeeded(serde_json::to_string(&verdict)?);
                    send(&mut link, &FromAgent::Finished { id, outcome }).await?;
                },
                line = link.next_line() => {
                    let line = line?;
                    last_heard = Instant::now();
                    match serde_json::from_slice(&line) {
                        Ok(ToAgent::Configure(configuration)) => self.context.configure(*configuration),
                        Ok(ToAgent::Call(call)) => {
                            let id = call.id.clone();
                            if let Handler::Declare(declaration) = call.action.handler {
                                declarer.declare(id, *declaration);
                            // This connection may be waiting for the outcome already.
                            } else if awaited_ids.insert(id.clone()) {
                                let outcome = self.calls.start_or_join(*call);
                                outcomes.push(async { (id, outcome.await) });
                            }
                        }
                        Ok(ToAgent::Withdraw { id }) => declarer.withdraw(&id),
                        Ok(ToAgent::Ping) => send(&mut link, &FromAgent::Pong).await?,
                        Ok(ToAgent::Hello { capabilities, .. }) => {
                            tracing::info!("the operator has connected");
                            operator_capabilities = capabilities;
                        }
                        Ok(ToAgent::Rejected(rejection)) => tracing::warn!("the operator does not understand {rejection}"),
                        Ok(ToAgent::Unknown) | Err(_) => self.reject(&mut link, &line, &operator_capabilities).await?,
                    }
                }
                () = sleep_until(last_heard + MAX_SILENCE) => anyhow::bail!("it has fallen silent"),
            }
        }
    }

    /// Tells the operator about a line that this agent does not understand.
    ///
    /// A call also fails, so that it does not hang, and a configuration is flagged in the report, so that the status
    /// shows that it is not in force. Operators without [`Capability::Rejections`] understand both.
    async fn reject(&self, link: &mut Link, line: &[u8], operator: &Capabilities) -> anyhow::Result<()> {
        #[derive(Deserialize)]
        #[serde(tag = "type", rename_all = "camelCase")]
        enum Envelope {
            Call { id: String },
            Configure {},
        }
        let rejection = Rejection::of(line);
        tracing::warn!("this agent does not understand {rejection} from the operator");
        match serde_json::from_slice(line) {
            Ok(Envelope::Call { id }) => {
                let cause =
                    "this pod's agent does not understand the operator's request; a new pod gets the current agent";
                send(link, &FromAgent::Finished { id, outcome: Outcome::Failed(cause.into()) }).await?;
            }
            Ok(Envelope::Configure {}) => self.context.update_report(|report| report.rejects_configuration = true),
            Err(_) => {}
        }
        if operator.contains(Capability::Rejections) {
            send(link, &FromAgent::Rejected(rejection)).await?;
        }
        Ok(())
    }
}

async fn send(link: &mut Link, message: &FromAgent) -> anyhow::Result<()> {
    timeout(MAX_SILENCE, link.send(message)).await.context("it has stopped reading")?
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const CURRENT_HELLO: &str = r#"{"type":"hello","version":1,"capabilities":["rejections","teleport"]}"#;
    const FIRST_RELEASE_HELLO: &str = r#"{"type":"hello","version":1}"#;
    const UNKNOWN_ROLE: &str = r#"{"type":"configure","credentials":{"PASSWORD":"hunter2"},"orders":{"term":{"epoch":1,"revision":1},"part":{"witness":{}}}}"#;

    /// Starts a session, and returns the operator's end of it after the greetings and the first report.
    async fn connect(hello: &str) -> (Context, Link) {
        let context = Context::new(Default::default());
        let sessions = Sessions::new(Runner::new(context.clone(), None));
        let (agent, mut operator) = Link::pair();
        tokio::spawn(async move { sessions.serve(agent).await });
        operator.send_line(hello).await;
        assert_eq!(
            next(&mut operator).await["capabilities"],
            json!(["actions", "failover", "declarations", "rejections"])
        );
        assert_eq!(next(&mut operator).await["report"]["reconfigures"], true);
        (context, operator)
    }

    async fn next(link: &mut Link) -> Value {
        link.receive().await.unwrap()
    }

    #[tokio::test]
    async fn an_unknown_type_and_a_malformed_line_are_rejected_and_the_session_goes_on() {
        let (_, mut operator) = connect(CURRENT_HELLO).await;
        operator.send_line(r#"{"type":"rotate","password":"hunter2"}"#).await;
        assert_eq!(next(&mut operator).await, json!({"type": "rejected", "messageType": "rotate"}));
        operator.send_line("hunter2").await;
        assert_eq!(next(&mut operator).await, json!({"type": "rejected", "messageType": ""}));

        // A rejection gets no answer, so the next message is the pong.
        operator.send_line(r#"{"type":"rejected","messageType":"report"}"#).await;
        operator.send(&ToAgent::Ping).await.unwrap();
        assert_eq!(next(&mut operator).await, json!({"type": "pong"}));
    }

    #[tokio::test]
    async fn a_configuration_with_an_unknown_variant_is_flagged_until_the_next_is_understood() {
        let (context, mut operator) = connect(CURRENT_HELLO).await;
        operator.send_line(UNKNOWN_ROLE).await;
        assert_eq!(next(&mut operator).await, json!({"type": "rejected", "messageType": "configure"}));
        assert_eq!(next(&mut operator).await["report"]["rejectsConfiguration"], true);
        assert_eq!(context.var("PASSWORD"), None);

        operator.send_line(r#"{"type":"configure","vars":{"A":"1"}}"#).await;
        assert_eq!(next(&mut operator).await["report"]["rejectsConfiguration"], Value::Null);
        assert_eq!(context.var("A").as_deref(), Some("1"));
    }

    #[tokio::test]
    async fn an_operator_without_capabilities_gets_only_messages_that_it_knows() {
        let (_, mut operator) = connect(FIRST_RELEASE_HELLO).await;
        operator.send_line(r#"{"type":"rotate"}"#).await;
        operator.send_line(r#"{"type":"call","id":"a-1","name":"a","action":{"handler":{"wasm":"hunter2"}}}"#).await;
        let finished = next(&mut operator).await;
        assert_eq!(finished["id"], "a-1");
        assert!(finished["outcome"]["failed"].as_str().unwrap().contains("does not understand"), "{finished}");
        operator.send_line(UNKNOWN_ROLE).await;
        assert_eq!(next(&mut operator).await["report"]["rejectsConfiguration"], true);
    }
}
