//! Stays with an object until its work is done, and shows what `ashlar why` would say meanwhile.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use ashlar_api::{Reason, Wait, operations::OpsRequest};
use ashlar_client::connection::Connection;
use ashlar_client::screen::Screen;
use ashlar_client::status::{self, Health, Status};
use ashlar_client::why::{self, Explanation, text};
use ashlar_planner::{Key, Kind};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::{Instant, sleep, timeout};

use crate::output::Format;
use crate::status_text;

const INTERVAL: Duration = Duration::from_millis(500);
/// The steps of the operator that take less are not worth a line.
const MOMENT: Duration = Duration::from_secs(3);
const REQUEST_TIME: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Patience {
    /// Return once it has been asked for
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

pub struct Follower<'a> {
    pub connection: &'a Connection,
    pub cluster: &'a str,
    pub patience: &'a Patience,
    pub screen: &'a Screen,
}

/// A refusal in another Cluster, which this one refers to, is not this command's failure.
fn has_failed(key: &Key, explanation: &Explanation, cause: &Wait) -> bool {
    match key.kind {
        Kind::OpsRequest => matches!(explanation.phase.as_deref(), Some("Failed" | "Aborted" | "Cancelled")),
        _ => cause.reason.is_refusal() && explanation.waits.contains(cause),
    }
}

impl Follower<'_> {
    pub async fn follow(&self, key: &Key, goal: Goal) -> Result<()> {
        if !self.patience.no_wait {
            self.wait(key, goal).await?;
        }
        self.screen.end_step();
        Ok(())
    }

    async fn wait(&self, key: &Key, goal: Goal) -> Result<()> {
        let began = Instant::now();
        let mut last = String::new();
        loop {
            let lines = match timeout(REQUEST_TIME, why::examine(self.connection, key)).await {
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
            if began.elapsed().as_secs() >= self.patience.timeout.into() {
                bail!("not done after {} s; the operator goes on with it\n{}", self.patience.timeout, last.trim_end());
            }
            sleep(INTERVAL).await;
        }
    }

    /// What a command that has changed a Cluster ends with.
    pub async fn outcome(&self, output: Format) -> Result<String> {
        if self.patience.no_wait && output == Format::Text {
            return Ok(format!("It has been asked for. `ashlar status {} --watch` follows it.\n", self.cluster));
        }
        self.let_settle().await;
        let status = Status::read(self.connection, self.cluster).await?;
        output.render(&status, || status_text::tree(&status))
    }

    /// A Cluster is `Updating` for a moment after a role has moved.
    async fn let_settle(&self) {
        let began = Instant::now();
        let key = self.connection.key(Kind::Cluster, self.cluster);
        while !self.patience.no_wait
            && began.elapsed() < 2 * MOMENT
            && why::examine(self.connection, &key).await.is_ok_and(|it| it.is_some_and(|it| it.cause.is_some()))
        {
            sleep(INTERVAL).await;
        }
    }

    async fn lines(&self, key: &Key, cause: &Wait, followed: Duration) -> Vec<String> {
        let builds = self.builds().await;
        // To Kubernetes, an image that is being built is a pull that takes long or fails.
        if [Reason::ImagePullFailed, Reason::PodStarting].contains(&cause.reason) && !builds.is_empty() {
            return builds;
        }
        let age = cause.since.as_ref().map_or(followed, |it| it.0.duration_until(Timestamp::now()).unsigned_abs());
        let gist = (cause.reason != Reason::Reconciling || age >= MOMENT).then(|| text::gist(cause));
        let advice =
            (Health::of_wait(cause) == Health::Attention).then(|| format!("What to do: {}", text::advice(cause)));
        [self.progress(key).await, gist, advice].into_iter().flatten().collect()
    }

    async fn progress(&self, key: &Key) -> Option<String> {
        Some(key).filter(|key| key.kind == Kind::OpsRequest)?;
        let progress = self.connection.api::<OpsRequest>().get(&key.name).await.ok()?.status?.progress;
        progress.starts_with(|c: char| c.is_ascii_digit()).then(|| format!("{progress} done"))
    }

    async fn builds(&self) -> Vec<String> {
        let Some(builder) = self.connection.image_builder() else { return Vec::new() };
        let pods: Vec<Pod> = self.connection.list(&status::selector(self.cluster)).await.unwrap_or_default();
        let images = BTreeSet::from_iter(
            pods.into_iter().flat_map(|pod| pod.spec).flat_map(|it| it.containers).flat_map(|it| it.image),
        );
        builder.holdups(&images, self.screen).iter().map(|holdup| holdup.line()).collect()
    }
}
