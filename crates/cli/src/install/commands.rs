//! `ashlar install` and `ashlar uninstall`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_api::keys::label;
use kube::api::DeleteParams;
use kube::runtime::wait::await_condition;
use serde_json::json;

use super::survey::{self, OPERATOR_PART, Piece};
use super::values::{Controller, Overrides, Values};
use super::{built_in, chart, crds_for, own_namespace};
use crate::apply::Applier;
use crate::manifest::{self, Manifest};
use crate::screen::Screen;
use crate::target::{connect, object_name};
use crate::up::Waiter;

/// Pods on a lost node never end, and must not hold up an uninstall.
const STOPPING: Duration = Duration::from_secs(45);

#[derive(clap::Args)]
pub struct Destination {
    /// [default: KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Where the operator runs
    #[arg(short, long, default_value = ashlar_model::OPERATOR_NAMESPACE, value_parser = object_name)]
    namespace: String,
}

#[derive(clap::Args)]
pub struct Options {
    /// The name under which the nodes pull Ashlar's image; needed unless the values have it
    #[arg(long)]
    image: Option<String>,
    /// The chart's values [default: those of the last install]
    #[arg(short = 'f', long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// Print what a first install applies, and reach no cluster
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for the operator to start
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
    #[command(flatten)]
    destination: Destination,
}

impl Options {
    fn complete(&self, overrides: &Overrides) -> Result<Values> {
        let mut values = Values::new(overrides)?;
        values.image = self.image.clone().unwrap_or(values.image);
        ensure!(!values.image.is_empty(), "give --image, the name under which your nodes pull Ashlar's image");
        Ok(values)
    }
}

pub async fn install(options: Options) -> Result<String> {
    let Destination { kubeconfig, context, namespace } = &options.destination;
    let given = options.values.as_deref().map(manifest::read_mapping).transpose()?;
    let values = options.complete(&given.clone().unwrap_or_default())?;
    if options.dry_run {
        let manifests = [vec![own_namespace(namespace)?], crds_for(&values)?, chart::render(&values, namespace)?];
        return super::as_yaml(&manifests.concat());
    }
    let (client, context) = connect(kubeconfig.as_deref(), context.as_deref()).await?;
    let (screen, mut applier) = (Screen::new(), Applier::new(client.clone()));

    screen.step(&format!("Looking at the cluster of the context {context}"));
    let pieces = survey::pieces(&mut applier, namespace).await?;
    let overrides = match given {
        Some(given) => given,
        None => survey::recorded_values(&client, namespace).await?,
    };
    let mut values = options.complete(&overrides)?;
    let crds = crds_for(&values)?;
    survey::refuse_rivals(&mut applier, &crds).await?;
    super::yield_to_add_ons(&mut applier, &mut values, &screen).await?;
    let mut manifests = namespaces(&applier, namespace, &values).await?;
    manifests.push(record(namespace, overrides)?);
    manifests.extend(chart::render(&values, namespace)?);
    // Without their controller, nobody would release the engines' finalizers.
    let is_removable = |piece: &Piece| piece.part == OPERATOR_PART || values.runs(Controller::Clusters);
    let leaving: Vec<_> = pieces.into_iter().filter(|it| is_removable(it) && !it.is_among(&manifests)).collect();
    survey::refuse_if_used(&client, &leaving).await?;
    // Definitions cannot be tried out before their CRDs are up to date.
    let native = manifests.iter().filter(|manifest| !manifest.kind.group.ends_with("kubeblocks.io"));
    applier.check(&native.cloned().collect::<Vec<_>>()).await?;

    screen.step("Installing the CRDs, the built-in engines and the operator");
    let mut applied = applier.apply(&[crds, manifests].concat()).await?;
    screen.step("Waiting for the operator");
    applied.retain(|object| object.kind.kind == "Deployment");
    let waiter = Waiter { client: &client, sandbox: None, screen: &screen };
    waiter.wait(&applied, Duration::from_secs(options.timeout.into())).await.context("the operator did not start")?;
    for piece in leaving {
        piece.delete(&DeleteParams::default()).await?;
    }
    screen.end_step();
    Ok(format!("Ashlar runs in the namespace {namespace} of the context {context}.\n"))
}

/// The operator's own, if it has to be made. One that exists keeps its labels.
async fn namespaces(applier: &Applier, own: &str, values: &Values) -> Result<Vec<Manifest>> {
    for name in values.watch_namespaces.iter().filter(|name| *name != own) {
        ensure!(applier.has_namespace(name).await?, "the namespace {name} in watchNamespaces does not exist");
    }
    Ok(if applier.has_namespace(own).await? { Vec::new() } else { vec![own_namespace(own)?] })
}

/// The image is left out, so that new CRDs are never installed with an old operator by default.
fn record(namespace: &str, mut overrides: Overrides) -> Result<Manifest> {
    overrides.remove("image");
    built_in(json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": survey::RECORD, "namespace": namespace, "labels": {label::PART: OPERATOR_PART}},
        "data": {survey::RECORD_KEY: crate::json_text(&overrides)?},
    }))
}

pub async fn uninstall(Destination { kubeconfig, context, namespace }: Destination) -> Result<String> {
    let (client, context) = connect(kubeconfig.as_deref(), context.as_deref()).await?;
    let screen = Screen::new();
    screen.step(&format!("Removing the operator from the cluster of the context {context}"));
    let pieces = survey::pieces(&mut Applier::new(client), &namespace).await?;
    let (operators, others): (Vec<_>, Vec<_>) =
        pieces.iter().filter(|piece| piece.part == OPERATOR_PART).partition(|piece| piece.is_deployment());
    // It needs its rights until it has given up the lease.
    for operator in &operators {
        operator.delete(&DeleteParams::foreground()).await?;
        let gone = await_condition(operator.object.api.clone(), &operator.object.name, |it: Option<&_>| it.is_none());
        if tokio::time::timeout(STOPPING, gone).await.is_err() {
            screen.notice("a pod of the operator has not ended yet; it loses its rights now");
        }
    }
    for piece in &others {
        piece.delete(&DeleteParams::default()).await?;
    }
    screen.end_step();
    Ok(match operators.len() + others.len() {
        0 => format!("Ashlar is not installed in the context {context}.\n"),
        _ => "The operator is removed. Databases, CRDs and definitions stay; without it, PostgreSQL and MySQL do not \
              fail over, and no Service follows a new primary.\n"
            .into(),
    })
}
