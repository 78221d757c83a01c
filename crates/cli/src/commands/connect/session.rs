//! Runs a program in a pod, attached to this terminal or to these pipes.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_client::api_error::explain;
use futures::SinkExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{Api, AttachParams, AttachedProcess, TerminalSize};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::Login;

/// The audit log and other processes see a command line, and a terminal would echo its input. So a first exec writes
/// the password to a file in memory, which [`PREAMBLE`] reads and removes.
const WRITE_PASSWORD: &str = r#"umask 077; head -c "$1" > "$0""#;
const PREAMBLE: &str = r#"password=$(cat "$0"; rm -f "$0"; echo .); password=${password%.} user=$1 port=$2; shift 2"#;
const RESIZE_INTERVAL: Duration = Duration::from_millis(250);

struct RawTerminal;

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = crossterm::terminal::disable_raw_mode();
    }
}

/// Runs the script in the pod, and returns its exit code.
pub async fn run(pods: &Api<Pod>, login: &Login, script: &str, arguments: Vec<String>) -> Result<u8> {
    let file = format!("/dev/shm/ashlar-{}", ashlar_client::random::random_hex::<8>()?);
    let attach = AttachParams::default();
    let attach = attach.container(&login.container.name).stdin(true);
    let write_password = ["sh", "-c", WRITE_PASSWORD, &file, &login.password.len().to_string()].map(String::from);
    let mut process = pods.exec(&login.pod, write_password, &attach).await.map_err(explain)?;
    let mut input = process.stdin().context("the pod takes no input")?;
    input.write_all(login.password.as_bytes()).await?;
    ensure!(exit_code(&mut process).await? == 0, "the container {} cannot run a shell script", login.container.name);

    let is_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
    let port = login.entrances.first().map(|(_, port)| port.to_string()).unwrap_or_default();
    let start = ["sh".into(), "-c".into(), format!("{PREAMBLE}\n{script}"), file, login.user.clone(), port];
    let attach = attach.tty(is_terminal).stderr(!is_terminal);
    let mut process =
        pods.exec(&login.pod, Vec::from_iter(start.into_iter().chain(arguments)), &attach).await.map_err(explain)?;
    let _raw = if is_terminal { Some(crossterm::terminal::enable_raw_mode().map(|()| RawTerminal)?) } else { None };
    tokio::spawn(copy_stream(Some(tokio::io::stdin()), process.stdin().context("the pod takes no input")?));
    if let Some(mut sizes) = process.terminal_size() {
        tokio::spawn(async move {
            let mut last_size = None;
            while let Ok((width, height)) = crossterm::terminal::size() {
                if last_size != Some((width, height)) && sizes.send(TerminalSize { width, height }).await.is_err() {
                    break;
                }
                last_size = Some((width, height));
                tokio::time::sleep(RESIZE_INTERVAL).await;
            }
        });
    }
    let output = process.stdout();
    let errors = process.stderr();
    tokio::join!(
        exit_code(&mut process),
        copy_stream(output, tokio::io::stdout()),
        copy_stream(errors, tokio::io::stderr())
    )
    .0
}

async fn copy_stream(source: Option<impl AsyncRead + Unpin>, mut sink: impl AsyncWrite + Unpin) {
    if let Some(mut source) = source {
        // Either end may close at any time. The exit code reports whether the program failed.
        let _ = tokio::io::copy(&mut source, &mut sink).await;
        let _ = sink.shutdown().await;
    }
}

async fn exit_code(process: &mut AttachedProcess) -> Result<u8> {
    let ended = process.take_status().context("the pod gives no status")?.await;
    let Status { status, details, message, .. } = ended.context("the connection to the pod broke off")?;
    let mut causes = details.and_then(|details| details.causes).into_iter().flatten();
    let code =
        causes.find(|cause| cause.reason.as_deref() == Some("ExitCode")).and_then(|cause| cause.message?.parse().ok());
    code.or((status.as_deref() == Some("Success")).then_some(0)).context(message.unwrap_or_default())
}
