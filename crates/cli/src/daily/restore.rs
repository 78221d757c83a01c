//! `ashlar restore`.

use anyhow::{Context, Result, ensure};
use ashlar_api::backup::BackupPhase;
use ashlar_api::operations::{OpsSpec, OpsType, RestoreOps};
use jiff::Timestamp;

use super::follow::{Follower, Patience};
use super::{change, create, wish};
use crate::apply::explain;
use crate::output::Format;
use crate::screen::Screen;
use crate::target::{Connection, Place, object_name};
use crate::view::{self, history};

#[derive(clap::Args)]
pub struct Options {
    /// The Cluster to create
    #[arg(value_parser = create::new_name)]
    name: String,
    /// Take the newest backup of this Cluster, which need not exist any more
    #[arg(long, value_name = "CLUSTER", value_parser = object_name, required_unless_present = "backup")]
    from: Option<String>,
    /// Take this backup
    #[arg(long, value_parser = object_name, conflicts_with = "from")]
    backup: Option<String>,
    /// Restore to this moment, such as 2026-03-01T12:00:00Z; needs an archive of the log
    #[arg(long, value_parser = moment)]
    time: Option<Timestamp>,
    /// Print the OpsRequest, and create nothing
    #[arg(long)]
    dry_run: bool,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    patience: Patience,
    #[command(flatten)]
    place: Place,
}

fn moment(text: &str) -> Result<Timestamp, String> {
    text.trim()
        .parse()
        .map_err(|_| "give a time with its zone, such as 2026-03-01T12:00:00Z or '2026-03-01 13:00+01:00'".into())
}

pub async fn run(Options { name, from, backup, time, dry_run, output, patience, place }: Options) -> Result<String> {
    let (connection, screen) = (place.connect().await?, Screen::new());
    let existing = connection.api::<ashlar_api::Cluster>().get_metadata_opt(&name).await.map_err(explain)?;
    ensure!(
        existing.is_none(),
        "{} exists, and only a new one is restored; give another name",
        connection.title(&name)
    );
    let backup_name = match backup {
        Some(name) => name,
        None => choose(&connection, &from.unwrap_or_default(), time).await?,
    };
    let title = format!("Restore {backup_name} as {name}");
    let restore_point_in_time = time.map(|time| time.to_string()).unwrap_or_default();
    let restore = RestoreOps {
        backup_name,
        restore_point_in_time,
        volume_restore_policy: "Parallel".into(),
        ..Default::default()
    };
    let spec = OpsSpec { r#type: OpsType::Restore, restore: Some(restore), ..Default::default() };
    let request = wish::request(&connection.namespace, &name, spec)?;
    if dry_run {
        return if output == Format::Json { Format::Json } else { Format::Yaml }.render(&request, String::new);
    }
    let follower = Follower { connection: &connection, cluster: &name, patience: &patience, screen: &screen };
    change::carry_out(&follower, &title, std::slice::from_ref(&request)).await?;
    if patience.no_wait && output != Format::Text {
        return output.render(&request, String::new);
    }
    follower.outcome(output).await
}

async fn choose(connection: &Connection, cluster: &str, time: Option<Timestamp>) -> Result<String> {
    let all = history::backups(&connection.list(&view::selector(cluster)).await?);
    let (mut logs, mut full) = (all.iter().filter(|it| it.is_continuous), all.iter().filter(|it| !it.is_continuous));
    let covers = |log: &&history::Copy, time| log.recovery_windows.iter().any(|it| (it.start..=it.end).contains(&time));
    let (found, lack) = match time {
        // The operator waits for a moment that has just passed, and names the windows if it is outside them.
        Some(time) => (logs.clone().find(|log| covers(log, time)).or(logs.next()), "archive of its log"),
        None => (full.find(|backup| backup.phase == BackupPhase::Completed), "completed backup"),
    };
    Ok(found.with_context(|| format!("{} has no {lack}", connection.title(cluster)))?.name.clone())
}
