//! `ashlar restore`.

mod choice;

use anyhow::{Context, Result, anyhow, ensure};
use ashlar_api::Cluster;
use ashlar_api::backup::Backup;
use ashlar_api::keys::{annotation, label};
use ashlar_api::operations::{DatabaseChoice, OpsRequest, OpsSpec, OpsType, RestoreOps};
use ashlar_client::api_error::explain;
use ashlar_client::connection::{Connection, object_name};
use ashlar_client::screen::Screen;
use ashlar_client::{request, status};
use ashlar_planner::{AnyObject, Choice, Kind, restored_cluster};
use jiff::Timestamp;
use kube::api::Patch;
use serde_json::json;

use super::follow::{Tracker, WaitFlags};
use super::{change, create};
use crate::output::Format;
use crate::target::NamespaceFlags;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["from", "backup", "time"]).multiple(true))]
pub struct Options {
    /// The Cluster to create or, with --in-place or --database, the one to restore into
    #[arg(value_parser = create::new_name)]
    name: String,
    /// Take the newest data of this Cluster, which need not exist any more [default with --in-place or --database: NAME]
    #[arg(long, value_name = "[NAMESPACE/]CLUSTER", value_parser = reference, required_unless_present_any = ["backup", "existing"])]
    from: Option<Reference>,
    /// Restore this backup; a WAL or binlog archive is restored to its end
    #[arg(long, value_name = "[NAMESPACE/]BACKUP", value_parser = reference, conflicts_with = "from")]
    backup: Option<Reference>,
    /// Replace the data of the existing Cluster, and keep its old volumes under other names
    #[arg(long, group = "existing", conflicts_with_all = ["replicas", "no_schedule"], requires = "source")]
    in_place: bool,
    /// Copy only this database into the existing Cluster, which keeps running
    #[arg(long, group = "existing", conflicts_with_all = ["replicas", "no_schedule"])]
    database: Option<String>,
    /// The name that the database gets, which must be free or that of an empty database [default: its own]
    #[arg(long = "as", value_name = "NAME", requires = "database")]
    target_name: Option<String>,
    /// Recover to this point in time, such as 2026-03-01T12:00:00Z; needs a WAL or binlog archive
    #[arg(long, value_parser = point_in_time)]
    time: Option<Timestamp>,
    /// [default: as many as the original had]
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
    replicas: Option<i32>,
    /// Leave out the original's backup schedule, as for a copy that is thrown away
    #[arg(long)]
    no_schedule: bool,
    /// Print the Cluster or, for an existing one, the OpsRequest, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    scope: NamespaceFlags,
}

#[derive(Clone)]
struct Reference {
    namespace: Option<String>,
    name: String,
}

fn reference(text: &str) -> Result<Reference> {
    let (namespace, name) = text.split_once('/').map_or((None, text), |(namespace, name)| (Some(namespace), name));
    Ok(Reference { namespace: namespace.map(object_name).transpose()?, name: object_name(name)? })
}

fn point_in_time(text: &str) -> Result<Timestamp> {
    let time = text.trim().parse().ok();
    time.context("give a time with its zone, such as 2026-03-01T12:00:00Z or '2026-03-01 13:00+01:00'")
}

