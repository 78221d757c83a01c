//! Copying data to a new member: one pod's `dataDump` piped into another's `dataLoad`.

use std::process::Stdio;

use anyhow::Context as _;
use ashlar_protocol::{peer::Request, pod::LoadTask};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::ChildStdin,
};

use crate::{
    Context, Parameters,
    action::{Runner, within_timeout},
    capture::Capture,
    link::Link,
    peer,
};

const CHUNK_BYTES: usize = 64 << 10;

/// Sends the chunks and their end. The outer error is the connection's; the inner one is for the peer to hear.
pub async fn dump(runner: &Runner, link: &mut Link, target_pod: String) -> anyhow::Result<anyhow::Result<()>> {
    let mut inside_chunk = false;
    let dumped = async {
        let action = runner.context.configuration().and_then(|configuration| configuration.data_dump.clone());
        let action = action.context("the operator has given this pod no dataDump action")?;
        let parameters = Parameters::from([("KB_TARGET_POD_NAME".into(), target_pod)]);
        let mut process = runner.spawn(&action.handler, &parameters, Stdio::null())?;
        let mut stdout = process.stdout.take().context("dataDump has no output")?;
        let sending = async {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            while stdout.read_buf(&mut chunk).await? > 0 {
                inside_chunk = true;
                link.stream.write_u32(chunk.len().try_into()?).await?;
                link.stream.write_all(&chunk).await?;
                link.stream.flush().await?;
                inside_chunk = false;
                chunk.clear();
            }
            anyhow::Ok(())
        };
        let running = async { Capture::default().finish(&mut process).await.checked() };
        within_timeout(&action, async { tokio::try_join!(sending, running) }).await?.map(drop)
    };
    let dumped = dumped.await.context("dataDump failed");
    if inside_chunk {
        // Anything sent now would be taken for data.
        return dumped.map(Ok);
    }
    link.stream.write_u32(0).await?;
    Ok(dumped)
}

pub async fn load(context: &Context, task: &LoadTask) -> anyhow::Result<()> {
    let loading = async {
        let mut link = Link::connect(context, &task.source).await.context("cannot connect")?;
        link.send(&Request::Dump { target_pod: context.pod().name.clone() }).await?;
        let runner = Runner::new(context.clone(), None);
        let mut process = runner.spawn(&task.load.handler, &Parameters::new(), Stdio::piped())?;
        let mut stdin = process.stdin.take();
        let running = async { Capture::default().finish(&mut process).await.checked().context("dataLoad failed") };
        let result = tokio::try_join!(receive(&mut link, &mut stdin), running);
        // The loader dies before its input closes, or it could take part of a dump for the whole.
        drop(process);
        result.map(drop)
    };
    within_timeout(&task.load, loading).await.flatten().with_context(|| format!("cannot load from {}", task.source))
}

/// Closes the loader's input only when the whole dump is known to be good.
async fn receive(link: &mut Link, stdin: &mut Option<ChildStdin>) -> anyhow::Result<()> {
    let mut chunk = Vec::new();
    loop {
        let length = link.stream.read_u32().await.context("the dump broke off")? as usize;
        if length == 0 {
            peer::receive_reply(link).await?;
            *stdin = None;
            return Ok(());
        }
        anyhow::ensure!(length <= ashlar_protocol::MAX_MESSAGE_BYTES, "a chunk of the dump is too long");
        chunk.resize(length, 0);
        link.stream.read_exact(&mut chunk).await.context("the dump broke off")?;
        // A loader may stop reading early, as tar does at its end marker. Its exit status has the last word.
        if let Some(pipe) = stdin
            && pipe.write_all(&chunk).await.is_err()
        {
            *stdin = None;
        }
    }
}
