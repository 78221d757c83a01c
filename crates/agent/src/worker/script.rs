//! Running an add-on's backup command, and reading the info file in which the command describes its backup.

use std::{convert::Infallible, ffi::OsString, fs, time::Duration};

use anyhow::{Context as _, Result, ensure};
use ashlar_protocol::backup::{Archive, Span, WorkerReport, env};
use serde_json::Value;
use tokio::process::Command;

use super::{
    Worker,
    index::{INDEX_FILE, Index, Run},
};
use crate::{Process, server};

/// What the kubelet keeps of a termination message.
const MAX_INFO_BYTES: usize = 4096;
const POLL_INTERVAL: Duration = Duration::from_secs(5);

impl Worker {
    pub async fn run_script(&self, words: &[OsString], is_continuous: bool) -> Result<String> {
        let (program, arguments) = words.split_first().context("the command is empty")?;
        let info = self.context.var(env::INFO_FILE).unwrap_or_default();
        let failure_mark = format!("{info}.exit");
        if !info.is_empty() {
            self.check_folder_owner().await?;
            let _ = fs::remove_file(&failure_mark);
        }
        let process = Process::spawn(Command::new(program).args(arguments))?;
        let status = tokio::select! {
            status = process.wait() => status,
            () = self.context.stopping() => process.terminate(Duration::MAX).await,
            Err(error) = self.watch_info(&info), if is_continuous => return Err(error),
        };
        // The error does not quote the command's output, because scripts print passwords.
        let pod = self.context.pod();
        let hint = format!("see `kubectl logs -n {} {}`", pod.namespace, pod.name);
        ensure!(status.success() && !is_continuous, "its command has ended with {status}; {hint}");
        ensure!(!self.context.is_stopping(), "its pod was stopped");
        ensure!(info.is_empty() || !fs::exists(failure_mark)?, "its command has reported a failure; {hint}");
        let text = fs::read_to_string(&info).unwrap_or_default();
        if text.trim().is_empty() {
            return Ok(String::new());
        }
        let text = serde_json::from_str::<Value>(&text).context("its info file is not JSON")?.to_string();
        ensure!(text.len() <= MAX_INFO_BYTES, "its info file is larger than {MAX_INFO_BYTES} bytes");
        Ok(text)
    }

    /// Keeps reporting what the info file of a continuous backup says.
    async fn watch_info(&self, path: &str) -> Result<Infallible> {
        let _tasks = server::listen(&self.context, None).await?;
        let mut stored = None;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let Some(info) = fs::read(path).ok().and_then(|text| serde_json::from_slice::<Value>(&text).ok()) else {
                continue;
            };
            let time = |name: &str| info["timeRange"][name].as_str()?.parse().ok();
            let span = time("start").zip(time("end")).map(|(start, end)| Span { start, end });
            let size = info["totalSize"].as_str().map_or(info["totalSize"].to_string(), String::from);
            self.report(WorkerReport::Archive(Archive { spans: Vec::from_iter(span), size, is_flushed: false }));
            // The index lets an import find the time range without the Backup object.
            let index =
                Index { runs: Vec::from_iter(span.map(|span| Run { span, first: 0, next: 0 })), ..Default::default() };
            if span != stored && self.write_json(&self.file(INDEX_FILE)?, &index).await.is_ok() {
                stored = span;
            }
        }
    }
}
