//! The commands that change a Cluster by creating OpsRequests.

use anyhow::{Context, Result, ensure};
use ashlar_api::{Reason, backup::BackupRepo, operations::OpsRequest};
use ashlar_client::connection::{Connection, object_name};
use ashlar_client::plan::live::forecast_requests;
use ashlar_client::request::submission::{Baseline, submit};
use ashlar_client::request::{Change, ChangeRequest, RequestBatch};
use ashlar_client::screen::Screen;
use ashlar_client::status::Status;
use ashlar_planner::{AnyObject, Kind};
use clap::value_parser;
use kube::Api;

use super::amounts::AmountFlags;
use super::catalog::Catalog;
use super::confirm;
use super::follow::{Goal, Tracker, WaitFlags};
use crate::output::{Answer, Format};
use crate::target::ClusterArgs;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Change the number of replicas or shards, or the CPU, memory or storage of each
    #[command(group = clap::ArgGroup::new("size").required(true).multiple(true).args(["replicas", "shards", "cpu", "memory", "storage"]))]
    Scale {
        #[arg(long, value_parser = value_parser!(i32).range(0..))]
        replicas: Option<i32>,
        #[arg(long, value_parser = value_parser!(i32).range(1..))]
        shards: Option<i32>,
        #[command(flatten)]
        amounts: AmountFlags,
        #[command(flatten)]
        common: Common,
    },
    /// Replace the pods one at a time, the primary last
    Restart(Common),
    /// Remove the pods, and keep the volumes
    Stop(Common),
    /// Undo `stop`
    Start(Common),
    /// Make a replica the primary
    Switchover {
        /// A pod's name or number [default: the engine chooses]
        #[arg(long, value_name = "POD")]
        to: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Move to another version of the engine
    Upgrade {
        /// A version, or a series such as 16 [default: the newest of the present major version]
        #[arg(long)]
        version: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Change the engine's settings
    Configure {
        #[command(flatten)]
        common: Common,
        /// NAME=VALUE sets one, and NAME- resets it to its default
        #[arg(required = true, value_name = "SETTING", value_parser = setting, help_heading = None)]
        values: Vec<(String, Option<String>)>,
    },
    /// Take a backup now
    Backup {
        /// [default: the Cluster's name and the time]
        #[arg(long = "name", value_name = "BACKUP", value_parser = object_name)]
        backup: Option<String>,
        /// [default: the Cluster's, or its engine's first]
        #[arg(long)]
        method: Option<String>,
        /// Delete it after this long, such as 7d [default: never]
        #[arg(long, value_name = "PERIOD")]
        retention: Option<String>,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
pub struct Common {
    /// A component or sharding [default: all for restart, stop and start; otherwise the one with the primary]
    #[arg(long, value_name = "NAME")]
    component: Option<String>,
    /// Say what it would do, and change nothing; with -o, print the OpsRequests
    #[arg(long)]
    dry_run: bool,
    /// Do not wait for other requests, or for the Cluster to be running
    #[arg(long)]
    force: bool,
    /// Do not ask before data is destroyed
    #[arg(short, long)]
    yes: bool,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    subject: ClusterArgs,
}

fn setting(text: &str) -> Result<(String, Option<String>)> {
    let set = text.split_once('=').map(|(name, value)| (name.trim(), Some(value.trim().into())));
    let found = set.or(text.strip_suffix('-').map(|name| (name, None))).filter(|(name, _)| !name.is_empty());
    found.map(|(name, value)| (name.into(), value)).context("give NAME=VALUE, or NAME- to take it back")
}

pub async fn run(command: Command) -> Result<Answer> {
    let (common, change) = match command {
        Command::Scale { replicas, shards, amounts, common } => {
            (common, Change::Scale { replicas, shards, amounts: amounts.amounts() })
        }
        Command::Restart(common) => (common, Change::Restart),
        Command::Stop(common) => (common, Change::Stop),
        Command::Start(common) => (common, Change::Start),
        Command::Switchover { to, common } => (common, Change::Switchover { to }),
        Command::Upgrade { version, common } => (common, Change::Upgrade { version: version.unwrap_or_default() }),
        Command::Configure { values, common } => (common, Change::Configure { values }),
        Command::Backup { backup, method, retention, common } => {
            (common, Change::Backup { name: backup, method, retention })
        }
    };
    let connection = common.subject.scope.connect().await?;
    let name = &common.subject.name;
    let status = Status::read(&connection, name).await?;
    let mut request = ChangeRequest { component: common.component, change };
    match &mut request.change {
        Change::Upgrade { version } => {
            *version = resolve_version(&connection, &status, request.component.as_deref(), version).await?
        }
        Change::Backup { .. } => require_repository(&connection).await?,
        _ => {}
    }
    let mut batch = request.prepare(&status)?;
    for request in &mut batch.requests {
        request.spec.force = common.force;
    }
    if common.dry_run && common.output == Format::Text {
        let forecast = forecast_requests(&connection, name, &batch.requests).await?;
        return Ok(Answer::new(format!("{}:\n{}", batch.title, forecast.describe()), !forecast.is_refused()));
    } else if common.dry_run {
        let list = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": batch.requests});
        return Ok(Answer::new(common.output.render(&list, String::new)?, true));
    }
    let baseline = Baseline::of(&status);
    let screen = Screen::new();
    if let Some(question) = question(&connection, &status, &batch, &screen).await {
        confirm::ask(&connection, name, &question, common.yes)?;
        if !common.yes {
            baseline.confirm(&connection).await?;
        }
    }
    baseline.bind(&mut batch.requests);
    tokio::time::sleep(baseline.delay()).await;
    let tracker = Tracker { connection: &connection, cluster: name, wait: &common.wait, screen: &screen };
    carry_out(&tracker, &batch.title, &batch.requests).await?;
    Ok(Answer::new(tracker.outcome(common.output).await?, true))
}

/// What the user must confirm, if anything. A forecast takes time and needs wide permissions, so one is made only if
/// the spec alone may not tell.
async fn question(connection: &Connection, status: &Status, batch: &RequestBatch, screen: &Screen) -> Option<String> {
    let mut conditions = status.cluster.status.iter().flat_map(|status| &status.conditions);
    let is_misconfigured = conditions.any(|condition| condition.type_ == "Misconfigured");
    let needs_forecast =
        batch.loss(None).is_some() || !status.queue.is_empty() || !status.why.waits.is_empty() || is_misconfigured;
    let forecast = if needs_forecast {
        forecast_requests(connection, &status.summary.name, &batch.requests).await.ok()
    } else {
        None
    };
    let mut warnings = Vec::from_iter(batch.loss(forecast.as_ref()));
    if let Some(forecast) = &forecast {
        forecast.delays().for_each(|line| screen.notice(&line));
        if let Some(wait) = forecast.waits.iter().find(|wait| wait.reason == Reason::LastCopy) {
            warnings.push(format!("this would wait for {}", wait.to_string().trim_end_matches('.')));
        }
    }
    (!warnings.is_empty()).then(|| warnings.join("; "))
}

/// Creates each request, and follows it to its end before the next.
pub async fn carry_out(tracker: &Tracker<'_>, title: &str, requests: &[OpsRequest]) -> Result<()> {
    let connection = tracker.connection;
    for request in requests {
        submit(connection, request).await?;
        tracker.screen.step(&format!("{title} (ops/{} in the context {})", request.name(), connection.context));
        tracker.follow(&connection.key(Kind::OpsRequest, request.name()), Goal::Done).await?;
    }
    Ok(())
}

/// The newest version of the series that the user typed, or of the current major version if they typed none.
async fn resolve_version(
    connection: &Connection,
    status: &Status,
    component: Option<&str>,
    typed: &str,
) -> Result<String> {
    let component = status.component(component)?;
    let catalog = Catalog::read(&connection.client).await?;
    let series = component.version.split('.').next().unwrap_or_default();
    // An unknown version is passed on. It may be another definition's, and the operator decides whether it is allowed.
    Ok(catalog.version(&component.definition, if typed.is_empty() { series } else { typed }).unwrap_or(typed.into()))
}

/// Without a BackupRepo, the Backup and this command would wait until one is created.
async fn require_repository(connection: &Connection) -> Result<()> {
    let found = Api::<BackupRepo>::all(connection.client.clone()).list_metadata(&Default::default()).await;
    let remedy =
        if connection.image_builder().is_some() { "`ashlar sandbox s3` makes one" } else { "see docs/repositories.md" };
    ensure!(!found.is_ok_and(|all| all.items.is_empty()), "there is no BackupRepo for backups to go to; {remedy}");
    Ok(())
}
