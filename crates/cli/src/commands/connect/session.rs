//! A program in a pod, on this terminal or these pipes.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_client::api_error::explain;
use futures::SinkExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{Api, AttachParams, AttachedProcess, TerminalSize};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::Door;

/// A command line is seen by the audit log and by other processes, and a terminal would echo its input. So the password
/// goes ahead, into a file in memory that the script removes.
const DEPOSIT: &str = r#"umask 077; head -c "$1" > "$0""#;
const PREAMBLE: &str = r#"password=$(cat "$0"; rm -f "$0"; echo .); password=${password%.} user=$1 port=$2; shift 2"#;
const RESIZE_INTERVAL: Duration = Duration::from_millis(250);

struct RawTerminal;

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = crossterm::terminal::disable_raw_mode();
    }
}

/// Returns its exit code.
pub async fn run(pods: &Api<Pod>, door: &Door, script: &str, arguments: Vec<String>) -> Result<u8> {
    let file = format!("/dev/shm/ashlar-{}", ashlar_client::random::random_hex::<8>()?);
    let within = AttachParams::default();
    let within = within.container(&door.container.name).stdin(true);
    let deposit = ["sh", "-c", DEPOSIT, &file, &door.password.len().to_string()].map(String::from);
    let mut process = pods.exec(&door.pod, deposit, &within).await.map_err(explain)?;
    let mut input = process.stdin().context("the pod takes no input")?;
    input.write_all(door.password.as_bytes()).await?;
    ensure!(exit_code(&mut process).await? == 0, "the container {} cannot run a shell script", door.container.name);

    let is_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
    let port = door.entrances.first().map(|(_, port)| port.to_string()).unwrap_or_default();
    let start = ["sh".into(), "-c".into(), format!("{PREAMBLE}\n{script}"), file, door.user.clone(), port];
    let within = within.tty(is_terminal).stderr(!is_terminal);
    let mut process =
        pods.exec(&door.pod, Vec::from_iter(start.into_iter().chain(arguments)), &within).await.map_err(explain)?;
    let _raw = is_terminal.then(|| crossterm::terminal::enable_raw_mode().map(|()| RawTerminal)).transpose()?;
    tokio::spawn(pump(Some(tokio::io::stdin()), process.stdin().context("the pod takes no input")?));
    if let Some(mut sizes) = process.terminal_size() {
        tokio::spawn(async move {
            let mut told = None;
            while let Ok((width, height)) = crossterm::terminal::size() {
                if told.replace((width, height)) != told && sizes.send(TerminalSize { width, height }).await.is_err() {
                    break;
                }
                tokio::time::sleep(RESIZE_INTERVAL).await;
            }
        });
    }
    let output = process.stdout();
    let errors = process.stderr();
    tokio::join!(exit_code(&mut process), pump(output, tokio::io::stdout()), pump(errors, tokio::io::stderr())).0
}

async fn pump(source: Option<impl AsyncRead + Unpin>, mut sink: impl AsyncWrite + Unpin) {
    if let Some(mut source) = source {
        // Either end may close at any time, and the exit code tells how it went.
        let _ = tokio::io::copy(&mut source, &mut sink).await;
        let _ = sink.shutdown().await;
    }
}

async fn exit_code(process: &mut AttachedProcess) -> Result<u8> {
    let ended = process.take_status().context("the pod gives no status")?.await;
    let Status { status, details, message, .. } = ended.context("the connection to the pod broke off")?;
    let mut causes = details.and_then(|details| details.causes).into_iter().flatten();
    let code = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode")).and_then(|it| it.message?.parse().ok());
    code.or((status.as_deref() == Some("Success")).then_some(0)).context(message.unwrap_or_default())
}
