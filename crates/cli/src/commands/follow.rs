//! Waits until an object's work is done, and meanwhile shows what `ashlar why` would say.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use ashlar_api::{Reason, Wait, operations::OpsRequest};
use ashlar_client::connection::Connection;
use ashlar_client::screen::Screen;
use ashlar_client::status::{self, Health, Status, Transfer};
use ashlar_client::why::{self, Explanation, text};
use ashlar_planner::{Key, Kind};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::{Instant, sleep, timeout};

use crate::output::Format;
use crate::status_text;

const INTERVAL: Duration = Duration::from_millis(500);
/// A step of the operator that takes less than this is not shown.
const SHORT_STEP: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct WaitFlags {
    /// Return as soon as the change is submitted
    #[arg(long)]
    pub no_wait: bool,
    /// How long to wait. The work goes on afterwards.
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    timeout: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    Done,
    Gone,
}

pub struct Tracker<'a> {
    pub connection: &'a Connection,
    pub cluster: &'a str,
    pub wait: &'a WaitFlags,
    pub screen: &'a Screen,
}

/// A refusal in another Cluster that this one refers to does not count as this command's failure.
fn has_failed(key: &Key, explanation: &Explanation, cause: &Wait) -> bool {
    match key.kind {
        Kind::OpsRequest => matches!(explanation.phase.as_deref(), Some("Failed" | "Aborted" | "Cancelled")),
        _ => cause.reason.is_refusal() && explanation.waits.contains(cause),
    }
}

impl Tracker<'_> {
    pub async fn follow(&self, key: &Key, goal: Goal) -> Result<()> {
        if !self.wait.no_wait {
            self.wait(key, goal).await?;
        }
        self.screen.end_step();
        Ok(())
    }

    async fn wait(&self, key: &Key, goal: Goal) -> Result<()> {
        let began = Instant::now();
        let mut last = String::new();
        loop {
            let lines = match timeout(REQUEST_TIMEOUT, why::examine(self.connection, key)).await {
                Ok(Ok(None)) if goal == Goal::Gone => return Ok(()),
                Ok(Ok(None)) => bail!("{key} has been deleted"),
                Ok(Ok(Some(explanation))) => match &explanation.cause {
                    None if goal == Goal::Done => return Ok(()),
                    None => Vec::new(),
                    Some(cause) => {
                        last = text::describe(&explanation);
                        ensure!(goal == Goal::Gone || !has_failed(key, &explanation, cause), "{}", last.trim_end());
                        self.lines(key, cause, began.elapsed()).await
                    }
                },
                Ok(Err(error)) => vec![format!("{error:#}")],
                Err(_) => vec!["the API server does not answer".into()],
            };
            self.screen.details(lines);
            if began.elapsed().as_secs() >= self.wait.timeout.into() {
                bail!("not done after {} s; the operator goes on with it\n{}", self.wait.timeout, last.trim_end());
            }
            sleep(INTERVAL).await;
        }
    }

    /// The final output of a command that has changed a Cluster.
    pub async fn outcome(&self, output: Format) -> Result<String> {
        if self.wait.no_wait && output == Format::Text {
            return Ok(format!("It has been asked for. `ashlar status {} --watch` follows it.\n", self.cluster));
        }
        self.let_settle().await;
        let status = Status::read(self.connection, self.cluster).await?;
        output.render(&status, || status_text::tree(&status))
    }

    /// Waits briefly, because a Cluster is `Updating` for a moment after a switchover.
    async fn let_settle(&self) {
        let began = Instant::now();
        let key = self.connection.key(Kind::Cluster, self.cluster);
        while !self.wait.no_wait
            && began.elapsed() < 2 * SHORT_STEP
            && matches!(why::examine(self.connection, &key).await, Ok(Some(Explanation { cause: Some(_), .. })))
        {
            sleep(INTERVAL).await;
        }
    }

    async fn lines(&self, key: &Key, cause: &Wait, followed: Duration) -> Vec<String> {
        let builds = self.builds().await;
        // Kubernetes reports a slow or failed pull for an image that is still being built.
        if [Reason::ImagePullFailed, Reason::PodStarting].contains(&cause.reason) && !builds.is_empty() {
            return builds;
        }
        let age =
            cause.since.as_ref().map_or(followed, |since| since.0.duration_until(Timestamp::now()).unsigned_abs());
        let mut lines = Vec::from_iter(self.progress(key).await);
        if cause.reason == Reason::Transferring {
            let transfers = Transfer::read(self.connection, self.cluster).await.unwrap_or_default();
            lines.extend(transfers.iter().map(Transfer::line));
        }
        if cause.reason != Reason::Reconciling || age >= SHORT_STEP {
            lines.push(text::one_line(cause));
        }
        if Health::of_wait(cause) == Health::Attention {
            lines.push(format!("What to do: {}", text::advice(cause)));
        }
        lines
    }

    async fn progress(&self, key: &Key) -> Option<String> {
        if key.kind != Kind::OpsRequest {
            return None;
        }
        let progress = self.connection.api::<OpsRequest>().get(&key.name).await.ok()?.status?.progress;
        progress.starts_with(|c: char| c.is_ascii_digit()).then(|| format!("{progress} done"))
    }

    async fn builds(&self) -> Vec<String> {
        let Some(builder) = self.connection.image_builder() else { return Vec::new() };
        let pods: Vec<Pod> = self.connection.list(&status::selector(self.cluster)).await.unwrap_or_default();
        let images = BTreeSet::from_iter(
            pods.into_iter()
                .flat_map(|pod| pod.spec)
                .flat_map(|spec| spec.containers)
                .flat_map(|container| container.image),
        );
        builder.blockers(&images, self.screen).iter().map(|blocker| blocker.line()).collect()
    }
}
