//! The commands that are an OpsRequest.

use anyhow::{Result, ensure};
use ashlar_api::{Reason, backup::BackupRepo, operations::OpsRequest};
use ashlar_client::connection::{Connection, object_name};
use ashlar_client::plan::live::forecast_requests;
use ashlar_client::request::submission::{Basis, submit};
use ashlar_client::request::{Change, Errand, Wish};
use ashlar_client::screen::Screen;
use ashlar_client::status::Status;
use ashlar_planner::{AnyObject, Kind};
use clap::value_parser;
use kube::Api;

use super::amounts::AmountFlags;
use super::catalog::Catalog;
use super::confirm;
use super::follow::{Follower, Goal, Patience};
use crate::output::{Answer, Format};
use crate::target::Subject;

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
        /// NAME=VALUE sets one, and NAME- takes it back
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
    patience: Patience,
    #[command(flatten)]
    subject: Subject,
}

fn setting(text: &str) -> Result<(String, Option<String>), String> {
    let set = text.split_once('=').map(|(name, value)| (name.trim(), Some(value.trim().into())));
    let found = set.or(text.strip_suffix('-').map(|name| (name, None))).filter(|(name, _)| !name.is_empty());
    found.map(|(name, value)| (name.into(), value)).ok_or_else(|| "give NAME=VALUE, or NAME- to take it back".into())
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
    let connection = common.subject.place.connect().await?;
    let name = &common.subject.name;
    let status = Status::read(&connection, name).await?;
    let mut wish = Wish { member: common.component, change };
    match &mut wish.change {
        Change::Upgrade { version } => {
            *version = resolve(&connection, &status, wish.member.as_deref(), version).await?
        }
        Change::Backup { .. } => require_repository(&connection).await?,
        _ => {}
    }
    let mut errand = wish.errand(&status)?;
    errand.requests.iter_mut().for_each(|request| request.spec.force = common.force);
    if common.dry_run && common.output == Format::Text {
        let forecast = forecast_requests(&connection, name, &errand.requests).await?;
        return Ok(Answer::new(format!("{}:\n{}", errand.title, forecast.describe()), !forecast.is_refused()));
    } else if common.dry_run {
        let list = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": errand.requests});
        return Ok(Answer::new(common.output.render(&list, String::new)?, true));
    }
    let basis = Basis::of(&status);
    let screen = Screen::new();
    if let Some(question) = question(&connection, &status, &errand, &screen).await {
        confirm::ask(&connection, name, &question, common.yes)?;
        if !common.yes {
            basis.confirm(&connection).await?;
        }
    }
    basis.bind(&mut errand.requests);
    tokio::time::sleep(basis.delay()).await;
    let follower = Follower { connection: &connection, cluster: name, patience: &common.patience, screen: &screen };
    carry_out(&follower, &errand.title, &errand.requests).await?;
    Ok(Answer::new(follower.outcome(common.output).await?, true))
}

/// What the user must agree to. A plan takes time and wide rights, so one is made only where the spec may not tell.
async fn question(connection: &Connection, status: &Status, errand: &Errand, screen: &Screen) -> Option<String> {
    let mut conditions = status.cluster.status.iter().flat_map(|it| &it.conditions);
    let is_misconfigured = conditions.any(|it| it.type_ == "Misconfigured");
    let is_plain =
        errand.loss(None).is_none() && status.queue.is_empty() && status.why.waits.is_empty() && !is_misconfigured;
    let forecast = match is_plain {
        true => None,
        false => forecast_requests(connection, &status.summary.name, &errand.requests).await.ok(),
    };
    forecast.iter().flat_map(|it| it.delays()).for_each(|line| screen.notice(&line));
    let held = forecast.iter().flat_map(|it| &it.waits).find(|wait| wait.reason == Reason::LastCopy);
    let held = held.map(|wait| format!("this would wait for {}", wait.to_string().trim_end_matches('.')));
    let all = Vec::from_iter(errand.loss(forecast.as_ref()).into_iter().chain(held));
    (!all.is_empty()).then(|| all.join("; "))
}

pub async fn carry_out(follower: &Follower<'_>, title: &str, requests: &[OpsRequest]) -> Result<()> {
    let connection = follower.connection;
    for request in requests {
        submit(connection, request).await?;
        follower.screen.step(&format!("{title} (ops/{} in the context {})", request.name(), connection.context));
        follower.follow(&connection.key(Kind::OpsRequest, request.name()), Goal::Done).await?;
    }
    Ok(())
}

async fn resolve(connection: &Connection, status: &Status, member: Option<&str>, typed: &str) -> Result<String> {
    let member = status.member(member)?;
    let catalog = Catalog::read(&connection.client).await?;
    let series = member.version.split('.').next().unwrap_or_default();
    // The operator knows the versions of other definitions too, and says which of them it can go to.
    Ok(catalog.version(&member.definition, if typed.is_empty() { series } else { typed }).unwrap_or(typed.into()))
}

/// A Backup would wait for one, and this command with it.
async fn require_repository(connection: &Connection) -> Result<()> {
    let found = Api::<BackupRepo>::all(connection.client.clone()).list_metadata(&Default::default()).await;
    let remedy =
        if connection.image_builder().is_some() { "`ashlar sandbox s3` makes one" } else { "see docs/repositories.md" };
    ensure!(!found.is_ok_and(|all| all.items.is_empty()), "there is no BackupRepo for backups to go to; {remedy}");
    Ok(())
}
