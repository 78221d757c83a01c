//! `ashlar delete`.

use anyhow::{Result, bail, ensure};
use ashlar_api::{Cluster, Retention, TerminationPolicy};
use ashlar_client::api_error::explain;
use ashlar_client::screen::Screen;
use ashlar_client::status;
use ashlar_planner::Kind;
use kube::api::{DeleteParams, Preconditions};

use super::confirm;
use super::follow::{Goal, Tracker, WaitFlags};
use crate::target::ClusterArgs;

#[derive(clap::Args)]
pub struct Options {
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    subject: ClusterArgs,
}

fn loss(cluster: &Cluster) -> &'static str {
    let is_retained = status::all_settings(cluster).all(|(_, settings)| {
        !settings.volume_claim_templates.is_empty() && settings.retention().when_deleted == Some(Retention::Retain)
    });
    if cluster.spec.termination_policy == TerminationPolicy::WipeOut {
        "this deletes it with all its data, and its backups too"
    } else if is_retained {
        "this deletes it; its volumes and backups stay"
    } else {
        "this deletes it with its data; its backups stay"
    }
}

pub async fn run(Options { yes, wait, subject }: Options) -> Result<String> {
    let connection = subject.scope.connect().await?;
    let name = &subject.name;
    let cluster = connection.cluster(name).await?;
    let title = connection.title(name);
    if let Some(owner) = ashlar_planner::rabbitmq_cluster_of(&cluster) {
        bail!(
            "{title} belongs to a RabbitmqCluster; run `kubectl delete rabbitmqcluster -n {} {name}`",
            owner.namespace
        );
    }
    ensure!(
        cluster.spec.termination_policy != TerminationPolicy::DoNotTerminate,
        "{title} is protected; set its terminationPolicy to Delete first"
    );
    confirm::ask(&connection, name, loss(&cluster), yes)?;
    // The Cluster may have been edited while the user was answering.
    let now = connection.cluster(name).await?;
    ensure!(now.metadata.generation == cluster.metadata.generation, "it has changed meanwhile, so nothing was deleted");
    let same =
        DeleteParams::default().preconditions(Preconditions { uid: cluster.metadata.uid, resource_version: None });
    connection.api::<Cluster>().delete(name, &same).await.map_err(explain)?;
    let screen = Screen::new();
    screen.step(&format!("Deleting {title}"));
    let tracker = Tracker { connection: &connection, cluster: name, wait: &wait, screen: &screen };
    tracker.follow(&connection.key(Kind::Cluster, name), Goal::Gone).await?;
    Ok(format!("{title} is {}deleted.\n", if wait.no_wait { "being " } else { "" }))
}
