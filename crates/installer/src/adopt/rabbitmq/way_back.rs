//! The steps of the way back.

use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_api::keys::finalizer;
use ashlar_client::screen::Screen;
use ashlar_client::text::count;
use ashlar_planner::{AnyObject, Key};
use kube::Client;

use super::broker::Broker;
use super::cluster_operator::{ClusterOperator, NAME};
use super::own_operator::OwnOperator;
use super::report::{Direction, Report};
use super::{crd, guard, handback, obstacles, writes};
use crate::settings::Settings;

const UNFINISHED: &str = "the way back is not finished; the brokers go on running, and this command can be repeated";

/// Gives all RabbitmqClusters to the cluster operator, and starts it. Ashlar stays installed.
pub async fn give_back(client: &Client, settings: &Settings, dry_run: bool, screen: &Screen) -> Result<Report> {
    let own = OwnOperator::find(client, &settings.namespace).await?;
    let mut theirs = ClusterOperator::find(client, &settings.namespace).await?;
    let brokers = touched_brokers(client).await?;
    let mut report = assess(&theirs, &brokers, &settings.namespace);
    if dry_run || !report.obstacles.is_empty() {
        return Ok(report);
    }
    if theirs.saved.is_some() || !brokers.is_empty() {
        let outcome = carry_out(client, own.as_ref(), &mut theirs, settings.timeout, screen).await;
        outcome.context(UNFINISHED)?;
    }
    report.done = true;
    Ok(report)
}

/// The brokers that Ashlar runs, or that an interrupted command has left between the operators.
async fn touched_brokers(client: &Client) -> Result<Vec<Broker>> {
    let mut brokers = Broker::all(client).await?;
    brokers.retain(|broker| {
        broker.has_own_cluster() || broker.has_finalizer(finalizer::RABBITMQ_CLUSTER) || broker.before.is_some()
    });
    Ok(brokers)
}

fn assess(theirs: &ClusterOperator, brokers: &[Broker], own_namespace: &str) -> Report {
    let mut report = Report::new(Direction::Back);
    if !brokers.is_empty() || theirs.saved.is_some() {
        report.obstacles = theirs.obstacles();
    }
    if theirs.crd.is_none() && theirs.saved.as_ref().is_none_or(|saved| saved.crd.is_none()) {
        report.obstacles.push(format!(
            "the namespace {own_namespace} has no record of {NAME}. Delete the ValidatingAdmissionPolicy \
             ashlar-rabbitmq if it exists, and install that operator with its CRD."
        ));
    } else if theirs.deployments.is_empty() && !brokers.is_empty() {
        report.obstacles.push(format!("{NAME} is not installed. Install it; its CRD and webhooks may be refused."));
    }
    for broker in brokers {
        // With a StatefulSet, it has not left the cluster operator yet, or has almost returned.
        if broker.stateful_set.is_some() {
            report.add(broker, Vec::new(), Vec::new());
        } else {
            report.add(broker, obstacles::to_handback(broker), notes(broker));
        }
    }
    report
}

fn notes(broker: &Broker) -> Vec<String> {
    let mut notes = Vec::new();
    let restarted = Vec::from_iter(broker.pods_with_agent().map(|pod| pod.name()));
    if broker.unchanged_before().is_none() {
        notes.push(
            "the cluster operator has not seen its spec, so it may restart all pods one by one, and it enables all \
             stable feature flags"
                .into(),
        );
    } else if !restarted.is_empty() {
        notes.push(format!("the pods that Ashlar has made are restarted one by one: {}", restarted.join(", ")));
    }
    if let Ok(spec) = &broker.spec {
        notes.extend(spec.backup.is_some().then(|| "spec.backup is dropped, and its schedule ends".into()));
        notes.extend(spec.image.is_empty().then(|| "spec.image is set to the image that it runs".into()));
    }
    notes
}

async fn carry_out(
    client: &Client,
    own: Option<&OwnOperator>,
    theirs: &mut ClusterOperator,
    limit: Duration,
    screen: &Screen,
) -> Result<()> {
    // If it ran meanwhile, it would make a StatefulSet of its own, and restart the pods.
    screen.step(&format!("Making sure that {NAME} is stopped, and putting its CRD back"));
    theirs.put_aside(client, limit).await?;
    guard::remove(client, limit).await?;
    if let Some(saved) = theirs.saved.as_ref().and_then(|saved| saved.crd.as_ref()).filter(|_| theirs.crd.is_none()) {
        crd::restore(client, saved, limit).await?;
    }

    // From here on Ashlar takes up no new broker.
    let brokers = touched_brokers(client).await?;
    screen.step(&format!("Handing back {}", count(brokers.len(), "RabbitmqCluster")));
    let keys = Vec::from_iter(brokers.iter().map(|broker| broker.key.clone()));
    for broker in brokers {
        let key = broker.key.clone();
        handback::withdraw(client, &broker).await?;
        if broker.has_own_cluster() && own.is_some_and(|own| own.is_available && own.obstacle_for(&key).is_none()) {
            handback::await_standstill(client, &broker, limit).await?;
        }
        handback::carry_out(client, broker, limit).await.with_context(|| format!("cannot hand back {key}"))?;
    }
    screen.step(&format!("Starting {NAME}, and waiting until it has each RabbitmqCluster"));
    theirs.put_back(client).await?;
    await_return(client, &keys, limit).await
}

/// Does not wait for the restarts, which can take as long as the queues need.
async fn await_return(client: &Client, keys: &[Key], limit: Duration) -> Result<()> {
    let is_back = |broker: &Broker| {
        let has_report = broker.object.data["status"]["conditions"][0].is_object();
        has_report && broker.stateful_set.is_some() && broker.pods.iter().all(|pod| pod.controller().is_some())
    };
    writes::until(limit, &format!("{NAME} has not taken up every RabbitmqCluster; see its log"), async || {
        Ok(Broker::all(client).await?.iter().filter(|broker| keys.contains(&broker.key)).all(is_back))
    })
    .await
}
