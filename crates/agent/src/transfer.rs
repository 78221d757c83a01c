//! Copying data to a new replica: one pod's `dataDump` is piped into another pod's `dataLoad`.

use std::{process::Stdio, time::Duration};

use anyhow::Context as _;
use ashlar_protocol::{peer::Request, pod::LoadTask};
use tokio::{io::AsyncWriteExt, process::ChildStdin};

use crate::{
    Context, Parameters,
    action::{Runner, within_timeout},
    capture::Capture,
    link::Link,
    sink::{Sink, next_chunk},
};

/// Streams the output of `dataDump`. The outer error is the connection's; the inner one goes to the peer.
pub async fn dump(runner: &Runner, link: &mut Link, target_pod: String) -> anyhow::Result<anyhow::Result<()>> {
    let mut sink = Sink::new(link, Duration::MAX);
    let dumped = async {
        let action = runner.context.configuration().and_then(|configuration| configuration.data_dump.clone());
        let action = action.context("the operator has given this pod no dataDump action")?;
        let parameters = Parameters::from([("KB_TARGET_POD_NAME".into(), target_pod)]);
        within_timeout(&action, sink.drain(runner.spawn(&action.handler, &parameters, Stdio::null())?)).await?
    };
    let dumped = dumped.await.context("dataDump failed");
    sink.end(dumped).await
}

/// Runs `dataLoad` on the dump of the task's source.
pub async fn load(context: &Context, task: &LoadTask) -> anyhow::Result<()> {
    let loading = async {
        let mut link = Link::connect(context, &task.source).await.context("cannot connect")?;
        link.send(&Request::Dump { target_pod: context.pod().name.clone() }).await?;
        let runner = Runner::new(context.clone(), None);
        let mut process = runner.spawn(&task.load.handler, &Parameters::new(), Stdio::piped())?;
        let mut stdin = process.stdin.take();
        let running = async { Capture::default().finish(&mut process).await.checked().context("dataLoad failed") };
        let result = tokio::try_join!(receive(&mut link, &mut stdin), running);
        // The loader is killed before its input closes, or it could take a partial dump for a complete one.
        drop(process);
        result.map(drop)
    };
    within_timeout(&task.load, loading).await.flatten().with_context(|| format!("cannot load from {}", task.source))
}

/// Copies the dump to the loader's input, which it closes only when the dump is known to be complete.
async fn receive(link: &mut Link, stdin: &mut Option<ChildStdin>) -> anyhow::Result<()> {
    while let Some(chunk) = next_chunk(link).await? {
        // A loader may stop reading early, as tar does at its end marker. Its exit status decides the result.
        if let Some(pipe) = stdin
            && pipe.write_all(&chunk).await.is_err()
        {
            *stdin = None;
        }
    }
    link.receive_reply().await?;
    *stdin = None;
    Ok(())
}
