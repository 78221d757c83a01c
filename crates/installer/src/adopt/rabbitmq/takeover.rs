//! The steps of a takeover.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Context, Result};
use ashlar_client::apply::Applied;
use ashlar_client::screen::Screen;
use ashlar_client::stored;
use ashlar_client::text::count;
use ashlar_client::wait::Waiter;
use ashlar_planner::{AnyObject, Key, Kind};
use kube::Client;
use kube::api::GroupVersionKind;

use super::broker::{Broker, Stage};
use super::cluster_operator::{self, ClusterOperator};
use super::own_operator::OwnOperator;
use super::report::{Direction, Report};
use super::{crd, guard, handover, obstacles, rehearsal};
use crate::adopt::deployments::{self, namespace_of};
use crate::adopt::effects::Effect;
use crate::installation::{Installation, Purpose};
use crate::settings::Settings;

const UNFINISHED: &str = "the takeover is not finished; the brokers go on running, and this command can be repeated";

struct Assessment {
    report: Report,
    /// The brokers that can be handed over now.
    brokers: Vec<Broker>,
    can_proceed: bool,
}

/// Takes over all RabbitmqClusters. Ashlar is installed first if it is missing, or if `settings` has an image or values.
pub async fn take_over(client: &Client, settings: &Settings, dry_run: bool, screen: &Screen) -> Result<Report> {
    let installed = OwnOperator::find(client, &settings.namespace).await?;
    let (own, installation) = match installed.filter(|_| settings.image.is_none() && settings.overrides.is_none()) {
        Some(own) => (own, None),
        None => {
            // A dry run starts no operator, so any image name will do.
            let image = settings.image.clone().or(dry_run.then(|| "ashlar".into()));
            let settings = Settings { image, ..settings.clone() };
            let installation = Installation::prepare(client, &settings, Purpose::AdoptBrokers, screen).await?;
            (OwnOperator::of(&installation)?, Some(installation))
        }
    };
    let mut theirs = ClusterOperator::find(client, &settings.namespace).await?;
    let mut first = assess(client, &own, &theirs).await?;
    if dry_run || !first.can_proceed {
        if theirs.saved.is_some() && theirs.crd.is_some() {
            let name = cluster_operator::NAME;
            first.report.notes.push(format!("an interrupted run has stopped {name}. --undo starts it again."));
        }
        return Ok(first.report);
    }

    if let Some(mut installation) = installation {
        installation.check().await?;
        screen.step("Installing Ashlar");
        installation.apply_crds().await?;
        installation.apply_rest().await?;
    }
    if theirs.crd.is_none() && theirs.deployments.is_empty() && first.brokers.is_empty() {
        first.report.done = true;
        return Ok(first.report);
    }
    screen.step(&format!("Stopping {}", cluster_operator::NAME));
    // It may have started new work since the first assessment.
    let second = async {
        theirs.put_aside(client, settings.timeout).await?;
        assess(client, &own, &theirs).await
    };
    let second = second.await;
    if theirs.crd.is_some() && !second.as_ref().is_ok_and(|second| second.can_proceed) {
        theirs.put_back(client).await?;
    }
    let Assessment { mut report, brokers, can_proceed } = second?;
    if can_proceed {
        hand_over(client, &theirs, brokers, settings, screen).await.context(UNFINISHED)?;
        report.done = true;
    }
    Ok(report)
}

async fn assess(client: &Client, own: &OwnOperator, theirs: &ClusterOperator) -> Result<Assessment> {
    let mut report = Report::new(Direction::ToAshlar);
    report.obstacles = own.obstacle().into_iter().chain(theirs.obstacles()).collect();
    let are_operators_ready = report.obstacles.is_empty();
    let mut surroundings = BTreeMap::new();
    let mut brokers = Vec::new();
    for broker in Broker::all(client).await?.into_iter().filter(|broker| broker.stage() != Stage::Ours) {
        let mut obstacles = Vec::from_iter(own.obstacle_for(&broker.key));
        let mut notes = notes(&broker, theirs);
        if broker.stage() == Stage::Theirs {
            obstacles.extend(obstacles::to_takeover(&broker, theirs.crd.is_some()));
        } else {
            // Nothing repairs this broker while it waits, so only a change that cannot be undone holds it up.
            obstacles.extend(obstacles::other_image(&broker));
        }
        if broker.stage() == Stage::Theirs && obstacles.is_empty() {
            let surroundings = match surroundings.entry(broker.key.namespace.clone()) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(rehearsal::surroundings(client, &broker.key.namespace).await?),
            };
            for effect in rehearsal::run(&broker, surroundings, own.cluster_domain())? {
                match effect {
                    Effect::Harm(line) => obstacles.push(line),
                    Effect::Change(line) => notes.push(line),
                }
            }
        }
        let is_clear = obstacles.is_empty();
        report.add(&broker, obstacles, notes);
        brokers.extend(is_clear.then_some(broker));
    }
    // Once the CRD is Ashlar's, the cluster operator serves no broker, and so one broker need not wait for another.
    let is_committed = theirs.crd.is_none() && !brokers.is_empty();
    let can_proceed = are_operators_ready && (report.obstacles.is_empty() || is_committed);
    Ok(Assessment { report, brokers, can_proceed })
}

fn notes(broker: &Broker, theirs: &ClusterOperator) -> Vec<String> {
    let mut notes = Vec::new();
    if broker.stage() == Stage::New {
        notes.push("no operator has run it yet, and Ashlar will start it".into());
    }
    if theirs.deployments.iter().any(|deployment| namespace_of(deployment) == broker.key.namespace) {
        notes.push("it is in the cluster operator's namespace, so keep that namespace when you uninstall it".into());
    }
    for (name, value) in handover::labels(broker, Kind::Pod) {
        if broker.pods.iter().any(|pod| !["", &value].contains(&pod.label(name))) {
            notes.push(format!("its pods' label {name} becomes {value}"));
        }
    }
    notes
}

async fn hand_over(
    client: &Client,
    theirs: &ClusterOperator,
    brokers: Vec<Broker>,
    settings: &Settings,
    screen: &Screen,
) -> Result<()> {
    screen.step("Recording the way back, and replacing the CRD");
    for broker in brokers.iter().filter(|broker| broker.stage() == Stage::Theirs) {
        handover::prepare(client, broker).await?;
    }
    guard::apply(client, &deployments::users(&theirs.deployments)).await?;
    if theirs.crd.is_some() {
        crd::make_ours(client, settings.timeout).await?;
    }

    screen.step(&format!("Handing over {}", count(brokers.len(), "RabbitmqCluster")));
    let keys = Vec::from_iter(brokers.iter().map(|broker| broker.key.clone()));
    let mut running = Vec::new();
    for broker in brokers {
        let key = broker.key.clone();
        running.extend((broker.stage() != Stage::New).then(|| applied(client, &key)));
        handover::carry_out(client, broker, settings.timeout)
            .await
            .with_context(|| format!("cannot hand over {key}"))?;
    }
    screen.step("Waiting until Ashlar reports on each RabbitmqCluster");
    handover::await_operator(client, &keys, settings.timeout).await?;
    Waiter { client, image_builder: None, screen }.wait(&running, settings.timeout).await
}

fn applied(client: &Client, key: &Key) -> Applied {
    let resource = key.kind.resource();
    let kind = GroupVersionKind::gvk(&resource.group, &resource.version, &resource.kind);
    let api = stored::api(client, key.kind, &key.namespace);
    Applied { api, kind, namespace: Some(key.namespace.clone()), name: key.name.clone() }
}
