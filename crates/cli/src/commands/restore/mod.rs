//! `ashlar restore`.

mod choice;

use anyhow::{Context, Result, anyhow, ensure};
use ashlar_api::Cluster;
use ashlar_api::backup::Backup;
use ashlar_api::keys::{annotation, label};
use ashlar_api::operations::{OpsSpec, OpsType, RestoreOps};
use ashlar_client::api_error::explain;
use ashlar_client::connection::object_name;
use ashlar_client::screen::Screen;
use ashlar_client::{request, status};
use ashlar_planner::{AnyObject, Kind, restored_cluster};
use jiff::Timestamp;

use self::choice::Choice;
use super::follow::{Tracker, WaitFlags};
use super::{change, create};
use crate::output::Format;
use crate::target::NamespaceFlags;

#[derive(clap::Args)]
pub struct Options {
    /// The Cluster to create
    #[arg(value_parser = create::new_name)]
    name: String,
    /// Take the newest data of this Cluster, which need not exist any more
    #[arg(long, value_name = "CLUSTER", value_parser = object_name, required_unless_present = "backup")]
    from: Option<String>,
    /// Restore this backup; a WAL or binlog archive is restored to its end
    #[arg(long, value_parser = object_name, conflicts_with = "from")]
    backup: Option<String>,
    /// Recover to this point in time, such as 2026-03-01T12:00:00Z; needs a WAL or binlog archive
    #[arg(long, value_parser = point_in_time)]
    time: Option<Timestamp>,
    /// [default: as many as the original had]
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
    replicas: Option<i32>,
    /// Leave out the original's backup schedule, as for a copy that is thrown away
    #[arg(long)]
    no_schedule: bool,
    /// Print the Cluster, and create nothing
    #[arg(long)]
    dry_run: bool,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    scope: NamespaceFlags,
}

fn point_in_time(text: &str) -> Result<Timestamp> {
    let time = text.trim().parse().ok();
    time.context("give a time with its zone, such as 2026-03-01T12:00:00Z or '2026-03-01 13:00+01:00'")
}

pub async fn run(options: Options) -> Result<String> {
    let Options { name, from, backup, time, replicas, no_schedule, dry_run, output, wait, scope } = options;
    let connection = scope.connect().await?;
    let screen = Screen::new();
    let existing = connection.api::<Cluster>().get_metadata_opt(&name).await.map_err(explain)?;
    ensure!(
        existing.is_none(),
        "{} exists, and only a new one is restored; give another name",
        connection.title(&name)
    );
    let named = match &backup {
        Some(name) => {
            let found = connection.api::<Backup>().get_opt(name).await.map_err(explain)?;
            Some(found.with_context(|| connection.absence(&connection.key(Kind::Backup, name)))?)
        }
        None => None,
    };
    let original = named.as_ref().map_or(from.as_deref().unwrap_or_default(), |backup| backup.label(label::INSTANCE));
    let all = connection.list::<Backup>(&status::selector(original)).await?;
    let title = connection.title(original);
    let choice = match (&named, time) {
        (Some(backup), _) => Choice::of(backup, time),
        (None, Some(time)) => {
            choice::at(&all, time).with_context(|| format!("{title} has no WAL or binlog archive"))?
        }
        (None, None) => choice::newest(&all, &title)?,
    };
    if let Some(omission) = choice.omitted_components(&all) {
        ensure!(
            backup.is_some(),
            "{omission}; to accept that, name a backup with --backup, or else write a Cluster that names one for each \
             component in the annotation {}",
            annotation::RESTORE
        );
        screen.notice(&omission);
    }
    screen.notice(&choice.describe());
    if backup.is_none() && time.is_none() {
        choice.caveats(&all).iter().for_each(|caveat| screen.notice(caveat));
    }
    let restore = RestoreOps {
        backup_name: choice.backup.name().into(),
        replicas,
        restore_point_in_time: time.map(|time| time.to_string()).or(choice.latest()).unwrap_or_default(),
        volume_restore_policy: "Parallel".into(),
        without_schedule: no_schedule,
        ..Default::default()
    };
    let cluster = restored_cluster(&choice.recovery_point(&all), &restore, &connection.namespace, &name);
    if !no_schedule && let Ok(cluster) = &cluster {
        screen.notice(&describe_schedule(cluster));
    }
    if dry_run {
        let cluster = cluster.map_err(|wait| anyhow!("{wait}"))?;
        return if output == Format::Json { Format::Json } else { Format::Yaml }.render(&cluster, String::new);
    }
    let title = format!("Restore {} as {name}", restore.backup_name);
    let spec = OpsSpec { r#type: OpsType::Restore, restore: Some(restore), ..Default::default() };
    let request = request::ops_request(&connection.namespace, &name, spec)?;
    let tracker = Tracker { connection: &connection, cluster: &name, wait: &wait, screen: &screen };
    change::carry_out(&tracker, &title, std::slice::from_ref(&request)).await?;
    if wait.no_wait && output != Format::Text {
        return output.render(&request, String::new);
    }
    tracker.outcome(output).await
}

/// The restored Cluster keeps the schedule by default, and the user is told. It may be a replacement or a throwaway
/// copy, and only a replacement without backups can lose data.
fn describe_schedule(cluster: &Cluster) -> String {
    let name = cluster.name();
    match &cluster.spec.backup {
        Some(backup) if backup.enabled || backup.pitr_enabled || backup.incremental_backup_enabled => format!(
            "{name} gets the original's backup schedule, and its backups outlive it; --no-schedule leaves that out"
        ),
        _ => format!("{name} has no backup schedule; set its spec.backup if it is to stay"),
    }
}
