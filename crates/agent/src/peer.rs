//! Requests between the agents of one Component.

use std::time::Duration;

use anyhow::Context as _;
use ashlar_protocol::{
    peer::{Reply, Request},
    pod,
};
use serde_json::Value;
use tokio::{io::AsyncWriteExt, time::timeout};

use crate::{Context, action::Runner, link::Link, sink::Sink, transfer};

const QUESTION_TIME: Duration = Duration::from_secs(5);
/// Longer than a worker keeps trying a store that is away. The engine may be holding a lock for it.
const WORKER_PATIENCE: Duration = Duration::from_secs(600);

pub async fn ask(context: &Context, host: &str, question: Value) -> anyhow::Result<Value> {
    let exchange = async {
        let mut link = Link::connect(context, (host, context.port(pod::env::AGENT_PORT, pod::AGENT_PORT)?)).await?;
        link.send(&Request::Ask { question }).await?;
        receive_reply(&mut link).await
    };
    let answer = timeout(QUESTION_TIME, exchange).await.unwrap_or_else(|_| Err(anyhow::anyhow!("timed out")));
    answer.with_context(|| format!("cannot ask {host}"))
}

pub async fn receive_reply(link: &mut Link) -> anyhow::Result<Value> {
    match link.receive().await? {
        Reply::Done(answer) => Ok(answer),
        Reply::Failed(cause) => anyhow::bail!(cause),
    }
}

pub async fn serve(runner: &Runner, mut link: Link) -> anyhow::Result<()> {
    let result = match timeout(QUESTION_TIME, link.receive()).await?? {
        Request::Ask { question } => timeout(QUESTION_TIME, async { runner.driver()?.answer(question).await }).await?,
        Request::Dump { target_pod } => transfer::dump(runner, &mut link, target_pod).await?.map(|()| Value::Null),
        Request::Extract { what } => {
            let mut sink = Sink::new(&mut link, WORKER_PATIENCE);
            let reply = async { runner.driver()?.extract(what, &mut sink).await }.await;
            sink.end(reply).await?
        }
        Request::Unknown => Err(anyhow::anyhow!("this agent does not understand the request")),
    };
    let reply =
        result.map_or_else(|error| Reply::Failed(runner.context.presentable(&format!("{error:#}"))), Reply::Done);
    timeout(QUESTION_TIME, link.send(&reply)).await??;
    // The peer may hang up as soon as it has the reply.
    let _ = timeout(QUESTION_TIME, link.stream.shutdown()).await;
    Ok(())
}
