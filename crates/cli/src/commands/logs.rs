//! `ashlar logs`.

use anyhow::{Context, Result, ensure};
use ashlar_client::api_error::explain;
use ashlar_client::screen::{Screen, printable};
use ashlar_client::status::Status;
use console::style;
use futures::{AsyncBufReadExt, StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, LogParams};

use crate::output::print;
use crate::target::ClusterArgs;

const MAX_FOLLOWED: usize = 64;

#[derive(clap::Args)]
pub struct Options {
    /// A component or sharding [default: the one with the primary]
    #[arg(long, value_name = "NAME")]
    component: Option<String>,
    /// A pod's name or number [default: all]
    #[arg(long)]
    pod: Option<String>,
    /// [default: the engine's]
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,
    /// Keep printing until the containers end
    #[arg(short, long)]
    follow: bool,
    /// The log of the container before its last restart
    #[arg(short, long)]
    previous: bool,
    /// How many lines of each pod; -1 for all
    #[arg(long, value_name = "LINES", default_value_t = 100, allow_negative_numbers = true)]
    tail: i64,
    #[command(flatten)]
    subject: ClusterArgs,
}

impl Options {
    async fn open(&self, pods: &Api<Pod>, name: &str) -> Result<impl futures::AsyncBufRead + use<>> {
        let pod = pods.get(name).await.map_err(explain)?;
        let container =
            self.container.clone().or(pod.spec.and_then(|spec| Some(spec.containers.into_iter().next()?.name)));
        let tail_lines = Some(self.tail).filter(|lines| *lines >= 0);
        let wanted =
            LogParams { container, follow: self.follow, previous: self.previous, tail_lines, ..Default::default() };
        pods.log_stream(name, &wanted).await.map_err(explain)
    }
}

pub async fn run(options: Options) -> Result<String> {
    let connection = options.subject.scope.connect().await?;
    let component = options.component.as_deref();
    let status = Status::read(&connection, &options.subject.name).await?;
    let pods = match &options.pod {
        Some(name) => vec![status.pod(component, name)?.2],
        None => status.component(component)?.pods().collect(),
    };
    ensure!(!options.follow || pods.len() <= MAX_FOLLOWED, "at most {MAX_FOLLOWED} pods are followed; give --pod");
    let mut logs = Vec::new();
    let screen = Screen::new();
    for pod in &pods {
        let prefix = if pods.len() > 1 { format!("{} ", style(&pod.name).cyan()) } else { String::new() };
        let read = |(mut log, prefix): (std::pin::Pin<Box<dyn futures::AsyncBufRead>>, String)| async move {
            let mut line = Vec::new();
            let length = log.read_until(b'\n', &mut line).await?;
            let text = format!("{prefix}{}\n", printable(String::from_utf8_lossy(&line).trim_end()));
            anyhow::Ok((length > 0).then_some((text, (log, prefix))))
        };
        match options.open(&connection.api(), &pod.name).await {
            Ok(log) => logs.push(stream::try_unfold((Box::pin(log) as _, prefix), read).boxed_local()),
            Err(error) => screen.notice(&format!("{}: {error:#}", pod.name)),
        }
    }
    ensure!(!logs.is_empty(), "no pod has a log; see `ashlar why {}`", options.subject.name);
    let mut lines = stream::iter(logs).flatten_unordered(if options.follow { MAX_FOLLOWED } else { 1 });
    while let Some(line) = lines.next().await.transpose().context("a log broke off")?
        && print(&line)?
    {}
    Ok(String::new())
}
