//! Requests between the agents of one Component.

use std::time::Duration;

use anyhow::Context as _;
use ashlar_protocol::{
    Rejection,
    peer::{Reply, Request},
    pod,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{io::AsyncWriteExt, time::timeout};

use crate::{Context, action::Runner, link::Link, sink::Sink, transfer};

const QUESTION_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a backup worker may read nothing. This is longer than the worker retries an unreachable store, and it is
/// bounded because the engine may be holding a lock for the backup.
const WORKER_TIMEOUT: Duration = Duration::from_secs(600);

impl Context {
    /// Sends a question to [`crate::Driver::answer`] in another pod of this Component. Gives up after five seconds.
    pub async fn ask_peer<A: DeserializeOwned>(&self, host: &str, question: &impl Serialize) -> anyhow::Result<A> {
        let answer = ask(self, host, serde_json::to_value(question)?).await?;
        serde_json::from_value(answer).with_context(|| format!("cannot understand the answer of {host}"))
    }
}

/// Sends a driver's question to the agent on `host`, and returns the answer.
async fn ask(context: &Context, host: &str, question: Value) -> anyhow::Result<Value> {
    let exchange = async {
        let mut link = Link::connect(context, (host, context.port(pod::env::AGENT_PORT, pod::AGENT_PORT)?)).await?;
        link.send(&Request::Ask { question }).await?;
        link.receive_reply().await
    };
    let answer = timeout(QUESTION_TIMEOUT, exchange).await.unwrap_or_else(|_| Err(anyhow::anyhow!("timed out")));
    answer.with_context(|| format!("cannot ask {host}"))
}

/// Answers the one request of a connection from a peer or a backup worker.
pub async fn serve(runner: &Runner, mut link: Link) -> anyhow::Result<()> {
    let line = timeout(QUESTION_TIMEOUT, link.next_line()).await??;
    let result = match serde_json::from_slice(&line).unwrap_or(Request::Unknown) {
        Request::Ask { question } => {
            timeout(QUESTION_TIMEOUT, async { runner.driver()?.answer(question).await }).await?
        }
        Request::Dump { target_pod } => transfer::dump(runner, &mut link, target_pod).await?.map(|()| Value::Null),
        Request::Extract { what } => {
            let mut sink = Sink::new(&mut link, WORKER_TIMEOUT);
            let reply = async { runner.driver()?.extract(what, &mut sink).await }.await;
            sink.end(reply).await?
        }
        Request::Unknown => {
            let cause =
                format!("the agent of pod {} does not understand {}", runner.context.pod().name, Rejection::of(&line));
            tracing::warn!("{cause}");
            Err(anyhow::anyhow!(cause))
        }
    };
    let reply = result.map_or_else(|error| Reply::Failed(runner.context.sanitize(&format!("{error:#}"))), Reply::Done);
    timeout(QUESTION_TIMEOUT, link.send(&reply)).await??;
    // The peer may hang up as soon as it has the reply.
    let _ = timeout(QUESTION_TIMEOUT, link.stream.shutdown()).await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use ashlar_protocol::pod::env;

    use super::*;
    use crate::sink::next_chunk;

    /// Sends a line to an agent, and returns the caller's end of the connection.
    async fn request(line: &str) -> Link {
        let context = Context::new([(env::POD_NAME.into(), "db-0".into())].into());
        let (agent, mut caller) = Link::pair();
        caller.send_line(line).await;
        serve(&Runner::new(context, None), agent).await.unwrap();
        caller
    }

    #[tokio::test]
    async fn a_request_that_is_not_understood_fails_with_its_type() {
        for (line, described) in [
            (r#"{"type":"vote","password":"hunter2"}"#, "a message of type vote"),
            (r#"{"type":"extract","what":{"incremental":"hunter2"}}"#, "a message of type extract"),
            ("hunter2", "a malformed message"),
        ] {
            let expected = format!("the agent of pod db-0 does not understand {described}");
            assert_eq!(request(line).await.receive_reply().await.unwrap_err().to_string(), expected);
            // A caller that expects chunks gets the same error.
            assert_eq!(next_chunk(&mut request(line).await).await.unwrap_err().to_string(), expected);
        }
    }

    #[tokio::test]
    async fn a_reply_of_success_without_chunks_is_not_an_empty_dump() {
        let (mut agent, mut caller) = Link::pair();
        agent.send(&Reply::Done(Value::Null)).await.unwrap();
        assert_eq!(next_chunk(&mut caller).await.unwrap_err().to_string(), "the agent has replied without any data");
    }
}
