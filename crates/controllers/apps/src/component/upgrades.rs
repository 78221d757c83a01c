//! Which definitions and versions an engine's data can go to.

use ashlar_api::{
    ComponentDefinition, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{index, pods, versions::compare_versions};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim as Claim, Pod, PodSpec};

use super::{Subject, workload};
use crate::definitions::upgrade_paths;

/// The last version that all pods ran. None while no pod has ever served, or if there are no paths.
pub fn proven<'a>(ctx: &Context, subject: &Subject<'a>) -> Option<&'a str> {
    let set = subject.set.filter(|_| subject.definition.annotation(annotation::UPGRADE_PATHS).is_some())?;
    let current = set.annotation(label::SERVICE_VERSION);
    let recorded = Some(set.spec.last_good_version.as_str()).filter(|version| !version.is_empty());
    let is_everywhere = |version: &&str| {
        let pods = pods::of_set(ctx, subject.namespace(), subject.name());
        let runs_it =
            |pod: &&Pod| pods::is_ready(pod) && pod.label(label::SERVICE_VERSION) == version.replace('+', "_");
        pods.len() >= subject.instances.len() && pods.iter().all(runs_it)
    };
    match recorded {
        None => current.filter(|_| subject.has_members()),
        _ if recorded == current => recorded,
        _ => current.filter(is_everywhere).or(recorded),
    }
}

/// Whether the data that exists can go to the Component's definition and versions.
pub fn check(ctx: &Context, subject: &Subject) -> Result<(), Wait> {
    if subject.set.is_none() {
        return check_retained(ctx, subject);
    }
    check_side(subject)?;
    check_engine(ctx, subject)?;
    check_version(ctx, subject)
}

fn has_data(subject: &Subject) -> bool {
    subject.has_members() || subject.object.annotation(annotation::ADOPTED).is_some()
}

/// A built-in engine and an add-on may share their names, but neither knows what the other keeps on a volume.
fn check_side(subject: &Subject) -> Result<(), Wait> {
    let side = |spec| if pods::has_driver(spec) { "a built-in engine" } else { "an add-on" };
    let running = subject.set.filter(|_| has_data(subject)).and_then(|set| set.spec.template.spec.as_ref());
    let wanted = side(&subject.defined.runtime);
    let name = subject.definition.name();
    running.map(side).filter(|running| *running != wanted).map_or(Ok(()), |running| {
        let wait = subject.invalid(format!("it runs on {running}, and the definition {name} is that of {wanted}"));
        Err(wait
            .with_remedy("Put back the definition that it ran on. To change sides, copy the data to a new Cluster."))
    })
}

fn driver(spec: &PodSpec) -> Option<String> {
    pods::agent_container(spec).filter(|_| pods::has_driver(spec))?.command.as_ref()?.get(2).cloned()
}

/// A driver says more than a `serviceKind`: Redis and Valkey have the same, and cannot read each other's files.
fn engine(definition: &ComponentDefinition) -> Option<String> {
    driver(&definition.spec.runtime).or(Some(definition.spec.service_kind.to_lowercase()).filter(|it| !it.is_empty()))
}

/// What is wrong with giving the data of one engine to the Component's.
fn other_engine(subject: &Subject, held: Option<String>) -> Option<String> {
    let (held, wanted) = held.zip(engine(subject.definition)).filter(|(held, wanted)| held != wanted)?;
    Some(format!("the data is that of {held}, and the definition {} runs {wanted}", subject.definition.name()))
}