pub async fn run(options: Options) -> Result<String> {
    let Options { name, time, output, .. } = &options;
    let connection = options.scope.connect().await?;
    let screen = Screen::new();
    let is_new = !options.in_place && options.database.is_none();
    if is_new {
        let existing = connection.api::<Cluster>().get_metadata_opt(name).await.map_err(explain)?;
        ensure!(
            existing.is_none(),
            "{} exists; give another name, or replace its data with --in-place",
            connection.title(name)
        );
    } else {
        connection.cluster(name).await?;
    }
    let given = options.backup.as_ref().or(options.from.as_ref());
    let mut origin = connection.clone();
    origin.namespace = given.and_then(|given| given.namespace.clone()).unwrap_or(origin.namespace);
    let named = match &options.backup {
        Some(Reference { name, .. }) => {
            let found = origin.api::<Backup>().get_opt(name).await.map_err(explain)?;
            Some(found.with_context(|| origin.absence(&origin.key(Kind::Backup, name)))?)
        }
        None => None,
    };
    let from = options.from.as_ref().map_or(name, |from| &from.name);
    let original = named.as_ref().map_or(from.as_str(), |backup| backup.label(label::INSTANCE));
    let listed = origin.list::<Backup>(&status::selector(original)).await?;
    let is_local = origin.namespace == connection.namespace;
    let is_reachable =
        |backup: &&Backup| is_local || !backup.status.as_ref().is_some_and(|status| status.is_snapshot());
    let all = Vec::from_iter(listed.iter().filter(is_reachable));
    let title = origin.title(original);
    let choice = match (&named, *time) {
        (Some(backup), _) => Choice::of(backup, *time),
        (None, Some(time)) => {
            Choice::at(&all, time).with_context(|| format!("{title} has no WAL or binlog archive"))?
        }
        (None, None) => choice::newest(&all, &title)?,
    };
    if let Some(omission) = choice::omitted_components(&choice, &all).filter(|_| is_new) {
        ensure!(
            named.is_some(),
            "{omission}; to accept that, name a backup with --backup, or else write a Cluster that names one for each \
             component in the annotation {}",
            annotation::RESTORE
        );
        screen.notice(&omission);
    }
    screen.notice(&choice::describe(&choice));
    if named.is_none() && time.is_none() {
        choice.caveats(&all).iter().for_each(|caveat| screen.notice(caveat));
    }
    let target_name = options.target_name.clone().unwrap_or_default();
    let restore = RestoreOps {
        backup_name: choice.backup.name().into(),
        backup_namespace: if is_local { String::new() } else { origin.namespace.clone() },
        database: options.database.clone().map(|name| DatabaseChoice { name, target_name }),
        in_place: options.in_place,
        replicas: options.replicas,
        restore_point_in_time: time.map(|time| time.to_string()).or(choice.latest()).unwrap_or_default(),
        volume_restore_policy: "Parallel".into(),
        without_schedule: options.no_schedule,
        ..Default::default()
    };
    let format = if *output == Format::Json { Format::Json } else { Format::Yaml };
    if is_new {
        let cluster = restored_cluster(&choice.recovery_point(&all), &restore, &connection.namespace, name);
        if !options.no_schedule
            && let Ok(cluster) = &cluster
        {
            screen.notice(&describe_schedule(cluster));
        }
        if options.dry_run {
            return format.render(&cluster.map_err(|wait| anyhow!("{wait}"))?, String::new);
        }
    }
    let title = match &options.database {
        Some(database) => format!("Restore the database {database} of {} into {name}", restore.backup_name),
        None => format!("Restore {} {} {name}", restore.backup_name, if is_new { "as" } else { "in place of" }),
    };
    let spec = OpsSpec { r#type: OpsType::Restore, restore: Some(restore), ..Default::default() };
    let request = request::ops_request(&connection.namespace, name, spec)?;
    if options.dry_run {
        return format.render(&request, String::new);
    }
    if !is_local {
        allow(&origin, choice.backup, &connection.namespace, &screen).await?;
    }
    let tracker = Tracker { connection: &connection, cluster: name, wait: &options.wait, screen: &screen };
    change::carry_out(&tracker, &title, std::slice::from_ref(&request)).await?;
    if options.wait.no_wait && *output != Format::Text {
        return output.render(&request, String::new);
    }
    if !is_new && let Ok(ended) = connection.api::<OpsRequest>().get(request.name()).await {
        let conditions = ended.status.into_iter().flat_map(|status| status.conditions);
        conditions.filter(|condition| condition.type_ == "Notice").for_each(|notice| screen.notice(&notice.message));
    }
    tracker.outcome(*output).await
}

/// Lets a namespace restore from the Backup. Only a user who may change the Backup can do that.
async fn allow(origin: &Connection, backup: &Backup, namespace: &str, screen: &Screen) -> Result<()> {
    let key = annotation::ALLOWED_NAMESPACES;
    let listed = backup.annotation(key).unwrap_or_default().split(',').map(str::trim);
    let mut allowed = Vec::from_iter(listed.filter(|name| !name.is_empty()));
    if allowed.iter().any(|name| ["*", namespace].contains(name)) {
        return Ok(());
    }
    allowed.push(namespace);
    let patch = Patch::Merge(json!({"metadata": {"annotations": {key: allowed.join(",")}}}));
    let patched = origin.api::<Backup>().patch(backup.name(), &Default::default(), &patch).await.map_err(explain);
    patched.with_context(|| format!("cannot add {namespace} to the annotation {key} of {}", backup.key()))?;
    screen.notice(&format!("the namespace {namespace} may now read {}; its annotation {key} says so", backup.key()));
    Ok(())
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