fn check_engine(ctx: &Context, subject: &Subject) -> Result<(), Wait> {
    let Some(set) = subject.set.filter(|_| has_data(subject)) else { return Ok(()) };
    let proven = Some(set.spec.last_good_version.as_str()).filter(|version| !version.is_empty());
    let current = set.annotation(label::SERVICE_VERSION);
    // Pods that were given another engine have never run with it.
    if proven != current && proven == Some(workload::version(subject)) {
        return Ok(());
    }
    let name = set.spec.template.metadata.as_ref().and_then(|it| it.labels.get(label::APP_COMPONENT));
    let held = set.spec.template.spec.as_ref().and_then(driver).or_else(|| engine(ctx.get("", name?)?));
    other_engine(subject, held).map_or(Ok(()), |fault| {
        let remedy = "Put back the definition that it ran on. To change engines, copy the data to a new Cluster.";
        Err(subject.invalid(fault).with_remedy(remedy).at("componentDef"))
    })
}

/// The way back to the proven version is open, so a failed upgrade can be taken back.
fn check_version(ctx: &Context, subject: &Subject) -> Result<(), Wait> {
    let (Some(proven), Some(set)) = (proven(ctx, subject), subject.set) else { return Ok(()) };
    let pinned = set.spec.instances.iter().filter_map(|it| it.variation.labels.get(label::SERVICE_VERSION));
    let running = [proven].into_iter().chain(pinned.map(String::as_str)).chain(set.annotation(label::SERVICE_VERSION));
    check_step(subject, &Vec::from_iter(running))
}

/// Claims that an earlier Cluster of this name has left are taken over. Their labels say what wrote them.
fn check_retained(ctx: &Context, subject: &Subject) -> Result<(), Wait> {
    let mut claims = ctx.list::<Claim>(&index::instance_set(subject.namespace(), subject.name()));
    claims.retain(|claim| claim.controller().is_none() && !claim.is_terminating());
    let version = |claim: &Claim| claim.label(label::SERVICE_VERSION).replace('_', "+");
    let Some(claim) = claims.into_iter().max_by(|left, right| compare_versions(&version(left), &version(right))) else {
        return Ok(());
    };
    let definition = claim.label(label::APP_COMPONENT);
    let version = version(claim);
    let fault = match other_engine(subject, ctx.get("", definition).and_then(engine)) {
        Some(fault) => subject.invalid(fault).at("componentDef"),
        None if version.is_empty() => return Ok(()),
        None => match check_step(subject, &[&version]) {
            Ok(()) => return Ok(()),
            Err(fault) => fault,
        },
    };
    let message = format!("it would take over the retained claim {}, but {}", claim.name(), fault.message);
    let remedy = format!(
        "To keep the data, use the definition {definition} and the serviceVersion {version}. Otherwise delete the \
         retained claims, or give the Cluster another name."
    );
    Err(Wait { message, remedy, ..fault })
}

/// What runs already is never refused. Versions that are in no series go only to others that are in none.
fn check_step(subject: &Subject, running: &[&str]) -> Result<(), Wait> {
    let Ok(Some(paths)) = upgrade_paths(subject.definition) else { return Ok(()) };
    let series = |version: &str| {
        let is_its =
            |name: &&String| version.strip_prefix(*name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        paths.keys().filter(is_its).max_by_key(|name| name.len())
    };
    let next = |version: &str| series(version).and_then(|own| paths.get(own)).map_or(&[][..], Vec::as_slice);
    let varied = subject.settings.instances.iter().map(|it| it.service_version.as_str()).filter(|it| !it.is_empty());
    for target in varied.chain([workload::version(subject)]) {
        let wanted = series(target);
        if running.iter().any(|from| series(from) == wanted) {
            continue;
        }
        if let Some(from) = running.iter().find(|from| wanted.is_none_or(|wanted| !next(from).contains(wanted))) {
            let remedy = match (series(from), next(from)) {
                (None, _) => format!("The definition's annotation {} does not list {from}.", annotation::UPGRADE_PATHS),
                (Some(own), []) => format!("Use a later version of {own}, or copy the data to a new Cluster."),
                (Some(_), next) => format!("From there it can go to {}.", next.join(", ")),
            };
            let wait = subject.invalid(format!("it cannot go from version {from} to {target}"));
            return Err(wait.with_remedy(remedy).at("serviceVersion"));
        }
    }
    Ok(())
}
